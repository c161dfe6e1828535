//! What the host's files and interfaces say about which servers and clients are near.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::SockaddrStorage;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::config::Remote;
use crate::net::class::is_private;

const FRESH_FOR: Duration = Duration::from_secs(2);
/// The WAN's own servers come before a local forwarder, which may forward to us.
const RESOLVER_FILES: [&str; 3] = [
    "/tmp/resolv.conf.d/resolv.conf.auto",
    "/run/systemd/resolve/resolv.conf",
    "/etc/resolv.conf",
];
const MAX_SYSTEM_SERVERS: usize = 4;

#[derive(Default)]
pub struct HostWatcher(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    lan: Vec<String>,
    last: Option<(Instant, Arc<HostView>)>,
}

pub struct HostView {
    /// Each of the host's addresses with its prefix, and whether it is on the LAN.
    subnets: Vec<(IpNet, bool)>,
    pub system_servers: Vec<Arc<Remote>>,
}

impl HostWatcher {
    pub fn set_lan(&self, lan: Vec<String>) {
        let mut state = self.0.lock();
        if state.lan != lan {
            *state = State { lan, last: None };
        }
    }

    pub fn view(&self) -> Arc<HostView> {
        self.refresh();
        let State { lan, last } = &mut *self.0.lock();
        let (_, view) = last.get_or_insert_with(|| (Instant::now(), HostView::take(lan).into()));
        view.clone()
    }

    /// Replaces an old view in the background: listing addresses waits for a lock in the kernel.
    pub fn refresh(&self) {
        let State { lan, last } = &mut *self.0.lock();
        let Some((taken, _)) = last.as_mut().filter(|it| it.0.elapsed() >= FRESH_FOR) else {
            return;
        };
        *taken = Instant::now();
        let (state, lan) = (self.0.clone(), lan.clone());
        tokio::task::spawn_blocking(move || {
            let view = HostView::take(&lan);
            let mut state = state.lock();
            if state.lan == lan {
                state.last = Some((Instant::now(), view.into()));
            }
        });
    }
}

impl HostView {
    fn take(lan: &[String]) -> Self {
        let subnets = getifaddrs().into_iter().flatten().filter_map(|it| {
            let subnet = IpNet::with_netmask(ip(&it.address?)?, ip(&it.netmask?)?).ok()?;
            Some((subnet, lan.contains(&it.interface_name)))
        });
        let texts = RESOLVER_FILES.map(std::fs::read_to_string);
        let mut lists = texts.iter().flatten().map(|text| servers_in(text));
        Self {
            subnets: subnets.collect(),
            system_servers: lists.find(|list| !list.is_empty()).unwrap_or_default(),
        }
    }

    /// Whether no proxy could reach it: it is private, ours, or on the LAN.
    pub fn needs_direct(&self, address: IpAddr) -> bool {
        is_private(address) || self.is_inside(address)
    }

    /// Whether it is private or on a subnet of ours, as opposed to anyone on the internet.
    pub fn is_neighbour(&self, address: IpAddr) -> bool {
        is_private(address) || self.subnets.iter().any(|(it, _)| it.contains(&address))
    }

    /// Whether packets to it stay off the WAN.
    pub fn is_inside(&self, address: IpAddr) -> bool {
        let holds = |(subnet, on_lan): &(IpNet, bool)| {
            subnet.addr() == address || (*on_lan && subnet.contains(&address))
        };
        address.is_loopback() || self.subnets.iter().any(holds)
    }
}

fn ip(address: &SockaddrStorage) -> Option<IpAddr> {
    let v4 = address.as_sockaddr_in().map(|it| it.ip().into());
    v4.or_else(|| address.as_sockaddr_in6().map(|it| it.ip().into()))
}

fn servers_in(text: &str) -> Vec<Arc<Remote>> {
    let addresses = text.lines().filter_map(|line| {
        let address = line.trim().strip_prefix("nameserver")?;
        address.split_whitespace().next()?.parse::<IpAddr>().ok()
    });
    let servers = addresses.map(|address| Remote::udp((address, 53).into()).into());
    servers.take(MAX_SYSTEM_SERVERS).collect()
}
