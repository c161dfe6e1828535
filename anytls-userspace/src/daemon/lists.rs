//! Downloads the rule providers' lists when they are due, and notices files that have changed.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use crate::config::{ListSource, RuleProvider, quote};
use crate::control::Gateway;
use crate::route::{List, RuleSet};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_mins(5);
/// Lists that arrive together take effect together, as each change reads them all.
const BATCH: Duration = Duration::from_secs(5);
const NEVER: Duration = Duration::from_hours(24 * 365 * 10);

pub async fn keep_fresh(gateway: Arc<Gateway>) {
    let mut rule_sets = gateway.router.subscribe();
    let mut plans = Vec::new();
    loop {
        plans = replan(&rule_sets.borrow_and_update(), plans);
        let next = plans.iter().map(|plan| plan.due).min();
        tokio::select! {
            _ = rule_sets.changed() => continue,
            () = sleep_until(next.unwrap_or(Instant::now() + NEVER)) => {}
        }
        let start = Instant::now();
        let mut changed = Vec::new();
        // The longest overdue first, so that a server that hangs cannot starve the others.
        plans.sort_by_key(|plan| plan.due);
        for plan in plans.iter_mut().filter(|plan| plan.due <= start) {
            if plan.refresh(&gateway).await {
                changed.push(quote(&plan.provider.name));
            }
            if start.elapsed() > BATCH {
                break;
            }
        }
        if !changed.is_empty() {
            apply(&gateway, &changed).await;
        }
    }
}

async fn apply(gateway: &Gateway, changed: &[String]) {
    if let Err(error) = gateway.reread_lists().await {
        return warn!("the old rule lists stay in use: {error:#}");
    }
    let rule_set = gateway.router.rule_set();
    for name in changed {
        let is_about_it = |warning: &&String| warning.contains(name);
        if let Some(warning) = rule_set.warnings().iter().find(is_about_it) {
            warn!("{warning}");
        }
        info!("rule provider {name} is updated");
    }
}

struct Plan {
    provider: RuleProvider,
    due: Instant,
    retry: Duration,
    /// The router has no copy. One that goes missing is due at once, but only once.
    is_missing: bool,
    /// Of the file, when it was last looked at.
    modified: Option<SystemTime>,
}

/// A provider that a reload leaves as it was keeps its plan.
fn replan(rule_set: &RuleSet, mut old: Vec<Plan>) -> Vec<Plan> {
    let plan = |(name, list): (&str, &List)| {
        let provider = rule_set.provider(name)?;
        let (path, interval) = match &provider.source {
            ListSource::Inline(_) => return None,
            ListSource::File { path, interval } => (path, *interval),
            ListSource::Http(download) => (&download.path, download.interval),
        };
        let earlier = old
            .iter()
            .position(|plan| plan.provider.name.as_ref() == name);
        let earlier = earlier.map(|index| old.swap_remove(index));
        let is_edited = earlier.as_ref().is_some_and(|it| it.provider != *provider);
        let is_missing = list.content.is_none();
        if let Some(plan) = earlier.filter(|it| !is_edited && (it.is_missing || !is_missing)) {
            return Some(Plan { is_missing, ..plan });
        }
        let modified = modified(path);
        let age = modified.and_then(|time| time.elapsed().ok());
        let wait = match interval {
            _ if is_edited || is_missing => Duration::ZERO,
            Some(interval) => interval.saturating_sub(age.unwrap_or(interval)),
            None => NEVER,
        };
        Some(Plan {
            provider: provider.clone(),
            due: Instant::now() + wait,
            retry: FIRST_RETRY,
            is_missing,
            modified,
        })
    };
    let lists = rule_set.lists().providers.iter();
    lists
        .map(|(name, list)| (&**name, list))
        .filter_map(plan)
        .collect()
}

impl Plan {
    /// Returns whether the list's file now differs from what the router read.
    async fn refresh(&mut self, gateway: &Gateway) -> bool {
        let (outcome, interval) = match &self.provider.source {
            ListSource::Inline(_) => (Ok(false), None),
            ListSource::File { path, interval } => {
                let before = std::mem::replace(&mut self.modified, modified(path));
                (Ok(before != self.modified), *interval)
            }
            ListSource::Http(list) => {
                let outcome = gateway.download_list(list, self.provider.behavior).await;
                (outcome, list.interval)
            }
        };
        let mut wait = interval.unwrap_or(NEVER);
        if let Err(error) = &outcome {
            wait = wait.min(self.retry);
            self.retry = LAST_RETRY.min(2 * self.retry);
            let (name, seconds) = (quote(&self.provider.name), wait.as_secs());
            warn!("rule provider {name} is not updated: {error:#}; trying again in {seconds} s");
        } else {
            self.retry = FIRST_RETRY;
        }
        self.due = Instant::now() + wait;
        outcome.unwrap_or(false)
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|file| file.modified()).ok()
}
