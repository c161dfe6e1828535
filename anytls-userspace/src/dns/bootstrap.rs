//! Looks up the names that the tunnel and the other DNS servers depend on, using neither.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use domain::base::iana::Rtype;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::TIME_LIMIT;
use super::message::Question;
use super::upstream::{AskOptions, Failure, Upstreams};
use crate::config::{self, Config, NameServer, Target};
use crate::net::socket::SocketOptions;
use crate::net::{BoxFuture, DirectResolver, Resolver, SystemResolver};

/// How long a name that went to the system's resolver is expected back.
const RETURN_TIME: Duration = Duration::from_secs(10);
/// How long addresses of one family wait for the other's, which some servers never answer.
const OTHER_FAMILY: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct Bootstrap {
    pub(super) upstreams: Upstreams,
    config: Mutex<Arc<config::Dns>>,
    /// The system's resolver may forward to us, and these must not then wait for the tunnel.
    with_system: Mutex<HashMap<String, Instant>>,
}

/// Looks up the names of DNS servers.
pub(super) struct ServerNames<'a>(pub &'a Bootstrap, pub &'a SocketOptions);

impl Bootstrap {
    pub fn new(config: &Config) -> Arc<Self> {
        let bootstrap = Arc::<Self>::default();
        bootstrap.apply(config);
        bootstrap
    }

    pub(super) fn apply(&self, config: &Config) {
        *self.config.lock() = config.dns.clone().into();
        let lan = config.lan.iter().flat_map(|lan| lan.interfaces.clone());
        self.upstreams.host.set_lan(lan.collect());
    }

    /// Whether a query for `name` may be one of our own.
    pub(super) fn expects(&self, name: &str) -> bool {
        let with_system = self.with_system.lock();
        with_system
            .get(name)
            .is_some_and(|it| it.elapsed() < RETURN_TIME)
    }

    /// Servers that need no lookup and, if asked directly, no tunnel.
    pub(super) fn independent_servers(&self) -> Vec<NameServer> {
        let config = self.config.lock().clone();
        if !config.bootstrap.is_empty() {
            return config.bootstrap.clone();
        }
        let direct = config
            .service
            .iter()
            .flat_map(config::DnsService::for_direct);
        let addressed =
            direct.filter(|it| matches!(it, NameServer::Remote(it) if it.ip().is_some()));
        addressed.cloned().chain([NameServer::System]).collect()
    }

    async fn look_up(
        &self,
        name: &str,
        servers: &[NameServer],
        socket: &SocketOptions,
    ) -> io::Result<Vec<IpAddr>> {
        if servers.is_empty() || name == "localhost" {
            self.expect(name);
            return SystemResolver.resolve(name, socket).await;
        }
        let means = AskOptions {
            socket,
            hosts: &ServerNames(self, socket),
            outbounds: None,
        };
        let ask = |question: Question| async move {
            let asked = self
                .upstreams
                .ask(&question, servers, &Target::Direct, means);
            let answer = timeout(TIME_LIMIT, asked).await;
            let answer = answer.map_err(|_| Failure::Broken("no DNS server answered".into()));
            Ok(answer??.addresses.into())
        };
        both_families(name, ask).await
    }

    fn expect(&self, name: &str) {
        let mut with_system = self.with_system.lock();
        with_system.retain(|_, since| since.elapsed() < RETURN_TIME);
        let name = name.trim_end_matches('.').to_ascii_lowercase();
        with_system.insert(name, Instant::now());
    }
}

impl Resolver for Bootstrap {
    fn resolve<'a>(
        &'a self,
        host: &'a str,
        socket: &'a SocketOptions,
    ) -> BoxFuture<'a, io::Result<Vec<IpAddr>>> {
        Box::pin(async move {
            let config = self.config.lock().clone();
            let own = Some(&config.for_nodes).filter(|servers| !servers.is_empty());
            self.look_up(host, own.unwrap_or(&config.bootstrap), socket)
                .await
        })
    }
}

impl DirectResolver for ServerNames<'_> {
    fn resolve<'a>(&'a self, name: &'a str) -> BoxFuture<'a, io::Result<Vec<IpAddr>>> {
        let Self(bootstrap, socket) = self;
        Box::pin(async move {
            let config = bootstrap.config.lock().clone();
            bootstrap.look_up(name, &config.bootstrap, socket).await
        })
    }
}

/// A name's addresses, IPv4 first. Finding none is an error.
pub(super) async fn both_families<F>(
    name: &str,
    ask: impl Fn(Question) -> F,
) -> io::Result<Vec<IpAddr>>
where
    F: Future<Output = Result<Vec<IpAddr>, Failure>>,
{
    let start = |kind| {
        let question = Question::new(name, kind).ok_or(io::ErrorKind::InvalidInput);
        question.map(&ask)
    };
    let (mut v4, mut v6) = (pin!(start(Rtype::A)?), pin!(start(Rtype::AAAA)?));
    let (first, other) = tokio::select! {
        first = &mut v4 => (first, v6),
        first = &mut v6 => (first, v4),
    };
    let mut found = match first {
        Ok(mut found) if !found.is_empty() => {
            if let Ok(Ok(more)) = timeout(OTHER_FAMILY, other).await {
                found.extend(more);
            }
            found
        }
        first => match other.await {
            Ok(found) if !found.is_empty() => found,
            second => {
                let cause = first.and(second).err().map(io::Error::other);
                return Err(cause.unwrap_or_else(|| io::Error::other("the name has no address")));
            }
        },
    };
    found.sort_by_key(IpAddr::is_ipv6);
    Ok(found)
}
