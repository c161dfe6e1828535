//! What a connection asks of its server.

use std::sync::Arc;

use rustls::pki_types::{CertificateDer, ServerName};

use super::reality::RealityKey;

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
    /// SHA-256 digests of certificates, one of which the server must present.
    Pin(Arc<[[u8; 32]]>),
    /// The server must prove that it has the private half of this key.
    Reality(Arc<RealityKey>),
    Anything,
}

/// Where the keys for Encrypted Client Hello (ECH) come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EchSource {
    /// An `ECHConfigList`.
    List(Arc<[u8]>),
    /// The HTTPS record of this name, or else of the server's.
    Dns(Option<String>),
}
