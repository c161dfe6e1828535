//! The tables and the chart.

use std::fmt::Write;

use clap::ValueEnum;

use super::Contender;
use super::results::{Results, Samples, Spread, Target};
use crate::publish::{Report, Section, Svg, figure, provenance, real};

pub fn write(results: &Results, rounds: u8) -> Report {
    let is_main = |it: &&Samples| matches!(it.measure.target, Target::Ratio(_));
    let (main, others): (Vec<_>, Vec<_>) = results.0.iter().partition(is_main);
    let mut markdown = format!(
        "{} Each figure is the median of its rounds ({rounds} at most), with the lowest and the \
         highest in brackets. The ratio is ours over the better peer's.\n",
        provenance()
    );
    for (rows, last_column) in [(&main, "Ratio"), (&others, "Target")] {
        if !rows.is_empty() {
            markdown += &table(rows, last_column);
        }
    }
    Report {
        page: "performance",
        markdown,
        picture: chart(&main),
    }
}

pub fn bad_paths(results: &Results) -> Section {
    let rows: Vec<_> = results.0.iter().collect();
    let table = table(&rows, "Within 10% of the better peer");
    Section {
        page: "performance",
        name: "bad-path",
        markdown: format!("{}\n{table}", provenance()),
    }
}

fn table(rows: &[&Samples], last_column: &str) -> String {
    let names = Contender::value_variants().iter().map(Contender::to_string);
    let names = names.collect::<Vec<_>>().join(" | ");
    let mut table = format!("\n| Measure | {names} | {last_column} |\n|---|--:|--:|--:|---|\n");
    for row in rows {
        let cells = Contender::value_variants().iter();
        let cells = cells.map(|&who| row.spread(who).map(cell).unwrap_or_default());
        let cells = cells.collect::<Vec<_>>().join(" | ");
        let _ = writeln!(
            table,
            "| {} | {cells} | {} |",
            row.measure.title,
            verdict(row)
        );
    }
    table
}

fn cell(spread: Spread) -> String {
    let [least, median, most] = [spread.least, spread.median, spread.most].map(figure);
    if least == most {
        return median;
    }
    format!("{median} ({least}–{most})")
}

fn verdict(row: &Samples) -> String {
    let Some(met) = row.is_met() else {
        return String::new();
    };
    let word = if met { "met" } else { "**missed**" };
    match (row.measure.target, row.ratio()) {
        (Target::Ratio(most), Some(ratio)) => format!("**{ratio:.2}**, target {most}: {word}"),
        (Target::AtMost(most), _) => format!("at most {most}: {word}"),
        (Target::AtLeast(least), _) => format!("at least {least}: {word}"),
        (Target::NearLowestPeer | Target::NearHighestPeer, _) => word.to_owned(),
        _ => String::new(),
    }
}

/// A group of bars a measure, each group on a scale of its own.
fn chart(rows: &[&Samples]) -> Svg {
    const GROUP: f64 = 84.0;
    const LEFT: f64 = 120.0;
    const LONGEST: f64 = 520.0;
    let mut svg = Svg::new(720.0, 36.0 + GROUP * real(rows.len()));
    svg.label(
        (710.0, 18.0),
        "end",
        "Shorter is better. Lines show the spread.",
    );
    for (index, row) in rows.iter().enumerate() {
        let mut y = 40.0 + GROUP * real(index);
        svg.label((10.0, y), "start", row.measure.title);
        let bars = Contender::value_variants().iter();
        let bars: Vec<_> = bars
            .filter_map(|&who| Some((who, row.spread(who)?)))
            .collect();
        let scale = LONGEST / bars.iter().map(|(_, it)| it.most).fold(0.0, f64::max);
        for (who, spread) in bars {
            y += 18.0;
            let colour = if who == Contender::Ours {
                "#1f77b4"
            } else {
                "#b8bec6"
            };
            let [from, to] = [spread.least, spread.most].map(|value| LEFT + value * scale);
            svg.label((LEFT - 8.0, y), "end", &who.to_string());
            svg.bar((LEFT, y - 11.0), (spread.median * scale, 14.0), colour);
            svg.line([(from, y - 4.0), (to, y - 4.0)], "black");
            svg.label((to + 6.0, y), "start", &figure(spread.median));
        }
    }
    svg
}
