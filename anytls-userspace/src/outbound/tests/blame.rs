//! A `fallback` group of two simulated servers, on a paused clock.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;

use super::file;
use crate::anytls::testing::{Client, Connection, HELLO, Mood, Opening, Server, pass, port};
use crate::config::{self, Node, Warnings};
use crate::flow::Flow;
use crate::net::SystemResolver;
use crate::outbound::health::Tier;
use crate::outbound::pools::Pools;
use crate::outbound::{Affinity, Exits, Outbounds, Providers};
use crate::stats::Counters;

struct Home {
    outbounds: Arc<Outbounds>,
    main: Arc<Server>,
    backup: Arc<Server>,
}

impl Home {
    /// Both nodes are this many milliseconds away, and have passed a check.
    fn new(milliseconds: u64) -> Self {
        let round_trip = Duration::from_millis(milliseconds);
        let (main, backup) = (Arc::<Server>::default(), Arc::<Server>::default());
        let servers = [main.clone(), backup.clone()];
        for server in &servers {
            server.wire.lock().round_trip = round_trip;
        }
        let connect =
            move |node: Arc<Node>, _| servers[usize::from(&*node.name != "a")].clone() as _;
        let (counters, resolver) = (Arc::<Counters>::default(), Arc::new(SystemResolver));
        let mut exits = Exits::new(counters.clone(), resolver.clone(), PathBuf::new());
        exits.pools = Pools::new(Box::new(connect), counters.clone(), Arc::default());

        let text = file("{name: g, type: fallback, proxies: [a, b]}");
        let mut warnings = Warnings::default();
        let config = config::from_text(&text, Path::new(""), &mut warnings).unwrap();
        let providers = Providers::load(&config, &mut warnings).unwrap();
        exits.commit(exits.prepare(&config, providers));
        for node in exits.table().nodes() {
            node.health.lock().answer(Instant::now(), round_trip);
            node.pool().unwrap().expect_round_trip(round_trip);
        }
        let outbounds = Arc::new(Outbounds::new(Arc::new(exits), counters, resolver));
        Self {
            outbounds,
            main,
            backup,
        }
    }

    /// Opens a flow every `gap` milliseconds. Each ends up with the answer to its ClientHello.
    async fn browse(&self, count: usize, gap: u64) -> JoinSet<Client> {
        let mut flows = JoinSet::new();
        for _ in 0..count {
            let outbounds = self.outbounds.clone();
            let relay = |flow: Flow, source: Option<IpAddr>| async move {
                let affinity = Affinity { source, name: None };
                outbounds.relay("g", flow, affinity, &*outbounds).await
            };
            let mut client = Client::open_through(Opening::to(port::ECHO), relay);
            flows.spawn(async move {
                client.echo(HELLO).await;
                client
            });
            if gap > 0 {
                pass(gap).await;
            }
        }
        flows
    }

    async fn load_page(&self, count: usize) -> Vec<Client> {
        self.browse(count, 0).await.join_all().await
    }

    fn main_tier(&self) -> Tier {
        let exits = &self.outbounds.exits;
        exits.get("a").unwrap().standing(&exits.context, None).tier
    }

    fn set_wan_down(&self, down: bool) {
        self.main.wire.lock().down = down;
        self.backup.wire.lock().down = down;
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_stays_on_its_node() {
    for count in [300, 1000] {
        let home = Home::new(300);
        home.load_page(count).await;
        assert_eq!((home.backup.dials(), home.main_tier()), (0, Tier::Good));
    }
}

#[tokio::test(start_paused = true)]
async fn flows_stay_on_a_server_that_limits_its_connections() {
    let home = Home::new(100);
    home.main.script.lock().limit = Some(12);
    let _needed = home.load_page(9).await;
    pass(5000).await;
    home.load_page(30).await;
    assert_eq!((home.backup.dials(), home.main_tier()), (0, Tier::Good));
}

#[tokio::test(start_paused = true)]
async fn blips_of_the_whole_wan_move_no_group() {
    for seconds in [1, 3, 8] {
        let home = Home::new(100);
        for _ in 0..3 {
            let _before = home.load_page(6).await;
            pass(20_000).await;
            home.set_wan_down(true);
            let during = home.browse(4 * seconds, 250).await;
            home.set_wan_down(false);
            during.join_all().await;
            assert_eq!(home.main_tier(), Tier::Good, "{seconds} s");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_is_left_if_it_alone_is_silent_or_if_it_refuses() {
    for is_silent in [true, false] {
        let home = Home::new(100);
        home.load_page(6).await;
        pass(20_000).await;
        if is_silent {
            home.main.wire.lock().down = true;
        } else {
            home.main.set(Mood::Unreachable);
            home.main.each(Connection::hang_up);
        }
        home.browse(16, 250).await.join_all().await;
        assert_eq!(home.main_tier(), Tier::Down, "silent: {is_silent}");
    }
}
