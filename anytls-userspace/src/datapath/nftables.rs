//! One nftables table, which stops forwarding from interfaces by their names. It is written over
//! netlink, so the `nft` program need not be installed.

use std::io;

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE};

use super::netlink::{EXISTING, Netlink, Raw};

const TABLE: &[u8] = b"anytls_gateway\0";
const CHAIN: &[u8] = b"block\0";

const SUBSYSTEM: u16 = 10;
const NEW_TABLE: u16 = SUBSYSTEM << 8;
const GET_TABLE: u16 = NEW_TABLE | 1;
const DELETE_TABLE: u16 = NEW_TABLE | 2;
const NEW_CHAIN: u16 = NEW_TABLE | 3;
const NEW_RULE: u16 = NEW_TABLE | 6;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;

const INET: u8 = 1;
const NESTED: u16 = 1 << 15;
const FORWARD_HOOK: u32 = 2;
const VERDICT_REGISTER: u32 = 0;
const DATA_REGISTER: u32 = 1;
const INPUT_INDEX: u32 = 4;
const INPUT_NAME: u32 = 6;
const EQUAL: u32 = 0;
const UNEQUAL: u32 = 1;
const DROP: u32 = 0;

/// Drops what is forwarded from the interface with this name, unless it has this index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub name: String,
    pub unless_index: Option<u32>,
}

/// A message's type, flags and body.
type Message = (u16, u16, Raw);

/// False too on a kernel without nftables.
pub fn exists() -> bool {
    let (kind, flags, body) = table(GET_TABLE, EXISTING);
    Netlink::open_netfilter()
        .and_then(|mut netlink| netlink.change(kind, flags, &body))
        .is_ok()
}

/// Replaces the table in one step.
pub fn replace(rules: &[Rule]) -> io::Result<()> {
    // The attributes are numbered as in the kernel's `nf_tables.h`.
    let hook = nested(4, &[number(1, FORWARD_HOOK), number(2, 0)]);
    let chain = [
        value(1, TABLE),
        value(3, CHAIN),
        hook,
        value(7, b"filter\0"),
    ];
    // Only a table that exists can be deleted.
    let mut messages = vec![
        table(NEW_TABLE, NLM_F_CREATE),
        table(DELETE_TABLE, EXISTING),
        table(NEW_TABLE, NLM_F_CREATE),
        message(NEW_CHAIN, NLM_F_CREATE, &chain),
    ];
    messages.extend(rules.iter().map(rule));
    commit(messages)
}

/// Returns whether there was a table.
pub fn remove() -> io::Result<bool> {
    if !exists() {
        return Ok(false);
    }
    commit(vec![table(DELETE_TABLE, EXISTING)]).map(|()| true)
}

fn commit(mut messages: Vec<Message>) -> io::Result<()> {
    let [high, low] = SUBSYSTEM.to_be_bytes();
    let bracket = |kind| (kind, 0, Raw(vec![0, 0, high, low]));
    messages.insert(0, bracket(BATCH_BEGIN));
    messages.push(bracket(BATCH_END));
    Netlink::open_netfilter()?.batch(&messages)
}

fn table(kind: u16, flags: u16) -> Message {
    message(kind, flags, &[value(1, TABLE)])
}

fn rule(rule: &Rule) -> Message {
    let name = [rule.name.as_bytes(), &[0]].concat();
    let mut steps = vec![load(INPUT_NAME), compare(EQUAL, &name)];
    if let Some(index) = rule.unless_index {
        steps.extend([load(INPUT_INDEX), compare(UNEQUAL, &index.to_ne_bytes())]);
    }
    let verdict = nested(2, &[nested(2, &[number(1, DROP)])]);
    steps.push(step(
        b"immediate\0",
        &[number(1, VERDICT_REGISTER), verdict],
    ));
    let attributes = [value(1, TABLE), value(2, CHAIN), nested(4, &steps)];
    message(NEW_RULE, NLM_F_CREATE | NLM_F_APPEND, &attributes)
}

fn load(key: u32) -> Vec<u8> {
    step(b"meta\0", &[number(1, DATA_REGISTER), number(2, key)])
}

fn compare(operator: u32, with: &[u8]) -> Vec<u8> {
    let with = nested(3, &[value(1, with)]);
    step(
        b"cmp\0",
        &[number(1, DATA_REGISTER), number(2, operator), with],
    )
}

fn step(name: &[u8], attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[value(1, name), nested(2, attributes)])
}

fn message(kind: u16, flags: u16, attributes: &[Vec<u8>]) -> Message {
    let body = [vec![INET, 0, 0, 0], attributes.concat()].concat();
    (kind, flags, Raw(body))
}

fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    value(kind | NESTED, &attributes.concat())
}

fn number(kind: u16, number: u32) -> Vec<u8> {
    value(kind, &number.to_be_bytes())
}

fn value(kind: u16, bytes: &[u8]) -> Vec<u8> {
    // The kernel refuses a length that has been cut short.
    let length = u16::try_from(4 + bytes.len()).unwrap_or(u16::MAX);
    let mut attribute = [&length.to_ne_bytes(), &kind.to_ne_bytes(), bytes].concat();
    attribute.resize(attribute.len().next_multiple_of(4), 0);
    attribute
}
