//! What the order of a queue tells of the spans that have no timestamps.

use crate::{Kind, SpanId, Timing, Trace};

/// A step that starts this soon after another was waiting for that one.
const HANDOVER_NS: i64 = 100_000;

/// A copy queue waits for a busy marker on the device, so the host never sees that marker end. It
/// ended when the first step that depends on it began.
pub(super) fn end_markers(trace: &mut Trace) {
    let is_open = |id: &SpanId| {
        let span = trace.span(*id);
        span.kind == Kind::Marker && span.timing == Timing::Unmeasured
    };
    let mut released = Vec::new();
    for (id, span) in trace.iter() {
        if span.timing == Timing::Device {
            let markers = trace.causes(id).filter(is_open);
            released.extend(markers.map(|marker| (marker, span.start_ns, id)));
        }
    }
    released.sort_unstable();
    released.dedup_by_key(|&mut (marker, ..)| marker);
    released.retain(|&(marker, start_ns, step)| {
        let mut others = (trace.causes(step)).filter(|&id| id != marker && trace.is_step(id));
        others.all(|id| start_ns - trace.span(id).end_ns > HANDOVER_NS)
    });
    for (marker, end_ns, _) in released {
        let marker = &mut trace.spans[marker.0 as usize];
        (marker.end_ns, marker.timing) = (end_ns.max(marker.start_ns), Timing::Host);
    }
}

/// The host times a device's work from its submission, but a queue runs one thing at a time.
pub(super) fn take_turns(trace: &mut Trace) {
    let mut is_host_timed = vec![false; trace.tracks.len()];
    for (id, span) in trace.iter() {
        if span.timing == Timing::Host && span.kind.is_work() {
            let owner = trace.owner(id);
            is_host_timed[span.track.0 as usize] |=
                owner.recording.and(owner.rank).is_some() && !owner.is_cpu;
        }
    }
    let mut work = Vec::new();
    for (id, span) in trace.iter() {
        if is_host_timed[span.track.0 as usize]
            && span.kind.is_work()
            && span.timing != Timing::Unmeasured
        {
            work.push((span.track, span.end_ns, span.start_ns, id));
        }
    }
    work.sort_unstable();
    for track in work.chunk_by(|a, b| a.0 == b.0) {
        let mut earlier = Vec::<(Kind, i64, i64)>::new();
        for &(_, end_ns, start_ns, id) in track {
            let span = &mut trace.spans[id.0 as usize];
            // A scope does not follow those that it encloses.
            let is_inner = |&mut (kind, inner_ns, _): &mut (Kind, i64, i64)| {
                span.kind == Kind::Compute && kind == Kind::Compute && inner_ns >= start_ns
            };
            while earlier.pop_if(is_inner).is_some() {}
            if let (Some(&(.., free_ns)), Timing::Host) = (earlier.last(), span.timing) {
                span.start_ns = start_ns.max(free_ns);
            }
            earlier.push((span.kind, start_ns, end_ns));
        }
    }
    for group in &trace.groups {
        if group.tracks.iter().any(|id| is_host_timed[id.0 as usize]) {
            trace.warnings.push(format!(
                "{}: work without timestamps was timed from the host, so its lengths are upper bounds",
                group.name,
            ));
        }
    }
}
