//! The end checks, and the plots.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use super::faults::Fault;
use super::load::Counts;
use super::watch::{Rest, Sample, Timeline};
use crate::lab::stretch;
use crate::publish::{Report, Svg, figure, provenance, real};

pub struct Outcome {
    pub counts: Counts,
    pub faults: BTreeMap<Fault, u32>,
    pub slowest_recovery: Duration,
    /// At rest after the warm-up.
    pub warm: Rest,
    pub end: Rest,
    pub audit_passed: bool,
    pub stop_time: Duration,
    pub stopped_cleanly: bool,
    pub timeline: Timeline,
}

/// What must hold, what was found, and whether that passes.
type Check = (&'static str, String, bool);

impl Outcome {
    pub fn passed(&self) -> bool {
        self.checks().iter().all(|&(_, _, passed)| passed)
    }

    pub fn report(&self) -> Report {
        let faults = self.faults.iter();
        let faults: Vec<String> = faults
            .map(|(it, count)| format!("{count} {}", it.plural()))
            .collect();
        let mut markdown = format!(
            "{}\n\n{} flows succeeded in {:.0} s, through {}. Another {} failed while a fault was \
             on. After the worst fault, 16 new flows in a row had worked within {:.1} s of its end.\n\n\
             | Check | Found | |\n|---|---|---|\n",
            provenance(),
            self.counts.succeeded,
            self.timeline.samples.last().map_or(0.0, |it| it.seconds),
            faults.join(", "),
            self.counts.excused,
            self.slowest_recovery.as_secs_f64(),
        );
        for (check, found, passed) in self.checks() {
            let word = if passed { "passed" } else { "**failed**" };
            let _ = writeln!(markdown, "| {check} | {found} | {word} |");
        }
        Report {
            page: "reliability",
            markdown,
            picture: plots(&self.timeline),
        }
    }

    fn checks(&self) -> Vec<Check> {
        let Self {
            warm, end, counts, ..
        } = self;
        let none = |check, count: u64| (check, count.to_string(), count == 0);
        let level = |check, read: fn(&Rest) -> u64| {
            let found = format!("{} when warm, {} at the end", read(warm), read(end));
            (check, found, read(end) <= read(warm))
        };
        let mib = |rest: &Rest| figure(real(rest.rss_kib) / 1024.0);
        vec![
            none(
                "No flow gets a wrong byte, or a clean end too soon",
                counts.corrupt,
            ),
            none(
                "No flow fails outside a fault, reloads and node changes included",
                counts.unexcused,
            ),
            (
                "No connection is lost to delay, loss, an outage or a black hole",
                format!("{} of {}", counts.lost_on_bad_path, counts.on_bad_path),
                counts.lost_on_bad_path == 0 && counts.on_bad_path > 0,
            ),
            none("No stream, UDP flow or dial is left", end.unfinished),
            none("No byte is left in a buffer", end.buffered_bytes),
            none("No socket is left in `CLOSE_WAIT`", end.close_wait),
            level("Descriptors are at their baseline", |it| it.descriptors),
            level("Tasks are at their baseline", |it| it.tasks),
            level("Retired pools are gone", |it| it.dialers),
            (
                "Resident memory is within 10% of its warm level",
                format!("{} MiB when warm, {} MiB at the end", mib(warm), mib(end)),
                end.rss_kib * 10 <= warm.rss_kib * 11,
            ),
            (
                "`sessions` in the BPF map equals the sockets in `ss`",
                format!("{} and {}", end.sessions, end.sockets),
                end.sessions == end.sockets,
            ),
            none(
                "The audit of `status` finds no mismatch",
                (!self.audit_passed).into(),
            ),
            (
                "SIGTERM ends it cleanly within 3 s",
                format!("{:.2} s", self.stop_time.as_secs_f64()),
                self.stopped_cleanly && self.stop_time < stretch(Duration::from_secs(3)),
            ),
        ]
    }
}

fn plots(timeline: &Timeline) -> Svg {
    const LEFT: f64 = 50.0;
    const WIDTH: f64 = 650.0;
    const HEIGHT: f64 = 110.0;
    type Level = fn(&Sample) -> f64;
    let panels: [(&str, Level); 3] = [
        ("Resident memory, MiB", |it| it.rss_mib),
        ("Descriptors", |it| it.descriptors),
        ("Sessions", |it| it.sessions),
    ];
    let samples = &timeline.samples;
    let length = samples.last().map_or(1.0, |it| it.seconds);
    let x = |seconds: f64| LEFT + WIDTH * seconds / length;

    let mut svg = Svg::new(720.0, 490.0);
    svg.label((LEFT + WIDTH, 22.0), "end", "Red ticks mark faults.");
    for (index, (title, level)) in panels.into_iter().enumerate() {
        let top = 30.0 + 155.0 * real(index);
        let bottom = top + HEIGHT;
        let highest = samples.iter().map(level).fold(1.0, f64::max).ceil();
        svg.label((LEFT, top - 8.0), "start", title);
        svg.label((LEFT - 6.0, top + 8.0), "end", &highest.to_string());
        svg.label((LEFT - 6.0, bottom), "end", "0");
        svg.label(
            (LEFT + WIDTH, bottom + 18.0),
            "end",
            &format!("{length:.0} s"),
        );
        svg.line(
            [(LEFT, top), (LEFT, bottom), (LEFT + WIDTH, bottom)],
            "gray",
        );
        for &fault in &timeline.faults {
            svg.line([(x(fault), bottom), (x(fault), bottom + 5.0)], "#d62728");
        }
        let point = |it: &Sample| (x(it.seconds), bottom - HEIGHT * level(it) / highest);
        svg.line(samples.iter().map(point), "#1f77b4");
    }
    svg
}
