//! What the host's interfaces and files say: which addresses are near, and which names are known.
//!
//! This polls, although `datapath` follows addresses over netlink: DNS must also work with no
//! datapath (a config with no `lan`, and `doctor`), and netlink reports no change to a file.

use std::collections::HashMap;
use std::io::Read;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ipnet::IpNet;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::SockaddrStorage;
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::warn;

use crate::config::Remote;
use crate::net::class::is_private;
use crate::text;

const FRESH_FOR: Duration = Duration::from_secs(2);
/// The WAN's own servers come before a local forwarder, which may forward to us.
const RESOLVER_FILES: [&str; 3] = [
    "/tmp/resolv.conf.d/resolv.conf.auto",
    "/run/systemd/resolve/resolv.conf",
    "/etc/resolv.conf",
];
const MAX_SYSTEM_SERVERS: usize = 4;
const HOSTS_FILE: &str = "/etc/hosts";
const MAX_HOSTS_BYTES: usize = 256 * 1024;

#[derive(Default)]
pub struct HostWatcher(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    settings: Settings,
    last: Option<(Instant, Arc<HostView>)>,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Settings {
    pub lan: Vec<String>,
    pub reads_hosts_file: bool,
}

pub struct HostView {
    /// Each of the host's addresses with its prefix, and whether it is on the LAN.
    subnets: Vec<(IpNet, bool)>,
    pub system_servers: Vec<Arc<Remote>>,
    hosts_file: Arc<HostsFile>,
}

#[derive(Default)]
struct HostsFile {
    modified: Option<SystemTime>,
    names: HashMap<String, Vec<IpAddr>>,
}

impl HostWatcher {
    pub fn apply(&self, settings: Settings) {
        let mut state = self.0.lock();
        if state.settings != settings {
            *state = State {
                settings,
                last: None,
            };
        }
    }

    pub fn view(&self) -> Arc<HostView> {
        self.refresh();
        let State { settings, last } = &mut *self.0.lock();
        let first = || {
            (
                Instant::now(),
                HostView::take(settings, Arc::default()).into(),
            )
        };
        last.get_or_insert_with(first).1.clone()
    }

    /// Replaces an old view in the background: listing addresses waits for a lock in the kernel.
    pub fn refresh(&self) {
        let State { settings, last } = &mut *self.0.lock();
        let Some((taken, old)) = last.as_mut().filter(|it| it.0.elapsed() >= FRESH_FOR) else {
            return;
        };
        *taken = Instant::now();
        let (state, settings, hosts_file) =
            (self.0.clone(), settings.clone(), old.hosts_file.clone());
        tokio::task::spawn_blocking(move || {
            let view = HostView::take(&settings, hosts_file);
            let mut state = state.lock();
            if state.settings == settings {
                state.last = Some((Instant::now(), view.into()));
            }
        });
    }
}

impl HostView {
    fn take(settings: &Settings, mut hosts_file: Arc<HostsFile>) -> Self {
        let subnets = getifaddrs().into_iter().flatten().filter_map(|it| {
            let subnet = IpNet::with_netmask(ip(&it.address?)?, ip(&it.netmask?)?).ok()?;
            Some((subnet, settings.lan.contains(&it.interface_name)))
        });
        let texts = RESOLVER_FILES.map(std::fs::read_to_string);
        let mut lists = texts.iter().flatten().map(|text| servers_in(text));
        if settings.reads_hosts_file {
            let modified = std::fs::metadata(HOSTS_FILE)
                .and_then(|it| it.modified())
                .ok();
            if modified != hosts_file.modified {
                let names = read_hosts_file().unwrap_or_default();
                hosts_file = Arc::new(HostsFile { modified, names });
            }
        }
        Self {
            subnets: subnets.collect(),
            system_servers: lists.find(|list| !list.is_empty()).unwrap_or_default(),
            hosts_file,
        }
    }

    /// What the system's hosts file says of a name in lower case.
    pub fn listed_addresses(&self, name: &str) -> Option<&[IpAddr]> {
        self.hosts_file.names.get(name).map(Vec::as_slice)
    }

    /// The host's addresses on the LAN.
    pub fn lan_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let on_lan = self.subnets.iter().filter(|(_, on_lan)| *on_lan);
        let addresses = on_lan.map(|(subnet, _)| subnet.addr());
        addresses.filter(|it| !matches!(it, IpAddr::V6(it) if it.is_unicast_link_local()))
    }

    /// Whether no node could reach it: it is private, ours, or on the LAN.
    pub fn needs_direct(&self, address: IpAddr) -> bool {
        is_private(address) || self.is_on_lan(address)
    }

    /// Whether it is private or on a subnet of ours, as opposed to anyone on the internet.
    pub fn is_neighbour(&self, address: IpAddr) -> bool {
        is_private(address) || self.subnets.iter().any(|(it, _)| it.contains(&address))
    }

    pub fn is_own(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.subnets.iter().any(|(it, _)| it.addr() == address)
    }

    /// Whether it is the host's own or on the LAN, so that packets to it stay off the WAN.
    pub fn is_on_lan(&self, address: IpAddr) -> bool {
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

fn read_hosts_file() -> std::io::Result<HashMap<String, Vec<IpAddr>>> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(HOSTS_FILE)?;
    if file.take(MAX_HOSTS_BYTES as u64).read_to_end(&mut bytes)? == MAX_HOSTS_BYTES {
        warn!(
            "only the first {} KiB of {HOSTS_FILE} are used",
            MAX_HOSTS_BYTES / 1024
        );
        bytes.truncate(bytes.iter().rposition(|it| *it == b'\n').unwrap_or(0));
    }
    let mut names = HashMap::<String, Vec<IpAddr>>::new();
    for line in text::decode(&bytes).text.lines() {
        let mut words = line
            .split('#')
            .next()
            .unwrap_or_default()
            .split_whitespace();
        if let Some(Ok(address)) = words.next().map(str::parse) {
            for name in words {
                let name = name.trim_end_matches('.').to_ascii_lowercase();
                names.entry(name).or_default().push(address);
            }
        }
    }
    Ok(names)
}
