//! The destinations that are set apart from the rules: local ones, fake ones, and the nodes.

use anytls_common::address::{Address, Endpoint, TrieAddress};
use anytls_common::datapath::{MAX_LOCAL_PREFIXES, MAX_NODE_ENDPOINTS, locality};
use anytls_common::flow::{FlowKey, TCP};
use anytls_common::rules::MAX_FAKE_PREFIXES;
use aya_ebpf::btf_maps::lpm_trie::Key;
use aya_ebpf::btf_maps::{HashMap, LpmTrie};
use aya_ebpf::macros::btf_map;

use crate::published::ON_DEMAND;

/// Destinations that are always direct.
#[btf_map(name = "anytls_local")]
static LOCAL: LpmTrie<TrieAddress, u32, MAX_LOCAL_PREFIXES> = LpmTrie::new();

/// Addresses that stand for names, and mean nothing outside.
#[btf_map(name = "anytls_fake")]
static FAKE: LpmTrie<TrieAddress, u32, MAX_FAKE_PREFIXES> = LpmTrie::new();

#[btf_map(name = "anytls_servers")]
static NODE_ENDPOINTS: HashMap<Endpoint, u32, MAX_NODE_ENDPOINTS, ON_DEMAND> = HashMap::new();

/// A fake range may lie in a private one, but the host's own networks are never fake.
#[inline(always)]
pub fn is_fake(address: &Address) -> bool {
    let key = key(address);
    FAKE.get(&key).is_some() && LOCAL.get(&key).is_none_or(|it| !locality::is_own(*it))
}

#[inline(always)]
pub fn is_local(address: &Address) -> bool {
    locality_of(address).is_some()
}

/// `None` for an address that is public, fake, or left to the rules.
#[inline(always)]
pub fn locality_of(address: &Address) -> Option<u32> {
    let key = key(address);
    let locality = *LOCAL.get(&key)?;
    let is_private = locality == locality::PRIVATE;
    (locality::is_own(locality) || (is_private && FAKE.get(&key).is_none())).then_some(locality)
}

#[inline(always)]
pub fn is_node(key: &FlowKey) -> bool {
    let endpoint = Endpoint {
        address: key.remote,
        port: key.remote_port.into(),
    };
    key.protocol == TCP && NODE_ENDPOINTS.get_ptr(endpoint).is_some()
}

#[inline(always)]
fn key(address: &Address) -> Key<TrieAddress> {
    Key::new(TrieAddress::BITS, TrieAddress::new(*address))
}
