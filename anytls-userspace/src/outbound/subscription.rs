//! Reads or downloads a provider's list again. A list that is no good never replaces one that is.

use std::io::BufRead;
use std::sync::Arc;
use std::time::SystemTime;

use tokio::task::spawn_blocking;
use tracing::{info, warn};

use super::Quota;
use super::download::{Batch, Get};
use super::provider::{self, Provider};
use super::relay::Outbounds;
use crate::config::reader::PARSING_FACTOR;
use crate::config::{Download, NodeList, NodeSource, Target};
use crate::file::{self, Stamp};
use crate::memory::download;

impl Provider {
    /// Whether it is a file that has been written since it was last read.
    pub fn is_edited(&self) -> bool {
        let NodeSource::File { path, .. } = &self.config.source else {
            return false;
        };
        Stamp::of(path) != self.state.lock().stamp
    }

    /// Downloads or reads the list now. Flows see it once the exits are built again.
    pub async fn update(self: &Arc<Self>, outbounds: &Arc<Outbounds>) -> Result<(), String> {
        let outcome = async {
            let body = match &self.config.source {
                NodeSource::Http(subscription) => self.download(outbounds, subscription).await?,
                NodeSource::File { .. } | NodeSource::Inline(_) => Vec::new(),
            };
            let provider = self.clone();
            let taken = spawn_blocking(move || provider.take_list(&body)).await;
            taken.map_err(|error| error.to_string())?
        };
        let outcome = outcome.await;
        let mut state = self.state.lock();
        if let Err(error) = &outcome
            && state.error.as_ref() != Some(error)
        {
            let (name, count) = (&self.config.name, state.list.nodes.len());
            warn!("provider {name} is not updated, and keeps its {count} nodes: {error}");
        }
        state.error = outcome.clone().err();
        outcome
    }

    /// Logs how its list differs from `old`.
    pub fn announce(&self, old: &NodeList) {
        let (name, new) = (&self.config.name, self.list());
        info!("provider {name} now has {} nodes", new.nodes.len());
        let skipped = new
            .describe_skipped()
            .filter(|_| new.skipped != old.skipped);
        let known = old.warnings.lines();
        let others = (new.warnings.lines().into_iter()).filter(|line| !known.contains(line));
        for note in skipped.into_iter().chain(others) {
            warn!("provider {name}: {note}");
        }
    }

    async fn download(
        &self,
        outbounds: &Arc<Outbounds>,
        subscription: &Download,
    ) -> Result<Vec<u8>, String> {
        let get = Get {
            download: subscription,
            first: Target::Direct,
            waits_for_nodes: false,
            known_version: None,
        };
        let read = |input: &mut dyn BufRead| {
            let mut body = Vec::new();
            input.read_to_end(&mut body)?;
            download::afford(body.len() * PARSING_FACTOR)?;
            std::io::Result::Ok(body)
        };
        let answer = Batch::new(outbounds.clone()).get(&get, read).await?;
        let answer = answer.ok_or("the server sent no list")?;
        let quota = answer.headers().get("subscription-userinfo");
        self.state.lock().quota = quota.and_then(|quota| parse_quota(quota.to_str().ok()?));
        answer.into_body().map_err(|error| error.to_string())
    }

    /// Blocks. `body` is what has been downloaded, if anything.
    fn take_list(&self, body: &[u8]) -> Result<(), String> {
        let config = &self.config;
        let list = match &config.source {
            NodeSource::Inline(_) => return Ok(()),
            NodeSource::File { path, .. } => {
                self.state.lock().stamp = Stamp::of(path);
                provider::read(config, path)?
            }
            NodeSource::Http(_) => config
                .preparation
                .parse(body)
                .map_err(|error| error.to_string())?,
        };
        let changed = list != *self.list();
        if let NodeSource::Http(Download { path, .. }) = &config.source
            && (changed || !self.state.lock().on_disk || !path.exists())
        {
            let is_same = std::fs::read(path).is_ok_and(|saved| saved == body);
            let saved = if is_same {
                Ok(())
            } else {
                file::replace(path, body)
            };
            let error = (saved.err()).map(|it| format!("cannot write {}: {it}", path.display()));
            let mut state = self.state.lock();
            if let (Some(error), None) = (&error, &state.save_error) {
                let name = &config.name;
                warn!("provider {name} is used from memory, and is lost at a restart: {error}");
            }
            (state.on_disk, state.save_error) = (error.is_none(), error);
        }
        let mut state = self.state.lock();
        state.updated = Some(SystemTime::now());
        if changed {
            state.list = Arc::new(list);
        }
        Ok(())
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
