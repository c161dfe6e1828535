//! The rules in force, in the daemon and in the kernel, and the names that they go by.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};

use super::facts::{Asker, DeviceId, normal_name};
use super::fake::FakeAddresses;
use super::kernel::{Generation, Named};
use super::learned::{Entry, Learned};
use super::rule_set::RuleSet;
use crate::datapath::{NodeArray, RuleMaps, RuleSwitch};

/// Lasts as long as the daemon, so names outlive reloads.
pub struct Router {
    rule_set: Mutex<Arc<RuleSet>>,
    /// Held throughout a change of rules. `None` while there is no kernel side.
    switch: Mutex<Option<RuleSwitch>>,
    /// Held only briefly, since DNS answers wait for it.
    pub(super) names: Mutex<NameTables>,
    pub fake: FakeAddresses,
}

#[derive(Default)]
pub(super) struct NameTables {
    pub learned: Learned,
    kernel: Option<Named>,
}

/// A rule set that the kernel holds, and does not go by yet. Dropping it takes it out again.
pub struct PreparedRules<'a> {
    router: &'a Router,
    switch: MutexGuard<'a, Option<RuleSwitch>>,
    array: Option<Arc<Mutex<NodeArray>>>,
    unused_slot: usize,
}

impl PreparedRules<'_> {
    /// Has the kernel go by it, in one step. It blocks.
    pub fn switch(mut self) -> Result<()> {
        if let (Some(switch), Some(array)) = (&mut *self.switch, &self.array) {
            switch.set(&array.lock())?;
            self.unused_slot = 1 - self.unused_slot;
        }
        Ok(())
    }
}

impl Drop for PreparedRules<'_> {
    fn drop(&mut self) {
        self.router.fill(self.unused_slot, None);
    }
}

impl Router {
    pub fn new(rule_set: RuleSet) -> Self {
        Self {
            rule_set: Arc::new(rule_set).into(),
            switch: None.into(),
            names: Mutex::default(),
            fake: FakeAddresses::default(),
        }
    }

    /// Takes the kernel's maps, which the next [`Self::prepare`] fills.
    pub fn attach(&self, maps: RuleMaps) {
        *self.switch.lock() = Some(maps.switch);
        self.fake.attach(maps.fake);
        self.names.lock().kernel = Some(Named::new(maps.named));
    }

    pub fn rule_set(&self) -> Arc<RuleSet> {
        self.rule_set.lock().clone()
    }

    /// Writes a rule set into the kernel beside the one in force. It blocks for tens of milliseconds.
    pub fn prepare(&self, rule_set: &Arc<RuleSet>) -> Result<PreparedRules<'_>> {
        let is_free = |named: &Named| named.slots[0].is_none();
        let mut prepared = PreparedRules {
            router: self,
            switch: self.switch.lock(),
            array: None,
            unused_slot: usize::from(!self.names.lock().kernel.as_ref().is_some_and(is_free)),
        };
        if prepared.switch.is_some() {
            let generation = Generation::new(rule_set.clone(), prepared.unused_slot)?;
            prepared.array = Some(generation.array());
            self.fill(prepared.unused_slot, Some(generation));
            self.write_all_names();
        }
        Ok(prepared)
    }

    /// Has the daemon go by the rule set that the kernel has been switched to.
    pub fn commit(&self, rule_set: Arc<RuleSet>) {
        *self.rule_set.lock() = rule_set;
    }

    /// Prepares, switches and commits.
    #[cfg(test)]
    pub fn install(&self, rule_set: &RuleSet) -> Result<()> {
        let rule_set = Arc::new(rule_set.clone());
        self.prepare(&rule_set)?.switch()?;
        self.commit(rule_set);
        Ok(())
    }

    /// Notes a DNS answer to a question about `name`. On return, the kernel goes by it.
    pub fn learn(
        &self,
        name: &str,
        addresses: &[IpAddr],
        ttl: Duration,
        asker: Option<&Asker<'_>>,
    ) {
        let name: Arc<str> = normal_name(name).into();
        let (expiry, device) = (Learned::expiry(ttl), Some(DeviceId::of(asker)));
        let mut names = self.names.lock();
        for address in addresses {
            let name = Some(name.clone());
            names.insert(
                address.to_canonical(),
                Entry {
                    name,
                    expiry,
                    device,
                },
            );
        }
    }

    /// The name most recently answered with this address: the best guess where sniffing finds none.
    pub fn name_of(&self, address: IpAddr) -> Option<Arc<str>> {
        let names = self.names.lock();
        names.learned.get(address.to_canonical())?.latest().cloned()
    }

    /// How many names we have answered with this address.
    pub fn count_names(&self, address: IpAddr) -> usize {
        let names = self.names.lock();
        (names.learned.get(address)).map_or(0, |known| known.facts().count())
    }

    /// Whether we have answered this name, in lower case, with this address.
    pub fn has_name(&self, address: IpAddr, name: &str) -> bool {
        let names = self.names.lock();
        (names.learned.get(address)).is_some_and(|known| known.contains(name))
    }

    /// Forgets the names whose time is up.
    pub fn expire(&self) {
        self.fake.expire();
        let mut names = self.names.lock();
        let changed = names.learned.expire();
        names.rewrite(&changed);
    }

    /// Returns what the slot held, so that it is freed outside the lock.
    fn fill(&self, slot: usize, generation: Option<Generation>) -> Option<Generation> {
        let mut names = self.names.lock();
        std::mem::replace(&mut names.kernel.as_mut()?.slots[slot], generation)
    }

    /// Answers that arrive meanwhile are written for both rule sets anyway.
    fn write_all_names(&self) {
        let mut names = self.names.lock();
        let addresses: Vec<_> = names.learned.iter().map(|(address, _)| address).collect();
        for address in addresses {
            let NameTables { learned, kernel } = &mut *names;
            if let (Some(known), Some(kernel)) = (learned.get(address), kernel) {
                kernel.write(address, known, None);
            }
            MutexGuard::bump(&mut names);
        }
    }
}

impl NameTables {
    pub fn insert(&mut self, address: IpAddr, entry: Entry) {
        let evicted = self.learned.make_room();
        self.rewrite(&evicted);
        if self.learned.insert(address, entry)
            && let (Some(names), Some(kernel)) = (self.learned.get(address), &mut self.kernel)
        {
            kernel.write(address, names, names.facts().next_back());
        }
    }

    fn rewrite(&mut self, addresses: &[IpAddr]) {
        if let Some(kernel) = &mut self.kernel {
            for address in addresses {
                kernel.rewrite(*address, self.learned.get(*address));
            }
        }
    }
}
