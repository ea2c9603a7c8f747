//! The unit of a trace.

use std::ops::Range;

/// An index into a trace's spans. It keeps its meaning as a followed file grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SpanId(pub u32);

/// An index into [`Trace::tracks`](crate::Trace::tracks). It keeps its meaning as a file grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TrackId(pub u32);

/// What a span is, and so its colour.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// The user's kernel or device scope.
    Compute,
    /// A collective's kernel: a reduce step, or one of NCCL's.
    Comm,
    /// A transfer.
    Copy,
    /// A memset: device work, but none of the three above.
    Fill,
    /// The step that waits for the user's earlier work.
    Marker,
    /// A rank's call to allfold.
    Call,
    /// A plan on the executor.
    Batch,
    /// The executor asleep on a timeline.
    Relay,
    /// A call to CUDA or HIP.
    Launch,
    /// Any other host code.
    Host,
    /// A label over other spans.
    Annotation,
}

impl Kind {
    /// Every kind, in the order of `kind as usize`.
    pub const ALL: [Self; 11] = [
        Self::Compute,
        Self::Comm,
        Self::Copy,
        Self::Fill,
        Self::Marker,
        Self::Call,
        Self::Batch,
        Self::Relay,
        Self::Launch,
        Self::Host,
        Self::Annotation,
    ];

    /// Whether it keeps a rank from being idle.
    pub fn is_work(self) -> bool {
        self <= Self::Fill
    }

    /// A word for a legend.
    pub fn label(self) -> &'static str {
        match self {
            Self::Compute => "compute",
            Self::Comm => "comm",
            Self::Copy => "copy",
            Self::Fill => "memset",
            Self::Marker => "marker",
            Self::Call => "call",
            Self::Batch => "batch",
            Self::Relay => "relay",
            Self::Launch => "launch",
            Self::Host => "host",
            Self::Annotation => "annotation",
        }
    }
}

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

/// Something that took time. Times count from the start of the trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Its start.
    pub start_ns: i64,
    /// Its end, never before its start.
    pub end_ns: i64,
    /// Where it is drawn.
    pub track: TrackId,
    /// Its index in [`Track::rows`](crate::Track::rows).
    pub row: u16,
    /// What it is.
    pub kind: Kind,
    /// Where its times come from.
    pub timing: Timing,
    pub(crate) name: u32,
    pub(crate) args: u32,
}

impl Span {
    /// Its length.
    pub fn duration_ns(&self) -> i64 {
        self.end_ns - self.start_ns
    }

    /// From its start to its end.
    pub fn time_ns(&self) -> Range<i64> {
        self.start_ns..self.end_ns
    }
}
