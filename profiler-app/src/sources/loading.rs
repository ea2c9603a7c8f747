//! Reading and analysing a run on another thread.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};
use std::time::{Duration, Instant};

use allfold_trace::{Analysis, Collective, Error, Follower, Progress, SpanId, Split, Trace};
use egui::Context;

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

/// A trace and what was worked out from it.
#[derive(Debug)]
pub(crate) struct Run {
    pub(crate) source: Source,
    pub(crate) trace: Trace,
    pub(crate) analysis: Analysis,
    pub(crate) total_split: Split,
    /// Each collective's spans with its index, in order of span.
    members: Vec<(SpanId, u32)>,
}

impl Run {
    fn new(source: Source, trace: Trace) -> Self {
        let analysis = Analysis::new(&trace);
        let mut members: Vec<_> = (analysis.collectives.iter().zip(0..))
            .flat_map(|(collective, index)| collective.spans.iter().map(move |&id| (id, index)))
            .collect();
        members.sort_unstable();
        Self {
            total_split: analysis.total_split(),
            source,
            trace,
            analysis,
            members,
        }
    }

    /// The collective of which a span is one rank's call or kernel.
    pub(crate) fn collective_of(&self, id: SpanId) -> Option<&Collective> {
        let found = self.members.binary_search_by_key(&id, |member| member.0);
        Some(&self.analysis.collectives[self.members[found.ok()?].1 as usize])
    }
}

/// A thread that reads a source. Dropping this stops it.
#[derive(Debug)]
pub(crate) struct Loader {
    pub(crate) source: Source,
    progress: Arc<Progress>,
    runs: Receiver<Result<Run, Error>>,
}

impl Loader {
    pub(crate) fn start(ctx: &Context, source: Source) -> Self {
        // One waiting run at most, so a minimised window does not pile up copies of a trace.
        let (sender, runs) = sync_channel(1);
        let progress = Arc::<Progress>::default();
        let loader = Self {
            source: source.clone(),
            progress: progress.clone(),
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
                Source::Files(paths) => deliver(allfold_trace::load(paths, &progress)),
                Source::Followed(paths) => follow(paths, &progress, deliver),
            }
        });
        loader
    }

    pub(crate) fn fraction(&self) -> f32 {
        self.progress.fraction()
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

fn follow(paths: &[PathBuf], progress: &Progress, deliver: impl Fn(Result<Trace, Error>)) {
    let mut follower = Follower::new(paths);
    while !progress.is_cancelled() {
        let began = Instant::now();
        match follower.poll(progress) {
            Ok(Some(trace)) => deliver(Ok(trace)),
            Ok(None) => {}
            Err(error) => return deliver(Err(error)),
        }
        // Each update lays the whole trace out. Resting as long leaves the traced program room.
        std::thread::sleep(began.elapsed().max(POLL));
    }
}
