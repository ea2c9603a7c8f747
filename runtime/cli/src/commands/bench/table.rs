//! The rows of a run, as nccl-tests' table and as JSON.
//!
//! Parsers of that table take a line only if it has 13 columns, and skip those that start with `#`.
//! So what ran is a comment, and only a flag adds a column.

use allfold::Group;
use serde::Serialize;

use super::options::Baseline;
use crate::base::element::type_name;
use crate::base::error::Result;
use crate::group::{Reports, show_ranks};
use crate::measure::case::Case;
use crate::terminal::say;

/// One size in one placement.
#[derive(Debug, Serialize)]
pub(super) struct Row {
    pub(super) bytes: u64,
    pub(super) count: usize,
    #[serde(rename = "type")]
    pub(super) element_type: &'static str,
    pub(super) op: Option<String>,
    pub(super) root: Option<usize>,
    pub(super) in_place: bool,
    pub(super) threads: u16,
    pub(super) agg_iters: u32,
    pub(super) calls: usize,
    pub(super) iterations: u32,
    pub(super) time_us: f64,
    pub(super) algbw: f64,
    pub(super) busbw: f64,
    /// `None` if nothing was checked.
    pub(super) wrong: Option<u64>,
    #[serde(flatten)]
    pub(super) ran: Reports,
    pub(super) by_hand_us: Option<f64>,
    pub(super) by_hand_upload: Option<&'static str>,
    pub(super) copies_us: Option<f64>,
    pub(super) blocking_us: Option<f64>,
}

pub(super) struct Table {
    baseline: Option<Baseline>,
    has_ran_column: bool,
    /// What the last comment said.
    ran: String,
}

impl Table {
    pub(super) fn new(baseline: Option<Baseline>, has_ran_column: bool) -> Self {
        Self {
            baseline,
            has_ran_column,
            ran: String::new(),
        }
    }

    pub(super) fn head(&self, title: &str, group: &Group) -> Result<()> {
        say!("# {title}\n#")?;
        show_ranks(group)?;
        let [mut placements, mut names, mut units] = [
            format!("{:47}{:^34}{:^34}", "", "out-of-place", "in-place"),
            format!(
                "{:>11} {:>11} {:>9} {:>6} {:>5}",
                "size", "count", "type", "redop", "root"
            ),
            format!("{:>11} {:>11} {:22}", "(B)", "(elements)", ""),
        ];
        for _ in 0..2 {
            names += &timing(["time", "algbw", "busbw", "#wrong"]);
            units += &timing(["(us)", "(GB/s)", "(GB/s)", ""]);
        }
        if let Some(baseline) = self.baseline {
            let ratio = if baseline == Baseline::Copies {
                "ratio"
            } else {
                "speed-up"
            };
            for placement in ["out-of-place", "in-place"] {
                placements += &format!("{placement:^20}");
                names += &comparison(&baseline.to_string(), ratio);
                units += &comparison("(us)", "");
            }
        }
        if self.has_ran_column {
            names += "  ran";
        }
        say!(
            "#\n#{}\n#{names}\n#{}",
            placements.trim_end(),
            units.trim_end()
        )
    }

    /// The line of one size: its row out of place and its row in place, where there is such a form.
    pub(super) fn line(&mut self, case: Case, rows: &[Option<Row>; 2]) -> Result<()> {
        let op = case.collective.reduces().then(|| case.op.to_string());
        let root = if case.collective.has_root() {
            case.root as i64
        } else {
            -1
        };
        let mut text = format!(
            "{:>12} {:>11} {:>9} {:>6} {root:>5}",
            case.bytes(),
            case.count,
            type_name(case.element_type),
            op.as_deref().unwrap_or("none"),
        );
        for row in rows {
            // nccl-tests has no all-to-all in place either, but fills those columns, unchecked.
            let timed = row.as_ref().or(rows[0].as_ref());
            let wrong = row.as_ref().and_then(|row| row.wrong);
            text += &timed.map_or(timing(["N/A"; 4]), |row| {
                timing([
                    &format!("{:.1}", row.time_us),
                    &format!("{:.2}", row.algbw),
                    &format!("{:.2}", row.busbw),
                    &wrong.map_or("N/A".to_owned(), |wrong| wrong.to_string()),
                ])
            });
        }
        for row in rows.iter().filter(|_| self.baseline.is_some()) {
            let compared = row.as_ref().and_then(|row| {
                let speed_up = row
                    .by_hand_us
                    .or(row.blocking_us)
                    .map(|us| (us, us / row.time_us));
                speed_up.or(row.copies_us.map(|us| (us, row.time_us / us)))
            });
            text += &compared.map_or(comparison("N/A", "N/A"), |(us, ratio)| {
                comparison(&format!("{us:.1}"), &format!("{ratio:.2}x"))
            });
        }
        let mut ran: Vec<_> = rows.iter().flatten().map(|row| summary(&row.ran)).collect();
        ran.dedup();
        let ran = ran.join("|");
        if self.has_ran_column {
            return say!("{text}  {ran}");
        }
        if ran != self.ran {
            say!("# ran {ran}")?;
            self.ran = ran;
        }
        say!("{text}")
    }
}

pub(super) fn foot(rows: &[Row]) -> Result<()> {
    let verdict = match rows.iter().map(|row| row.wrong).sum::<Option<u64>>() {
        None => "not checked".to_owned(),
        Some(0) => "0 OK".to_owned(),
        Some(wrong) => format!("{wrong} FAILED"),
    };
    let mean = rows.iter().map(|row| row.busbw).sum::<f64>() / rows.len() as f64;
    say!("# Out of bounds values : {verdict}\n# Avg bus bandwidth    : {mean:.4}")
}

fn timing([time, algbw, busbw, wrong]: [&str; 4]) -> String {
    format!(" {time:>10} {algbw:>7} {busbw:>7} {wrong:>6}")
}

fn comparison(time: &str, ratio: &str) -> String {
    format!(" {time:>10} {ratio:>8}")
}

/// One word, so that the line splits into the same number of columns whatever ran.
fn summary(ran: &Reports) -> String {
    let links = Some(ran.links().join("+")).filter(|links| !links.is_empty());
    let words: Vec<_> = [ran.engine(), ran.algorithm(), links]
        .into_iter()
        .flatten()
        .collect();
    if words.is_empty() {
        "-".to_owned()
    } else {
        words.join(",")
    }
}
