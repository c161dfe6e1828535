//! Lets identical queries in flight share one lookup.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

pub struct Merger<K, V> {
    in_flight: Mutex<HashMap<K, Shared<V>>>,
}

struct Shared<V> {
    result: Arc<OnceCell<V>>,
    callers: usize,
}

struct Caller<'a, K: Eq + Hash, V>(&'a Merger<K, V>, &'a K);

impl<K, V> Default for Merger<K, V> {
    fn default() -> Self {
        Self {
            in_flight: Mutex::default(),
        }
    }
}

impl<K: Clone + Eq + Hash, V: Clone> Merger<K, V> {
    /// Runs `work`, unless another caller's for the same key completes first. If that caller
    /// leaves, the next takes over.
    pub async fn run<F: Future<Output = V>>(&self, key: &K, work: impl FnOnce() -> F) -> V {
        let result = self.join(key);
        let _caller = Caller(self, key);
        result.get_or_init(work).await.clone()
    }

    fn join(&self, key: &K) -> Arc<OnceCell<V>> {
        let mut in_flight = self.in_flight.lock();
        let shared = in_flight.entry(key.clone()).or_insert_with(|| Shared {
            result: Arc::default(),
            callers: 0,
        });
        if shared.result.initialized() {
            shared.result = Arc::default();
        }
        shared.callers += 1;
        shared.result.clone()
    }
}

impl<K: Eq + Hash, V> Drop for Caller<'_, K, V> {
    fn drop(&mut self) {
        let Self(merger, key) = self;
        let mut in_flight = merger.in_flight.lock();
        match in_flight.get_mut(key) {
            Some(shared) if shared.callers > 1 => shared.callers -= 1,
            _ => drop(in_flight.remove(key)),
        }
        if in_flight.is_empty() {
            in_flight.shrink_to(16);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::{sleep, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn callers_share_work_and_take_it_over() {
        let merger = Merger::default();
        let call = |key: &'static u8, value: u8| {
            merger.run(key, move || async move {
                sleep(Duration::from_secs(2)).await;
                value
            })
        };
        let results = tokio::join!(biased; call(&0, 1), call(&0, 2), call(&9, 3));
        assert_eq!(results, (1, 1, 3));

        let impatient = timeout(Duration::from_secs(1), call(&0, 4));
        let (left, stayed) = tokio::join!(biased; impatient, call(&0, 5));
        assert_eq!((left.ok(), stayed), (None, 5));
        assert!(merger.in_flight.lock().is_empty());
    }
}
