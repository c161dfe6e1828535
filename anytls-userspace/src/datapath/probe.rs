//! Tries everything that the datapath needs, in namespaces of its own, and so disturbs nothing.

use std::fs;

use super::Problem;
use super::attach::{self, Method};
use super::block::left_behind;
use super::interface::{device_of_network, objection};
use super::namespace::Namespace;
use super::netlink::Netlink;
use super::network::{Framing, Link, Network};
use super::programs::Object;
use super::routed::NO_EGRESS_HOOK;
use super::settings::LanSettings;
use super::veth::Veth;
use crate::config::Config;
use crate::net::socket;

#[derive(Debug)]
pub struct Finding {
    pub subject: String,
    pub result: Result<String, Problem>,
}

/// Checks the privileges, the kernel, the LAN's interfaces and forwarding. There is no `config`
/// if its file is broken.
pub fn probe(config: Option<&Config>) -> Vec<Finding> {
    let settings = config.map(LanSettings::of);
    let interfaces = settings.as_ref().map_or(&[][..], |it| &it.interfaces);
    let watches_routed = settings.as_ref().is_some_and(LanSettings::watches_routed);
    // A running daemon must not proxy the checks of the nodes.
    socket::identify_own(settings.as_ref().is_some_and(|it| it.serves_router));
    let mut findings = Vec::new();
    let mut note = |subject: &str, result| {
        findings.push(Finding {
            subject: subject.into(),
            result,
        });
    };
    let privileges = Problem::require_privileges();
    note(
        "privileges",
        privileges.clone().map(|()| "sufficient".into()),
    );
    if privileges.is_ok() {
        if let Some(block) = left_behind() {
            note("block", Err(block));
        }
        let loaded = Object::load().and_then(|mut object| {
            if watches_routed {
                object.load_for_routed_links()?;
            }
            Ok(object)
        });
        match loaded {
            Ok(object) => {
                note("BPF programs", Ok("the kernel accepts them".into()));
                note("namespace, veth and TC", rehearse(object).map_err(problem));
            }
            Err(problem) => note("BPF programs", Err(problem)),
        }
    }
    match Netlink::open().and_then(|mut netlink| Network::read(&mut netlink)) {
        Ok(network) => {
            for name in interfaces {
                note(
                    &format!("interface {name}"),
                    interface(&network, name, interfaces),
                );
            }
            note("forwarding", forwarding(&network));
            note("default route", default_route(&network, interfaces));
            if let Some(problem) = watches_routed.then(|| missing_hook(&network)).flatten() {
                note("egress hook", Err(problem));
            }
        }
        Err(error) => note("interfaces", Err(problem(error.into()))),
    }
    if let Some(settings) = &settings {
        note("firewall", Ok(firewall(settings)));
    }
    findings
}

fn firewall(settings: &LanSettings) -> String {
    let forwarding = if settings.obeys_firewall {
        "obeyed: a flow is proxied only if the router would forward it"
    } else {
        "skipped: flows that reach the daemon bypass its MAC, time and zone rules and its port \
         redirects; set `lan.firewall: obey` to have them hold"
    };
    let input = if settings.takes_own_dns {
        ". With `dns.intercept-router`, queries to the router bypass its input rules and dnsmasq's \
         blocklists and overrides"
    } else {
        ""
    };
    format!("{forwarding}{input}")
}

fn missing_hook(network: &Network) -> Option<Problem> {
    let mut netlink = Netlink::open()
        .ok()
        .filter(|_| Method::detect() == Method::Clsact)?;
    let mut uplinks = network.uplinks().filter_map(|index| network.link_at(index));
    let link = uplinks.find(|link| attach::lacks_egress(&mut netlink, link).unwrap_or(false))?;
    Some(Problem::new(
        format!("no flow that is routed to {} can be proxied", link.name),
        NO_EGRESS_HOOK,
    ))
}

fn rehearse(mut object: Object) -> anyhow::Result<String> {
    let (host, inner) = (Namespace::new()?, Namespace::new()?);
    object.steer_sockets_of(&inner)?;
    let method = Method::detect();
    host.enter(|| Veth::create(&mut Netlink::open()?, &inner, &object, method).map(drop))?;
    Ok(format!("programs attach through {}", method.name()))
}

fn problem(error: anyhow::Error) -> Problem {
    error.downcast().unwrap_or_else(|error| {
        Problem::new(format!("{error:#}"), "see whether `dmesg` tells more")
    })
}

fn interface(network: &Network, name: &str, listed: &[String]) -> Result<String, Problem> {
    let Some(link) = network.link(name) else {
        if let Some(problem) = device_of_network(network, name) {
            return Err(problem);
        }
        let usable = network.links.iter().filter(|link| is_usable(link));
        let names: Vec<_> = usable
            .map(|link| link.name.escape_debug().to_string())
            .collect();
        let remedy = format!(
            "create it, or list another in `lan.interfaces`: {}",
            names.join(", ")
        );
        return Err(Problem::new("does not exist", remedy));
    };
    let framing = match link.framing {
        Framing::Ethernet => "Ethernet",
        Framing::RawIp => "bare IP",
        Framing::Other => {
            let cause = "carries neither Ethernet nor bare IP";
            return Err(Problem::new(cause, "remove it from `lan.interfaces`"));
        }
    };
    if !link.is_up {
        return Err(Problem::new(
            "is down",
            format!("run `ip link set {name} up`"),
        ));
    }
    if let Some(problem) = objection(network, link, listed) {
        return Err(problem);
    }
    Ok(format!("up, {framing}, MTU {}", link.mtu))
}

fn is_usable(link: &Link) -> bool {
    link.framing != Framing::Other && link.controller.is_none()
}

fn forwarding(network: &Network) -> Result<String, Problem> {
    let mut routes = network.routes.iter().map(|route| route.destination);
    let has_ipv6 = routes.any(|prefix| prefix.prefix_len() == 0 && prefix.addr().is_ipv6());
    let v6 = has_ipv6.then_some("net.ipv6.conf.all.forwarding");
    for name in std::iter::once("net.ipv4.ip_forward").chain(v6) {
        let value = fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")));
        if value.is_ok_and(|value| value.trim() == "0") {
            let cause = format!("{name} is off, so direct traffic goes nowhere");
            return Err(Problem::new(cause, format!("run `sysctl -w {name}=1`")));
        }
    }
    Ok("on".into())
}

fn default_route(network: &Network, lan: &[String]) -> Result<String, Problem> {
    if !network
        .routes
        .iter()
        .any(|route| route.destination.prefix_len() == 0)
    {
        return Err(Problem::new("there is none", "bring the WAN up"));
    }
    let mut uplinks = network.uplinks().filter_map(|index| network.link_at(index));
    Ok(match uplinks.find(|link| lan.contains(&link.name)) {
        Some(link) => format!(
            "through the LAN's {0}, as on a side router: if direct traffic stalls, masquerade \
             on {0}, so that its replies come back this way",
            link.name
        ),
        None => "present".into(),
    })
}
