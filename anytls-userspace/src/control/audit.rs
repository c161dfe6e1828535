//! Compares the daemon's sessions with the BPF maps and with the kernel's sockets.
//!
//! The three are read one after another, so one look may show a mismatch that is only a session
//! opening or closing. A real one is the same in every look.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use anytls_common::stats::{MAX_SESSION_ENTRIES, Stats};
use serde::{Deserialize, Serialize};

use super::View;
use super::process::{OwnSockets, TcpSocket, TcpState};
use crate::outbound::SessionReport;

/// The maps are written at least once a second.
const STALE_SECONDS: u64 = 3;

#[derive(Debug, Serialize, Deserialize)]
pub struct Audit {
    pub sessions: usize,
    /// Absent without a `lan` section.
    pub map_entries: Option<usize>,
    /// The daemon's connections to nodes, as the kernel lists them.
    pub node_sockets: usize,
    /// The daemon's sockets whose peer has closed, clients' included.
    pub close_wait: usize,
    pub mismatches: Vec<Mismatch>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Mismatch {
    NotInMap {
        session: u64,
    },
    OnlyInMap {
        session: u64,
    },
    StaleMap,
    NoSocket {
        session: u64,
    },
    StraySocket {
        local: SocketAddr,
        remote: SocketAddr,
    },
    Gauge {
        name: String,
        gauge: u64,
        counted: u64,
    },
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotInMap { session } => write!(f, "session {session} is not in anytls_sessions"),
            Self::OnlyInMap { session } => {
                write!(
                    f,
                    "anytls_sessions has a session {session}, the daemon has not"
                )
            }
            Self::StaleMap => write!(f, "anytls_stats is not being updated"),
            Self::NoSocket { session } => write!(f, "session {session} has no socket"),
            Self::StraySocket { local, remote } => {
                write!(f, "socket {local} -> {remote} belongs to no session")
            }
            Self::Gauge {
                name,
                gauge,
                counted,
            } => {
                write!(f, "`{name}` says {gauge}, but there are {counted}")
            }
        }
    }
}

impl View {
    /// Takes one look. It blocks.
    pub(super) fn audit(&self) -> Result<Audit> {
        let before = self.counters.snapshot();
        let pools = self.exits.pools();
        let sessions: Vec<_> = pools.iter().flat_map(|it| it.sessions()).collect();
        let stats = self.counters.snapshot();
        let mut mismatches = check_gauges(&before, &stats, &sessions);

        let own = OwnSockets::list().context("cannot list the daemon's descriptors")?;
        let mut sockets = own.tcp().context("cannot list the kernel's sockets")?;
        let mut close_wait = count_close_wait(&sockets);
        let mut map_entries = None;
        if let Some(datapath) = &self.datapath {
            close_wait += count_close_wait(&datapath.in_namespace(|| Ok(own.tcp()?))?);
            let (published, ids) = datapath.read_back()?;
            if published.pid != stats.pid || published.updated_at + STALE_SECONDS < stats.updated_at
            {
                mismatches.push(Mismatch::StaleMap);
            }
            mismatches.extend(check_map(&sessions, &ids));
            map_entries = Some(ids.len());
        }

        let mut nodes: HashSet<_> = self.exits.endpoints().into_iter().collect();
        nodes.extend(sessions.iter().map(|session| ends(session).1));
        sockets.retain(|socket| nodes.contains(&socket.remote));
        let others = |remote| self.other_connections_to(remote);
        mismatches.extend(check_sockets(&sessions, &sockets, others));
        Ok(Audit {
            sessions: sessions.len(),
            map_entries,
            node_sockets: sockets.len(),
            close_wait,
            mismatches,
        })
    }

    /// How many may be dials, health checks, or direct flows that happen to go to a node's own port.
    fn other_connections_to(&self, remote: SocketAddr) -> usize {
        let pools = self.exits.pools().into_iter().filter(|pool| {
            let node = pool.node();
            let address = node.server.parse::<IpAddr>().ok();
            node.port == remote.port() && address.is_none_or(|address| address == remote.ip())
        });
        let direct = self.flows.all().into_iter().filter(|flow| {
            let to = &flow.metadata;
            to.port == remote.port()
                && to.address.is_none_or(|address| address == remote.ip())
                && flow.session().is_none()
        });
        let dials = pools.map(|pool| pool.report().dials_in_flight);
        dials.sum::<usize>() + self.checks.in_flight() + direct.count()
    }
}

/// Says nothing if anything opened or closed while the sessions were listed.
fn check_gauges(before: &Stats, after: &Stats, sessions: &[SessionReport]) -> Vec<Mismatch> {
    let levels = |it: &Stats| [it.dials, it.streams, it.sessions, it.active_streams];
    if levels(before) != levels(after) {
        return Vec::new();
    }
    let streams: usize = sessions.iter().map(|session| session.streams).sum();
    [
        ("sessions", after.sessions, sessions.len() as u64),
        ("active_streams", after.active_streams, streams as u64),
    ]
    .into_iter()
    .filter(|(_, gauge, counted)| gauge != counted)
    .map(|(name, gauge, counted)| Mismatch::Gauge {
        name: name.into(),
        gauge,
        counted,
    })
    .collect()
}

fn check_map(sessions: &[SessionReport], ids: &HashSet<u64>) -> Vec<Mismatch> {
    let ours: HashSet<_> = sessions.iter().map(|session| session.id).collect();
    let has_room = ids.len() < MAX_SESSION_ENTRIES as usize;
    let missing = ours.difference(ids).filter(|_| has_room);
    let missing = missing.map(|&session| Mismatch::NotInMap { session });
    let surplus = ids.difference(&ours);
    let surplus = surplus.map(|&session| Mismatch::OnlyInMap { session });
    missing.chain(surplus).collect()
}

fn check_sockets(
    sessions: &[SessionReport],
    sockets: &[TcpSocket],
    others: impl Fn(SocketAddr) -> usize,
) -> Vec<Mismatch> {
    let mut unclaimed: BTreeMap<_, _> = sockets
        .iter()
        .map(|socket| ((socket.local, socket.remote), socket.state))
        .collect();
    let mut mismatches = Vec::new();
    for session in sessions {
        if unclaimed.remove(&ends(session)).is_none() && session.state != "closing" {
            mismatches.push(Mismatch::NoSocket {
                session: session.id,
            });
        }
    }
    let mut strays = BTreeMap::<_, Vec<_>>::new();
    for ((local, remote), state) in unclaimed {
        if state != TcpState::Other {
            let stray = Mismatch::StraySocket { local, remote };
            strays.entry(remote).or_default().push(stray);
        }
    }
    strays.retain(|remote, strays| strays.len() > others(*remote));
    mismatches.extend(strays.into_values().flatten());
    mismatches
}

/// As `/proc` has them, with no scope.
fn ends(session: &SessionReport) -> (SocketAddr, SocketAddr) {
    let plain = |end: SocketAddr| SocketAddr::new(end.ip().to_canonical(), end.port());
    (plain(session.socket.local), plain(session.socket.remote))
}

fn count_close_wait(sockets: &[TcpSocket]) -> usize {
    let waiting = sockets.iter().filter(|it| it.state == TcpState::CloseWait);
    waiting.count()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::outbound::SocketId;

    fn socket(port: u16) -> TcpSocket {
        TcpSocket {
            local: ([198, 51, 100, 2], port).into(),
            remote: ([203, 0, 113, 1], 443).into(),
            state: TcpState::Established,
        }
    }

    fn session(port: u16) -> SessionReport {
        let TcpSocket { local, remote, .. } = socket(port);
        SessionReport {
            id: port.into(),
            node: "node".into(),
            state: "active",
            streams: 2,
            bytes_up: 0,
            bytes_down: 0,
            quiet_for: Duration::ZERO,
            socket: SocketId {
                cookie: 0,
                local,
                remote,
            },
        }
    }

    #[test]
    fn each_session_needs_a_socket_and_each_socket_a_session_or_a_dial() {
        let (sessions, sockets) = ([session(1), session(2)], [socket(2), socket(3)]);
        let TcpSocket { local, remote, .. } = socket(3);
        let found = [
            Mismatch::NoSocket { session: 1 },
            Mismatch::StraySocket { local, remote },
        ];
        assert_eq!(check_sockets(&sessions, &sockets, |_| 0), found);
        assert_eq!(check_sockets(&sessions, &sockets, |_| 1), found[..1]);
    }

    #[test]
    fn the_map_is_compared_both_ways() {
        assert_eq!(
            check_map(&[session(1), session(2)], &[2, 3].into()),
            [
                Mismatch::NotInMap { session: 1 },
                Mismatch::OnlyInMap { session: 3 }
            ]
        );
    }

    #[test]
    fn a_gauge_is_judged_only_when_nothing_moved() {
        let stats = Stats {
            sessions: 1,
            active_streams: 3,
            ..Stats::default()
        };
        let found = check_gauges(&stats, &stats, &[session(1)]);
        assert_eq!(
            found[0].to_string(),
            "`active_streams` says 3, but there are 2"
        );
        let later = Stats {
            streams: 1,
            ..stats
        };
        assert_eq!(check_gauges(&stats, &later, &[session(1)]), []);
    }
}
