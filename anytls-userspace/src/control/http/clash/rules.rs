//! `/rules` and `/providers/rules`.

use std::time::SystemTime;

use serde::Serialize;
use serde_json::{Map, json};
use tokio::task::spawn_blocking;

use crate::config::{Behavior, Download, ListSource};
use crate::control::Gateway;
use crate::control::http::reply::{self, Problem, Reply};
use crate::route::Router;

pub fn all(gateway: &Gateway) -> Reply {
    #[derive(Serialize)]
    struct Rules<'a> {
        rules: Vec<Rule<'a>>,
    }
    #[derive(Serialize)]
    struct Rule<'a> {
        index: usize,
        r#type: String,
        payload: &'a str,
        proxy: &'a str,
        size: i8,
    }
    let rule_set = gateway.router.rule_set();
    let rules = rule_set
        .rules()
        .iter()
        .enumerate()
        .map(|(index, rule)| Rule {
            index,
            r#type: clash_type(rule.kind),
            payload: &rule.payload,
            proxy: rule.target.name(),
            size: -1,
        });
    reply::json(&Rules {
        rules: rules.collect(),
    })
}

pub fn providers(gateway: &Gateway) -> Reply {
    let rule_set = gateway.router.rule_set();
    let providers = rule_set
        .lists()
        .providers
        .iter()
        .filter_map(|(name, list)| {
            let provider = rule_set.provider(name)?;
            let (vehicle, path) = match &provider.source {
                ListSource::Inline(_) => ("Inline", None),
                ListSource::File { path, .. } => ("File", Some(path)),
                ListSource::Http(Download { path, .. }) => ("HTTP", Some(path)),
            };
            let written = path.and_then(|path| path.metadata().ok()?.modified().ok());
            let shown = json!({
                "name": provider.name,
                "type": "Rule",
                "vehicleType": vehicle,
                "behavior": match provider.behavior {
                    Behavior::Domain => "Domain",
                    Behavior::IpCidr => "IPCIDR",
                    Behavior::Classical => "Classical",
                },
                "ruleCount": list.entries(),
                "updatedAt": super::timestamp(written.unwrap_or(SystemTime::UNIX_EPOCH)),
            });
            Some((provider.name.to_string(), shown))
        });
    reply::json(&json!({"providers": providers.collect::<Map<_, _>>()}))
}

pub async fn update(gateway: &Gateway, name: &str) -> Reply {
    if gateway.router.rule_set().provider(name).is_none() {
        return Err(Problem::not_found());
    }
    let updated = gateway.update_list(name).await;
    updated.map_err(|error| Problem::unavailable(format!("{error:#}")))?;
    Ok(reply::done())
}

pub async fn change(
    gateway: &Gateway,
    change: impl FnOnce(&Router) -> anyhow::Result<()> + Send + 'static,
) -> Result<(), Problem> {
    let router = gateway.router.clone();
    let changed = async { spawn_blocking(move || change(&router)).await? };
    changed
        .await
        .map_err(|error| Problem::unavailable(format!("{error:#}")))
}

/// `DOMAIN-SUFFIX` is `DomainSuffix` there.
pub fn clash_type(kind: &str) -> String {
    let word = |word: &str| match word {
        "IP" | "AND" | "OR" | "NOT" | "MAC" => word.into(),
        "CIDR" | "CIDR6" => "CIDR".into(),
        "GEOIP" => "GeoIP".into(),
        "GEOSITE" => "GeoSite".into(),
        _ => word[..1].to_owned() + &word[1..].to_lowercase(),
    };
    kind.split('-').map(word).collect()
}
