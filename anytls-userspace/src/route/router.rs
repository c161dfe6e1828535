//! The rules in force, in the daemon and in the kernel, and the names that they go by.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio::time::Instant;

use super::facts::normal_name;
use super::kernel::{Generation, Named};
use super::learned::Learned;
use super::rule_set::{RuleSet, Shortcuts};
use crate::config::{Mode, Target};
use crate::datapath::{RuleMaps, RuleSwitch};

/// Lasts as long as the daemon, so names outlive reloads.
///
/// The methods that change the rules block for tens of milliseconds, and do all or nothing.
pub struct Router {
    rule_set: watch::Sender<Arc<RuleSet>>,
    /// The one that the kernel has, which is the same except in the middle of a reload.
    staged: Mutex<Arc<RuleSet>>,
    /// Held throughout a change of rules. `None` while there is no kernel side.
    switch: Mutex<Option<RuleSwitch>>,
    /// Held only briefly, since DNS answers wait for it.
    pub(super) names: Mutex<Names>,
}

#[derive(Default)]
pub(super) struct Names {
    pub learned: Learned,
    kernel: Option<Named>,
}

impl Router {
    pub fn new(rule_set: RuleSet) -> Self {
        let rule_set = Arc::new(rule_set);
        Self {
            rule_set: watch::Sender::new(rule_set.clone()),
            staged: rule_set.into(),
            switch: None.into(),
            names: Mutex::default(),
        }
    }

    /// Fills the kernel's maps, and keeps them in step from now on.
    pub fn attach(&self, maps: RuleMaps) -> Result<()> {
        let mut switch = self.switch.lock();
        *switch = Some(maps.switch);
        self.names.lock().kernel = Some(Named::new(maps.named));
        self.switch_to(self.staged(), &mut switch)
    }

    pub fn rule_set(&self) -> Arc<RuleSet> {
        self.rule_set.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<RuleSet>> {
        self.rule_set.subscribe()
    }

    /// Switches the kernel. The daemon follows at [`Self::publish`], once it has the new exits.
    pub fn stage(&self, rule_set: &RuleSet) -> Result<()> {
        let mut switch = self.switch.lock();
        let rule_set = rule_set.with_shortcuts(self.staged().shortcuts.clone());
        self.switch_to(rule_set.into(), &mut switch)
    }

    pub fn publish(&self) {
        self.rule_set
            .send_modify(|rule_set| *rule_set = self.staged());
    }

    /// Lasts until the config is reloaded.
    pub fn set_mode(&self, mode: Mode) -> Result<()> {
        self.change(|rule_set| Ok(Some(rule_set.with_mode(mode))))
    }

    /// `current` is asked in turn with other changes, so that the last to be made is the newest.
    pub fn set_shortcuts(&self, current: impl FnOnce() -> Shortcuts) -> Result<()> {
        self.change(|rule_set| {
            let shortcuts = Arc::new(current());
            Ok((shortcuts != rule_set.shortcuts).then(|| rule_set.with_shortcuts(shortcuts)))
        })
    }

    /// Chooses where global mode sends everything, until the config is reloaded.
    pub fn set_global(&self, target: Target) -> Result<()> {
        self.change(|rule_set| Ok(Some(rule_set.with_global(target))))
    }

    /// Reads the lists and categories again, for the same rules and mode.
    pub fn reread(&self) -> Result<()> {
        self.change(|rule_set| Ok(Some(rule_set.reread()?)))
    }

    /// Notes a DNS answer to a question about `name`. On return, the kernel goes by it.
    pub fn learn(&self, name: &str, addresses: &[IpAddr], ttl: Duration) {
        let name = normal_name(name).into();
        let expiry = Learned::expiry(ttl);
        let mut names = self.names.lock();
        for address in addresses {
            names.insert(address.to_canonical(), Some(&name), expiry);
        }
    }

    /// The name most recently answered with this address: the best guess where sniffing finds none.
    pub fn name_of(&self, address: IpAddr) -> Option<Arc<str>> {
        let names = self.names.lock();
        names.learned.get(address.to_canonical())?.latest().cloned()
    }

    /// Forgets the names whose time is up.
    pub fn expire(&self) {
        let mut names = self.names.lock();
        let changed = names.learned.expire();
        names.rewrite(&changed);
    }

    fn staged(&self) -> Arc<RuleSet> {
        self.staged.lock().clone()
    }

    fn change(&self, make: impl FnOnce(&RuleSet) -> Result<Option<RuleSet>>) -> Result<()> {
        let mut switch = self.switch.lock();
        if let Some(rule_set) = make(&self.staged())? {
            self.switch_to(rule_set.into(), &mut switch)?;
            self.publish();
        }
        Ok(())
    }

    fn switch_to(&self, rule_set: Arc<RuleSet>, switch: &mut Option<RuleSwitch>) -> Result<()> {
        if let Some(switch) = switch {
            let is_free = |named: &Named| named.slots[0].is_none();
            let slot = usize::from(!self.names.lock().kernel.as_ref().is_some_and(is_free));
            let generation = Generation::new(rule_set.clone(), slot)?;
            let array = generation.array();
            self.fill(slot, Some(generation));
            self.write_all_names();
            let switched = switch.set(&array.lock());
            self.fill(if switched.is_ok() { 1 - slot } else { slot }, None);
            switched?;
        }
        *self.staged.lock() = rule_set;
        Ok(())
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
            let Names { learned, kernel } = &mut *names;
            if let (Some(known), Some(kernel)) = (learned.get(address), kernel) {
                kernel.write(address, known, None);
            }
            MutexGuard::bump(&mut names);
        }
    }
}

impl Names {
    pub fn insert(&mut self, address: IpAddr, name: Option<&Arc<str>>, expiry: Instant) {
        let evicted = self.learned.make_room();
        self.rewrite(&evicted);
        let added = self.learned.insert(address, name, expiry);
        if added.is_some()
            && let (Some(names), Some(kernel)) = (self.learned.get(address), &mut self.kernel)
        {
            kernel.write(address, names, added);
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
