//! All the memory that a gateway takes, as the kernel tells it and not as the gateway does.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::Duration;

use super::{Host, Process};

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub resident: u64,
    pub maps: u64,
    pub sockets: u64,
}

impl Footprint {
    /// `host` runs `process` and has no other sockets.
    pub fn of(host: &Host, process: &Process) -> Self {
        Self {
            sockets: socket_bytes(host, process),
            resident: process.rss_kib() * 1024,
            maps: bpf_total(process, "memlock"),
        }
    }

    /// The largest while `work` runs. Sockets are sampled a few times a second, and the kernel
    /// remembers the peak of resident memory.
    pub fn peak_during<T>(host: &Host, process: &Process, work: impl FnOnce() -> T) -> (Self, T) {
        struct Finish<'a>(&'a AtomicBool);
        impl Drop for Finish<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let is_done = AtomicBool::new(false);
        scope(|scope| {
            let watcher = scope.spawn(|| {
                let mut samples = Vec::new();
                while !is_done.load(Relaxed) {
                    samples.push(Self::of(host, process));
                    sleep(Duration::from_millis(200));
                }
                samples
            });
            let finish = Finish(&is_done);
            let outcome = work();
            drop(finish);
            let last = Self::of(host, process);
            let highest = Self {
                resident: process.peak_rss_kib() * 1024,
                sockets: 0,
                ..last
            };
            let samples = watcher.join().expect("a watcher that does not panic");
            let all = samples.into_iter().chain([highest]);
            let larger = |one: Self, other| std::cmp::max_by_key(one, other, |it| it.total());
            (all.fold(last, larger), outcome)
        })
    }

    pub fn total(self) -> u64 {
        self.resident + self.maps + self.sockets
    }
}

/// Its sockets: the kernel's objects for each, and the bytes in their queues.
fn socket_bytes(host: &Host, process: &Process) -> u64 {
    let slabs = fs::read_to_string("/proc/slabinfo").expect("a kernel with /proc/slabinfo");
    let object_size = |line: &str| {
        let mut columns = line.split_whitespace();
        let parts = ["TCP", "sock_inode_cache", "dentry", "filp", "eventpoll_epi"];
        parts
            .contains(&columns.next()?)
            .then(|| columns.nth(2)?.parse::<u64>().ok())?
    };
    let each: u64 = slabs.lines().filter_map(object_size).sum();

    let lines = host.ss_around(process, "-tumO state all exclude time-wait");
    let fields = lines.iter().filter_map(|line| line.split_once("skmem:("));
    let fields = fields.flat_map(|(_, list)| list.split(','));
    // Received, queued to send, and set aside for either.
    let queued =
        fields.filter_map(|field| field.strip_prefix(['r', 'w', 'f'])?.parse::<u64>().ok());
    each * lines.len() as u64 + queued.sum::<u64>()
}

/// Sums a field of `fdinfo`, counting each map and program once.
pub fn bpf_total(process: &Process, field: &str) -> u64 {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", process.pid()));
    let objects = descriptors
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| {
            let info = fs::read_to_string(entry.path()).ok()?;
            let is_id = |line: &&str| line.starts_with("map_id:") || line.starts_with("prog_id:");
            let id = info.lines().find(is_id)?.to_owned();
            let value = info
                .lines()
                .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
            Some((id, value.trim().parse::<u64>().ok()?))
        });
    objects.collect::<BTreeMap<_, _>>().values().sum()
}
