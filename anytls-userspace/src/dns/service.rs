//! One config's lookups: which servers a question goes to, and what they have said so far.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;
use tracing::warn;

use super::bootstrap::{Bootstrap, ServerNames};
use super::cache::{Cache, Dated, Key, Scope};
use super::merge::Merger;
use super::names;
use super::upstream::{self, AskOptions, Failure, TIME_LIMIT};
use crate::config::{DnsService, NameServer, Network, Protocol, Remote, Target};
use crate::net::socket::SocketOptions;
use crate::net::{Admission, race};
use crate::outbound::Outbounds;

/// Queries that may wait for servers. One device may have three quarters: over a thousand.
const MAX_LOOKUPS: usize = 1400;
/// How long a step of a plan runs alone before the next one starts too.
pub const HEAD_START: Duration = Duration::from_millis(1500);

pub struct Service {
    pub config: DnsService,
    pub socket: SocketOptions,
    pub cache: Mutex<Cache>,
    pub bootstrap: Arc<Bootstrap>,
    pub outbounds: Arc<Outbounds>,
    admission: Admission,
    lookups: Merger<Key, Result<Dated, Failure>>,
}

/// Servers, and the exit for those of them that a node could reach.
type Step = (Vec<NameServer>, Target);

impl Service {
    pub fn new(
        config: DnsService,
        socket: SocketOptions,
        bootstrap: Arc<Bootstrap>,
        outbounds: Arc<Outbounds>,
    ) -> Self {
        Self {
            cache: Cache::new(config.cache_size).into(),
            admission: Admission::new(MAX_LOOKUPS),
            lookups: Merger::default(),
            config,
            socket,
            bootstrap,
            outbounds,
        }
    }

    /// A lookup that is not in the cache counts against `device`'s share.
    pub async fn look_up(&self, key: &Key, device: IpAddr) -> Result<Dated, Failure> {
        let cached = self.cache.lock().get(key);
        if let Some(dated) = cached.filter(|it| self.is_current(it)) {
            return Ok(dated);
        }
        let Some(_permit) = self.admission.admit(device) else {
            warn!("refusing DNS queries from {device}: too many are waiting for servers");
            return Err(Failure::Broken("too many queries are waiting".into()));
        };
        (self.lookups.run(key, || Box::pin(self.fetch(key, device)))).await
    }

    pub fn has_servers_behind_nodes(&self) -> bool {
        self.behind_nodes(self.config.for_proxied()) != [NameServer::Fixed(0)]
    }

    /// Servers answer by where a query comes from, so an answer goes with the node that got it.
    fn is_current(&self, dated: &Dated) -> bool {
        (dated.source.as_deref()).is_none_or(|it| self.outbounds.end_of(&it.exit) == it.node)
    }

    async fn fetch(&self, key: &Key, device: IpAddr) -> Result<Dated, Failure> {
        let options = AskOptions {
            socket: &self.socket,
            server_names: &ServerNames(&self.bootstrap, &self.socket),
            outbounds: (key.scope != Scope::Bootstrap).then_some(&self.outbounds),
            device,
        };
        let plan = self.plan(key);
        let asked = race(plan.len(), HEAD_START, |index| {
            let (servers, exit) = &plan[index];
            Box::pin(async move {
                let servers = self.routed(servers, exit).await;
                (self
                    .bootstrap
                    .upstreams
                    .ask(&key.question, &servers, exit, options))
                .await
            })
        });
        let outcome = timeout(TIME_LIMIT, asked).await.ok().flatten();
        let outcome = outcome.unwrap_or_else(|| {
            let servers = plan.iter().flat_map(|(servers, _)| servers);
            let servers: Vec<_> = servers.map(ToString::to_string).collect();
            let cause = format!(
                "no answer from {} via {}",
                servers.join(", "),
                key.exit.name()
            );
            Err(Failure::Broken(cause.into()))
        });
        if let Err(Failure::Broken(cause)) = &outcome {
            // Without the name, which is private and would defeat the log's folding.
            warn!("DNS queries fail: {cause}");
        }
        let (_, (mut answer, source)) = outcome?;
        if !self.config.ipv6 {
            answer = answer.without_ipv6(&key.question);
        }
        if self.config.fake_ip.is_some() {
            // It may hold the real addresses of names that get fake ones.
            answer = answer.without_additional(&key.question);
        }
        let mut dated = Dated::now(answer);
        dated.source = source;
        self.cache.lock().insert(key.clone(), dated.clone());
        Ok(dated)
    }

    fn plan(&self, key: &Key) -> Vec<Step> {
        let independent = || (self.bootstrap.independent_servers(), Target::Direct);
        let (config, name) = (&self.config, key.question.name());
        let rule_set = self.bootstrap.router.rule_set();
        let policy = rule_set.dns_servers(&name);
        let (servers, exit) = match (key.scope, &key.exit) {
            (Scope::Bootstrap, _) => return vec![independent()],
            (Scope::Fallback, exit) => (&config.fallback[..], exit),
            (Scope::Direct, exit) => (config.for_direct(), exit),
            (Scope::Home, exit) => (policy.unwrap_or(&config.general), exit),
            (_, exit @ Target::Direct) => (policy.unwrap_or(config.for_direct()), exit),
            (_, exit) => (policy.unwrap_or(config.for_proxied()), exit),
        };
        if key.scope == Scope::NodeOnly {
            return vec![(self.behind_nodes(servers), exit.clone())];
        }
        let mut plan = Vec::new();
        if policy.is_none() && names::is_local_name(&name) {
            plan.extend(self.on_lan(key.scope));
        }
        plan.push((servers.to_vec(), exit.clone()));
        // mihomo asks from home, so its files may list servers that answer nobody abroad.
        if config.is_enhanced && *exit != Target::Direct {
            plan.push((policy.unwrap_or(&config.general).to_vec(), Target::Direct));
        }
        // TLS needs the clock, and the clock needs these names.
        if names::is_time_server(&name) {
            plan.push(independent());
        }
        plan
    }

    /// The servers that may know a local name.
    fn on_lan(&self, scope: Scope) -> Option<Step> {
        let view = self.bootstrap.upstreams.host.view();
        let mut servers = [self.config.for_direct(), self.config.for_proxied()].concat();
        servers.retain(|it| matches!(it, NameServer::Remote(it) if upstream::is_on_lan(it, &view)));
        servers.dedup();
        if servers.is_empty() && scope == Scope::Router {
            let own = Remote::udp((Ipv4Addr::LOCALHOST, 53).into());
            servers.push(NameServer::Remote(Arc::new(own)));
        }
        (!servers.is_empty()).then_some((servers, Target::Direct))
    }

    /// Those of `servers` that would be asked through a node. With none, the answer is empty.
    fn behind_nodes(&self, servers: &[NameServer]) -> Vec<NameServer> {
        let view = self.bootstrap.upstreams.host.view();
        let is_behind_node = |server: &NameServer| match server {
            NameServer::Remote(remote) => match &remote.via {
                Some(via) => self.outbounds.resolve(via.clone()) != Target::Direct,
                None => !upstream::needs_direct(remote, &view),
            },
            NameServer::System => false,
            NameServer::Fixed(_) => true,
        };
        let mut kept: Vec<_> = servers
            .iter()
            .filter(|it| is_behind_node(it))
            .cloned()
            .collect();
        if kept.is_empty() {
            kept.push(NameServer::Fixed(0));
        }
        kept
    }

    /// Applies `respect-rules`: a server that would be asked directly goes where the rules send it.
    async fn routed(&self, servers: &[NameServer], exit: &Target) -> Vec<NameServer> {
        let mut servers = servers.to_vec();
        if !self.config.is_enhanced || *exit != Target::Direct {
            return servers;
        }
        let view = self.bootstrap.upstreams.host.view();
        for server in &mut servers {
            if let NameServer::Remote(remote) = server
                && remote.follows_rules
                && remote.via.is_none()
                && !upstream::needs_direct(remote, &view)
                && let via @ Target::Proxy(_) = Box::pin(self.exit_for(remote)).await
            {
                Arc::make_mut(remote).via = Some(via);
            }
        }
        servers
    }

    async fn exit_for(&self, remote: &Remote) -> Target {
        let rule_set = self.bootstrap.router.rule_set();
        let network = match remote.protocol {
            Protocol::Udp => Network::Udp,
            _ => Network::Tcp,
        };
        let name = remote.ip().is_none().then_some(&*remote.host);
        let address = match name {
            Some(name) if rule_set.judge_name(name, None).meets_address_rule => {
                self.bootstrap.server_address(name, &self.socket).await
            }
            _ => remote.ip(),
        };
        let target = rule_set.decide_server(name, address, (network, remote.port));
        self.outbounds.resolve(target.clone())
    }
}
