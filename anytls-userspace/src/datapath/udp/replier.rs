//! Sends datagrams to the LAN in the name of any remote host, through one socket per family.

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anytls_common::datapath::SOURCE_PORT_MARK;
use socket2::{MsgHdr, SockAddr, Socket};

use super::control::Control;
use super::{UDP_SEGMENT, unreachable};

/// The kernel's limits on datagrams that travel as one buffer. Each must also fit the LAN's MTU.
const MAX_SEGMENTS: usize = 64;
const MAX_RUN_BYTES: usize = 65_000;
const MAX_SEGMENT_BYTES: usize = 1472;

#[derive(Clone)]
pub struct Replier(Arc<Sockets>);

struct Sockets {
    v4: ReplySockets,
    v6: Option<ReplySockets>,
}

pub(in crate::datapath) struct ReplySockets {
    pub udp: Socket,
    pub icmp: Socket,
}

impl Replier {
    pub(in crate::datapath) fn new(v4: ReplySockets, v6: Option<ReplySockets>) -> Self {
        Self(Arc::new(Sockets { v4, v6 }))
    }

    /// Sends what it can without waiting, and returns how many datagrams that was.
    pub fn send(&self, from: SocketAddr, to: SocketAddr, mut datagrams: &[&[u8]]) -> usize {
        let Some((ReplySockets { udp: socket, .. }, mut control)) = self.speak_for(from, to) else {
            return 0;
        };
        // The source port goes in the mark, for a program to apply.
        let mark = SOURCE_PORT_MARK | u32::from(from.port());
        control.push(libc::SOL_SOCKET, libc::SO_MARK, &mark.to_ne_bytes());
        let to = SockAddr::from(to);
        let mut sent = 0;
        while !datagrams.is_empty() {
            let run;
            (run, datagrams) = datagrams.split_at(run_length(datagrams));
            if run.len() > 1 && send_run(socket, &to, &control, run).is_ok() {
                sent += run.len();
                continue;
            }
            for datagram in run {
                sent += usize::from(send(socket, &to, &control, &[IoSlice::new(datagram)]).is_ok());
            }
        }
        sent
    }

    /// Tells a client that the port to which it sent `length` bytes is unreachable.
    pub fn refuse(&self, from: SocketAddr, to: SocketAddr, length: usize) {
        if let Some((sockets, control)) = self.speak_for(from, to)
            && let Some(message) = unreachable::message(to, from, length)
        {
            let to = SocketAddr::new(to.ip(), 0).into();
            // Like any ICMP error, it may be lost.
            let _ = send(&sockets.icmp, &to, &control, &[IoSlice::new(&message)]);
        }
    }

    /// The source address goes in a `pktinfo`.
    fn speak_for(&self, from: SocketAddr, to: SocketAddr) -> Option<(&ReplySockets, Control)> {
        let mut control = Control::EMPTY;
        let mut info = [0; size_of::<libc::in6_pktinfo>()];
        let socket = match (from.ip().to_canonical(), to) {
            (source, _) if source.is_unspecified() || source.is_multicast() => return None,
            (IpAddr::V4(source), SocketAddr::V4(_)) => {
                info[4..8].copy_from_slice(&source.octets());
                control.push(
                    libc::SOL_IP,
                    libc::IP_PKTINFO,
                    &info[..size_of::<libc::in_pktinfo>()],
                );
                &self.0.v4
            }
            (IpAddr::V6(source), SocketAddr::V6(_)) => {
                info[..16].copy_from_slice(&source.octets());
                control.push(libc::SOL_IPV6, libc::IPV6_PKTINFO, &info);
                self.0.v6.as_ref()?
            }
            _ => return None,
        };
        Some((socket, control))
    }
}

/// How many datagrams can go as one buffer: those of the first one's size, and one shorter.
fn run_length(datagrams: &[&[u8]]) -> usize {
    let size = datagrams[0].len();
    if !(1..=MAX_SEGMENT_BYTES).contains(&size) {
        return 1;
    }
    let most = datagrams.len().min(MAX_SEGMENTS).min(MAX_RUN_BYTES / size);
    let datagrams = &datagrams[..most];
    let equal = datagrams
        .iter()
        .take_while(|next| next.len() == size)
        .count();
    let ends_short = datagrams
        .get(equal)
        .is_some_and(|last| (1..size).contains(&last.len()));
    equal + usize::from(ends_short)
}

fn send_run(socket: &Socket, to: &SockAddr, control: &Control, run: &[&[u8]]) -> io::Result<()> {
    let size = u16::try_from(run[0].len()).map_err(io::Error::other)?;
    let mut control = control.clone();
    control.push(libc::SOL_UDP, UDP_SEGMENT, &size.to_ne_bytes());
    let mut slices = [IoSlice::new(&[]); MAX_SEGMENTS];
    for (slice, datagram) in slices.iter_mut().zip(run) {
        *slice = IoSlice::new(datagram);
    }
    send(socket, to, &control, &slices[..run.len()])
}

fn send(socket: &Socket, to: &SockAddr, control: &Control, data: &[IoSlice<'_>]) -> io::Result<()> {
    let control = &control.bytes[..control.length];
    let message = MsgHdr::new()
        .with_addr(to)
        .with_buffers(data)
        .with_control(control);
    socket.sendmsg(&message, 0).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_would_cut_every_run_back_into_its_datagrams() {
        let mut random = fastrand::Rng::with_seed(7);
        let bytes = [0; 2000];
        for _ in 0..500 {
            let usual = random.usize(..1600);
            let mut size = || {
                if random.u8(..40) == 0 {
                    random.usize(..3) * usual / 2 + random.usize(..2)
                } else {
                    usual
                }
            };
            let datagrams: Vec<_> = (0..100).map(|_| &bytes[..size()]).collect();
            let run = &datagrams[..run_length(&datagrams)];
            if let [first, _, ..] = run {
                let joined = run.concat();
                assert!(joined.len() <= MAX_RUN_BYTES && run.len() <= MAX_SEGMENTS);
                assert_eq!(joined.chunks(first.len()).collect::<Vec<_>>(), run);
            }
        }
        assert_eq!(
            run_length(&[&bytes[..9], &bytes[..9], &bytes[..4], &bytes[..4]]),
            3
        );
    }
}
