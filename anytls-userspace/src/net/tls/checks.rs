//! What must hold for any input to the rewriter, any reply to our hello, any certificate and any
//! records. The property tests and the fuzzers share these.

use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use ring::signature::Ed25519KeyPair;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ServerConfig, ServerConnection, SupportedCipherSuite};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::browser::Browser;
use super::cipher::{APPLICATION_DATA, Cipher, MAX_RECORD};
use super::config::provider;
use super::hello::{Hello, kind, prefixed};
use super::shaper::Shaper;
use super::template::Template;
use super::{
    Client, Concessions, Failure, RealityKey, Records, TlsOptions, Trust, compression, x509,
};

/// For [`reply`]: two `HelloRetryRequest`s, and a `ServerHello` of each version.
pub const REPLIES: &[&[u8]] = &[
    b"\x04\x16\x03\x03\0\x64\x02\0\0\x60\x03\x03\xcf\x21\xad\x74\xe5\x9a\x61\x11\xbe\x1d\x8c\x02\x1e\
      \x65\xb8\x91\xc2\xa2\x11\x16\x7a\xbb\x8c\x5e\x07\x9e\x09\xe2\xc8\xa8\x33\x9c\
      \x20================================\x13\x01\0\0\x18\0\x2b\0\x02\x03\x04\0\x33\0\x02\0\x18\
      \xfe\x0d\0\x08accepted",
    b"\x02\x16\x03\x03\0\x5a\x02\0\0\x56\x03\x03\xcf\x21\xad\x74\xe5\x9a\x61\x11\xbe\x1d\x8c\x02\x1e\
      \x65\xb8\x91\xc2\xa2\x11\x16\x7a\xbb\x8c\x5e\x07\x9e\x09\xe2\xc8\xa8\x33\x9c\
      \x20================================\x13\x01\0\0\x0e\0\x2b\0\x02\x03\x04\0\x2c\0\x04\0\x02ab",
    b"\x07\x16\x03\x03\0\x7a\x02\0\0\x76\x03\x0301234567890123456789012345678901\
      \x20================================\x13\x01\0\0\x2e\0\x2b\0\x02\x03\x04\
      \0\x33\0\x24\0\x1d\0\x2001234567890123456789012345678901",
    b"\x01\x16\x03\x03\0\x46\x02\0\0\x26\x03\x0301234567890123456789012345678901\0\xc0\x2b\0\
      \x0b\0\0\x08\0\0\x05\0\0\x02\x30\0\x0c\0\0\x08\x03\0\x1d\0\x04\x03\0\0\x0e\0\0\0",
];

/// The first byte picks a client, and the rest is all that its server says.
pub fn reply(input: &[u8]) {
    let Some((choice, reply)) = input.split_first() else {
        return;
    };
    let browser = [None, Some(Browser::Chrome), Some(Browser::Firefox)][usize::from(choice % 3)];
    let (mut options, mut ech, mut concessions) =
        (options(Trust::Anything), None, Concessions::default());
    match choice / 3 % 4 {
        1 => ech = Some(ech_list([9; 32])),
        2 => options.trust = reality([9; 32]),
        3 => concessions.declare_decoy = true,
        _ => {}
    }
    let client = Client::new(&options, browser, ech, concessions).expect("a client");
    answer(&client, reply);
}

/// Answers the client's hello with `reply`, and hangs up. A session id that begins with `=` stands
/// for the client's. Returns the failure, and all that the client sent.
pub(super) fn answer(client: &Client, reply: &[u8]) -> (Failure, Vec<u8>) {
    const SESSION_ID: std::ops::Range<usize> = 44..76;
    let (mut near, mut far) = tokio::io::duplex(reply.len() + (1 << 17));
    let (mut sent, mut reply) = (Vec::with_capacity(4096), reply.to_vec());
    let serving = async {
        far.read_buf(&mut sent).await?;
        if let Some(echo @ [b'=', ..]) = reply.get_mut(SESSION_ID) {
            echo.copy_from_slice(&sent[SESSION_ID]);
        }
        far.write_all(&reply).await?;
        far.shutdown().await?;
        far.read_to_end(&mut sent).await
    };
    let outcome = {
        let (mut serving, mut handshake) = (pin!(serving), pin!(client.handshake(&mut near)));
        let at_once = handshake.as_mut().now_or_never();
        at_once.or_else(|| {
            serving.as_mut().now_or_never();
            let outcome = handshake.now_or_never();
            serving.now_or_never();
            outcome
        })
    };
    let outcome = outcome.expect("an end, as the server has hung up");
    (outcome.err().expect("no handshake without keys"), sent)
}

pub(super) fn options(trust: Trust) -> TlsOptions {
    TlsOptions {
        server_name: "node.test".try_into().expect("a name"),
        alpn: Vec::new(),
        trust,
    }
}

pub(super) fn reality(public_key: [u8; 32]) -> Trust {
    Trust::Reality(Arc::new(RealityKey {
        public_key,
        short_id: [1; 8],
    }))
}

/// One config, whose public name is `public.test`.
pub(super) fn ech_list(public_key: [u8; 32]) -> Arc<[u8]> {
    let contents = [
        &[1, 0, 0x20][..],
        &prefixed(2, &public_key),
        &[0, 4, 0, 1, 0, 3, 40],
        &prefixed(1, b"public.test"),
        &[0, 0],
    ];
    let config = [vec![0xfe, 0x0d], prefixed(2, &contents.concat())].concat();
    prefixed(2, &config).into()
}

/// Takes `input` for a record of rustls's, and then for a second hello.
pub fn hello(input: &[u8]) {
    for browser in [Browser::Chrome, Browser::Firefox] {
        let template = Template::draw(browser.profile(), input.len().is_multiple_of(2));
        let mut shaper = Shaper::new(template.expect("randomness"));
        let message = input.get(5..).unwrap_or_default();
        shaper.as_the_server_has_it(message);
        // A ticket's binder of 32 bytes is made over all but the last 35.
        let binder_input =
            shaper.as_the_server_has_it(&message[..message.len().saturating_sub(35)]);
        let Some(record) = shaper.outgoing(input) else {
            continue;
        };
        if input[0] != 22 {
            assert_eq!(record, input);
            continue;
        }
        let wire = &record[5..];
        assert_eq!(
            usize::from(u16::from_be_bytes([record[3], record[4]])),
            wire.len()
        );
        assert_eq!(shaper.as_the_server_has_it(message).as_deref(), Some(wire));
        assert_eq!(shaper.outgoing(input).as_ref(), Some(&record));

        let (own, sent) = (Hello::parse(message), Hello::parse(wire));
        let (own, sent) = (own.expect("a hello"), sent.expect("a hello"));
        assert_eq!(sent.message(), wire);
        assert_eq!(
            (own.random, &own.session_id),
            (sent.random, &sent.session_id)
        );
        for kind in [
            kind::SERVER_NAME,
            kind::ALPN,
            kind::COOKIE,
            kind::PRE_SHARED_KEY,
        ] {
            assert_eq!(own.get(kind), sent.get(kind));
        }
        let mut kinds: Vec<u16> = sent.extensions.iter().map(|entry| entry.0).collect();
        if let Some(ticket) = own.get(kind::PRE_SHARED_KEY) {
            assert_eq!(kinds.last(), Some(&kind::PRE_SHARED_KEY));
            let place = (own.extensions.iter()).position(|it| it.0 == kind::PRE_SHARED_KEY);
            let is_last = place == Some(own.extensions.len() - 1);
            if ticket.len() >= 35 && is_last && own.message() == message {
                assert_eq!(binder_input.as_deref(), Some(&wire[..wire.len() - 35]));
            }
        }
        kinds.sort_unstable();
        assert!(kinds.windows(2).all(|pair| pair[0] != pair[1]));
    }
}

/// Takes `input` for a certificate, plain and compressed.
pub fn certificate(input: &[u8]) {
    if let Some(key) = x509::public_key(input).filter(|key| key.len() < 60_000) {
        assert_eq!(x509::public_key(&x509::wrap(key)), Some(key));
        assert!(x509::ed25519(key).is_none() || x509::unusable(key).is_none());
    }
    for decompressor in compression::ALL {
        // Only a panic or a hang would be a fault.
        let _ = decompressor.decompress(input, &mut [0; 600]);
    }
}

/// Both ends of a connection under `suite`, past their handshake. The server's tickets are unsent.
pub(super) fn secured(suite: SupportedCipherSuite) -> (Records, ServerConnection) {
    let mut provider = provider();
    provider.cipher_suites = vec![suite];
    let key = Ed25519KeyPair::generate_pkcs8(&ring::rand::SystemRandom::new()).expect("a key");
    let key = PrivateKeyDer::Pkcs8(key.as_ref().to_vec().into());
    let key = provider.key_provider.load_private_key(key).expect("a key");
    let certificate = x509::wrap(&key.public_key().expect("its public half")[2..]);
    let identity = SingleCertAndKey::from(CertifiedKey::new(vec![certificate.into()], key));
    let mut config = ServerConfig::builder_with_provider(Arc::new(provider))
        .with_protocol_versions(&[suite.version()])
        .expect("the suite's version")
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(identity));
    config.enable_secret_extraction = true;
    let mut server = ServerConnection::new(Arc::new(config)).expect("a server");
    server.set_buffer_limit(None);

    let client = Client::new(
        &options(Trust::Anything),
        None,
        None,
        Concessions::default(),
    );
    let client = client.expect("a client");
    let (mut near, mut far) = tokio::io::duplex(1 << 16);
    let mut handshake = pin!(client.handshake(&mut near));
    loop {
        let (outcome, mut flight) = (handshake.as_mut().now_or_never(), Vec::with_capacity(4096));
        far.read_buf(&mut flight).now_or_never();
        receive(&mut server, &flight);
        if let Some(outcome) = outcome {
            return (outcome.expect("a handshake").records, server);
        }
        far.write_all(&unsent(&mut server)).now_or_never();
    }
}

/// The suites that [`secured`] has a key for.
pub fn suites() -> Vec<SupportedCipherSuite> {
    let mut suites = provider().cipher_suites;
    suites
        .retain(|suite| suite.usable_for_signature_algorithm(rustls::SignatureAlgorithm::ED25519));
    suites
}

/// Returns the plaintext of `records`.
pub(super) fn receive(server: &mut ServerConnection, mut records: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    while !records.is_empty() {
        server.read_tls(&mut records).expect("room for records");
        server.process_new_packets().expect("good records");
        // It fails when it has given all that there is.
        let _ = std::io::Read::read_to_end(&mut server.reader(), &mut plain);
    }
    plain
}

pub(super) fn unsent(server: &mut ServerConnection) -> Vec<u8> {
    let mut records = Vec::new();
    while server.wants_write() {
        server.write_tls(&mut records).expect("room in memory");
    }
    records
}

/// A client, and what the server's key makes of records with these kinds and contents.
pub fn sealed(suite: SupportedCipherSuite, contents: &[(u8, &[u8])]) -> (Records, Vec<u8>) {
    let (client, mut server) = secured(suite);
    let mut wire = unsent(&mut server);
    let secrets = server.dangerous_extract_secrets().expect("the keys");
    let mut cipher = Cipher::new(secrets.tx, suite.tls13().is_some()).expect("a cipher");
    let mut record = vec![0; MAX_RECORD];
    for &(kind, plain) in contents {
        record[cipher.lead()..][..plain.len()].copy_from_slice(plain);
        let length = cipher.seal(kind, plain.len(), &mut record).expect("a tag");
        wire.extend(&record[..length]);
    }
    (client, wire)
}

/// The first byte picks a suite. Then come records as a kind, a length and contents, which the
/// server seals, and last whatever is left, which it does not.
pub fn records(input: &[u8]) {
    let Some((choice, mut rest)) = input.split_first() else {
        return;
    };
    let mut contents = Vec::new();
    while let Some((&[kind @ 1..=u8::MAX, length], after)) = rest.split_first_chunk()
        && let Some((plain, after)) = after.split_at_checked(length.into())
    {
        contents.push((kind, plain));
        rest = after;
    }
    let suites = suites();
    let (mut client, mut wire) = sealed(suites[usize::from(*choice) % suites.len()], &contents);
    let length = wire.len();
    wire.extend(rest);
    let opened = client.open(&mut wire);
    contents.retain(|(kind, _)| *kind == APPLICATION_DATA);
    let data: Vec<u8> = contents.iter().flat_map(|it| it.1).copied().collect();
    assert!(data.starts_with(&wire[..opened.plain]));
    assert!(opened.end.is_some() || (opened.plain, opened.used) == (data.len(), length));
}
