//! The prefixes of fake addresses, whose flows go to the daemon or else are refused.

use std::collections::HashSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use anytls_common::address::TrieAddress;
use anytls_common::datapath::locality;
use aya::maps::{LpmTrie, MapData};
use ipnet::IpNet;

use super::local::trie_key;
use super::programs::Object;

type Trie = LpmTrie<MapData, TrieAddress, u32>;

pub struct FakePrefixes {
    map: Trie,
    local: Trie,
    stored: HashSet<IpNet>,
}

impl FakePrefixes {
    pub(super) fn new(object: &Object) -> Result<Self> {
        Ok(Self {
            map: object.share_trie("anytls_fake")?,
            local: object.share_trie("anytls_local")?,
            stored: HashSet::new(),
        })
    }

    /// Whether the programs take an address for fake. The host's own networks never are.
    pub fn diverts(&self, address: IpAddr) -> bool {
        let key = trie_key(address.into());
        self.map.get(&key, 0).is_ok() && !self.local.get(&key, 0).is_ok_and(locality::is_own)
    }

    /// New prefixes go in before old ones come out, so an address in both is always covered.
    pub fn replace(&mut self, prefixes: impl Iterator<Item = IpNet>) -> Result<()> {
        let wanted: HashSet<_> = prefixes.collect();
        for &prefix in &wanted {
            if !self.stored.contains(&prefix) {
                let inserted = self.map.insert(&trie_key(prefix), 1, 0);
                inserted.with_context(|| format!("cannot tell the kernel about {prefix}"))?;
                self.stored.insert(prefix);
            }
        }
        let map = &mut self.map;
        self.stored
            .retain(|prefix| wanted.contains(prefix) || map.remove(&trie_key(*prefix)).is_err());
        Ok(())
    }
}

/// Whether clients may hold fake addresses.
pub(super) fn is_in_use(object: &Object) -> bool {
    let map = object.share_trie::<Trie>("anytls_fake");
    map.is_ok_and(|map| map.keys().next().is_some())
}
