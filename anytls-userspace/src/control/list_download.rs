//! Downloads a rule provider's list.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use tokio::task::spawn_blocking;

use super::Gateway;
use crate::config::{Behavior, Download, ListSource, Network, Target};
use crate::flow::{InboundKind, Metadata};
use crate::net::Address;
use crate::net::class::is_never_public;
use crate::net::http::Url;
use crate::outbound::Outbounds;
use crate::outbound::download::{self, Get};
use crate::route::RuleSet;

impl Gateway {
    /// Fetches the list now, whatever its interval, and puts it in force.
    pub async fn update_list(&self, name: &str) -> Result<()> {
        let rule_set = self.router.rule_set();
        let provider = rule_set.provider(name).context("there is no such list")?;
        if let ListSource::Http(list) = &provider.source {
            self.download_list(list, provider.behavior).await?;
        }
        self.reread_lists().await
    }

    /// Returns whether the last good copy has changed.
    pub async fn download_list(&self, list: &Download, behavior: Behavior) -> Result<bool> {
        let rule_set = self.router.rule_set();
        let via = match &list.proxy {
            Some(target) => target.clone(),
            None => way_to(
                &Url::parse(list.url.expose())?.address,
                &rule_set,
                &self.outbounds,
            ),
        };
        let get = Get {
            url: &list.url,
            via: &via,
            headers: &list.headers,
            limit: list.size_limit,
        };
        let bytes = download::get(&self.outbounds, &get).await?.into_body();
        let path = list.path.clone();
        spawn_blocking(move || rule_set.keep_list(behavior, &path, &bytes)).await?
    }

    pub async fn reread_lists(&self) -> Result<()> {
        let router = self.router.clone();
        spawn_blocking(move || router.reread()).await?
    }
}

/// The way that the rules would send a client, except that they cannot block their own lists.
fn way_to(server: &Address, rule_set: &RuleSet, outbounds: &Outbounds) -> Target {
    let ourselves = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    if matches!(server, Address::Ip(server) if is_never_public(server.ip())) {
        return Target::Direct;
    }
    let flow = Metadata::new(InboundKind::Http, Network::Tcp, ourselves, server);
    let target = outbounds.resolve(rule_set.decide(&flow).target.clone());
    if target.rejects() {
        Target::Direct
    } else {
        target
    }
}
