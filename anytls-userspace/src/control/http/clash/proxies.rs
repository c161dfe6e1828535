//! `/proxies`, `/group` and `/providers/proxies`.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::unix_timestamp;
use crate::config::{GLOBAL, Target};
use crate::control::http::call::Call;
use crate::control::http::reply::{self, Problem, Reply};
use crate::control::{Command, View};
use crate::outbound::{
    GroupInfo, GroupKind, NodeInfo, Overview, ProviderInfo, ProviderKind, TestOptions,
};

const BUILT_IN: [(&str, &str); 5] = [
    ("DIRECT", "Direct"),
    ("REJECT", "Reject"),
    ("REJECT-DROP", "RejectDrop"),
    ("PASS", "Pass"),
    ("PASS-RULE", "PassRule"),
];
const MAX_TEST_MS: u64 = 30_000;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Proxy<'a> {
    name: &'a str,
    r#type: &'a str,
    alive: bool,
    udp: bool,
    history: Vec<Delay>,
    #[serde(rename = "provider-name")]
    provider: &'a str,
    #[serde(flatten)]
    group: Option<Group<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Group<'a> {
    all: &'a [String],
    now: &'a str,
    /// The member that an automatic group has been pinned to.
    #[serde(skip_serializing_if = "Option::is_none")]
    fixed: Option<&'a str>,
    hidden: bool,
    icon: &'a str,
    test_url: &'a str,
}

#[derive(Serialize)]
struct Delay {
    time: String,
    /// Zero for a failure.
    delay: u32,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Provider<'a> {
    name: &'a str,
    r#type: &'a str,
    vehicle_type: &'a str,
    proxies: Vec<Proxy<'a>>,
    test_url: &'a str,
    updated_at: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    subscription_info: Option<serde_json::Value>,
}

/// Providers' nodes are listed only under their providers.
pub fn all(view: &View) -> Reply {
    let overview = overview(view);
    let proxies = proxies(&overview).filter(|it| it.provider.is_empty());
    let proxies: BTreeMap<_, _> = proxies.map(|it| (it.name, it)).collect();
    reply::json(&BTreeMap::from([("proxies", proxies)]))
}

pub fn groups(view: &View) -> Reply {
    let overview = overview(view);
    let groups: Vec<_> = overview.groups.iter().map(Proxy::from).collect();
    reply::json(&BTreeMap::from([("proxies", groups)]))
}

pub fn one(view: &View, name: &str) -> Reply {
    let overview = overview(view);
    let found = proxies(&overview).find(|proxy| proxy.name == name);
    reply::json(&found.ok_or_else(Problem::not_found)?)
}

pub fn providers(view: &View) -> Reply {
    let overview = view.exits.overview();
    let providers: BTreeMap<_, _> = providers_of(&overview).map(|it| (it.name, it)).collect();
    reply::json(&BTreeMap::from([("providers", providers)]))
}

pub fn provider(view: &View, name: &str) -> Reply {
    let overview = view.exits.overview();
    let found = providers_of(&overview).find(|provider| provider.name == name);
    reply::json(&found.ok_or_else(Problem::not_found)?)
}

pub async fn select(view: &View, group: &str, call: Call) -> Reply {
    #[derive(Deserialize)]
    struct Choice {
        name: String,
    }
    let Choice { name } = call.json().await?;
    let implied = (group == GLOBAL).then(|| implied_global(view, &view.exits.overview()));
    let command = match implied.flatten() {
        None => Command::Select {
            group: group.into(),
            member: Some(name),
        },
        Some(global) if global.members.contains(&name) => {
            Command::SetGlobal(Target::built_in(&name).unwrap_or(Target::Proxy(name.into())))
        }
        Some(_) => return Err(Problem::invalid("GLOBAL has no such member")),
    };
    view.commands.run(command).await?;
    Ok(reply::done())
}

pub async fn unselect(view: &View, group: &str) -> Reply {
    let (group, member) = (group.into(), None);
    view.commands.run(Command::Select { group, member }).await?;
    Ok(reply::done())
}

/// A group's delay is that of the node to which it leads.
pub async fn delay(view: &View, name: &str, call: Call) -> Reply {
    let groups = overview(view).groups;
    let member = |name: &&str| groups.iter().find(|it| it.name == **name)?.now.as_deref();
    let node = std::iter::successors(Some(name), member)
        .take(groups.len() + 1)
        .last();
    let results = view.checks.test(node, &test_options(&call)?).await?;
    if let Some(delay) = results.iter().filter_map(|it| it.latency_ms).min() {
        return reply::json(&json!({"delay": delay.max(1)}));
    }
    let error = results.into_iter().find_map(|result| result.error);
    Err(Problem::unavailable(
        error.unwrap_or_else(|| "there is nothing to test".into()),
    ))
}

/// Members that fail are left out.
pub async fn group_delay(view: &View, name: &str, call: Call) -> Reply {
    let is_implied = name == GLOBAL && implied_global(view, &view.exits.overview()).is_some();
    let results = view
        .checks
        .test((!is_implied).then_some(name), &test_options(&call)?)
        .await?;
    let delays = results
        .into_iter()
        .filter_map(|it| Some((it.name, it.latency_ms?.max(1))));
    let delays: BTreeMap<_, _> = delays.collect();
    if delays.is_empty() {
        return Err(Problem::new(
            StatusCode::GATEWAY_TIMEOUT,
            "no member answered",
        ));
    }
    reply::json(&delays)
}

fn test_options(call: &Call) -> Result<TestOptions, Problem> {
    let timeout = call
        .query("timeout")
        .map(|it| it.parse::<u64>())
        .transpose();
    let timeout = timeout.map_err(|_| Problem::invalid("`timeout` is in milliseconds"))?;
    Ok(TestOptions {
        url: call.query("url").filter(|url| !url.is_empty()),
        timeout: timeout.map(|ms| Duration::from_millis(ms.clamp(1, MAX_TEST_MS))),
    })
}

fn overview(view: &View) -> Overview {
    let mut overview = view.exits.overview();
    let global = implied_global(view, &overview);
    overview.groups.extend(global);
    overview
}

/// The `GLOBAL` of a config that defines none. Dashboards also take the order of groups from it.
fn implied_global(view: &View, overview: &Overview) -> Option<GroupInfo> {
    let nodes = overview
        .nodes
        .iter()
        .filter(|it| it.provider.is_none())
        .map(|it| &*it.name);
    let names = ["DIRECT", "REJECT"].into_iter().chain(nodes);
    let names = names.chain(overview.groups.iter().map(|group| &*group.name));
    let members: Vec<String> = names.map(Into::into).collect();
    (!members.iter().any(|name| name == GLOBAL)).then(|| GroupInfo {
        name: GLOBAL.into(),
        kind: GroupKind::Select,
        members,
        now: Some(view.router.rule_set().global().name().into()),
        selected: None,
        alive: true,
        latency_ms: None,
        udp: true,
        hidden: false,
        icon: None,
        url: None,
    })
}

fn proxies(overview: &Overview) -> impl Iterator<Item = Proxy<'_>> {
    let built_in = BUILT_IN.into_iter().map(|(name, r#type)| Proxy {
        name,
        r#type,
        alive: true,
        udp: true,
        ..Proxy::default()
    });
    let nodes = overview.nodes.iter().map(Proxy::from);
    built_in
        .chain(nodes)
        .chain(overview.groups.iter().map(Proxy::from))
}

fn providers_of(overview: &Overview) -> impl Iterator<Item = Provider<'_>> {
    let nodes: HashMap<_, _> = overview.nodes.iter().map(|it| (&it.name, it)).collect();
    overview
        .providers
        .iter()
        .map(move |it: &ProviderInfo| Provider {
            name: &it.name,
            r#type: "Proxy",
            vehicle_type: match it.kind {
                ProviderKind::Http => "HTTP",
                ProviderKind::File => "File",
                ProviderKind::Inline => "Inline",
            },
            proxies: it
                .nodes
                .iter()
                .filter_map(|name| Some((*nodes.get(name)?).into()))
                .collect(),
            test_url: "",
            updated_at: unix_timestamp(it.updated.unwrap_or(0)),
            subscription_info: it.quota.map(|quota| {
                json!({
                    "Upload": quota.upload,
                    "Download": quota.download,
                    "Total": quota.total,
                    "Expire": quota.expire.unwrap_or(0),
                })
            }),
        })
}

impl<'a> From<&'a NodeInfo> for Proxy<'a> {
    fn from(node: &'a NodeInfo) -> Self {
        let history = node.history.iter().map(|check| Delay {
            time: unix_timestamp(check.time),
            delay: check.latency_ms.map_or(0, |ms| ms.max(1)),
        });
        Self {
            name: &node.name,
            r#type: "AnyTLS",
            alive: node.alive != Some(false),
            udp: node.udp,
            history: history.collect(),
            provider: node.provider.as_deref().unwrap_or_default(),
            group: None,
        }
    }
}

impl<'a> From<&'a GroupInfo> for Proxy<'a> {
    fn from(group: &'a GroupInfo) -> Self {
        let text = |text: &'a Option<String>| text.as_deref().unwrap_or_default();
        let can_be_fixed = matches!(group.kind, GroupKind::UrlTest | GroupKind::Fallback);
        Self {
            name: &group.name,
            r#type: match group.kind {
                GroupKind::Select => "Selector",
                GroupKind::UrlTest => "URLTest",
                GroupKind::Fallback => "Fallback",
                GroupKind::LoadBalance => "LoadBalance",
            },
            alive: group.alive,
            udp: group.udp,
            group: Some(Group {
                all: &group.members,
                now: text(&group.now),
                fixed: can_be_fixed.then(|| text(&group.selected)),
                hidden: group.hidden,
                icon: text(&group.icon),
                test_url: text(&group.url),
            }),
            ..Self::default()
        }
    }
}
