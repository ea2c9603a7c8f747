//! Where the time of one of allfold's batches went.

use std::ops::Range;

use super::{Collective, LATE_NS, Split};
use crate::analysis::order::{BatchKey, Order, Visited, arrival_ns};
use crate::{Kind, SpanId, Timing, Trace};

/// The steps of a batch that each held up the next, back from the last to end.
#[derive(Clone, Copy)]
pub(super) struct Chain {
    pub(super) start_ns: i64,
    end_ns: i64,
    split: Split,
    /// The entry step on it whose queue was latest, and by how much.
    late: Option<(SpanId, i64)>,
}

impl Chain {
    /// It begins no earlier than `floor_ns`. Until `free_ns` the user's work held a queue.
    pub(super) fn walk(
        trace: &Trace,
        order: &Order,
        key: BatchKey,
        (floor_ns, free_ns): (i64, i64),
        visited: &mut Visited,
    ) -> Option<Self> {
        let batch = order.batch(key)?;
        let end_ns = trace.span(batch.last_step).end_ns.max(floor_ns);
        let (mut split, mut cursor_ns) = (Split::default(), end_ns);
        let mut late = None::<(SpanId, i64)>;
        let mut spend = |part: &mut i64, back_to_ns: i64| {
            let back_to_ns = back_to_ns.clamp(floor_ns, cursor_ns);
            *part += cursor_ns - back_to_ns;
            cursor_ns = back_to_ns;
        };
        let mut next = Some(batch.last_step);
        while let Some(id) = next.filter(|&id| visited.insert(id)) {
            let span = trace.span(id);
            let in_batch =
                |&id: &SpanId| trace.is_step(id) && Order::batch_key(trace, id) == Some(key);
            next =
                (order.before(trace, id).filter(in_batch)).min_by_key(|&id| -trace.span(id).end_ns);
            let submit_ns = trace.submit_ns(id).unwrap_or(span.start_ns);
            if let Some((entry, earlier)) = batch.last_entry.zip(next)
                && !visited.contains(entry)
                && stalled_the_host(trace, entry, trace.span(earlier).end_ns..submit_ns)
            {
                next = Some(entry);
            }
            let ready_ns = next.map_or(submit_ns, |id| trace.span(id).end_ns);
            match span.kind {
                Kind::Copy => spend(&mut split.transfer_ns, span.start_ns),
                Kind::Comm => spend(&mut split.arithmetic_ns, span.start_ns),
                _ => {}
            }
            if order.is_entry(id) {
                let due_ns = submit_ns.max(ready_ns);
                spend(&mut split.waiting_ns, due_ns);
                let late_ns = arrival_ns(span) - batch.first_entry_ns.max(due_ns);
                late = late.filter(|late| late.1 > late_ns).or(Some((id, late_ns)));
            }
            // On a shared queue, a step takes turns with the user's kernels.
            let (previous, due_ns) = (order.previous_on_lane(id), submit_ns.max(ready_ns));
            let previous = previous.map(|id| trace.span(id));
            if let Some(kernel) = previous.filter(|span| span.kind == Kind::Compute) {
                spend(&mut split.relay_ns, kernel.end_ns.max(ready_ns));
                spend(&mut split.waiting_ns, due_ns);
            } else if span.timing == Timing::Device && trace.track(span.track).name == "queue" {
                // So it does with those that no scope shows.
                let due_ns = previous.map_or(due_ns, |span| span.end_ns.max(due_ns));
                if span.start_ns - due_ns >= LATE_NS {
                    spend(&mut split.waiting_ns, due_ns);
                }
            }
            spend(&mut split.relay_ns, ready_ns.max(free_ns));
            spend(&mut split.waiting_ns, ready_ns);
        }
        Some(Self {
            start_ns: cursor_ns,
            end_ns,
            split,
            late,
        })
    }

    pub(super) fn explain(self, trace: &Trace, collective: &mut Collective, matched_ns: i64) {
        collective.time_ns.end = collective.time_ns.end.max(self.end_ns);
        collective.split = Split {
            waiting_ns: collective.split.waiting_ns + self.split.waiting_ns,
            queued_ns: self.start_ns - matched_ns,
            relay_ns: self.split.relay_ns + (collective.time_ns.end - self.end_ns),
            ..self.split
        };
        // A queue is late by no more than the chain waited, whatever its timestamps say.
        if let Some((step, late_ns)) = self.late {
            collective.add_late_queue(trace, step, late_ns.min(self.split.waiting_ns));
        }
    }
}

/// Whether a queue's wait for `entry` accounts for most of `gap_ns`, from when another step was
/// ready until it was submitted. A software driver keeps the host in its submit to a busy queue.
fn stalled_the_host(trace: &Trace, entry: SpanId, gap_ns: Range<i64>) -> bool {
    let arrival_ns = arrival_ns(trace.span(entry));
    let submit_ns = trace.submit_ns(entry).unwrap_or(arrival_ns);
    let shared_ns = arrival_ns.min(gap_ns.end) - submit_ns.max(gap_ns.start);
    shared_ns
        >= LATE_NS
            .max((gap_ns.end - gap_ns.start) / 2)
            .max(arrival_ns - gap_ns.end)
}
