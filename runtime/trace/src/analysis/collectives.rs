//! Each collective across its ranks.

use std::ops::Range;

use crate::SpanId;

/// Where a collective's time went. The parts add up to its length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Split {
    /// For the last rank to make its call, and for a queue to finish the user's earlier work.
    pub waiting_ns: i64,
    /// Behind other collectives, or being planned.
    pub queued_ns: i64,
    /// Copies on its longest chain of steps. NCCL's kernels count as this once all have begun.
    pub transfer_ns: i64,
    /// Reduce steps on that chain.
    pub arithmetic_ns: i64,
    /// The gaps in that chain.
    pub relay_ns: i64,
}

/// One collective: allfold's matched calls, or the matching NCCL kernels of each rank.
#[derive(Clone, Debug)]
pub struct Collective {
    /// Such as `all_reduce #3`.
    pub name: String,
    /// Each rank's call or kernel, in order of arrival. Never empty.
    pub spans: Vec<SpanId>,
    /// The batch that served it: its name is the algorithm.
    pub batch: Option<SpanId>,
    /// The largest message of any rank, if the trace says.
    pub bytes: Option<u64>,
    /// From the first arrival until all is done.
    pub time_ns: Range<i64>,
    /// Where that went.
    pub split: Split,
    /// The span of the rank that the others waited for longest, be it ever so little.
    pub late: Option<SpanId>,
    /// That rank.
    pub late_rank: Option<u32>,
    /// How late it was.
    pub late_ns: i64,
    /// Whether any rank's call ended in an error.
    pub failed: bool,
}
