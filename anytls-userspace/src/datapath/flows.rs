//! The daemon's part in the flow tables: filling them at start, and removing what has ended.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use anytls_common::datapath::{LAYOUT_VERSION, Settings};
use anytls_common::flow::{Flow, FlowKey, MAX_FLOWS, UDP, UDP_IDLE_TICKS, ticks};
use aya::maps::{Array, HashMap, Map, MapData, MapError, MapInfo};
use aya::programs::loaded_programs;
use nix::time::ClockId;

use super::programs::{Object, flow_entries};
use super::saved::{self, SavedFlows};

const BPF_NOEXIST: u64 = 1;
/// Keepalives refresh a live connection's entry. A dead one's is kept for a device that wakes up
/// and writes to it, which then gets a reset, where its packet would have left through the WAN.
const TCP_IDLE_TICKS: u32 = 80_000;
const CROWDED_TCP_IDLE_TICKS: u32 = 600;
/// By then the daemon has given up on the handshake.
const OPENING_TICKS: u32 = 64;
/// Longer than a stop takes.
const STOP_TICKS: u32 = 5;

type FlowMap = HashMap<MapData, FlowKey, Flow>;

const NAMES: [&str; 3] = ["anytls_tcp", "anytls_udp", "anytls_brief"];

pub struct Flows {
    tcp: FlowMap,
    udp: FlowMap,
    brief: FlowMap,
    /// Of the first two.
    capacity: usize,
}

impl Flows {
    pub fn new(object: &mut Object) -> Result<Self> {
        let [tcp, udp, brief] = NAMES.map(|name| object.take_map(name));
        Ok(Self {
            tcp: tcp?,
            udp: udp?,
            brief: brief?,
            capacity: flow_entries(),
        })
    }

    /// Learns the flows that are open already. Those of an earlier run's `programs` keep their
    /// verdict, so a proxied connection is reset and does not leak; all others stay direct.
    pub fn inherit(&mut self, programs: &BTreeSet<u32>) {
        let mut connections: Vec<(FlowKey, Flow)> = Vec::new();
        for maps in programs.iter().filter_map(|id| compatible_maps(*id)) {
            let [tcp, udp, brief] = NAMES.map(|name| open::<FlowMap>(&maps, name));
            connections.extend(tcp.iter().flat_map(entries));
            for (earlier, table) in [(udp, &mut self.udp), (brief, &mut self.brief)] {
                for (key, flow) in earlier.iter().flat_map(entries) {
                    let _ = table.insert(key, flow, BPF_NOEXIST);
                }
            }
        }
        let proxied = Flow {
            seen: now(),
            proxied: 1,
            ..Flow::default()
        };
        let SavedFlows { open, finished } = saved::take();
        for key in finished {
            let _ = (self.brief).insert(
                key,
                Flow {
                    closed: 1,
                    ..proxied
                },
                BPF_NOEXIST,
            );
        }
        for key in open {
            if key.protocol == UDP {
                let _ = self.udp.insert(key, proxied, BPF_NOEXIST);
            } else {
                connections.push((key, proxied));
            }
        }
        if !self.keep_latest(connections) {
            tracing::warn!(
                "earlier runs left too many connections: those silent the longest are forgotten, and their late packets may go direct"
            );
        }
        self.keep_answered_direct();
    }

    /// An earlier run's connections are all dead, so they leave half of the table to new ones.
    /// Returns whether all were kept.
    fn keep_latest(&mut self, mut connections: Vec<(FlowKey, Flow)>) -> bool {
        connections.sort_by_key(|(_, flow)| Reverse(flow.seen));
        let (mut room, mut kept_all): (usize, bool) = (self.capacity / 2, true);
        for (key, flow) in connections {
            if self.tcp.get(&key, 0).is_err() {
                let Some(left) = room.checked_sub(1) else {
                    kept_all = false;
                    continue;
                };
                room = left;
            }
            // A saved flow gives way to its entry in a table, which knows its true age.
            let _ = self.tcp.insert(key, flow, 0);
        }
        kept_all
    }

    /// For a next run that cannot read the tables.
    pub fn save(&self) -> std::io::Result<()> {
        // The stop has just reset the open connections, and a device may have missed that.
        let now = now();
        let recent = entries(&self.brief).filter(|(_, flow)| flow.idle(now) <= STOP_TICKS);
        let all = entries(&self.tcp).chain(entries(&self.udp)).chain(recent);
        let mut proxied: Vec<(FlowKey, Flow)> = all.filter(|(_, it)| it.proxied == 1).collect();
        // The file has no ages, and its first flows are kept if there are too many.
        proxied.sort_by_key(|(_, flow)| Reverse(flow.seen));
        let mut flows: SavedFlows = SavedFlows::default();
        for (key, flow) in proxied {
            if flow.client_finished & flow.closed == 0 {
                flows.open.push(key);
            } else {
                flows.finished.push(key);
            }
        }
        saved::store(&flows)
    }

    /// Makes the UDP flows direct that the kernel has carried both ways, unless they have a verdict.
    pub fn keep_answered_direct(&mut self) {
        // Without connection tracking there is no telling, and UDP flows start afresh.
        let direct = Flow {
            seen: now(),
            ..Flow::default()
        };
        for key in conntrack()
            .filter_map(|line| answered_udp(&line))
            .flatten()
            .take(self.capacity / 2)
        {
            if self.brief.get(&key, 0).is_err() {
                let _ = self.udp.insert(key, direct, BPF_NOEXIST);
            }
        }
    }

    pub fn expire(&mut self) {
        let now = now();
        self.refresh_offloaded(now, conntrack);
        self.expire_at(now);
    }

    /// The programs may not see an offloaded flow. If it seemed to end, it would meet the rules
    /// when it comes back, although it may have been opened from outside.
    fn refresh_offloaded<I: Iterator<Item = String>>(&mut self, now: u32, lines: impl Fn() -> I) {
        let is_fading = |flow: &Flow| flow.proxied == 0 && flow.idle(now) > UDP_IDLE_TICKS / 2;
        if !entries(&self.udp).any(|(_, flow)| is_fading(&flow)) {
            return;
        }
        let offloaded = lines().filter(|line| line.contains("OFFLOAD]"));
        for key in offloaded.filter_map(|line| answered_udp(&line)).flatten() {
            if let Some(flow) = self.udp.get(&key, 0).ok().filter(is_fading) {
                let _ = self.udp.insert(key, Flow { seen: now, ..flow }, 0);
            }
        }
    }

    fn expire_at(&mut self, now: u32) {
        let established = entries(&self.tcp).filter(|(_, flow)| flow.proxied != Flow::OPENING);
        let is_crowded = established.count() > self.capacity / 2;
        let tcp_limit = if is_crowded {
            CROWDED_TCP_IDLE_TICKS
        } else {
            TCP_IDLE_TICKS
        };
        for (table, limit) in [(&mut self.tcp, tcp_limit), (&mut self.udp, UDP_IDLE_TICKS)] {
            let ended = entries(table).filter(|(_, flow)| match flow.proxied {
                Flow::OPENING => flow.idle(now) > OPENING_TICKS,
                _ => flow.idle(now) > limit,
            });
            for key in ended.map(|(key, _)| key).collect::<Vec<_>>() {
                let _ = table.remove(&key);
            }
        }
    }
}

fn conntrack() -> impl Iterator<Item = String> {
    let file = File::open("/proc/net/nf_conntrack").into_iter();
    file.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok))
}

/// Bounded, because a walk starts over when the entry that it stands on is deleted.
fn entries(table: &FlowMap) -> impl Iterator<Item = (FlowKey, Flow)> {
    table.iter().take(2 * MAX_FLOWS).map_while(Result::ok)
}

pub fn now() -> u32 {
    let now = ClockId::CLOCK_MONOTONIC
        .now()
        .map(Duration::from)
        .unwrap_or_default();
    ticks(now.as_nanos().try_into().unwrap_or(u64::MAX))
}

/// A program's maps, unless they are laid out as in another release.
fn compatible_maps(program: u32) -> Option<Vec<MapInfo>> {
    let program = loaded_programs()
        .flatten()
        .find(|info| info.id() == program)?;
    let ids = program.map_ids().ok()??;
    let maps: Vec<_> = ids.into_iter().flat_map(MapInfo::from_id).collect();
    let settings: Array<MapData, Settings> = open(&maps, "anytls_settings")?;
    (settings.get(&0, 0).ok()?.version == LAYOUT_VERSION).then_some(maps)
}

/// Whether an earlier run's program was told `on-failure: block`.
pub fn is_blocking(program: u32) -> bool {
    let settings = compatible_maps(program).and_then(|maps| {
        open::<Array<MapData, Settings>>(&maps, "anytls_settings")?
            .get(&0, 0)
            .ok()
    });
    settings.is_some_and(|it| it.block != 0)
}

fn open<M: TryFrom<Map, Error = MapError>>(maps: &[MapInfo], name: &str) -> Option<M> {
    let info = maps.iter().find(|info| info.name() == name.as_bytes())?;
    let map = MapData::from_id(info.id()).and_then(Map::from_map_data);
    map.and_then(M::try_from).ok()
}

/// Both directions of a conntrack entry, as either may be the one that starts on the LAN.
/// A flow that never got an answer has nothing to lose by following the rules.
fn answered_udp(line: &str) -> Option<[FlowKey; 2]> {
    let mut words = line.split_ascii_whitespace();
    if words.nth(2)? != "udp" || line.contains("[UNREPLIED]") {
        return None;
    }
    let mut field = |name| words.find_map(|word| word.strip_prefix(name));
    let mut direction = || {
        Some(FlowKey {
            client: field("src=")?.parse::<IpAddr>().ok()?.into(),
            remote: field("dst=")?.parse::<IpAddr>().ok()?.into(),
            client_port: field("sport=")?.parse().ok()?,
            remote_port: field("dport=")?.parse().ok()?,
            protocol: UDP,
        })
    };
    Some([direction()?, direction()?])
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORWARDED: &str = "ipv4     2 udp      17 117 src=203.0.113.9 dst=198.51.100.1 \
        sport=4000 dport=27015 packets=3 bytes=90 src=192.0.2.7 dst=203.0.113.9 sport=2701 \
        dport=4000 packets=2 bytes=60 [ASSURED] mark=0 zone=0 use=2";

    #[test]
    fn a_port_forward_is_read_as_its_lan_server_sees_it() {
        let [_, reply] = answered_udp(FORWARDED).unwrap();
        assert_eq!(IpAddr::from(reply.client), IpAddr::from([192, 0, 2, 7]));
        assert_eq!(IpAddr::from(reply.remote), IpAddr::from([203, 0, 113, 9]));
        assert_eq!((reply.client_port, reply.remote_port), (2701, 4000));
    }

    #[test]
    #[ignore = "needs root: `cargo xtask test` runs it"]
    fn silent_flows_expire_and_tcp_ones_sooner_in_a_crowd() {
        let mut flows = Flows::new(&mut Object::load().unwrap()).unwrap();
        let now = 1_000_000;
        let add = |table: &mut FlowMap, client_port, idle: u32| {
            let key = FlowKey {
                client_port,
                ..FlowKey::default()
            };
            table
                .insert(
                    key,
                    Flow {
                        seen: now - idle,
                        ..Flow::default()
                    },
                    0,
                )
                .unwrap();
        };
        let ports = |table: &FlowMap| -> BTreeSet<u16> {
            entries(table).map(|(key, _)| key.client_port).collect()
        };
        for (port, idle) in [(1, UDP_IDLE_TICKS), (2, 3600), (3, TCP_IDLE_TICKS + 1)] {
            add(&mut flows.tcp, port, idle);
            add(&mut flows.udp, port, idle);
        }
        let unfinished = Flow {
            seen: now - OPENING_TICKS - 1,
            proxied: Flow::OPENING,
            ..Flow::default()
        };
        flows.tcp.insert(FlowKey::default(), unfinished, 0).unwrap();
        flows.expire_at(now);
        assert_eq!(
            (ports(&flows.tcp), ports(&flows.udp)),
            ([1, 2].into(), [1].into())
        );

        for port in (10..).take(MAX_FLOWS / 2) {
            add(&mut flows.tcp, port, 0);
        }
        flows.expire_at(now);
        let left = ports(&flows.tcp);
        assert!(left.len() == MAX_FLOWS / 2 + 1 && !left.contains(&2));
    }

    #[test]
    #[ignore = "needs root: `cargo xtask test` runs it"]
    fn an_earlier_runs_connections_leave_half_of_the_table_free() {
        let connection = |client_port: u16, seen: u32| -> (FlowKey, Flow) {
            let (mut key, mut flow) = (FlowKey::default(), Flow::default());
            (key.client_port, flow.seen) = (client_port, seen);
            (key, flow)
        };
        for (count, kept) in [(4, 1..=4), (8, 5..=8)] {
            let mut flows: Flows = Flows::new(&mut Object::load().unwrap()).unwrap();
            flows.capacity = 8;
            let mut earlier: Vec<(FlowKey, Flow)> =
                (1..=count).map(|it| connection(it, it.into())).collect();
            // They were saved too, which makes them seem new.
            earlier.extend((1..=count).rev().map(|it| connection(it, 100)));
            assert_eq!(flows.keep_latest(earlier), count == 4);
            let ages: BTreeSet<u32> = entries(&flows.tcp).map(|(_, flow)| flow.seen).collect();
            assert_eq!(ages, kept.collect());
        }
    }

    #[test]
    #[ignore = "needs root: `cargo xtask test` runs it"]
    fn a_direct_flow_lasts_for_as_long_as_it_is_offloaded() {
        let mut flows = Flows::new(&mut Object::load().unwrap()).unwrap();
        let [_, reply] = answered_udp(FORWARDED).unwrap();
        flows.udp.insert(reply, Flow::default(), 0).unwrap();
        let mut minutes = (0..).step_by(60);
        for (state, is_kept) in [("[HW_OFFLOAD]", true), ("[ASSURED]", false)] {
            let line = FORWARDED.replace("[ASSURED]", state);
            for now in minutes.by_ref().take(10) {
                flows.refresh_offloaded(now, || std::iter::once(line.clone()));
                flows.expire_at(now);
            }
            assert_eq!(flows.udp.get(&reply, 0).is_ok(), is_kept);
        }
    }

    #[test]
    fn other_conntrack_lines_are_passed_over() {
        assert_eq!(answered_udp(&FORWARDED.replace("udp", "tcp")), None);
        assert_eq!(
            answered_udp(&FORWARDED.replace("bytes=90", "[UNREPLIED]")),
            None
        );
        assert_eq!(answered_udp(&FORWARDED[..90]), None);
    }
}
