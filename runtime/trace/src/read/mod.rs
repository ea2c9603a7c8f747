//! Reading traces.
//!
//! The bytes of a Chrome trace pass through `stream` (gzip), `document` (the outer JSON) and `collect` (events),
//! a piece at a time. `formats` reads the other kinds of file. `assemble` then makes a trace of all that has come.

mod assemble;
mod categories;
mod collect;
mod document;
mod error;
mod event;
mod file;
mod formats;
mod inputs;
mod json;
mod limits;
mod options;
mod pack;
mod padding;
mod progress;
mod scalar;
mod stream;

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use self::assemble::assemble;
use self::collect::Collector;
pub use self::error::Error;
use self::inputs::{Input, Listed, failed, list};
pub use self::options::{Options, Pattern};
pub use self::progress::Progress;
use crate::Trace;

/// Reads files as the ranks of one run. A folder stands for its JSON and SQLite files, gzipped or
/// not, of which those that are no traces are left out with a warning.
pub fn load(paths: &[impl AsRef<Path>], progress: &Progress) -> Result<Trace, Error> {
    load_with(paths, &Options::default(), progress)
}

/// [`load`], with what the user says about the run.
pub fn load_with(
    paths: &[impl AsRef<Path>],
    options: &Options,
    progress: &Progress,
) -> Result<Trace, Error> {
    let mut reader = Follower::new(paths);
    reader.read(list(&reader.paths)?, false, progress)?;
    for folder in reader.paths.iter().filter(|path| path.is_dir()) {
        let is_its_trace = |input: &Input| !input.is_stranger && input.path.starts_with(folder);
        if !reader.inputs.iter().any(is_its_trace) {
            return Err(Error::NoTraces(folder.clone()));
        }
    }
    into_trace(reader.collector, options, progress)
}

/// Whether [`load`] would find something at each of `paths`. It reads no events.
pub fn check_paths(paths: &[impl AsRef<Path>]) -> Result<(), Error> {
    for (path, _) in list(&Follower::new(paths).paths)? {
        path.metadata().map_err(failed(&path))?;
    }
    Ok(())
}

/// Reads one file's contents, gzipped or not. `name` is for messages.
pub fn load_bytes(name: &str, bytes: &[u8]) -> Result<Trace, Error> {
    let (path, mut collector) = (Path::new(name), Collector::default());
    let progress = Progress::default();
    let mut input = Input::new((path.into(), false), &mut collector);
    input.read_from(bytes, false, &mut collector, &progress)?;
    into_trace(collector, &Options::default(), &progress)
}

fn into_trace(
    mut collector: Collector,
    options: &Options,
    progress: &Progress,
) -> Result<Trace, Error> {
    let spans = std::mem::take(&mut collector.spans);
    let args = std::mem::take(&mut collector.packer).args;
    assemble(&collector, spans, args, options, progress)
}

/// Reads files that are still being written.
#[derive(Debug)]
pub struct Follower {
    paths: Vec<PathBuf>,
    options: Options,
    inputs: Vec<Input>,
    collector: Collector,
    /// How much had been read when a trace was last returned.
    shown_bytes: Option<u64>,
}

impl Follower {
    /// Follows files and the traces in folders, any of which may be yet to come. Reads nothing yet.
    pub fn new(paths: &[impl AsRef<Path>]) -> Self {
        Self::with(paths, Options::default())
    }

    /// The same, with what the user says about the run.
    pub fn with(paths: &[impl AsRef<Path>], options: Options) -> Self {
        Self {
            options,
            paths: paths.iter().map(|path| path.as_ref().into()).collect(),
            inputs: Vec::new(),
            collector: Collector::default(),
            shown_bytes: None,
        }
    }

    /// Parses what was appended, and returns the whole trace on the first call and whenever it has
    /// changed. Laying it out takes time in proportion to all of it, so poll from a background
    /// thread. If a file was replaced or no longer belongs to the run, and after an error in one,
    /// reading starts again and ids lose their meaning.
    pub fn poll(&mut self, progress: &Progress) -> Result<Option<Trace>, Error> {
        let listed = list(&self.paths)?;
        let is_listed = |input: &Input| listed.iter().any(|file| file.0 == input.path);
        if (self.inputs.iter()).any(|input| !is_listed(input) || input.was_replaced()) {
            *self = Self::with(&self.paths, self.options.clone());
        }
        if let Err(error) = self.read(listed, true, progress) {
            *self = Self::with(&self.paths, self.options.clone());
            return Err(error);
        }
        let read_bytes = Some(self.inputs.iter().map(Input::read_bytes).sum());
        if read_bytes == self.shown_bytes {
            return Ok(None);
        }
        let Collector { spans, packer, .. } = &self.collector;
        let trace = assemble(
            &self.collector,
            spans.clone(),
            packer.args.clone(),
            &self.options,
            progress,
        )?;
        self.shown_bytes = read_bytes;
        Ok(Some(trace))
    }

    fn read(
        &mut self,
        files: Vec<Listed>,
        may_grow: bool,
        progress: &Progress,
    ) -> Result<(), Error> {
        for listed in files {
            let is_to_come = may_grow && listed.0.try_exists().is_ok_and(|exists| !exists);
            if !is_to_come && !self.inputs.iter().any(|input| input.path == listed.0) {
                self.inputs.push(Input::new(listed, &mut self.collector));
            }
        }
        let total_bytes = self.inputs.iter().map(Input::unread_bytes).sum();
        progress.total_bytes.store(total_bytes, Relaxed);
        progress.read_bytes.store(0, Relaxed);
        for input in self.inputs.iter_mut().filter(|input| !input.is_stranger) {
            input.read(may_grow, &mut self.collector, progress)?;
        }
        progress.read_bytes.store(total_bytes, Relaxed);
        Ok(())
    }
}
