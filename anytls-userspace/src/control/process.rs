//! What the kernel says of this process: its memory, descriptors and TCP sockets.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use nix::sys::resource::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use crate::memory;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Process {
    pub resident_bytes: u64,
    pub descriptors: usize,
    pub descriptor_limit: u64,
}

impl Process {
    /// A figure that cannot be read, as when descriptors have run out, is zero.
    pub fn measure() -> Self {
        Self {
            resident_bytes: resident_bytes(),
            // Less the one that reads the folder.
            descriptors: fs::read_dir("/proc/self/fd")
                .map_or(0, |entries| entries.count().saturating_sub(1)),
            descriptor_limit: getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft),
        }
    }
}

pub fn resident_bytes() -> u64 {
    memory::resident_bytes().unwrap_or(0) as u64
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpSocket {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub state: TcpState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TcpState {
    Established,
    CloseWait,
    Other,
}

/// The sockets that this process holds, by inode.
pub struct OwnSockets(HashSet<u64>);

impl OwnSockets {
    pub fn list() -> io::Result<Self> {
        let inode = |entry: fs::DirEntry| {
            let target = fs::read_link(entry.path()).ok()?;
            let inode = target.to_str()?.strip_prefix("socket:[")?;
            inode.strip_suffix(']')?.parse().ok()
        };
        let entries = fs::read_dir("/proc/self/fd")?.flatten();
        Ok(Self(entries.filter_map(inode).collect()))
    }

    /// Those that are TCP and in the calling thread's network namespace.
    pub fn tcp(&self) -> io::Result<Vec<TcpSocket>> {
        let mut sockets = Vec::new();
        for table in ["/proc/thread-self/net/tcp", "/proc/thread-self/net/tcp6"] {
            let file = match File::open(table) {
                // A kernel without IPv6.
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                file => file?,
            };
            for line in BufReader::new(file).lines() {
                let own = parse(&line?).filter(|(inode, _)| self.0.contains(inode));
                sockets.extend(own.map(|(_, socket)| socket));
            }
        }
        Ok(sockets)
    }
}

fn parse(line: &str) -> Option<(u64, TcpSocket)> {
    let mut fields = line.split_whitespace().skip(1);
    let socket = TcpSocket {
        local: endpoint(fields.next()?)?,
        remote: endpoint(fields.next()?)?,
        state: match fields.next()? {
            "01" => TcpState::Established,
            "08" => TcpState::CloseWait,
            _ => TcpState::Other,
        },
    };
    Some((fields.nth(5)?.parse().ok()?, socket))
}

/// The kernel prints each 32 bits of an address as a number in the host's byte order.
fn endpoint(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let word = |index: usize| {
        let digits = address.get(index * 8..index * 8 + 8)?;
        u32::from_str_radix(digits, 16).ok().map(u32::to_ne_bytes)
    };
    let address = if address.len() == 8 {
        IpAddr::from(word(0)?)
    } else {
        let words = [word(0)?, word(1)?, word(2)?, word(3)?];
        IpAddr::from(<[u8; 16]>::try_from(words.as_flattened()).ok()?)
    };
    let port = u16::from_str_radix(port, 16).ok()?;
    Some(SocketAddr::new(address.to_canonical(), port))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn finds_our_sockets_in_both_families() {
        for address in ["127.0.0.1:0", "[::1]:0"] {
            let listener = TcpListener::bind(address).unwrap();
            let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let expected = TcpSocket {
                local: stream.local_addr().unwrap(),
                remote: stream.peer_addr().unwrap(),
                state: TcpState::Established,
            };
            let own = OwnSockets::list().unwrap();
            // The kernel's listing can skip a line while other sockets come and go.
            assert!((0..5).any(|_| own.tcp().unwrap().contains(&expected)));
        }
    }
}
