//! Why a handshake failed, in words for the person who must fix it.

use std::sync::Arc;

use rustls::{AlertDescription, CertificateError, OtherError};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the server's certificate is not acceptable: {0}")]
    Certificate(String),
    #[error("the server's certificate is {0} by this router's clock; is the clock right?")]
    Clock(&'static str),
    #[error("the server refused our Encrypted Client Hello; its config may have changed")]
    EchRefused,
    #[error("{0}")]
    Protocol(String),
}

/// An error of ours that passes through rustls unchanged.
pub(super) fn own(error: Error) -> rustls::Error {
    OtherError(Arc::new(error)).into()
}

pub(super) fn bad_certificate(cause: impl Into<String>) -> rustls::Error {
    own(Error::Certificate(cause.into()))
}

impl From<rustls::Error> for Error {
    fn from(error: rustls::Error) -> Self {
        match error {
            rustls::Error::InvalidCertificate(cause) => cause.into(),
            rustls::Error::Other(OtherError(other)) => match other.downcast_ref::<Self>() {
                Some(own) => own.clone(),
                None => Self::Protocol(other.to_string()),
            },
            rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol) => {
                Self::Protocol("the server takes none of the protocols in `alpn`".into())
            }
            rustls::Error::AlertReceived(AlertDescription::HandshakeFailure) => Self::Protocol(
                "the server shares no cipher, curve or signature with us (HandshakeFailure), as \
                 when its certificate has a P-521 key"
                    .into(),
            ),
            other => Self::Protocol(other.to_string()),
        }
    }
}

impl From<CertificateError> for Error {
    fn from(cause: CertificateError) -> Self {
        use CertificateError as Cause;
        Self::Certificate(match cause {
            Cause::NotValidYet | Cause::NotValidYetContext { .. } => {
                return Self::Clock("not valid yet");
            }
            Cause::Expired | Cause::ExpiredContext { .. } => return Self::Clock("expired"),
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
