//! The chain of work that decided when the run ended.

use std::ops::Range;

use crate::SpanId;

/// What the critical path is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    /// The user's work.
    Compute,
    /// A copy, or an NCCL kernel once all ranks have joined it.
    Transfer,
    /// A reduce step.
    Arithmetic,
    /// Handing over from one step or kernel to the next.
    Relay,
    /// Host code, or anything else that was not recorded, before a call or a launch.
    Host,
}

impl Part {
    /// Every part, in the order of `part as usize`.
    pub const ALL: [Self; 5] = [
        Self::Compute,
        Self::Transfer,
        Self::Arithmetic,
        Self::Relay,
        Self::Host,
    ];

    /// A word for a legend.
    pub fn label(self) -> &'static str {
        ["compute", "transfer", "arithmetic", "relay", "host"][self as usize]
    }
}

/// A span's stretch of the critical path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Where the path enters the span.
    pub start_ns: i64,
    /// Where it leaves. The time until the next segment is [`Part::Relay`] or [`Part::Host`].
    pub end_ns: i64,
    /// The span.
    pub span: SpanId,
    /// What it counts as.
    pub part: Part,
}

/// The chain across ranks, back from the last work to end.
#[derive(Clone, Debug, Default)]
pub struct CriticalPath {
    /// In order of time, without overlap.
    pub segments: Vec<Segment>,
    totals_ns: [i64; Part::ALL.len()],
    /// A bit for each span.
    members: Vec<u64>,
}

impl CriticalPath {
    /// Whether it runs through a span, in constant time.
    pub fn contains(&self, id: SpanId) -> bool {
        let word = self.members.get(id.0 as usize / 64);
        word.is_some_and(|word| word >> (id.0 % 64) & 1 == 1)
    }

    /// The segments that touch `time_ns`, by binary search.
    pub fn segments_in(&self, time_ns: Range<i64>) -> &[Segment] {
        let rest = &self.segments[self.segments.partition_point(|s| s.end_ns < time_ns.start)..];
        &rest[..rest.partition_point(|s| s.start_ns <= time_ns.end)]
    }

    /// The time that it spends on a part, gaps included. The parts add up to its length.
    pub fn total_ns(&self, part: Part) -> i64 {
        self.totals_ns[part as usize]
    }

    /// From its first segment's start to its last one's end.
    pub fn length_ns(&self) -> i64 {
        self.totals_ns.iter().sum()
    }
}
