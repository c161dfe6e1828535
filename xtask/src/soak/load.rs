//! A household's traffic, sped up. Every byte that comes back is checked.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::rig::DEVICES;
use crate::lab::{
    Corrupt, Dual, Host, Lab, ORIGIN, ORIGIN_B, ORIGIN_C, Service, echo_on, far, on_lan, receive,
    stretch, udp_echo_on,
};

#[derive(Default)]
pub struct Tally {
    succeeded: AtomicU64,
    excused: AtomicU64,
    unexcused: AtomicU64,
    corrupt: AtomicU64,
    /// Odd while a fault may fail flows.
    epoch: AtomicU64,
    /// Odd while the path is bad, which may fail only UDP flows.
    path_epoch: AtomicU64,
    on_bad_path: AtomicU64,
    lost_on_bad_path: AtomicU64,
}

#[derive(Clone, Copy)]
pub struct Counts {
    pub succeeded: u64,
    /// Failed while a fault was on.
    pub excused: u64,
    pub unexcused: u64,
    /// Wrong bytes, or a clean end before the last one.
    pub corrupt: u64,
    /// TCP flows that met delay, loss or an outage, and those of them that failed.
    pub on_bad_path: u64,
    pub lost_on_bad_path: u64,
}

/// Flows that overlap its life may fail.
pub struct Excuse<'a>(&'a AtomicU64);

impl Tally {
    pub fn counts(&self) -> Counts {
        Counts {
            succeeded: self.succeeded.load(Relaxed),
            excused: self.excused.load(Relaxed),
            unexcused: self.unexcused.load(Relaxed),
            corrupt: self.corrupt.load(Relaxed),
            on_bad_path: self.on_bad_path.load(Relaxed),
            lost_on_bad_path: self.lost_on_bad_path.load(Relaxed),
        }
    }

    pub fn excuse(&self) -> Excuse<'_> {
        self.epoch.fetch_add(1, Relaxed);
        Excuse(&self.epoch)
    }

    pub fn excuse_datagrams(&self) -> Excuse<'_> {
        self.path_epoch.fetch_add(1, Relaxed);
        Excuse(&self.path_epoch)
    }

    /// Runs a flow, counts how it went, and returns whether it succeeded.
    fn judge(
        &self,
        is_udp: bool,
        what: impl FnOnce() -> String,
        flow: impl FnOnce() -> Result<()>,
    ) -> bool {
        let epochs = || [&self.epoch, &self.path_epoch].map(|epoch| epoch.load(Relaxed));
        let (began, outcome, ended) = (epochs(), flow(), epochs());
        let [met_fault, met_bad_path] = [0, 1].map(|n| began[n] % 2 == 1 || began[n] != ended[n]);
        if met_bad_path && !met_fault && !is_udp {
            self.on_bad_path.fetch_add(1, Relaxed);
            self.lost_on_bad_path
                .fetch_add(outcome.is_err().into(), Relaxed);
        }
        let Err(error) = outcome else {
            self.succeeded.fetch_add(1, Relaxed);
            return true;
        };
        let kind = error.downcast_ref().map(io::Error::kind);
        let count = if error.is::<Corrupt>() || kind == Some(ErrorKind::UnexpectedEof) {
            &self.corrupt
        } else if met_fault || (met_bad_path && is_udp) {
            self.excused.fetch_add(1, Relaxed);
            return false;
        } else {
            &self.unexcused
        };
        if count.fetch_add(1, Relaxed) < SHOWN_FAILURES {
            eprintln!("{}: {error:#}", what());
        }
        false
    }
}

impl Drop for Excuse<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, Relaxed);
    }
}

/// The device of each worker.
pub fn workers() -> impl Iterator<Item = Dual> {
    DEVICES.cycle().take(32).map(on_lan)
}

pub fn work(lab: &Lab, device: Dual, tally: &Tally, stop: &AtomicBool) {
    while !stop.load(Relaxed) {
        let kind = Kind::pick();
        let origin = kind.pick_origin();
        let flow = || kind.run(&lab.lan, device, origin);
        if !tally.judge(
            kind == Kind::Datagrams,
            || format!("{kind:?} to {origin}"),
            flow,
        ) {
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    EchoThenClose,
    EchoThenReset,
    Download,
    LargeDownload,
    HalfClose,
    AbandonedDownload,
    Upload,
    Refused,
    Datagrams,
}

impl Kind {
    fn pick() -> Self {
        match fastrand::u16(..1000) {
            0..300 => Self::EchoThenClose,
            300..450 => Self::EchoThenReset,
            450..780 => Self::Download,
            780..782 => Self::LargeDownload,
            782..830 => Self::HalfClose,
            830..840 => Self::AbandonedDownload,
            840..890 => Self::Upload,
            890..900 => Self::Refused,
            _ => Self::Datagrams,
        }
    }

    fn pick_origin(self) -> IpAddr {
        let origin = match fastrand::u8(..20) {
            0 => ORIGIN_C,
            n if self == Self::Datagrams => [ORIGIN, ORIGIN_B][usize::from(n % 2)],
            // Many origins, so that no port runs out.
            _ => far(fastrand::u8(20..100)),
        };
        if fastrand::bool() {
            origin.v4
        } else {
            origin.v6
        }
    }

    fn run(self, lan: &Host, device: Dual, origin: IpAddr) -> Result<()> {
        let (seed, small) = (fastrand::u64(..), fastrand::u16(1..8000));
        match self {
            Self::EchoThenClose | Self::EchoThenReset => {
                let mut stream = lan.connect((origin, Service::Echo.port()))?;
                echo_on(&mut stream, small.into())?;
                if self == Self::EchoThenReset {
                    socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
                }
                Ok(())
            }
            Self::Download => lan.download(origin, small.into()),
            Self::LargeDownload => lan.download(origin, 2 << 20),
            Self::HalfClose => {
                let mut stream = lan.start_download(origin, seed, small.into())?;
                stream.shutdown(Shutdown::Write)?;
                receive(&mut stream, seed, small.into())
            }
            Self::AbandonedDownload => Ok(lan
                .start_download(origin, seed, 200_000)?
                .read_exact(&mut [0])?),
            Self::Upload => lan.upload(origin, u64::from(small) * 4),
            Self::Refused => refused(lan.connect((origin, 9))),
            Self::Datagrams => {
                let socket = lan.bind_udp((device.like(origin), 0));
                socket.set_read_timeout(Some(stretch(Duration::from_secs(5))))?;
                (0..2).try_for_each(|_| udp_echo_on(&socket, origin, fastrand::usize(..2000)))
            }
        }
    }
}

/// Any prompt end will do: mihomo reports a failed dial as an ordinary close.
fn refused(connection: io::Result<TcpStream>) -> Result<()> {
    let ending = connection.and_then(|mut stream| {
        stream.write_all(b"?")?;
        stream.read(&mut [0])
    });
    match ending {
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(error.into()),
        Ok(length) => ensure!(length == 0, Corrupt),
        Err(_) => {}
    }
    Ok(())
}

const SHOWN_FAILURES: u64 = 20;

#[cfg(test)]
mod tests {
    use anyhow::{Context, anyhow};

    use super::*;

    #[test]
    fn a_fault_excuses_failures_but_no_corruption() {
        let tally = Tally::default();
        let fail =
            |error: anyhow::Error| tally.judge(false, String::new, || Err(error).context("a flow"));
        fail(anyhow!("reset"));
        let excuse = tally.excuse();
        fail(anyhow!("reset"));
        fail(Corrupt.into());
        fail(io::Error::from(ErrorKind::UnexpectedEof).into());
        drop(excuse);
        let _bad_path = tally.excuse_datagrams();
        tally.judge(true, String::new, || Err(anyhow!("no echo")));
        fail(anyhow!("reset"));
        let counts = tally.counts();
        assert_eq!(
            (counts.unexcused, counts.excused, counts.corrupt),
            (2, 2, 2)
        );
        assert_eq!((counts.on_bad_path, counts.lost_on_bad_path), (1, 1));
    }
}
