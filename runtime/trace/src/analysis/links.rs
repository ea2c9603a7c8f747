//! Bytes and bandwidth between places.

use std::fmt;

use crate::SpanId;

/// One end of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place {
    /// Host memory.
    Host,
    /// A rank's memory. The only rank of a trace that names none is 0.
    Rank(u32),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::Rank(rank) => write!(f, "rank {rank}"),
        }
    }
}

/// The copies from one place to another by one means. A cell of the matrix can have several.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    /// The source.
    pub from: Place,
    /// The destination; the source again for copies within a device.
    pub to: Place,
    /// Such as `host-import` or `pinned`; may be empty.
    pub name: String,
    /// Whether the host's threads made the copies, not a device.
    pub by_host: bool,
    /// How many copies.
    pub copies: u64,
    /// Their total size.
    pub bytes: u64,
    /// The size of those that were measured.
    pub measured_bytes: u64,
    /// The time during which any of them ran.
    pub busy_ns: i64,
    /// The longest.
    pub longest: SpanId,
}

impl Link {
    /// The bytes a second while it was busy, if anything was measured.
    pub fn bandwidth(&self) -> Option<f64> {
        (self.busy_ns > 0 && self.measured_bytes > 0)
            .then(|| self.measured_bytes as f64 * 1e9 / self.busy_ns as f64)
    }
}
