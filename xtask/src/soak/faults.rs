//! What goes wrong during a soak.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::load::Tally;
use super::rig::{Rig, Servers};
use crate::lab::{Direction, wait_until};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Reload,
    BlackHole,
    NodeChange,
    ServerRestart,
    CutSessions,
    BadPath,
}

const BLACK_HOLE_LASTS: Duration = Duration::from_secs(2);
/// For the outage, and for the loss before and after it.
const BAD_PATH_STEP: Duration = Duration::from_secs(2);

impl Fault {
    pub const ALL: [Self; 6] = [
        Self::Reload,
        Self::BlackHole,
        Self::NodeChange,
        Self::ServerRestart,
        Self::CutSessions,
        Self::BadPath,
    ];

    pub fn plural(self) -> &'static str {
        match self {
            Self::Reload => "reloads",
            Self::BlackHole => "black holes",
            Self::NodeChange => "node changes",
            Self::ServerRestart => "server restarts",
            Self::CutSessions => "cuts of every session to a server",
            Self::BadPath => "spells of delay and loss with an outage",
        }
    }

    /// Returns how long after its end new flows worked again.
    pub fn inflict(self, rig: &Rig, servers: &mut Servers, tally: &Tally) -> Result<Duration> {
        if self == Self::NodeChange {
            std::mem::swap(&mut servers.main, &mut servers.standby);
        }
        // A reload is no excuse for any flow to fail, and a bad path is none for a connection.
        let _excuse = match self {
            Self::Reload | Self::NodeChange => None,
            Self::BlackHole | Self::BadPath => Some(tally.excuse_datagrams()),
            _ => Some(tally.excuse()),
        };
        match self {
            Self::Reload | Self::NodeChange => drop(rig.gateway.reload(&servers.config())?),
            Self::BlackHole => {
                let direction =
                    [Direction::Up, Direction::Down, Direction::Both][fastrand::usize(..3)];
                let _hole = rig
                    .lab
                    .black_hole_sessions(direction, servers.main.node().endpoint());
                sleep(BLACK_HOLE_LASTS);
            }
            Self::ServerRestart => servers.main.restart(),
            Self::CutSessions => servers.own.cut_sessions(),
            Self::BadPath => {
                let wire = rig.lab.delay(Duration::from_millis(100));
                wire.set(|it| (it.loss, it.jitter) = (0.02, Duration::from_millis(10)));
                sleep(BAD_PATH_STEP);
                wire.outage(|| sleep(BAD_PATH_STEP));
                sleep(BAD_PATH_STEP);
                wire.remove();
            }
        }
        let over = Instant::now();
        for origin in Rig::probes() {
            wait_until("new flows to work", || {
                (0..8).all(|_| rig.lab.lan.download(origin, 100).is_ok())
            });
        }
        Ok(over.elapsed())
    }
}
