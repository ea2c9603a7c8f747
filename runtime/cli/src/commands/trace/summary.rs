//! `allfold trace summary`: where one run's time went.

use std::path::PathBuf;

use allfold_trace::units::{bandwidth, bytes, duration};
use allfold_trace::{Analysis, Collective, Link, Part};
use console::style;

use super::{json, open, table};
use crate::base::error::Result;
use crate::terminal::{print_json, say, say_styled};

/// How many collectives and links are listed. JSON has them all.
const COLLECTIVES: usize = 10;
const LINKS: usize = 16;

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// The traces of one run; a folder stands for the traces in it
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(options: &Options) -> Result<()> {
    let (trace, analysis) = open(&options.files)?;
    if options.json {
        return print_json(&json::summary(&trace, &analysis));
    }
    let length = duration(analysis.time_ns.end - analysis.time_ns.start);
    say!("{} spans over {length}", trace.spans().len())?;
    if analysis.activities.is_empty() && analysis.collectives.is_empty() {
        return say!("No kernel, copy or collective was recorded.");
    }
    say_styled!("\n{}", style("findings").bold())?;
    for finding in &analysis.findings {
        say!("- {}", finding.text)?;
    }
    if analysis.findings.is_empty() {
        say!("none: no late rank, slow link or missed overlap costs a tenth of the run")?;
    }
    ranks(&analysis)?;
    critical_path(&analysis)?;
    collectives(&analysis.collectives)?;
    links(&analysis.links)
}

fn ranks(analysis: &Analysis) -> Result<()> {
    let headers = [
        "overlap", "span", "idle", "compute", "comm", "copy", "exposed", "hidden",
    ];
    let rows = analysis.activities.iter().map(|activity| {
        let summary = &activity.summary;
        [
            activity.name.clone(),
            duration(summary.span_ns),
            duration(summary.idle_ns),
            duration(summary.compute_ns),
            duration(summary.comm_ns),
            duration(summary.copy_ns),
            duration(summary.exposed_ns),
            share(summary.hidden_ns, summary.hidden_ns + summary.exposed_ns),
        ]
    });
    table::print(headers, rows)
}

fn critical_path(analysis: &Analysis) -> Result<()> {
    let path = &analysis.critical_path;
    let parts = Part::ALL.map(|part| (part.label(), path.total_ns(part)));
    let rows = (parts.into_iter().filter(|&(_, ns)| ns > 0))
        .map(|(label, ns)| [label.into(), duration(ns), share(ns, path.length_ns())]);
    table::print(["critical path", "time", "share"], rows)
}

fn collectives(all: &[Collective]) -> Result<()> {
    let mut longest: Vec<_> = all.iter().collect();
    longest.sort_by_key(|collective| -collective.duration_ns());
    let title = match all.len() {
        ..=COLLECTIVES => "collectives".to_owned(),
        count => format!("longest of {count} collectives"),
    };
    let headers = [
        &title,
        "size",
        "time",
        "waiting",
        "queued",
        "transfer",
        "arithmetic",
        "relay",
        "last rank",
    ];
    let rows = longest.iter().take(COLLECTIVES).map(|collective| {
        let split = collective.split;
        [
            collective.name.clone(),
            collective.bytes.map_or("-".into(), bytes),
            duration(collective.duration_ns()),
            duration(split.waiting_ns),
            duration(split.queued_ns),
            duration(split.transfer_ns),
            duration(split.arithmetic_ns),
            duration(split.relay_ns),
            (collective.late_rank).map_or("-".into(), |rank| rank.to_string()),
        ]
    });
    table::print(headers, rows)
}

fn links(all: &[Link]) -> Result<()> {
    let mut busiest: Vec<_> = all.iter().collect();
    let mut title = "links".to_owned();
    if all.len() > LINKS {
        busiest.sort_by_key(|link| -link.busy_ns);
        title = format!("busiest of {} links", all.len());
    }
    let rows = busiest.iter().take(LINKS).map(|link| {
        [
            format!("{} -> {}  {}", link.from, link.to, link.name),
            if link.by_host { "host" } else { "device" }.into(),
            link.copies.to_string(),
            bytes(link.bytes),
            duration(link.busy_ns),
            link.bandwidth().map_or("-".into(), bandwidth),
        ]
    });
    table::print([&title, "by", "copies", "size", "busy", "bandwidth"], rows)
}

fn share(part_ns: i64, whole_ns: i64) -> String {
    match whole_ns {
        0 => "-".into(),
        _ => format!("{:.1}%", 100.0 * part_ns as f64 / whole_ns as f64),
    }
}
