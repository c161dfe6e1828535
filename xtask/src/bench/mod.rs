//! `cargo xtask bench`: our gateway, sing-box and mihomo, in turn in one lab.

mod bad_path;
mod budget;
mod bulk;
mod direct;
mod downloads;
mod firewall;
mod first_byte;
mod kernel;
mod memory;
mod nodes;
mod recovery;
mod report;
mod results;
mod rules;
mod small;
mod stage;
mod template;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use self::results::{Readings, Results};
use self::stage::{Contender, Stage};
use crate::shell;
use crate::subject::Subject;

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: everything]
    rows: Vec<Row>,
    /// Measure only these gateways
    #[arg(long, value_delimiter = ',', default_values = ["ours", "sing-box", "mihomo"])]
    only: Vec<Contender>,
    /// How many times to measure each; the slow rows take a third as many
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..=15))]
    rounds: u8,
    /// Also write the figures into docs/performance.md: those of every row, or of `bad-path` alone
    #[arg(long, conflicts_with = "only")]
    docs: bool,
    /// A mihomo config whose rules use geodata, for the `template` row, which is left out without
    #[arg(long, value_name = "FILE")]
    template: Option<PathBuf>,
    #[command(flatten)]
    subject: Subject,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Row {
    /// CPU per GiB and throughput of one flow
    Download,
    Upload,
    /// Both with ChaCha20
    Chacha,
    /// CPU per short flow
    Short,
    /// What `lan.firewall: obey` adds to a short flow
    Firewall,
    /// CPU per datagram
    Udp,
    /// Memory at rest and with 2,000 flows
    Memory,
    /// Round trips from a query to the first byte after a quiet spell, on an 80 ms path
    FirstByte,
    /// Throughput of 8 and 64 flows, and the delay of small requests beside them
    Parallel,
    /// 800 against 8,000 open flows, and the memory that comes back
    Scale,
    /// Direct traffic against plain forwarding, and the BPF programs' time per packet
    Direct,
    /// New flows after every session was silently dropped
    Recovery,
    /// What twenty stalled readers cost
    Stalled,
    /// All memory under `memory-budget: 32` through four overloads, and a fast flow under it
    Budget,
    /// Memory and time to start with a country's domains and prefixes, and ten times as many
    Rules,
    /// Peak memory while real geodata and the largest lists are downloaded
    FirstBoot,
    /// Start, memory and CPU for each page under `--template`, beside mihomo
    Template,
    /// Time and memory for a subscription of 1,000 nodes
    Subscription,
    /// New flows after the node of a fallback group has died
    Failover,
    /// Outages, loss, a burst, a noisy neighbour and idle connections, on a long path
    BadPath,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(
        !args.docs || matches!(args.rows[..], [] | [Row::BadPath]),
        "--docs needs every row, or `bad-path` alone"
    );
    ensure!(
        args.template.is_some()
            || !(args.rows.contains(&Row::Template) || (args.docs && args.rows.is_empty())),
        "the `template` row needs --template FILE"
    );
    shell::require(&[("iperf3", "iperf3")])?;
    crate::lab::tools::fetch_all();
    let binary = args.subject.prepare_as_root(true)?;
    let stage = Stage::new(&binary);
    let rows = match &args.rows[..] {
        [] => Row::value_variants(),
        chosen => chosen,
    };

    let (mut results, mut bad_paths) = (Results::default(), Results::default());
    let mut failures = 0;
    let start = Instant::now();
    for &row in rows {
        let results = match row {
            Row::BadPath => &mut bad_paths,
            _ => &mut results,
        };
        row.measure(&stage, args, &mut |who, outcome| {
            eprint!("[{:>3} s] {row:?}, {who}: ", start.elapsed().as_secs());
            match outcome {
                Ok(readings) => eprintln!("{}", results.add(who, &readings)),
                Err(error) => {
                    eprintln!("failed: {error:#}");
                    failures += 1;
                }
            }
        });
    }
    let into_docs = args.docs && failures == 0;
    if !results.0.is_empty() {
        report::write(&results, args.rounds).publish(into_docs)?;
    }
    if !bad_paths.0.is_empty() {
        report::bad_paths(&bad_paths).publish(into_docs)?;
    }
    ensure!(failures == 0, "{failures} measurements failed");
    Ok(())
}

impl Row {
    fn measure(
        self,
        stage: &Stage,
        args: &Args,
        note: &mut dyn FnMut(Contender, Result<Readings>),
    ) {
        let rounds = match self {
            Self::Scale | Self::Budget | Self::FirstBoot | Self::Subscription | Self::Failover => {
                args.rounds.div_ceil(3)
            }
            _ => args.rounds,
        };
        // Taking turns spreads the machine's drift over all of them.
        let turns = (0..rounds).flat_map(|_| args.only.iter().copied());
        let measure = match self {
            Self::Download => bulk::download,
            Self::Upload => bulk::upload,
            Self::Chacha => bulk::chacha,
            Self::Short => small::short_flows,
            Self::Firewall => firewall::obey_against_skip,
            Self::Udp => small::datagrams,
            Self::Memory => memory::resident,
            Self::FirstByte => return first_byte::after_quiet(stage, turns, note),
            Self::Parallel => bulk::parallel,
            Self::Scale => memory::scale,
            Self::Direct => direct::against_forwarding,
            Self::Recovery => recovery::silent_drop,
            Self::Subscription => nodes::subscription,
            Self::Failover => nodes::failover,
            Self::Budget => budget::overloads,
            Self::Rules => rules::large,
            Self::FirstBoot => downloads::first_boot,
            Self::Template => {
                let Some(file) = &args.template else { return };
                let measure = |who| template::whole_cost(&stage.binary, who, file);
                return turns.for_each(|who| note(who, measure(who)));
            }
            Self::Stalled => recovery::stalled_readers,
            Self::BadPath => return bad_path::run(&stage.binary, &args.only, rounds, note),
        };
        turns.for_each(|who| note(who, measure(stage, who)));
    }
}
