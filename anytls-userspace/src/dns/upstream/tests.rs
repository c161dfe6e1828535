//! Queries on connections, over a simulated path and on a paused clock.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use domain::base::iana::Rtype;
use futures_util::future::join_all;
use http_body_util::{BodyExt, Collected, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::PrivateKeyDer;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_rustls::TlsAcceptor;

use super::TIME_LIMIT;
use super::path::Connect;
use super::streams::Streams;
use crate::config::{Protocol, Remote};
use crate::dns::framing::{framed, read_framed};
use crate::dns::message::{Answer, Carrier, Query, Question, Record};
use crate::net::http::Io;
use crate::net::{BoxFuture, tls};

const ROUND_TRIP: Duration = Duration::from_millis(250);
const ADDRESS: [u8; 4] = [203, 0, 113, 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// Answers a connection's queries one after another, as dnsmasq does.
    InOrderTcp,
    /// Closes each connection after one answer.
    OneShotTcp,
    Tcp,
    Tls,
    Http1,
    /// Refuses any other version.
    Http2,
}

/// A server that never answers names that start with `dead`.
struct Server {
    kind: Kind,
    tls: TlsAcceptor,
    connections: AtomicUsize,
    /// The connections with a lower number lose all that is sent on them.
    cut_below: Arc<AtomicUsize>,
    streams: Streams,
}

impl Server {
    fn new(kind: Kind) -> Self {
        let issued = rcgen::generate_simple_self_signed(["dns.test".to_owned()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(issued.signing_key.serialize_der().into());
        let mut provider = tls::provider();
        // Given the choice, a rustls server asks for a second hello with P-384.
        provider.kx_groups.truncate(1);
        let builder = rustls::ServerConfig::builder_with_provider(Arc::new(provider));
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let builder = builder.with_no_client_auth();
        let mut tls = (builder.with_single_cert(vec![issued.cert.der().clone()], key)).unwrap();
        let (protocol, alpn): (_, &[&str]) = match kind {
            Kind::InOrderTcp | Kind::OneShotTcp | Kind::Tcp => (Protocol::Tcp, &[]),
            Kind::Tls => (Protocol::Tls, &[]),
            Kind::Http1 => (Protocol::Https, &["http/1.1"]),
            Kind::Http2 => (Protocol::Https, &["h2"]),
        };
        tls.alpn_protocols = alpn.iter().map(|it| it.as_bytes().to_vec()).collect();
        let remote = Remote {
            path: "/dns-query".into(),
            verify: false,
            ..Remote::new(protocol, "dns.test", 443)
        };
        Self {
            kind,
            tls: Arc::new(tls).into(),
            connections: AtomicUsize::new(0),
            cut_below: Arc::default(),
            streams: Streams::new(remote.into()),
        }
    }

    /// How long the answer took, if one came.
    async fn ask(&self, name: String, device: u8) -> Option<Duration> {
        let (question, start) = (Question::new(&name, Rtype::A).unwrap(), Instant::now());
        let asked = self
            .streams
            .ask(&question, [192, 0, 2, device].into(), self);
        let answer = timeout(TIME_LIMIT, asked).await.ok()?.ok()?;
        assert_eq!(*answer.addresses, [IpAddr::from(ADDRESS)]);
        Some(start.elapsed())
    }

    /// Asks for `count` names, one every `gap`. Returns the longest wait, if all were answered.
    async fn ask_many(
        &self,
        zone: &str,
        device: u8,
        count: u32,
        gap: Duration,
    ) -> Option<Duration> {
        let asked = (0..count).map(|index| async move {
            sleep(gap * index).await;
            self.ask(format!("{zone}{index}.test"), device).await
        });
        let times: Option<Vec<_>> = join_all(asked).await.into_iter().collect();
        times?.into_iter().max()
    }
}

impl Connect for Server {
    fn connect<'a>(&'a self, _: &'a Remote) -> BoxFuture<'a, io::Result<Box<dyn Io>>> {
        Box::pin(async move {
            let number = self.connections.fetch_add(1, Relaxed);
            sleep(ROUND_TRIP).await;
            let [(client, near), (far, server)] = [(); 2].map(|()| tokio::io::duplex(1 << 16));
            let [near, far] = [near, far].map(tokio::io::split);
            for (from, to) in [(near.0, far.1), (far.0, near.1)] {
                let cut_below = self.cut_below.clone();
                tokio::spawn(delay(from, to, move || number < cut_below.load(Relaxed)));
            }
            tokio::spawn(serve(self.kind, self.tls.clone(), server));
            Ok(Box::new(client) as Box<dyn Io>)
        })
    }
}

async fn delay(
    mut from: ReadHalf<DuplexStream>,
    mut to: WriteHalf<DuplexStream>,
    is_cut: impl Fn() -> bool,
) -> io::Result<()> {
    let (sender, mut in_flight) = mpsc::unbounded_channel::<(Instant, Vec<u8>)>();
    tokio::spawn(async move {
        while let Some((due, bytes)) = in_flight.recv().await {
            sleep_until(due).await;
            to.write_all(&bytes).await?;
        }
        to.shutdown().await
    });
    let mut space = vec![0; 4096];
    while let length @ 1.. = from.read(&mut space).await? {
        if !is_cut() {
            let _ = sender.send((Instant::now() + ROUND_TRIP / 2, space[..length].to_vec()));
        }
    }
    Ok(())
}

async fn serve(kind: Kind, tls: TlsAcceptor, stream: DuplexStream) -> io::Result<()> {
    let mut stream: Box<dyn Io> = match kind {
        Kind::Tls | Kind::Http1 | Kind::Http2 => Box::new(tls.accept(stream).await?),
        _ => Box::new(stream),
    };
    let service = hyper::service::service_fn(|request: Request<Incoming>| async move {
        assert_eq!(request.uri().path(), "/dns-query");
        let body = request.collect().await.map(Collected::to_bytes);
        let Some(reply) = body.ok().and_then(|query| reply_to(&query)) else {
            return pending().await;
        };
        Ok::<_, Infallible>(Response::new(Full::new(Bytes::from(reply))))
    });
    let served = match kind {
        Kind::Http1 => {
            http1::Builder::new()
                .serve_connection(TokioIo::new(stream), service)
                .await
        }
        Kind::Http2 => {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.max_concurrent_streams(100);
            builder
                .serve_connection(TokioIo::new(stream), service)
                .await
        }
        _ => loop {
            match reply_to(&read_framed(&mut stream, u16::MAX).await?) {
                Some(reply) => stream.write_all(&framed(&reply)).await?,
                None if kind == Kind::InOrderTcp => pending().await,
                None => {}
            }
            stream.flush().await?;
            if kind == Kind::OneShotTcp {
                return Ok(());
            }
        },
    };
    served.map_err(io::Error::other)
}

fn reply_to(query: &[u8]) -> Option<Vec<u8>> {
    let query = Query::parse(query).filter(|it| !it.question.name().starts_with("dead"))?;
    let record = Record::address(query.question.wire_name(), ADDRESS.into(), TIME_LIMIT);
    let answer = Answer::of(&query.question, vec![record]);
    Some(query.reply(&answer, Duration::ZERO, Carrier::Stream))
}

const KINDS: [Kind; 5] = [
    Kind::InOrderTcp,
    Kind::Tcp,
    Kind::Tls,
    Kind::Http1,
    Kind::Http2,
];

#[tokio::test(start_paused = true)]
async fn three_hundred_queries_at_once_are_answered_within_six_round_trips() {
    for kind in KINDS {
        let server = Server::new(kind);
        let slowest = server.ask_many("a", 1, 300, Duration::ZERO).await;
        let connections = server.connections.load(Relaxed);
        println!("{kind:?}: {slowest:?} on {connections} connections");
        assert!(slowest.is_some_and(|it| it <= ROUND_TRIP * 6), "{kind:?}");
        assert!(kind == Kind::Http1 || connections <= 4, "{kind:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn quiet_devices_share_one_connection_until_it_is_idle() {
    for kind in KINDS {
        let server = Server::new(kind);
        server.ask("first.test".into(), 0).await.unwrap();
        for device in 1..10 {
            let took = server.ask("a.test".into(), device).await.unwrap();
            assert!(took < ROUND_TRIP * 2, "{kind:?}");
            server.streams.sweep();
        }
        assert_eq!(server.connections.load(Relaxed), 1, "{kind:?}");
        sleep(Duration::from_secs(31)).await;
        server.streams.sweep();
        server.ask("a.test".into(), 0).await.unwrap();
        assert_eq!(server.connections.load(Relaxed), 2, "{kind:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_unanswered_name_holds_up_no_other() {
    for kind in KINDS {
        let server = Server::new(kind);
        server.ask("first.test".into(), 1).await.unwrap();
        let gap = Duration::from_millis(100);
        let (dead, slowest) = tokio::join!(
            biased;
            server.ask("dead.test".into(), 1),
            server.ask_many("a", 1, 50, gap),
        );
        println!("{kind:?}: {slowest:?}");
        let round_trips = match kind {
            // The stall must first be noticed, and another connection opened.
            Kind::InOrderTcp => 6,
            Kind::Http1 => 4,
            _ => 2,
        };
        assert_eq!(dead, None);
        assert!(
            slowest.is_some_and(|it| it < ROUND_TRIP * round_trips),
            "{kind:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_device_that_floods_dead_names_costs_another_no_answer() {
    for kind in KINDS {
        let server = Server::new(kind);
        let (_, slowest) = tokio::join!(
            server.ask_many("dead", 1, 800, Duration::from_micros(2500)),
            server.ask_many("a", 2, 40, Duration::from_millis(100)),
        );
        println!("{kind:?}: {slowest:?}");
        assert!(slowest.is_some_and(|it| it < ROUND_TRIP * 8), "{kind:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_died_unnoticed_is_replaced() {
    for kind in KINDS {
        let server = Server::new(kind);
        server.ask("first.test".into(), 1).await.unwrap();
        server.cut_below.store(1, Relaxed);
        let slowest = server.ask_many("a", 1, 3, Duration::ZERO).await;
        assert!(
            slowest.is_some_and(|it| it <= ROUND_TRIP * 9),
            "{kind:?}: {slowest:?}"
        );
        let later = server.ask("later.test".into(), 1).await.unwrap();
        assert!(later < ROUND_TRIP * 2, "{kind:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_closes_after_each_answer_still_answers_a_burst() {
    let server = Server::new(Kind::OneShotTcp);
    let slowest = server.ask_many("a", 1, 30, Duration::ZERO).await;
    assert!(slowest.is_some());
}
