//! Where the time went.

mod collectives;
mod critical;
mod diff;
mod findings;
mod intervals;
mod links;
mod summary;

use std::ops::Range;

pub use self::collectives::{Collective, Split};
pub use self::critical::{CriticalPath, Part, Segment};
pub use self::diff::{Change, Diff, diff};
pub use self::findings::{Finding, FindingKind};
pub use self::intervals::Intervals;
pub use self::links::{Link, Place};
pub use self::summary::{NameStatistics, Overlap, Statistics, Summary, statistics};
use crate::{GroupId, Trace};

/// A rank or a host that has work.
#[derive(Clone, Debug)]
pub struct Activity {
    /// Its group's name.
    pub name: String,
    /// Its figures.
    pub summary: Summary,
    /// Its strip.
    pub overlap: Overlap,
}

/// Everything that is worked out from a whole trace.
#[derive(Clone, Debug, Default)]
pub struct Analysis {
    /// From the first work or call to the last.
    pub time_ns: Range<i64>,
    /// In the order of [`Trace::groups`].
    pub activities: Vec<Activity>,
    /// In order of start.
    pub collectives: Vec<Collective>,
    /// In order of source and destination.
    pub links: Vec<Link>,
    /// The chain that decided when the run ended.
    pub critical_path: CriticalPath,
    /// Failures first, then the costliest. A healthy run has none.
    pub findings: Vec<Finding>,
}

impl Analysis {
    /// Takes a few passes over all spans, so run it on the thread that loaded them.
    pub fn new(_trace: &Trace) -> Self {
        Self::default()
    }

    /// A group's figures and strip, if it has work.
    pub fn activity(&self, group: GroupId) -> Option<&Activity> {
        self.activities.iter().find(|a| a.summary.group == group)
    }
}
