//! The table of fake addresses, kept in step with the kernel and with its file.

use std::fs::File;
use std::io::Write;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::warn;

use super::table::FakeTable;
use super::{derive, stored};
use crate::datapath::FakePrefixes;
use crate::file;
use crate::route::facts::{Asker, DeviceId, normal_name};
use crate::sniff::is_host_name;
use crate::stats::Total;

#[derive(Default)]
pub struct FakeAddresses {
    state: Mutex<State>,
    given_out: Notify,
    refused: Total,
}

#[derive(Default)]
struct State {
    table: FakeTable,
    kernel: Option<FakePrefixes>,
    /// New since the file was last written.
    unsaved: Vec<IpAddr>,
}

impl FakeAddresses {
    /// Fills the kernel's map, and keeps it in step from now on.
    pub(in crate::route) fn attach(&self, kernel: FakePrefixes) {
        let mut state = self.state.lock();
        state.kernel = Some(kernel);
        state.update_kernel();
    }

    /// At most one of each family. Addresses from earlier ranges keep working until they expire.
    pub fn set_ranges(&self, ranges: Vec<IpNet>) {
        let mut state = self.state.lock();
        state.table.set_ranges(ranges);
        state.update_kernel();
    }

    /// Whether new addresses are given out.
    pub fn is_on(&self) -> bool {
        self.state.lock().table.range(false).is_some()
    }

    /// The address to answer with. `None` if the family has no range, the name is no host name, or
    /// the asker has had its share.
    pub fn address(&self, name: &str, ipv6: bool, asker: Option<&Asker<'_>>) -> Option<IpAddr> {
        let name = Some(normal_name(name)).filter(|name| is_host_name(name))?;
        let state = &mut *self.state.lock();
        let range = state.table.range(ipv6)?;
        let is_usable = |address| is_diverted(state.kernel.as_ref(), address);
        let assigned = (state.table).assign(&name, range, DeviceId::of(asker), is_usable);
        let Some((address, is_new)) = assigned else {
            self.refused.add(1);
            warn!(
                "some names get real addresses: a device has had its share of the fake range \
                 {range}, or the range lies in one of the router's own networks"
            );
            return None;
        };
        if is_new {
            state.unsaved.push(address);
            self.given_out.notify_one();
        }
        Some(address)
    }

    /// The name that an address stands for. Asking keeps the address from expiring.
    pub fn name(&self, address: IpAddr) -> Option<Arc<str>> {
        self.state.lock().table.name(address)
    }

    /// Whether an address is fake, even if it stands for no name. It then leads nowhere by itself.
    pub fn contains(&self, address: IpAddr) -> bool {
        let State { table, kernel, .. } = &*self.state.lock();
        table.get(address).is_some()
            || (table.range_of(address).is_some() && is_diverted(kernel.as_ref(), address))
    }

    /// Whether `name` could have been given this address, perhaps before a reboot.
    pub fn could_stand_for(&self, address: IpAddr, name: &str) -> bool {
        let range = self.state.lock().table.range_of(address);
        range.is_some_and(|range| derive::candidates(name, range).any(|it| it == address))
    }

    /// How many addresses stand for a name, and how many queries could not be given one.
    pub fn counts(&self) -> (usize, u64) {
        let known = self.state.lock().table.addresses().count();
        (known, self.refused.get())
    }

    pub fn expire(&self) {
        let mut state = self.state.lock();
        state.table.expire();
        state.update_kernel();
    }

    pub fn restore(&self, path: &Path) -> Result<()> {
        let entries = stored::read(path)?;
        let mut state = self.state.lock();
        state.table.restore(entries.into_iter());
        state.update_kernel();
        Ok(())
    }

    /// Completes when there may be something for [`Self::save_new`] to do.
    pub async fn given_out(&self) {
        self.given_out.notified().await;
    }

    /// Replaces the file. It blocks.
    pub fn save(&self, path: &Path) -> Result<()> {
        let mut state = self.state.lock();
        state.unsaved = Vec::new();
        let lines = stored::lines(&state.table, state.table.addresses());
        drop(state);
        if lines.is_empty() && !path.exists() {
            return Ok(());
        }
        let text = [stored::HEADER, &lines].concat();
        Ok(file::replace(path, text.as_bytes())?)
    }

    /// Adds the new addresses to a file that [`Self::save`] wrote in this run. It blocks.
    pub fn save_new(&self, path: &Path) -> Result<()> {
        let mut state = self.state.lock();
        let unsaved = std::mem::take(&mut state.unsaved);
        let lines = stored::lines(&state.table, unsaved.into_iter());
        drop(state);
        let file = File::options().append(true).open(path);
        (file.and_then(|mut file| file.write_all(lines.as_bytes()))).or_else(|_| self.save(path))
    }
}

impl State {
    fn update_kernel(&mut self) {
        if let Some(kernel) = &mut self.kernel
            && let Err(error) = kernel.replace(self.table.prefixes())
        {
            warn!("some fake addresses will not work: {error:#}");
        }
    }
}

fn is_diverted(kernel: Option<&FakePrefixes>, address: IpAddr) -> bool {
    kernel.is_none_or(|kernel| kernel.diverts(address))
}
