//! What a person should know first.

use std::ops::Range;

use crate::{Place, SpanId};

/// What was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FindingKind {
    /// Calls ended in errors.
    Failed,
    /// The others waited for this rank.
    LateRank(u32),
    /// A link is much slower than its like.
    SlowLink {
        /// Its source.
        from: Place,
        /// Its destination.
        to: Place,
    },
    /// Transfers and compute take turns.
    NoOverlap,
    /// The devices wait for host code.
    HostBound,
}

impl FindingKind {
    /// A stable name, such as `late-rank`.
    pub fn label(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::LateRank(_) => "late-rank",
            Self::SlowLink { .. } => "slow-link",
            Self::NoOverlap => "no-overlap",
            Self::HostBound => "host-bound",
        }
    }
}

/// A diagnosis, tied to its spans.
#[derive(Clone, Debug)]
pub struct Finding {
    /// What it is.
    pub kind: FindingKind,
    /// One plain sentence.
    pub text: String,
    /// A few spans that show it, the most telling first. Never empty.
    pub spans: Vec<SpanId>,
    /// Where to zoom to.
    pub time_ns: Range<i64>,
    /// Roughly how much time it costs.
    pub cost_ns: i64,
}
