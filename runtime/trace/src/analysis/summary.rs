//! Busy, idle and overlapping time.

use std::ops::Range;

use foldhash::HashMap;

use super::Intervals;
use crate::{GroupId, Kind, SpanId, Timing, Trace};

/// The work of one rank or host. Each figure is the length of a union of intervals, and each
/// `_and_` of an intersection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    /// Whose it is.
    pub group: GroupId,
    /// How many spans are work.
    pub device_spans: u64,
    /// From their first start to their last end.
    pub span_ns: i64,
    /// The part of that with no work.
    pub idle_ns: i64,
    /// The user's kernels.
    pub compute_ns: i64,
    /// The collectives' kernels.
    pub comm_ns: i64,
    /// Transfers.
    pub copy_ns: i64,
    /// Both at once.
    pub comm_and_compute_ns: i64,
    /// Both at once.
    pub copy_and_compute_ns: i64,
    /// Both at once.
    pub copy_and_comm_ns: i64,
    /// Comm or copies during compute.
    pub hidden_ns: i64,
    /// Comm or copies with no compute.
    pub exposed_ns: i64,
}

/// What a rank's overlap strip shows.
#[derive(Clone, Debug, Default)]
pub struct Overlap {
    /// The user's kernels.
    pub compute: Intervals,
    /// Comm or copies during compute.
    pub hidden: Intervals,
    /// Comm or copies with no compute.
    pub exposed: Intervals,
}

/// The spans that share a name and a kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameStatistics {
    /// The longest of them, which also gives the name.
    pub longest: SpanId,
    /// Their kind.
    pub kind: Kind,
    /// How many there are.
    pub count: u64,
    /// The sum of their lengths within the range.
    pub total_ns: i64,
    /// The sum of their sizes.
    pub bytes: u64,
}

/// What happened in a range of time.
#[derive(Clone, Debug, Default)]
pub struct Statistics {
    /// For each group with work in the range, which is cut to it.
    pub summaries: Vec<Summary>,
    /// The largest total first.
    pub names: Vec<NameStatistics>,
}

/// Measures `time_ns`. It visits every span in the range, so keep it out of the frame.
pub fn statistics(trace: &Trace, time_ns: Range<i64>) -> Statistics {
    let summaries = trace
        .group_ids()
        .map(|group| measure(trace, group, &time_ns, None).summary);
    let spans = (trace.group_ids()).flat_map(|group| trace.of_group(group, time_ns.clone()));
    Statistics {
        summaries: summaries.filter(|it| it.device_spans > 0).collect(),
        names: by_name(trace, spans, &time_ns),
    }
}

pub(super) struct Measured {
    pub(super) summary: Summary,
    pub(super) overlap: Overlap,
    /// What the summary's `span_ns` is the length of.
    pub(super) time_ns: Range<i64>,
    pub(super) idle: Intervals,
}

/// `bounds_ns` is the part of `time_ns` that counts as idle where it has no work. Without it, that
/// is from the first work to the last.
pub(super) fn measure(
    trace: &Trace,
    group: GroupId,
    time_ns: &Range<i64>,
    bounds_ns: Option<Range<i64>>,
) -> Measured {
    let tracks = trace.group(group).tracks.iter();
    let spans = tracks
        .filter(|&&track| trace.track(track).has_work)
        .flat_map(|&track| trace.within(track, time_ns.clone()));
    let mut ranges: [Vec<_>; 4] = Default::default();
    let (mut device_spans, mut first_ns, mut last_ns) = (0, i64::MAX, 0);
    for span in spans
        .map(|id| trace.span(id))
        .filter(|span| span.kind.is_work())
    {
        device_spans += 1;
        if span.timing != Timing::Unmeasured {
            let range = span.clipped(time_ns);
            (first_ns, last_ns) = (first_ns.min(range.start), last_ns.max(range.end));
            ranges[span.kind as usize].push(range);
        }
    }
    let [compute, comm, copy, fill] = ranges.map(Intervals::new);
    let transfer = comm.union(&copy);
    let (hidden, exposed) = (transfer.intersection(&compute), transfer.without(&compute));
    let time_ns = bounds_ns.unwrap_or(first_ns.min(last_ns)..last_ns);
    let busy = transfer.union(&compute.union(&fill));
    let idle = Intervals::from_sorted([time_ns.clone()]).without(&busy);
    let summary = Summary {
        group,
        device_spans,
        span_ns: time_ns.end - time_ns.start,
        idle_ns: idle.total_ns(),
        compute_ns: compute.total_ns(),
        comm_ns: comm.total_ns(),
        copy_ns: copy.total_ns(),
        comm_and_compute_ns: comm.intersection(&compute).total_ns(),
        copy_and_compute_ns: copy.intersection(&compute).total_ns(),
        copy_and_comm_ns: copy.intersection(&comm).total_ns(),
        hidden_ns: hidden.total_ns(),
        exposed_ns: exposed.total_ns(),
    };
    let overlap = Overlap {
        compute,
        hidden,
        exposed,
    };
    Measured {
        summary,
        overlap,
        time_ns,
        idle,
    }
}

fn by_name(
    trace: &Trace,
    spans: impl Iterator<Item = SpanId>,
    time_ns: &Range<i64>,
) -> Vec<NameStatistics> {
    let mut names = HashMap::default();
    for id in spans {
        let span = trace.span(id);
        let entry = names
            .entry((span.name, span.kind))
            .or_insert(NameStatistics {
                longest: id,
                kind: span.kind,
                count: 0,
                total_ns: 0,
                bytes: 0,
            });
        let range = span.clipped(time_ns);
        entry.count += 1;
        entry.total_ns = entry.total_ns.saturating_add(range.end - range.start);
        entry.bytes = entry.bytes.saturating_add(trace.bytes(id).unwrap_or(0));
        if span.duration_ns() > trace.span(entry.longest).duration_ns() {
            entry.longest = id;
        }
    }
    let mut names: Vec<_> = names.into_values().collect();
    names.sort_by_key(|name| (-name.total_ns, name.longest));
    names
}
