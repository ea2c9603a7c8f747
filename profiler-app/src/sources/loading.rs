//! Reading and analysing a run on another thread.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};
use std::time::{Duration, Instant};

use allfold_trace::{Error, Follower, Options, Progress, Trace};
use egui::Context;

use super::run::Run;

const SAMPLE: &[u8] = include_bytes!("../../assets/sample.json.gz");
const POLL: Duration = Duration::from_millis(250);

/// Where a run comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// Files and folders, read once as the ranks of one run.
    Files(Vec<PathBuf>),
    /// The same, read again as they grow.
    Followed(Vec<PathBuf>),
    /// The bundled trace.
    Sample,
}

impl Source {
    pub(crate) fn paths(&self) -> &[PathBuf] {
        match self {
            Self::Files(paths) | Self::Followed(paths) => paths,
            Self::Sample => &[],
        }
    }

    pub(crate) fn name(&self) -> String {
        let name = |path: &Path| {
            path.file_name()
                .unwrap_or(path.as_os_str())
                .display()
                .to_string()
        };
        match self.paths() {
            [] => "Sample trace".to_owned(),
            [path] => name(path),
            [path, rest @ ..] => format!("{} and {} more", name(path), rest.len()),
        }
    }
}

/// A thread that reads a source. Dropping this stops it.
#[derive(Debug)]
pub(crate) struct Loader {
    pub(crate) source: Source,
    progress: Arc<Progress>,
    /// Whether a followed run keeps its early spans too.
    keeps_all: Arc<AtomicBool>,
    runs: Receiver<Result<Run, Error>>,
}

impl Loader {
    pub(crate) fn start(ctx: &Context, source: Source, options: Options) -> Self {
        // One waiting run at most, so a minimised window does not pile up copies of a trace.
        let (sender, runs) = sync_channel(1);
        let (progress, keeps_all) = (Arc::<Progress>::default(), Arc::<AtomicBool>::default());
        let loader = Self {
            source: source.clone(),
            progress: progress.clone(),
            keeps_all: keeps_all.clone(),
            runs,
        };
        let ctx = ctx.clone();
        std::thread::spawn(move || {
            let deliver = |trace: Result<Trace, Error>| {
                _ = sender.send(trace.map(|trace| Run::new(source.clone(), trace)));
                ctx.request_repaint();
            };
            match &source {
                Source::Sample => deliver(allfold_trace::load_bytes("the sample", SAMPLE)),
                Source::Files(paths) => {
                    deliver(allfold_trace::load_with(paths, &options, &progress))
                }
                Source::Followed(paths) => follow(
                    Follower::with(paths, options),
                    &progress,
                    &keeps_all,
                    deliver,
                ),
            }
        });
        loader
    }

    pub(crate) fn fraction(&self) -> f32 {
        self.progress.fraction()
    }

    pub(crate) fn keep_all(&self) {
        self.keeps_all.store(true, Ordering::Relaxed);
    }

    /// The next run, if one is ready. Only a followed source has more than one.
    pub(crate) fn poll(&self) -> Option<Result<Run, String>> {
        match self.runs.try_recv() {
            Ok(run) => Some(run.map_err(|error| error.to_string())),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Disconnected) => Some(Err(format!(
                "reading {} stopped at a bug in allfold-profiler; its terminal has the details",
                self.source.name()
            ))),
        }
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.progress.cancel();
    }
}

fn follow(
    mut follower: Follower,
    progress: &Progress,
    keeps_all: &AtomicBool,
    deliver: impl Fn(Result<Trace, Error>),
) {
    while !progress.is_cancelled() {
        let began = Instant::now();
        follower.show_whole(keeps_all.load(Ordering::Relaxed));
        match follower.poll(progress) {
            Ok(Some(trace)) => deliver(Ok(trace)),
            Ok(None) => {}
            Err(error) => return deliver(Err(error)),
        }
        // Resting as long as the update took leaves the traced program room.
        std::thread::sleep(began.elapsed().max(POLL));
    }
}
