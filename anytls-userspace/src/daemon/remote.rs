//! The files that a config refers to, and how each kind is fetched.

use std::collections::HashSet;
use std::io::BufRead;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tracing::{info, warn};

use super::dashboard;
use super::fetcher::Fetcher;
use super::refresher::{Reason, RemoteFile};
use crate::config::{Download, GeoKind, GeoSource, ListSource, NodeSource, RuleProvider, quote};
use crate::control::{Dashboard, FetchRecord, Fetches, ListKind};
use crate::file::{self, Stamp};
use crate::outbound::download::Version;
use crate::outbound::{Exits, Provider};
use crate::route::{Kept, RuleSet};

pub struct Remote {
    source: Source,
    fetcher: Arc<Fetcher>,
    /// Of the download in force.
    version: Mutex<Option<Version>>,
    /// Of a local list, when it was last looked at.
    stamp: Mutex<Option<Stamp>>,
}

enum Source {
    Provider(Arc<Provider>),
    List(Arc<RuleProvider>),
    Geodata(GeoKind, GeoSource),
    Dashboard(Download),
}

impl Remote {
    /// The files that the exits and the rules in force use. Geodata is always among them, since a
    /// list that has yet to arrive may need it.
    pub fn all(fetcher: &Arc<Fetcher>, exits: &Exits) -> Vec<Self> {
        let rule_set = fetcher.router.rule_set();
        let geodata = GeoKind::ALL.map(|it| Source::Geodata(it, rule_set.geodata(it).clone()));
        let names = rule_set.lists().providers.keys();
        let lists = names.filter_map(|name| rule_set.provider(name).cloned());
        let sources = (exits.providers().into_iter().map(Source::Provider))
            .chain(geodata)
            .chain(lists.map(Arc::new).map(Source::List))
            .chain(fetcher.fetches.dashboard().map(Source::Dashboard));
        let remote = |source: Source| Self {
            stamp: source.stamp().into(),
            source,
            fetcher: fetcher.clone(),
            version: None.into(),
        };
        let all: Vec<_> = sources.map(remote).collect();
        let keys: HashSet<_> = all.iter().map(Self::key).collect();
        fetcher.fetches.retain(|key| keys.contains(key));
        all
    }

    fn label(&self) -> String {
        match &self.source {
            Source::Provider(provider) => format!("provider {}", provider.config.name),
            Source::List(config) => format!("rule provider {}", quote(&config.name)),
            Source::Geodata(kind, _) => kind.name().into(),
            Source::Dashboard(_) => "the dashboard".into(),
        }
    }

    fn record<T>(&self, edit: impl FnOnce(&mut FetchRecord) -> T) -> T {
        self.fetcher.fetches.edit(self.key(), edit)
    }

    fn note_download(&self) {
        self.record(|record| record.succeeded_at = Some(SystemTime::now()));
    }

    async fn fetch_provider(&self, provider: &Arc<Provider>, reason: Reason) -> Result<(), String> {
        let is_download = matches!(provider.config.source, NodeSource::Http(_));
        if reason == Reason::Due && !is_download && !provider.is_edited() {
            return Ok(());
        }
        if reason == Reason::Due && provider.is_awaited() {
            let label = self.label();
            warn!("{label} has no nodes until it is downloaded, so flows that need them fail");
        }
        let old = provider.list();
        provider.update(&self.fetcher.outbounds).await?;
        self.note_download();
        let is_changed = !Arc::ptr_eq(&old, &provider.list());
        // The last try may have taken this list, and failed to put it in force.
        if is_changed || reason != Reason::Due {
            let kind = ListKind::Subscription;
            self.fetcher.put_in_force(kind, None).await?;
        }
        if is_changed {
            provider.announce(&old);
        }
        Ok(())
    }

    async fn fetch_list(&self, config: &Arc<RuleProvider>, reason: Reason) -> Result<(), String> {
        let is_changed = if let ListSource::Http(download) = &config.source {
            let (router, config) = (self.fetcher.router.clone(), config.clone());
            let path = download.path.clone();
            let keep =
                move |input: &mut dyn BufRead| router.rule_set().keep_list(&config, &path, input);
            self.download(download, reason, keep).await?
        } else {
            let stamp = self.source.stamp();
            let is_edited = std::mem::replace(&mut *self.stamp.lock(), stamp) != stamp;
            if !is_edited && reason == Reason::Due {
                return Ok(());
            }
            let kind = ListKind::RuleProvider;
            self.fetcher.put_in_force(kind, None).await?;
            true
        };
        if is_changed {
            let (label, rule_set) = (self.label(), self.fetcher.router.rule_set());
            let list = rule_set.lists().providers.get(&config.name);
            let content = list.and_then(|list| list.content.as_ref());
            if let Some(skipped) = content.and_then(|it| it.tally.describe_skipped()) {
                warn!("{label}: {skipped}");
            }
            info!("{label} is updated");
        }
        Ok(())
    }

    async fn fetch_geodata(
        &self,
        kind: GeoKind,
        download: &Download,
        reason: Reason,
    ) -> Result<(), String> {
        let router = &self.fetcher.router;
        let wanted = |rule_set: &RuleSet| -> Vec<String> {
            let codes = rule_set.lists().geodata(kind).wanted();
            codes.into_iter().map(String::from).collect()
        };
        let mut asked = wanted(&router.rule_set());
        if asked.is_empty() && reason == Reason::Request {
            // The user's own file has it all, and may have been replaced.
            return self.fetcher.put_in_force(ListKind::Geodata, None).await;
        }
        let is_due = reason != Reason::Due || download.interval.is_some() || self.is_missing();
        if asked.is_empty() || !is_due {
            return Ok(());
        }
        let label = self.label();
        if reason != Reason::Retry {
            info!("downloading {label} from {}", download.shown_url());
        }
        loop {
            let shared = router.clone();
            let keep = move |input: &mut dyn BufRead| shared.rule_set().keep_geodata(kind, input);
            let is_changed = self.download(download, reason, keep).await?;
            let rule_set = router.rule_set();
            if is_changed {
                for problem in rule_set.lists().geodata(kind).problems() {
                    warn!("{problem}");
                }
                info!("{label} is updated");
            }
            // A list or a reload may have asked for another category meanwhile.
            let before = std::mem::replace(&mut asked, wanted(&rule_set));
            if !self.is_missing() || asked == before {
                return Ok(());
            }
        }
    }

    async fn fetch_dashboard(&self, download: &Download, reason: Reason) -> Result<(), String> {
        match Dashboard::inspect(&download.path) {
            Dashboard::Own if reason == Reason::Request => {
                let folder = download.path.display();
                return Err(format!("{folder} holds files of your own; empty it first"));
            }
            Dashboard::Own => return Ok(()),
            Dashboard::Downloaded(receipt)
                if reason == Reason::Due && receipt.source == download.url_digest() =>
            {
                return Ok(());
            }
            _ => {}
        }
        if reason != Reason::Retry {
            info!("downloading the dashboard from {}", download.shown_url());
        }
        let shared = download.clone();
        let install = move |input: &mut dyn BufRead| dashboard::install(&shared, input);
        let kind = ListKind::Dashboard;
        self.fetcher.download(kind, download, None, install).await?;
        info!("the dashboard is updated");
        Ok(())
    }

    /// Downloads data for the rules and puts it in force. Returns whether that was needed.
    async fn download(
        &self,
        download: &Download,
        reason: Reason,
        keep: impl Fn(&mut dyn BufRead) -> anyhow::Result<Kept> + Clone + Send + 'static,
    ) -> Result<bool, String> {
        let (kind, _) = self.key();
        let was_unsaved = self.record(|record| record.save_error.is_some());
        // Else the saved copy may not be the one in force.
        let is_settled = reason == Reason::Due && !was_unsaved && !self.is_missing();
        let known = self.version.lock().clone();
        let known = known.filter(|_| is_settled && download.path.exists());
        let Some((kept, version)) = self.fetcher.download(kind, download, known, keep).await?
        else {
            file::touch(&download.path);
            self.note_download();
            return Ok(false);
        };
        let is_needed = kept.is_changed || !is_settled || self.is_missing();
        if is_needed {
            self.fetcher.put_in_force(kind, Some(kept.update)).await?;
        }
        if let (Some(error), false) = (&kept.save_error, was_unsaved) {
            let label = self.label();
            warn!("{label} is used from memory, and is lost at a restart: {error}");
        }
        self.record(|record| record.save_error = kept.save_error);
        self.note_download();
        *self.version.lock() = version;
        Ok(is_needed)
    }
}

impl Source {
    /// Of the copy that the rules read.
    fn stamp(&self) -> Option<Stamp> {
        match self {
            Self::List(config) => Stamp::of(config.path()?),
            Self::Geodata(_, source) => Stamp::of(&source.download.path),
            Self::Provider(_) | Self::Dashboard(_) => None,
        }
    }
}

impl RemoteFile for Remote {
    type Key = (ListKind, String);

    fn key(&self) -> Self::Key {
        let (kind, name) = match &self.source {
            Source::Provider(provider) => (ListKind::Subscription, &*provider.config.name),
            Source::List(config) => (ListKind::RuleProvider, &*config.name),
            Source::Geodata(kind, _) => (ListKind::Geodata, kind.name()),
            Source::Dashboard(_) => (ListKind::Dashboard, Fetches::DASHBOARD),
        };
        (kind, name.into())
    }

    fn is_same(&self, other: &Self) -> bool {
        match (&self.source, &other.source) {
            (Source::Provider(one), Source::Provider(other)) => Arc::ptr_eq(one, other),
            (Source::List(one), Source::List(other)) => one == other,
            (Source::Geodata(_, one), Source::Geodata(_, other)) => one == other,
            (Source::Dashboard(one), Source::Dashboard(other)) => one == other,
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
            Source::List(config) => match &config.source {
                ListSource::Inline(_) => None,
                ListSource::File { interval, .. } => *interval,
                ListSource::Http(download) => download.interval,
            },
            Source::Geodata(_, source) => source.download.interval,
            Source::Dashboard(_) => None,
        }
    }

    fn fetched_at(&self) -> Option<SystemTime> {
        let Source::Provider(provider) = &self.source else {
            return Some(self.source.stamp()?.modified);
        };
        // A subscription's copy is written only when it changes, so its age says nothing.
        let state = provider.state.lock();
        (state.updated).filter(|_| state.on_disk && self.interval().is_none())
    }

    fn is_missing(&self) -> bool {
        let rule_set = self.fetcher.router.rule_set();
        match &self.source {
            Source::Provider(provider) => provider.is_awaited(),
            Source::List(config) => {
                let list = rule_set.lists().providers.get(&config.name);
                list.is_some_and(|list| list.content.is_none())
            }
            Source::Geodata(kind, _) => rule_set.lists().geodata(*kind).needs_download(),
            Source::Dashboard(download) => {
                matches!(Dashboard::inspect(&download.path), Dashboard::Missing)
            }
        }
    }

    async fn fetch(&self, reason: Reason) -> Result<(), String> {
        self.record(|record| record.is_running = true);
        let outcome = match &self.source {
            Source::Provider(provider) => self.fetch_provider(provider, reason).await,
            Source::List(config) => self.fetch_list(config, reason).await,
            Source::Geodata(kind, it) => self.fetch_geodata(*kind, &it.download, reason).await,
            Source::Dashboard(download) => self.fetch_dashboard(download, reason).await,
        };
        let error = outcome.clone().err();
        let before = self.record(|record| {
            record.is_running = false;
            std::mem::replace(&mut record.error, error.clone())
        });
        // A provider logs its own.
        let is_new = before != error && !matches!(self.source, Source::Provider(_));
        if let Some(error) = error.filter(|_| is_new) {
            warn!("{} is not updated: {error}", self.label());
        }
        outcome
    }
}
