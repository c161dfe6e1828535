//! Tries everything that the datapath needs, in namespaces of its own, and so disturbs nothing.

use std::fs;

use super::Problem;
use super::attach::Method;
use super::namespace::Namespace;
use super::netlink::Netlink;
use super::network::{Framing, Link, Network};
use super::programs::Object;
use super::veth::Veth;

#[derive(Debug)]
pub struct Finding {
    pub subject: String,
    pub result: Result<String, Problem>,
}

/// Checks the privileges, the kernel, the LAN's `interfaces` and forwarding.
pub fn probe(interfaces: &[String]) -> Vec<Finding> {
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
        match Object::load() {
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
                note(&format!("interface {name}"), interface(&network, name));
            }
            note("forwarding", forwarding(&network));
            note("default route", default_route(&network, interfaces));
        }
        Err(error) => note("interfaces", Err(problem(error.into()))),
    }
    findings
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

fn interface(network: &Network, name: &str) -> Result<String, Problem> {
    let Some(link) = network.link(name) else {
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
    if let Some(bridge) = link.controller.and_then(|index| network.link_at(index)) {
        let cause = format!("is a port of {}", bridge.name);
        return Err(Problem::new(cause, format!("list {} instead", bridge.name)));
    }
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
