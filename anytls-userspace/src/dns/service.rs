//! One config's resolver: which servers a question goes to, and what they have said so far.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;

use super::bootstrap::ServerNames;
use super::cache::{Cache, Dated, Key, Scope};
use super::merge::Merger;
use super::upstream::{self, AskOptions, Failure};
use super::{Dns, TIME_LIMIT, names};
use crate::config::{DnsService, NameServer, Remote, Target};
use crate::net::race;
use crate::net::socket::SocketOptions;

/// Different questions that may be out at once.
const MAX_LOOKUPS: usize = 1024;
/// What each step of a plan has on the next.
const HEAD_START: Duration = Duration::from_millis(1500);

pub struct Service {
    pub config: DnsService,
    pub socket: SocketOptions,
    pub cache: Mutex<Cache>,
    lookups: Merger<Key, Result<Dated, Failure>>,
}

/// Servers, and the exit for those of them that are not local.
type Step = (Vec<NameServer>, Target);

impl Service {
    pub fn new(config: DnsService, socket: SocketOptions) -> Self {
        Self {
            cache: Cache::new(config.cache_size).into(),
            lookups: Merger::new(MAX_LOOKUPS),
            config,
            socket,
        }
    }

    /// `name` is that of the key's question.
    pub async fn look_up(&self, dns: &Dns, key: &Key, name: &str) -> Result<Dated, Failure> {
        if let Some(dated) = self.cache.lock().get(key) {
            dns.totals.cache_hits.add(1);
            return Ok(dated);
        }
        let merged = self
            .lookups
            .run(key, || Box::pin(self.fetch(dns, key, name)));
        let busy = || Failure::Broken(format!("over {MAX_LOOKUPS} queries are waiting").into());
        merged.await.ok_or_else(busy)?
    }

    async fn fetch(&self, dns: &Dns, key: &Key, name: &str) -> Result<Dated, Failure> {
        let means = AskOptions {
            socket: &self.socket,
            hosts: &ServerNames(&dns.bootstrap, &self.socket),
            outbounds: (key.scope != Scope::Bootstrap).then_some(&dns.outbounds),
        };
        let plan = self.plan(dns, key, name);
        let asked = race(plan.len(), HEAD_START, |index| {
            let (servers, exit) = &plan[index];
            let asked = dns
                .bootstrap
                .upstreams
                .ask(&key.question, servers, exit, means);
            Box::pin(asked)
        });
        let Ok(Some(outcome)) = timeout(TIME_LIMIT, asked).await else {
            let servers = plan.iter().flat_map(|(servers, _)| servers);
            let servers: Vec<_> = servers.map(ToString::to_string).collect();
            let (servers, exit) = (servers.join(", "), key.exit.name());
            return Err(Failure::Broken(
                format!("no answer from {servers} via {exit}").into(),
            ));
        };
        let dated = Dated::now(outcome?.1);
        self.cache.lock().insert(key.clone(), dated.clone());
        Ok(dated)
    }

    fn plan(&self, dns: &Dns, key: &Key, name: &str) -> Vec<Step> {
        let independent = || (dns.bootstrap.independent_servers(), Target::Direct);
        if key.scope == Scope::Bootstrap {
            return vec![independent()];
        }
        let mut plan = Vec::new();
        let rule_set = dns.router.rule_set();
        let servers = rule_set.dns_servers(name).unwrap_or_else(|| {
            if names::is_local_name(name) {
                plan.extend(self.at_home(dns, key.scope));
            }
            match key.exit {
                Target::Direct => self.config.for_direct(),
                _ => self.config.for_proxied(),
            }
        });
        plan.push((servers.to_vec(), key.exit.clone()));
        // TLS needs the clock, and the clock needs these names.
        if names::is_time_server(name) {
            plan.push(independent());
        }
        plan
    }

    /// Those who may know a local name.
    fn at_home(&self, dns: &Dns, scope: Scope) -> Option<Step> {
        let view = dns.bootstrap.upstreams.host.view();
        let mut servers = self.config.for_direct().to_vec();
        servers.extend_from_slice(self.config.for_proxied());
        servers.retain(|it| matches!(it, NameServer::Remote(it) if upstream::is_inside(it, &view)));
        servers.dedup();
        if servers.is_empty() && scope == Scope::Router {
            let own = Remote::udp((Ipv4Addr::LOCALHOST, 53).into());
            servers.push(NameServer::Remote(Arc::new(own)));
        }
        (!servers.is_empty()).then_some((servers, Target::Direct))
    }
}
