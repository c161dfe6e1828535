//! A provider's `override`: what the user sets on each of its nodes.

use std::path::Path;

use rustls::pki_types::ServerName;

use crate::config::nodes::defaults::NodeDefaults;
use crate::config::nodes::entry;
use crate::config::nodes::filter::Pattern;
use crate::config::nodes::node::Node;
use crate::config::reader::{Document, Error, Table, Value, Warnings};
use crate::config::regex::Regex;
use crate::net::tls::Trust;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides {
    /// Those keys that the top level of the file has too, as typed.
    settings: Vec<(String, String)>,
    pub needs_dialer: bool,
    udp: Option<bool>,
    sni: Option<ServerName<'static>>,
    skip_verify: Option<bool>,
    trust: Option<Trust>,
    renames: Vec<(Pattern, String)>,
    prefix: String,
    suffix: String,
}

impl Overrides {
    pub fn read(
        section: Value<'_>,
        defaults: &NodeDefaults,
        base_dir: &Path,
        warnings: &mut Warnings,
    ) -> Result<Self, Error> {
        let mut table = section.table()?;
        defaults.overridden(&mut table)?;
        let others: Vec<_> = table.unknown().map(|key| key.name()).collect();
        let settings = table
            .entries()
            .filter(|(key, value)| !others.contains(key) && !value.is_null());
        let settings = settings.map(|(key, value)| Ok((key.into(), value.text()?.into())));
        let settings = settings.collect::<Result<_, Error>>()?;

        let pin = table.read("fingerprint", entry::pin)?;
        let overrides = Self {
            settings,
            needs_dialer: names_dialer(&mut table),
            udp: table.read("udp", Value::boolean)?,
            sni: table.read("sni", entry::host)?,
            skip_verify: table.read("skip-cert-verify", Value::boolean)?,
            trust: pin.or(table.read("ca-file", |file| entry::roots(file, base_dir))?),
            renames: table.read("proxy-name", renames)?.unwrap_or_default(),
            prefix: table
                .read("additional-prefix", Value::text)?
                .unwrap_or_default()
                .into(),
            suffix: table
                .read("additional-suffix", Value::text)?
                .unwrap_or_default()
                .into(),
        };
        if overrides.skip_verify == Some(true) && overrides.trust.is_none() {
            warnings.add(entry::unverified(&section.path()));
        }
        entry::note_ignored(&mut table, warnings)?;
        // These are for other protocols.
        for key in ["udp-over-tcp", "up", "down"] {
            table.get(key);
        }
        table.finish()?;
        Ok(overrides)
    }

    pub fn sets_trust(&self) -> bool {
        self.trust.is_some() || self.skip_verify.is_some()
    }

    pub fn apply(&self, nodes: &mut [Node]) {
        let settings =
            Document::from_pairs(self.settings.iter().map(|(key, value)| (&**key, &**value)));
        let renames = self
            .renames
            .iter()
            .filter_map(|(pattern, to)| Some((pattern.compile()?, to)));
        let renames: Vec<_> = renames.collect();
        for node in nodes {
            let own = NodeDefaults {
                browser: node.browser,
                client_metadata: node.client_metadata.clone(),
                ip_version: node.ip_version,
                pool: node.pool,
                socket: node.socket.clone(),
            };
            // The keys were checked when the file was read.
            let new = settings
                .root()
                .table()
                .and_then(|mut table| own.overridden(&mut table));
            NodeDefaults {
                browser: node.browser,
                client_metadata: node.client_metadata,
                ip_version: node.ip_version,
                pool: node.pool,
                socket: node.socket,
            } = new.unwrap_or(own);

            node.udp = self.udp.unwrap_or(node.udp);
            if let Some(sni) = &self.sni {
                node.tls.server_name = sni.clone();
            }
            node.tls.trust = match (&self.trust, self.skip_verify, &node.tls.trust) {
                (.., trust @ Trust::Reality(_))
                | (Some(trust), ..)
                | (_, _, trust @ Trust::Pin(_)) => trust.clone(),
                (_, Some(true), _) => Trust::Anything,
                (_, Some(false), Trust::Anything) => Trust::SystemRoots,
                (.., trust) => trust.clone(),
            };
            let rename =
                |name: String, (pattern, to): &(Regex, &String)| pattern.replace_all(&name, to);
            let name = renames.iter().fold(node.name.to_string(), rename);
            let name = format!("{}{name}{}", self.prefix, self.suffix);
            if !name.trim().is_empty() {
                node.name = name.trim().into();
            }
        }
    }
}

pub fn names_dialer(table: &mut Table<'_>) -> bool {
    let dialer = table.get("dialer-proxy");
    dialer.is_some_and(|value| value.word().is_ok())
}

fn renames(value: Value<'_>) -> Result<Vec<(Pattern, String)>, Error> {
    let rename = |entry: Value<'_>| {
        let mut table = entry.table()?;
        let pattern = table.require("pattern")?;
        let target = table.read("target", Value::text)?.unwrap_or_default();
        table.finish()?;
        Ok((Pattern::new(pattern.text()?, pattern)?, target.into()))
    };
    value.list()?.map(rename).collect()
}
