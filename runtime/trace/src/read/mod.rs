//! Reading Chrome traces.

mod error;
mod progress;

use std::path::Path;

pub use self::error::Error;
pub use self::progress::Progress;
use crate::Trace;

/// Reads files as the ranks of one run. A folder stands for the `.json` and `.json.gz` files in it.
pub fn load(_paths: &[impl AsRef<Path>], _progress: &Progress) -> Result<Trace, Error> {
    unimplemented!()
}

/// Reads one file's contents, gzipped or not. `name` is for messages.
pub fn load_bytes(_name: &str, _bytes: &[u8]) -> Result<Trace, Error> {
    unimplemented!()
}

/// Reads files that are still being written.
#[derive(Debug)]
pub struct Follower {}

impl Follower {
    /// Follows files, and the traces that are or will be in folders. Reads nothing yet.
    pub fn new(_paths: &[impl AsRef<Path>]) -> Self {
        Self {}
    }

    /// Parses what was appended, and returns the whole trace on the first call and whenever it has
    /// changed. Laying it out takes time in proportion to all of it, so poll from a background
    /// thread. If a file was replaced, reading starts again and ids lose their meaning.
    pub fn poll(&mut self, _progress: &Progress) -> Result<Option<Trace>, Error> {
        unimplemented!()
    }
}
