use std::cell::Cell;
use std::time::Duration;

use tokio::time::Instant;

use super::*;
use crate::net::Address;
use crate::outbound::group::Criteria;
use crate::outbound::health::Health;

struct Bench {
    table: ExitTable,
    context: Context,
    now: Instant,
}

impl Bench {
    fn new(groups: &str) -> Self {
        Self {
            table: load(&file(groups)).unwrap().0,
            context: Context::default(),
            now: Instant::now(),
        }
    }

    fn change(&mut self, node: &str, change: impl FnOnce(&mut Health, Instant)) {
        self.now += Duration::from_secs(1);
        change(
            &mut self
                .table
                .get(node)
                .unwrap()
                .health(&self.context)
                .unwrap()
                .lock(),
            self.now,
        );
        self.context.changed();
    }

    fn fail(&mut self, node: &str) {
        self.change(node, |health, now| health.fail(now, "gone".into(), None));
    }

    fn answer(&mut self, node: &str, milliseconds: u64) {
        self.change(node, |health, now| {
            health.answer(now, Duration::from_millis(milliseconds));
        });
    }

    fn select(&self, group: &str, member: &str) {
        self.context.selections.set(group, Some(member));
        self.context.changed();
    }

    fn pick_for(&self, destination: &Address, excluded: &[&str]) -> String {
        let excluded = &|name: &str| excluded.contains(&name);
        let criteria = Criteria {
            destination,
            // These tests use port 53 for UDP.
            is_udp: destination.port() == 53,
            affinity: Affinity::default(),
            excluded,
            is_for_flow: true,
        };
        let end = self.table.get("g").unwrap().pick(&self.context, &criteria);
        end.as_ref().map_or("nothing", Exit::name).into()
    }

    /// Where the group `g` sends a flow.
    fn pick(&self) -> String {
        self.pick_for(&to("example.org"), &[])
    }
}

fn to(host: &str) -> Address {
    Address::new(host, 443).unwrap()
}

#[test]
fn fallback_takes_its_first_node_back_once_that_is_steady() {
    let mut bench = Bench::new("{name: g, type: fallback, proxies: [a, b]}");
    assert_eq!(bench.pick(), "a");
    assert_eq!(bench.pick_for(&to("h"), &["a"]), "b");
    bench.fail("a");
    for _ in 0..6 {
        assert_eq!(bench.pick(), "b");
        bench.answer("a", 10);
    }
    assert_eq!(bench.pick(), "a");
}

#[test]
fn when_all_are_down_the_last_to_work_is_tried_and_direct_only_if_listed() {
    for (more, expected) in [("", "b"), (", DIRECT", "DIRECT")] {
        let mut bench = Bench::new(&format!(
            "{{name: g, type: fallback, proxies: [a, b, d{more}]}}"
        ));
        bench.answer("a", 10);
        bench.answer("b", 10);
        for node in ["b", "a", "d"] {
            bench.fail(node);
        }
        assert_eq!(bench.pick(), expected);
    }
}

#[test]
fn a_failing_page_demotes_a_node_but_never_below_direct() {
    let mut bench =
        Bench::new("{name: g, type: fallback, proxies: [a, b, DIRECT], url: 'http://h/'}");
    let page = bench.table.group("g").unwrap().page().unwrap().clone();
    for (node, expected) in [("a", "b"), ("b", "a")] {
        bench.change(node, |health, now| {
            health.read_page(now, &page, Err("blocked".into()));
        });
        assert_eq!(bench.pick(), expected);
    }
}

#[test]
fn url_test_switches_only_past_its_tolerance() {
    let mut bench = Bench::new("{name: g, type: url-test, proxies: [a, b], tolerance: 50}");
    for (node, latency, expected) in [
        ("b", 100, "b"),
        ("a", 50, "b"),
        ("a", 49, "a"),
        ("a", 150, "a"),
        ("a", 151, "b"),
    ] {
        bench.answer(node, latency);
        assert_eq!(bench.pick(), expected, "{node} at {latency}");
    }
    bench.select("g", "a");
    assert_eq!(bench.pick(), "a");
    bench.fail("a");
    assert_eq!(bench.pick(), "b");
}

#[test]
fn hashing_keeps_a_site_on_one_node_and_moves_only_those_of_a_failed_one() {
    let mut bench = Bench::new("{name: g, type: load-balance, proxies: [a, b, d]}");
    let spread = |bench: &Bench, prefix: &str| -> Vec<_> {
        (0..300)
            .map(|site| bench.pick_for(&to(&format!("{prefix}site{site}.co.uk")), &[]))
            .collect()
    };
    let before = spread(&bench, "");
    assert_eq!(spread(&bench, "img.cdn."), before);
    for node in ["a", "b", "d"] {
        assert!((70..130).contains(&before.iter().filter(|it| *it == node).count()));
    }
    bench.fail("b");
    for (before, after) in before.iter().zip(spread(&bench, "")) {
        assert_eq!(*before == after, before != "b");
    }
}

#[test]
fn round_robin_goes_round_the_healthy() {
    let mut bench =
        Bench::new("{name: g, type: load-balance, strategy: round-robin, proxies: [a, b, d]}");
    bench.fail("b");
    assert_eq!([(); 4].map(|()| bench.pick()), ["a", "d", "a", "d"]);
}

#[test]
fn nested_groups_pass_on_their_health_and_udp_skips_what_lacks_it() {
    let mut bench = Bench::new(
        "{name: g, type: fallback, proxies: [inner, d]}, {name: inner, type: select, proxies: [c, a]}",
    );
    assert_eq!(bench.pick(), "c");
    assert_eq!(
        bench.pick_for(&Address::Ip(([203, 0, 113, 1], 53).into()), &[]),
        "d"
    );
    bench.fail("c");
    assert_eq!(bench.pick(), "d");
    bench.select("inner", "a");
    assert_eq!(bench.pick(), "a");
}

#[test]
fn a_selection_holds_though_it_is_down_and_never_decays_to_direct() {
    let mut bench = Bench::new("{name: g, type: select, proxies: [DIRECT, a, b]}");
    assert_eq!(
        bench
            .table
            .shortcuts(|group| bench.context.selections.get(group))["g"],
        Target::Direct
    );
    bench.select("g", "b");
    bench.fail("b");
    assert_eq!(bench.pick(), "b");
    bench.select("g", "a node that has left the list");
    assert_eq!(bench.pick(), "a");
    assert!(
        bench
            .table
            .shortcuts(|group| bench.context.selections.get(group))
            .is_empty()
    );
}

/// There are 8^15 ways from `g` to the node.
#[test]
fn each_group_of_a_diamond_is_asked_once() {
    let mut groups = Vec::new();
    for level in 1..16 {
        let below: Vec<_> = (0..8).map(|n| format!("g{}-{n}", level + 1)).collect();
        let below = if level == 15 {
            "c".into()
        } else {
            below.join(",")
        };
        for n in 0..8 {
            let kind = ["fallback", "load-balance", "url-test"][n % 3];
            groups.push(format!(
                "{{name: g{level}-{n}, type: {kind}, proxies: [{below}]}}"
            ));
        }
    }
    groups.push("{name: g, type: fallback, proxies: [g1-0, g1-1]}".into());
    let bench = Bench::new(&groups.join(","));
    let asked = Cell::new(0);
    let criteria = Criteria {
        destination: &to("h"),
        is_udp: false,
        affinity: Affinity::default(),
        excluded: &|_| {
            asked.set(asked.get() + 1);
            true
        },
        is_for_flow: true,
    };
    let g = bench.table.get("g").unwrap();
    assert!(g.pick(&bench.context, &criteria).is_none());
    // A group that balances asks its favourite first, and then all members.
    assert_eq!(asked.get(), 8 + 3);
    assert_eq!(bench.pick(), "c");
    assert_eq!(
        bench.pick_for(&Address::new("h", 53).unwrap(), &[]),
        "nothing"
    );
}

#[test]
fn only_selections_lead_to_pass() {
    let bench = Bench::new(
        "{name: g, type: fallback, proxies: [PASS, inner, b]},
         {name: outer, type: select, proxies: [inner], disable-udp: true},
         {name: inner, type: select, proxies: [PASS, a]}",
    );
    let passing = |selection: Option<&str>| {
        let shortcuts = bench
            .table
            .shortcuts(|it| selection.filter(|_| it == "inner").map(Into::into));
        ["g", "outer", "inner"].map(|it| shortcuts.get(it).is_some_and(Target::passes))
    };
    assert_eq!((passing(None), &*bench.pick()), ([false, true, true], "b"));
    bench.select("inner", "a");
    assert_eq!((passing(Some("a")), &*bench.pick()), ([false; 3], "a"));
}

#[test]
fn an_empty_group_has_its_fallback_and_one_that_rejects_is_passed_over() {
    let empty = "type: url-test, include-all: true, filter: none, empty-fallback";
    let bench = Bench::new(&format!(
        "{{name: g, type: fallback, proxies: [x, y, a]}},
         {{name: x, {empty}: REJECT}}, {{name: y, {empty}: d}}"
    ));
    assert_eq!(bench.pick(), "d");
    assert_eq!(bench.table.warnings().lines(), [""; 0]);
}
