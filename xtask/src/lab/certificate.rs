//! A certificate authority that exists for one lab.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::payload;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    path: PathBuf,
}

/// A server's certificate, with its key.
pub struct Identity {
    certificate: rcgen::Certificate,
    key: KeyPair,
}

impl Authority {
    /// Makes an authority unrelated to any other, and writes its certificate in `dir`.
    pub fn new(dir: &Path) -> Self {
        let name = format!("ca-{:08x}", fastrand::u32(..));
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, &name);
        let key = KeyPair::generate().expect("a key");
        let issuer = CertifiedIssuer::self_signed(params, key).expect("a certificate");
        let path = dir.join(name + ".pem");
        fs::write(&path, issuer.pem()).expect("a writable folder");
        Self { issuer, path }
    }

    /// The authority's certificate in PEM, for `ca-file` and `SSL_CERT_FILE`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Issues a certificate for host names and addresses.
    pub fn issue(&self, names: &[&str]) -> Identity {
        self.issue_with(names, |_| {})
    }

    /// Like [`Self::issue`], after `adjust` has had its say, on the dates for instance.
    pub fn issue_with(
        &self,
        names: &[&str],
        adjust: impl FnOnce(&mut CertificateParams),
    ) -> Identity {
        let names: Vec<String> = names.iter().map(|&name| name.to_owned()).collect();
        let mut params = CertificateParams::new(names).expect("valid names");
        adjust(&mut params);
        let key = KeyPair::generate().expect("a key");
        let certificate = params.signed_by(&key, &self.issuer).expect("a certificate");
        Identity { certificate, key }
    }

    /// For a TLS client that trusts this authority alone.
    pub fn client_config(&self) -> Arc<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).expect("a valid root");
        client_config(roots)
    }
}

impl Identity {
    pub fn certificate_pem(&self) -> String {
        self.certificate.pem()
    }

    pub fn key_pem(&self) -> String {
        self.key.serialize_pem()
    }

    /// The certificate's SHA-256 in hexadecimal.
    pub fn fingerprint(&self) -> String {
        payload::hex(&payload::sha256(self.certificate.der()))
    }

    pub fn server_config(&self) -> ServerConfig {
        let chain: Vec<CertificateDer> = vec![self.certificate.der().clone()];
        let key = PrivatePkcs8KeyDer::from(self.key.serialize_der());
        ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("a complete provider")
            .with_no_client_auth()
            .with_single_cert(chain, key.into())
            .expect("a matching key")
    }
}

pub(super) fn client_config(roots: RootCertStore) -> Arc<ClientConfig> {
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("a complete provider")
        .with_root_certificates(roots)
        .with_no_client_auth();
    Arc::new(config)
}

#[expect(deprecated, reason = "the lab needs no post-quantum key exchange")]
fn provider() -> Arc<CryptoProvider> {
    let mut provider = rustls::crypto::ring::default_provider();
    // Given the choice, a rustls server asks for a second hello with P-384, as Go's do not.
    provider.kx_groups = vec![rustls::crypto::ring::kx_group::X25519];
    Arc::new(provider)
}
