use fastrand::Rng;
use rustls::ClientConnection;
use rustls::quic::Version;

use super::{MAX_BYTES, Miss, Quic, checks, quic, stream};
use crate::net::tls::{TlsOptions, Trust, client_config};

/// The first datagrams, of 1,200 bytes each, of aioquic's client, for `quic.example`, in each version of QUIC.
const CAPTURED: [&[u8]; 2] = [
    include_bytes!("samples/aioquic-v1.bin"),
    include_bytes!("samples/aioquic-v2.bin"),
];

fn vector(size: usize, bytes: &[u8]) -> Vec<u8> {
    [
        &bytes.len().to_be_bytes()[size_of::<usize>() - size..],
        bytes,
    ]
    .concat()
}

/// As long as a post-quantum one, with the name last.
fn long_hello(name: &str) -> Vec<u8> {
    let name = vector(
        2,
        &vector(2, &[&[0], &*vector(2, name.as_bytes())].concat()),
    );
    let extensions = [&[0, 51], &*vector(2, &[7; 1900]), &[0, 0], &name].concat();
    let body = [
        &[3; 34],
        &[0, 0, 2, 0x13, 1, 1, 0][..],
        &vector(2, &extensions),
    ]
    .concat();
    [vec![1], vector(3, &body)].concat()
}

/// Each piece with its offset.
fn cut<'a>(rng: &mut Rng, bytes: &'a [u8], most: usize) -> Vec<(usize, &'a [u8])> {
    let (mut pieces, mut offset) = (Vec::new(), 0);
    while offset < bytes.len() {
        let length = rng.usize(1..=most).min(bytes.len() - offset);
        pieces.push((offset, &bytes[offset..][..length]));
        offset += length;
    }
    pieces
}

fn records(rng: &mut Rng, hello: &[u8]) -> Vec<u8> {
    let most = [3, 100, 3000][rng.usize(..3)];
    let record = |(_, piece)| [vec![22, 3, 1], vector(2, piece)].concat();
    cut(rng, hello, most).into_iter().flat_map(record).collect()
}

fn varint(number: usize) -> [u8; 2] {
    (u16::try_from(number).unwrap() | 0x4000).to_be_bytes()
}

fn crypto_frame((offset, piece): (usize, &[u8])) -> Vec<u8> {
    [
        &[1, 0, 0, 6][..],
        &varint(offset),
        &varint(piece.len()),
        piece,
    ]
    .concat()
}

fn initial(number: u8, frames: &[u8]) -> Vec<u8> {
    let keys = quic::keys(b"12345678", Version::V1).unwrap();
    let start = b"\xc0\0\0\0\x01\x0812345678\0\x05token";
    let mut header = [&start[..], &varint(frames.len() + 17), &[number]].concat();
    let mut payload = frames.to_vec();
    let tag = keys
        .packet
        .encrypt_in_place(number.into(), &header, &mut payload);
    payload.extend(tag.unwrap().as_ref());
    let [first, .., number] = &mut header[..] else {
        unreachable!()
    };
    let number = std::slice::from_mut(number);
    keys.header
        .encrypt_in_place(&payload[3..19], first, number)
        .unwrap();
    [header, payload].concat()
}

#[test]
fn a_real_clients_hello_gives_its_name() {
    for (host, expected) in [
        ("Tls.Example", Ok("tls.example".into())),
        ("203.0.113.1", Err(Miss::Nameless)),
    ] {
        let options = TlsOptions {
            server_name: host.try_into().unwrap(),
            alpn: vec!["h2".into()],
            trust: Trust::Anything,
        };
        let config = client_config(&options).unwrap();
        let mut client = ClientConnection::new(config, options.server_name).unwrap();
        let mut hello = Vec::new();
        client.write_tls(&mut hello).unwrap();
        assert_eq!(stream(&hello), expected);
    }
    for datagrams in CAPTURED {
        let mut sniffer = Quic::default();
        let mut backwards = datagrams.chunks(1200).rev().map(|it| sniffer.feed(it));
        assert_eq!(backwards.next(), Some(Err(Miss::Incomplete)));
        assert_eq!(backwards.next(), Some(Ok("quic.example".into())));
    }
}

#[test]
fn a_long_hello_is_read_across_any_records_and_segments() {
    let mut rng = Rng::with_seed(44);
    for _ in 0..100 {
        let bytes = records(&mut rng, &long_hello("last.example"));
        assert_eq!(stream(&bytes), Ok("last.example".into()));
        assert_eq!(
            stream(&bytes[..rng.usize(..bytes.len())]),
            Err(Miss::Incomplete)
        );
    }
}

#[test]
fn a_quic_hello_is_read_from_shuffled_fragments() {
    let mut rng = Rng::with_seed(43);
    let hello = long_hello("last.example");
    for _ in 0..100 {
        let mut fragments = cut(&mut rng, &hello, 300);
        rng.shuffle(&mut fragments);
        let frames: Vec<_> = fragments.into_iter().map(crypto_frame).collect();
        let packets = (0..).zip(frames.chunks(rng.usize(2..6)));
        let packets: Vec<_> = packets.map(|(n, it)| initial(n, &it.concat())).collect();
        let datagrams: Vec<_> = packets.chunks(rng.usize(1..3)).map(<[_]>::concat).collect();
        let (last, others) = datagrams.split_last().unwrap();
        let mut sniffer = Quic::default();
        for datagram in others {
            assert_eq!(sniffer.feed(datagram), Err(Miss::Incomplete));
            assert_eq!(
                sniffer.feed(b"\xd0\0\0\0\x01 early data"),
                Err(Miss::Incomplete)
            );
        }
        assert_eq!(sniffer.feed(last), Ok("last.example".into()));
    }
}

#[test]
fn only_a_host_header_with_a_name_counts() {
    for (request, expected) in [
        (
            "GET / HTTP/1.1\r\nX-Host: no\r\nhOsT:  A.example.:8080\r\n",
            Ok("a.example".into()),
        ),
        (
            "POST /x HTTP/1.0\nHost:a.example\n\n",
            Ok("a.example".into()),
        ),
        ("GET / HTTP/1.1\r\nHost: a.exam", Err(Miss::Incomplete)),
        (
            "GET / HTTP/1.1\r\n\r\nHost: body.example\r\n",
            Err(Miss::Nameless),
        ),
        (
            "GET / HTTP/1.1\r\nHost: 203.0.113.1:80\r\n",
            Err(Miss::Nameless),
        ),
        (
            "GET / HTTP/1.1\r\nHost: [2001:db8::1]\r\n",
            Err(Miss::Nameless),
        ),
        ("GET / HTTP/1.1\r\nHost: a\x1b[2J\r\n", Err(Miss::Nameless)),
        ("GET key\r\n", Err(Miss::Nameless)),
    ] {
        assert_eq!(stream(request.as_bytes()), expected, "{request}");
    }
    let endless = format!("GET /{}", "a".repeat(MAX_BYTES));
    assert_eq!(stream(endless.as_bytes()), Err(Miss::Nameless));
}

#[test]
fn the_cover_name_of_an_encrypted_hello_is_no_name() {
    let bytes = records(&mut Rng::with_seed(1), &long_hello("cloudflare-ech.com"));
    assert_eq!(stream(&bytes), Err(Miss::Nameless));
}

#[test]
fn damaged_input_breaks_nothing() {
    let mut rng = Rng::with_seed(45);
    let hello = long_hello("last.example");
    let samples = [
        [vec![22, 3, 1], vector(2, &hello)].concat(),
        b"GET / HTTP/1.1\r\nAccept: */*\r\nHost: a.example\r\n\r\n".into(),
        CAPTURED[0].into(),
        cut(&mut rng, &hello, 900)
            .into_iter()
            .flat_map(crypto_frame)
            .collect(),
    ];
    for round in 0..4000 {
        let mut bytes = samples[round % 4].clone();
        for _ in 0..rng.usize(..4) {
            // The lengths are at either end.
            let at = rng.usize(..45);
            let at = if rng.bool() { at } else { bytes.len() - 1 - at };
            bytes[at] = [0, 1, 0xff, b'\n', rng.u8(..)][rng.usize(..5)];
        }
        bytes.truncate(rng.usize(..bytes.len() * 4));
        checks::stream(&bytes);
        checks::quic(&bytes);
    }
}
