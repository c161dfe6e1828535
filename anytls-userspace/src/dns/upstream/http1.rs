//! Queries over HTTP/1.1, where each needs a connection to itself until it is answered.

use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hyper::{StatusCode, Version};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::error::Error;
use super::handshake::Handshaker;
use super::path::Connect;
use crate::dns::message::{Answer, BadAnswer, Question};
use crate::net::{Admission, Permit, http};

/// One device may have 150 of them, which answer a burst of 300 queries in two turns.
const MAX_CONNECTIONS: usize = 200;
/// Short, since a burst leaves many connections behind.
const IDLE_LIMIT: Duration = Duration::from_secs(20);

pub struct Http1 {
    /// Whether the server is known to speak nothing newer.
    is_chosen: AtomicBool,
    admission: Admission,
    freed: Notify,
    /// The latest last, so that those which a burst has left over expire.
    idle: Mutex<Vec<(Instant, http::Connection)>>,
}

/// The right to use a connection.
struct Slot<'a> {
    permit: Option<Permit>,
    freed: &'a Notify,
}

impl Http1 {
    pub fn new(is_chosen: bool) -> Self {
        Self {
            is_chosen: is_chosen.into(),
            admission: Admission::new(MAX_CONNECTIONS),
            freed: Notify::new(),
            idle: Mutex::default(),
        }
    }

    pub fn is_chosen(&self) -> bool {
        self.is_chosen.load(Relaxed)
    }

    /// Keeps a connection for the next query.
    pub fn keep(&self, connection: http::Connection) {
        self.is_chosen.store(true, Relaxed);
        let mut idle = self.idle.lock();
        if idle.len() == MAX_CONNECTIONS {
            idle.remove(0);
        }
        idle.push((Instant::now(), connection));
    }

    pub async fn ask(
        &self,
        question: &Question,
        device: IpAddr,
        (handshaker, path): (&Handshaker, &dyn Connect),
        may_reuse: bool,
    ) -> Result<Answer, Error> {
        let _slot = self.slot(device).await;
        let mut idle = may_reuse.then(|| self.idle.lock().pop()).flatten();
        loop {
            let is_reused = idle.is_some();
            let mut connection = match idle.take() {
                Some((_, connection)) => connection,
                None => Box::pin(self.open(handshaker, path)).await?,
            };
            let request = handshaker.request(question, Version::HTTP_11)?;
            let outcome = match connection.send(request, u16::MAX.into()).await {
                Ok(response) if response.status() == StatusCode::OK => {
                    Answer::parse(question, 0, response.body()).map_err(Error::from)
                }
                Ok(response) => Err(http::Error::Status(response.status()).into()),
                // The server had closed it.
                Err(_) if is_reused => continue,
                Err(error) => Err(error.into()),
            };
            if let Ok(_) | Err(Error::Answer(BadAnswer::Failure(_))) = outcome {
                self.keep(connection);
            }
            return outcome;
        }
    }

    pub fn sweep(&self) {
        let mut idle = self.idle.lock();
        idle.retain(|(since, _)| since.elapsed() < IDLE_LIMIT);
    }

    async fn slot(&self, device: IpAddr) -> Slot<'_> {
        loop {
            let was_freed = self.freed.notified();
            if let permit @ Some(_) = self.admission.admit(device) {
                let freed = &self.freed;
                return Slot { permit, freed };
            }
            was_freed.await;
        }
    }

    async fn open(
        &self,
        handshaker: &Handshaker,
        path: &dyn Connect,
    ) -> Result<http::Connection, Error> {
        let (stream, is_http2) = handshaker.open(path).await?;
        if is_http2 {
            self.is_chosen.store(false, Relaxed);
            return Err(io::Error::other("it has changed to HTTP/2").into());
        }
        Ok(http::Connection::open(stream).await?)
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.permit = None;
        self.freed.notify_waiters();
    }
}
