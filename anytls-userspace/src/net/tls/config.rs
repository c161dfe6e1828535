//! Sets rustls up.

use std::sync::Arc;

use parking_lot::Mutex;
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::kx_group;
use rustls::{CipherSuite, ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier};

use super::error::Error;
use super::options::{TlsOptions, Trust};
use super::verify::Verifier;

/// rustls keeps eight tickets a server, and needs room for two servers to keep any.
const TICKETS: usize = 32;

/// For a connection that sends rustls's own hello.
pub fn client_config(options: &TlsOptions) -> Result<Arc<ClientConfig>, Error> {
    let builder = ClientConfig::builder_with_provider(Arc::new(provider()))
        .with_safe_default_protocol_versions()?;
    Ok(Arc::new(complete(builder, options)?))
}

pub(super) fn complete(
    builder: ConfigBuilder<ClientConfig, WantsVerifier>,
    options: &TlsOptions,
) -> Result<ClientConfig, Error> {
    let mut config = match &options.trust {
        Trust::SystemRoots => builder.with_root_certificates(system_roots()?),
        trust => {
            let verifier = Verifier {
                trust: trust.clone(),
                provider: builder.crypto_provider().clone(),
            };
            builder
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(verifier))
        }
    }
    .with_no_client_auth();
    config.alpn_protocols = options
        .alpn
        .iter()
        .map(|name| name.clone().into_bytes())
        .collect();
    config.resumption = Resumption::in_memory_sessions(TICKETS);
    Ok(config)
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

/// Whether this CPU has AES instructions that ring uses.
pub(super) fn has_aes() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("aes");
    #[cfg(target_arch = "aarch64")]
    return std::arch::is_aarch64_feature_detected!("aes");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    return false;
}

/// Servers mostly follow our order, so the cipher that is cheapest on this CPU goes first.
pub fn provider() -> CryptoProvider {
    let has_aes = has_aes();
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
