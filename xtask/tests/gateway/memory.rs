//! `memory-budget` under overload. A debug build is larger than a released one, so each test sets
//! the budget from what the gateway takes at rest; `cargo xtask bench budget` has the real totals.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;
use xtask::lab::*;

use crate::support::*;

const MIB: u64 = 1 << 20;
/// What a budget of 32 leaves a released gateway for traffic.
const USUAL_ROOM: u64 = 20;
/// The least that traffic gets under any budget.
const MIN_ROOM: u64 = 6;

struct Home {
    gateway: Gateway,
    server: Server,
    lab: Lab,
    /// In MiB.
    budget: u64,
    /// In bytes: a quarter more than the budget.
    bound: u64,
}

impl Home {
    /// With a budget that leaves `room` MiB for traffic.
    fn with_room(room: u64) -> Self {
        let lab = Lab::new();
        let server = lab.server();
        let gateway = lab.gateway(&config(&[server.node()], "memory-budget: 32"));
        warm_up(&lab, &gateway);
        let rest = Footprint::of(&lab.router, &gateway).total().div_ceil(MIB);
        let budget = (rest + room).max(16);
        let home = Self {
            bound: budget.max(rest + MIN_ROOM) * MIB + budget * MIB / 4,
            gateway,
            server,
            lab,
            budget,
        };
        home.reload("");
        home
    }

    fn reload(&self, more: &str) {
        let rest = format!("memory-budget: {}\n{CONTROLLER}{more}", self.budget);
        let yaml = config(&[self.server.node()], &rest);
        self.gateway.reload(&yaml).unwrap();
    }

    #[track_caller]
    fn within_budget<T>(&self, work: impl FnOnce() -> T) -> T {
        let (peak, outcome) = Footprint::peak_during(&self.lab.router, &self.gateway, work);
        println!("a budget of {} MiB: {peak:?}", self.budget);
        assert!(peak.total() < self.bound, "{peak:?}, over {}", self.bound);
        outcome
    }

    /// Waits until nothing more comes from the node, and the gateway has had time to act on that.
    fn wait_for_stall(&self) {
        wait_within(patience() * 2, "every buffer on the way to fill", || {
            let before = self.gateway.stat("bytes_down");
            std::thread::sleep(Duration::from_secs(2));
            self.gateway.stat("bytes_down") == before
        });
    }

    /// The largest value of one field of `ss` among the sessions.
    fn largest(&self, field: &str) -> u64 {
        let filter = format!("-tmiO dst {}", self.server.endpoint());
        let lines = self.lab.router.ss(&filter);
        let words = lines.iter().flat_map(|line| line.split([' ', ',']));
        let values = words.filter_map(|word| word.strip_prefix(field)?.parse().ok());
        values.max().unwrap_or(0)
    }
}

fn memory(gateway: &Gateway, field: &str) -> u64 {
    gateway.status()["memory"][field].as_u64().unwrap()
}

fn doctor_on_memory(gateway: &Gateway) -> Value {
    let mut doctor = gateway.command();
    let doctor = doctor.args(["doctor", "--json", "-c"]);
    let output = doctor.arg(gateway.config_path()).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let mut checks = report["checks"].as_array().unwrap().iter();
    checks.find(|it| it["subject"] == "memory").unwrap().clone()
}

/// Reads on in a download with seed 0, past all that was buffered for it.
fn resume(download: &mut TcpStream, length: usize) -> std::io::Result<()> {
    let mut bytes = vec![0; length];
    download.read_exact(&mut bytes)?;
    assert!(bytes == payload::bytes(0, length));
    Ok(())
}

#[test]
fn three_hundred_stalled_downloads_fit_and_cost_a_neighbour_nothing() {
    let home = Home::with_room(USUAL_ROOM);
    home.lab.limit_far_buffers();
    let neighbour = home.lab.neighbour();
    let mut video = neighbour.connect(Service::Source).unwrap();
    let request = [0, ENDLESS].map(u64::to_be_bytes).concat();
    video.write_all(&request).unwrap();
    let stalled = home.within_budget(|| {
        let mut stalled = Vec::new();
        // A debug build on a busy machine cannot dial 300 sessions before the flows give up.
        for _ in 0..10 {
            stalled.extend(home.lab.stall_downloads(30));
            for download in &stalled {
                let _ = download.peek(&mut [0]);
            }
        }
        home.wait_for_stall();
        neighbour.load_page().unwrap();
        stalled
    });
    let kernel = Footprint::of(&home.lab.router, &home.gateway).total();
    let reported = memory(&home.gateway, "used_bytes");
    assert!(
        reported.abs_diff(kernel) < kernel / 8,
        "{reported} {kernel}"
    );

    // Each is either still open, or counted as shed.
    let (open, shed) = (
        home.gateway.stat("open_flows"),
        home.gateway.stat("flows_shed"),
    );
    println!("{open} open, {shed} shed");
    assert!(open + shed > 300 && open > 20, "{open} open, {shed} shed");
    resume(&mut video, 2 << 20).unwrap();
    let resumed = stalled.into_iter().map(|mut it| resume(&mut it, 1 << 20));
    assert_eq!(resumed.flatten().take(8).count(), 8);
}

#[test]
fn two_thousand_udp_sockets_fit_through_an_outage() {
    let home = Home::with_room(USUAL_ROOM);
    let outage = home.lab.black_hole(Direction::Both, home.server.endpoint());
    let _sockets = home.within_budget(|| home.lab.flood_datagrams(2000, 25));
    assert!(home.gateway.stat("udp_dropped") > 0);
    drop(outage);
    let neighbour = home.lab.neighbour();
    wait_until("a neighbour's datagrams to pass", || {
        // A new socket for each try, or one late echo would be taken for the next one's.
        let call = neighbour.udp();
        call.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
        udp_echo_on(&call, ORIGIN.v4, 1200).is_ok()
    });
}

#[test]
fn a_flood_of_flows_is_shed_for_its_device_alone_and_every_view_says_so() {
    let home = Home::with_room(10);
    let Home { gateway, lab, .. } = &home;
    assert_eq!(memory(gateway, "refused"), 0);
    let mut served = home.within_budget(|| lab.flood_flows(2000));
    assert!((100..1500).contains(&served.len()), "{}", served.len());
    lab.neighbour().load_page().unwrap();
    for flow in served.iter_mut().step_by(10) {
        echo_on(flow, 32).unwrap();
    }

    gateway.wait_log("is short: refusing the busiest devices' new flows");
    let refused = 2000 - served.len() as u64;
    wait_until("the count", || memory(gateway, "refused") == refused);
    assert_eq!(gateway.stat("flows_shed"), refused);
    let screen = gateway.cli(&["status", "--no-audit"]).unwrap();
    assert!(screen.contains("`memory-budget` ran short"), "{screen}");
    let check = doctor_on_memory(gateway);
    assert!(check["ok"] == false && check["detail"].to_string().contains("ran short"));
    let metrics = local_api(lab).call("GET", "/metrics", "").body;
    assert!(metrics.contains(&format!("anytls_memory_refused_total {refused}\n")));

    drop(served);
    gateway.wait_stat("open_flows", 0);
    assert_eq!(lab.flood_flows(100).len(), 100);
}

#[test]
fn paused_videos_survive_among_two_thousand_connections() {
    let home = Home::with_room(28);
    let (_idle, videos) = home.within_budget(|| {
        let idle = home.lab.flood_flows(2000);
        let videos = home.lab.stall_downloads(5);
        home.wait_for_stall();
        // Longer than a stalled reader may keep a neighbour waiting.
        std::thread::sleep(Duration::from_secs(4));
        (idle, videos)
    });
    assert_eq!(home.gateway.stat("open_flows"), 2005);
    for mut video in videos {
        resume(&mut video, 2 << 20).unwrap();
    }
}

#[test]
fn a_download_is_taken_only_if_what_it_becomes_fits() {
    let home = Home::with_room(9);
    let outcome = |name: &str, behavior: &str, bytes: usize, line| {
        let url = home.lab.serve_list(bytes, line);
        let list = format!("{name}: {{type: http, behavior: {behavior}, url: '{url}'}}");
        let rules = format!("rules: ['RULE-SET,{name},REJECT', 'MATCH,node']");
        home.reload(&format!("rule-providers: {{{list}}}\n{rules}"));
        let label = format!("rule provider `{name}` is ");
        wait_within(patience() * 3, "the download to end", || {
            home.gateway.log().contains(&label)
        });
        home.gateway.wait_log(&label)
    };
    home.within_budget(|| {
        let refused = "is not updated: it needs more memory than is left of `memory-budget`";
        for (line, expected) in [
            (
                outcome("long", "domain", 4 << 20, lines::long_name),
                "is updated",
            ),
            (
                outcome("many", "domain", 32 << 20, lines::short_name),
                refused,
            ),
            (
                outcome("prefixes", "ipcidr", 2 << 20, lines::prefix),
                refused,
            ),
            (
                outcome("regexes", "classical", 20_000, lines::expression),
                refused,
            ),
        ] {
            assert!(line.contains(expected), "{line}");
        }
    });
    home.lab.lan.download(ORIGIN.v4, 1 << 20).unwrap();
}

#[test]
fn a_dashboard_whose_index_of_entries_would_fill_the_memory_is_refused() {
    const ENTRIES: u16 = 60_000;
    const NAME_BYTES: u16 = 120;
    // Only a zip's central directory and its end record, with every field that may be zero.
    let mut archive = Vec::new();
    for index in 0..ENTRIES {
        let name = format!("{index:0width$}", width = NAME_BYTES.into());
        let length = NAME_BYTES.to_le_bytes();
        archive.extend(
            [
                b"PK\x01\x02",
                &[0; 24][..],
                &length,
                &[0; 16],
                name.as_bytes(),
            ]
            .concat(),
        );
    }
    let (count, total) = (ENTRIES.to_le_bytes(), u32::try_from(archive.len()).unwrap());
    archive.extend(
        [
            b"PK\x05\x06",
            &[0; 4][..],
            &count,
            &count,
            &total.to_le_bytes(),
            &[0; 6],
        ]
        .concat(),
    );

    let home = Home::with_room(9);
    let site = home.lab.website("files.example", far(80));
    site.put("ui.zip", archive);
    let url = format!("http://{}/ui.zip", far(80).v4);
    home.within_budget(|| {
        home.reload(&format!("external-ui: ui\nexternal-ui-url: {url}"));
        let line = home.gateway.wait_log("the dashboard is not updated");
        assert!(line.contains("it needs more memory"), "{line}");
    });
}

/// Stalled downloads have used up what new sockets get, so this one starts with the least.
#[test]
fn a_fast_flow_on_a_long_path_earns_a_large_window_each_way() {
    const LARGE: u64 = 300_000;
    let home = Home::with_room(USUAL_ROOM);
    let _wire = home.lab.delay(Duration::from_millis(200));
    let _stalled = home.lab.stall_downloads(40);
    home.wait_for_stall();
    let lan = &home.lab.lan;
    let mut bytes = vec![0; 256 * 1024];
    home.within_budget(|| {
        let mut download = lan.start_download(ORIGIN.v4, 0, ENDLESS).unwrap();
        wait_until("much to arrive in one round trip", || {
            (0..2).for_each(|_| download.read_exact(&mut bytes).unwrap());
            home.largest("rcv_space:") > LARGE
        });
        drop(download);
        let mut upload = lan.connect((ORIGIN.v4, Service::Sink.port())).unwrap();
        upload.write_all(&ENDLESS.to_be_bytes()).unwrap();
        wait_until("much to be in flight", || {
            (0..2).for_each(|_| upload.write_all(&bytes).unwrap());
            home.largest("unacked:") * 1400 > LARGE
        });
    });
}

#[test]
fn a_budget_that_the_gateway_alone_fills_is_reported_and_traffic_goes_on() {
    let lab = Lab::new();
    let server = lab.server();
    let names: Vec<String> = (0..16_000)
        .map(|it| format!("DOMAIN-KEYWORD,{}\n", lines::long_name(it)))
        .collect();
    let names = names.concat();
    let path = lab.write("names.txt", names);
    let list = format!(
        "{{type: file, behavior: classical, path: '{}'}}",
        path.display()
    );
    let rules = "rules: ['RULE-SET,big,REJECT', 'MATCH,node']";
    let rest = format!("memory-budget: 16\nrule-providers: {{big: {list}}}\n{rules}");
    let gateway = lab.gateway(&config(&[server.node()], &rest));
    gateway.wait_log("`memory-budget` is 16 MiB, and the gateway needs");
    assert_eq!(doctor_on_memory(&gateway)["ok"], false);
    assert_eq!(lab.flood_flows(100).len(), 100);
    lab.lan.download(ORIGIN.v4, 4 << 20).unwrap();

    let table = lab
        .router
        .sh("bpftool -j map show pinned /sys/fs/bpf/anytls/anytls_tcp");
    assert!(table.contains(r#""max_entries":8192"#), "{table}");
}
