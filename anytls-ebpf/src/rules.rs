//! Looks up a new flow in the user's rules.

use anytls_common::address::Address;
use anytls_common::flow::{FlowKey, Hop};
use anytls_common::rules::{
    FIRST_NODE, Fields, Links, MAX_INTERFACE_TAGS, MAX_NAMED_ADDRESSES, MAX_WALK, Verdict,
};
use aya_ebpf::btf_maps::{HashMap, PerCpuArray};
use aya_ebpf::macros::btf_map;

use crate::destinations::{is_fake, is_node};
use crate::published::ON_DEMAND;
use crate::rule_set::RuleSet;

#[btf_map(name = "anytls_named")]
static NAMED: HashMap<Address, Links, MAX_NAMED_ADDRESSES, ON_DEMAND> = HashMap::new();

#[btf_map(name = "anytls_lan_tags")]
static INTERFACE_TAGS: HashMap<u32, u32, MAX_INTERFACE_TAGS, ON_DEMAND> = HashMap::new();

/// Not on the stack, which has no room and which old verifiers index only by constants.
#[btf_map(name = "anytls_fields")]
static FIELDS: PerCpuArray<Fields, 1> = PerCpuArray::new();

/// Runs once per flow, and never for a destination that is always direct.
#[inline(always)]
pub fn verdict(flow: &FlowKey, from: &Hop) -> Verdict {
    if is_fake(&flow.remote) {
        return Verdict::Proxy;
    }
    let verdict = Verdict::from_code(walk(flow, from).unwrap_or(Verdict::Proxy as u32));
    // A site may share the node's address and port.
    if verdict == Verdict::Proxy && is_node(flow) && NAMED.get_ptr(flow.remote).is_none() {
        return Verdict::Direct;
    }
    verdict
}

#[inline(always)]
fn walk(flow: &FlowKey, from: &Hop) -> Option<u32> {
    let nodes = RuleSet::current()?;
    // SAFETY: map values outlive the program's run. The fields are this CPU's own, and the daemon
    // replaces the other values whole.
    let (fields, tag, named) = unsafe {
        let tag = INTERFACE_TAGS.get(from.ifindex).map_or(0, |tag| *tag);
        (&mut *FIELDS.get_ptr_mut(0)?, tag, NAMED.get(flow.remote))
    };
    let mut link = nodes.get(0)?.start(named);
    fields.describe(flow, from, tag);
    for _ in 0..MAX_WALK {
        if link < FIRST_NODE {
            break;
        }
        link = fields.follow(nodes.get(link)?);
    }
    Some(link)
}
