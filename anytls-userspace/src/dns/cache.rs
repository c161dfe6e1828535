//! Answers, kept for their TTL within a limit on their number and their memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::message::{Answer, Question};
use crate::config::Target;

/// The memory that the limit allows an answer on average.
const BYTES_PER_ENTRY: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub question: Question,
    /// Servers answer by where a query comes from.
    pub exit: Target,
    pub scope: Scope,
}

/// What, besides its name and exit, chose a query's servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Usual,
    /// A local name, which the router's own resolver has not had the chance to answer.
    Router,
    /// Our own lookup, on its way back through the system's resolver.
    Bootstrap,
    /// `nameserver-policy`, else `nameserver`, whatever the name's exit.
    Home,
    Fallback,
    /// `direct-nameserver`, whatever `nameserver-policy` says.
    Direct,
    /// As usual, less the servers that would be asked directly.
    NodeOnly,
}

/// The exit through which a server is asked, and the node to which that leads at the time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub exit: Target,
    pub node: Option<Target>,
}

#[derive(Clone)]
pub struct Dated {
    pub answer: Arc<Answer>,
    /// `None` if it came directly.
    pub source: Option<Arc<Source>>,
    pub received: Instant,
}

/// When `recent` is half the limit it becomes `earlier`, and what was not used again is gone.
#[derive(Default)]
pub struct Cache {
    limit: usize,
    recent: HashMap<Key, Dated>,
    recent_bytes: usize,
    earlier: HashMap<Key, Dated>,
}

impl Dated {
    pub fn now(answer: Answer) -> Self {
        Self {
            answer: answer.into(),
            source: None,
            received: Instant::now(),
        }
    }

    pub fn age(&self) -> Duration {
        self.received.elapsed()
    }

    fn is_fresh(&self) -> bool {
        self.age() < self.answer.ttl
    }
}

impl Cache {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            ..Self::default()
        }
    }

    pub fn get(&mut self, key: &Key) -> Option<Dated> {
        if let Some((key, dated)) = self.earlier.remove_entry(key) {
            self.insert(key, dated);
        }
        self.recent.get(key).filter(|it| it.is_fresh()).cloned()
    }

    pub fn insert(&mut self, key: Key, dated: Dated) {
        let (half, size) = (self.limit / 2, size(&key, &dated));
        if !dated.is_fresh() || size > half * BYTES_PER_ENTRY {
            return;
        }
        if self.recent.len() >= half || self.recent_bytes + size > half * BYTES_PER_ENTRY {
            self.earlier = std::mem::take(&mut self.recent);
            self.recent_bytes = 0;
        }
        self.earlier.remove(&key);
        self.recent_bytes += size;
        self.recent.insert(key, dated);
    }

    /// Gives back the memory of what has expired.
    pub fn sweep(&mut self) {
        for entries in [&mut self.recent, &mut self.earlier] {
            entries.retain(|_, dated| dated.is_fresh());
            entries.shrink_to(entries.len() * 2);
        }
        self.recent_bytes = self.recent.iter().map(|(key, it)| size(key, it)).sum();
    }

    pub fn len(&self) -> usize {
        self.recent.len() + self.earlier.len()
    }

    pub fn limit(&self) -> usize {
        self.limit
    }
}

fn size(key: &Key, dated: &Dated) -> usize {
    key.question.size() + dated.answer.size()
}
