//! The counters that bpftool shows.

use std::collections::HashSet;
use std::hash::Hash;

use anyhow::{Context, Result};
use anytls_common::datapath::Counters;
use anytls_common::stats::{MAX_NODE_ENTRIES, MAX_SESSION_ENTRIES, NodeEntry, SessionEntry, Stats};
use aya::Pod;
use aya::maps::{Array, HashMap, MapData, PerCpuArray};

use super::programs::Object;

pub struct Published {
    stats: Array<MapData, Stats>,
    sessions: Mirror<u64, SessionEntry>,
    nodes: Mirror<u32, NodeEntry>,
    counters: PerCpuArray<MapData, Counters>,
}

impl Published {
    pub fn new(object: &mut Object) -> Result<Self> {
        Ok(Self {
            stats: object.take_map("anytls_stats")?,
            sessions: Mirror::new(object, "anytls_sessions", MAX_SESSION_ENTRIES as usize)?,
            nodes: Mirror::new(object, "anytls_nodes", MAX_NODE_ENTRIES)?,
            counters: object.take_map("anytls_datapath")?,
        })
    }

    pub fn write(&mut self, stats: &Stats, sessions: &[(u64, SessionEntry)]) -> Result<()> {
        self.stats
            .set(0, stats, 0)
            .context("cannot update anytls_stats")?;
        self.sessions.replace(sessions.iter().copied())
    }

    pub fn read_back(&self) -> Result<(Stats, HashSet<u64>)> {
        let stats = self.stats.get(&0, 0).context("cannot read anytls_stats")?;
        let ids: Result<_, _> = self.sessions.map.keys().collect();
        Ok((stats, ids.context("cannot read anytls_sessions")?))
    }

    pub fn write_nodes(&mut self, nodes: &[NodeEntry]) -> Result<()> {
        self.nodes.replace((0..).zip(nodes.iter().copied()))
    }

    pub fn counters(&self) -> Result<Counters> {
        let mut total = Counters::default();
        for counters in self
            .counters
            .get(&0, 0)
            .context("cannot read anytls_datapath")?
            .iter()
        {
            total += *counters;
        }
        Ok(total)
    }
}

/// A hash map that only the daemon writes, and always as a whole.
pub struct Mirror<K, V> {
    map: HashMap<MapData, K, V>,
    name: &'static str,
    capacity: usize,
    keys: HashSet<K>,
}

impl<K: Pod + Eq + Hash, V: Pod> Mirror<K, V> {
    pub fn new(object: &mut Object, name: &'static str, capacity: usize) -> Result<Self> {
        let map = object.take_map(name)?;
        Ok(Self {
            map,
            name,
            capacity,
            keys: HashSet::new(),
        })
    }

    pub fn contains(&self, key: &K) -> bool {
        self.keys.contains(key)
    }

    /// Entries beyond the map's capacity are left out.
    pub fn replace(&mut self, entries: impl Iterator<Item = (K, V)> + Clone) -> Result<()> {
        let entries = entries.take(self.capacity);
        let keys = entries.clone().map(|(key, _)| key).collect();
        for gone in std::mem::replace(&mut self.keys, keys).difference(&self.keys) {
            // It may never have gone in.
            let _ = self.map.remove(gone);
        }
        for (key, value) in entries {
            let inserted = self.map.insert(key, value, 0);
            inserted.with_context(|| format!("cannot update {}", self.name))?;
        }
        Ok(())
    }
}
