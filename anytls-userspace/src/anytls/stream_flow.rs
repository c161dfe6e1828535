//! A flow as a session sees it: a byte stream, whether it carries TCP or UDP.

use std::any::Any;
use std::sync::Arc;

use super::datagrams::Framed;
use super::wire::uot::{self, Framing};
use crate::flow::{Endpoint, Flow, Sharing, TcpFlow};
use crate::net::Address;
use crate::stats::Counters;

pub struct StreamFlow {
    pub endpoint: Box<dyn Endpoint>,
    pub destination: Destination,
    pub sharing: Sharing,
    /// Bytes already read from the endpoint, which go out before any others.
    pub first: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    Tcp(Address),
    Udp(Address),
}

impl StreamFlow {
    pub fn new(flow: Flow, counters: &Arc<Counters>) -> Self {
        match flow {
            Flow::Tcp(flow) => Self {
                endpoint: flow.endpoint,
                destination: Destination::Tcp(flow.destination),
                sharing: Sharing::Alone,
                first: flow.first,
            },
            Flow::Udp(flow) => {
                let destination = Destination::Udp(flow.destination.clone());
                let sharing = flow.sharing;
                let (framed, first) = Framed::new(flow, counters);
                Self {
                    endpoint: Box::new(framed),
                    destination,
                    sharing,
                    first,
                }
            }
        }
    }

    /// The flow again, for another exit to take.
    pub fn into_flow(self) -> Option<Flow> {
        Some(match self.destination {
            Destination::Tcp(destination) => Flow::Tcp(TcpFlow {
                endpoint: self.endpoint,
                destination,
                first: self.first,
            }),
            Destination::Udp(_) => {
                let endpoint: Box<dyn Any> = self.endpoint;
                let framed = endpoint.downcast::<Framed>().ok()?;
                Flow::Udp(framed.into_flow(self.first, self.sharing))
            }
        })
    }

    /// How many datagrams of `first` are not within its first `sent` bytes.
    pub fn datagrams_after(&self, sent: usize) -> usize {
        let Destination::Udp(to) = &self.destination else {
            return 0;
        };
        let count = |bytes: &[u8]| uot::datagrams(Framing::of(to), bytes).count();
        count(&self.first) - count(&self.first[..sent])
    }
}

impl Destination {
    /// The first bytes of a stream.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(48);
        match self {
            Self::Tcp(address) => address.encode(&mut out),
            Self::Udp(address) => uot::encode_request(&mut out, address),
        }
        out
    }
}
