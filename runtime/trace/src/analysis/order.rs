//! What ran before what, beyond the dependencies that a trace states.

use foldhash::HashMap;

use crate::model::args::Key;
use crate::{Kind, SpanId, Trace};

const NONE: SpanId = SpanId(u32::MAX);

/// A recording and a batch's id in it.
pub(super) type BatchKey = (u64, u64);

#[derive(Clone, Copy)]
pub(super) struct BatchSteps {
    /// The one that ended last.
    pub(super) last_step: SpanId,
    /// When the first rank was ready.
    pub(super) first_marker_end_ns: i64,
    /// The call that completed the batch.
    pub(super) last_call: Option<SpanId>,
}

pub(super) struct Order {
    previous: Vec<SpanId>,
    batches: HashMap<BatchKey, BatchSteps>,
}

impl Order {
    pub(super) fn new(trace: &Trace) -> Self {
        Self {
            previous: previous_on_lanes(trace),
            batches: batches(trace),
        }
    }

    /// The work or marker that a span had to follow on its track.
    pub(super) fn previous_on_lane(&self, id: SpanId) -> Option<SpanId> {
        Some(self.previous[id.0 as usize]).filter(|&id| id != NONE)
    }

    pub(super) fn batch(&self, key: BatchKey) -> Option<&BatchSteps> {
        self.batches.get(&key)
    }

    pub(super) fn batch_key(trace: &Trace, id: SpanId) -> Option<BatchKey> {
        trace.owner(id).recording.zip(trace.number(id, Key::Batch))
    }
}

fn previous_on_lanes(trace: &Trace) -> Vec<SpanId> {
    let mut previous = vec![NONE; trace.spans().len()];
    for track in trace.tracks().iter().filter(|track| track.has_work) {
        let ids = track.rows.iter().flat_map(|row| row.spans()).copied();
        let mut ids: Vec<_> = ids
            .filter(|&id| trace.span(id).kind <= Kind::Marker)
            .collect();
        // By end, so that a scope does not hide what it encloses.
        ids.sort_by_key(|&id| (trace.span(id).end_ns, trace.span(id).start_ns, id));
        for pair in ids.windows(2) {
            previous[pair[1].0 as usize] = pair[0];
        }
    }
    previous
}

fn batches(trace: &Trace) -> HashMap<BatchKey, BatchSteps> {
    let mut batches = HashMap::default();
    for (id, span) in trace.iter().filter(|&(id, _)| trace.is_step(id)) {
        let Some(key) = Order::batch_key(trace, id) else {
            continue;
        };
        let batch = batches.entry(key).or_insert(BatchSteps {
            last_step: id,
            first_marker_end_ns: i64::MAX,
            last_call: None,
        });
        if span.end_ns >= trace.span(batch.last_step).end_ns {
            batch.last_step = id;
        }
        if span.kind == Kind::Marker {
            batch.first_marker_end_ns = batch.first_marker_end_ns.min(span.end_ns);
        }
    }
    for (id, span) in trace.iter().filter(|(_, span)| span.kind == Kind::Call) {
        if let Some(batch) = Order::batch_key(trace, id).and_then(|key| batches.get_mut(&key))
            && batch
                .last_call
                .is_none_or(|last| span.start_ns > trace.span(last).start_ns)
        {
            batch.last_call = Some(id);
        }
    }
    batches
}

/// A bit for each span.
#[derive(Clone, Debug, Default)]
pub(super) struct Visited(Vec<u64>);

impl Visited {
    pub(super) fn new(trace: &Trace) -> Self {
        Self(vec![0; trace.spans().len().div_ceil(64)])
    }

    pub(super) fn contains(&self, id: SpanId) -> bool {
        let word = self.0.get(id.0 as usize / 64);
        word.is_some_and(|word| word >> (id.0 % 64) & 1 == 1)
    }

    /// Whether it is new.
    pub(super) fn insert(&mut self, id: SpanId) -> bool {
        let is_new = !self.contains(id);
        self.0[id.0 as usize / 64] |= 1 << (id.0 % 64);
        is_new
    }
}
