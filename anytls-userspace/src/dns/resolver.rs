//! The daemon's resolver, which lasts across reloads.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use domain::base::iana::Rcode;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tracing::{info, warn};

use super::aliases::Aliases;
use super::bootstrap::{Bootstrap, both_families};
use super::cache::Cache;
use super::coverage::{Arrivals, Blindness};
use super::inquiry::{Entrance, Inquiry};
use super::message::{Carrier, Query, Question};
use super::names;
use super::service::Service;
use super::upstream::Failure;
use crate::config::{Config, DnsPolicy, NameServer};
use crate::cores::sleep_about;
use crate::net::socket::SocketOptions;
use crate::net::{BoxFuture, DirectResolver, Resolver, SystemResolver};
use crate::outbound::Outbounds;
use crate::route::Asker;
use crate::stats::Total;

const SWEEP: Duration = Duration::from_secs(10);
const COVERAGE_PERIOD: Duration = Duration::from_secs(3);

pub struct Dns {
    bootstrap: Arc<Bootstrap>,
    outbounds: Arc<Outbounds>,
    /// `None` unless `dns.enable` is set.
    service: Mutex<Option<Arc<Service>>>,
    aliases: Aliases,
    totals: Totals,
    is_bypassed: AtomicBool,
}

/// What the daemon wants a name's addresses for.
#[derive(Clone, Copy)]
enum Purpose {
    Rules,
    DirectDial,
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
    /// The LAN has opened many flows, and no query has come.
    #[serde(default)]
    pub bypassed: bool,
}

impl Dns {
    pub fn new(config: &Config, bootstrap: Arc<Bootstrap>, outbounds: Arc<Outbounds>) -> Arc<Self> {
        let dns = Arc::new(Self {
            bootstrap,
            outbounds,
            aliases: Aliases::default(),
            service: Mutex::default(),
            totals: Totals::default(),
            is_bypassed: AtomicBool::new(false),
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
        *service = kept.or_else(|| {
            let (bootstrap, outbounds) = (self.bootstrap.clone(), self.outbounds.clone());
            Some(Service::new(wanted.clone()?, socket.clone(), bootstrap, outbounds).into())
        });
    }

    /// Whether queries from this LAN address to outside resolvers are ours to answer. Those of
    /// a server that we ask are not: they would go round for ever.
    pub fn intercepts(&self, client: IpAddr, server: IpAddr) -> bool {
        if self.is_router(client) {
            return self.intercepts_router(server);
        }
        let is_client =
            |it: &NameServer| matches!(it, NameServer::Remote(it) if it.ip() == Some(client));
        self.service().is_some_and(|service| {
            let config = &service.config;
            let by_policy = config.policies.iter().flat_map(DnsPolicy::servers);
            let mut servers = [&config.general, &config.direct, &config.fallback]
                .into_iter()
                .flatten()
                .chain(by_policy);
            !servers.any(is_client)
        })
    }

    /// Whether a flow from this address is the router's own, which `lan.router` has brought.
    pub fn is_router(&self, client: IpAddr) -> bool {
        self.service().is_some_and(|it| it.config.serves_router)
            && self.bootstrap.upstreams.host.view().is_own(client)
    }

    /// Whether a query that [`Self::intercepts`] is ours. The router's resolver knows best where
    /// its local names are to be found.
    pub fn takes(&self, client: IpAddr, query: &Query) -> bool {
        query.wants_recursion()
            && !(self.is_router(client) && names::is_local_name(&query.question.name()))
    }

    /// Not if we ask a resolver on the router, nor for a private server that is none of the WAN's:
    /// that one has a zone of its own.
    fn intercepts_router(&self, server: IpAddr) -> bool {
        let view = self.bootstrap.upstreams.host.view();
        let is_on_router = |it: &NameServer| {
            matches!(it, NameServer::Remote(it)
                if &*it.host == "localhost" || it.ip().is_some_and(|ip| view.is_own(ip)))
        };
        let asks_router = self.service().is_none_or(|service| {
            let config = &service.config;
            let lists = [&config.general, &config.direct, &config.fallback];
            lists.into_iter().flatten().any(is_on_router)
        });
        let is_wans = view.system_servers.iter().any(|it| it.ip() == Some(server));
        !asks_router && (is_wans || !view.needs_direct(server))
    }

    /// Whether an address is the host's own or on the LAN.
    pub fn is_inside(&self, address: IpAddr) -> bool {
        let view = self.bootstrap.upstreams.host.view();
        view.is_on_lan(address)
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
        asker: Option<&Asker<'_>>,
        entrance: Entrance,
        carrier: Carrier,
    ) -> Vec<u8> {
        if let Some(objection) = query.objection() {
            return objection;
        }
        let name = query.question.name();
        let is_loop_check = self.bootstrap.upstreams.loop_checks.catch(&name);
        let Some(service) = self.service().filter(|_| !is_loop_check) else {
            return query.failure();
        };
        self.totals.queries.add(1);
        let started = Instant::now();
        let inquiry = Inquiry::new(&service, &self.aliases, asker, entrance);
        match inquiry.answer(&query.question).await {
            Ok(dated) => {
                self.totals
                    .cache_hits
                    .add((dated.received < started).into());
                query.reply(&dated.answer, dated.age(), carrier)
            }
            Err(Failure::Rejected) => {
                self.totals.rejected.add(1);
                query.empty_reply(Rcode::NOERROR)
            }
            Err(failure) => {
                self.totals.failures.add(1);
                match failure {
                    Failure::Declined(Rcode::REFUSED) => query.empty_reply(Rcode::REFUSED),
                    _ => query.failure(),
                }
            }
        }
    }

    /// The real addresses of a name that a flow goes to, for the rules about addresses.
    pub async fn addresses(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        self.addresses_for(name, Purpose::Rules).await
    }

    /// Whether `hosts` gives the name its addresses, which no node could then find by itself.
    pub fn is_in_hosts(&self, name: &str) -> bool {
        self.bootstrap.host(&name.to_ascii_lowercase()).is_some()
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
            bypassed: self.is_bypassed.load(Relaxed),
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
            sleep_about(SWEEP).await;
            self.bootstrap.upstreams.sweep();
            self.aliases.sweep();
            if let Some(service) = self.service() {
                service.cache.lock().sweep();
            }
        }
    }

    /// Warns when the LAN's flows will have no names, for as long as the daemon runs.
    pub async fn watch_coverage(self: Arc<Self>, count_lan_flows: impl Fn() -> u64) {
        let (mut arrivals, mut reported) = (Arrivals::default(), None);
        loop {
            let found = self.blindness(&mut arrivals, &count_lan_flows);
            self.is_bypassed
                .store(found == Some(Blindness::NoQueries), Relaxed);
            match (std::mem::replace(&mut reported, found), found) {
                (before, Some(it)) if before != found => warn!("{it}; {}", it.remedy()),
                (Some(Blindness::NoQueries), None) => info!("the lack of DNS queries is over"),
                _ => {}
            }
            sleep_about(COVERAGE_PERIOD).await;
        }
    }

    fn blindness(
        &self,
        arrivals: &mut Arrivals,
        count_lan_flows: impl Fn() -> u64,
    ) -> Option<Blindness> {
        let service = self.service();
        let queries = service.is_some().then(|| self.totals.queries.get());
        if arrivals.are_missing(queries, count_lan_flows) {
            return Some(Blindness::NoQueries);
        }
        let config = service.as_ref().map(|it| &it.config);
        Blindness::expected(config, &self.bootstrap.router.rule_set())
    }

    fn service(&self) -> Option<Arc<Service>> {
        self.service.lock().clone()
    }

    async fn addresses_for(&self, name: &str, purpose: Purpose) -> io::Result<Vec<IpAddr>> {
        let find = |name: String| async move {
            let Some(service) = self.service().filter(|_| name != "localhost") else {
                return SystemResolver
                    .resolve(&name, &SocketOptions::default())
                    .await;
            };
            let inquiry = Inquiry::new(&service, &self.aliases, None, Entrance::Intercepted);
            let (inquiry, name) = (&inquiry, &name);
            let ask = |question: Question| async move {
                let dated = match purpose {
                    Purpose::Rules => Box::pin(inquiry.real_addresses(&question)).await,
                    Purpose::DirectDial => Box::pin(inquiry.direct(&question, name)).await,
                };
                Ok(dated?.answer.addresses.to_vec())
            };
            both_families(name, ask).await
        };
        self.bootstrap.hosts_or(name, find).await
    }
}

impl DirectResolver for Dns {
    fn resolve<'a>(&'a self, name: &'a str) -> BoxFuture<'a, io::Result<Vec<IpAddr>>> {
        Box::pin(self.addresses_for(name, Purpose::DirectDial))
    }
}
