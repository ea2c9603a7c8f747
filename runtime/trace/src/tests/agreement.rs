//! What must hold of any analysis: its parts add up, and its findings agree with its tables.
//! Every trace that a test opens goes through here.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{
    Activity, Analysis, Cause, Collective, Finding, FindingKind, GroupId, Kind, Part, SpanId, Trace,
};

/// Checks the whole run, its middle, and its first steps.
pub(super) fn checked(trace: Trace) -> Trace {
    let whole = Analysis::new(&trace);
    check(&trace, &whole);
    no_hang_is_missed(&trace, &whole);
    let (start_ns, third_ns) = (whole.time_ns.start, whole.duration_ns() / 3);
    let steps = whole.steps.iter().take(2).map(|step| step.time_ns.clone());
    for time_ns in steps.chain([start_ns + third_ns..start_ns + 2 * third_ns, 0..0]) {
        let part = whole.within(&trace, time_ns.clone());
        assert!(part.duration_ns() <= time_ns.end - time_ns.start);
        check(&trace, &part);
    }
    trace
}

fn check(trace: &Trace, analysis: &Analysis) {
    tables_add_up(analysis);
    for finding in &analysis.findings {
        assert!(agrees(trace, analysis, finding), "{finding:#?}");
        assert!(
            (0..=analysis.duration_ns()).contains(&finding.cost_ns),
            "{finding:#?}"
        );
        assert!(!finding.spans.is_empty() && !finding.advice.is_empty());
        assert!(!finding.text.contains("relay") && !finding.advice.contains("relay"));
    }
    let is_urgent = |it: &&Finding| matches!(it.kind, FindingKind::Stuck | FindingKind::Failed);
    let ranked = analysis.findings.iter().skip_while(is_urgent);
    assert!(ranked.clone().all(|it| !is_urgent(&it)));
    assert!(ranked.is_sorted_by_key(|it| -it.cost_ns));

    // No all-clear beside a large loss. The waits of a staggered start have their note instead.
    let ranks = analysis
        .activities
        .iter()
        .filter(|it| !trace.group(it.summary.group).is_host);
    let run_ns = analysis.duration_ns();
    let loses = |it: &Activity| it.summary.idle_ns + it.summary.exposed_ns > run_ns / 2;
    if analysis.findings.is_empty() && ranks.clone().count() > 0 && ranks.clone().all(loses) {
        let is_excused = analysis
            .notes
            .iter()
            .any(|it| it.contains("began recording"));
        let verdict = analysis.verdict();
        assert!(is_excused || verdict.starts_with("no compute"), "{verdict}");
    }
}

/// A run that has stood still for seconds, and for far longer than it ran, is stuck.
fn no_hang_is_missed(trace: &Trace, analysis: &Analysis) {
    let open = (trace.open.iter()).filter(|&&id| trace.owner(id).recording.is_some());
    let Some(now_ns) = open.map(|&id| trace.span(id).end_ns).max() else {
        return;
    };
    assert!(analysis.time_ns.end >= now_ns);
    let moments_ns = trace.iter().map(|(id, span)| match trace.is_open(id) {
        true => span.start_ns,
        false => span.end_ns,
    });
    if moments_ns.max().unwrap().max(500_000_000) <= now_ns / 4 {
        let first = analysis.findings.first().map(|it| it.kind);
        assert_eq!(first, Some(FindingKind::Stuck));
    }
}

/// Whether no work or call of a group ended within a time.
fn stands_still(trace: &Trace, group: GroupId, time_ns: Range<i64>) -> bool {
    !trace.iter().any(|(id, span)| {
        (span.kind.is_work() || span.kind == Kind::Call)
            && (trace.group_of(id), trace.is_open(id)) == (group, false)
            && (time_ns.start + 1..=time_ns.end).contains(&span.end_ns)
    })
}

/// How much of a time in the run a group did not compute. A CPU rank's scope may hold its waits.
fn spare_ns(trace: &Trace, analysis: &Analysis, group: GroupId, time_ns: Range<i64>) -> i64 {
    let start_ns = time_ns.start.max(analysis.time_ns.start);
    let end_ns = time_ns.end.min(analysis.time_ns.end).max(start_ns);
    let owner = trace.group(group);
    let activity = analysis
        .activity(group)
        .filter(|_| !(owner.is_cpu && owner.recording.is_some()));
    end_ns - start_ns - activity.map_or(0, |it| it.overlap.compute.covered_ns(start_ns..end_ns))
}

/// For each late rank, the waiting in its rows during which some other rank did not compute.
fn waited_for_ns(trace: &Trace, analysis: &Analysis) -> BTreeMap<Option<u32>, i64> {
    let lost_ns = |it: &Collective| {
        let others = (it.spans.iter()).filter(|&&id| trace.owner(id).rank != it.late_rank);
        let until_ns = it.wait_ns(trace).map_or(0, |wait_ns| wait_ns.end);
        let until_ns = if it.split.waiting_ns > it.late_ns {
            it.time_ns.end.max(until_ns)
        } else {
            until_ns
        };
        let spare = |&id: &SpanId| {
            spare_ns(
                trace,
                analysis,
                trace.group_of(id),
                it.time_ns.start..until_ns,
            )
        };
        others
            .map(spare)
            .max()
            .unwrap_or(0)
            .min(it.split.waiting_ns)
    };
    let mut ranks = BTreeMap::new();
    for collective in &analysis.collectives {
        *ranks.entry(collective.late_rank).or_default() += lost_ns(collective);
    }
    ranks
}

fn tables_add_up(analysis: &Analysis) {
    let run_ns = analysis.duration_ns();
    for Activity { summary, idle, .. } in &analysis.activities {
        assert!(summary.span_ns <= run_ns);
        assert!(summary.idle_ns + summary.compute_ns + summary.exposed_ns <= summary.span_ns);
        let causes_ns = Cause::ALL.map(|cause| idle.total_ns(cause));
        assert_eq!(causes_ns.iter().sum::<i64>(), summary.idle_ns);
        let filled_ns: i64 = idle.fillers.iter().map(|it| it.total_ns).sum();
        assert!(filled_ns <= idle.total_ns(Cause::Host));
        let gaps_ns = idle.gaps.iter().map(|it| it.time_ns.end - it.time_ns.start);
        assert!(gaps_ns.sum::<i64>() <= summary.idle_ns);
    }
    for collective in &analysis.collectives {
        let s = collective.split;
        let parts = [
            s.waiting_ns,
            s.queued_ns,
            s.transfer_ns,
            s.arithmetic_ns,
            s.relay_ns,
        ];
        assert!(parts.iter().all(|&ns| ns >= 0), "{s:?}");
        assert_eq!(parts.iter().sum::<i64>(), collective.duration_ns());
    }
    for row in &analysis.kernels {
        assert!(
            row.p99_ns <= row.total_ns && row.spread_ns <= Some(row.total_ns),
            "{row:?}"
        );
    }
    let (path, segments) = (&analysis.critical_path, &analysis.critical_path.segments);
    assert!(
        segments
            .windows(2)
            .all(|pair| pair[0].end_ns <= pair[1].start_ns)
    );
    assert!(Part::ALL.iter().all(|&part| path.total_ns(part) >= 0));
    let ends = segments.first().zip(segments.last());
    assert_eq!(
        path.length_ns(),
        ends.map_or(0, |(first, last)| last.end_ns - first.start_ns)
    );
    assert!(path.length_ns() <= run_ns);
}

/// Whether the tables show at least as much of a loss as a finding claims.
fn agrees(trace: &Trace, analysis: &Analysis, finding: &Finding) -> bool {
    let cost_ns = finding.cost_ns;
    let a_rank_shows = |figure: fn(&Activity) -> i64| {
        let mut named = analysis
            .activities
            .iter()
            .filter(|it| finding.rank.is_none_or(|_| it.rank == finding.rank));
        named.any(|it| figure(it) >= cost_ns)
    };
    let collectives = analysis.collectives.iter();
    match finding.kind {
        FindingKind::Stuck => {
            let Range { start, end } = finding.time_ns;
            // The last is a call that waits, if there is any, and not the place of a missing rank.
            let kind = finding.spans.last().map(|&id| trace.span(id).kind);
            let waits = |&&id: &&SpanId| trace.is_open(id) && Some(trace.span(id).kind) == kind;
            let mut open = finding.spans.iter().filter(waits);
            let is_still = |&id: &SpanId| stands_still(trace, trace.group_of(id), start..end);
            cost_ns <= end - start && open.any(is_still)
        }
        FindingKind::Failed => collectives
            .clone()
            .any(|it| it.failed && it.duration_ns() >= cost_ns),
        FindingKind::LateRank(rank) => {
            finding.rank == Some(rank) && waited_for_ns(trace, analysis)[&Some(rank)] >= cost_ns
        }
        FindingKind::UnevenRanks => {
            let ranks = waited_for_ns(trace, analysis);
            let all_ns: i64 = ranks.values().sum();
            // It is about the waiting that is left, so a rank may stand out by what is explained.
            let explains = |it: &Finding| {
                matches!(
                    it.kind,
                    FindingKind::Stuck
                        | FindingKind::Failed
                        | FindingKind::Compile
                        | FindingKind::SlowLink { .. }
                        | FindingKind::LateRank(_)
                        | FindingKind::SlowStep
                        | FindingKind::Gap
                )
            };
            let is_rest = analysis.findings.iter().any(explains)
                || analysis
                    .notes
                    .iter()
                    .any(|it| it.contains("began recording"));
            all_ns >= cost_ns && (is_rest || ranks.values().all(|&ns| ns < all_ns / 10 * 9))
        }
        FindingKind::SlowLink { from, to } => (analysis.links.iter())
            .any(|it| (it.from, it.to) == (from, to) && it.busy_ns >= cost_ns),
        FindingKind::SlowStep => {
            let slow = analysis.steps.iter().filter(|it| it.is_outlier);
            slow.map(|it| it.duration_ns() - analysis.usual_step_ns.unwrap())
                .sum::<i64>()
                >= cost_ns
        }
        FindingKind::Compile => {
            let scopes = analysis
                .kernels
                .iter()
                .filter(|it| it.is_scope && !trace.is_scope(it.longest));
            scopes.map(|it| it.total_ns).sum::<i64>() >= cost_ns
        }
        FindingKind::HostBound => a_rank_shows(|it| it.idle.total_ns(Cause::Host)),
        FindingKind::Gap => a_rank_shows(|it| {
            it.idle
                .gaps
                .first()
                .map_or(0, |it| it.time_ns.end - it.time_ns.start)
        }),
        FindingKind::Idle => {
            a_rank_shows(|it| it.idle.total_ns(Cause::Queued) + it.idle.total_ns(Cause::Unknown))
        }
        FindingKind::CommBound => {
            a_rank_shows(|it| it.summary.exposed_ns + it.idle.total_ns(Cause::Collective))
        }
        FindingKind::NoOverlap => a_rank_shows(|it| {
            (it.summary.exposed_ns + it.idle.total_ns(Cause::Collective)).min(it.summary.compute_ns)
        }),
    }
}
