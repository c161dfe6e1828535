//! Decides which answer a name gets: one from `hosts`, a fake address, or a server's.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use domain::base::iana::{Rcode, Rtype};
use tokio::time::timeout;
use tracing::{debug, warn};

use super::aliases::Aliases;
use super::cache::{Dated, Key, Scope};
use super::host::HostView;
use super::message::{Answer, Question, Record};
use super::names;
use super::service::{HEAD_START, Service};
use super::upstream::{self, Failure, TIME_LIMIT};
use crate::config::{FakeIp, Host, NameServer, Remote, Target};
use crate::net::class::is_private;
use crate::net::race;
use crate::route::{Asker, NameVerdict, RuleSet};

const HOSTS_TTL: Duration = Duration::from_secs(10);
/// For the lookup that an address rule needs. A censor may drop it, and the client is waiting.
const DECISION_LIMIT: Duration = Duration::from_secs(2);

/// How a query reached us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entrance {
    /// It was meant for another resolver.
    Intercepted,
    /// It came to `dns.listen`, or from the router's own resolver.
    Listener,
}

/// One client's query, or one of the daemon's own lookups.
pub struct Inquiry<'a> {
    service: &'a Service,
    aliases: &'a Aliases,
    rule_set: Arc<RuleSet>,
    asker: Option<&'a Asker<'a>>,
    entrance: Entrance,
    /// Whose share its lookups count against.
    device: IpAddr,
}

impl<'a> Inquiry<'a> {
    /// There is no `asker` for the daemon itself, or for a forwarder on the router.
    pub fn new(
        service: &'a Service,
        aliases: &'a Aliases,
        asker: Option<&'a Asker<'a>>,
        entrance: Entrance,
    ) -> Self {
        let anonymous = match entrance {
            Entrance::Listener => Ipv4Addr::LOCALHOST,
            Entrance::Intercepted => Ipv4Addr::UNSPECIFIED,
        };
        Self {
            rule_set: service.bootstrap.router.rule_set(),
            device: asker.map_or(anonymous.into(), |asker| asker.address),
            service,
            aliases,
            asker,
            entrance,
        }
    }

    /// The answer for a client. By the time that it exists, the kernel goes by it.
    pub async fn answer(&self, question: &Question) -> Result<Dated, Failure> {
        let (name, bootstrap) = (question.name(), &self.service.bootstrap);
        if self.entrance == Entrance::Listener && bootstrap.expects(&name) {
            let dated = self
                .look_up(question, Target::Direct, Scope::Bootstrap)
                .await?;
            self.learn(&name, &dated);
            return Ok(dated);
        }
        if let Some(answer) = self.fake_pointer(question, &name) {
            return Ok(Dated::now(answer));
        }
        let uses_hosts = self.service.config.use_hosts && question.is_internet();
        match uses_hosts.then(|| bootstrap.host(&name)).flatten() {
            Some(Host::Addresses(addresses)) if may_hold_addresses(question.kind()) => {
                let dated = self.own_answer(question, &addresses, HOSTS_TTL);
                self.learn(&name, &dated);
                Ok(dated)
            }
            Some(Host::Alias(alias)) => Box::pin(self.by_alias(question, &alias)).await,
            _ => self.by_rules(question, &name).await,
        }
    }

    /// A name's real addresses, for the rules that a flow to it meets.
    pub async fn real_addresses(&self, question: &Question) -> Result<Dated, Failure> {
        let name = question.name();
        let verdict = self.judge(&name);
        if !self.is_enhanced(&name) {
            return self
                .look_up(question, verdict.target, self.usual_scope(&name))
                .await;
        }
        if verdict.meets_address_rule {
            return self.ask_from_home(question, &name, true).await;
        }
        match self.fake_ip(question, &name) {
            Some(_) if verdict.target != Target::Direct => {
                self.look_up(question, verdict.target, Scope::NodeOnly)
                    .await
            }
            _ => self.real_answer(question, &name, verdict).await,
        }
    }

    /// The answer for a name that is dialled directly.
    pub async fn direct(&self, question: &Question, name: &str) -> Result<Dated, Failure> {
        let config = &self.service.config;
        let scope = match config.direct.is_empty() {
            _ if !self.is_enhanced(name) => self.usual_scope(name),
            true => return self.ask_from_home(question, name, false).await,
            false if config.direct_follows_policy => Scope::Usual,
            false => Scope::Direct,
        };
        self.look_up(question, Target::Direct, scope).await
    }

    async fn by_alias(&self, question: &Question, alias: &str) -> Result<Dated, Failure> {
        let inner = question.about(alias);
        let inner = inner.ok_or(Failure::Declined(Rcode::SERVFAIL))?;
        let mut dated = match question.kind() {
            Rtype::CNAME => empty(&inner),
            _ => self.by_rules(&inner, alias).await?,
        };
        let ttl = HOSTS_TTL + dated.age();
        let cname = Record::new(question.wire_name(), Rtype::CNAME, ttl, inner.wire_name());
        dated.answer = dated.answer.behind(question, cname).into();
        Ok(dated)
    }

    async fn by_rules(&self, question: &Question, asked: &str) -> Result<Dated, Failure> {
        if question.kind() == Rtype::AAAA && !self.service.config.ipv6 {
            return Ok(empty(question));
        }
        let mut verdict = self.judge(asked);
        // RFC 7686: no ordinary resolver may learn which hidden service was asked for.
        if names::is_within(asked, "onion")
            && !verdict.is_listed
            && self.rule_set.dns_servers(asked).is_none()
        {
            return Ok(Dated::now(Answer::empty(question, Rcode::NXDOMAIN)));
        }
        let original = self.aliases.name_of(asked, self.device);
        let original = original.filter(|_| !verdict.is_listed);
        let name = original.as_deref().unwrap_or(asked);
        if original.is_some() {
            verdict = self.judge(name);
        }
        let (is_listed, is_direct) = (verdict.is_listed, verdict.target == Target::Direct);
        let dated = match self.fake_ip(question, name) {
            Some(fake_ip) => {
                self.fake_if_proxied(question, name, verdict, fake_ip)
                    .await?
            }
            None => self.real_answer(question, name, verdict).await?,
        };
        if self.is_rebinding(asked, &dated.answer.addresses) {
            // Without the name, which is private and would defeat the log's folding.
            warn!("`dns.rebind-protection` has dropped an answer with a private address");
            debug!("dns {asked}: dropped {:?}", dated.answer.addresses);
            return Ok(empty(question));
        }
        self.learn(name, &dated);
        // Whoever owns a direct name could otherwise take any other off the node, for everyone.
        let only_for = is_direct.then_some(self.device);
        if is_listed && (!is_direct || self.service.config.is_enhanced) {
            (self.aliases).insert(&dated.answer.aliases, name, only_for, dated.answer.ttl);
        }
        Ok(dated)
    }

    /// Whether an answer from outside would lead a client, such as a browser, into its own network.
    fn is_rebinding(&self, name: &str, addresses: &[IpAddr]) -> bool {
        let (config, bootstrap) = (&self.service.config, &self.service.bootstrap);
        let Some(exempt) = &config.rebind_protection else {
            return false;
        };
        let is_suspect = |address: IpAddr| {
            is_private(address)
                && !(exempt.allows_loopback && address.is_loopback())
                && !bootstrap.router.fake.contains(address)
        };
        if !addresses.iter().any(|it| is_suspect(it.to_canonical())) {
            return false;
        }
        let view = bootstrap.upstreams.host.view();
        let all = |servers: &[NameServer], test: fn(&Remote, &HostView) -> bool| {
            (servers.iter()).all(|it| matches!(it, NameServer::Remote(it) if test(it, &view)))
        };
        let is_from_inside = match self.rule_set.dns_servers(name) {
            Some(servers) => all(servers, upstream::needs_direct),
            None => [&config.general, &config.direct, &config.fallback]
                .iter()
                .all(|servers| all(servers, upstream::is_on_lan)),
        };
        !is_from_inside
            && !names::is_local_name(name)
            && !exempt.zones.iter().any(|zone| names::is_within(name, zone))
    }

    /// For a name that gets real addresses wherever it goes.
    async fn real_answer(
        &self,
        question: &Question,
        name: &str,
        verdict: NameVerdict,
    ) -> Result<Dated, Failure> {
        let is_unlisted = verdict.is_catch_all && !verdict.target.rejects();
        let scope = match verdict.target {
            _ if !self.is_enhanced(name) => self.usual_scope(name),
            _ if verdict.needs_address => return self.ask_from_home(question, name, false).await,
            Target::Direct if !self.service.config.direct.is_empty() => Scope::Usual,
            Target::Direct => return self.ask_from_home(question, name, false).await,
            _ if is_unlisted => return self.ask_from_home(question, name, false).await,
            _ => Scope::Usual,
        };
        self.look_up(question, verdict.target, scope).await
    }

    async fn fake_if_proxied(
        &self,
        question: &Question,
        name: &str,
        verdict: NameVerdict,
        fake_ip: &FakeIp,
    ) -> Result<Dated, Failure> {
        let mut exit = verdict.target;
        if verdict.needs_address {
            let found = Box::pin(self.addresses_to_judge(question, name)).await;
            exit = self.exit_by_address(name, &found);
        }
        let is_ipv6 = match (&exit, question.kind()) {
            (Target::Direct, _) => return self.direct(question, name).await,
            (Target::Proxy(_), Rtype::A | Rtype::ANY) => false,
            (Target::Proxy(_), Rtype::AAAA) if fake_ip.range6.is_some() => true,
            (Target::Proxy(_), kind) if kind == Rtype::CNAME || may_hold_addresses(kind) => {
                return Ok(empty(question));
            }
            _ => return self.look_up(question, exit, Scope::NodeOnly).await,
        };
        let router = &self.service.bootstrap.router;
        let Some(address) = router.fake.address(name, is_ipv6, self.asker) else {
            let is_private = self.service.has_servers_behind_nodes();
            let scope = if is_private {
                Scope::NodeOnly
            } else {
                Scope::Usual
            };
            return self.look_up(question, exit, scope).await;
        };
        debug!(
            "dns {name} {} via {}: fake {address}",
            question.kind(),
            exit.name()
        );
        Ok(self.own_answer(question, &[address], fake_ip.ttl))
    }

    /// The same for every type of query, so that all of a name's answers agree.
    async fn addresses_to_judge(&self, question: &Question, name: &str) -> Box<[IpAddr]> {
        let find = async {
            for kind in [Rtype::A, Rtype::AAAA] {
                let question = question.of_kind(kind);
                let dated = self.ask_from_home(&question, name, true).await.ok()?;
                if !dated.answer.addresses.is_empty() {
                    return Some(dated.answer.addresses.clone());
                }
            }
            None
        };
        let found = timeout(DECISION_LIMIT, find).await.inspect_err(|_| {
            warn!("`nameserver` is silent about some names, so no address rule applies to them");
        });
        found.ok().flatten().unwrap_or_default()
    }

    /// A node if any address goes to one, since the name's flows can be decided again there.
    fn exit_by_address(&self, name: &str, addresses: &[IpAddr]) -> Target {
        let exit = |address: Option<IpAddr>| {
            let target = self.rule_set.decide_resolved(name, self.asker, address);
            self.service.outbounds.resolve(target.clone())
        };
        let mut exits = addresses.iter().map(|address| exit(Some(*address)));
        let proxied = exits.find(|exit| matches!(exit, Target::Proxy(_)));
        proxied.unwrap_or_else(|| exit(addresses.first().copied()))
    }

    /// Asks as mihomo does: `nameserver`, then `fallback` if the answer is not to be trusted.
    ///
    /// With `is_for_rules`, a false address is as good as a true one if it leads to a node.
    async fn ask_from_home(
        &self,
        question: &Question,
        name: &str,
        is_for_rules: bool,
    ) -> Result<Dated, Failure> {
        let ask = |scope: Scope| Box::pin(self.look_up(question, Target::Direct, scope));
        let has_fallback = !self.service.config.fallback.is_empty()
            && matches!(question.kind(), Rtype::A | Rtype::AAAA)
            && self.rule_set.dns_servers(name).is_none();
        if !has_fallback {
            return ask(Scope::Home).await;
        }
        if self.rule_set.is_only_for_fallback(name) {
            return ask(Scope::Fallback).await;
        }
        let is_good = |addresses: &[IpAddr]| {
            let is_proxied = || matches!(self.exit_by_address(name, addresses), Target::Proxy(_));
            let is_doubtful = addresses.iter().any(|it| self.rule_set.distrusts(*it))
                || (addresses.is_empty() && question.kind() == Rtype::A);
            !is_doubtful || (is_for_rules && is_proxied())
        };
        // Each error holds the outcome to use if the other attempt does no better.
        let asked = race(2, HEAD_START, |attempt| {
            let (ask, is_good) = (&ask, &is_good);
            Box::pin(async move {
                if attempt == 0 {
                    return match ask(Scope::Home).await {
                        Ok(dated) if is_good(&dated.answer.addresses) => Ok(dated),
                        outcome => Err(outcome),
                    };
                }
                let asked = timeout(TIME_LIMIT.saturating_sub(HEAD_START), ask(Scope::Fallback));
                let late = |_| Err(Failure::Broken("no answer from `fallback`".into()));
                asked.await.unwrap_or_else(late).map_err(Err)
            })
        });
        match asked.await {
            Some(Ok((_, dated))) => Ok(dated),
            Some(Err(outcome)) => outcome,
            None => Ok(empty(question)),
        }
    }

    async fn look_up(
        &self,
        question: &Question,
        exit: Target,
        scope: Scope,
    ) -> Result<Dated, Failure> {
        let kind = question.kind();
        if exit.rejects() {
            debug!("dns {} {kind}: rejected", question.name());
            return Err(Failure::Rejected);
        }
        if kind == Rtype::AAAA && !self.service.config.ipv6 {
            return Ok(empty(question));
        }
        let key = Key {
            question: question.clone(),
            exit,
            scope,
        };
        let outcome = self.service.look_up(&key, self.device).await;
        let exit = key.exit.name();
        match &outcome {
            Ok(it) => debug!(
                "dns {} {kind} via {exit}: {:?}",
                question.name(),
                it.answer.addresses
            ),
            Err(failure) => debug!("dns {} {kind} via {exit}: {failure}", question.name()),
        }
        outcome
    }

    /// Answers a reverse lookup of a fake address, which no server knows of.
    fn fake_pointer(&self, question: &Question, name: &str) -> Option<Answer> {
        let (fake_ip, router) = (self.service.config.fake_ip?, &self.service.bootstrap.router);
        let address = names::reversed_address(name).filter(|it| router.fake.contains(*it))?;
        let target = router.fake.name(address);
        Some(match target.and_then(|it| Question::new(&it, Rtype::A)) {
            Some(target) if question.kind() == Rtype::PTR => {
                let (owner, data) = (question.wire_name(), target.wire_name());
                Answer::of(
                    question,
                    vec![Record::new(owner, Rtype::PTR, fake_ip.ttl, data)],
                )
            }
            Some(_) => Answer::empty(question, Rcode::NOERROR),
            None => Answer::empty(question, Rcode::NXDOMAIN),
        })
    }

    /// `None` if the name must have real addresses, even when it is proxied.
    fn fake_ip(&self, question: &Question, name: &str) -> Option<&'a FakeIp> {
        // The router's own traffic may not reach a fake address, and its clock comes before TLS.
        let may_set_clock = self.asker.is_none() && names::is_time_server(name);
        self.service.config.fake_ip.as_ref().filter(|_| {
            question.is_internet()
                && !name.is_empty()
                && !name.contains('?')
                && !names::is_local_name(name)
                && !may_set_clock
                && self.rule_set.allows_fake_address(name)
        })
    }

    fn own_answer(&self, question: &Question, addresses: &[IpAddr], ttl: Duration) -> Dated {
        let is_wanted = |address: &&IpAddr| match (address, question.kind()) {
            (IpAddr::V4(_), Rtype::A | Rtype::ANY) => true,
            (IpAddr::V6(_), Rtype::AAAA | Rtype::ANY) => self.service.config.ipv6,
            _ => false,
        };
        let record = |address: &IpAddr| Record::address(question.wire_name(), *address, ttl);
        let records = addresses.iter().filter(is_wanted).map(record).collect();
        Dated::now(Answer::of(question, records))
    }

    fn learn(&self, name: &str, dated: &Dated) {
        let (router, Answer { addresses, ttl, .. }) =
            (&self.service.bootstrap.router, &*dated.answer);
        if addresses
            .first()
            .is_some_and(|it| !router.fake.contains(*it))
        {
            router.learn(name, addresses, ttl.saturating_sub(dated.age()), self.asker);
        }
    }

    fn judge(&self, name: &str) -> NameVerdict {
        let mut verdict = self.rule_set.judge_name(name, self.asker);
        if !self.service.config.is_enhanced {
            verdict.target = self.rule_set.decide_name(name, self.asker).target.clone();
        }
        verdict.target = self.service.outbounds.resolve(verdict.target);
        verdict
    }

    /// Whether the name is looked up in mihomo's way. Local names never are.
    fn is_enhanced(&self, name: &str) -> bool {
        self.service.config.is_enhanced && !names::is_local_name(name)
    }

    fn usual_scope(&self, name: &str) -> Scope {
        match self.entrance {
            Entrance::Intercepted if names::is_local_name(name) => Scope::Router,
            _ => Scope::Usual,
        }
    }
}

fn empty(question: &Question) -> Dated {
    Dated::now(Answer::empty(question, Rcode::NOERROR))
}

fn may_hold_addresses(kind: Rtype) -> bool {
    matches!(
        kind,
        Rtype::A | Rtype::AAAA | Rtype::HTTPS | Rtype::SVCB | Rtype::ANY
    )
}
