use std::convert::Infallible;
use std::net::SocketAddr;

use fastrand::Rng;

use super::frame::{self, Command};
use super::padding::Scheme;
use super::uot::{self, Parsed};
use super::{checks, settings};
use crate::net::Address;

fn record_sizes(scheme: &str, packet: u32, length: usize) -> Vec<usize> {
    let scheme = Scheme::parse(scheme.as_bytes()).unwrap();
    let mut sizes = Vec::new();
    let Ok(()) = scheme.shape(packet, &vec![1; length], &mut Rng::new(), |record| {
        sizes.push(record.len());
        Ok::<(), Infallible>(())
    });
    sizes
}

#[test]
fn opens_a_stream_as_the_protocol_describes() {
    let mut address = Vec::new();
    Address::new("example.com", 443)
        .unwrap()
        .encode(&mut address);
    let mut out = Vec::new();
    frame::encode(&mut out, Command::Syn, 1, &[]);
    frame::encode(&mut out, Command::Psh, 1, &address);
    assert_eq!(
        out,
        b"\x01\0\0\0\x01\0\0\x02\0\0\0\x01\0\x0f\x03\x0bexample.com\x01\xbb"
    );
    assert_eq!(Address::new(&"a".repeat(256), 1), None);
}

#[test]
fn long_writes_are_split() {
    for (length, frames) in [(65_535, 1), (65_536, 2), (131_071, 3)] {
        let mut out = Vec::new();
        frame::encode(&mut out, Command::Psh, 3, &vec![9; length]);
        assert_eq!(out.len(), length + frames * frame::HEADER);
        assert_eq!(
            checks::decode(&out, 1000),
            [(Command::Psh, 3, vec![9; length])]
        );
    }
}

#[test]
fn waste_empty_data_and_unknown_commands_are_skipped() {
    let input = b"\0\0\0\0\0\0\x02ab\x02\0\0\0\x01\0\0\x63\0\0\0\x01\0\x03xyz\x03\0\0\0\x01\0\0";
    assert_eq!(checks::decode(input, 1), [(Command::Fin, 1, vec![])]);
}

#[test]
fn the_default_scheme_is_the_reference_one() {
    let scheme = Scheme::default();
    assert_eq!(scheme.md5(), "75cff2ad89aadf5e257059ee571ebe11");
    assert_eq!(
        settings::authentication("x", &scheme, &mut Rng::new()).len(),
        64
    );
    assert!(!scheme.ends_by(7) && scheme.ends_by(8));
}

#[test]
fn padding_follows_each_case_of_the_table() {
    assert_eq!(record_sizes("stop=2\n1=200-200", 1, 103), [200]);
    assert_eq!(record_sizes("stop=2\n1=105-105", 1, 103), [103]);
    assert_eq!(record_sizes("stop=2\n1=110-110", 1, 103), [103]);
    assert_eq!(record_sizes("stop=2\n1=100-100", 1, 103), [100, 3]);
    assert_eq!(record_sizes("stop=2\n1=200-200,50-50", 1, 103), [200, 57]);
    assert_eq!(record_sizes("stop=2\n1=200-200,c,50-50", 1, 103), [200]);
    assert_eq!(record_sizes("stop=2\n1=90-90,c,50-50", 1, 103), [90, 50]);
    assert_eq!(record_sizes("stop=3\n1=200-200", 2, 103), [103]);
    assert_eq!(record_sizes("stop=2\n1=77,0-9,x,201-200", 1, 103), [200]);
    assert_eq!(
        record_sizes("stop=2\n1=99999999-99999999", 1, 103),
        [16_377]
    );
    assert!(Scheme::parse(b"stop=soon\n1=1-2").is_none());
}

#[test]
fn datagram_headers_round_trip() {
    for (peer, kind) in [("203.0.113.1:53", 0), ("[2001:db8::1]:443", 1)] {
        let peer: SocketAddr = peer.parse().unwrap();
        for data in [&b""[..], b"hello"] {
            let header = uot::Header::new(Some(peer), u16::try_from(data.len()).unwrap());
            let bytes = [header.bytes(), data].concat();
            assert_eq!(bytes[0], kind);
            assert_eq!(
                uot::parse(uot::Framing::Unconnected, &bytes),
                Ok(Parsed::Datagram {
                    peer: Some(peer),
                    data,
                    size: bytes.len()
                })
            );
        }
    }
    assert_eq!(
        uot::parse(uot::Framing::Unconnected, &[3]),
        Err(uot::BadAddressType(3))
    );
}

#[test]
fn parsers_keep_their_properties_on_random_input() {
    let mut rng = Rng::with_seed(7);
    let words = [
        "stop=", "\n", "\n1=", "\n2=", "\n0=", "-", ",", "c", "0", "7", "30-900", "70000", "8-8,",
    ];
    for _ in 0..1000 {
        // Mostly small bytes, so that commands, address types and lengths are often valid.
        let bytes: Vec<u8> = (0..rng.usize(..600))
            .map(|_| if rng.u8(..4) == 0 { rng.u8(..12) } else { 0 })
            .collect();
        checks::frames(&bytes);
        checks::datagrams(&bytes);
        let text: String = (0..rng.usize(..30))
            .map(|_| words[rng.usize(..words.len())])
            .collect();
        checks::padding(format!("stop=9\n1={text}").as_bytes());
    }
}
