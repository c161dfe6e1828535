//! Looks up a new flow in the user's rules.

use anytls_common::address::TrieAddress;
use anytls_common::flow::{FlowKey, Hop};
use anytls_common::rules::{MAX_PREFIXES, Verdict};
use aya_ebpf::btf_maps::lpm_trie::Key;
use aya_ebpf::btf_maps::{ArrayOfMaps, LpmTrie};
use aya_ebpf::macros::btf_map;

/// The one slot holds the current rule set, so replacing it is one atomic step.
#[btf_map(name = "anytls_rules")]
static RULES: ArrayOfMaps<LpmTrie<TrieAddress, u32, MAX_PREFIXES>, 1> = ArrayOfMaps::new();

/// Runs once per flow, and never for a destination that is always direct.
#[inline(always)]
pub fn verdict(flow: &FlowKey, _from: &Hop) -> Verdict {
    let key = Key::new(TrieAddress::BITS, TrieAddress::new(flow.remote));
    match RULES.get(0).and_then(|prefixes| prefixes.get(&key)) {
        Some(code) => Verdict::from_code(*code),
        None => Verdict::Proxy,
    }
}
