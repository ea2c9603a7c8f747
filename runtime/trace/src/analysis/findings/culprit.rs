//! What took more time in one place than in others like it.
//!
//! What a late rank was doing while the others waited is often not what made it late: a slow loader
//! shifts the whole step. So the time of each name is compared with that on the other ranks, or in
//! other steps.

use foldhash::HashMap;

use super::Run;
use crate::analysis::steps::is_profiler_step;
use crate::analysis::{Intervals, host, median};
use crate::{GroupId, Kind, SpanId, Timing};

/// A group during some times.
pub(super) type Sample<'a> = (GroupId, &'a Intervals);

/// What can have caused a delay.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Suspects {
    /// A call waits for no kernel.
    HostCode,
    /// A queue waits for no host code.
    Work,
    Either,
}

#[derive(Clone, Copy)]
pub(super) enum Culprit {
    /// The spans of this one's name. It is the longest.
    Named(SpanId),
    /// All compute, by so many percent.
    Compute(i64),
}

#[derive(Clone, Copy)]
struct Tally {
    total_ns: i64,
    longest: SpanId,
}

impl Run<'_> {
    /// What accounts for over half of `delay_ns`, by which `own` is behind `others`.
    pub(super) fn culprit(
        &self,
        own: Sample<'_>,
        others: &[Sample<'_>],
        delay_ns: i64,
        suspects: Suspects,
    ) -> Option<Culprit> {
        let trace = self.trace;
        let theirs = Vec::from_iter(others.iter().map(|&other| self.tallies(other)));
        let mut named = Vec::new();
        for (key, tally) in self.tallies(own) {
            let totals_ns = theirs
                .iter()
                .map(|it| it.get(&key).map_or(0, |it| it.total_ns));
            if tally.total_ns - median(totals_ns).unwrap_or(0) > delay_ns / 2 {
                named.push(tally.longest);
            }
        }
        // A CPU's work is host code.
        let is_work = |id: SpanId| {
            let span = trace.span(id);
            span.kind.is_work() && (span.timing == Timing::Device || !trace.owner(id).is_cpu)
        };
        let best = |on_device: bool| {
            let named = named.iter().copied().filter(|&id| is_work(id) == on_device);
            let telling = |id| host::telling(trace, id, &self.analysis.whole.step_names);
            let best = named.max_by_key(|&id| (telling(id), -trace.span(id).duration_ns(), id));
            best.map(Culprit::Named)
        };
        let compute = || {
            let compute_ns = |&(group, during): &Sample<'_>| {
                let spans = during
                    .iter()
                    .flat_map(|time_ns| trace.of_group(group, time_ns));
                let spans = spans.filter(|&id| trace.span(id).kind == Kind::Compute && is_work(id));
                let all = Intervals::new(spans.map(|id| trace.span(id).time_ns()).collect());
                all.intersection(during).total_ns()
            };
            let usual_ns = median(others.iter().map(compute_ns)).filter(|&ns| ns > 0)?;
            let more_ns = compute_ns(&own) - usual_ns;
            (more_ns > delay_ns / 2)
                .then(|| Culprit::Compute(more_ns.saturating_mul(100) / usual_ns))
        };
        // Host code that waits for a slow device takes longer too, so the device comes first.
        let on_device = || best(true).or_else(compute);
        match suspects {
            Suspects::HostCode => best(false),
            Suspects::Work => on_device(),
            Suspects::Either => on_device().or_else(|| best(false)),
        }
    }

    /// The time of a group's work and host code, by name and kind.
    fn tallies(&self, (group, during): Sample<'_>) -> HashMap<(&str, Kind), Tally> {
        let trace = self.trace;
        let mut tracks = self.analysis.whole.threads[group.0 as usize].clone();
        tracks.extend(&trace.group(group).tracks);
        tracks.sort_unstable();
        tracks.dedup();
        let mut tallies = HashMap::default();
        for time_ns in during.iter() {
            for id in tracks
                .iter()
                .flat_map(|&track| trace.within(track, time_ns.clone()))
            {
                let span = trace.span(id);
                if (span.kind.is_work() || trace.is_host_code(id))
                    && !is_profiler_step(trace.name(id))
                {
                    let new = Tally {
                        total_ns: 0,
                        longest: id,
                    };
                    let tally = tallies.entry((trace.name(id), span.kind)).or_insert(new);
                    let part_ns = span.clipped(&time_ns);
                    tally.total_ns = tally.total_ns.saturating_add(part_ns.end - part_ns.start);
                    if span.duration_ns() > trace.span(tally.longest).duration_ns() {
                        tally.longest = id;
                    }
                }
            }
        }
        tallies
    }
}
