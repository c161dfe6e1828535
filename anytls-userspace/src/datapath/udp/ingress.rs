//! Receives the LAN's proxied datagrams.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use socket2::Socket;
use tokio::io::unix::AsyncFd;

use super::UDP_GRO;
use super::control::{self, Control};

const BATCH: usize = 32;
const SLOT_BYTES: usize = 1 << 16;
/// The size of a `sockaddr_in6`.
const ADDRESS_BYTES: u8 = 28;

pub struct UdpIngress {
    socket: AsyncFd<Socket>,
    batch: Batch,
}

struct Batch {
    /// Never initialised, so that only the pages that datagrams reach become resident.
    data: Box<[MaybeUninit<u8>]>,
    slots: Box<[Slot]>,
}

#[derive(Clone)]
struct Slot {
    control: Control,
    source: [u8; ADDRESS_BYTES as usize],
    length: usize,
}

impl UdpIngress {
    pub(in crate::datapath) fn new(socket: Socket) -> io::Result<Self> {
        let slot = Slot {
            control: Control::EMPTY,
            source: [0; _],
            length: 0,
        };
        Ok(Self {
            socket: crate::datapath::readiness::readable(socket)?,
            batch: Batch {
                data: Box::new_uninit_slice(BATCH * SLOT_BYTES),
                slots: vec![slot; BATCH].into(),
            },
        })
    }

    /// Waits for a batch, and calls `each` with every datagram's client, original destination
    /// and payload. Cancelling it loses nothing.
    pub async fn recv(
        &mut self,
        mut each: impl FnMut(SocketAddr, SocketAddr, &[u8]),
    ) -> io::Result<()> {
        let count = loop {
            // Unlike `readable`, this yields to other tasks under a flood.
            let mut ready = poll_fn(|context| self.socket.poll_read_ready(context)).await?;
            if let Ok(received) = ready.try_io(|socket| self.batch.fill(socket.get_ref())) {
                let count = received?;
                if count < BATCH {
                    ready.clear_ready();
                }
                break count;
            }
        };
        let Batch { data, slots } = &self.batch;
        for (slot, data) in slots[..count].iter().zip(data.chunks_exact(SLOT_BYTES)) {
            // SAFETY: the kernel has just written this many bytes.
            slot.split(unsafe { data[..slot.length].assume_init_ref() }, &mut each);
        }
        Ok(())
    }
}

impl Batch {
    fn fill(&mut self, socket: &Socket) -> io::Result<usize> {
        // SAFETY: both are plain C structs, for which zeros are valid.
        let (mut headers, mut vectors): ([libc::mmsghdr; BATCH], [libc::iovec; BATCH]) =
            unsafe { std::mem::zeroed() };
        let buffers = self.data.chunks_exact_mut(SLOT_BYTES).zip(&mut self.slots);
        for ((header, vector), (data, slot)) in headers.iter_mut().zip(&mut vectors).zip(buffers) {
            vector.iov_base = data.as_mut_ptr().cast();
            vector.iov_len = data.len();
            let header = &mut header.msg_hdr;
            header.msg_iov = vector;
            header.msg_iovlen = 1;
            header.msg_name = slot.source.as_mut_ptr().cast();
            header.msg_namelen = ADDRESS_BYTES.into();
            header.msg_control = slot.control.bytes.as_mut_ptr().cast();
            header.msg_controllen = super::c_length(control::CAPACITY);
        }
        let (fd, length) = (socket.as_raw_fd(), super::c_length(BATCH));
        // SAFETY: every header points at buffers of the sizes that it states, which outlive the call.
        let count =
            unsafe { libc::recvmmsg(fd, headers.as_mut_ptr(), length, 0, std::ptr::null_mut()) };
        let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        for (header, slot) in headers[..count].iter().zip(&mut self.slots) {
            slot.length = super::c_length(header.msg_len);
            slot.control.length = super::c_length(header.msg_hdr.msg_controllen);
        }
        Ok(count)
    }
}

impl Slot {
    /// The kernel may have merged several datagrams of one size.
    fn split(&self, data: &[u8], each: &mut impl FnMut(SocketAddr, SocketAddr, &[u8])) {
        let (mut destination, mut size) = (None, 0);
        for message in self.control.messages() {
            match message {
                (libc::SOL_IP, libc::IP_ORIGDSTADDR, value)
                | (libc::SOL_IPV6, libc::IPV6_ORIGDSTADDR, value) => destination = address(value),
                (libc::SOL_UDP, UDP_GRO, &[a, b, c, d]) => {
                    size = u32::from_ne_bytes([a, b, c, d]) as usize;
                }
                _ => {}
            }
        }
        let (Some(client), Some(destination)) = (address(&self.source), destination) else {
            return;
        };
        if size == 0 {
            return each(client, destination, data);
        }
        for datagram in data.chunks(size) {
            each(client, destination, datagram);
        }
    }
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
fn address(bytes: &[u8]) -> Option<SocketAddr> {
    let (family, rest) = bytes.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let ip = match u16::from_ne_bytes(*family).into() {
        libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes(*port)))
}
