//! Requests over netlink, and the notifications of rtnetlink.

use std::io;

use netlink_packet_core::{
    Emitable, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_EXCL, NLM_F_REPLACE,
    NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};
use netlink_sys::{Socket, SocketAddr};
use tokio::io::unix::AsyncFd;

pub const CREATE: u16 = NLM_F_CREATE | NLM_F_EXCL;
pub const CREATE_OR_REPLACE: u16 = NLM_F_CREATE | NLM_F_REPLACE;
pub const EXISTING: u16 = 0;

const HEADER_BYTES: usize = 16;
const DUMP_ATTEMPTS: usize = 5;

/// A connection to the namespace of the thread that opened it.
pub struct Netlink {
    socket: Socket,
    sequence: u32,
}

/// A message's body, already encoded.
pub struct Raw(pub Vec<u8>);

impl Emitable for Raw {
    fn buffer_len(&self) -> usize {
        self.0.len()
    }

    fn emit(&self, buffer: &mut [u8]) {
        buffer[..self.0.len()].copy_from_slice(&self.0);
    }
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Self::connect(NETLINK_ROUTE)
    }

    pub fn open_netfilter() -> io::Result<Self> {
        Self::connect(NETLINK_NETFILTER)
    }

    fn connect(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        // Only the kernel can write to a socket that is connected to it.
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self {
            socket,
            sequence: 0,
        })
    }

    /// Makes one change.
    pub fn change(&mut self, kind: u16, flags: u16, message: &dyn Emitable) -> io::Result<()> {
        self.exchange(kind, flags | NLM_F_ACK, message, &mut |_| {})?;
        Ok(())
    }

    /// Makes all the changes between the first message and the last, or none of them.
    pub fn batch(&mut self, messages: &[(u16, u16, Raw)]) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut bytes = Vec::new();
        for (index, (kind, flags, body)) in messages.iter().enumerate() {
            // An error about any message comes before the last change is acknowledged.
            let is_last_change = index + 2 == messages.len();
            let ack = if is_last_change { NLM_F_ACK } else { 0 };
            bytes.extend(self.encode(*kind, flags | ack, body)?);
        }
        self.socket.send(&bytes, 0)?;
        self.receive(&mut |_| {}).map(drop)
    }

    /// Lists the objects that `read` accepts, starting again if they change on the way.
    pub fn dump<T>(
        &mut self,
        kind: u16,
        filter: &dyn Emitable,
        read: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        for _ in 0..DUMP_ATTEMPTS {
            let mut found = Vec::new();
            let mut collect = |payload: &[u8]| found.extend(read(payload));
            if self.exchange(kind, NLM_F_DUMP, filter, &mut collect)? {
                return Ok(found);
            }
        }
        Err(io::Error::other("the network keeps changing"))
    }

    /// Returns whether the answer was consistent.
    fn exchange(
        &mut self,
        kind: u16,
        flags: u16,
        message: &dyn Emitable,
        each: &mut dyn FnMut(&[u8]),
    ) -> io::Result<bool> {
        self.sequence = self.sequence.wrapping_add(1);
        self.socket.send(&self.encode(kind, flags, message)?, 0)?;
        self.receive(each)
    }

    fn receive(&self, each: &mut dyn FnMut(&[u8])) -> io::Result<bool> {
        let mut consistent = true;
        loop {
            let datagram = match self.socket.recv_from_full() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                received => received?.0,
            };
            let mut rest = datagram.as_slice();
            while !rest.is_empty() {
                let reply = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                let length = (reply.length() as usize).next_multiple_of(4);
                rest = rest.get(length..).unwrap_or_default();
                if reply.sequence_number() != self.sequence {
                    continue;
                }
                consistent &= reply.flags() & NLM_F_DUMP_INTR == 0;
                if !matches!(reply.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    each(reply.payload());
                    continue;
                }
                return match number(reply.payload()).map_or(0, u32::cast_signed) {
                    code if code < 0 => Err(io::Error::from_raw_os_error(-code)),
                    _ => Ok(consistent),
                };
            }
        }
    }

    fn encode(&self, kind: u16, flags: u16, message: &dyn Emitable) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; HEADER_BYTES + message.buffer_len()];
        message.emit(&mut bytes[HEADER_BYTES..]);
        let length = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        let mut header = NetlinkBuffer::new(&mut bytes);
        header.set_length(length);
        header.set_message_type(kind);
        header.set_flags(flags | NLM_F_REQUEST);
        header.set_sequence_number(self.sequence);
        Ok(bytes)
    }
}

/// Finds one attribute. Parsing whole messages would fail on any other attribute that a newer
/// or patched kernel has changed.
pub fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let mut all = NlasIterator::new(attributes).map_while(Result::ok);
    let found = all.find(|attribute| attribute.kind() == kind)?;
    let length = found.length().into();
    found.into_inner().get(4..length)
}

pub fn number(value: &[u8]) -> Option<u32> {
    value.first_chunk().copied().map(u32::from_ne_bytes)
}

pub fn text(value: &[u8]) -> Option<&str> {
    std::ffi::CStr::from_bytes_until_nul(value)
        .ok()?
        .to_str()
        .ok()
}

/// Counts a failure with one of these codes as success.
pub fn tolerate(outcome: io::Result<()>, codes: &[i32]) -> io::Result<()> {
    outcome.or_else(|error| match error.raw_os_error() {
        Some(code) if codes.contains(&code) => Ok(()),
        _ => Err(error),
    })
}

/// Tells that a link, address, route or filter has changed, but not which.
pub struct Events(AsyncFd<Socket>);

impl Events {
    pub fn subscribe() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        for group in [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_TC,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
        ] {
            socket.add_membership(group)?;
        }
        super::readiness::readable(socket).map(Self)
    }

    pub async fn wait(&self) -> io::Result<()> {
        self.0.readable().await?.clear_ready();
        Ok(())
    }

    /// Forgets what has happened so far. Events lost to an overflow matter as little.
    pub fn clear(&self) {
        loop {
            let received = self.0.get_ref().recv(&mut &mut [0; 1][..], 0);
            if tolerate(received.map(drop), &[libc::ENOBUFS]).is_err() {
                return;
            }
        }
    }
}
