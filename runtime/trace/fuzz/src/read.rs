//! Any bytes are refused, or make a trace that can be drawn and whose figures add up.
#![no_main]

use allfold_trace::{Analysis, SpanId, Trace, diff, load_bytes, statistics};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(trace) = load_bytes("input", bytes) {
        draw(&trace);
        analyse(&trace);
    }
});

fn draw(trace: &Trace) {
    let (time_ns, mut drawn) = (trace.time_ns(), 0);
    for &track in trace.groups().iter().flat_map(|group| &group.tracks) {
        for row in &trace.track(track).rows {
            trace.blocks(row, time_ns.clone(), time_ns.end / 100, |block| {
                drawn += block.count
            });
            trace.span_at(row, time_ns.end / 2, 10);
        }
    }
    assert_eq!(drawn as usize, trace.spans().len());
    for id in (0..drawn).map(SpanId) {
        assert!(trace.span(id).start_ns >= 0 && trace.span(id).duration_ns() >= 0);
        assert!(!trace.title(id).contains(char::is_control));
        assert!((trace.causes(id)).all(|cause| trace.effects(cause).any(|effect| effect == id)));
        trace.args(id);
    }
    trace.search("a");
}

fn analyse(trace: &Trace) {
    let analysis = Analysis::new(trace);
    for activity in &analysis.activities {
        let summary = &activity.summary;
        assert!(summary.idle_ns >= 0);
        assert!(summary.idle_ns + summary.compute_ns + summary.exposed_ns <= summary.span_ns);
        let strip = activity.overlap.exposed.coverage(trace.time_ns(), 16);
        assert!(strip.iter().all(|share| (0.0..=1.0).contains(share)));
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
        assert!(parts.iter().all(|&ns| ns >= 0));
        assert_eq!(parts.iter().sum::<i64>(), collective.duration_ns());
    }
    assert!(analysis.critical_path.length_ns() <= trace.time_ns().end);
    assert!(
        analysis
            .findings
            .iter()
            .all(|finding| !finding.spans.is_empty())
    );
    assert_eq!(diff(&analysis, &analysis).regressions(0.0).count(), 0);
    statistics(trace, trace.time_ns().end / 3..trace.time_ns().end / 2);
}
