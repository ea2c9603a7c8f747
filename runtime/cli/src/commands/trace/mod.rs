//! `allfold trace`: the profiler's figures, without a window.

mod diff;
mod gate;
mod json;
mod part;
mod summary;
mod table;

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use allfold_trace::{Analysis, Pattern, Progress, Trace};
use indicatif::{ProgressBar, ProgressStyle};

use crate::base::error::{Result, usage};
use crate::terminal;

/// Also how long loading may take before a bar appears.
const TICK: Duration = Duration::from_millis(200);

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Say where the time went: findings, overlap, idle time, steps, kernels, collectives and links
    Summary(summary::Options),
    /// Compare two runs, and fail if the second is slower by more than a threshold
    Diff(diff::Options),
}

/// What both commands can be told about a trace.
#[derive(Debug, clap::Args)]
struct Reading {
    /// Also count the kernels whose names match this regular expression as communication
    #[arg(long, value_name = "PATTERN")]
    comm: Option<Pattern>,
}

pub(crate) fn run(command: &Command) -> Result<()> {
    match command {
        Command::Summary(options) => summary::run(options),
        Command::Diff(options) => diff::run(options),
    }
}

/// Loads and analyses one run, and shows its warnings.
fn open(paths: &[PathBuf], reading: &Reading) -> Result<(Trace, Analysis)> {
    let progress = &Progress::default();
    let (working, done) = mpsc::channel::<()>();
    let loaded = std::thread::scope(|scope| {
        scope.spawn(move || {
            let style = ProgressStyle::with_template("reading {bar:40} {percent}%");
            let bar = ProgressBar::new(1000).with_style(style.expect("the template is valid"));
            while done.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                bar.set_position((progress.fraction() * 1000.0) as u64);
            }
            bar.finish_and_clear();
        });
        let _working = working;
        let options = allfold_trace::Options {
            communication: reading.comm.clone(),
        };
        let trace = allfold_trace::load_with(paths, &options, progress)?;
        let analysis = Analysis::new(&trace);
        Ok::<_, allfold_trace::Error>((trace, analysis))
    });
    let (trace, analysis) = loaded.map_err(|error| usage!("{error}"))?;
    for warning in trace.warnings() {
        terminal::note("warning", warning);
    }
    Ok((trace, analysis))
}
