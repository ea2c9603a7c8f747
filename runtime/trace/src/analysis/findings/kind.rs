//! What a finding is.

use std::ops::Range;

use crate::{Place, SpanId};

/// What was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FindingKind {
    /// Ranks stand still in a call or a scope that does not end.
    Stuck,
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
    /// Some steps took far longer than the others.
    SlowStep,
    /// A device was idle for one long stretch.
    Gap,
    /// Kernels were compiled at their first use.
    Compile,
    /// Communication takes longer than compute could hide, or than it does.
    CommBound,
    /// The ranks wait for each other, and no one rank is to blame.
    UnevenRanks,
    /// The devices are idle, and not for host code that the trace shows.
    Idle,
}

impl FindingKind {
    /// A stable name, such as `late-rank`.
    pub fn label(self) -> &'static str {
        self.names().0
    }

    /// A heading, such as `Late rank`.
    pub fn title(self) -> &'static str {
        self.names().1
    }

    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Stuck => ("stuck", "Stuck"),
            Self::Failed => ("failed", "Failed"),
            Self::LateRank(_) => ("late-rank", "Late rank"),
            Self::SlowLink { .. } => ("slow-link", "Slow link"),
            Self::NoOverlap => ("no-overlap", "No overlap"),
            Self::HostBound => ("host-bound", "Host-bound"),
            Self::SlowStep => ("slow-step", "Slow step"),
            Self::Gap => ("gap", "Long gap"),
            Self::Compile => ("compile", "Compiling"),
            Self::CommBound => ("comm-bound", "Comm-bound"),
            Self::UnevenRanks => ("uneven-ranks", "Uneven"),
            Self::Idle => ("idle", "Idle"),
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
    /// One on what to try.
    pub advice: String,
    /// The rank that is to blame, if it is one.
    pub rank: Option<u32>,
    /// A few spans that show it, the most telling first. Never empty.
    pub spans: Vec<SpanId>,
    /// Where to zoom to.
    pub time_ns: Range<i64>,
    /// Roughly how much time it costs. That is never more than the run took.
    pub cost_ns: i64,
}
