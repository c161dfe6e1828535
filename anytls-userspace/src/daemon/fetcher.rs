//! What every remote file needs in order to be downloaded and put in force.

use std::io::BufRead;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot};

use crate::config::{Download, Network};
use crate::control::{Fetches, ListKind};
use crate::flow::{InboundKind, Metadata};
use crate::net::http::Url;
use crate::outbound::Outbounds;
use crate::outbound::download::{Batch, Get, Version};
use crate::route::{Router, Update};

/// Subscriptions and geodata are not counted, so that no list holds up what most rules need.
const LISTS_AT_ONCE: usize = 8;
/// Further files wait for room.
const MAX_ARRIVALS: usize = 256;

/// Asks the gateway to put in force what a file holds now.
pub struct Arrival {
    pub kind: ListKind,
    /// Absent if the file is to be read again.
    pub update: Option<Update>,
    pub reply: oneshot::Sender<Result<(), String>>,
}

pub struct Fetcher {
    pub router: Arc<Router>,
    pub outbounds: Arc<Outbounds>,
    pub fetches: Arc<Fetches>,
    list_downloads: Semaphore,
    /// Lasts while any download runs or waits.
    batch: Mutex<Weak<Batch>>,
    arrivals: mpsc::Sender<Arrival>,
}

impl Fetcher {
    pub fn new(router: Arc<Router>, outbounds: Arc<Outbounds>) -> (Self, mpsc::Receiver<Arrival>) {
        let (arrivals, receiver) = mpsc::channel(MAX_ARRIVALS);
        let fetcher = Self {
            router,
            outbounds,
            fetches: Arc::default(),
            list_downloads: Semaphore::new(LISTS_AT_ONCE),
            batch: Mutex::default(),
            arrivals,
        };
        (fetcher, receiver)
    }

    /// Starts by the way that the rules would send a client. `None` if `known_version` is current.
    pub async fn download<T: Send + 'static>(
        &self,
        kind: ListKind,
        download: &Download,
        known_version: Option<Version>,
        read: impl Fn(&mut dyn BufRead) -> anyhow::Result<T> + Clone + Send + 'static,
    ) -> Result<Option<(T, Option<Version>)>, String> {
        let batch = self.batch();
        let _permit = match kind {
            ListKind::Geodata => None,
            _ => self.list_downloads.acquire().await.ok(),
        };
        let url = Url::parse(download.url.expose()).map_err(|error| error.to_string())?;
        let ourselves = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let flow = Metadata::new(InboundKind::Http, Network::Tcp, ourselves, &url.address);
        let first = self.router.rule_set().decide(&flow).target.clone();
        let get = Get {
            download,
            first,
            waits_for_nodes: true,
            known_version,
        };
        let Some(answer) = batch.get(&get, read).await? else {
            return Ok(None);
        };
        let version = Version::of(answer.headers());
        let read = answer.into_body().map_err(|error| format!("{error:#}"))?;
        Ok(Some((read, version)))
    }

    /// Files that arrive while one change is being made go into the next one together.
    pub async fn put_in_force(&self, kind: ListKind, update: Option<Update>) -> Result<(), String> {
        let (reply, outcome) = oneshot::channel();
        let arrival = Arrival {
            kind,
            update,
            reply,
        };
        // If this fails, the reply is dropped with it.
        let _ = self.arrivals.send(arrival).await;
        outcome.await.map_err(|_| "the daemon is stopping")?
    }

    fn batch(&self) -> Arc<Batch> {
        let mut current = self.batch.lock();
        let new = || Arc::new(Batch::new(self.outbounds.clone()));
        let batch = current.upgrade().unwrap_or_else(new);
        *current = Arc::downgrade(&batch);
        batch
    }
}
