//! What the writer and the reader share of the format.

use std::io::Read;
use std::path::Path;
use std::{fmt, fs};

/// The version of the format that is written, and the newest that is read.
pub(crate) const FORMAT_VERSION: u64 = 1;

/// The pid of process 0's host. A rank's is its number plus one.
pub(crate) const FIRST_HOST_PID: u64 = 1_000_000;

/// Covers allfold's header, which differs between runs.
pub(crate) const HEAD_BYTES: usize = 256;

/// Where a span's times come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    /// The device's timestamps.
    Device,
    /// The host's clock. For device work, that is an upper bound.
    Host,
    /// Nowhere: the span has no length and stands at its submission.
    Unmeasured,
}

/// One end of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place {
    /// Host memory: that of process 0, where there are several. A writer means its own by it.
    Host,
    /// The host memory of a later process.
    HostOf(u32),
    /// A rank's memory. The only rank of a trace that names none is 0.
    Rank(u32),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::HostOf(process) => write!(f, "host {process}"),
            Self::Rank(rank) => write!(f, "rank {rank}"),
        }
    }
}

/// Whether the file begins as allfold's recordings do.
pub fn is_recording(path: &Path) -> bool {
    group_of(path).is_some()
}

/// The `group` in the header of one of allfold's files, as it is written.
pub(crate) fn group_of(path: &Path) -> Option<String> {
    let (file, mut head) = (fs::File::open(path).ok()?, Vec::new());
    let reader: Box<dyn Read> = match path.extension().is_some_and(|it| it == "gz") {
        true => Box::new(flate2::read::GzDecoder::new(file)),
        false => Box::new(file),
    };
    // A file that is still being written may end early.
    let _ = reader.take(HEAD_BYTES as u64).read_to_end(&mut head);
    let head = String::from_utf8_lossy(&head);
    let head = head.strip_prefix("[\n{\"ph\":\"M\",\"name\":\"allfold\",")?;
    let (group, _) = head.split_once(r#""group":""#)?.1.split_once('"')?;
    Some(group.to_owned())
}
