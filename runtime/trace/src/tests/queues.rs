//! Queues that are late, and queues without timestamps.

use std::ops::Range;

use super::run::*;
use super::{named, parse};
use crate::write::{Action, Compute, Event, Lane, Site, Step};
use crate::{Analysis, FindingKind, Part, Timing};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Marker {
    /// The host saw it end.
    Seen,
    /// A copy queue waited for it on the device.
    Gate,
    /// The copies are on the user's queue.
    None,
}

/// A hub all-reduce for which rank 1's queue is busy for 30 ms.
fn late_queue(marker: Marker) -> Vec<Event> {
    let mut hub = Hub::at(0, 0);
    hub.free_ns[1] = 30 * MS;
    let mut events = hub.events();
    events.retain_mut(|event| {
        let Event::Step(step) = event else {
            return true;
        };
        match (step.action, step.lane, marker) {
            (Action::Marker, _, Marker::None) => return false,
            (Action::Marker, _, Marker::Gate) => step.timing = Timing::Unmeasured,
            (Action::Marker, _, Marker::Seen) => {
                (step.timing, step.time_ns.start) = (Timing::Host, step.submit_ns);
            }
            (_, Lane::Queue(rank), Marker::Gate | Marker::Seen) => match step.after.is_empty() {
                true => (step.lane, step.after) = (Lane::Download(rank), [step.id - 1][..].into()),
                false => step.lane = Lane::Upload(rank),
            },
            _ => {}
        }
        true
    });
    events
}

#[test]
fn a_late_queue_is_named_with_any_kind_of_marker_and_with_or_without_a_scope() {
    for marker in [Marker::Seen, Marker::Gate, Marker::None] {
        for has_scope in [true, false] {
            let mut events = late_queue(marker);
            events.extend(has_scope.then(|| kernel(1, 0..30 * MS)));
            let (analysis, case) = (Analysis::new(&record(&events)), (marker, has_scope));
            let [finding] = &analysis.findings[..] else {
                panic!("{case:?}: {:?}", analysis.findings)
            };
            assert_eq!(finding.kind, FindingKind::LateRank(1), "{case:?}");
            assert!(finding.text.contains("queue was busy 30.0 ms"), "{case:?}");
            assert_eq!(finding.text.contains("\"backward\""), has_scope, "{case:?}");
            let collective = &analysis.collectives[0];
            let split = collective.split;
            assert_eq!(
                (collective.late_ns, split.waiting_ns, split.relay_ns),
                (29_987_000, 29_990_000, 20_000),
                "{case:?}"
            );
            let path = &analysis.critical_path;
            assert!(path.total_ns(Part::Compute) >= 29_987_000, "{case:?}");
            assert!(path.total_ns(Part::Relay) <= 30_000, "{case:?}");
        }
    }
}

#[test]
fn a_rank_that_waits_on_the_device_for_a_late_peer_is_not_late_itself() {
    let mut events = late_queue(Marker::Gate);
    for event in &mut events {
        if let Event::Step(step @ Step { id: 1, .. }) = event {
            step.after.push(3);
            step.time_ns = 31 * MS + HOP..31 * MS + 2 * HOP;
        }
        if let Event::Step(step @ Step { id: 50, .. }) = event {
            step.time_ns.start += HOP;
        }
    }
    events.retain(|event| !matches!(event, Event::Relay(_)));
    let analysis = Analysis::new(&record(&events));
    assert_eq!(analysis.collectives[0].late_rank, Some(1));
}

fn host_timed(name: &str, time_ns: Range<u64>) -> Event {
    Event::Compute(Compute {
        name: name.into(),
        site: Site::DeviceScope(Lane::Queue(1)),
        submit_ns: time_ns.start,
        time_ns,
        timing: Timing::Host,
    })
}

fn without_timestamps(mut events: Vec<Event>) -> Vec<Event> {
    for event in &mut events {
        if let Event::Step(step) = event {
            (step.timing, step.time_ns.start) = (Timing::Host, step.submit_ns);
        }
    }
    events
}

#[test]
fn one_queue_without_timestamps_shows_no_overlap() {
    let scopes = vec![
        host_timed("forward", 0..10 * MS),
        host_timed("layer", 2 * US..20 * MS),
        host_timed("backward", US..30 * MS),
    ];
    let trace = record(&[without_timestamps(late_queue(Marker::None)), scopes].concat());
    let start_ms = |name, nth: usize| trace.span(named(&trace, name)[nth]).start_ns / MS as i64;
    let starts_ms = [
        ("forward", 0),
        ("backward", 0),
        ("layer", 0),
        ("download", 1),
    ];
    assert_eq!(
        starts_ms.map(|(name, nth)| start_ms(name, nth)),
        [0, 10, 10, 30]
    );
    let analysis = Analysis::new(&trace);
    let summary = &analysis.activities[1].summary;
    assert_eq!((summary.hidden_ns, summary.copy_ns), (0, 2_010_000));
    assert_eq!(analysis.findings[0].kind, FindingKind::LateRank(1));
    assert_eq!(trace.warnings().len(), RANKS as usize);
    assert!(trace.warnings()[1].starts_with("rank 1: work without timestamps"));
}

#[test]
fn a_busy_queue_without_timestamps_is_not_taken_for_a_slow_link() {
    let analysis = Analysis::new(&record(&without_timestamps(late_queue(Marker::None))));
    assert!(analysis.findings.is_empty(), "{:?}", analysis.findings);
}

#[test]
fn the_scopes_of_a_cpu_rank_keep_their_times() {
    let trace = parse(
        r#"[{"ph":"M","name":"allfold","args":{"version":1}},
        {"ph":"M","name":"process_name","pid":1,"args":{"device":"CPU","backend":"cpu"}},
        {"ph":"X","cat":"scope","name":"a","pid":1,"ts":0,"dur":2,"args":{"timing":"host"}},
        {"ph":"X","cat":"scope","name":"b","pid":1,"ts":1,"dur":2,"args":{"timing":"host"}}]"#,
    );
    assert_eq!(trace.spans()[1].time_ns(), 1000..3000);
    assert_eq!(trace.warnings(), [""; 0]);
}
