//! What to bear in mind about a run's figures.

use foldhash::{HashMap, HashSet};

use super::collectives::LATE_NS;
use super::{Activity, Analysis, Cause, Collective, Intervals};
use crate::model::Role;
use crate::units::duration;
use crate::{Kind, Timing, Trace};

/// Recording that costs less than one part in so many of the run is no news.
const NOTEWORTHY: i64 = 10;
/// About what a profiler takes to record an operator or a call of Python.
const HOST_EVENT_NS: i64 = 1000;

pub(super) fn notes(trace: &Trace, analysis: &Analysis) -> Vec<String> {
    let staggered_ns = analysis.whole.staggered.total_ns();
    let staggered = (staggered_ns >= LATE_NS).then(|| {
        format!(
            "the ranks began recording at different times, which explains {} of waiting at their first collective; no rank is blamed for that",
            duration(staggered_ns),
        )
    });
    let notes = [
        distortion(trace, analysis),
        unmatched(trace, &analysis.collectives),
        staggered,
    ];
    notes.into_iter().flatten().collect()
}

/// The waits for a rank whose profiler started late, at the first collective that it recorded.
/// Starting holds a rank up, and that collective brings the ranks back into step.
pub(super) fn staggered(trace: &Trace, collectives: &[Collective]) -> Intervals {
    let mut starts_ns = HashMap::default();
    for (id, span) in trace.iter() {
        if span.kind == Kind::Annotation && trace.role(id) == Role::Recording {
            starts_ns.entry(trace.group_of(id)).or_insert(span.start_ns);
        }
    }
    let (mut waits, mut in_step) = (Vec::new(), HashSet::default());
    let start_ns = |id| starts_ns.get(&trace.group_of(id)).copied();
    for collective in collectives.iter().filter(|it| it.spans.len() > 1) {
        if let Some(late) = collective
            .late
            .filter(|&id| !in_step.contains(&trace.group_of(id)))
        {
            waits.extend(collective.waits(trace).filter_map(|(id, wait_ns)| {
                let behind_ns = start_ns(late)? - start_ns(id)?;
                Some(wait_ns.start..wait_ns.end.min(wait_ns.start + behind_ns))
            }));
        }
        in_step.extend(collective.spans.iter().map(|&id| trace.group_of(id)));
    }
    Intervals::new(waits)
}

fn unmatched(trace: &Trace, collectives: &[Collective]) -> Option<String> {
    let kernels = (collectives.iter()).filter(|it| trace.span(it.spans[0]).kind == Kind::Comm);
    let mut ranks = kernels
        .clone()
        .flat_map(|it| &it.spans)
        .map(|&id| trace.group_of(id));
    let first = ranks.next()?;
    if ranks.all(|rank| rank == first) {
        let note = "only one rank's collectives are here, so waiting for the other ranks counts as transfer; open the files of all ranks together";
        return kernels
            .clone()
            .any(|it| it.size != Some(1))
            .then(|| note.into());
    }
    let count = kernels
        .clone()
        .filter(|it| it.spans.len() == 1 && it.size != Some(1))
        .count();
    (count > 0).then(|| {
        format!(
            "{count} of {} collectives found no match on another rank, so their waiting counts as transfer",
            kernels.count(),
        )
    })
}

fn distortion(trace: &Trace, analysis: &Analysis) -> Option<String> {
    let run_ns = analysis.duration_ns().max(1);
    let is_noteworthy = |ns: i64| ns > run_ns / NOTEWORTHY;
    let start = "recording may have distorted this run";
    if let Some(total_ns) = trace.overhead_ns {
        // The total is since time 0, and a followed run may have only its latest part.
        let earlier = trace.start_ns as f64 / trace.end_ns.max(1) as f64;
        let cost_ns = (total_ns as f64 * (1.0 - earlier)) as i64;
        return is_noteworthy(cost_ns).then(|| {
            format!(
                "{start}: by a rough estimate its timestamps and writing took {} of {}",
                duration(cost_ns.min(run_ns)),
                duration(run_ns),
            )
        });
    }
    // A slower host changes nothing as long as it stays ahead of its device.
    let waits_for_host = |it: &Activity| is_noteworthy(it.idle.total_ns(Cause::Host));
    if !analysis.activities.iter().any(waits_for_host) {
        return None;
    }
    // For each group: its events on the host, whether any is Python's, and its profiler's own work.
    let mut groups = vec![(0, false, Vec::new()); trace.groups().len()];
    for (id, span) in trace.iter() {
        let (events, has_stacks, own) = &mut groups[trace.group_of(id).0 as usize];
        let is_on_host = span.timing == Timing::Host && trace.owner(id).recording.is_none();
        if is_on_host && span.kind != Kind::Launch && analysis.time_ns.contains(&span.start_ns) {
            *events += 1;
            match trace.role(id) {
                Role::Frame => *has_stacks = true,
                Role::Overhead => own.push(span.clipped(&analysis.time_ns)),
                _ => {}
            }
        }
    }
    let costs = groups.into_iter().map(|(events, has_stacks, own)| {
        (
            events * HOST_EVENT_NS,
            Intervals::new(own).total_ns(),
            has_stacks,
        )
    });
    let (events_ns, own_ns, has_stacks) = costs.max_by_key(|it| it.0 + it.1)?;
    // A handful of events in a run of microseconds says nothing.
    if !is_noteworthy(events_ns + own_ns) || events_ns + own_ns < LATE_NS {
        return None;
    }
    if own_ns > events_ns {
        return Some(format!(
            "{start}: the profiler's own work took {}",
            duration(own_ns)
        ));
    }
    let count = events_ns / HOST_EVENT_NS;
    Some(format!(
        "{start}: the host recorded an event every {}, and each takes a microsecond or more{}",
        duration(run_ns / count),
        if has_stacks {
            "; record without Python's stacks"
        } else {
            ""
        },
    ))
}
