//! Sorts the samples of counters into series.

use std::collections::BTreeMap;

use crate::model::Series;
use crate::read::collect::{Collector, Sample, Source};
use crate::{GroupId, Trace, TrackId};

pub(super) fn gather(trace: &Trace, collector: &Collector, samples: &[Sample]) -> Vec<Series> {
    let source = |track: TrackId| &collector.sources[track.0 as usize];
    // A counter's thread may have no span. It goes to the group of its process, or else of its file.
    let group_of = |own: &Source| {
        let of_file = || {
            trace
                .group_ids()
                .filter(|&id| trace.group(id).file == own.file)
        };
        let has_pid =
            |id: &GroupId| (trace.group(*id).tracks.iter()).any(|&it| source(it).pid == own.pid);
        of_file().find(has_pid).or_else(|| of_file().next())
    };
    let (mut groups, mut series) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for sample in samples {
        let group = groups.entry(sample.track);
        if let Some(group) = *group.or_insert_with(|| group_of(source(sample.track))) {
            let at_ns = trace.clocks.convert(sample.track, sample.at_ns.into());
            let samples = series.entry((group, sample.name, sample.is_bytes));
            samples.or_default().push((at_ns, sample.value));
        }
    }
    series.retain(|_, samples| samples.iter().any(|sample| sample.1 != 0.0));
    let series = series
        .into_iter()
        .map(|((group, name, is_bytes), mut samples)| {
            samples.sort_by_key(|sample| sample.0);
            Series {
                name: trace.args.string(name).to_string(),
                group,
                is_bytes,
                samples,
            }
        });
    series.collect()
}
