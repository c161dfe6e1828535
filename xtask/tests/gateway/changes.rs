//! Reloads, list updates and selections, mixed at random under traffic.

use std::fmt::Write;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use xtask::lab::*;

use crate::household::map_id;
use crate::support::*;

const SEED: u64 = 12;
const STEPS: usize = 40;
const ORIGINS: [IpAddr; 4] = [ORIGIN.v4, ORIGIN_B.v4, ORIGIN_C.v4, far(13).v4];

/// What the gateway should be going by.
#[derive(Clone, Copy, Debug, Default)]
struct State {
    second_config: bool,
    listed: bool,
    node_selected: bool,
}

struct World {
    lab: Lab,
    /// One for each config, one that both have, and one that only refused configs have.
    servers: [Server; 4],
}

impl World {
    /// The two configs share no name for their own node. `swing` is DIRECT in the first, where no
    /// rule uses it, and a node in the second: rules of one with groups of the other would leak.
    fn yaml(&self, second: bool) -> String {
        let (own, swing, last) = if second {
            ("two", "both", "swing")
        } else {
            ("one", "DIRECT", "both")
        };
        let nodes = [
            self.servers[usize::from(second)].node().named(own),
            self.servers[2].node().named("both"),
        ];
        let [_, _, third, fourth] = ORIGINS;
        let rest = format!(
            "{CONTROLLER}udp-timeout: 5
proxy-groups:
  - {{name: choice, type: select, proxies: [DIRECT, both]}}
  - {{name: swing, type: select, proxies: [{swing}]}}
rule-providers: {{near: {{type: file, behavior: ipcidr, format: text, path: near.txt}}}}
rules:
  - RULE-SET,near,DIRECT
  - IP-CIDR,{third}/32,choice
  - IP-CIDR,{fourth}/32,{last}
  - MATCH,{own}"
        );
        config(&nodes, &rest)
    }

    /// Sends everything elsewhere, and needs an entry in a map that is full.
    fn yaml_that_the_kernel_refuses(&self) -> String {
        config(&[self.servers[3].node()], "on-failure: block").replace("[lan0]", "[lan0, lan1]")
    }

    /// The address that each of [`ORIGINS`] should see.
    fn expected(&self, state: State) -> [IpAddr; 4] {
        let own = self.servers[usize::from(state.second_config)].address().v4;
        let both = self.servers[2].address().v4;
        [
            own,
            if state.listed { CLIENT.v4 } else { own },
            if state.node_selected { both } else { CLIENT.v4 },
            both,
        ]
    }

    fn write_list(&self, listed: bool) {
        let entry = if listed { ORIGINS[1] } else { STRANGER.v4 };
        let next = self.lab.write("near.new", format!("{entry}/32\n"));
        fs::rename(next, self.lab.dir().join("near.txt")).unwrap();
    }

    fn fill_the_map_of_interfaces(&self, gateway: &Gateway) {
        self.lab.router.link("lan1", &self.lab.lan, "eth1");
        let map = map_id(&self.lab, gateway, "anytls_lan_tags");
        let mut script = String::new();
        for key in 1..128 {
            writeln!(script, "map update id {map} key {key} 1 1 1 value 0 0 0 0").unwrap();
        }
        let script = self.lab.write("fill", script);
        let command = format!("bpftool batch file {}", script.display());
        self.lab.router.sh(&command);
    }

    /// Makes one change. `announce` is told its result before it can take effect.
    fn step(&self, gateway: &Gateway, kind: u8, state: &mut State, announce: impl Fn(State)) {
        match kind {
            0 => {
                state.second_config ^= true;
                announce(*state);
                gateway.reload(&self.yaml(state.second_config)).unwrap();
            }
            1 => {
                let refused = gateway.reload(&self.yaml_that_the_kernel_refuses());
                let complaint = format!("{:#}", refused.unwrap_err());
                assert!(complaint.contains("anytls_lan_tags"), "{complaint}");
                // The daemon looks at its settings again when the network changes.
                self.lab.router.ip("link set lan1 down\nlink set lan1 up");
            }
            2 => {
                state.listed ^= true;
                announce(*state);
                self.write_list(state.listed);
                let answer = local_api(&self.lab).call("PUT", "/providers/rules/near", "");
                assert_eq!(answer.status, 204);
            }
            _ => {
                state.node_selected ^= true;
                announce(*state);
                let member = ["DIRECT", "both"][usize::from(state.node_selected)];
                gateway.cli(&["nodes", "select", "choice", member]).unwrap();
            }
        }
    }

    fn seen_over_tcp(&self, origin: IpAddr) -> IpAddr {
        self.lab.lan.seen_by(origin).unwrap().ip()
    }

    /// A port that was used before would continue its old flow, and keep that one's exit.
    fn seen_over_udp(&self, origin: IpAddr, fresh_port: u16) -> IpAddr {
        let socket = self.lab.lan.bind_udp((CLIENT.v4, fresh_port));
        socket
            .send_to(b"?", (origin, Service::Peer.port()))
            .unwrap();
        let mut line = [0; 64];
        let length = socket.recv(&mut line).unwrap();
        let line = str::from_utf8(&line[..length]).unwrap();
        line.trim_end().parse::<SocketAddr>().unwrap().ip()
    }
}

#[test]
fn no_flow_is_misrouted_by_any_mix_of_changes() {
    let lab = Lab::new();
    (lab.origins).serve_udp(Service::Peer, (ORIGINS[3], Service::Peer.port()));
    let servers = [(); 4].map(|()| lab.server());
    let world = World { lab, servers };
    world.write_list(false);
    let gateway = world.lab.gateway(&world.yaml(false));
    world.fill_the_map_of_interfaces(&gateway);

    // Every state so far, and the index of the one that is known to be in force.
    let (history, settled) = (Mutex::new(vec![State::default()]), AtomicUsize::new(0));
    let (is_done, flows) = (AtomicBool::new(false), AtomicUsize::new(0));
    let traffic = |is_udp: bool| {
        let turns = (0..ORIGINS.len()).cycle().zip(10_000..14_000);
        for (index, port) in turns.take_while(|_| !is_done.load(SeqCst)) {
            let since = settled.load(SeqCst);
            let seen = if is_udp {
                world.seen_over_udp(ORIGINS[index], port)
            } else {
                world.seen_over_tcp(ORIGINS[index])
            };
            let states = history.lock().unwrap()[since..].to_vec();
            let expected = |state: &State| world.expected(*state)[index];
            // A flow that the kernel hands over just before it turns direct leaves from the router.
            let is_late = seen == WAN.v4 && states.len() > 1;
            let seen = if is_late { CLIENT.v4 } else { seen };
            let is_right = states.iter().any(|state| expected(state) == seen);
            assert!(
                is_right,
                "origin {index} saw {seen} under {states:?}; UDP: {is_udp}"
            );
            flows.fetch_add(1, SeqCst);
        }
    };
    let changes = || {
        let (mut rng, mut state) = (fastrand::Rng::with_seed(SEED), State::default());
        for _ in 0..STEPS {
            let announce = |state| history.lock().unwrap().push(state);
            world.step(&gateway, rng.u8(..4), &mut state, announce);
            settled.store(history.lock().unwrap().len() - 1, SeqCst);
            let seen = ORIGINS.map(|origin| world.seen_over_tcp(origin));
            assert_eq!(seen, world.expected(state), "{state:?}");
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| traffic(false));
        scope.spawn(|| traffic(true));
        let outcome = scope.spawn(changes).join();
        is_done.store(true, SeqCst);
        outcome.unwrap();
    });

    assert!(flows.into_inner() > STEPS);
    assert_ne!(gateway.log_lines("the old config stays in use").len(), 0);
    assert_eq!(world.servers[3].sessions().len(), 0);
    assert_eq!(gateway.log_lines("serving lan1"), [""; 0]);
    assert_eq!(gateway.status()["interfaces"].as_array().unwrap().len(), 1);
    let settings = map_id(&world.lab, &gateway, "anytls_settings");
    let dump = world
        .lab
        .router
        .sh(&format!("bpftool map dump id {settings}"));
    assert!(dump.contains(r#""block": 0"#), "{dump}");
}
