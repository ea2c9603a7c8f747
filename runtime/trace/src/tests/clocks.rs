//! Device clocks that wrap, drift and disagree with the host's.

use super::named;
use super::run::*;
use crate::write::{DeviceClock, Event};
use crate::{Analysis, Kind, Timing, Trace};

#[test]
fn a_36_bit_clock_that_wraps_within_a_span_gives_the_true_duration() {
    let (mut clock, wrap) = (DeviceClock::new(36, 52.0).unwrap(), 1 << 36);
    clock.calibrate(wrap - 1000, MS);
    let expected = MS + 900 * 52..MS + 1300 * 52;
    assert_eq!(clock.interval(wrap - 100, 300, MS), Some(expected.clone()));
    assert_eq!(
        clock.interval(7 * wrap - 100, 300, MS),
        Some(expected),
        "invalid bits are ignored"
    );
    let later_ns = MS + 3 * wrap * 52;
    assert_eq!(
        clock.interval(wrap - 1000, 0, later_ns + MS),
        Some(later_ns..later_ns + 52_000)
    );
}

#[test]
fn a_64_bit_clock_keeps_every_tick() {
    let mut clock = DeviceClock::new(64, 1.0).unwrap();
    clock.calibrate(u64::MAX - 5, 1000);
    assert_eq!(clock.interval(u64::MAX - 8, 1, 0), Some(997..1007));
}

#[test]
fn what_cannot_be_a_measurement_is_none() {
    let mut clock = DeviceClock::new(36, 1.0).unwrap();
    assert_eq!(clock.interval(5, 9, 0), None, "before any calibration");
    clock.calibrate(0, 0);
    assert_eq!(clock.interval(5, 9, 0), Some(5..9));
    assert_eq!(
        (clock.interval(0, 0, 0), clock.interval(9, 5, 0)),
        (None, None)
    );
    assert!(DeviceClock::new(0, 1.0).is_none() && DeviceClock::new(64, 0.0).is_none());
}

#[test]
fn drift_is_followed_and_a_reset_is_not_taken_for_it() {
    let mut clock = DeviceClock::new(64, 1.0).unwrap();
    clock.calibrate(0, 0);
    clock.calibrate(2_000_200_000, 2000 * MS);
    let second = clock.interval(2_000_200_000, 3_000_300_000, 2000 * MS);
    assert_eq!(second, Some(2000 * MS..3000 * MS));
    clock.calibrate(1, 4000 * MS);
    assert_eq!(
        clock.interval(1, 1_000_100_001, 4000 * MS),
        Some(4000 * MS..5000 * MS)
    );
}

#[test]
fn an_unmeasured_step_is_kept_but_takes_no_time() {
    let mut events = Hub::at(0, 0).events();
    let Event::Step(download) = &mut events[2] else {
        panic!()
    };
    (download.timing, download.time_ns) = (Timing::Unmeasured, 0..0);
    let trace = record(&events);
    let span = trace.span(named(&trace, "download")[0]);
    assert_eq!(
        (span.timing, span.time_ns()),
        (Timing::Unmeasured, 13_000..13_000)
    );
    let links = Analysis::new(&trace).links;
    let link = links
        .iter()
        .find(|link| link.from == crate::Place::Rank(0))
        .unwrap();
    assert_eq!((link.bytes, link.bandwidth()), (BYTES, None));
}

/// Two collectives, with rank 1's timestamps off by a given amount in each.
fn skewed(skews_ns: [i64; 2]) -> Trace {
    let mut events = [Hub::at(0, 100 * MS).events(), Hub::at(1, 120 * MS).events()].concat();
    for event in &mut events {
        if let Event::Step(step) = event
            && step.lane == crate::write::Lane::Queue(1)
        {
            let skew = |ns: u64| ns.saturating_add_signed(skews_ns[step.batch as usize]);
            step.time_ns = skew(step.time_ns.start)..skew(step.time_ns.end);
        }
    }
    let trace = record(&events);
    assert_eq!(trace.spans().len(), events.len());
    for (effect, cause) in trace.causes.pairs() {
        let (effect, cause) = (trace.span(effect), trace.span(cause));
        match (cause.kind, effect.kind) {
            (Kind::Call | Kind::Batch, _) => assert!(cause.start_ns <= effect.start_ns),
            (_, Kind::Relay) => assert!(cause.end_ns <= effect.end_ns),
            _ => assert!(cause.end_ns <= effect.start_ns, "{cause:?} {effect:?}"),
        }
    }
    trace
}

/// Each span's start after that of the first call, and its length.
fn times(trace: &Trace) -> Vec<(i64, i64)> {
    let zero_ns = trace.span(named(trace, "all_reduce")[0]).start_ns;
    (trace
        .spans()
        .iter()
        .map(|span| (span.start_ns - zero_ns, span.duration_ns())))
    .collect()
}

#[test]
fn a_device_clock_5_ms_behind_is_put_right() {
    let trace = skewed([-5_000_000; 2]);
    assert_eq!(times(&trace), times(&skewed([0; 2])));
    assert!(trace.warnings()[0].starts_with("rank 1: the device's clock was 5.00 ms behind"));
}

#[test]
fn a_device_clock_that_is_ahead_or_jumps_puts_no_effect_before_its_cause() {
    assert!(skewed([5_000_000; 2]).warnings()[0].contains("4.99 ms ahead"));
    let jumping = skewed([-5_000_000, 5_000_000]);
    for id in named(&jumping, "download") {
        assert_eq!(jumping.span(id).duration_ns(), Hub::COPY_NS as i64);
    }
}

#[test]
fn one_wild_timestamp_moves_no_other_span() {
    let hubs = || (0..4).flat_map(|turn| Hub::at(turn, 5000 * MS + turn * 5 * MS).events());
    let healthy = record(&hubs().collect::<Vec<_>>());
    for wild_ns in [0, 9000 * MS] {
        let mut events: Vec<_> = hubs().collect();
        let Event::Step(download) = &mut events[2] else {
            panic!()
        };
        download.time_ns = wild_ns..wild_ns + MS;
        let trace = record(&events);
        let moved =
            (trace.spans().iter().zip(healthy.spans())).filter(|(a, b)| a.time_ns() != b.time_ns());
        let moved: Vec<_> = moved
            .map(|(span, _)| (span.timing, span.time_ns()))
            .collect();
        assert_eq!(moved, [(Timing::Unmeasured, 13_000..13_000)]);
        assert!(trace.warnings()[0].contains("impossible times"));
    }
}

#[test]
fn a_kernel_at_time_0_neither_moves_its_rank_nor_stretches_the_trace() {
    for (correlation, at_ns) in [(2, 20_000), (3, 0)] {
        let trace = super::parse(&format!(
            r#"[{{"ph":"X","cat":"Runtime","ts":1712195495000000,"dur":5,"args":{{"correlation":1}}}},
            {{"ph":"X","cat":"kernel","tid":7,"ts":1712195495000010,"dur":90,"args":{{"correlation":1}}}},
            {{"ph":"X","cat":"Runtime","ts":1712195495000020,"dur":5,"args":{{"correlation":2}}}},
            {{"ph":"X","cat":"kernel","tid":7,"ts":0,"dur":0,"args":{{"correlation":{correlation}}}}}]"#
        ));
        let times: Vec<_> = trace.spans().iter().map(|span| span.time_ns()).collect();
        assert_eq!(
            times,
            [0..5000, 10_000..100_000, 20_000..25_000, at_ns..at_ns]
        );
        assert_eq!(trace.warnings().len(), 1);
    }
}
