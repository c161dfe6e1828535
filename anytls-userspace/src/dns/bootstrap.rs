//! Looks up the names that the tunnel and the other DNS servers depend on, using neither.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use domain::base::iana::Rtype;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::host;
use super::message::Question;
use super::upstream::{AskOptions, Failure, TIME_LIMIT, Upstreams};
use crate::config::{self, Config, Host, NameServer, Target};
use crate::net::socket::SocketOptions;
use crate::net::{BoxFuture, DirectResolver, Resolver, SystemResolver, race};
use crate::route::Router;

/// How long a name that we look up is expected to come back through a forwarder.
const RETURN_TIME: Duration = Duration::from_secs(10);
/// How long addresses of one family wait for the other's, which some servers never answer.
const OTHER_FAMILY: Duration = Duration::from_millis(400);
/// How long `nameserver` is asked about a node before `default-nameserver` is asked too.
const HEAD_START: Duration = Duration::from_millis(1500);
const SERVER_ADDRESS_TIME: Duration = Duration::from_mins(10);

pub struct Bootstrap {
    pub(super) upstreams: Upstreams,
    pub(super) router: Arc<Router>,
    config: Mutex<Arc<config::Dns>>,
    /// Whether the system's resolver may need a node, as `lan.router` proxies its encrypted queries.
    serves_router: AtomicBool,
    /// A resolver on the router may forward to us, and these must not then wait for the tunnel.
    expected: Mutex<HashMap<String, Instant>>,
    /// One address of each DNS server whose exit the rules choose.
    server_addresses: Mutex<HashMap<String, (IpAddr, Instant)>>,
}

/// Looks up the names of DNS servers.
pub(super) struct ServerNames<'a>(pub &'a Bootstrap, pub &'a SocketOptions);

impl Bootstrap {
    pub fn new(config: &Config, router: Arc<Router>) -> Arc<Self> {
        let bootstrap = Arc::new(Self {
            upstreams: Upstreams::default(),
            router,
            config: Mutex::default(),
            serves_router: AtomicBool::new(false),
            expected: Mutex::default(),
            server_addresses: Mutex::default(),
        });
        bootstrap.apply(config);
        bootstrap
    }

    pub(super) fn apply(&self, config: &Config) {
        *self.config.lock() = config.dns.clone().into();
        self.serves_router.store(config.serves_router(), Relaxed);
        self.server_addresses.lock().clear();
        let lan = config.lan.iter().flat_map(|lan| lan.interfaces.clone());
        self.upstreams.host.apply(host::Settings {
            lan: lan.collect(),
            reads_hosts_file: (config.dns.service.as_ref()).is_some_and(|it| it.use_system_hosts),
        });
    }

    /// What `hosts`, or else the system's file, says of a name in lower case. Never [`Host::Lan`].
    pub(super) fn host(&self, name: &str) -> Option<Host> {
        let listed = self.config.lock().hosts.get(name).cloned();
        let view = self.upstreams.host.view();
        let in_file = |name: &str| Some(Host::Addresses(view.listed_addresses(name)?.into()));
        match listed {
            Some(Host::Lan) => Some(Host::Addresses(view.lan_addresses().collect())),
            Some(Host::Alias(alias)) => in_file(&alias).or(Some(Host::Alias(alias))),
            Some(addresses) => Some(addresses),
            None => in_file(name),
        }
    }

    /// A name's addresses from `hosts`. Without any, `find` gets the name, or its alias.
    pub(super) async fn hosts_or<F>(
        &self,
        name: &str,
        find: impl FnOnce(String) -> F,
    ) -> io::Result<Vec<IpAddr>>
    where
        F: Future<Output = io::Result<Vec<IpAddr>>>,
    {
        let name = name.trim_end_matches('.').to_ascii_lowercase();
        match self.host(&name) {
            Some(Host::Addresses(addresses)) => Ok(addresses.into()),
            Some(Host::Alias(alias)) => find(alias.into()).await,
            _ => find(name).await,
        }
    }

    /// An address of a DNS server, for the rules to judge.
    pub(super) async fn server_address(
        &self,
        name: &str,
        socket: &SocketOptions,
    ) -> Option<IpAddr> {
        let known = self.server_addresses.lock().get(name).copied();
        if let Some((address, _)) = known.filter(|it| it.1.elapsed() < SERVER_ADDRESS_TIME) {
            return Some(address);
        }
        let names = ServerNames(self, socket);
        let found = timeout(HEAD_START, names.resolve(name)).await;
        let found = found.ok().and_then(|it| it.ok()?.first().copied());
        let address = found.or(known.map(|(address, _)| address))?;
        (self.server_addresses.lock()).insert(name.into(), (address, Instant::now()));
        Some(address)
    }

    /// Whether a query for `name` may be one of our own.
    pub(super) fn expects(&self, name: &str) -> bool {
        let expected = self.expected.lock();
        expected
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

    async fn look_up_node(&self, name: String, socket: &SocketOptions) -> io::Result<Vec<IpAddr>> {
        let lists = self.node_servers(&name);
        let start = |index: usize| Box::pin(self.look_up(&name, &lists[index], socket)) as _;
        let found = race(lists.len(), HEAD_START, start).await;
        Ok(found.ok_or(io::ErrorKind::NotFound)??.1)
    }

    /// The lists of servers to ask in turn. As in mihomo, a node's name goes to `nameserver` unless
    /// there are servers just for nodes.
    fn node_servers(&self, name: &str) -> Vec<Vec<NameServer>> {
        let (config, rule_set) = (self.config.lock().clone(), self.router.rule_set());
        let own = rule_set.node_servers(name).unwrap_or(&config.for_nodes);
        if !own.is_empty() {
            return vec![own.to_vec()];
        }
        let mut lists = vec![&config.bootstrap[..]];
        if let Some(service) = config.service.as_ref().filter(|it| it.is_enhanced) {
            lists.insert(0, rule_set.dns_servers(name).unwrap_or(&service.general));
        }
        lists.into_iter().map(<[NameServer]>::to_vec).collect()
    }

    /// With no `servers`, asks the system's resolver.
    async fn look_up(
        &self,
        name: &str,
        servers: &[NameServer],
        socket: &SocketOptions,
    ) -> io::Result<Vec<IpAddr>> {
        self.expect(name);
        if name == "localhost" || (servers.is_empty() && !self.serves_router.load(Relaxed)) {
            return SystemResolver.resolve(name, socket).await;
        }
        if !servers.is_empty() {
            return self.ask(name, servers, socket).await;
        }
        let found = race(2, HEAD_START, |attempt| {
            Box::pin(async move {
                if attempt > 0 {
                    return self.ask(name, &[NameServer::System], socket).await;
                }
                let found = SystemResolver.resolve(name, socket).await?;
                // The router's resolver may hold one that a client was given.
                if found.iter().any(|it| self.router.fake.contains(*it)) {
                    return Err(io::Error::other("the name has a fake address"));
                }
                Ok(found)
            })
        });
        Ok(found.await.ok_or(io::ErrorKind::NotFound)??.1)
    }

    async fn ask(
        &self,
        name: &str,
        servers: &[NameServer],
        socket: &SocketOptions,
    ) -> io::Result<Vec<IpAddr>> {
        let options = AskOptions {
            socket,
            server_names: &ServerNames(self, socket),
            outbounds: None,
            device: Ipv4Addr::UNSPECIFIED.into(),
        };
        let ask = |question: Question| async move {
            let asked = self
                .upstreams
                .ask(&question, servers, &Target::Direct, options);
            let answer = timeout(TIME_LIMIT, asked).await;
            let answer = answer.map_err(|_| Failure::Broken("no DNS server answered".into()));
            Ok(answer??.0.addresses.into())
        };
        both_families(name, ask).await
    }

    async fn look_up_ech(
        &self,
        name: &str,
        servers: &[NameServer],
        socket: &SocketOptions,
    ) -> io::Result<Vec<u8>> {
        self.expect(name);
        let question = Question::new(name, Rtype::HTTPS).ok_or(io::ErrorKind::InvalidInput)?;
        let system = [NameServer::System];
        let servers = if servers.is_empty() { &system } else { servers };
        let options = AskOptions {
            socket,
            server_names: &ServerNames(self, socket),
            outbounds: None,
            device: Ipv4Addr::UNSPECIFIED.into(),
        };
        let asked = (self.upstreams).ask(&question, servers, &Target::Direct, options);
        let list = asked.await.map_err(io::Error::other)?.0.ech_list();
        list.ok_or_else(|| io::Error::other("no HTTPS record has one"))
    }

    fn expect(&self, name: &str) {
        let mut expected = self.expected.lock();
        expected.retain(|_, since| since.elapsed() < RETURN_TIME);
        expected.insert(name.into(), Instant::now());
    }
}

impl Resolver for Bootstrap {
    fn ech_list<'a>(
        &'a self,
        name: &'a str,
        socket: &'a SocketOptions,
    ) -> BoxFuture<'a, io::Result<Vec<u8>>> {
        Box::pin(async move {
            let name = name.trim_end_matches('.').to_ascii_lowercase();
            // Only the first list. By delaying an encrypted server, anyone on the path could
            // otherwise have a plain one asked, read the name, and answer with a key of their own.
            let lists = self.node_servers(&name);
            self.look_up_ech(&name, &lists[0], socket).await
        })
    }

    fn resolve<'a>(
        &'a self,
        host: &'a str,
        socket: &'a SocketOptions,
    ) -> BoxFuture<'a, io::Result<Vec<IpAddr>>> {
        Box::pin(self.hosts_or(host, move |name| self.look_up_node(name, socket)))
    }
}

impl DirectResolver for ServerNames<'_> {
    fn resolve<'a>(&'a self, name: &'a str) -> BoxFuture<'a, io::Result<Vec<IpAddr>>> {
        let Self(bootstrap, socket) = *self;
        Box::pin(bootstrap.hosts_or(name, move |name| async move {
            let config = bootstrap.config.lock().clone();
            bootstrap.look_up(&name, &config.bootstrap, socket).await
        }))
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
