//! `/rules` and `/providers/rules`.

use std::time::SystemTime;

use serde::Serialize;
use serde_json::{Map, json};

use crate::config::{Behavior, Download, GeoKind, ListSource};
use crate::control::ListKind;
use crate::control::http::reply::{self, Reply};
use crate::control::{Command, View};

pub fn all(view: &View) -> Reply {
    #[derive(Serialize)]
    struct Rules<'a> {
        rules: Vec<Rule<'a>>,
    }
    #[derive(Serialize)]
    struct Rule<'a> {
        index: usize,
        r#type: String,
        payload: String,
        proxy: &'a str,
        size: i8,
    }
    let rule_set = view.router.rule_set();
    let rules = rule_set
        .rules()
        .iter()
        .enumerate()
        .map(|(index, rule)| Rule {
            index,
            r#type: clash_type(rule.kind),
            payload: match &rule.within {
                Some(within) => format!("{within} > {}", rule.payload),
                None => rule.payload.to_string(),
            },
            proxy: rule.target.name(),
            size: -1,
        });
    reply::json(&Rules {
        rules: rules.collect(),
    })
}

pub fn providers(view: &View) -> Reply {
    let rule_set = view.router.rule_set();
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

pub async fn update(view: &View, name: &str) -> Reply {
    let update = Command::UpdateList(ListKind::RuleProvider, name.into());
    view.commands.run(update).await?;
    Ok(reply::done())
}

pub async fn update_geodata(view: &View) -> Reply {
    let update = |kind: GeoKind| Command::UpdateList(ListKind::Geodata, kind.name().into());
    let [site, ip, asn] = GeoKind::ALL.map(|kind| view.commands.run(update(kind)));
    let (site, ip, asn) = tokio::join!(site, ip, asn);
    site.and(ip).and(asn)?;
    Ok(reply::done())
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
