//! Which certificates a server may show, where the system's roots do not decide.

use std::sync::Arc;

use ring::digest::{SHA256, digest};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::error::bad_certificate;
use super::options::Trust;
use super::{reality, shaper, x509};

#[derive(Debug)]
pub struct Verifier {
    pub trust: Trust,
    pub provider: Arc<CryptoProvider>,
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
            Trust::Reality(_) => {
                let is_proof = shaper::with(|it| Some(it.reality.as_mut()?.check(leaf)));
                return match is_proof.flatten() {
                    Some(true) => Ok(ServerCertVerified::assertion()),
                    _ => Err(bad_certificate(format!(
                        "it is the cover site's, so {}",
                        reality::REFUSED
                    ))),
                };
            }
            Trust::Pin(pins) => {
                let pinned = |cert: &CertificateDer<'_>| {
                    let found = digest(&SHA256, cert);
                    pins.iter().any(|pin| pin == found.as_ref())
                };
                if pinned(leaf) {
                    return Ok(ServerCertVerified::assertion());
                }
                // Anyone can attach a pinned CA to a chain, so the leaf must really come from it.
                let issuers = chain.iter().filter(|cert| pinned(cert));
                roots.add_parsable_certificates(issuers.cloned());
                if roots.is_empty() {
                    return Err(bad_certificate("it does not match `fingerprint`"));
                }
            }
            Trust::Roots(certificates) => {
                roots.add_parsable_certificates(certificates.iter().cloned());
            }
            Trust::SystemRoots => {}
        }
        if let Err(rustls::Error::InvalidCertificate(cause)) = ParsedCertificate::try_from(leaf) {
            return Err(bad_certificate(format!(
                "no CA can vouch for one of its form ({cause}); set `fingerprint` to its own SHA-256"
            )));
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
        let algorithms = &self.provider.signature_verification_algorithms;
        check_signature(cert, |cert| {
            verify_tls12_signature(message, cert, signed, algorithms)
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        check_signature(cert, |cert| {
            verify_tls13_signature(message, cert, signed, algorithms)
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider
            .signature_verification_algorithms
            .supported_schemes()
    }
}

/// Has rustls check the handshake's signature against the key in `leaf`, which is already trusted.
/// If rustls cannot read `leaf`, as with X.509 version 1, it gets the key in a wrapper that it can.
fn check_signature(
    leaf: &CertificateDer<'_>,
    check: impl FnOnce(&CertificateDer<'_>) -> Result<HandshakeSignatureValid, rustls::Error>,
) -> Result<HandshakeSignatureValid, rustls::Error> {
    let key = x509::public_key(leaf).ok_or_else(|| bad_certificate("it is not X.509"));
    let verdict = match ParsedCertificate::try_from(leaf) {
        Ok(_) => check(leaf),
        Err(_) => check(&x509::wrap(key.clone()?).into()),
    };
    verdict.map_err(|error| match key.ok().and_then(x509::unusable) {
        Some(kind) => bad_certificate(format!(
            "it has {kind}; the server needs P-256, P-384, Ed25519, or RSA of 2048 to 8192 bits"
        )),
        None if matches!(error, rustls::Error::InvalidCertificate(_)) => {
            bad_certificate("the handshake is not signed with its key")
        }
        None => error,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::tls::Error;
    use crate::net::tls::config::provider;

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
