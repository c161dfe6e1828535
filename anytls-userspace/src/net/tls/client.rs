//! The handshake with a node, on rustls's unbuffered API.

use std::io;
use std::sync::Arc;

use rustls::client::{EchConfig, EchGreaseConfig, Resumption, UnbufferedClientConnection};
use rustls::crypto::hpke::HpkePublicKey;
use rustls::crypto::ring::kx_group::X25519;
use rustls::pki_types::ServerName;
use rustls::unbuffered::{ConnectionState, EncodeError, EncodeTlsData};
use rustls::version::TLS13;
use rustls::{CertificateError, ClientConfig, PeerIncompatible};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::browser::{self, Browser, Profile};
use super::cipher::record_length;
use super::concessions::Concessions;
use super::error::Error;
use super::options::{TlsOptions, Trust};
use super::reality::{self, RealityKey};
use super::records::Records;
use super::shaper::{self, Shaper};
use super::template::Template;
use super::{compression, config, hpke_suites, key_exchange, transcript};

/// The largest handshake message that rustls takes, and one more record.
const MAX_UNFINISHED: usize = 84 * 1024;
const READ_SIZE: usize = 4096;
const CHANGE_CIPHER_SPEC: &[u8] = &[20, 3, 3, 0, 1, 1];

/// Makes handshakes with one server, and keeps its tickets.
pub struct Client {
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
    profile: Option<&'static Profile>,
    reality: Option<Arc<RealityKey>>,
    added_alpn: bool,
    pub ech_list: Option<Arc<[u8]>>,
    pub concessions: Concessions,
}

pub struct Secured {
    pub records: Records,
    /// What has arrived after the handshake's last record.
    pub unfinished: Vec<u8>,
}

#[derive(Debug)]
pub struct Failure {
    pub error: Error,
    /// Set if a new connection may succeed with these.
    pub retry: Option<Concessions>,
}

enum Stop {
    Rustls(rustls::Error),
    Other(String),
}

pub fn check_ech_list(list: &[u8]) -> Result<(), Error> {
    ech_config(list).map(drop)
}

fn ech_config(list: &[u8]) -> Result<EchConfig, Error> {
    EchConfig::new(list.into(), &hpke_suites::ALL).map_err(|_| {
        Error::Protocol("the ECH config is damaged, or has no X25519 key for HKDF-SHA256".into())
    })
}

impl Client {
    /// It may have to read the system's CA certificates, so it can block.
    pub fn new(
        options: &TlsOptions,
        browser: Option<Browser>,
        ech_list: Option<Arc<[u8]>>,
        concessions: Concessions,
    ) -> Result<Self, Error> {
        let (reality, browser) = match &options.trust {
            // REALITY's token goes in by the rewrite, and is pointless in a hello that stands out.
            Trust::Reality(key) => (Some(key.clone()), browser.or(Some(Browser::Chrome))),
            _ => (None, browser),
        };
        if let Some(key) = &reality {
            key.check()?;
        }
        let wanted = browser.map(Browser::profile);
        let profile = wanted.filter(|_| reality.is_some() || !concessions.no_browser);
        let mut provider = config::provider();
        // Anyone on the path can forge the alert that ends the disguise, so ML-KEM must outlast it.
        if let Some(wanted) = wanted {
            provider.kx_groups = key_exchange::groups(wanted);
        }
        if profile.is_some() {
            provider.cipher_suites.clone_from(&transcript::SUITES);
        }
        // Under ECH, rustls panics if a `HelloRetryRequest` names a TLS 1.2 suite that it has.
        if ech_list.is_some() {
            provider.cipher_suites.retain(|it| it.tls13().is_some());
        }
        let builder = ClientConfig::builder_with_provider(Arc::new(provider));
        let builder = if let Some(list) = &ech_list {
            builder.with_ech(ech_config(list)?.into())
        } else if reality.is_some() {
            builder.with_protocol_versions(&[&TLS13])
        } else if profile.is_some() && concessions.declare_decoy {
            let key = HpkePublicKey(X25519.start()?.pub_key().to_vec());
            builder.with_ech(EchGreaseConfig::new(hpke_suites::ALL[0], key).into())
        } else {
            builder.with_safe_default_protocol_versions()
        };
        let mut config = config::complete(builder?, options)?;
        config.enable_secret_extraction = true;
        let added_alpn = profile.is_some() && options.alpn.is_empty() && !concessions.no_alpn;
        if added_alpn {
            config.alpn_protocols = browser::ALPN.map(Vec::from).into();
        }
        if let Some(profile) = profile {
            config.kx_selector = profile;
            config.cert_decompressors = compression::ALL.into();
        }
        // Both change the hello after a ticket's binder has been made over it.
        if reality.is_some() || ech_list.is_some() {
            config.resumption = Resumption::disabled();
        }
        Ok(Self {
            config: Arc::new(config),
            name: options.server_name.clone(),
            profile,
            reality,
            added_alpn,
            ech_list,
            concessions,
        })
    }

    pub async fn handshake(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> Result<Secured, Failure> {
        let mut shaper = None;
        let outcome = self.run(stream, &mut shaper).await;
        outcome.map_err(|stop| self.explain(stop, shaper.as_deref()))
    }

    async fn run(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        shaper: &mut Option<Box<Shaper>>,
    ) -> Result<Secured, Stop> {
        if let Some(profile) = self.profile {
            let template = Template::draw(profile, config::has_aes())?;
            let shaper = shaper.insert(Box::new(Shaper::new(template)));
            shaper.wants_ech = self.ech_list.is_some();
            shaper.reality = self.reality.clone().map(reality::Handshake::new);
        }
        let start = || UnbufferedClientConnection::new(self.config.clone(), self.name.clone());
        let mut tls = shaper::lend(shaper, start)?;
        let (mut input, mut output) = (Vec::new(), Vec::new());
        // The whole records at the front of `input` that rustls has seen, and still needs.
        let mut seen = 0;
        loop {
            // One more record at a time, so that rustls takes none that follows the handshake.
            let next = record_length(&input[seen..]).filter(|it| seen + it <= input.len());
            let shown = next.map_or(input.len(), |length| seen + length);
            match advance(&mut tls, shaper, &mut input[..shown], &mut output) {
                Ok(taken) => {
                    input.drain(..taken);
                    seen = (seen + next.unwrap_or(0)).saturating_sub(taken);
                }
                Err(stop) => {
                    if matches!(stop, Stop::Rustls(_)) {
                        add_alert(&mut tls, &mut output);
                        // The dial has failed, whether or not the server hears why.
                        let _ = stream.write_all(&output).await;
                    }
                    return Err(stop);
                }
            }
            // Browsers send that record with their Finished, not in a packet of its own.
            if output != CHANGE_CIPHER_SPEC {
                stream.write_all(&std::mem::take(&mut output)).await?;
            }
            if input.len() > MAX_UNFINISHED {
                return Err(Stop::Other("a TLS message is too large".into()));
            }
            if !tls.is_handshaking() {
                return Ok(Secured {
                    records: Records::new(tls)?,
                    unfinished: input,
                });
            }
            input.reserve(READ_SIZE);
            if next.is_none() && stream.read_buf(&mut input).await? == 0 {
                return Err(Stop::hung_up());
            }
        }
    }

    fn explain(&self, stop: Stop, shaper: Option<&Shaper>) -> Failure {
        let reality = shaper.and_then(|it| it.reality.as_ref());
        let mut retry = None;
        let error = match stop {
            Stop::Other(cause) => Error::Protocol(cause),
            // Only a cover site would speak TLS 1.2, ask for another hello, or the like.
            Stop::Rustls(error) if reality.is_some_and(|it| !it.saw_certificate) => {
                Error::Protocol(format!("{} ({error})", reality::REFUSED))
            }
            Stop::Rustls(error) if self.ech_list.is_some() && self.refuses_ech(&error) => {
                Error::EchRefused
            }
            Stop::Rustls(error) => {
                if self.profile.is_some() && reality.is_none() {
                    retry = self.concessions.after(&error, self.added_alpn);
                }
                error.into()
            }
        };
        Failure { error, retry }
    }

    /// A server that cannot open the inner hello answers the outer one, whose name rustls checks.
    fn refuses_ech(&self, error: &rustls::Error) -> bool {
        match error {
            rustls::Error::PeerIncompatible(cause) => matches!(
                cause,
                PeerIncompatible::ServerRejectedEncryptedClientHello(_)
                    | PeerIncompatible::ServerTlsVersionIsDisabledByOurConfig
            ),
            rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext {
                expected,
                ..
            }) => *expected != self.name,
            _ => false,
        }
    }
}

/// Has rustls take what it can of `input`, and adds its replies to `output`. Returns how much of
/// `input` it is done with.
fn advance(
    tls: &mut UnbufferedClientConnection,
    shaper: &mut Option<Box<Shaper>>,
    input: &mut [u8],
    output: &mut Vec<u8>,
) -> Result<usize, Stop> {
    let mut taken = 0;
    loop {
        let borrowed = (&mut *tls, &mut input[taken..]);
        let status = shaper::lend(shaper, move || {
            let (tls, input) = { borrowed };
            tls.process_tls_records(input)
        });
        taken += status.discard;
        match status.state? {
            ConnectionState::EncodeTlsData(mut data) => {
                let record = encode(&mut data);
                let record = match shaper {
                    Some(shaper) => record.and_then(|record| shaper.outgoing(&record)),
                    None => record,
                };
                output.extend(record.ok_or(Stop::Other("cannot write our hello".into()))?);
            }
            ConnectionState::TransmitTlsData(data) => data.done(),
            ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_) => {
                return Ok(taken);
            }
            _ => return Err(Stop::hung_up()),
        }
    }
}

/// Adds what rustls queued as it failed: an alert that says why (RFC 8446, section 6.2).
fn add_alert(tls: &mut UnbufferedClientConnection, output: &mut Vec<u8>) {
    // While it has a record to send, rustls does not look at its input.
    while tls.wants_write()
        && let Ok(ConnectionState::EncodeTlsData(mut data)) = tls.process_tls_records(&mut []).state
        && let Some(record) = encode(&mut data)
    {
        output.extend(record);
    }
}

fn encode<Side>(data: &mut EncodeTlsData<'_, Side>) -> Option<Vec<u8>> {
    let Err(EncodeError::InsufficientSize(short)) = data.encode(&mut []) else {
        return None;
    };
    let mut record = vec![0; short.required_size];
    data.encode(&mut record).ok()?;
    Some(record)
}

impl Stop {
    fn hung_up() -> Self {
        Self::Other("the server hung up".into())
    }
}

impl From<rustls::Error> for Stop {
    fn from(error: rustls::Error) -> Self {
        Self::Rustls(error)
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Other(error.to_string())
    }
}
