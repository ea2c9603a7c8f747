//! Device spans whose times can't be true, such as the kernels that PyTorch puts at time 0.
//!
//! Each loses its length and goes to its launch. Left alone, one would stretch the trace over
//! decades, or pass for its device's clock being off and take all other spans with it.

use foldhash::HashMap;

use super::causality::{Bound, bounds, launch_ns};
use crate::{SpanId, Timing, Trace};

/// A clock's error varies by less than this within a trace.
pub(super) const TOLERANCE_NS: i64 = 1_000_000_000;
/// No profile is silent for this long after its first span.
const SILENCE_NS: i64 = 3600 * TOLERANCE_NS;

/// Mends the spans of other profilers that are at time 0 of their file, long before all else.
pub(super) fn mend_zeros(trace: &mut Trace) {
    if trace.groups.iter().all(|group| group.recording.is_some()) {
        return;
    }
    let (mut zeros, mut first_ns) = (Vec::new(), vec![None::<i64>; trace.groups.len()]);
    for (id, span) in trace.iter() {
        if trace.clocks.unclipped(span.track, 0) != span.start_ns.into() {
            let first_ns = &mut first_ns[trace.group_of(id).0 as usize];
            *first_ns = Some(first_ns.map_or(span.start_ns, |ns| ns.min(span.start_ns)));
        } else if span.timing == Timing::Device && trace.owner(id).recording.is_none() {
            zeros.push(id);
        }
    }
    let place = |id| {
        let first_ns = first_ns[trace.group_of(id).0 as usize]?;
        (first_ns - trace.span(id).start_ns > SILENCE_NS)
            .then(|| (id, launch_ns(trace, id).unwrap_or(first_ns)))
    };
    let strays = zeros.into_iter().filter_map(place).collect();
    mend(trace, strays);
}

/// Mends the spans that ask for a far greater shift than the rest of their rank does.
pub(super) fn mend_outliers(trace: &mut Trace) {
    let mut errors = HashMap::<_, Vec<_>>::default();
    let mut note = |id, bound| {
        let (is_early, error_ns) = match bound {
            Bound::AtLeast(ns) => (true, ns),
            Bound::AtMost(ns) => (false, -ns),
        };
        let side = errors.entry((trace.group_of(id), is_early)).or_default();
        side.push((error_ns, id));
    };
    trace
        .iter()
        .for_each(|(id, _)| bounds(trace, id, &mut note));
    let mut strays = Vec::new();
    for mut side in errors.into_values() {
        // A clock that is off puts every span off, so even the lower quartile shows it.
        let quartile = side.len() / 4;
        let usual_ns = side.select_nth_unstable(quartile).1.0.max(0);
        side.retain(|&(error_ns, _)| error_ns - usual_ns > usual_ns + TOLERANCE_NS);
        strays.extend((side.iter()).filter_map(|&(_, id)| Some((id, launch_ns(trace, id)?))));
    }
    strays.sort_unstable();
    strays.dedup();
    mend(trace, strays);
}

fn mend(trace: &mut Trace, strays: Vec<(SpanId, i64)>) {
    if strays.is_empty() {
        return;
    }
    trace.warnings.push(format!(
        "device spans with impossible times, shown at their launch with no length: {}",
        strays.len(),
    ));
    for (id, at_ns) in strays {
        let span = &mut trace.spans[id.0 as usize];
        (span.start_ns, span.end_ns, span.timing) = (at_ns, at_ns, Timing::Unmeasured);
    }
    let first_ns = trace.spans.iter().map(|s| s.start_ns).min().unwrap_or(0);
    for span in &mut trace.spans {
        span.start_ns -= first_ns;
        span.end_ns -= first_ns;
    }
    trace.start_ns = (trace.start_ns - first_ns).max(0);
    trace.clocks.first_ns += i128::from(first_ns);
}
