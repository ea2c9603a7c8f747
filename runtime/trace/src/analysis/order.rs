//! What ran before what, beyond the dependencies that a trace states.

use foldhash::HashMap;

use crate::model::args::Key;
use crate::{Kind, Span, SpanId, Timing, Trace};

const NONE: SpanId = SpanId(u32::MAX);

/// A recording and a batch's id in it.
pub(super) type BatchKey = (u64, u64);

#[derive(Clone, Copy)]
pub(super) struct BatchSteps {
    /// The one that ended last.
    pub(super) last_step: SpanId,
    /// When the first rank's queue came to it.
    pub(super) first_entry_ns: i64,
    /// The entry step of the last rank's queue.
    pub(super) last_entry: Option<SpanId>,
    /// The call that completed the batch.
    pub(super) last_call: Option<SpanId>,
}

pub(super) struct Order {
    previous: Vec<SpanId>,
    entries: Visited,
    batches: HashMap<BatchKey, BatchSteps>,
    /// Where there are several processes, the last step of each in each batch.
    last_steps: HashMap<(BatchKey, u32), SpanId>,
}

impl Order {
    pub(super) fn new(trace: &Trace) -> Self {
        let ((previous, entries), last_steps) =
            rayon::join(|| follow_lanes(trace), || last_steps(trace));
        Self {
            batches: batches(trace, &entries),
            last_steps,
            previous,
            entries,
        }
    }

    /// Whether a step is the one with which a rank's queue comes to its batch, having done the
    /// user's earlier work: a marker, or else the batch's first step there.
    pub(super) fn is_entry(&self, id: SpanId) -> bool {
        self.entries.contains(id)
    }

    /// The work or marker that a span had to follow on its track.
    pub(super) fn previous_on_lane(&self, id: SpanId) -> Option<SpanId> {
        Some(self.previous[id.0 as usize]).filter(|&id| id != NONE)
    }

    /// What had to end before a step could start. A message needs both of its ends.
    pub(super) fn before(&self, trace: &Trace, id: SpanId) -> impl Iterator<Item = SpanId> {
        let of = move |id| {
            let steps = trace.causes(id).filter(move |&id| trace.is_step(id));
            self.previous_on_lane(id).into_iter().chain(steps)
        };
        let (other, start_ns) = (trace.other_end(id), trace.span(id).start_ns);
        let far = other.into_iter().flat_map(of);
        let far = far.filter(move |&far| far != id && trace.span(far).end_ns <= start_ns);
        of(id).filter(move |&near| Some(near) != other).chain(far)
    }

    /// The last step of a call's batch in its own process.
    pub(super) fn last_step_of(&self, trace: &Trace, call: SpanId) -> Option<SpanId> {
        let key = Self::batch_key(trace, call)?;
        let own = self.last_steps.get(&(key, trace.owner(call).process));
        own.copied().or_else(|| Some(self.batch(key)?.last_step))
    }

    pub(super) fn batch(&self, key: BatchKey) -> Option<&BatchSteps> {
        self.batches.get(&key)
    }

    pub(super) fn batch_key(trace: &Trace, id: SpanId) -> Option<BatchKey> {
        trace.owner(id).recording.zip(trace.number(id, Key::Batch))
    }
}

/// When a rank was ready: at the start of its call, NCCL kernel or entry step, or at the end of what
/// its queue had to do first.
pub(super) fn arrival_ns(span: &Span) -> i64 {
    match span.kind {
        Kind::Marker | Kind::Compute | Kind::Annotation => span.end_ns,
        _ => span.start_ns,
    }
}

/// Each span's predecessor on its lane, and the entry steps.
fn follow_lanes(trace: &Trace) -> (Vec<SpanId>, Visited) {
    let mut entries = Visited::new(trace);
    let mut previous = vec![NONE; trace.spans().len()];
    let used = trace.groups().iter().flat_map(|group| &group.tracks);
    for track in used.map(|&id| trace.track(id)) {
        let ids = track.rows.iter().flat_map(|row| row.spans()).copied();
        let mut ids: Vec<_> = ids
            .filter(|&id| trace.span(id).kind <= Kind::Marker && !trace.is_open(id))
            .collect();
        // By end, so that a scope does not hide what it encloses.
        ids.sort_by_cached_key(|&id| (trace.span(id).end_ns, trace.span(id).start_ns, id));
        for pair in ids.windows(2) {
            previous[pair[1].0 as usize] = pair[0];
        }
        if trace.group(track.group).is_host {
            continue;
        }
        let is_copy_queue = matches!(&*track.name, "upload" | "download");
        let mut batch = None;
        for id in ids.into_iter().filter(|&id| trace.is_step(id)) {
            let span = trace.span(id);
            let is_marker = span.kind == Kind::Marker;
            if is_marker || !(is_copy_queue || span.timing == Timing::Unmeasured) {
                let before = std::mem::replace(&mut batch, trace.number(id, Key::Batch));
                if is_marker || before != batch {
                    entries.insert(id);
                }
            }
        }
    }
    (previous, entries)
}

fn batches(trace: &Trace, entries: &Visited) -> HashMap<BatchKey, BatchSteps> {
    let mut batches = HashMap::default();
    for (id, span) in trace.iter().filter(|&(id, _)| trace.is_step(id)) {
        let Some(key) = Order::batch_key(trace, id) else {
            continue;
        };
        let batch = batches.entry(key).or_insert(BatchSteps {
            last_step: id,
            first_entry_ns: i64::MAX,
            last_entry: None,
            last_call: None,
        });
        if span.end_ns >= trace.span(batch.last_step).end_ns {
            batch.last_step = id;
        }
        if entries.contains(id) {
            batch.first_entry_ns = batch.first_entry_ns.min(arrival_ns(span));
            let is_later = |&last: &SpanId| arrival_ns(trace.span(last)) > arrival_ns(span);
            batch.last_entry = batch.last_entry.filter(is_later).or(Some(id));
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

fn last_steps(trace: &Trace) -> HashMap<(BatchKey, u32), SpanId> {
    let mut last_steps = HashMap::default();
    if trace.groups().iter().all(|group| group.process == 0) {
        return last_steps;
    }
    for (id, span) in trace.iter().filter(|&(id, _)| trace.is_step(id)) {
        if let Some(key) = Order::batch_key(trace, id) {
            let last = last_steps
                .entry((key, trace.owner(id).process))
                .or_insert(id);
            if span.end_ns >= trace.span(*last).end_ns {
                *last = id;
            }
        }
    }
    last_steps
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
