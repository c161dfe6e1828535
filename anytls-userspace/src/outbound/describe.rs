//! Fills in the [`Overview`].

use std::sync::Arc;

use super::check::{milliseconds, unix_time};
use super::exits::Exits;
use super::group::{Exit, GroupExit};
use super::node::{Condition, NodeExit};
use super::provider::Provider;
use super::{GroupInfo, GroupKind, NodeInfo, Overview, ProviderInfo, ProviderKind, Skipped};
use crate::config::{NodeSource, Strategy};
use crate::net::UrlParts;

impl Exits {
    pub fn overview(&self) -> Overview {
        let table = self.table();
        let own = table.own_nodes.iter().map(|node| describe_node(node, None));
        let provided = table.providers.iter().flat_map(|(provider, nodes)| {
            nodes.iter().map(|node| describe_node(node, Some(provider)))
        });
        let providers = table
            .providers
            .iter()
            .map(|(provider, nodes)| describe_provider(provider, nodes));
        Overview {
            groups: table
                .groups
                .iter()
                .map(|group| self.describe_group(group))
                .collect(),
            nodes: own.chain(provided).collect(),
            providers: providers.collect(),
        }
    }

    /// The names from `exit` down to `node`, which has taken a flow, both included.
    pub fn chain(&self, exit: &str, node: &str) -> Vec<Arc<str>> {
        let mut chain = Vec::new();
        let mut next = self.table().group(exit).cloned();
        while let Some(group) = next.take() {
            chain.push(group.config.name.clone());
            let plan = group.plan(&self.context);
            let likely = plan.order.iter().map(|index| &group.members[*index]);
            let leads_there = |member: &&Exit| match member {
                Exit::Group(inner) => {
                    member
                        .end(&self.context)
                        .is_some_and(|end| end.name() == node)
                        || inner.position(node).is_some()
                }
                end => end.name() == node,
            };
            if let Some(Exit::Group(inner)) = likely.chain(&group.members).find(leads_there) {
                next = Some(inner.clone());
            }
        }
        if chain.is_empty() && exit != node {
            chain.push(exit.into());
        }
        chain.push(node.into());
        chain
    }

    fn describe_group(&self, group: &GroupExit) -> GroupInfo {
        let (config, plan) = (&group.config, group.plan(&self.context));
        let kind = match config.strategy {
            Strategy::Select { .. } => GroupKind::Select,
            Strategy::UrlTest { .. } => GroupKind::UrlTest,
            Strategy::Fallback => GroupKind::Fallback,
            Strategy::LoadBalance(_) => GroupKind::LoadBalance,
        };
        let node = match &plan.end {
            Some(Exit::Node(node)) => Some(describe_node(node, None)),
            _ => None,
        };
        GroupInfo {
            name: config.name.to_string(),
            kind,
            members: group
                .members
                .iter()
                .map(|member| member.name().into())
                .collect(),
            now: plan
                .now
                .as_deref()
                .filter(|_| kind != GroupKind::LoadBalance)
                .map(String::from),
            selected: self.context.selections.get(&config.name),
            alive: plan.end.is_some() && node.as_ref().is_none_or(|node| node.alive != Some(false)),
            latency_ms: node.as_ref().and_then(|node| node.latency_ms),
            udp: config.udp && node.is_none_or(|node| node.udp),
            hidden: config.hidden,
            icon: config.icon.clone(),
            url: group
                .page()
                .map(|page| without_credentials(page.url.expose())),
        }
    }
}

fn without_credentials(url: &str) -> String {
    let user = UrlParts::of(url).user;
    user.map_or_else(
        || url.into(),
        |user| url.replacen(&format!("{user}@"), "", 1),
    )
}

fn describe_node(node: &NodeExit, provider: Option<&Arc<Provider>>) -> NodeInfo {
    let report = node.pool().map(|pool| pool.report());
    let report = report.as_ref();
    let health = node.health.lock();
    let condition = Condition::new(&health, report);
    let (alive, error) = (condition.is_alive(), condition.last_error);
    let checked = health.history.back().and_then(|check| check.latency_ms);
    let latency = checked.or(report
        .and_then(|report| report.round_trip)
        .map(milliseconds));
    NodeInfo {
        name: node.node.name.to_string(),
        provider: provider.map(|provider| provider.config.name.to_string()),
        udp: node.node.udp,
        alive,
        latency_ms: latency.filter(|_| alive != Some(false)),
        history: health.history.iter().copied().collect(),
        sessions: report.map_or(0, |report| report.sessions),
        idle_sessions: report.map_or(0, |report| report.idle_sessions),
        active_streams: report.map_or(0, |report| report.streams),
        last_error_age_seconds: error.as_ref().map(|(at, _)| at.elapsed().as_secs()),
        last_error: error.map(|(_, error)| error),
    }
}

fn describe_provider(provider: &Provider, nodes: &[Arc<NodeExit>]) -> ProviderInfo {
    let state = provider.state.lock().clone();
    let skipped = state.list.skipped.iter().cloned();
    ProviderInfo {
        name: provider.config.name.to_string(),
        kind: match provider.config.source {
            NodeSource::Http(_) => ProviderKind::Http,
            NodeSource::File { .. } => ProviderKind::File,
            NodeSource::Inline(_) => ProviderKind::Inline,
        },
        nodes: nodes
            .iter()
            .map(|node| node.node.name.to_string())
            .collect(),
        skipped: skipped
            .map(|(reason, count)| Skipped { reason, count })
            .collect(),
        updated: state.updated.map(unix_time),
        quota: state.quota,
        last_error: state.error,
    }
}
