//! Which certificates a server may show, and how to explain a refusal.

use std::sync::Arc;

use parking_lot::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::crypto::ring::kx_group;
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, CipherSuite, ClientConfig, DigitallySignedStruct, RootCertStore,
    SignatureScheme,
};

/// rustls keeps eight tickets a server, and needs room for two servers to keep any.
const TICKETS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsOptions {
    /// Sent as SNI, unless it is an address, and checked against the certificate.
    pub server_name: ServerName<'static>,
    pub alpn: Vec<String>,
    pub trust: Trust,
}

/// What makes a server's certificate acceptable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trust {
    SystemRoots,
    /// The certificates of `ca-file`.
    Roots(Arc<[CertificateDer<'static>]>),
    /// The SHA-256 of a certificate that the server must present.
    Pin([u8; 32]),
    Anything,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the server's certificate is not acceptable: {0}")]
    Certificate(String),
    #[error("the server's certificate is {0} by this router's clock; is the clock right?")]
    Clock(&'static str),
    #[error("{0}")]
    Protocol(String),
}

pub fn client_config(options: &TlsOptions) -> Result<Arc<ClientConfig>, Error> {
    let provider = Arc::new(provider());
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let mut config = match &options.trust {
        Trust::SystemRoots => builder.with_root_certificates(system_roots()?),
        trust => builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier {
                trust: trust.clone(),
                provider,
            })),
    }
    .with_no_client_auth();
    config.alpn_protocols = options
        .alpn
        .iter()
        .map(|name| name.clone().into_bytes())
        .collect();
    config.resumption = Resumption::in_memory_sessions(TICKETS);
    Ok(Arc::new(config))
}

/// The system's CA certificates, read once. A failure is not kept, so installing them is enough.
pub fn system_roots() -> Result<Arc<RootCertStore>, Error> {
    static ROOTS: Mutex<Option<Arc<RootCertStore>>> = Mutex::new(None);
    let mut cached = ROOTS.lock();
    if let Some(roots) = &*cached {
        return Ok(roots.clone());
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        return Err(Error::Certificate(
            "this system has no CA certificates; install ca-bundle".into(),
        ));
    }
    Ok(cached.insert(Arc::new(roots)).clone())
}

/// Servers mostly follow our order, so the cipher that is cheapest on this CPU goes first.
pub fn provider() -> CryptoProvider {
    #[cfg(target_arch = "x86_64")]
    let has_aes = is_x86_feature_detected!("aes");
    #[cfg(target_arch = "aarch64")]
    let has_aes = std::arch::is_aarch64_feature_detected!("aes");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let has_aes = false;

    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but is small and builds for MIPS"
    )]
    let mut provider = rustls::crypto::ring::default_provider();
    provider
        .cipher_suites
        .sort_by_key(|suite| match suite.suite() {
            CipherSuite::TLS13_AES_128_GCM_SHA256 if has_aes => 0,
            CipherSuite::TLS13_CHACHA20_POLY1305_SHA256 if !has_aes => 0,
            _ if suite.tls13().is_some() => 1,
            _ => 2,
        });
    // Only the first gets a key share. ring's own first, P-384, is slow and no other client's.
    provider.kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    provider
}

#[derive(Debug)]
struct Verifier {
    trust: Trust,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let mut roots = RootCertStore::empty();
        match &self.trust {
            Trust::Anything => return Ok(ServerCertVerified::assertion()),
            Trust::Pin(pin) => {
                let pinned = |cert: &CertificateDer<'_>| {
                    ring::digest::digest(&ring::digest::SHA256, cert).as_ref() == pin
                };
                if pinned(leaf) {
                    return Ok(ServerCertVerified::assertion());
                }
                // Anyone can attach a pinned CA to a chain, so the leaf must really come from it.
                let issuer = chain.iter().find(|cert| pinned(cert));
                roots.add(
                    issuer
                        .ok_or(CertificateError::ApplicationVerificationFailure)?
                        .clone(),
                )?;
            }
            Trust::Roots(certificates) => {
                roots.add_parsable_certificates(certificates.iter().cloned());
            }
            Trust::SystemRoots => {}
        }
        let verdict =
            WebPkiServerVerifier::builder_with_provider(Arc::new(roots), self.provider.clone())
                .build()
                .map_err(|_| CertificateError::UnknownIssuer)?
                .verify_server_cert(leaf, chain, name, ocsp, now);
        // `openssl req -x509` marks a self-signed leaf as a CA. Path building refuses that, but only
        // after it has checked the dates.
        if let Err(rustls::Error::InvalidCertificate(CertificateError::Other(_))) = verdict
            && matches!(&self.trust, Trust::Roots(certificates) if certificates.iter().any(|cert| cert == leaf))
        {
            rustls::client::verify_server_name(&leaf.try_into()?, name)?;
            return Ok(ServerCertVerified::assertion());
        }
        verdict
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(
            message,
            cert,
            signed,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(
            message,
            cert,
            signed,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider
            .signature_verification_algorithms
            .supported_schemes()
    }
}

impl From<rustls::Error> for Error {
    fn from(error: rustls::Error) -> Self {
        use CertificateError as Cause;
        let rustls::Error::InvalidCertificate(cause) = error else {
            return Self::Protocol(error.to_string());
        };
        Self::Certificate(match cause {
            Cause::NotValidYet | Cause::NotValidYetContext { .. } => {
                return Self::Clock("not valid yet");
            }
            Cause::Expired | Cause::ExpiredContext { .. } => return Self::Clock("expired"),
            Cause::ApplicationVerificationFailure => "it does not match `fingerprint`".into(),
            Cause::UnknownIssuer => {
                "its issuer is unknown; for a private CA, set `ca-file` or `fingerprint`".into()
            }
            Cause::NotValidForName | Cause::NotValidForNameContext { .. } => {
                format!(
                    "{}; check `sni`",
                    crate::text::reason(cause.to_string().as_bytes())
                )
            }
            other => format!("{other}; if it is self-signed, set `ca-file` or `fingerprint`"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_self_signed_ca_file_is_still_held_to_its_name_and_dates() {
        let issue = |last_year| {
            let mut params = rcgen::CertificateParams::new(["node.test".into()]).unwrap();
            params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
            params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
            params
                .self_signed(&rcgen::KeyPair::generate().unwrap())
                .unwrap()
                .der()
                .clone()
        };
        let verify = |trusted: &CertificateDer<'static>, shown, name: &'static str| {
            let verifier = Verifier {
                trust: Trust::Roots([trusted.clone()].into()),
                provider: Arc::new(provider()),
            };
            let verdict = verifier.verify_server_cert(
                shown,
                &[],
                &name.try_into().unwrap(),
                &[],
                UnixTime::now(),
            );
            verdict.map(drop).map_err(Error::from)
        };
        let (good, stranger, expired) = (issue(2999), issue(2999), issue(2001));
        assert_eq!(verify(&good, &good, "node.test"), Ok(()));
        assert!(verify(&good, &good, "other.test").is_err());
        assert!(verify(&good, &stranger, "node.test").is_err());
        assert_eq!(
            verify(&expired, &expired, "node.test"),
            Err(Error::Clock("expired"))
        );
    }
}
