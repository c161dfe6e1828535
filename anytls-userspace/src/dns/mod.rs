//! Answers DNS queries, each through the exit that the rules give its name. See `docs/dns.md`.

mod bootstrap;
mod cache;
#[cfg(any(test, fuzzing))]
pub mod checks;
mod host;
mod loops;
mod merge;
mod message;
mod names;
mod service;
#[cfg(test)]
mod tests;
mod upstream;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use domain::base::iana::{Rcode, Rtype};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::{debug, warn};

pub use bootstrap::Bootstrap;
pub use message::{Carrier, Query, refusal};
pub use upstream::{framed, read_framed};

use self::cache::{Cache, Dated, Key, Scope};
use self::message::{Answer, Question};
use self::service::Service;
use self::upstream::Failure;
use crate::config::{Config, DnsPolicy, NameServer, Target};
use crate::net::socket::SocketOptions;
use crate::net::{BoxFuture, DirectResolver, Resolver, SystemResolver};
use crate::outbound::Outbounds;
use crate::route::{Asker, Router};
use crate::stats::Total;

/// For a whole lookup. Clients give up after five seconds.
const TIME_LIMIT: Duration = Duration::from_secs(4);
const SWEEP: Duration = Duration::from_secs(10);

pub struct Dns {
    bootstrap: Arc<Bootstrap>,
    outbounds: Arc<Outbounds>,
    router: Arc<Router>,
    /// `None` unless `dns.enable` is set.
    service: Mutex<Option<Arc<Service>>>,
    totals: Totals,
}

/// How a query reached us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entrance {
    /// It was meant for an outside resolver.
    Intercepted,
    Listener,
}

#[derive(Default)]
struct Totals {
    queries: Total,
    cache_hits: Total,
    rejected: Total,
    failures: Total,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Report {
    pub queries: u64,
    pub cache_hits: u64,
    pub rejected: u64,
    pub failures: u64,
    pub cache_entries: usize,
    pub cache_limit: usize,
}

impl Dns {
    pub fn new(
        config: &Config,
        bootstrap: Arc<Bootstrap>,
        outbounds: Arc<Outbounds>,
        router: Arc<Router>,
    ) -> Arc<Self> {
        let dns = Arc::new(Self {
            bootstrap,
            outbounds,
            router,
            service: Mutex::default(),
            totals: Totals::default(),
        });
        dns.apply(config);
        dns
    }

    /// Keeps the cache unless the `dns` section has changed.
    pub fn apply(&self, config: &Config) {
        self.bootstrap.apply(config);
        let (wanted, socket) = (&config.dns.service, &config.defaults.socket);
        let mut service = self.service.lock();
        let kept = service.take();
        let kept = kept.filter(|it| Some(&it.config) == wanted.as_ref() && it.socket == *socket);
        *service = kept.or_else(|| Some(Service::new(wanted.clone()?, socket.clone()).into()));
    }

    /// Whether queries from this LAN address to outside resolvers are ours to answer. Those of
    /// a server that we ask are not: they would go round for ever.
    pub fn intercepts(&self, client: IpAddr) -> bool {
        let is_client =
            |it: &NameServer| matches!(it, NameServer::Remote(it) if it.ip() == Some(client));
        self.service().is_some_and(|service| {
            let config = &service.config;
            let by_policy = config.policies.iter().flat_map(DnsPolicy::servers);
            let mut servers =
                (config.for_direct().iter().chain(config.for_proxied())).chain(by_policy);
            !servers.any(is_client)
        })
    }

    /// Whether an address is the host's own or on the LAN.
    pub fn is_inside(&self, address: IpAddr) -> bool {
        let view = self.bootstrap.upstreams.host.view();
        view.is_inside(address)
    }

    /// Keeps a listener on a public address from serving the internet.
    pub fn serves(&self, client: IpAddr) -> bool {
        let view = self.bootstrap.upstreams.host.view();
        view.is_neighbour(client)
    }

    /// The reply to send. By the time that it exists, the kernel goes by it.
    pub async fn answer(
        &self,
        query: &Query,
        client: Option<&Asker<'_>>,
        entrance: Entrance,
        carrier: Carrier,
    ) -> Vec<u8> {
        if let Some(objection) = query.objection() {
            return objection;
        }
        let name = query.question.name();
        let is_probe = self.bootstrap.upstreams.probes.catch(&name);
        let Some(service) = self.service().filter(|_| !is_probe) else {
            return query.failure();
        };
        self.totals.queries.add(1);
        let (exit, scope) = match entrance {
            Entrance::Listener if self.bootstrap.expects(&name) => {
                (Target::Direct, Scope::Bootstrap)
            }
            Entrance::Intercepted if names::is_local_name(&name) => {
                (self.exit(&name, client), Scope::Router)
            }
            _ => (self.exit(&name, client), Scope::Usual),
        };
        let question = query.question.clone();
        let key = Key {
            question,
            exit,
            scope,
        };
        match self.settle(&service, &key, &name).await {
            Ok(dated) => {
                let age = dated.age();
                let Answer { addresses, ttl, .. } = &*dated.answer;
                self.router.learn(&name, addresses, ttl.saturating_sub(age));
                query.reply(&dated.answer, age, carrier)
            }
            Err(Failure::Declined(Rcode::REFUSED)) => query.empty_reply(Rcode::REFUSED),
            Err(_) => query.failure(),
        }
    }

    /// The addresses of a name that a proxy client has given, found as a query's would be.
    pub async fn addresses(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        self.addresses_through(name, self.exit(name, None)).await
    }

    pub fn report(&self) -> Option<Report> {
        let service = self.service()?;
        let cache = service.cache.lock();
        Some(Report {
            queries: self.totals.queries.get(),
            cache_hits: self.totals.cache_hits.get(),
            rejected: self.totals.rejected.get(),
            failures: self.totals.failures.get(),
            cache_entries: cache.len(),
            cache_limit: cache.limit(),
        })
    }

    pub fn flush_cache(&self) {
        if let Some(service) = self.service() {
            *service.cache.lock() = Cache::new(service.config.cache_size);
        }
    }

    /// Frees what has expired, for as long as the daemon runs.
    pub async fn tend(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SWEEP).await;
            self.bootstrap.upstreams.sweep();
            if let Some(service) = self.service() {
                service.cache.lock().sweep();
            }
        }
    }

    fn service(&self) -> Option<Arc<Service>> {
        self.service.lock().clone()
    }

    fn exit(&self, name: &str, client: Option<&Asker<'_>>) -> Target {
        let target = self
            .router
            .rule_set()
            .decide_name(name, client)
            .target
            .clone();
        self.outbounds.resolve(target)
    }

    async fn settle(&self, service: &Service, key: &Key, name: &str) -> Result<Dated, Failure> {
        let (kind, exit) = (key.question.kind(), key.exit.name());
        self.totals.rejected.add(key.exit.rejects().into());
        let outcome = if key.exit.rejects() || (kind == Rtype::AAAA && !service.config.ipv6) {
            Ok(Dated::now(Answer::empty(&key.question, Rcode::NOERROR)))
        } else {
            service.look_up(self, key, name).await
        };
        match &outcome {
            Ok(dated) => debug!("dns {name} {kind} via {exit}: {:?}", dated.answer.addresses),
            Err(failure) => {
                debug!("dns {name} {kind} via {exit}: {failure}");
                self.totals.failures.add(1);
                if let Failure::Broken(cause) = failure {
                    // Without the name, which is private and would defeat the log's folding.
                    warn!("DNS queries fail: {cause}");
                }
            }
        }
        outcome
    }

    async fn addresses_through(&self, name: &str, exit: Target) -> io::Result<Vec<IpAddr>> {
        let Some(service) = self.service().filter(|_| name != "localhost") else {
            return SystemResolver
                .resolve(name, &SocketOptions::default())
                .await;
        };
        let (service, exit) = (&service, &exit);
        let ask = |question: Question| async move {
            let name = question.name();
            let scope = if names::is_local_name(&name) {
                Scope::Router
            } else {
                Scope::Usual
            };
            let exit = exit.clone();
            let key = Key {
                question,
                exit,
                scope,
            };
            let dated = self.settle(service, &key, &name).await?;
            Ok(dated.answer.addresses.to_vec())
        };
        bootstrap::both_families(name, ask).await
    }
}

impl DirectResolver for Dns {
    fn resolve<'a>(&'a self, name: &'a str) -> BoxFuture<'a, io::Result<Vec<IpAddr>>> {
        Box::pin(self.addresses_through(name, Target::Direct))
    }
}
