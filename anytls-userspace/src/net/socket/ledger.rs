//! The accounts of all TCP sockets, which are audited together.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::account::{Account, USUAL_RECEIVE_BUFFER};
use crate::memory::{self, Budget};

/// Quiet and empty sockets are measured at one audit in this many.
const TURNS: usize = 8;
/// This many stalled transfers of one device are never reset: paused videos and downloads.
const SPARED: usize = 8;
/// What a stalled transfer holds at least outside its client's socket.
const HELD_ELSEWHERE: usize = 48 * 1024;

static LEDGER: LazyLock<Ledger> = LazyLock::new(|| Ledger::new(memory::budget()));

pub fn ledger() -> &'static Ledger {
    &LEDGER
}

pub struct Ledger {
    budget: &'static Budget,
    /// Closed ones stay until the next audit, or until their place is needed.
    accounts: Mutex<Vec<Arc<Account>>>,
    audits: AtomicUsize,
}

impl Ledger {
    pub fn new(budget: &'static Budget) -> Self {
        Self {
            budget,
            accounts: Mutex::default(),
            audits: AtomicUsize::new(0),
        }
    }

    pub(super) fn open(&self, device: Option<IpAddr>) -> Arc<Account> {
        let account = Arc::new(Account::new(self.budget, device));
        let mut accounts = self.accounts.lock();
        if accounts.len() == accounts.capacity() {
            accounts.retain(|account| account.is_open());
            let open = accounts.len();
            accounts.reserve(open);
        }
        accounts.push(account.clone());
        account
    }

    /// Measures what sockets hold and takes back what quiet ones were granted. Far past the budget,
    /// it resets stalled transfers, and returns whose. It blocks, and is due twice a second.
    pub fn audit(&self) -> Vec<IpAddr> {
        let accounts = {
            let mut accounts = self.accounts.lock();
            accounts.retain(|account| account.is_open());
            let open = accounts.len();
            accounts.shrink_to(4 * open);
            accounts.clone()
        };
        let turn = self.audits.fetch_add(1, Relaxed) % TURNS;
        let take_back = self.budget.wants_grants_back(USUAL_RECEIVE_BUFFER);
        let mut stalled: BTreeMap<IpAddr, Vec<(usize, &Account)>> = BTreeMap::new();
        for (index, account) in accounts.iter().enumerate() {
            let held = account.audit(index % TURNS == turn, take_back);
            if let (Some(held), Some(device)) = (held, account.device) {
                stalled.entry(device).or_default().push((held, account));
            }
        }
        reset_stalled(stalled, self.budget.excess())
    }
}

/// The device with the most stalled transfers loses its largest, until `excess` is freed.
fn reset_stalled(
    mut stalled: BTreeMap<IpAddr, Vec<(usize, &Account)>>,
    mut excess: usize,
) -> Vec<IpAddr> {
    for transfers in stalled.values_mut() {
        transfers.sort_by_key(|(held, _)| *held);
    }
    let mut devices = Vec::new();
    while excess > 0
        && let Some((device, transfers)) = stalled.iter_mut().max_by_key(|(_, all)| all.len())
        && transfers.len() > SPARED
        && let Some((held, account)) = transfers.pop()
    {
        excess = excess.saturating_sub(held + HELD_ELSEWHERE);
        if account.reset() {
            devices.push(*device);
        }
    }
    devices
}
