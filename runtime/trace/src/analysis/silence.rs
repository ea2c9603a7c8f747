//! Whether a run that has open spans still gets anywhere.

use std::collections::BTreeMap;
use std::ops::Range;

use super::median;
use crate::model::stem;
use crate::{GroupId, Kind, SpanId, Trace};

/// A followed run always has open calls and scopes. One is stuck once it has stood still for this long,
pub(super) const STUCK_NS: i64 = 500_000_000;
/// and for this many times as long as its like usually do.
pub(super) const STUCK_TIMES: i64 = 3;

/// A hang in which no call is open.
#[derive(Debug)]
pub(super) struct Silence {
    /// Since anything began or ended.
    pub(super) time_ns: Range<i64>,
    /// The innermost open scope of each group that has one, the most deeply nested first.
    pub(super) scopes: Vec<SpanId>,
}

/// The spans that a heartbeat vouches for. In other profilers' files an end may just be lost.
pub(super) fn ongoing(trace: &Trace) -> impl Iterator<Item = SpanId> {
    let open = trace.open.iter().copied();
    open.filter(|&id| trace.owner(id).recording.is_some())
}

/// The part of an open call after the last other work or call of its rank has ended.
pub(super) fn standstill_ns(trace: &Trace, call: SpanId) -> Range<i64> {
    let Range { start, end } = trace.span(call).time_ns();
    let has_ended = |&&id: &&SpanId| {
        let kind = trace.span(id).kind;
        (kind.is_work() || kind == Kind::Call) && !trace.is_open(id)
    };
    let tracks = trace.owner(call).tracks.iter();
    let rows = tracks.flat_map(|&track| &trace.track(track).rows);
    let last = rows.filter_map(|row| trace.spans_in(row, start..end).iter().rfind(has_ended));
    let last_ns = last.map(|&id| trace.span(id).end_ns).max();
    last_ns.unwrap_or(start).clamp(start, end)..end
}

/// Whether a call is open while its rank gets on with other things, and so does not wait in it.
pub(super) fn is_in_background(trace: &Trace, call: SpanId) -> bool {
    trace.is_open(call) && {
        let still_ns = standstill_ns(trace, call);
        still_ns.start > trace.span(call).start_ns && still_ns.end - still_ns.start < STUCK_NS
    }
}

/// What is left of a time in a call, if that is open, once its rank does nothing else.
pub(super) fn held_ns(trace: &Trace, call: SpanId, time_ns: Range<i64>) -> Range<i64> {
    let start_ns = match trace.is_open(call) {
        false => time_ns.start,
        true if is_in_background(trace, call) => time_ns.end,
        true => standstill_ns(trace, call).start,
    };
    start_ns.max(time_ns.start).min(time_ns.end)..time_ns.end
}

pub(super) fn silence(trace: &Trace) -> Option<Silence> {
    let mut open = BTreeMap::<GroupId, Vec<SpanId>>::new();
    for id in ongoing(trace) {
        if trace.span(id).kind == Kind::Call {
            return None;
        }
        open.entry(trace.group_of(id)).or_default().push(id);
    }
    let end_ns = ongoing(trace).map(|id| trace.span(id).end_ns).max()?;
    let start_ns = moments_ns(trace, trace.iter().map(|it| it.0)).max()?;
    if end_ns - start_ns < STUCK_NS {
        return None;
    }
    let innermost = |ids: Vec<SpanId>| {
        let id = *ids.iter().max_by_key(|&&id| trace.span(id).start_ns)?;
        Some((ids.len(), trace.span(id).start_ns, id))
    };
    let mut scopes = Vec::from_iter(open.into_values().filter_map(innermost));
    scopes.sort_unstable_by(|a, b| b.cmp(a));
    let scopes = Vec::from_iter(scopes.into_iter().map(|it| it.2));
    // While one scope is within its usual time, the other ranks may be waiting for it.
    let is_overdue = |&id: &SpanId| usual_pause_ns(trace, id) <= (end_ns - start_ns) / STUCK_TIMES;
    scopes.iter().all(is_overdue).then_some(Silence {
        time_ns: start_ns..end_ns,
        scopes,
    })
}

/// When spans began and ended.
fn moments_ns(trace: &Trace, ids: impl Iterator<Item = SpanId>) -> impl Iterator<Item = i64> {
    ids.flat_map(|id| {
        let span = trace.span(id);
        let end_ns = (!trace.is_open(id)).then_some(span.end_ns);
        [span.start_ns].into_iter().chain(end_ns)
    })
}

/// For how long nothing begins or ends in an open scope and its like, if all is well. For a scope
/// that holds no other span, that is its usual length.
fn usual_pause_ns(trace: &Trace, scope: SpanId) -> i64 {
    let (own, owner) = (trace.group_of(scope), trace.owner(scope));
    // A scope of the whole process holds what its ranks do.
    let is_inside =
        |&id: &GroupId| id == own || (owner.is_host && trace.group(id).file == owner.file);
    let groups = trace.group_ids().filter(is_inside);
    let spans = groups.flat_map(|group| trace.of_group(group, trace.time_ns()));
    let mut moments_ns = Vec::from_iter(moments_ns(trace, spans));
    moments_ns.retain(|&ns| ns >= trace.start_ns);
    moments_ns.sort_unstable();
    let longest_ns = |id: SpanId| {
        let span = trace.span(id);
        let inside = &moments_ns[moments_ns.partition_point(|&ns| ns < span.start_ns)..];
        let inside = &inside[..inside.partition_point(|&ns| ns <= span.end_ns)];
        let pauses_ns = inside.windows(2).map(|pair| pair[1] - pair[0]);
        pauses_ns.max().unwrap_or(0)
    };
    let name = stem(trace.name(scope));
    let like = trace.of_group(own, trace.time_ns());
    let like = like.filter(|&id| !trace.is_open(id) && stem(trace.name(id)) == name);
    // The first of its name gets the benefit of the doubt.
    let usual_ns = median(like.map(longest_ns)).unwrap_or(STUCK_NS);
    usual_ns.max(longest_ns(scope))
}
