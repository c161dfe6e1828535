//! The way back to clients.

use std::net::SocketAddr;

use crate::datapath::Replier;
use crate::net::Address;

pub trait Replies: Clone + Send + Sync + Unpin + 'static {
    /// Sends datagrams as if they came from `from`, without waiting. Returns how many went.
    fn send(&self, from: &Address, to: SocketAddr, datagrams: &[&[u8]]) -> usize;

    /// Tells a client, if there is a way to, that `from` has refused `length` bytes.
    fn refuse(&self, _from: &Address, _to: SocketAddr, _length: usize) {}
}

/// A LAN client knows its peers only by address.
impl Replies for Replier {
    fn send(&self, from: &Address, to: SocketAddr, datagrams: &[&[u8]]) -> usize {
        match from {
            Address::Ip(from) => Self::send(self, *from, to, datagrams),
            Address::Name(..) => 0,
        }
    }

    fn refuse(&self, from: &Address, to: SocketAddr, length: usize) {
        if let Address::Ip(from) = from {
            Self::refuse(self, *from, to, length);
        }
    }
}
