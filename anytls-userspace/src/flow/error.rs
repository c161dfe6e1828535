//! Why a flow, a dial or a session failed, in words for the person who must fix it.

use std::io;
use std::net::SocketAddr;

use crate::net::tls;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("cannot resolve the server's name ({0}); is DNS working?")]
    Resolve(String),
    #[error("no route to {0}; is the WAN up?")]
    NoRoute(SocketAddr),
    #[error("cannot connect to {0}: {1}")]
    Connect(SocketAddr, String),
    /// Unlike `Connect`, nothing was heard from the server's host.
    #[error("cannot connect to {0}: {1}")]
    Unreachable(SocketAddr, String),
    #[error("TLS handshake failed: timed out")]
    HandshakeTimeout,
    #[error("TLS handshake failed: {0}")]
    Handshake(String),
    #[error("{}", tls::Error::Certificate(.0.clone()))]
    Certificate(String),
    #[error("{}", tls::Error::Clock(.0))]
    Clock(&'static str),
    #[error(
        "the server hung up on our authentication: wrong password, or it refuses our client-metadata"
    )]
    Password,
    #[error("the server did not answer our authentication in time")]
    AuthenticationTimeout,
    #[error("the server sent an alert: {0}")]
    Alert(String),
    #[error("the server stopped answering")]
    Silent,
    #[error("the server closed the session")]
    Closed,
    #[error("the session broke: {0}")]
    Broken(String),
    #[error("the router's address changed")]
    AddressChanged,
    #[error("no session became available in time")]
    Timeout,
    #[error("too many flows are waiting for a session")]
    Busy,
    #[error("the node is no longer in use")]
    Retired,
    #[error("a reload has removed the node or group")]
    NoExit,
    #[error("the node has `udp: false`")]
    NoUdp,
    #[error("the server could not reach the destination: {0}")]
    Refused(String),
    #[error("the client went away: {0}")]
    Client(io::ErrorKind),
    #[error("the client stopped reading")]
    Stalled,
    #[error("no reply came after the client finished sending")]
    NoReply,
    #[error("{0}")]
    Direct(String),
    #[error("rejected")]
    Rejected,
    #[error("the group has no usable node")]
    NoNode,
}

impl Error {
    /// Whether the server itself turned a connection down, as one does at its connection limit.
    pub fn is_refusal(&self) -> bool {
        matches!(
            self,
            Self::Connect(..) | Self::Handshake(_) | Self::Password | Self::Alert(_)
        )
    }

    /// Whether a node has failed a flow without reaching its destination's host. A host that
    /// refuses a connection has been reached.
    pub fn is_unreached(&self) -> bool {
        matches!(self, Self::Refused(why) if !why.to_lowercase().contains("connection refused"))
    }

    /// Whether a server has said why it could not connect. Some just end the stream, which they
    /// also do when the destination has taken a request and hung up.
    pub fn is_failed_dial(&self) -> bool {
        matches!(self, Self::Refused(why) if why != Self::NO_REASON)
    }

    /// The label under which metrics count it.
    pub fn cause(&self) -> &'static str {
        match self {
            Self::Resolve(_) => "resolve",
            Self::NoRoute(_) => "no_route",
            Self::Connect(..) | Self::Unreachable(..) => "connect",
            Self::Handshake(_) | Self::HandshakeTimeout => "handshake",
            Self::Certificate(_) => "certificate",
            Self::Clock(_) => "clock",
            Self::Password => "password",
            Self::AuthenticationTimeout => "authentication_timeout",
            Self::Alert(_) => "alert",
            Self::Silent => "silent",
            Self::Closed => "closed",
            Self::Broken(_) => "broken",
            Self::AddressChanged => "address_changed",
            Self::Timeout => "timeout",
            Self::Busy => "busy",
            Self::Retired | Self::NoExit => "retired",
            Self::NoUdp => "no_udp",
            Self::Refused(_) => "refused",
            Self::Client(_) => "client",
            Self::Stalled => "stalled",
            Self::NoReply => "no_reply",
            Self::Direct(_) => "direct",
            Self::Rejected => "rejected",
            Self::NoNode => "no_node",
        }
    }

    /// In [`Self::Refused`], for a server that has only ended the stream.
    pub const NO_REASON: &str = "it gave no reason";
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Broken(error.to_string())
    }
}

impl From<tls::Error> for Error {
    fn from(error: tls::Error) -> Self {
        match error {
            tls::Error::Certificate(cause) => Self::Certificate(cause),
            tls::Error::Clock(state) => Self::Clock(state),
            tls::Error::EchRefused | tls::Error::Protocol(_) => Self::Handshake(error.to_string()),
        }
    }
}

impl From<rustls::Error> for Error {
    fn from(error: rustls::Error) -> Self {
        Self::Broken(error.to_string())
    }
}
