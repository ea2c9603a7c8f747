//! The unit of a trace.

use std::ops::Range;

use crate::Timing;

/// An index into a trace's spans. [`Trace::serial`](crate::Trace::serial) carries one to the next
/// trace of a followed run.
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

/// What a span stands for, where its kind does not tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Plain,
    /// A kernel that allfold ran for the user.
    Kernel,
    /// Code that the user named.
    Scope,
    /// allfold compiling a kernel.
    Compile,
    /// A call that waited, outside any plan, for the user's work on a queue.
    Wait,
    /// An operator of a framework.
    Operator,
    /// A frame of Python's stack.
    Frame,
    /// The time for which a profiler recorded.
    Recording,
    /// A profiler's own work.
    Overhead,
}

/// A scope's name without the number at its end, which its repeats may differ in.
pub(crate) fn stem(name: &str) -> &str {
    let name = name.trim_end_matches(|c: char| c.is_ascii_digit());
    name.trim_end_matches([' ', '#', '_', '-', ':', '='])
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

    /// Its part of `time_ns`, which may be empty.
    pub(crate) fn clipped(&self, time_ns: &Range<i64>) -> Range<i64> {
        let clip = |ns: i64| ns.max(time_ns.start).min(time_ns.end);
        clip(self.start_ns)..clip(self.end_ns)
    }
}
