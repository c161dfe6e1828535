//! One TCP, TLS or HTTP/2 connection, which carries many queries at once.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::client::conn::http2::{self, SendRequest};
use hyper::{StatusCode, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::sync::{Notify, OnceCell, oneshot};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::error::Error;
use super::handshake::Handshaker;
use super::http1::Http1;
use super::path::Connect;
use crate::dns::framing::{framed, read_framed};
use crate::dns::message::{Answer, Question};
use crate::net::http::{self, Io};

/// How long an unanswered query waits before it is sent again, alongside.
pub const RETRY_AFTER: Duration = Duration::from_secs(1);
/// Added to twice the best round trip, for the time that a server needs to look a name up.
const SLACK: Duration = Duration::from_millis(150);
const FIRST_PATIENCE: Duration = Duration::from_millis(600);
/// A connection is given up when this many queries are unanswered, or this many bytes unsent.
const MAX_QUEUED: usize = 4096;
const MAX_UNSENT_BYTES: usize = 256 * 1024;
const HTTP2_WINDOW: u32 = 256 * 1024;

/// What a server's connections have shown of it.
#[derive(Default)]
pub struct Behaviour {
    /// Whether it answers out of order, so that a slow name holds up no other.
    pub is_concurrent: bool,
    /// Whether it closes each connection after one answer.
    pub answers_once: bool,
    fastest: Option<Duration>,
}

pub struct Connection {
    /// The device whose query opened it.
    pub owner: IpAddr,
    /// Opened by the first query that waits for it, or by the next if that one gives up.
    transport: OnceCell<Result<Transport, String>>,
    shared: Arc<Shared>,
}

enum Transport {
    Framed {
        _driver: AbortOnDropHandle<()>,
    },
    Http2 {
        sender: SendRequest<Full<Bytes>>,
        _driver: AbortOnDropHandle<()>,
    },
}

struct Shared {
    state: Mutex<State>,
    has_unsent: Notify,
    behaviour: Arc<Mutex<Behaviour>>,
}

#[derive(Default)]
struct State {
    opened: Option<Instant>,
    answered: Option<Instant>,
    has_answered_twice: bool,
    /// Why it has closed.
    closed: Option<String>,
    next_id: u16,
    waiting: HashMap<u16, oneshot::Sender<Vec<u8>>>,
    /// The queries sent after the last one that was answered, even if nobody waits for them.
    queue: VecDeque<Queued>,
    unsent: Vec<u8>,
}

struct Queued {
    id: u16,
    since: Instant,
    /// Whether it has already held up another connection.
    is_slow: bool,
}

/// One query on a connection.
pub struct Exchange {
    pub connection: Arc<Connection>,
    pub id: u16,
    reply: oneshot::Receiver<Vec<u8>>,
}

impl Behaviour {
    /// How long a connection may answer nothing before its queries are sent on another.
    pub fn patience(&self) -> Duration {
        match self.fastest {
            _ if self.is_concurrent => RETRY_AFTER,
            Some(fastest) => (fastest * 2 + SLACK).min(RETRY_AFTER),
            None => FIRST_PATIENCE,
        }
    }
}

impl Connection {
    pub fn new(owner: IpAddr, behaviour: Arc<Mutex<Behaviour>>) -> Arc<Self> {
        Arc::new(Self {
            owner,
            transport: OnceCell::new(),
            shared: Arc::new(Shared {
                state: Mutex::default(),
                has_unsent: Notify::new(),
                behaviour,
            }),
        })
    }

    /// `framed_question` is `None` over HTTP, where the exchange itself sends it.
    pub fn start(self: &Arc<Self>, framed_question: Option<&Question>, is_slow: bool) -> Exchange {
        let (sender, reply) = oneshot::channel();
        let mut state = self.shared.state.lock();
        let id = state.next_id;
        state.next_id = id.wrapping_add(1);
        if state.queue.len() >= MAX_QUEUED || state.unsent.len() >= MAX_UNSENT_BYTES {
            state.close("the server has stopped answering".into());
        }
        if state.closed.is_none() {
            let since = Instant::now();
            state.queue.push_back(Queued { id, since, is_slow });
            state.waiting.insert(id, sender);
            if let Some(question) = framed_question {
                state.unsent.extend(framed(&question.encode(id)));
                self.shared.has_unsent.notify_one();
            }
        }
        Exchange {
            connection: self.clone(),
            id,
            reply,
        }
    }

    /// How many queries wait for their answers.
    pub fn load(&self) -> usize {
        self.shared.state.lock().waiting.len()
    }

    /// Whether a query is overdue, and none that came after it has been answered.
    pub fn is_stalled(&self, patience: Duration) -> bool {
        let state = self.shared.state.lock();
        state.queue.front().is_some_and(|first| {
            let is_overdue = match state.opened {
                Some(opened) => first.since.max(opened).elapsed() >= patience,
                None => first.since.elapsed() >= RETRY_AFTER,
            };
            is_overdue || first.is_slow
        })
    }

    /// How many unanswered queries are ahead of this one; `None` if a later one was answered.
    pub fn place_of(&self, id: u16) -> Option<usize> {
        self.shared.state.lock().place_of(id)
    }

    pub fn is_closed(&self) -> bool {
        self.shared.state.lock().closed.is_some()
    }

    pub fn last_answer(&self) -> Option<Instant> {
        self.shared.state.lock().answered
    }

    async fn open(
        &self,
        (handshaker, path): (&Handshaker, &dyn Connect),
        http1: &Http1,
    ) -> Result<Transport, Error> {
        let (stream, is_http2) = handshaker.open(path).await?;
        let shared = self.shared.clone();
        shared.state.lock().opened = Some(Instant::now());
        if !handshaker.remote.protocol.is_http() {
            let driver = tokio::spawn(async move {
                let Err(cause) = shared.drive(stream).await;
                let mut state = shared.state.lock();
                if state.answered.is_some() && !state.waiting.is_empty() {
                    shared.behaviour.lock().answers_once = !state.has_answered_twice;
                }
                state.close(cause.to_string());
            });
            return Ok(Transport::Framed {
                _driver: AbortOnDropHandle::new(driver),
            });
        }
        if !is_http2 {
            http1.keep(http::Connection::open(stream).await?);
            return Err(io::Error::other("it has no HTTP/2").into());
        }
        shared.behaviour.lock().is_concurrent = true;
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.initial_connection_window_size(HTTP2_WINDOW);
        builder.initial_stream_window_size(u32::from(u16::MAX));
        let handshake = builder.handshake(TokioIo::new(stream)).await;
        let (sender, driver) = handshake.map_err(http::Error::from)?;
        let driver = tokio::spawn(async move {
            let _ = driver.await;
            shared
                .state
                .lock()
                .close("it has closed the connection".into());
        });
        Ok(Transport::Http2 {
            sender,
            _driver: AbortOnDropHandle::new(driver),
        })
    }
}

impl Exchange {
    pub async fn finish(
        mut self,
        question: &Question,
        opener: (&Handshaker, &dyn Connect),
        http1: &Http1,
    ) -> Result<Answer, Error> {
        let connection = &*self.connection;
        let open = || async {
            let outcome = Box::pin(connection.open(opener, http1)).await;
            outcome.map_err(|error| error.to_string())
        };
        match connection.transport.get_or_init(open).await {
            Err(cause) => connection.shared.state.lock().close(cause.clone()),
            Ok(Transport::Framed { .. }) => {
                if let Ok(reply) = (&mut self.reply).await {
                    return Ok(Answer::parse(question, self.id, &reply)?);
                }
            }
            Ok(Transport::Http2 { sender, .. }) => {
                let reply = Box::pin(post(sender.clone(), question, opener.0)).await;
                if reply.is_ok() {
                    connection.shared.note_answer(self.id);
                } else if sender.is_closed() {
                    let cause = "it has closed the connection".into();
                    connection.shared.state.lock().close(cause);
                }
                return Ok(Answer::parse(question, 0, &reply?)?);
            }
        }
        let cause = connection.shared.state.lock().closed.clone();
        Err(io::Error::other(cause.unwrap_or_default()).into())
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.connection.shared.state.lock().waiting.remove(&self.id);
    }
}

impl Shared {
    /// Writes queries and hands out answers, until the connection fails.
    async fn drive(&self, stream: Box<dyn Io>) -> io::Result<std::convert::Infallible> {
        let (reader, mut writer) = tokio::io::split(stream);
        let mut reader = BufReader::with_capacity(2048, reader);
        let read = async {
            loop {
                let reply = read_framed(&mut reader, u16::MAX).await?;
                let id = reply.first_chunk().copied().map(u16::from_be_bytes);
                if let Some(waiter) = id.and_then(|id| self.note_answer(id)) {
                    let _ = waiter.send(reply);
                }
            }
        };
        let write = async {
            loop {
                let unsent = std::mem::take(&mut self.state.lock().unsent);
                writer.write_all(&unsent).await?;
                writer.flush().await?;
                self.has_unsent.notified().await;
            }
        };
        tokio::select! {
            biased;
            failed = read => failed,
            failed = write => failed,
        }
    }

    fn note_answer(&self, id: u16) -> Option<oneshot::Sender<Vec<u8>>> {
        let mut state = self.state.lock();
        if state.answered.replace(Instant::now()).is_some() {
            state.has_answered_twice = true;
            self.behaviour.lock().answers_once = false;
        }
        if let Some(place) = state.place_of(id) {
            let since = state.queue[place].since;
            let took = state.opened.map_or(since, |it| it.max(since)).elapsed();
            state.queue.drain(..=place);
            let mut behaviour = self.behaviour.lock();
            behaviour.is_concurrent |= place > 0;
            behaviour.fastest = Some(behaviour.fastest.map_or(took, |it| it.min(took)));
        }
        state.waiting.remove(&id)
    }
}

impl State {
    fn place_of(&self, id: u16) -> Option<usize> {
        // Ids are given in order.
        let place = usize::from(id.wrapping_sub(self.queue.front()?.id));
        (place < self.queue.len()).then_some(place)
    }

    fn close(&mut self, cause: String) {
        self.closed.get_or_insert(cause);
        self.waiting.clear();
    }
}

async fn post(
    mut sender: SendRequest<Full<Bytes>>,
    question: &Question,
    handshaker: &Handshaker,
) -> Result<Vec<u8>, Error> {
    let request = handshaker.request(question, Version::HTTP_2)?;
    let response = sender.send_request(request.map(Full::new)).await;
    let response = response.map_err(http::Error::from)?;
    if response.status() != StatusCode::OK {
        return Err(http::Error::Status(response.status()).into());
    }
    Ok(http::read_body(response.into_body(), u16::MAX.into()).await?)
}
