//! Remembers which name each CNAME target came from.
//!
//! Some clients ask again for the target, which no list has heard of, and then connect to its
//! addresses. It must go where the name that they first asked for goes.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// In each of the two generations.
const MAX_ALIASES: usize = 2048;
/// Clients keep a CNAME past its TTL.
const MARGIN: Duration = Duration::from_mins(10);

/// The alias, and the one device for which it holds, if not for all.
type Key = (String, Option<IpAddr>);
type Generation = HashMap<Key, (Arc<str>, Instant)>;

/// The newer generation, then the older, which is dropped when the newer is full.
#[derive(Default)]
pub struct Aliases(Mutex<[Generation; 2]>);

impl Aliases {
    pub fn insert(&self, aliases: &[String], name: &str, device: Option<IpAddr>, ttl: Duration) {
        if aliases.is_empty() {
            return;
        }
        let entry = (Arc::from(name), Instant::now() + ttl + MARGIN);
        let [newer, older] = &mut *self.0.lock();
        for alias in aliases {
            if newer.len() >= MAX_ALIASES {
                *older = std::mem::take(newer);
            }
            newer.insert((alias.clone(), device), entry.clone());
        }
    }

    /// The name that led `device` to `alias`.
    pub fn name_of(&self, alias: &str, device: IpAddr) -> Option<Arc<str>> {
        let generations = self.0.lock();
        let mut key = (alias.to_owned(), None);
        [Some(device), None].into_iter().find_map(|device| {
            key.1 = device;
            let (name, expiry) = generations.iter().find_map(|it| it.get(&key))?;
            (*expiry > Instant::now()).then(|| name.clone())
        })
    }

    pub fn sweep(&self) {
        let now = Instant::now();
        for generation in &mut *self.0.lock() {
            generation.retain(|_, (_, expiry)| *expiry > now);
            generation.shrink_to(generation.len() * 2);
        }
    }
}
