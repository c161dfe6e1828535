//! What we give up when a server cannot take a browser's hello, so that its node still works.
//! None of it weakens a check or the key exchange, or sends a name that ECH would hide.

use rustls::{AlertDescription, Error, InvalidMessage, PeerMisbehaved};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Concessions {
    /// Leave out the browser's ALPN, which the node's settings did not ask for.
    pub no_alpn: bool,
    /// Let rustls know of the decoy ECH extension, so that it takes the server's reply to it. The
    /// hello looks the same, but rustls then refuses TLS 1.2.
    pub declare_decoy: bool,
    /// Send rustls's own hello.
    pub no_browser: bool,
}

impl Concessions {
    /// What to try after a browser's hello has ended in `error`, if anything could help.
    pub(super) fn after(mut self, error: &Error, added_alpn: bool) -> Option<Self> {
        use AlertDescription as Alert;
        use PeerMisbehaved as Server;
        match error {
            Error::AlertReceived(Alert::NoApplicationProtocol) if added_alpn => self.no_alpn = true,
            // A server with ECH keys may answer the decoy in either message (RFC 9849, section 6.2.1).
            Error::PeerMisbehaved(
                Server::UnsolicitedEncryptedExtension
                | Server::IllegalHelloRetryRequestWithInvalidEch,
            ) if !self.declare_decoy => self.declare_decoy = true,
            // It needs what browsers do not offer, such as Ed25519 signatures.
            Error::AlertReceived(Alert::HandshakeFailure)
            // It has taken up an offer that rustls cannot keep.
            | Error::InvalidMessage(InvalidMessage::UnknownCertificateExtension)
            | Error::PeerMisbehaved(
                Server::UnsolicitedEncryptedExtension
                | Server::UnsolicitedServerHelloExtension
                | Server::SelectedUnofferedCipherSuite
                | Server::SelectedUnofferedKxGroup
                | Server::IllegalHelloRetryRequestWithUnofferedNamedGroup,
            ) => self.no_browser = true,
            _ => return None,
        }
        Some(self)
    }

    /// What an observer would see of them, for the user.
    pub fn describe(self) -> Option<&'static str> {
        if self.no_browser {
            Some("the server cannot take a browser's hello, so `client-fingerprint` has no effect")
        } else if self.no_alpn {
            Some("the server refuses a browser's ALPN, so the hello has none; set `alpn`")
        } else {
            None
        }
    }
}
