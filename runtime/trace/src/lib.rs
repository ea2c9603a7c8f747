//! Internal to `allfold`, which pins it to one exact version: nothing here is a stable interface.
//! The file format is one, and `docs/trace-format.md` defines it.
//!
//! [`mod@write`] turns the runtime's events into a file. [`load`] and [`Follower`] turn files,
//! allfold's or PyTorch's, into a [`Trace`], which answers what a timeline asks in each frame.
//! [`Analysis`] says where the time went, and [`diff`] compares two runs.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod analysis;
mod escape;
mod model;
mod read;
pub mod units;
pub mod write;

#[cfg(test)]
mod tests;

pub use analysis::{
    Activity, Analysis, Change, Collective, CriticalPath, Diff, Finding, FindingKind, Intervals,
    Link, NameStatistics, Overlap, Part, Place, Segment, Split, Statistics, Subject, Summary,
    Totals, diff, statistics,
};
pub use escape::escaped;
pub use model::{
    Block, Group, GroupId, Kind, Matches, Row, Span, SpanId, Timing, Trace, Track, TrackId,
};
pub use read::{Error, Follower, Progress, check_paths, is_recording, load, load_bytes};

/// The version of the format that is written, and the newest that is read.
const FORMAT_VERSION: u64 = 1;

/// The pid of process 0's host. A rank's is its number plus one.
const FIRST_HOST_PID: u64 = 1_000_000;
