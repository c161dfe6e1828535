//! `hosts`: names whose addresses the file gives.

use std::collections::HashMap;
use std::net::IpAddr;

use super::name_pattern::host_name;
use super::reader::{Error, Value};

const MAX_ADDRESSES: usize = 64;
/// How many aliases may lead from a name to its addresses.
const MAX_ALIASES: usize = 16;

/// A tree of labels from the right, with each node stored under the name that leads to it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hosts(HashMap<Box<str>, Node>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Node {
    itself: Option<Host>,
    below: Option<Host>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    Addresses(Box<[IpAddr]>),
    /// The router's own addresses on the LAN.
    Lan,
    Alias(Box<str>),
}

impl Hosts {
    /// What a name in lower case stands for. An alias leads to a name that is not listed here.
    pub fn get(&self, name: &str) -> Option<&Host> {
        self.chain(name).take(MAX_ALIASES + 1).last()
    }

    /// Returns the keys that are no host names, and were left out.
    pub(super) fn read<'a>(&mut self, section: Value<'a>) -> Result<Vec<&'a str>, Error> {
        let (mut skipped, mut aliases) = (Vec::new(), Vec::new());
        for (key, value) in section.table()?.entries() {
            let host = host(value)?;
            if let Host::Alias(alias) = &host {
                aliases.push((alias.clone(), value));
            }
            if self.insert(key, host).is_err() {
                skipped.push(key);
            }
        }
        let is_endless = |alias: &str| self.chain(alias).nth(MAX_ALIASES).is_some();
        match aliases.iter().find(|(alias, _)| is_endless(alias)) {
            Some((_, value)) => {
                let cause = format!("the aliases go in a circle, or through over {MAX_ALIASES}");
                Err(value.error(cause).fix("give one of them an address"))
            }
            None => Ok(skipped),
        }
    }

    fn insert(&mut self, pattern: &str, host: Host) -> Result<(), Error> {
        let bare = (pattern.strip_prefix("+.")).or_else(|| pattern.strip_prefix('.'));
        let name = host_name(bare.unwrap_or(pattern), b"*")?;
        for (dot, _) in name.match_indices('.') {
            self.0.entry(name[dot + 1..].into()).or_default();
        }
        let node = self.0.entry(name).or_default();
        if bare.is_none() {
            node.itself = Some(host);
            return Ok(());
        }
        if pattern.starts_with('+') {
            node.itself.get_or_insert_with(|| host.clone());
        }
        node.below = Some(host);
        Ok(())
    }

    fn chain(&self, name: &str) -> impl Iterator<Item = &Host> {
        let first = (!self.0.is_empty()).then(|| self.search(name, ""));
        std::iter::successors(first.flatten(), |host| match host {
            // A wildcard may cover the very name that it leads to.
            Host::Alias(alias) => self.search(alias, "").filter(|next| next != host),
            _ => None,
        })
    }

    /// The narrowest entry for the labels in `rest`, below the node `parent`.
    fn search(&self, rest: &str, parent: &str) -> Option<&Host> {
        let (rest, label) = rest.rsplit_once('.').unwrap_or(("", rest));
        let labels = [label, "*"].into_iter();
        labels.skip((label == "*").into()).find_map(|label| {
            let path = match parent {
                "" => label.to_owned(),
                _ => format!("{label}.{parent}"),
            };
            let node = self.0.get(&*path)?;
            match rest {
                "" => node.itself.as_ref(),
                _ => self.search(rest, &path).or(node.below.as_ref()),
            }
        })
    }
}

fn host(value: Value<'_>) -> Result<Host, Error> {
    let words: Vec<_> = value.list()?.map(Value::word).collect::<Result<_, _>>()?;
    let addresses: Result<Box<[IpAddr]>, _> = words.iter().map(|word| word.parse()).collect();
    let expected = || value.error("expected addresses, one other name, or `lan`");
    match (addresses, &words[..]) {
        (_, []) => Err(expected()),
        _ if words.len() > MAX_ADDRESSES => {
            Err(value.error(format!("more than {MAX_ADDRESSES} addresses")))
        }
        (Ok(addresses), _) => Ok(Host::Addresses(addresses)),
        (_, ["lan"]) => Ok(Host::Lan),
        // A mistyped address is not a name.
        (_, [alias]) if alias.contains(char::is_alphabetic) => {
            let alias = host_name(alias.trim_matches('.'), b"");
            alias.map(Host::Alias).map_err(|_| expected())
        }
        _ => Err(expected()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::reader::Document;

    fn hosts(text: &str) -> Result<Hosts, Error> {
        let mut hosts = Hosts::default();
        hosts.read(Document::parse(text).unwrap().root())?;
        Ok(hosts)
    }

    #[test]
    fn the_narrowest_entry_wins_and_aliases_are_followed() {
        let hosts = hosts(
            "{a.test: 192.0.2.1, '+.a.test': 192.0.2.2, '*.a.test': 192.0.2.3, \
             'x.*.a.test': 192.0.2.4, '.b.test': 192.0.2.5, c.test: X.y.A.test., \
             '+.d.test': cdn.d.test}",
        )
        .unwrap();
        let address = |last: u8| Some(Host::Addresses([[192, 0, 2, last].into()].into()));
        for (name, expected) in [
            ("a.test", address(1)),
            ("z.y.a.test", address(2)),
            ("y.a.test", address(3)),
            ("x.y.a.test", address(4)),
            ("x.y.b.test", address(5)),
            ("c.test", address(4)),
            ("d.test", Some(Host::Alias("cdn.d.test".into()))),
            ("b.test", None),
            ("test", None),
            ("", None),
        ] {
            assert_eq!(hosts.get(name), expected.as_ref(), "{name}");
        }
    }

    #[test]
    fn circles_and_mistyped_addresses_are_refused() {
        for (text, expected) in [
            ("{a.test: b.test, b.test: a.test}", "in a circle"),
            ("{a.test: 192.0.2.256}", "expected addresses"),
            ("{a.test: [192.0.2.1, b.test]}", "expected addresses"),
        ] {
            let error = hosts(text).unwrap_err().to_string();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
