//! The overloads that `memory-budget` is for, in a guest that has little more than the budget.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::guest::{Course, Session};
use crate::lab::{Direction, Node, config, lines, wait_within};

pub const OVERLOADS: Course = Course {
    config: with_a_budget,
    run,
};
const LARGEST_LIST: usize = 32 << 20;
const RECOVERY: Duration = Duration::from_mins(2);

/// The guest has no flash, and a list that it saved would take as much of its memory.
fn with_a_budget(node: Node) -> String {
    config(&[node], "memory-budget: 32\nstate-dir: /tmp/job")
}

fn run(guest: &mut Session<'_>) -> Result<()> {
    let lab = guest.lab;
    lab.limit_far_buffers();
    let mut stalled = Vec::new();
    // An emulated processor cannot dial 300 sessions before the flows give up.
    for _ in 0..15 {
        let more = lab.stall_downloads(20);
        stalled.extend(more.into_iter().filter(|it| it.peek(&mut [0]).is_ok()));
    }
    ensure!(stalled.len() > 200, "{} downloads began", stalled.len());
    sleep(Duration::from_secs(15));
    survives(guest, &format!("{} stalled downloads", stalled.len()))?;
    drop(stalled);

    let served = lab.flood_flows(13_000);
    survives(guest, &format!("13,000 flows, {} served", served.len()))?;
    drop(served);

    let long: fn(u32) -> String = lines::long_name;
    for (name, line, end) in [
        ("long", long, "is updated"),
        ("short", lines::short_name, "is not updated: it needs more"),
    ] {
        let url = lab.serve_list(LARGEST_LIST, line);
        guest.ask(&format!(
            "{{ cat job/config.yaml; \
               echo 'rule-providers: {{{name}: {{type: http, behavior: domain, url: {url}}}}}'; \
               echo 'rules: [\"RULE-SET,{name},REJECT\", \"MATCH,node\"]'; \
             }} >config.yaml; anytls-gateway reload"
        ))?;
        guest.wait_for(&format!("rule provider `{name}` {end}"))?;
        survives(guest, &format!("32 MiB of {name} names"))?;
    }

    let outage = lab.black_hole(Direction::Both, guest.server.endpoint());
    let _sockets = lab.flood_datagrams(2000, 100);
    drop(outage);
    survives(guest, "2,000 UDP sockets in an outage")
}

/// Another device is served, and the kernel has killed nothing.
fn survives(guest: &mut Session<'_>, load: &str) -> Result<()> {
    let neighbour = guest.lab.neighbour();
    wait_within(RECOVERY, "a page", || neighbour.load_page().is_ok());
    let shown = guest.ask("anytls-gateway status --no-audit; free; grep oom_ /proc/vmstat")?;
    let kills = shown.lines().find_map(|it| it.strip_prefix("oom_kill "));
    let kills: u64 = kills.context("the guest counts no kills")?.parse()?;
    guest.check(&format!("killed for want of memory, {load}"), kills, 0)
}
