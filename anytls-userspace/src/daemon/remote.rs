//! The files that a config refers to, and how each kind is fetched.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use super::refresher::{Reason, RemoteFile};
use crate::config::{Download, ListSource, Network, NodeSource, RuleProvider, Target, quote};
use crate::flow::{InboundKind, Metadata};
use crate::net::Address;
use crate::net::class::is_never_public;
use crate::net::http::Url;
use crate::outbound::download::{self, Get};
use crate::outbound::{Exits, Outbounds, Provider};
use crate::route::{Router, RuleSet};

/// Subscriptions are not counted, so that no list holds up the nodes that it may need.
const LISTS_AT_ONCE: usize = 4;
/// Further files wait for room.
const MAX_ARRIVALS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Provider,
    List,
}

/// Asks the gateway to put in force what a file holds now.
pub struct Arrival {
    pub kind: Kind,
    pub reply: oneshot::Sender<Result<(), String>>,
}

/// What all files need to be fetched and put in force.
pub struct Fetcher {
    router: Arc<Router>,
    outbounds: Arc<Outbounds>,
    list_downloads: Semaphore,
    arrivals: mpsc::Sender<Arrival>,
}

pub struct Remote {
    source: Source,
    fetcher: Arc<Fetcher>,
}

enum Source {
    Provider(Arc<Provider>),
    List {
        config: RuleProvider,
        /// Of a local file, when it was last looked at.
        modified: Mutex<Option<SystemTime>>,
    },
}

impl Fetcher {
    pub fn new(router: Arc<Router>, outbounds: Arc<Outbounds>) -> (Self, mpsc::Receiver<Arrival>) {
        let (arrivals, receiver) = mpsc::channel(MAX_ARRIVALS);
        let fetcher = Self {
            router,
            outbounds,
            list_downloads: Semaphore::new(LISTS_AT_ONCE),
            arrivals,
        };
        (fetcher, receiver)
    }

    /// The files that the exits and the rules in force use.
    pub fn files(self: &Arc<Self>, exits: &Exits) -> Vec<Remote> {
        let rule_set = self.router.rule_set();
        let lists = rule_set.lists().providers.keys().filter_map(|name| {
            let config = rule_set.provider(name)?.clone();
            let modified = list_path(&config).and_then(modified).into();
            Some(Source::List { config, modified })
        });
        let sources = exits.providers().into_iter().map(Source::Provider);
        let remote = |source| Remote {
            source,
            fetcher: self.clone(),
        };
        sources.chain(lists).map(remote).collect()
    }

    async fn put_in_force(&self, kind: Kind) -> Result<(), String> {
        let (reply, outcome) = oneshot::channel();
        // If this fails, the reply is dropped with it.
        let _ = self.arrivals.send(Arrival { kind, reply }).await;
        outcome.await.map_err(|_| "the daemon is stopping")?
    }

    async fn fetch_provider(&self, provider: &Arc<Provider>, reason: Reason) -> Result<(), String> {
        let is_download = matches!(provider.config.source, NodeSource::Http(_));
        if reason == Reason::Due && !is_download && !provider.is_edited() {
            return Ok(());
        }
        let old = provider.list();
        provider.update(&self.outbounds).await?;
        let is_changed = !Arc::ptr_eq(&old, &provider.list());
        // The last try may have taken this list, and failed to put it in force.
        if is_changed || reason != Reason::Due {
            self.put_in_force(Kind::Provider).await?;
        }
        if is_changed {
            provider.announce(&old);
        }
        Ok(())
    }

    async fn fetch_list(
        &self,
        config: &RuleProvider,
        last_modified: &Mutex<Option<SystemTime>>,
        reason: Reason,
    ) -> Result<(), String> {
        let name = quote(&config.name);
        let is_changed = match &config.source {
            ListSource::Inline(_) => false,
            ListSource::File { path, .. } => {
                let now = modified(path);
                std::mem::replace(&mut *last_modified.lock(), now) != now
            }
            ListSource::Http(list) => (self.download_list(config, list).await)
                .map_err(|error| format!("{error:#}"))
                .inspect_err(|error| warn!("rule provider {name} is not updated: {error}"))?,
        };
        if is_changed || reason == Reason::Request {
            self.put_in_force(Kind::List).await?;
            info!("rule provider {name} is updated");
        }
        Ok(())
    }

    /// Returns whether the last good copy has changed.
    async fn download_list(&self, config: &RuleProvider, list: &Download) -> Result<bool> {
        let _permit = self.list_downloads.acquire().await?;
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
        let (behavior, path) = (config.behavior, list.path.clone());
        spawn_blocking(move || rule_set.keep_list(behavior, &path, &bytes)).await?
    }
}

impl RemoteFile for Remote {
    type Key = (Kind, String);

    fn key(&self) -> Self::Key {
        match &self.source {
            Source::Provider(provider) => (Kind::Provider, provider.config.name.to_string()),
            Source::List { config, .. } => (Kind::List, config.name.to_string()),
        }
    }

    fn is_same(&self, other: &Self) -> bool {
        match (&self.source, &other.source) {
            (Source::Provider(one), Source::Provider(other)) => Arc::ptr_eq(one, other),
            (Source::List { config: one, .. }, Source::List { config: other, .. }) => one == other,
            _ => false,
        }
    }

    fn interval(&self) -> Option<Duration> {
        match &self.source {
            Source::Provider(provider) => match &provider.config.source {
                NodeSource::Inline(_) => None,
                NodeSource::File { interval, .. } => Some(*interval),
                NodeSource::Http(download) => download.interval,
            },
            Source::List { config, .. } => match &config.source {
                ListSource::Inline(_) => None,
                ListSource::File { interval, .. } => *interval,
                ListSource::Http(download) => download.interval,
            },
        }
    }

    fn fetched_at(&self) -> Option<SystemTime> {
        match &self.source {
            // A subscription's copy is written only when it changes, so its age says nothing.
            Source::Provider(provider) => {
                let state = provider.state.lock();
                state
                    .updated
                    .filter(|_| state.on_disk && self.interval().is_none())
            }
            Source::List { modified, .. } => *modified.lock(),
        }
    }

    fn is_missing(&self) -> bool {
        match &self.source {
            Source::Provider(provider) => provider.is_awaited(),
            Source::List { config, .. } => {
                let rule_set = self.fetcher.router.rule_set();
                let list = rule_set.lists().providers.get(&*config.name);
                list.is_some_and(|list| list.content.is_none())
            }
        }
    }

    async fn fetch(&self, reason: Reason) -> Result<(), String> {
        match &self.source {
            Source::Provider(provider) => self.fetcher.fetch_provider(provider, reason).await,
            Source::List { config, modified } => {
                self.fetcher.fetch_list(config, modified, reason).await
            }
        }
    }
}

fn list_path(config: &RuleProvider) -> Option<&Path> {
    match &config.source {
        ListSource::Inline(_) => None,
        ListSource::File { path, .. } | ListSource::Http(Download { path, .. }) => Some(path),
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|file| file.modified()).ok()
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
