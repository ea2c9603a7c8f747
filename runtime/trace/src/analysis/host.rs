//! Which host code a rank was in at each moment.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use foldhash::HashSet;

use super::Intervals;
use super::steps::is_profiler_step;
use crate::model::Role;
use crate::{Group, GroupId, Kind, SpanId, Trace, TrackId};

/// The threads that feed a group's device. A profiler also records watchdogs and loaders' workers,
/// whose spans hold nothing up. Where no launch is recorded, any thread that the group may use counts.
pub(super) fn threads(trace: &Trace, group: GroupId) -> Vec<TrackId> {
    let own = trace.group(group);
    if own.recording.is_none() && !own.tracks.iter().any(|&id| trace.track(id).has_work) {
        return own.tracks.clone();
    }
    let shares_code = |other: &Group| match own.recording {
        Some(_) => other.file == own.file && (own.is_host || other.is_host),
        None => other.file == own.file && !other.tracks.iter().any(|&id| trace.track(id).has_work),
    };
    let groups = trace
        .group_ids()
        .filter(|&id| id == group || shares_code(trace.group(id)));
    let all = Vec::from_iter(groups.flat_map(|id| &trace.group(id).tracks).copied());
    if own.recording.is_some() {
        let is_for_scopes = |&id: &TrackId| trace.track(id).name == "scopes";
        return all.into_iter().filter(is_for_scopes).collect();
    }
    let spans = |track| trace.track(track).rows.iter().flat_map(|row| row.spans());
    let launches = |&id: &SpanId| {
        trace.span(id).kind == Kind::Launch
            && trace.effects(id).any(|it| trace.group_of(it) == group)
    };
    let is_step = |&id: &SpanId| trace.is_scope(id) && is_profiler_step(trace.name(id));
    // JAX launches from a pool of threads, to which its Python code hands the work.
    let is_shared_code = |&id: &SpanId| {
        trace.group_of(id) != group && matches!(trace.role(id), Role::Frame | Role::Scope)
    };
    if !all.iter().any(|&track| spans(track).any(launches)) {
        return all;
    }
    let feeds =
        |&track: &TrackId| spans(track).any(|id| launches(id) || is_step(id) || is_shared_code(id));
    all.into_iter().filter(feeds).collect()
}

/// How much a span's name tells a person about the time within it, from 0 to 3.
pub(super) fn telling(trace: &Trace, id: SpanId, step_names: &HashSet<u32>) -> u8 {
    match trace.role(id) {
        _ if step_names.contains(&trace.span(id).name) => 0,
        Role::Frame => 1,
        Role::Scope | Role::Compile | Role::Overhead => 3,
        _ => 2,
    }
}

/// Cuts the host code that touches `during` into pieces, each with its most telling span, and of those
/// the innermost. They are in order, and may reach beyond `during`.
pub(super) fn pieces(
    trace: &Trace,
    threads: &[TrackId],
    during: &Intervals,
    time_ns: &Range<i64>,
    step_names: &HashSet<u32>,
) -> Vec<(Range<i64>, SpanId)> {
    let spans = threads
        .iter()
        .flat_map(|&track| trace.within(track, time_ns.clone()));
    let counts =
        |&id: &SpanId| trace.is_host_code(id) && during.covered_ns(trace.span(id).time_ns()) > 0;
    let mut spans = Vec::from_iter(spans.filter(counts));
    spans.sort_by_key(|&id| trace.span(id).start_ns);
    let (mut pieces, mut active) = (Vec::new(), BinaryHeap::new());
    let (mut spans, mut at_ns) = (spans.into_iter().peekable(), 0);
    loop {
        let next_ns = spans.peek().map_or(i64::MAX, |&id| trace.span(id).start_ns);
        while let Some(&(_, _, Reverse(end_ns), id)) = active.peek().filter(|_| at_ns < next_ns) {
            if end_ns > at_ns {
                let until_ns = next_ns.min(end_ns);
                match pieces.last_mut() {
                    Some((Range { end, .. }, last)) if *last == id && *end == at_ns => {
                        *end = until_ns
                    }
                    _ => pieces.push((at_ns..until_ns, id)),
                }
                at_ns = until_ns;
            }
            if end_ns <= at_ns {
                active.pop();
            }
        }
        let Some(id) = spans.next() else {
            return pieces;
        };
        at_ns = next_ns;
        let rank = telling(trace, id, step_names);
        active.push((rank, at_ns, Reverse(trace.span(id).end_ns), id));
    }
}
