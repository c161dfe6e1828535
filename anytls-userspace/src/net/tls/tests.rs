//! Handshakes with a rustls server. Those with sing-box and mihomo are in the lab's tests.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use rustls::compress::{CertCompressor, CompressionFailed, CompressionLevel};
use rustls::crypto::hpke::HpkeSealer;
use rustls::crypto::ring::kx_group;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{AlertDescription, ServerConfig, ServerConnection};
use rustls::{CertificateCompressionAlgorithm as Algorithm, HandshakeKind};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::checks::{self, ech_list, options};
use super::hello::{Hello, entries, is_grease, kind};
use super::shaper::Shaper;
use super::template::Template;
use super::*;

const NAME: &str = "node.test";
const BROWSERS: [Option<Browser>; 2] = [Some(Browser::Chrome), Some(Browser::Firefox)];
const HELLOS: [Option<Browser>; 3] = [None, BROWSERS[0], BROWSERS[1]];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Plain,
    Retry,
    Tls12,
}

const MODES: [Mode; 3] = [Mode::Plain, Mode::Retry, Mode::Tls12];

struct Identity {
    certificate: CertificateDer<'static>,
    key: rcgen::KeyPair,
}

impl Identity {
    fn new() -> Self {
        Self::with(&rcgen::PKCS_ECDSA_P256_SHA256, |_| {})
    }

    fn with(
        algorithm: &'static rcgen::SignatureAlgorithm,
        adjust: impl FnOnce(&mut rcgen::CertificateParams),
    ) -> Self {
        let key = rcgen::KeyPair::generate_for(algorithm).unwrap();
        let mut params = rcgen::CertificateParams::new([NAME.into()]).unwrap();
        adjust(&mut params);
        let certificate = params.self_signed(&key).unwrap().der().clone();
        Self { certificate, key }
    }

    fn server(&self, mode: Mode) -> ServerConfig {
        let mut provider = provider();
        provider.kx_groups = match mode {
            Mode::Retry => vec![kx_group::SECP384R1],
            _ => vec![kx_group::X25519],
        };
        let key = PrivateKeyDer::Pkcs8(self.key.serialize_der().into());
        let key = provider.key_provider.load_private_key(key).unwrap();
        let identity = CertifiedKey::new(vec![self.certificate.clone()], key);
        ServerConfig::builder_with_provider(Arc::new(provider))
            .with_protocol_versions(&[if mode == Mode::Tls12 { &TLS12 } else { &TLS13 }])
            .unwrap()
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
    }

    fn roots(&self) -> Trust {
        Trust::Roots([self.certificate.clone()].into())
    }

    fn pin(&self) -> Trust {
        let digest = ring::digest::digest(&ring::digest::SHA256, &self.certificate);
        Trust::Pin([[7; 32], digest.as_ref().try_into().unwrap()].into())
    }
}

fn client(browser: Option<Browser>, trust: Trust) -> Client {
    Client::new(&options(trust), browser, None, Concessions::default()).unwrap()
}

async fn connect(client: &Client, server: &ServerConfig) -> Result<HandshakeKind, Failure> {
    connect_through(client, server, |_, _| {}).await
}

/// `path` sees each flight, and whether it is the client's. Succeeds if both sides do.
async fn connect_through(
    client: &Client,
    server: &ServerConfig,
    path: impl FnMut(bool, &mut [u8]),
) -> Result<HandshakeKind, Failure> {
    let mut server = ServerConnection::new(Arc::new(server.clone())).unwrap();
    converse(client, &mut server, path).await
}

async fn converse(
    client: &Client,
    server: &mut ServerConnection,
    mut path: impl FnMut(bool, &mut [u8]),
) -> Result<HandshakeKind, Failure> {
    let (mut near, mut far) = tokio::io::duplex(1 << 16);
    let serving = async {
        let mut is_broken = false;
        while server.is_handshaking() && !is_broken {
            let (mut flight, mut reply) = (Vec::with_capacity(1 << 15), Vec::new());
            let read = tokio::time::timeout(Duration::from_secs(5), far.read_buf(&mut flight));
            is_broken = !matches!(read.await, Ok(Ok(1..)));
            path(true, &mut flight);
            let mut rest = &flight[..];
            while !rest.is_empty() && !is_broken {
                is_broken =
                    server.read_tls(&mut rest).is_err() || server.process_new_packets().is_err();
            }
            while server.wants_write() {
                server.write_tls(&mut reply).unwrap();
            }
            path(false, &mut reply);
            far.write_all(&reply).await.unwrap();
        }
        far.shutdown().await.unwrap();
    };
    let (secured, ()) = tokio::join!(client.handshake(&mut near), serving);
    let Secured {
        mut records,
        mut unfinished,
    } = secured?;
    assert!(!server.is_handshaking());
    // The tickets, which come after the handshake and under its keys.
    near.read_to_end(&mut unfinished).await.unwrap();
    assert_eq!(records.open(&mut unfinished).end, None);
    Ok(server.handshake_kind().unwrap())
}

fn hex(text: &str) -> Vec<u8> {
    let byte = |at: usize| u8::from_str_radix(&text[at..at + 2], 16).unwrap();
    (0..text.len()).step_by(2).map(byte).collect()
}

async fn first_hello(client: &Client) -> Hello {
    let mut hello = None;
    let server = Identity::new().server(Mode::Plain);
    let note = |_: bool, flight: &mut [u8]| {
        hello.get_or_insert_with(|| Hello::parse(&flight[5..]).unwrap());
    };
    let _ = connect_through(client, &server, note).await;
    hello.unwrap()
}

#[tokio::test(start_paused = true)]
async fn every_hello_connects_and_resumes_with_a_retry_and_in_tls_12() {
    let identity = Identity::new();
    for (browser, mode) in HELLOS
        .into_iter()
        .flat_map(|it| MODES.map(|mode| (it, mode)))
    {
        for has_tickets in [false, true] {
            let (client, mut server) = (client(browser, identity.roots()), identity.server(mode));
            if has_tickets {
                server.ticketer = rustls::crypto::ring::Ticketer::new().unwrap();
            }
            let first = match mode {
                Mode::Retry => HandshakeKind::FullWithHelloRetryRequest,
                _ => HandshakeKind::Full,
            };
            for expected in [first, HandshakeKind::Resumed, HandshakeKind::Resumed] {
                let found = connect(&client, &server).await.map_err(|it| it.error);
                assert_eq!(found, Ok(expected), "{browser:?}, {mode:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn two_thousand_handshakes_in_a_row_pass() {
    let identity = Identity::new();
    let clients = BROWSERS.map(|browser| client(browser, identity.pin()));
    let servers = [Mode::Plain, Mode::Tls12].map(|mode| identity.server(mode));
    for round in 0..2000 {
        let (client, server) = (&clients[round % 2], &servers[round / 10 % 2]);
        connect(client, server).await.unwrap();
    }
}

#[test]
fn once_the_server_has_answered_nothing_is_taken_for_a_hello() {
    let record = include_bytes!("samples/firefox.bin");
    let mut shaper = Shaper::new(Template::draw(Browser::Chrome.profile(), true).unwrap());
    assert_ne!(shaper.outgoing(record).unwrap(), record);
    shaper.is_answered = true;
    assert_eq!(shaper.outgoing(record).unwrap(), record);
}

#[tokio::test(start_paused = true)]
async fn a_flipped_bit_in_either_hello_is_refused() {
    let (identity, mut random) = (Identity::new(), fastrand::Rng::with_seed(15));
    for round in 0..160 {
        let client = client(BROWSERS[round % 2], identity.roots());
        let server = identity.server([Mode::Plain, Mode::Tls12][round / 2 % 2]);
        let mut victim = Some(round / 4 % 2 == 0);
        let flip = |is_clients: bool, flight: &mut [u8]| {
            if victim.take_if(|victim| *victim == is_clients).is_some() {
                let length = usize::from(u16::from_be_bytes([flight[3], flight[4]]));
                flight[5 + random.usize(..length)] ^= 1 << random.u8(..8);
            }
        };
        let outcome = connect_through(&client, &server, flip).await;
        assert!(outcome.is_err(), "round {round}");
    }
}

#[tokio::test(start_paused = true)]
async fn every_hello_still_checks_the_name_the_issuer_the_pin_and_the_signature() {
    let (identity, stranger) = (Identity::new(), Identity::new());
    let thief = Identity {
        certificate: identity.certificate.clone(),
        ..Identity::new()
    };
    let renamed = TlsOptions {
        server_name: "other.test".try_into().unwrap(),
        ..options(identity.roots())
    };
    for (browser, mode) in HELLOS
        .into_iter()
        .flat_map(|it| MODES.map(|mode| (it, mode)))
    {
        for (options, shown, expected) in [
            (renamed.clone(), &identity, "check `sni`"),
            (options(identity.roots()), &stranger, "not acceptable"),
            (options(identity.pin()), &stranger, "does not match"),
            (options(identity.roots()), &thief, "not signed with its key"),
            (options(Trust::Anything), &thief, "not signed with its key"),
        ] {
            let client = Client::new(&options, browser, None, Concessions::default()).unwrap();
            let failure = connect(&client, &shown.server(mode)).await.unwrap_err();
            assert!(failure.error.to_string().contains(expected), "{failure:?}");
            assert_eq!(failure.retry, None);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_odd_certificate_passes_unchecked_or_pinned_if_its_key_signs() {
    let critical = Identity::with(&rcgen::PKCS_ECDSA_P256_SHA256, |params| {
        let mut extension = rcgen::CustomExtension::from_oid_content(&[1, 2, 3], vec![5, 0]);
        extension.set_criticality(true);
        params.custom_extensions.push(extension);
    });
    let mut old = Identity::new();
    let mut der = old.certificate.to_vec();
    let version = der.windows(5).position(|it| it == [0xa0, 3, 2, 1, 2]);
    der[version.unwrap() + 4] = 0;
    old.certificate = der.into();
    for (odd, mode) in [&critical, &old]
        .into_iter()
        .flat_map(|it| MODES.map(|mode| (it, mode)))
    {
        let thief = Identity {
            certificate: odd.certificate.clone(),
            ..Identity::new()
        };
        for trust in [Trust::Anything, odd.pin()] {
            let new = || client(None, trust.clone());
            connect(&new(), &odd.server(mode)).await.unwrap();
            let failure = connect(&new(), &thief.server(mode)).await.unwrap_err();
            assert!(failure.error.to_string().contains("not signed with"));
        }
        let by_roots = client(None, Identity::new().roots());
        let failure = connect(&by_roots, &odd.server(mode)).await.unwrap_err();
        assert!(failure.error.to_string().contains("its own SHA-256"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_cannot_take_a_browser_gets_a_hello_that_it_can() {
    let mut only_h3 = Identity::new().server(Mode::Plain);
    only_h3.alpn_protocols = vec![b"h3".into()];
    let ed25519 = Identity::with(&rcgen::PKCS_ED25519, |_| {}).server(Mode::Plain);
    for browser in BROWSERS {
        for (server, words) in [(&only_h3, "ALPN"), (&ed25519, "no effect")] {
            let first = connect(&client(browser, Trust::Anything), server).await;
            let concessions = first.unwrap_err().retry.unwrap();
            assert!(concessions.describe().unwrap().contains(words));
            let second = Client::new(&options(Trust::Anything), browser, None, concessions);
            connect(&second.unwrap(), server).await.unwrap();
        }
        let mut asked = options(Trust::Anything);
        asked.alpn.push("h2".into());
        let client = Client::new(&asked, browser, None, Concessions::default()).unwrap();
        let failure = connect(&client, &only_h3).await.unwrap_err();
        assert!(failure.retry.is_none() && failure.error.to_string().contains("`alpn`"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_declared_decoy_leaves_the_hello_as_it_was() {
    let unsolicited = rustls::PeerMisbehaved::UnsolicitedEncryptedExtension.into();
    let declared = Concessions::default().after(&unsolicited, true).unwrap();
    assert_eq!(declared.describe(), None);
    assert!(declared.after(&unsolicited, true).unwrap().no_browser);
    let mut shapes = Vec::new();
    for concessions in [Concessions::default(), declared] {
        let new = || Client::new(&options(Trust::Anything), BROWSERS[1], None, concessions);
        let hello = first_hello(&new().unwrap()).await.extensions.into_iter();
        shapes.push(
            hello
                .map(|(kind, body)| (kind, body.len()))
                .collect::<Vec<_>>(),
        );
        let (client, server) = (new().unwrap(), Identity::new().server(Mode::Retry));
        connect(&client, &server).await.unwrap();
        assert_eq!(
            connect(&client, &server).await.unwrap(),
            HandshakeKind::Resumed
        );
    }
    assert_eq!(shapes[0], shapes[1]);
}

#[tokio::test(start_paused = true)]
async fn with_no_browser_the_only_share_is_x25519() {
    let hello = first_hello(&client(None, Trust::Anything)).await;
    let shares = entries(hello.get(kind::KEY_SHARES).unwrap()).unwrap();
    assert_eq!(shares.iter().map(|it| it.0).collect::<Vec<_>>(), [0x001d]);
    assert_eq!((hello.get(kind::ALPN), hello.get(kind::ECH)), (None, None));
}

#[test]
fn chrome_orders_its_ciphers_by_the_cpu_as_the_captures_do() {
    let captures: [(bool, &[u8]); 2] = [
        (true, include_bytes!("samples/chromium.bin")),
        (false, include_bytes!("samples/chromium-noaes.bin")),
    ];
    for (has_aes, capture) in captures {
        let real = Hello::parse(&capture[5..]).unwrap();
        let template = Template::draw(Browser::Chrome.profile(), has_aes).unwrap();
        let ours = template.fill(&real, &real).unwrap();
        assert!(is_grease(ours.ciphers[0]) && is_grease(real.ciphers[0]));
        assert_eq!(ours.ciphers[1..], real.ciphers[1..]);
        let ech_suite = |hello: &Hello| hello.get(kind::ECH).unwrap()[..5].to_vec();
        assert_eq!(ech_suite(&ours), ech_suite(&real));
    }
}

#[derive(Debug)]
struct Compressor(Algorithm);

impl CertCompressor for Compressor {
    fn compress(&self, input: Vec<u8>, _: CompressionLevel) -> Result<Vec<u8>, CompressionFailed> {
        let mut output = Vec::new();
        match self.0 {
            Algorithm::Zlib => {
                let mut zlib =
                    flate2::read::ZlibEncoder::new(&input[..], flate2::Compression::fast());
                zlib.read_to_end(&mut output).unwrap();
            }
            // The largest window, one stored block, and an empty last one.
            Algorithm::Brotli => {
                let header = 0x80_000f | ((input.len() - 1) << 7);
                output = [&header.to_le_bytes()[..3], &input, &[3]].concat();
            }
            _ => {
                let level = ruzstd::encoding::CompressionLevel::Fastest;
                output = ruzstd::encoding::compress_to_vec(&input[..], level);
            }
        }
        Ok(output)
    }

    fn algorithm(&self) -> Algorithm {
        self.0
    }
}

#[tokio::test(start_paused = true)]
async fn a_certificate_may_come_compressed_in_any_way_that_we_offer() {
    static COMPRESSORS: [Compressor; 3] = [
        Compressor(Algorithm::Zlib),
        Compressor(Algorithm::Brotli),
        Compressor(Algorithm::Zstd),
    ];
    let identity = Identity::new();
    for (compressor, decompressor) in COMPRESSORS.iter().zip(compression::ALL) {
        let mut server = identity.server(Mode::Plain);
        server.cert_compressors = vec![compressor];
        let client = client(Some(Browser::Firefox), identity.roots());
        connect(&client, &server).await.unwrap();

        let packed = compressor.compress(vec![7; 500], CompressionLevel::Interactive);
        let packed = packed.unwrap();
        for (length, fits) in [(499, false), (500, true), (501, false)] {
            let outcome = decompressor.decompress(&packed, &mut vec![0; length]);
            assert_eq!(outcome.is_ok(), fits, "{compressor:?}");
        }
    }
    // From the reference encoder, with a window of 16 MiB and words from its dictionary.
    let packed = b"\x1f\x4f\x00\x78\x24\xe8\xfa\x10\x60\x84\x71\x46\x62\x81\xa1\xac\x81\x0d\
                   \x1f\x62\x08";
    let mut text = [0; 80];
    compression::ALL[1].decompress(packed, &mut text).unwrap();
    assert!(text.ends_with(b", the international certificate authority"));
}

/// RFC 9180, appendices A.1.1 and A.2.1: the two keys, the encapsulated one, and two messages.
#[test]
fn hpke_gives_the_published_ciphertexts() {
    let aes = [
        "52c4a758a802cd8b936eceea314432798d5baf2d7e9235dc084ab1b9cfa2f736",
        "3948cfe0ad1ddb695d780e59077195da6c56506b027329794ab02bca80815c4d",
        "37fda3567bdbd628e88668c3c8d7e97d1d1253b6d4ea6d44c150f741f1bf4431",
        "f938558b5d72f1a23810b4be2ab4f84331acc02fc97babc53a52ae8218a355a96d8770ac83d07bea87e13c512a",
        "af2d7e9ac9ae7e270f46ba1f975be53c09f8d875bdc8535458c2494e8a6eab251c03d0c22a56b8ca42c2063b84",
    ];
    let chacha = [
        "f4ec9b33b792c372c1d2c2063507b684ef925b8c75a42dbcbf57d63ccd381600",
        "4310ee97d88cc1f088a5576c77ab0cf5c3ac797f3d95139c6c84b5429c59662a",
        "1afa08d3dec047a643885163f1180476fa7ddb54c6a8029ea33f95796bf2ac4a",
        "1c5250d8034ec2b784ba2cfd69dbdb8af406cfe3ff938e131f0def8c8b60b4db21993c62ce81883d2dd1b51a28",
        "6b53c051e4199c518de79594e1c4ab18b96f081549d45ce015be002090bb119e85285337cc95ba5f59992dc98c",
    ];
    for (cipher, vector) in [
        (hpke::Cipher::Aes128Gcm, aes),
        (hpke::Cipher::ChaCha20Poly1305, chacha),
    ] {
        let [ephemeral, receiver, encapsulated, first, second] = vector.map(hex);
        let ephemeral = Box::new(reality::Key::new(ephemeral.try_into().unwrap()));
        let info = b"Ode on a Grecian Urn";
        let mut sender = hpke::Sender::new(cipher, ephemeral, &receiver, info).unwrap();
        assert_eq!(sender.encapsulated, encapsulated);
        for (associated, sealed) in [(b"Count-0", first), (b"Count-1", second)] {
            let found = sender.seal(associated, b"Beauty is truth, truth beauty");
            assert_eq!(found.unwrap(), sealed);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_without_our_ech_key_is_refused_and_never_sees_the_name() {
    let list = ech_list([9; 32]);
    let identity = Identity::new();
    for (browser, mode) in HELLOS
        .into_iter()
        .flat_map(|it| MODES.map(|mode| (it, mode)))
    {
        for trust in [identity.roots(), Trust::Anything] {
            let list = Some(list.clone());
            let client = Client::new(&options(trust), browser, list, Concessions::default());
            let mut sent = Vec::new();
            let note = |is_clients: bool, flight: &mut [u8]| {
                sent.extend(flight.iter().copied().filter(|_| is_clients));
            };
            let outcome = connect_through(&client.unwrap(), &identity.server(mode), note).await;
            let failure = outcome.unwrap_err();
            assert!(
                failure.error == Error::EchRefused || mode == Mode::Tls12,
                "{failure:?}"
            );
            let shows = |name: &str| sent.windows(name.len()).any(|it| it == name.as_bytes());
            assert!(shows("public.test") && !shows(NAME));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_ordinary_server_passes_for_a_reality_one() {
    for (browser, mode) in HELLOS
        .into_iter()
        .flat_map(|it| MODES.map(|mode| (it, mode)))
    {
        let client = client(browser, checks::reality([9; 32]));
        let failure = connect(&client, &Identity::new().server(mode))
            .await
            .unwrap_err();
        let message = failure.error.to_string();
        for cause in ["`public-key`", "`short-id`", "clock"] {
            assert!(message.contains(cause), "{message}");
        }
        assert_eq!(failure.retry, None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_is_told_that_ech_was_required() {
    for browser in HELLOS {
        let (options, list) = (options(Trust::Anything), Some(ech_list([9; 32])));
        let client = Client::new(&options, browser, list, Concessions::default()).unwrap();
        let server = Arc::new(Identity::new().server(Mode::Plain));
        let mut server = ServerConnection::new(server).unwrap();
        converse(&client, &mut server, |_, _| {}).await.unwrap_err();
        let alert = rustls::Error::AlertReceived(AlertDescription::EncryptedClientHelloRequired);
        assert_eq!(server.process_new_packets().err(), Some(alert));
    }
}

/// A `HelloRetryRequest` for P-384, with an ECH extension.
fn retry_request(cipher: u16) -> Vec<u8> {
    let mut record = checks::REPLIES[0][1..].to_vec();
    record[76..78].copy_from_slice(&cipher.to_be_bytes());
    record
}

#[test]
fn under_ech_a_retry_request_for_a_tls_12_cipher_is_refused() {
    for browser in HELLOS {
        let (options, list) = (options(Trust::Anything), Some(ech_list([9; 32])));
        let client = Client::new(&options, browser, list, Concessions::default()).unwrap();
        let (failure, sent) = checks::answer(&client, &retry_request(0xc02b));
        let message = failure.error.to_string();
        assert!(message.contains("UnofferedCipherSuite"), "{message}");
        assert!(
            sent.ends_with(&[21, 3, 3, 0, 2, 2, 47]),
            "illegal_parameter"
        );
    }
}

#[test]
fn a_retry_request_may_answer_the_decoy() {
    let request = retry_request(0x1301);
    for browser in BROWSERS {
        let (failure, _) = checks::answer(&client(browser, Trust::Anything), &request);
        let concessions = failure.retry.unwrap();
        assert_eq!(concessions.describe(), None);
        let client = Client::new(&options(Trust::Anything), browser, None, concessions).unwrap();
        let (failure, _) = checks::answer(&client, &request);
        assert_eq!(failure.error.to_string(), "the server hung up");
    }
}

#[test]
fn a_second_hello_that_drops_its_ticket_changes_nothing_else() {
    let first = Hello::parse(&include_bytes!("samples/firefox-resumed.bin")[5..]).unwrap();
    let mut second = first.clone();
    assert_eq!(second.extensions.pop().unwrap().0, kind::PRE_SHARED_KEY);
    for browser in [Browser::Chrome, Browser::Firefox] {
        let mut shaper = Shaper::new(Template::draw(browser.profile(), true).unwrap());
        let [mut expected, found] = [&first, &second].map(|own| {
            let record = [vec![22, 3, 3], hello::prefixed(2, &own.message())].concat();
            Hello::parse(&shaper.outgoing(&record).unwrap()[5..]).unwrap()
        });
        expected.extensions.pop();
        assert_eq!(found, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_forged_alert_takes_away_neither_ml_kem_nor_ech() {
    let handshake_failure = [21, 3, 3, 0, 2, 2, 40];
    for browser in BROWSERS {
        for (list, name) in [(None, NAME), (Some(ech_list([9; 32])), "public.test")] {
            let options = options(Trust::Anything);
            let new = |concessions| Client::new(&options, browser, list.clone(), concessions);
            let first = new(Concessions::default()).unwrap();
            let concessions = checks::answer(&first, &handshake_failure).0.retry.unwrap();
            assert!(concessions.no_browser);
            let hello = first_hello(&new(concessions).unwrap()).await;
            let shares = entries(hello.get(kind::KEY_SHARES).unwrap()).unwrap();
            let groups: Vec<u16> = shares.iter().map(|it| it.0).collect();
            assert_eq!(groups, [0x11ec, 0x001d]);
            assert_eq!(&hello.get(kind::SERVER_NAME).unwrap()[5..], name.as_bytes());
        }
    }
}

#[test]
fn tls_12_is_refused_from_a_server_that_says_it_has_tls_13() {
    let mut reply = checks::REPLIES[3][1..].to_vec();
    reply[35..43].copy_from_slice(b"DOWNGRD\x01");
    for browser in HELLOS {
        let (failure, _) = checks::answer(&client(browser, Trust::Anything), &reply);
        assert!(failure.error.to_string().contains("AttemptedDowngrade"));
        assert_eq!(failure.retry, None);
    }
}

#[test]
fn a_key_of_zeros_is_blamed_and_nothing_is_sent() {
    let usual = Concessions::default();
    let reality = Client::new(&options(checks::reality([0; 32])), None, None, usual);
    assert!(reality.err().unwrap().to_string().contains("`public-key`"));
    for browser in HELLOS {
        let list = Some(ech_list([0; 32]));
        let client = Client::new(&options(Trust::Anything), browser, list, usual).unwrap();
        let (failure, sent) = checks::answer(&client, &[]);
        assert!(failure.error.to_string().contains("key in the ECH config"));
        assert!(sent.is_empty());
    }
}
