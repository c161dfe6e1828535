//! Limits on flows and queries, in all and for each device, so that one cannot starve the rest.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::memory::{Held, budget};

#[derive(Clone)]
pub struct Admission(Arc<Mutex<Counts>>);

struct Counts {
    limit: usize,
    /// Bytes of the memory budget that each takes.
    cost: usize,
    total: usize,
    by_device: HashMap<IpAddr, usize>,
}

/// One admitted flow or query.
pub struct Permit {
    admission: Admission,
    device: IpAddr,
    _memory: Option<Held>,
}

impl Admission {
    pub fn new(limit: usize) -> Self {
        Self::costing(limit, 0)
    }

    /// Also refuses when the memory budget cannot spare `cost` bytes for the device.
    pub fn costing(limit: usize, cost: usize) -> Self {
        Self(Arc::new(Mutex::new(Counts {
            limit,
            cost,
            total: 0,
            by_device: HashMap::new(),
        })))
    }

    /// A device may hold three times what is left free: three quarters of the limit if it is alone.
    pub fn admit(&self, device: IpAddr) -> Option<Permit> {
        let counts = &mut *self.0.lock();
        let held = counts.by_device.get(&device).copied().unwrap_or(0);
        if held >= (counts.limit - counts.total) * 3 {
            return None;
        }
        let memory = match counts.cost {
            0 => None,
            cost => Some(budget().admit(held, cost)?),
        };
        counts.by_device.insert(device, held + 1);
        counts.total += 1;
        Some(Permit {
            admission: self.clone(),
            device,
            _memory: memory,
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let counts = &mut *self.admission.0.lock();
        counts.total -= 1;
        match counts.by_device.get_mut(&self.device) {
            Some(held) if *held > 1 => *held -= 1,
            _ => drop(counts.by_device.remove(&self.device)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greedy_devices_leave_room_for_others() {
        let admission = Admission::new(1000);
        let take_all = |device: u8| {
            std::iter::from_fn(|| admission.admit([192, 0, 2, device].into())).collect::<Vec<_>>()
        };
        let held: Vec<_> = (1..=8).map(take_all).collect();
        assert_eq!(
            held.iter().map(Vec::len).collect::<Vec<_>>(),
            [750, 188, 47, 12, 3, 0, 0, 0]
        );
        drop(held);
        assert!(admission.0.lock().by_device.is_empty());
        assert_eq!(take_all(9).len(), 750);
    }
}
