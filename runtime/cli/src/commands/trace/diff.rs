//! `allfold trace diff`: two runs side by side, and a gate for CI.

use std::path::PathBuf;

use allfold_trace::units::duration;
use allfold_trace::{Analysis, Change, Diff, Subject};

use super::{Reading, gate, json, open, table};
use crate::base::error::{Result, failed};
use crate::terminal::print_json;

/// How many kernels and scopes are listed. JSON has them all.
const NAMES: usize = 10;

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// The baseline: a trace, or a folder of them
    #[arg(value_name = "A")]
    before: PathBuf,
    /// The run to judge
    #[arg(value_name = "B")]
    after: PathBuf,
    /// Exit with 1 if the whole run, or the median collective of any name and size, takes more
    /// than this many percent longer in B
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    threshold: Option<f64>,
    #[command(flatten)]
    reading: Reading,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.strip_suffix('%').unwrap_or(text).parse().ok();
    let number = number.filter(|number: &f64| number.is_finite() && *number >= 0.0);
    number.ok_or("expected a percentage of 0 or more, such as 5")
}

pub(super) fn run(options: &Options) -> Result<()> {
    let is_gate = options.threshold.is_some();
    let (before, ranks_before) = analyse(&options.before, &options.reading, is_gate)?;
    let (after, ranks_after) = analyse(&options.after, &options.reading, is_gate)?;
    gate::check_ranks(
        (&options.before, &ranks_before),
        (&options.after, &ranks_after),
    )?;
    let diff = allfold_trace::diff(&before, &after);
    let threshold = options.threshold.unwrap_or(f64::INFINITY);
    let regressions: Vec<_> = diff.regressions(threshold).collect();
    if options.json {
        print_json(&json::diff(&diff, &regressions))?;
    } else {
        show(&diff)?;
    }
    if regressions.is_empty() {
        return Ok(());
    }
    let describe = |change: &&Change| format!("{} ({})", change.name, growth(change));
    let list: Vec<_> = regressions.iter().map(describe).collect();
    Err(failed!(
        "slower by more than {threshold}%: {}",
        list.join("; ")
    ))
}

/// Also returns the run's ranks, if it is to be judged.
fn analyse(path: &PathBuf, reading: &Reading, is_gate: bool) -> Result<(Analysis, Vec<u32>)> {
    let (trace, analysis) = open(std::slice::from_ref(path), reading)?;
    let ranks = match is_gate {
        true => gate::check_run(path, &trace, &analysis)?,
        false => Vec::new(),
    };
    Ok((analysis, ranks))
}

fn growth(change: &Change) -> String {
    (change.percent()).map_or("-".into(), |percent| format!("{percent:+.1}%"))
}

fn show(diff: &Diff) -> Result<()> {
    let time = |ns: Option<i64>| ns.map_or("-".into(), duration);
    let row = |c: &Change| {
        [
            match c.subject {
                Subject::Path(part) => part.title().into(),
                _ => c.name.clone(),
            },
            time(c.before_ns),
            time(c.after_ns),
            growth(c),
        ]
    };
    let is_there = |c: &&Change| c.before_ns.max(c.after_ns) > Some(0);
    for (title, changes) in [
        ("total", std::slice::from_ref(&diff.total)),
        ("collectives, median", &diff.collectives),
        ("critical path", &diff.critical_path),
        ("ranks", &diff.ranks),
        (
            "largest changes",
            &diff.names[..diff.names.len().min(NAMES)],
        ),
    ] {
        table::print(
            [title, "A", "B", "change"],
            changes.iter().filter(is_there).map(row),
        )?;
    }
    Ok(())
}
