//! Carries a flow through an exit, moving on to the next node while that is safe.

use std::sync::Arc;
use std::time::Duration;

use super::built_in::BuiltIn;
use super::exits::Exits;
use super::group::{Affinity, Criteria, Exit};
use super::health::Tier;
use super::node::NodeExit;
use crate::anytls::{Patience, Pool};
use crate::config::{Config, Target};
use crate::flow::{Error, Failure, Flow};
use crate::net::{Address, DirectResolver, Resolver};
use crate::stats::Counters;

/// Nodes that get a brief try, before the best one gets the flow's full patience.
const MAX_BRIEF_TRIES: usize = 4;
/// Further brief waits for a node that is only slow.
const MAX_EXTENSIONS: usize = 3;
/// How long we listen for a sign of life from a node that has kept someone waiting.
const LISTEN: Duration = Duration::from_millis(50);

/// Takes flows to their exits.
pub struct Outbounds {
    pub(super) exits: Arc<Exits>,
    pub(super) built_in: BuiltIn,
    /// For the daemon's own direct flows.
    pub(super) resolver: Arc<dyn Resolver>,
}

struct Attempt {
    /// A node or a built-in target.
    end: Exit,
    patience: Patience,
}

impl Outbounds {
    pub fn new(exits: Arc<Exits>, counters: Arc<Counters>, resolver: Arc<dyn Resolver>) -> Self {
        Self {
            exits,
            built_in: BuiltIn::new(counters),
            resolver,
        }
    }

    /// Affects new flows only.
    pub fn apply(&self, config: &Config) {
        self.built_in.apply(&config.defaults.socket);
    }

    /// The built-in target that a group is set to; otherwise `target` itself.
    pub fn resolve(&self, target: Target) -> Target {
        self.exits.shortcut(target.name()).unwrap_or(target)
    }

    /// The node or built-in target to which `target` leads right now.
    pub fn end_of(&self, target: &Target) -> Option<Target> {
        Some(
            match self.exits.get(target.name())?.end(&self.exits.context)? {
                Exit::BuiltIn(end) => end,
                node => Target::Proxy(node.name().into()),
            },
        )
    }

    /// Carries a flow through the exit called `name`, until it ends. `names` looks up its
    /// destination if it turns out to go direct.
    pub async fn relay(
        &self,
        name: &str,
        flow: Flow,
        affinity: Affinity<'_>,
        names: &dyn DirectResolver,
    ) -> Result<(), Failure> {
        let attempt = match self.choose(name, &flow, affinity, &[]) {
            Ok(attempt) => attempt,
            Err(error) => return Err(Failure::undelivered(error, flow)),
        };
        // Boxed, so that the flows that need no second try hold no room for one.
        let next = match self.try_once(&attempt, flow, affinity, names).await {
            Ok(()) => return Ok(()),
            Err(failure) => Box::pin(self.fail_over(name, affinity, names, attempt, failure)),
        };
        next.await
    }

    async fn fail_over(
        &self,
        name: &str,
        affinity: Affinity<'_>,
        names: &dyn DirectResolver,
        mut attempt: Attempt,
        mut failure: Failure,
    ) -> Result<(), Failure> {
        let mut tried = Vec::new();
        let mut extensions = 0;
        loop {
            let Failure {
                error,
                undelivered: back,
            } = failure;
            let Some(mut flow) = back else {
                if let (Exit::Node(node), Error::Silent | Error::Closed | Error::Broken(_)) =
                    (&attempt.end, &error)
                {
                    node.health.lock().doubt();
                    self.exits.context.wake_checks.notify_one();
                }
                return Err(Failure {
                    error,
                    undelivered: None,
                });
            };
            if let Exit::Node(node) = &attempt.end {
                flow.failed_on(&node.node.name);
            }
            let is_brief = attempt.patience == Patience::Brief;
            let is_slow = match (&attempt.end, &error) {
                (Exit::Node(node), Error::Timeout) if is_brief && extensions < MAX_EXTENSIONS => {
                    is_only_slow(node).await
                }
                _ => false,
            };
            if is_slow {
                extensions += 1;
            } else {
                // A reload that replaces the node while the flow waits costs the flow nothing.
                if error != Error::Retired {
                    if let Exit::Node(node) = &attempt.end {
                        self.exits.blame_for_flow(node, &error);
                    }
                    if !is_brief {
                        return Err(Failure::undelivered(error, flow));
                    }
                    tried.push(attempt.end);
                }
                attempt = match self.choose(name, &flow, affinity, &tried) {
                    Ok(attempt) => attempt,
                    Err(error) => return Err(Failure::undelivered(error, flow)),
                };
            }
            failure = match self.try_once(&attempt, flow, affinity, names).await {
                Ok(()) => return Ok(()),
                Err(failure) => failure,
            };
        }
    }

    fn choose(
        &self,
        name: &str,
        flow: &Flow,
        affinity: Affinity<'_>,
        tried: &[Exit],
    ) -> Result<Attempt, Error> {
        let exit = self.exits.get(name).ok_or(Error::NoExit)?;
        let Exit::Group(group) = &exit else {
            return Ok(Attempt {
                end: exit,
                patience: Patience::Full,
            });
        };
        let pick = |is_for_flow, excluded: &dyn Fn(&str) -> bool| {
            exit.pick(
                &self.exits.context,
                &Criteria {
                    destination: flow.destination(),
                    is_udp: flow.is_udp(),
                    affinity,
                    excluded,
                    is_for_flow,
                },
            )
        };
        let was_tried = |name: &str| tried.iter().any(|end| end.name() == name);
        if tried.len() < MAX_BRIEF_TRIES
            && let Some(end) = pick(true, &was_tried)
        {
            let has_next = pick(false, &|name| name == end.name() || was_tried(name)).is_some();
            // A member that was down already gets only a brief try, so that the flow can return
            // to the one that has just failed it.
            let is_long_shot =
                || !tried.is_empty() && end.standing(&self.exits.context, None).tier == Tier::Down;
            let patience = if has_next || is_long_shot() {
                Patience::Brief
            } else {
                Patience::Full
            };
            return Ok(Attempt { end, patience });
        }
        match pick(true, &|_| false) {
            Some(end) => Ok(Attempt {
                end,
                patience: Patience::Full,
            }),
            None if group.has_nodes && flow.is_udp() => Err(Error::NoUdp),
            None => Err(Error::NoNode),
        }
    }

    async fn try_once(
        &self,
        attempt: &Attempt,
        flow: Flow,
        affinity: Affinity<'_>,
        names: &dyn DirectResolver,
    ) -> Result<(), Failure> {
        let pool = match &attempt.end {
            Exit::BuiltIn(target) => {
                return self
                    .built_in
                    .relay(target, flow, affinity.source, names)
                    .await;
            }
            Exit::Node(node) => node.open(&self.exits.pools),
            Exit::Group(_) => None,
        };
        let (Some(pool), Exit::Node(node)) = (pool, &attempt.end) else {
            return Err(Failure::undelivered(Error::Retired, flow));
        };
        let to_ipv6 = matches!(flow.destination(), Address::Ip(to) if to.is_ipv6());
        let is_udp = flow.is_udp();
        let outcome = pool.relay(flow, attempt.patience, affinity.source).await;
        // A client may hang up before the node has failed its dial.
        if !is_udp && !matches!(outcome, Ok(false)) {
            let error = outcome.as_ref().err().map(|failure| &failure.error);
            self.exits.note_dial(node, to_ipv6, error);
        }
        outcome.map(drop)
    }
}

/// A first dial over a long path takes a while, and so does one behind a download.
async fn is_only_slow(node: &Arc<NodeExit>) -> bool {
    let is_down = node.health.lock().is_alive() == Some(false);
    match node.pool().filter(|_| !is_down) {
        Some(pool) => pool.report().round_trip.is_none() || is_carrying(&pool).await,
        None => false,
    }
}

/// Whether bytes are coming from the node right now.
async fn is_carrying(pool: &Pool) -> bool {
    let before = pool.report().bytes_down;
    tokio::time::sleep(LISTEN).await;
    pool.report().bytes_down > before
}
