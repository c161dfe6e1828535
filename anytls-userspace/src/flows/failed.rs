//! The flows that have failed lately, to answer "why did that site fail?".
//!
//! The history is small, so what it forgets first matters. Retries of one flow are one entry, one
//! site has few entries, and the device with the most entries is the one that loses its oldest.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::record::Record;
use crate::flow::Error;

const MAX_ENTRIES: usize = 256;
/// For one device and one [`Site`].
const MAX_PER_SITE: usize = 16;
const MAX_AGE: Duration = Duration::from_hours(24);

/// The latest of one or more flows that failed in the same way.
#[derive(Clone)]
pub struct FailedFlow {
    pub record: Arc<Record>,
    /// `None` if the flow met no error, and only went unanswered.
    error: Option<Error>,
    pub failed: Instant,
    pub first_failed: Instant,
    pub count: u32,
}

/// Each device's entries, oldest first.
#[derive(Default)]
pub struct History(BTreeMap<IpAddr, VecDeque<FailedFlow>>);

/// Failures that come in floods, and so share [`MAX_PER_SITE`].
#[derive(PartialEq)]
enum Site<'a> {
    /// Mostly advertisements.
    Rejected,
    /// Mostly dead peers.
    Unnamed,
    /// A name's last two labels, since video sites make up the others.
    Domain(&'a str),
}

impl History {
    pub fn add(&mut self, record: Arc<Record>, error: Option<Error>) {
        let now = Instant::now();
        let entries = self.0.entry(record.metadata.source.ip()).or_default();
        let mut new = FailedFlow {
            record,
            error,
            failed: now,
            first_failed: now,
            count: 1,
        };
        let repeated = entries.iter().rposition(|old| old.is_repeated_by(&new));
        if let Some(old) = repeated.and_then(|index| entries.remove(index)) {
            new.first_failed = old.first_failed;
            new.count = old.count.saturating_add(1);
            return entries.push_back(new);
        }
        let site = new.site();
        let mut of_site = (0..entries.len()).filter(|index| entries[*index].site() == site);
        if let Some(oldest) = of_site.next()
            && 1 + of_site.count() >= MAX_PER_SITE
        {
            entries.remove(oldest);
        }
        entries.push_back(new);
        if self.0.values().map(VecDeque::len).sum::<usize>() > MAX_ENTRIES {
            self.forget_one();
        }
    }

    /// Newest first.
    pub fn recent(&self) -> Vec<FailedFlow> {
        let entries = self.0.values().flatten().filter(|it| it.is_recent());
        let mut entries: Vec<FailedFlow> = entries.cloned().collect();
        entries.sort_by_key(|it| Reverse((it.failed, it.record.id)));
        entries
    }

    fn forget_one(&mut self) {
        let loser = self.0.values_mut().max_by_key(|entries| {
            let oldest = entries.front();
            (
                oldest.is_some_and(|it| !it.is_recent()),
                entries.len(),
                Reverse(oldest.map(|it| it.record.id)),
            )
        });
        loser.and_then(VecDeque::pop_front);
        self.0.retain(|_, entries| !entries.is_empty());
    }
}

impl FailedFlow {
    /// One of the labels that the metrics use for errors.
    pub fn cause(&self) -> &'static str {
        self.error.as_ref().unwrap_or(&Error::NoReply).cause()
    }

    pub fn message(&self) -> String {
        match &self.error {
            Some(Error::Rejected) => "rejected by the rule".into(),
            Some(error) => error.to_string(),
            None => "no reply had come when the flow ended".into(),
        }
    }

    fn is_recent(&self) -> bool {
        self.failed.elapsed() < MAX_AGE
    }

    /// A name's retries may go to each of its addresses, and through each node of a group.
    fn is_repeated_by(&self, new: &Self) -> bool {
        let (old_flow, new_flow) = (&self.record.metadata, &new.record.metadata);
        old_flow.port == new_flow.port
            && old_flow.network == new_flow.network
            && self.record.name() == new.record.name()
            && (self.record.name().is_some() || old_flow.address == new_flow.address)
            && self.record.exit == new.record.exit
            && self.cause() == new.cause()
            && self.is_recent()
    }

    fn site(&self) -> Site<'_> {
        match self.record.name() {
            _ if matches!(self.error, Some(Error::Rejected)) => Site::Rejected,
            None => Site::Unnamed,
            Some(name) => {
                let dot = name.rmatch_indices('.').nth(1);
                Site::Domain(dot.map_or(name, |(at, _)| &name[at + 1..]))
            }
        }
    }
}
