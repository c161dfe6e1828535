//! The test lab: a LAN, a router and an internet, joined only to each other.
//!
//! ```text
//! lan             router                     internet
//! eth0 CLIENT --- lan0 ROUTER   wan0 WAN --- eth0 ISP, and every far address
//! ```
//!
//! Namespaces are anonymous and children die with us, so labs run side by side and leave nothing
//! behind. Setting things up panics on failure; traffic returns a `Result` for the test to judge.

mod address;
mod api;
mod black_hole;
mod browser;
mod certificate;
mod delay;
mod dnsmasq;
mod footprint;
mod gateway;
mod hello;
mod host;
mod household;
mod inspect;
mod leaks;
mod name_server;
mod node;
mod observer;
mod openwrt;
mod origin;
mod overload;
pub mod payload;
mod peer;
mod process;
mod scratch;
mod server;
pub mod tools;
mod traffic;
mod tun;
mod wait;
mod website;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU8, Ordering};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use nix::sys::signal::Signal;
use tempfile::TempDir;
use tokio::runtime::Runtime;

pub use self::address::*;
pub use self::api::{Answer, Api, WebSocket};
pub use self::black_hole::{BlackHole, Direction};
pub use self::browser::Browser;
pub use self::certificate::{Authority, Identity};
pub use self::delay::{Conditions, Wire};
pub use self::footprint::{Footprint, bpf_total};
pub use self::gateway::{BINARY_VARIABLE, Gateway, gateway_binary};
pub use self::hello::{Hello, X25519_ML_KEM};
pub use self::host::Host;
pub use self::household::{BLOCKED_SITE, FALSE_ADDRESS, HOME_SITE, Household, NODE_ADDRESS};
pub use self::name_server::{Heard, NAME_SERVER_NAME, NameServer, dns_query};
pub use self::node::{NODE_NAME, NODE_PORT, Node, PASSWORD, config};
pub use self::observer::{Observed, Observer};
pub use self::openwrt::OpenWrt;
pub use self::origin::{GREETING, Origins, Service};
pub use self::overload::{ENDLESS, Neighbour, lines};
pub use self::peer::{Peer, PeerGateway, PeerServer};
pub use self::process::Process;
pub use self::server::{
    Behaviour, DEFAULT_PADDING, Greeting, Reality, Refusal, Server, SessionRecord,
};
pub use self::traffic::{Corrupt, Route, echo_on, receive, udp_echo_on};
pub use self::tun::Tun;
pub use self::wait::{patience, stretch, wait_for, wait_until, wait_within};
pub use self::website::Website;

pub struct Lab {
    pub lan: Host,
    pub router: Host,
    pub internet: Host,
    pub origins: Origins,
    pub ca: Authority,
    /// Its threads live in `internet`, and run the origins and the lab's own servers.
    runtime: Runtime,
    servers: AtomicU8,
    dir: TempDir,
}

impl Lab {
    #[expect(clippy::new_without_default, reason = "a lab is no plain value")]
    pub fn new() -> Self {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).expect("the descriptor limit");
        setrlimit(Resource::RLIMIT_NOFILE, most, most).expect("a higher descriptor limit");

        let [lan, router, internet] = [Host::new(), Host::new(), Host::new()];
        wire(&lan, &router, &internet);
        let home = internet.clone();
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .on_thread_start(move || home.enter())
            .enable_all()
            .build()
            .expect("a runtime");
        let dir = scratch::dir();
        Self {
            origins: Origins::start(&internet, runtime.handle()),
            ca: Authority::new(dir.path()),
            lan,
            router,
            internet,
            runtime,
            servers: AtomicU8::new(0),
            dir,
        }
    }

    /// A folder that every host sees, and that goes away with the lab.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Writes a file in [`Self::dir`].
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir().join(name);
        std::fs::write(&path, contents).expect("a writable lab folder");
        path
    }

    /// Each AnyTLS server gets addresses of its own.
    fn next_server_address(&self) -> Dual {
        let index = self.servers.fetch_add(1, Ordering::Relaxed);
        assert!(index < 100, "a lab holds 100 servers at most");
        far(101 + index)
    }
}

fn wire(lan: &Host, router: &Host, internet: &Host) {
    router.sysctl("net.ipv4.ip_forward", "1");
    router.sysctl("net.ipv6.conf.all.forwarding", "1");
    internet.sysctl("net.ipv6.ip_nonlocal_bind", "1");
    router.link(LAN_INTERFACE, lan, "eth0");
    router.link(WAN_INTERFACE, internet, "eth0");

    lan.add_address("eth0", CLIENT);
    router.add_address(LAN_INTERFACE, ROUTER);
    router.add_address(WAN_INTERFACE, WAN);
    internet.add_address("eth0", ISP);

    lan.default_route(ROUTER);
    router.default_route(ISP);
    internet.ip(&format!(
        "route add 192.0.2.0/24 via {}
         route add 2001:db8:1::/48 via {}
         route add local 203.0.113.0/24 dev lo src {}
         route add local 2001:db8:f::/64 dev lo",
        WAN.v4, WAN.v6, ISP.v4
    ));
}
