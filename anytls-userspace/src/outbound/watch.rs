//! Runs the groups' checks when they are due, a few at a time.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::check::{Checks, Trial};
use super::context::Context;
use super::group::{Exit, GroupExit};
use super::health::Due;
use crate::config::Group;
use crate::cores::on_the_second;

/// How often due checks are looked for. The short tick lasts for [`ALERT`] after any change, so
/// that an idle daemon rarely wakes.
const TICK: Duration = Duration::from_millis(500);
const IDLE_TICK: Duration = Duration::from_secs(4);
const ALERT: Duration = Duration::from_secs(10);
/// In each lane. There are two, so that a pass over a thousand nodes holds up no recovery.
const AT_ONCE: usize = 6;
/// A lazy group stays awake for its interval, and at least this long, after its last flow.
const AWAKE: Duration = Duration::from_mins(1);

#[derive(Default)]
struct Lane {
    waiting: VecDeque<Job>,
    running: JoinSet<()>,
}

struct Job {
    end: Exit,
    group: Arc<Group>,
    active: bool,
    failing: u32,
}

impl Checks {
    /// Runs for as long as the daemon does.
    pub async fn watch(self: Arc<Self>) {
        let (mut rechecks, mut routine) = (Lane::default(), Lane::default());
        let mut last_used = HashMap::new();
        let (mut next_tick, mut changed) = (Instant::now(), Instant::now());
        loop {
            tokio::select! {
                () = self.exits.context.wake_checks.notified() => {
                    changed = Instant::now();
                    next_tick = next_tick.min(changed + TICK);
                }
                () = sleep_until(next_tick) => {
                    next_tick = if changed.elapsed() < ALERT {
                        Instant::now() + TICK
                    } else {
                        on_the_second(Instant::now() + IDLE_TICK)
                    };
                    let mut jobs = self.due_jobs(&mut last_used);
                    // Each group's first members matter most.
                    jobs.sort_by_key(|(place, ..)| *place);
                    let (soon, later) = jobs.into_iter().partition(|(_, due, _)| *due == Due::Recheck);
                    rechecks.refill(soon);
                    routine.refill(later);
                }
                Some(_) = rechecks.running.join_next() => {}
                Some(_) = routine.running.join_next() => {}
            }
            rechecks.start(&self);
            routine.start(&self);
        }
    }

    fn due_jobs(&self, last_used: &mut HashMap<Arc<str>, Instant>) -> Vec<(usize, Due, Job)> {
        let (table, context, now) = (self.exits.table(), &self.exits.context, Instant::now());
        last_used.retain(|name, _| table.group(name).is_some());
        let mut jobs = Vec::new();
        for group in &table.groups {
            let config = &group.config;
            let Some(check) = &config.check else { continue };
            if group.take_used() {
                last_used.insert(config.name.clone(), now);
            }
            let is_recent = |used: &Instant| now - *used < check.interval.max(AWAKE);
            let active = !check.lazy || last_used.get(&config.name).is_some_and(is_recent);
            if active && !group.is_select() {
                inner_groups(group).for_each(|inner| inner.touch(context));
            }
            // No one waits for a member of a `select` group to recover, so its interval applies.
            let failing = if group.is_select() {
                u32::MAX
            } else {
                group.plan(context).failing
            };
            for (place, member) in group.members.iter().enumerate() {
                let Some(end) = member.end(context) else {
                    continue;
                };
                let job = Job {
                    end,
                    group: config.clone(),
                    active,
                    failing,
                };
                jobs.extend(job.due(context, now).map(|due| (place, due, job)));
            }
        }
        jobs
    }
}

fn inner_groups(group: &GroupExit) -> impl Iterator<Item = &Arc<GroupExit>> {
    group.members.iter().filter_map(|member| match member {
        Exit::Group(inner) => Some(inner),
        _ => None,
    })
}

impl Job {
    fn due(&self, context: &Context, now: Instant) -> Option<Due> {
        let check = self.group.check.as_ref()?;
        let can_be_checked = match &self.end {
            Exit::Node(node) => !node.is_retired(),
            _ => check.page.is_some(),
        };
        let health = self.end.health(context).filter(|_| can_be_checked)?;
        health.lock().due(now, check, self.active, self.failing)
    }
}

impl Lane {
    /// Only when it is empty, so that the last in line get their turn.
    fn refill(&mut self, jobs: Vec<(usize, Due, Job)>) {
        if self.waiting.is_empty() {
            self.waiting = jobs.into_iter().map(|(.., job)| job).collect();
        }
    }

    fn start(&mut self, checks: &Arc<Checks>) {
        let context = &checks.exits.context;
        while self.running.len() < AT_ONCE
            && let Some(job) = self.waiting.pop_front()
        {
            // Another group's check may have served meanwhile.
            let Some(check) = job
                .due(context, Instant::now())
                .and(job.group.check.as_ref())
            else {
                continue;
            };
            let trial = Trial {
                page: check.page.clone(),
                limit: check.timeout,
                counts: true,
            };
            let checks = checks.clone();
            set_checking(&job.end, context, true);
            self.running.spawn(async move {
                let _ = checks.check(&job.end, &trial).await;
                set_checking(&job.end, &checks.exits.context, false);
            });
        }
    }
}

fn set_checking(end: &Exit, context: &Context, checking: bool) {
    if let Some(health) = end.health(context) {
        health.lock().checking = checking;
    }
}
