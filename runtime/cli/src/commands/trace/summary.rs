//! `allfold trace summary`: where one run's time went.

use std::path::PathBuf;

use allfold_trace::units::{bandwidth, bytes, duration};
use allfold_trace::{Analysis, Cause, Collective, Kernel, Link, Part, Step, Table, Trace};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use console::style;

use super::{Reading, json, open, part, table};
use crate::base::error::Result;
use crate::terminal::{print_json, say, say_styled};

/// How many rows of a table are listed. JSON and CSV have them all.
const ROWS: usize = 10;
const LINKS: usize = 16;

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// The traces of one run; a folder stands for the traces in it
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    part: part::Part,
    #[command(flatten)]
    reading: Reading,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print one table as CSV
    #[arg(long, value_name = "TABLE", conflicts_with = "json", value_parser = tables())]
    csv: Option<Table>,
}

fn tables() -> impl TypedValueParser<Value = Table> {
    let named = |label: String| Table::ALL.into_iter().find(|table| table.label() == label);
    PossibleValuesParser::new(Table::ALL.map(Table::label))
        .try_map(move |label| named(label).ok_or("no such table"))
}

pub(super) fn run(options: &Options) -> Result<()> {
    let (trace, whole) = open(&options.files, &options.reading)?;
    let analysis = options.part.of(&trace, whole)?;
    if options.json {
        return print_json(&json::summary(&trace, &analysis));
    }
    if let Some(table) = options.csv {
        return (analysis.csv(&trace, table).lines()).try_for_each(|line| say!("{line}"));
    }
    say!(
        "{} spans over {}",
        trace.spans().len(),
        duration(analysis.duration_ns())
    )?;
    findings(&analysis)?;
    ranks(&analysis)?;
    idle(&trace, &analysis)?;
    critical_path(&analysis)?;
    steps(&analysis)?;
    kernels("kernels", &analysis.kernels, false)?;
    kernels("scopes", &analysis.kernels, true)?;
    collectives(&analysis.collectives)?;
    links(&analysis.links)
}

fn findings(analysis: &Analysis) -> Result<()> {
    say_styled!("\n{}", style("findings").bold())?;
    for finding in &analysis.findings {
        say!("- {}", finding.text)?;
        say!("  try: {}", finding.advice)?;
    }
    if analysis.findings.is_empty() {
        say!("none; {}", analysis.verdict())?;
    }
    analysis
        .notes
        .iter()
        .try_for_each(|note| say!("note: {note}"))
}

/// Such as `steps`, or `longest of 40 steps`.
fn title(plural: &str, count: usize) -> String {
    match count {
        ..=ROWS => plural.to_owned(),
        _ => format!("longest of {count} {plural}"),
    }
}

fn idle(trace: &Trace, analysis: &Analysis) -> Result<()> {
    let [a, b, c, d, e] = Cause::ALL.map(Cause::title);
    let idle = analysis
        .activities
        .iter()
        .filter(|it| it.summary.idle_ns > 0);
    let rows = idle.clone().map(|activity| {
        let [a, b, c, d, e] = Cause::ALL.map(|cause| duration(activity.idle.total_ns(cause)));
        [activity.name.clone(), a, b, c, d, e]
    });
    table::print(["idle for", a, b, c, d, e], rows)?;
    let fillers = idle.flat_map(|it| it.idle.fillers.iter().map(move |filler| (it, filler)));
    let mut fillers = Vec::from_iter(fillers);
    fillers.sort_by_key(|(_, filler)| -filler.total_ns);
    let rows = fillers.iter().take(ROWS).map(|(activity, filler)| {
        [
            trace.name(filler.span).to_owned(),
            activity.name.clone(),
            filler.count.to_string(),
            duration(filler.total_ns),
        ]
    });
    table::print(["host code in the gaps", "of", "gaps", "time"], rows)
}

fn steps(analysis: &Analysis) -> Result<()> {
    let mut shown: Vec<&Step> = analysis.steps.iter().collect();
    if shown.len() > ROWS {
        shown.sort_by_key(|step| -step.duration_ns());
    }
    let usual_ns = analysis.usual_step_ns.unwrap_or(0);
    let rows = shown.iter().take(ROWS).map(|step| {
        [
            step.name.clone(),
            duration(step.time_ns.start),
            duration(step.duration_ns()),
            share(step.duration_ns(), usual_ns),
            if step.is_outlier { "outlier" } else { "" }.into(),
        ]
    });
    table::print(
        [
            &title("steps", shown.len()),
            "start",
            "time",
            "of median",
            "",
        ],
        rows,
    )
}

fn kernels(plural: &str, all: &[Kernel], are_scopes: bool) -> Result<()> {
    let chosen = all.iter().filter(|row| row.is_scope == are_scopes);
    let title = title(plural, chosen.clone().count());
    let rows = chosen.take(ROWS).map(|row| {
        [
            row.name.to_string(),
            row.count.to_string(),
            duration(row.total_ns),
            duration(row.mean_ns()),
            duration(row.p99_ns),
            row.spread_ns.map_or("-".into(), duration),
        ]
    });
    table::print([&title, "count", "total", "mean", "p99", "spread"], rows)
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
            (activity.hidden_share()).map_or("-".into(), |share| format!("{:.1}%", 100.0 * share)),
        ]
    });
    table::print(headers, rows)
}

fn critical_path(analysis: &Analysis) -> Result<()> {
    let path = &analysis.critical_path;
    let parts = Part::ALL.map(|part| (part.title(), path.total_ns(part)));
    let rows = (parts.into_iter().filter(|&(_, ns)| ns > 0))
        .map(|(label, ns)| [label.into(), duration(ns), share(ns, path.length_ns())]);
    table::print(["critical path", "time", "share"], rows)
}

fn collectives(all: &[Collective]) -> Result<()> {
    let mut longest: Vec<_> = all.iter().collect();
    longest.sort_by_key(|collective| -collective.duration_ns());
    let title = title("collectives", all.len());
    let headers = [
        &title,
        "size",
        "time",
        "waiting",
        "queued",
        "transfer",
        "arithmetic",
        Part::Relay.title(),
        "bus bandwidth",
        "last rank",
    ];
    let rows = longest.iter().take(ROWS).map(|collective| {
        let split = collective.split;
        [
            match (collective.failed, collective.is_open) {
                (true, _) => format!("{} (failed)", collective.name),
                (_, true) => format!("{} (open)", collective.name),
                _ => collective.name.clone(),
            },
            collective.bytes.map_or("-".into(), bytes),
            duration(collective.duration_ns()),
            duration(split.waiting_ns),
            duration(split.queued_ns),
            duration(split.transfer_ns),
            duration(split.arithmetic_ns),
            duration(split.relay_ns),
            collective.bus_bandwidth().map_or("-".into(), bandwidth),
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
