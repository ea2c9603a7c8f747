//! Finds what each span depends on, as pairs of an effect and its cause.

use foldhash::HashMap;
use rayon::prelude::*;

use crate::model::args::Key;
use crate::read::collect::{Collector, FlowPhase, FlowPoint};
use crate::{Kind, SpanId, Trace};

/// A step depends on others whose ids are close to its own, so runs of this many are kept together.
const PAGE: u64 = 16;

pub(super) fn from_arguments(trace: &Trace, collector: &Collector) -> Vec<(SpanId, SpanId)> {
    let file_of = |id| collector.sources[trace.span(id).track.0 as usize].file;
    let in_file = |id, key| Some((file_of(id), trace.number(id, key)?));
    let recording_of = |id| trace.owner(id).recording;
    let mut steps = HashMap::<_, [Option<SpanId>; PAGE as usize]>::default();
    let (mut batches, mut launches) = (HashMap::default(), HashMap::default());
    for (id, span) in trace.iter() {
        match span.kind {
            Kind::Batch => batches.extend(in_file(id, Key::Batch).map(|key| (key, id))),
            Kind::Launch => launches.extend(in_file(id, Key::Correlation).map(|key| (key, id))),
            _ if trace.is_step(id) => {
                if let Some(number) = trace.number(id, Key::Id) {
                    let page = steps.entry((recording_of(id), number / PAGE)).or_default();
                    page[(number % PAGE) as usize] = Some(id);
                }
            }
            _ => {}
        }
    }

    let add = |mut pairs: Vec<_>, id| {
        let span = trace.span(id);
        if recording_of(id).is_none() {
            if span.kind.is_work() {
                let launch = in_file(id, Key::Correlation).and_then(|key| launches.get(&key));
                pairs.extend(launch.map(|&launch| (id, launch)));
            }
            return pairs;
        }
        let step = |number: u64| {
            let page = steps.get(&(recording_of(id), number / PAGE))?;
            page[(number % PAGE) as usize].filter(|&step| step != id)
        };
        let batch = || batches.get(&in_file(id, Key::Batch)?).copied();
        let count = pairs.len();
        let after = trace.args.numbers(span.args, Key::After);
        pairs.extend(after.filter_map(step).map(|cause| (id, cause)));
        match span.kind {
            Kind::Call => pairs.extend(batch().map(|batch| (batch, id))),
            Kind::Relay => {
                let released = trace.number(id, Key::Released).and_then(step);
                pairs.extend(released.map(|step| (step, id)));
            }
            // A rank's first step is its marker, and its others follow in the lane.
            _ if pairs.len() == count
                && trace.is_step(id)
                && (span.kind == Kind::Marker || trace.owner(id).is_host) =>
            {
                pairs.extend(batch().map(|batch| (id, batch)));
            }
            _ => {}
        }
        pairs
    };
    trace
        .par_ids()
        .fold(Vec::new, add)
        .collect::<Vec<_>>()
        .concat()
}

/// Needs the rows, since a flow event names a time on a thread and not a span.
pub(super) fn add_flows(trace: &Trace, points: Vec<FlowPoint>, pairs: &mut Vec<(SpanId, SpanId)>) {
    // In the file's order, each search finds in the cache what the one before it touched.
    let mut points: Vec<_> = points
        .into_par_iter()
        .map(|it| (it, bind(trace, &it)))
        .collect();
    points.sort_by_key(|(point, _)| (point.flow, point.at_ns, point.phase));
    for flow in points.chunk_by(|a, b| a.0.flow == b.0.flow) {
        let mut cause = None;
        for &(point, span) in flow {
            if point.phase != FlowPhase::Start {
                pairs.extend(span.zip(cause).filter(|(effect, cause)| effect != cause));
            }
            cause = span.filter(|_| point.phase <= FlowPhase::Step);
        }
    }
    pairs.sort_unstable();
    pairs.dedup();
}

fn bind(trace: &Trace, point: &FlowPoint) -> Option<SpanId> {
    let at_ns = trace.clocks.convert(point.track, point.at_ns.into());
    let start = |id: &SpanId| trace.span(*id).start_ns;
    let rows = trace.track(point.track).rows.iter();
    if point.phase == FlowPhase::EndAtNext {
        let next = rows.filter_map(|row| {
            let spans = row.spans();
            spans.get(spans.partition_point(|id| start(id) < at_ns))
        });
        return next.copied().min_by_key(start);
    }
    let around = rows.filter_map(|row| trace.spans_in(row, at_ns..at_ns).last());
    around.copied().max_by_key(start)
}
