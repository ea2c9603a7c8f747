//! The part of a run that `--step` or `--range` names.

use std::ops::Range;

use allfold_trace::units::duration;
use allfold_trace::{Analysis, Step, Trace};

use crate::base::error::{Result, usage};

#[derive(Debug, clap::Args)]
pub(super) struct Part {
    /// Limit every table and finding to the step of this name, or whose name ends in this number
    #[arg(long, value_name = "STEP", conflicts_with = "range")]
    step: Option<String>,
    /// Limit them to a time, counted from the start of the trace, such as 1.5s..2s or 300ms..
    #[arg(long, value_name = "FROM..TO", value_parser = range)]
    range: Option<Range<i64>>,
}

impl Part {
    /// The analysis of that part, or `whole` if none was named.
    pub(super) fn of(&self, trace: &Trace, whole: Analysis) -> Result<Analysis> {
        let end_ns = trace.time_ns().end;
        let time_ns = match (&self.step, &self.range) {
            (Some(name), _) => find(&whole.steps, name)?.time_ns.clone(),
            (_, Some(range)) if range.start >= end_ns => {
                return Err(usage!(
                    "--range begins after the trace, which lasts {}",
                    duration(end_ns)
                ));
            }
            (_, Some(range)) => range.start..range.end.min(end_ns),
            _ => return Ok(whole),
        };
        Ok(whole.within(trace, time_ns))
    }
}

fn find<'a>(steps: &'a [Step], name: &str) -> Result<&'a Step> {
    let (Some(first), Some(last)) = (steps.first(), steps.last()) else {
        return Err(usage!(
            "the trace has no steps: it needs ProfilerStep#, or a scope that repeats three times"
        ));
    };
    let is_it = |step: &&Step| {
        step.name == name || step.name.rsplit(|c: char| !c.is_ascii_digit()).next() == Some(name)
    };
    (steps.iter().find(is_it)).ok_or_else(|| {
        usage!(
            "no step is named `{name}`: they run from `{}` to `{}`",
            first.name,
            last.name
        )
    })
}

fn range(text: &str) -> Result<Range<i64>, &'static str> {
    let time = |text: &str, open_ns| {
        let (number, unit) = text
            .trim()
            .split_at(text.trim().trim_end_matches(char::is_alphabetic).len());
        let unit_ns = match unit {
            "" if number.is_empty() => return Some(open_ns),
            "" if number == "0" => 0.0,
            "ns" => 1.0,
            "us" | "µs" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            _ => return None,
        };
        let number = number
            .trim()
            .parse()
            .ok()
            .filter(|&number: &f64| number >= 0.0)?;
        Some((number * unit_ns).round() as i64)
    };
    let range = text
        .split_once("..")
        .and_then(|(from, to)| Some(time(from, 0)?..time(to, i64::MAX)?));
    (range.filter(|range| !range.is_empty()))
        .ok_or("expected a time and a later one, each in ns, us, ms or s, such as 1.5s..2s")
}
