//! Each collective across its ranks.

mod calls;
mod chain;
mod kernels;

use std::ops::Range;
use std::sync::Arc;

use super::order::{Order, arrival_ns};
use crate::model::args::Key;
use crate::{Kind, SpanId, Trace};

/// Below this, one late arrival is the scheduler's noise.
pub(super) const LATE_NS: i64 = 1_000_000;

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
    /// Such as `all_reduce`.
    pub operation: Arc<str>,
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
    /// The span of the rank that the others waited for longest, be it ever so little. If that
    /// rank's queue was late, and not its call, it is a step or the work that held the queue.
    pub late: Option<SpanId>,
    /// That rank, or the first of those that are missing.
    pub late_rank: Option<u32>,
    /// How late it was.
    pub late_ns: i64,
    /// Whether any rank's call ended in an error.
    pub failed: bool,
    /// Whether any rank's call has yet to end.
    pub is_open: bool,
    /// The ranks that never made the call, in order.
    pub missing: Vec<u32>,
    /// How many ranks take part, if the trace says or several of them are in it.
    pub(super) size: Option<u32>,
    /// If the late rank was late both with its call and with its queue, the wait that `late` is not for.
    second_wait_ns: Range<i64>,
    /// The user's work on a queue that it could not start before.
    pub(super) blocker: Option<SpanId>,
}

impl Collective {
    /// From its members' arrivals alone, with the rest of its time unassigned.
    fn gather(trace: &Trace, mut spans: Vec<SpanId>, operation: Arc<str>, name: String) -> Self {
        spans.sort_by_key(|&id| trace.span(id).start_ns);
        spans.shrink_to_fit();
        let (start_ns, last) = (trace.span(spans[0]).start_ns, spans[spans.len() - 1]);
        let end_ns = spans.iter().map(|&id| trace.span(id).end_ns).max();
        let waiting_ns = trace.span(last).start_ns - start_ns;
        let late = (waiting_ns > 0).then_some(last);
        Self {
            name,
            operation,
            batch: None,
            bytes: spans
                .iter()
                .filter_map(|&id| message_bytes(trace, id))
                .max(),
            time_ns: start_ns..end_ns.unwrap_or(start_ns),
            split: Split {
                waiting_ns,
                ..Split::default()
            },
            late,
            late_rank: late.and_then(|id| trace.owner(id).rank),
            late_ns: waiting_ns,
            failed: spans.iter().any(|&id| trace.text(id, Key::Error).is_some()),
            is_open: spans.iter().any(|&id| trace.is_open(id)),
            missing: Vec::new(),
            size: (spans.len() > 1).then_some(spans.len() as u32),
            second_wait_ns: 0..0,
            blocker: None,
            spans,
        }
    }

    /// From when the first rank was ready until the late one was, if one was late or never came.
    pub fn wait_ns(&self, trace: &Trace) -> Option<Range<i64>> {
        if !self.missing.is_empty() {
            return Some(self.time_ns.clone());
        }
        let ready_ns = arrival_ns(trace.span(self.late?));
        Some(ready_ns - self.late_ns..ready_ns)
    }

    /// Takes note that the queue that `id` is on was `late_ns` behind the first.
    fn add_late_queue(&mut self, trace: &Trace, id: SpanId, late_ns: i64) {
        let (rank, ready_ns) = (trace.owner(id).rank, arrival_ns(trace.span(id)));
        let is_also_late = rank == self.late_rank && !self.has_late_queue();
        // A host that is late makes its queue as late, and is then the cause.
        if is_also_late && self.late_ns >= late_ns / 2 {
            self.second_wait_ns = ready_ns - late_ns..ready_ns;
        } else if late_ns > self.late_ns {
            self.second_wait_ns = self.wait_ns(trace).filter(|_| is_also_late).unwrap_or(0..0);
            (self.late, self.late_rank, self.late_ns) = (Some(id), rank, late_ns);
        }
    }

    /// Whether it was a rank's queue that was late, and not its call or its kernel.
    pub(super) fn has_late_queue(&self) -> bool {
        self.late.is_some_and(|late| !self.spans.contains(&late))
    }

    /// The call or kernel of each rank that waited for the late one, and when it did.
    pub(super) fn waits(&self, trace: &Trace) -> impl Iterator<Item = (SpanId, Range<i64>)> {
        let (all_ns, late) = (self.wait_ns(trace).unwrap_or(0..0), self.late);
        let others = self
            .spans
            .iter()
            .filter(move |&&id| late.is_none_or(|late| trace.group_of(late) != trace.group_of(id)));
        let again = others.clone().map(|&id| (id, self.second_wait_ns.clone()));
        let waits = others.map(move |&id| {
            let span = trace.span(id);
            let mut end_ns = all_ns.end;
            // All ranks leave a collective together, so a kernel waited only for as long as it
            // outlasted the late one. Unlike the starts, that holds between machines whose clocks differ.
            if let Some(late) = late.filter(|_| span.kind == Kind::Comm) {
                end_ns = end_ns.min(span.end_ns - trace.span(late).duration_ns());
            }
            (id, span.start_ns.max(all_ns.start)..end_ns)
        });
        waits.chain(again).filter(|wait| !wait.1.is_empty())
    }

    /// The bytes a second that each link carried, as nccl-tests define it, once all ranks had come
    /// and it had started. A trace of one rank can't tell waiting from transfer.
    pub fn bus_bandwidth(&self) -> Option<f64> {
        let ranks = f64::from(self.size.filter(|&size| size > 1)?);
        let operation = self.operation.to_lowercase().replace('_', "");
        let is = |word| operation.contains(word);
        let factor = match () {
            _ if is("allreduce") => 2.0 * (ranks - 1.0) / ranks,
            _ if is("gather") || is("scatter") || is("alltoall") => (ranks - 1.0) / ranks,
            _ => 1.0,
        };
        let moving_ns = self.duration_ns() - self.split.waiting_ns - self.split.queued_ns;
        let bytes = self.bytes.filter(|&bytes| bytes > 0)?;
        (moving_ns > 0 && !self.failed && !self.is_open)
            .then(|| factor * bytes as f64 * 1e9 / moving_ns as f64)
    }

    /// Its length.
    pub fn duration_ns(&self) -> i64 {
        self.time_ns.end - self.time_ns.start
    }
}

pub(super) fn collectives(trace: &Trace, order: &Order) -> Vec<Collective> {
    let mut all = calls::all(trace, order);
    all.extend(kernels::all(trace));
    all.sort_unstable_by_key(|collective| (collective.time_ns.start, collective.spans[0]));
    all.shrink_to_fit();
    all
}

/// The largest of a rank's input and output.
fn message_bytes(trace: &Trace, id: SpanId) -> Option<u64> {
    trace
        .bytes(id)
        .or_else(|| kernels::message_bytes(trace, id))
}
