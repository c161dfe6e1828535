//! Places queries on a server's connections, so that an unanswered name holds up no other.
//!
//! One connection is enough for a quiet home. But many servers answer a connection's queries in
//! order, and a connection can die unnoticed. So new queries avoid one that has stalled, and those
//! caught in it are sent again on another. A busy device gets connections of its own.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::connection::{Behaviour, Connection, Exchange, RETRY_AFTER};
use super::error::Error;
use super::handshake::Handshaker;
use super::http1::Http1;
use super::path::Connect;
use crate::config::{Protocol, Remote};
use crate::dns::message::{Answer, Question};
use crate::net::race;

const MAX_CONNECTIONS: usize = 32;
const MAX_PER_DEVICE: usize = 12;
/// Below the 100 streams that HTTP/2 servers commonly allow.
const MAX_LOAD: usize = 96;
/// Up to this load, a connection takes queries of devices that have none of their own.
const MAX_SHARED_LOAD: usize = 32;
/// How many connections may hold the same query.
const MAX_COPIES: usize = 6;
const IDLE_LIMIT: Duration = Duration::from_secs(30);

pub struct Streams {
    handshaker: Handshaker,
    connections: Mutex<Vec<Arc<Connection>>>,
    behaviour: Arc<Mutex<Behaviour>>,
    http1: Http1,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Placement {
    /// It is on no connection, so even a bad one is better than none.
    First,
    /// It is held up on another connection.
    Again,
    /// It may itself be what holds up another connection, so it must not share this one.
    Alone,
}

impl Streams {
    pub fn new(remote: Arc<Remote>) -> Self {
        Self {
            http1: Http1::new(remote.protocol == Protocol::Http),
            handshaker: Handshaker::new(remote),
            connections: Mutex::default(),
            behaviour: Arc::default(),
        }
    }

    /// The caller limits the time.
    pub async fn ask(
        &self,
        question: &Question,
        device: IpAddr,
        path: &dyn Connect,
    ) -> Result<Answer, Error> {
        if !self.http1.is_chosen() {
            match self.ask_multiplexed(question, device, path).await {
                Err(_) if self.http1.is_chosen() => {}
                outcome => return outcome,
            }
        }
        let asked = race(2, RETRY_AFTER, |attempt| {
            Box::pin(async move {
                let opener = (&self.handshaker, path);
                match self.http1.ask(question, device, opener, attempt == 0).await {
                    // The server has spoken, so asking again is pointless.
                    refused @ Err(Error::Answer(_)) => Ok(refused),
                    outcome => outcome.map(Ok),
                }
            })
        });
        let no_attempt = || std::io::Error::other("no attempt was made");
        asked.await.ok_or_else(no_attempt)??.1
    }

    pub fn sweep(&self) {
        self.http1.sweep();
        let is_used =
            |it: &Connection| it.last_answer().is_some_and(|at| at.elapsed() < IDLE_LIMIT);
        (self.connections.lock()).retain(|it| it.load() > 0 || is_used(it));
    }

    async fn ask_multiplexed(
        &self,
        question: &Question,
        device: IpAddr,
        path: &dyn Connect,
    ) -> Result<Answer, Error> {
        let started = Instant::now();
        let mut running = FuturesUnordered::new();
        let mut latest: Option<(Arc<Connection>, u16)> = None;
        let (mut has_failed, mut was_first_in_line) = (false, false);
        loop {
            let (patience, is_concurrent) = {
                let behaviour = self.behaviour.lock();
                (behaviour.patience(), behaviour.is_concurrent)
            };
            let placement = match &latest {
                None => Some(Placement::First),
                Some(_) if running.is_empty() => Some(Placement::First),
                Some((it, _)) if running.len() >= MAX_COPIES || !it.is_stalled(patience) => None,
                Some((it, id)) => match it.place_of(*id) {
                    Some(1..) => Some(Placement::Again),
                    Some(0) if !was_first_in_line && started.elapsed() >= RETRY_AFTER => {
                        was_first_in_line = true;
                        Some(if is_concurrent {
                            Placement::Again
                        } else {
                            Placement::Alone
                        })
                    }
                    _ => None,
                },
            };
            if let Some(exchange) = placement.and_then(|it| self.place(question, device, it)) {
                let connection = exchange.connection.clone();
                latest = Some((connection.clone(), exchange.id));
                let outcome = exchange.finish(question, (&self.handshaker, path), &self.http1);
                running.push(async move { (outcome.await, connection) });
            }
            match timeout(patience / 4, running.next()).await {
                Ok(Some((outcome @ (Ok(_) | Err(Error::Answer(_))), _))) => return outcome,
                Ok(Some((Err(error), connection))) => {
                    // Servers close connections that are idle, or that have served enough.
                    let had_served = connection.is_closed() && connection.last_answer().is_some();
                    let is_final = !had_served && std::mem::replace(&mut has_failed, true);
                    if self.http1.is_chosen() || (is_final && running.is_empty()) {
                        return Err(error);
                    }
                }
                Ok(None) | Err(_) => {}
            }
        }
    }

    /// Never `None` for [`Placement::First`].
    fn place(&self, question: &Question, device: IpAddr, placement: Placement) -> Option<Exchange> {
        let (patience, answers_once) = {
            let behaviour = self.behaviour.lock();
            (behaviour.patience(), behaviour.answers_once)
        };
        let mut connections = self.connections.lock();
        connections.retain(|it| !it.is_closed() && (it.load() > 0 || !it.is_stalled(patience)));
        let own = || connections.iter().filter(|it| it.owner == device);
        let may_share = placement == Placement::First && own().next().is_none();
        let suitable = connections.iter().find(|it| {
            let limit = match placement {
                _ if it.owner != device && !may_share => 0,
                _ if answers_once => 1,
                _ if it.owner != device => MAX_SHARED_LOAD,
                Placement::Alone => 1,
                Placement::First | Placement::Again => MAX_LOAD,
            };
            it.load() < limit && !it.is_stalled(patience)
        });
        let has_room = connections.len() < MAX_CONNECTIONS && own().count() < MAX_PER_DEVICE;
        let connection = match suitable {
            Some(connection) => connection.clone(),
            None if has_room => {
                let connection = Connection::new(device, self.behaviour.clone());
                connections.push(connection.clone());
                connection
            }
            None if placement == Placement::First => {
                let by_load = |it: &&Arc<Connection>| (it.owner != device, it.load());
                connections.iter().min_by_key(by_load)?.clone()
            }
            None => return None,
        };
        let is_framed = !self.handshaker.remote.protocol.is_http();
        Some(connection.start(is_framed.then_some(question), placement == Placement::Alone))
    }
}
