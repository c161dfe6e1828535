//! The rules as the real BPF program applies them.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anytls_common::rules::{MAX_NAMED_ADDRESSES, Verdict};
use fastrand::Rng;

use super::model::{self, Model, NAMES, pick};
use super::*;
use crate::datapath::rig::{Opening, Rig};
use crate::route::learned::MARGIN;

const TTL: Duration = Duration::from_mins(1);

fn attached(rule_set: RuleSet) -> (Rig, Router) {
    let (rig, maps) = Rig::new();
    let router = Router::new(rule_set);
    router.attach(maps);
    router.install(&router.rule_set()).unwrap();
    (rig, router)
}

fn ssh_to(address: IpAddr) -> Opening {
    Opening {
        network: Network::Tcp,
        source: SOURCE.parse().unwrap(),
        destination: SocketAddr::new(address, 22),
        mac: [2; 6],
        interface: "lan0",
    }
}

fn verdict_of(target: &str) -> Verdict {
    match target {
        "DIRECT" => Verdict::Direct,
        "REJECT" => Verdict::Reject,
        "REJECT-DROP" => Verdict::Drop,
        _ => Verdict::Proxy,
    }
}

/// One kernel side lives through every rule set, so that names also meet rules newer than they are.
#[test]
#[ignore = "needs root: `cargo xtask test` runs it"]
fn the_kernel_the_daemon_and_a_plain_evaluator_agree() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("geosite.dat"), data::geosite()).unwrap();
    fs::write(dir.path().join("geoip.dat"), data::geoip()).unwrap();
    let (mut rig, router) = attached(rule_set(&[]));
    let mut random = Rng::with_seed(7);
    let mut answers: Vec<(IpAddr, &str)> = Vec::new();
    let mut open = HashSet::new();
    let mut seen = HashMap::new();

    for _ in 0..150 {
        let model = Model::new(&mut random);
        let rules: Vec<_> = model.rules.iter().map(String::as_str).collect();
        let sniffs = random.u8(..4) == 0;
        let more = format!("{}sniff-unknown: {sniffs}", model.sections());
        let selected = model.selected.and_then(config::Target::built_in);
        let shortcuts: HashMap<_, _> = selected.map(|it| ("g".into(), it)).into_iter().collect();
        let rule_set = router_in(dir.path(), &rules, &more).unwrap();
        let rule_set = rule_set.with_shortcuts(shortcuts.into());
        router.install(&rule_set).unwrap();

        for round in 0..200 {
            let is_v4 = random.bool();
            let mut address = model::address(&mut random, is_v4);
            if random.bool() && !answers.is_empty() {
                address = pick(&mut random, &answers).0;
            }
            if round == 100 {
                answers.push((address, pick(&mut random, &NAMES)));
                router.learn(answers[answers.len() - 1].1, &[address], TTL, None);
            }
            let opening = model::opening(&mut random, address);
            // A UDP flow that is open already would keep its verdict.
            let ends = (opening.source, opening.destination);
            if opening.network == Network::Udp && !open.insert(ends) {
                continue;
            }
            let names = answers.iter().filter(|(known, _)| *known == address);
            let names: Vec<_> = names.map(|(_, name)| Some(*name)).collect();
            let found = rig.verdict(&opening);
            let case = || format!("{opening:?} named {names:?} under {rules:#?}\n{more}");

            let is_web = matches!(
                (opening.network, ends.1.port()),
                (Network::Tcp, 80) | (_, 443)
            );
            if names.is_empty() && sniffs && is_web {
                // The kernel may hand over more than it must, but whatever it keeps is right.
                let all: Vec<_> = NAMES.map(Some).into_iter().chain([None]).collect();
                let wanted = expected(&model, &rule_set, &opening, &all);
                assert!(found == wanted || found == Verdict::Proxy, "{}", case());
            } else {
                let asked = if names.is_empty() {
                    &[None]
                } else {
                    &names[..]
                };
                let wanted = expected(&model, &rule_set, &opening, asked);
                assert_eq!(found, wanted, "{}", case());
            }
            *seen.entry((found as u32, names.len().min(2))).or_insert(0) += 1;
        }
    }
    // Each verdict, for addresses with no name, one, and several.
    assert!(
        seen.len() == 12 && seen.values().all(|count| *count > 100),
        "{seen:?}"
    );
}

/// The kernel's verdict by the model, which the daemon must match for each of the names.
fn expected(
    model: &Model,
    rule_set: &RuleSet,
    opening: &Opening,
    names: &[Option<&str>],
) -> Verdict {
    let to = Address::Ip(opening.destination);
    let mut flow = Metadata::new(InboundKind::Lan, opening.network, opening.source, &to);
    (flow.mac, flow.interface) = (Some(opening.mac), Some(opening.interface.into()));
    let verdicts = names.iter().map(|name| {
        let (rule, target) = model.decide(opening, *name);
        let decision = rule_set.decide(&Metadata {
            name: name.map(Into::into),
            ..flow.clone()
        });
        let found = (decision.rule, decision.target.name());
        assert_eq!(found, (Some(rule), target), "{flow:?} {:#?}", model.rules);
        let [exit, nameless] = [target, model.decide(opening, None).1].map(|it| model.exit(it));
        assert!(rule_set.depends_on_name(&flow) || exit == nameless);
        verdict_of(exit)
    });
    let agree = |one, other| if one == other { one } else { Verdict::Proxy };
    verdicts.reduce(agree).unwrap()
}

#[test]
#[ignore = "needs root: `cargo xtask test` runs it"]
fn no_flow_ever_sees_half_a_switch() {
    // Both reject the named address, but only through nodes that mean otherwise in the other set.
    let sets = [
        rule_set(&[
            "AND,((DOMAIN,a.example),(DST-PORT,22)),REJECT",
            "MATCH,DIRECT",
        ]),
        rule_set(&[
            "DST-PORT,1/3/5,a",
            "DOMAIN,a.example,REJECT",
            "MATCH,DIRECT",
        ]),
    ];
    let (mut rig, router) = attached(sets[0].clone());
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let installed = (1..=20).try_for_each(|n| router.install(&sets[n % 2]));
            is_done.store(true, Ordering::Relaxed);
            installed.unwrap();
        });
        let hosts = (0..4096).map(|host: u32| IpAddr::from((0xc612_0000 + host).to_be_bytes()));
        for address in hosts
            .cycle()
            .take_while(|_| !is_done.load(Ordering::Relaxed))
        {
            router.learn("a.example", &[address], TTL, None);
            assert_eq!(rig.verdict(&ssh_to(address)), Verdict::Reject);
        }
    });
}

#[tokio::test(start_paused = true)]
#[ignore = "needs root: `cargo xtask test` runs it"]
async fn the_kernel_forgets_a_name_when_the_daemon_does() {
    let rules = [
        "DOMAIN-SUFFIX,a.example,DIRECT",
        "DOMAIN,b.example,REJECT",
        "MATCH,REJECT-DROP",
    ];
    let (mut rig, router) = attached(rule_set(&rules));
    let address = IpAddr::from([203, 0, 113, 1]);
    router.learn("a.example", &[address], TTL, None);
    router.learn("b.example", &[address], 3 * TTL, None);
    for (wait, expected) in [
        (MARGIN, Verdict::Proxy),
        (2 * TTL, Verdict::Reject),
        (2 * TTL, Verdict::Drop),
    ] {
        tokio::time::advance(wait).await;
        router.expire();
        assert_eq!(rig.verdict(&ssh_to(address)), expected);
    }

    // Past the names that one address can keep, any name may be among them.
    for n in 0..=256 {
        router.learn(&format!("{n}.a.example"), &[address], TTL, None);
        let expected = if n < 256 {
            Verdict::Direct
        } else {
            Verdict::Proxy
        };
        assert_eq!(rig.verdict(&ssh_to(address)), expected);
    }

    let host = |n: usize| IpAddr::from((0xc612_0000 + u32::try_from(n).unwrap()).to_be_bytes());
    for n in 0..=MAX_NAMED_ADDRESSES {
        router.learn("a.example", &[host(n)], 2 * TTL, None);
    }
    let verdicts = [address, host(MAX_NAMED_ADDRESSES)].map(|it| rig.verdict(&ssh_to(it)));
    assert_eq!(verdicts, [Verdict::Drop, Verdict::Direct]);
}

#[test]
#[ignore = "needs root: `cargo xtask test` runs it"]
fn a_mode_reaches_the_kernel_and_leaves_again() {
    let (mut rig, router) = attached(rule_set(&["DOMAIN,a.example,REJECT", "MATCH,a"]));
    let address = IpAddr::from([203, 0, 113, 1]);
    router.learn("a.example", &[address], TTL, None);
    for (mode, expected) in [
        (Mode::Direct, Verdict::Direct),
        (Mode::Global, Verdict::Proxy),
        (Mode::Rule, Verdict::Reject),
    ] {
        router.install(&router.rule_set().with_mode(mode)).unwrap();
        router
            .install(&router.rule_set().with_updates(Vec::new()).unwrap())
            .unwrap();
        assert_eq!(rig.verdict(&ssh_to(address)), expected);
    }
}

#[test]
fn rules_too_large_for_the_kernel_are_refused_by_name() {
    let pair = |n| format!("AND,((DST-PORT,{n}-9999),(SRC-PORT,{})),REJECT", 2 * n);
    let rules: Vec<_> = (0..1100).map(pair).collect();
    let rules: Vec<_> = rules.iter().map(String::as_str).collect();
    let error = router_in(Path::new(""), &rules, "").unwrap_err();
    assert!(error.contains("`AND,((DST-PORT,") && error.contains("entries in the kernel"));
}
