//! Keeps the providers' lists fresh. A list that is no good never replaces one that is.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::{info, warn};

use super::download::{self, Get};
use super::provider::{self, Provider};
use super::{Outbounds, Quota};
use crate::config::{Download, NodeList, NodeSource, Target};
use crate::file;
use crate::net::http;

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_mins(30);
const LAST_RETRY_WITHOUT_NODES: Duration = Duration::from_mins(1);

impl Outbounds {
    pub(super) async fn keep_fresh(self: Arc<Self>, provider: Arc<Provider>) {
        match &provider.config.source {
            NodeSource::Inline(_) => {}
            NodeSource::File { path, interval } => loop {
                sleep(*interval).await;
                if provider::stamp(path) != provider.state.lock().stamp {
                    let _ = self.update(&provider).await;
                }
            },
            NodeSource::Http(Download { interval, .. }) => {
                // The copy's age says nothing: it is written only when it changes.
                let mut wanted = interval.is_some() || !provider.state.lock().on_disk;
                while wanted {
                    self.update_until_done(&provider, *interval).await;
                    wanted = interval.is_some();
                    sleep(interval.unwrap_or_default()).await;
                }
            }
        }
    }

    async fn update_until_done(
        self: &Arc<Self>,
        provider: &Arc<Provider>,
        interval: Option<Duration>,
    ) {
        let mut wait = FIRST_RETRY;
        while self.update(provider).await.is_err() {
            let longest = if provider.is_awaited() {
                LAST_RETRY_WITHOUT_NODES
            } else {
                LAST_RETRY
            };
            wait = wait.min(longest).min(interval.unwrap_or(longest));
            tokio::select! {
                () = sleep(wait) => wait *= 2,
                // A new address is often ahead of its routes and its DNS.
                () = provider.retry.notified() => {
                    sleep(FIRST_RETRY / 2).await;
                    wait = FIRST_RETRY;
                }
            }
            if provider.state.lock().error.is_none() {
                return;
            }
        }
    }

    /// Downloads or reads the list now.
    pub(super) async fn update(self: &Arc<Self>, provider: &Arc<Provider>) -> Result<(), String> {
        let _turn = provider.updating.lock().await;
        let outcome = async {
            let body = match &provider.config.source {
                NodeSource::Http(subscription) => self.download(provider, subscription).await?,
                NodeSource::File { .. } | NodeSource::Inline(_) => Vec::new(),
            };
            let (outbounds, provider) = (self.clone(), provider.clone());
            let taken = spawn_blocking(move || outbounds.take_list(&provider, &body)).await;
            taken.map_err(|error| error.to_string())?
        };
        let outcome = outcome.await;
        let mut state = provider.state.lock();
        if let Err(error) = &outcome
            && state.error.as_ref() != Some(error)
        {
            let (name, count) = (&provider.config.name, state.list.nodes.len());
            warn!("provider {name} is not updated, and keeps its {count} nodes: {error}");
        }
        state.error = outcome.clone().err();
        outcome
    }

    async fn download(
        self: &Arc<Self>,
        provider: &Provider,
        subscription: &Download,
    ) -> Result<Vec<u8>, String> {
        let get = |via| Get {
            url: &subscription.url,
            via,
            headers: &subscription.headers,
            limit: subscription.size_limit,
        };
        let detour = self
            .table()
            .detour
            .clone()
            .filter(|_| subscription.proxy.is_none());
        let first = subscription.proxy.as_ref().unwrap_or(&Target::Direct);
        let answer = match (download::get(self, &get(first)).await, &detour) {
            // Where a proxy is needed, the provider's own site is often blocked.
            (
                Err(error @ (http::Error::Io(_) | http::Error::Tls(_) | http::Error::Timeout(_))),
                Some(detour),
            ) => download::get(self, &get(detour)).await.or(Err(error)),
            (answer, _) => answer,
        };
        let answer = answer.map_err(|error| error.to_string())?;
        let quota = answer.headers().get("subscription-userinfo");
        provider.state.lock().quota = quota.and_then(|quota| parse_quota(quota.to_str().ok()?));
        Ok(answer.into_body())
    }

    /// Blocks. `body` is what has been downloaded, if anything.
    fn take_list(&self, provider: &Provider, body: &[u8]) -> Result<(), String> {
        let config = &provider.config;
        let list = match &config.source {
            NodeSource::Inline(_) => return Ok(()),
            NodeSource::File { path, .. } => {
                provider.state.lock().stamp = provider::stamp(path);
                provider::read(config, path)?
            }
            NodeSource::Http(_) => config
                .preparation
                .parse(body)
                .map_err(|error| error.to_string())?,
        };
        let old = provider.list();
        let changed = list != *old;
        if let NodeSource::Http(Download { path, .. }) = &config.source
            && (changed || !provider.state.lock().on_disk || !path.exists())
        {
            let is_same = std::fs::read(path).is_ok_and(|saved| saved == body);
            let saved = if is_same {
                Ok(())
            } else {
                file::replace(path, body)
            };
            provider.state.lock().on_disk = saved.is_ok();
            if let Err(error) = saved {
                warn!(
                    "provider {}: cannot save the list as {}: {error}",
                    config.name,
                    path.display()
                );
            }
        }
        provider.state.lock().updated = Some(SystemTime::now());
        if changed {
            let list = Arc::new(list);
            provider.state.lock().list = list.clone();
            self.update_table();
            announce(&config.name, &old, &list);
        }
        Ok(())
    }

    fn update_table(&self) {
        let sources = self.sources.lock();
        let known = self.table().warnings();
        self.rebuild(&sources);
        for warning in self
            .table()
            .warnings()
            .iter()
            .filter(|it| !known.contains(it))
        {
            warn!("{warning}");
        }
    }
}

fn announce(name: &str, old: &NodeList, new: &NodeList) {
    info!("provider {name} now has {} nodes", new.nodes.len());
    let skipped = new
        .describe_skipped()
        .filter(|_| new.skipped != old.skipped);
    let others = new
        .warnings
        .iter()
        .filter(|_| new.warnings.len() != old.warnings.len());
    for note in skipped.iter().chain(others) {
        warn!("provider {name}: {note}");
    }
}

/// Such as `upload=1; download=2; total=3; expire=4`. Some panels write floats, or leave one empty.
pub(super) fn parse_quota(header: &str) -> Option<Quota> {
    let field = |wanted: &str| {
        let mut fields = header
            .split([';', ','])
            .filter_map(|field| field.split_once('='));
        let (_, value) = fields.find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))?;
        let rounded = || {
            format!("{:.0}", value.trim().parse::<f64>().ok()?)
                .parse()
                .ok()
        };
        value.trim().parse::<u64>().ok().or_else(rounded)
    };
    let quota = Quota {
        upload: field("upload").unwrap_or(0),
        download: field("download").unwrap_or(0),
        total: field("total").unwrap_or(0),
        expire: field("expire").filter(|time| *time > 0),
    };
    Some(quota).filter(|quota| *quota != Quota::default())
}
