//! A flow on its way to an exit: its local end, where it is going, and why it failed.

pub mod buffer;
mod error;
mod metadata;
mod queue;
mod tcp;
mod udp;

pub use error::Error;
pub use metadata::{InboundKind, Metadata};
pub use queue::DatagramQueue;
pub use tcp::{Endpoint, Spliced, TcpFlow};
pub use udp::{Datagram, DatagramEndpoint, Sharing, UdpFlow};

use crate::net::Address;

pub enum Flow {
    Tcp(TcpFlow),
    Udp(UdpFlow),
}

pub struct Failure {
    pub error: Error,
    /// The flow, if it can be tried on another node without harm.
    pub undelivered: Option<Flow>,
}

impl Flow {
    /// `first` has been read from `endpoint` already.
    pub fn tcp(endpoint: impl Endpoint, destination: Address, first: Vec<u8>) -> Self {
        Self::Tcp(TcpFlow {
            endpoint: Box::new(endpoint),
            destination,
            first,
        })
    }

    pub fn udp(endpoint: impl DatagramEndpoint, destination: Address, sharing: Sharing) -> Self {
        Self::Udp(UdpFlow {
            endpoint: Box::new(endpoint),
            destination,
            sharing,
            first: Vec::new(),
        })
    }

    pub fn destination(&self) -> &Address {
        match self {
            Self::Tcp(flow) => &flow.destination,
            Self::Udp(flow) => &flow.destination,
        }
    }

    pub fn failed_on(&mut self, node: &str) {
        match self {
            Self::Tcp(flow) => flow.endpoint.failed_on(node),
            Self::Udp(flow) => flow.endpoint.failed_on(node),
        }
    }

    pub fn is_udp(&self) -> bool {
        matches!(self, Self::Udp(_))
    }
}

impl Failure {
    /// The flow has sent nothing that matters, and can start again.
    pub fn undelivered(error: Error, flow: Flow) -> Self {
        let undelivered = Some(flow);
        Self { error, undelivered }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let undelivered = None;
        Self { error, undelivered }
    }
}
