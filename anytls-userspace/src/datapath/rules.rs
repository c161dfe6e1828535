//! Compiles the user's rules into the map that the programs consult for each new flow.

use anyhow::{Context, Result};
use anytls_common::address::{Address, TrieAddress};
use anytls_common::rules::{MAX_PREFIXES, Verdict};
use aya::maps::lpm_trie::Key;
use aya::maps::{ArrayOfMaps, LpmTrie, MapData};

use super::local::trie_key;
use super::programs::Object;
use crate::config::{Condition, Config, Target};

const BPF_F_NO_PREALLOC: u32 = 1;

type Prefixes = LpmTrie<MapData, TrieAddress, u32>;

pub struct Rules(ArrayOfMaps<MapData, Prefixes>);

impl Rules {
    pub fn new(object: &mut Object) -> Result<Self> {
        object.take_map("anytls_rules").map(Self)
    }

    /// Replaces the rule set in one step, or not at all.
    pub fn install(&mut self, config: &Config) -> Result<()> {
        let mut prefixes = Prefixes::create(MAX_PREFIXES.try_into()?, BPF_F_NO_PREALLOC)?;
        for (index, rule) in config.rules.list.iter().enumerate() {
            let key = match rule.condition {
                Condition::Prefix(_, prefix) => trie_key(prefix),
                _ if rule.kind == "MATCH" => Key::new(0, TrieAddress::new(Address::default())),
                _ => continue,
            };
            let verdict = match rule.target {
                Target::Direct => Verdict::Direct,
                Target::Reject => Verdict::Reject,
                Target::RejectDrop => Verdict::Drop,
                Target::Proxy(_) => Verdict::Proxy,
            };
            // The longest match is the first, once prefixes inside an earlier one are left out.
            if prefixes.get(&key, 0).is_err() {
                let inserted = prefixes.insert(&key, verdict as u32, 0);
                inserted.with_context(|| format!("cannot load rule {}", index + 1))?;
            }
        }
        self.0
            .set(0, &prefixes, 0)
            .context("cannot switch to the new rules")
    }
}
