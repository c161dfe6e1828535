//! One router's array in the kernel, which grows as names need verdicts of their own.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use anytls_common::rules::{Node, Verdict};
use parking_lot::Mutex;
use tracing::warn;

use super::compile::{self, TO_DAEMON};
use super::diagram::Diagram;
use super::layout::Layout;
use crate::datapath::NodeArray;
use crate::route::RuleSet;
use crate::route::facts::{Fact, Facts};
use crate::route::learned::AddressNames;
use crate::route::matcher::Truth;

/// Names share their nodes, and need any only for rules on ports and devices.
const SPARE_NODES: u32 = 8192;
const MAX_CACHED: usize = 512;

pub struct Generation {
    rule_set: Arc<RuleSet>,
    array: Arc<Mutex<NodeArray>>,
    layout: Layout,
    cache: HashMap<Vec<(usize, Truth)>, Diagram>,
    by_address: HashMap<IpAddr, Diagram>,
    has_warned: bool,
}

impl Generation {
    /// Blocks while it fills the array. Named addresses keep their link for it in `slot`.
    pub fn new(rule_set: Arc<RuleSet>, slot: usize) -> Result<Self> {
        let unnamed = compile::unnamed(&rule_set, &Facts::default())?;
        let capacity = Layout::measure(&unnamed)? + SPARE_NODES;
        let mut array = NodeArray::new(capacity)?;
        let mut layout = Layout::new(capacity);
        let link = layout.place(&unnamed, &mut |index, node| array.write(index, node))?;
        array.write(0, Node::header(link, slot.try_into()?))?;
        layout.forget();
        Ok(Self {
            rule_set,
            array: Arc::new(array.into()),
            layout,
            cache: HashMap::new(),
            by_address: HashMap::new(),
            has_warned: false,
        })
    }

    pub fn array(&self) -> Arc<Mutex<NodeArray>> {
        self.array.clone()
    }

    /// Where a walk for this address starts. `added` is the one of its `names` that is new.
    pub fn link(
        &mut self,
        address: IpAddr,
        names: &AddressNames,
        added: Option<Fact<&str>>,
    ) -> u32 {
        let known = self.by_address.remove(&address);
        let missing: Vec<_> = match known {
            Some(_) => added.into_iter().collect(),
            None => names.facts().collect(),
        };
        let more = missing.into_iter().map(|name| self.verdicts(name, address));
        let verdicts = compile::shared(known.into_iter().chain(more));

        let write = &mut |index, node| self.array.lock().write(index, node);
        let placed = self.layout.place(&verdicts, write);
        self.by_address.insert(address, verdicts);
        placed.unwrap_or_else(|error| {
            if !std::mem::replace(&mut self.has_warned, true) {
                warn!("the daemon decides for some names in the kernel's place: {error:#}");
            }
            Verdict::Proxy as u32
        })
    }

    pub fn forget(&mut self, address: IpAddr) {
        self.by_address.remove(&address);
    }

    /// The verdicts of flows to `address` under this name.
    fn verdicts(&mut self, name: Fact<&str>, address: IpAddr) -> Diagram {
        let facts = Facts {
            name,
            destination: Fact::Is(address),
            ..Facts::default()
        };
        if self.cache.len() == MAX_CACHED {
            self.cache.clear();
        }
        let compile = || compile::named(&self.rule_set, &facts).unwrap_or(TO_DAEMON);
        let signature = compile::signature(&self.rule_set, &facts);
        self.cache.entry(signature).or_insert_with(compile).clone()
    }
}
