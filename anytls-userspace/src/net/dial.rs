//! Connects to a host that has several addresses.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;

use super::race;
use super::socket::{self, BudgetedStream, SocketOptions};

/// How long an address is tried alone before the next joins it, as in Happy Eyeballs.
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;
/// For each address of a host other than a node.
pub const CONNECT_LIMIT: Duration = Duration::from_secs(15);

/// Which of a server's addresses to dial.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IpVersion {
    #[default]
    Dual,
    V4,
    V6,
    PreferV4,
    PreferV6,
}

/// The failure that says most about a dial. It has no address if there was none to try.
#[derive(Debug)]
pub struct DialError {
    pub address: Option<SocketAddr>,
    pub cause: io::Error,
}

/// The first connection to any of a host's addresses.
pub async fn connect_to_any(
    found: &[IpAddr],
    port: u16,
    options: &SocketOptions,
) -> io::Result<BudgetedStream> {
    let ordered = in_order(found, IpVersion::Dual).into_iter();
    let addresses: Vec<SocketAddr> = ordered.map(|ip| (ip, port).into()).collect();
    let connected = connect(&addresses, options, CONNECT_LIMIT).await;
    connected.map_err(|error| error.cause)
}

/// Tries `addresses` in their order, each for at most `limit`.
pub async fn connect(
    addresses: &[SocketAddr],
    options: &SocketOptions,
    limit: Duration,
) -> Result<BudgetedStream, DialError> {
    let failure = Mutex::new(DialError {
        address: None,
        cause: io::Error::other("the name has no address"),
    });
    let attempt = async |address: SocketAddr| {
        let connected = timeout(limit, socket::connect(address, options)).await;
        let cause = match connected.unwrap_or_else(|late| Err(late.into())) {
            Ok(stream) => return Ok(stream),
            Err(cause) => cause,
        };
        let mut failure = failure.lock();
        // A family with no route says less than a failure on the other one.
        if failure.address.is_none() || cause.kind() != io::ErrorKind::NetworkUnreachable {
            let address = Some(address);
            *failure = DialError { address, cause };
        }
        Err(())
    };
    let start = |index: usize| Box::pin(attempt(addresses[index])) as _;
    match race(addresses.len(), HEAD_START, start).await {
        Some(Ok((_, stream))) => Ok(stream),
        _ => Err(failure.into_inner()),
    }
}

/// Alternates the wanted families, the preferred one first.
pub fn in_order(found: &[IpAddr], version: IpVersion) -> Vec<IpAddr> {
    let (v4, v6): (Vec<IpAddr>, Vec<IpAddr>) = found.iter().partition(|ip| ip.is_ipv4());
    let (first, second) = match version {
        IpVersion::V4 => (v4, Vec::new()),
        IpVersion::V6 => (v6, Vec::new()),
        IpVersion::Dual | IpVersion::PreferV4 => (v4, v6),
        IpVersion::PreferV6 => (v6, v4),
    };
    let pairs = (0..MAX_ADDRESSES).flat_map(|index| [first.get(index), second.get(index)]);
    pairs.flatten().copied().take(MAX_ADDRESSES).collect()
}
