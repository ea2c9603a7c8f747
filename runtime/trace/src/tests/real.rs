//! Other projects' traces, from the folder that `ALLFOLD_TEST_TRACES` names.

use std::io::Write;
use std::path::PathBuf;

use crate::{Analysis, FindingKind, Progress, Trace, load};

fn folder() -> Option<PathBuf> {
    let folder = std::env::var_os("ALLFOLD_TEST_TRACES").map(PathBuf::from);
    if folder.is_none() {
        // The test harness captures `eprintln!`, but not this.
        let test = std::thread::current().name().unwrap_or("").to_owned();
        writeln!(
            std::io::stderr(),
            "SKIP {test}: ALLFOLD_TEST_TRACES is not set"
        )
        .unwrap();
    }
    folder
}

fn open(name: &str) -> Option<Trace> {
    Some(load(&[folder()?.join(name)], &Progress::default()).unwrap())
}

#[test]
fn every_summary_equals_the_independent_figures() {
    let Some(folder) = folder() else { return };
    let expected = std::fs::read(folder.join("expected.json")).unwrap();
    let expected: serde_json::Map<_, _> = serde_json::from_slice(&expected).unwrap();
    assert!(!expected.is_empty());
    for (name, mut expected) in expected {
        let trace = open(&name).unwrap();
        let analysis = Analysis::new(&trace);
        assert_eq!(analysis.activities.len(), 1, "{name}");
        let summary = &analysis.activities[0].summary;
        let found = serde_json::json!({
            "rank": trace.group(summary.group).rank,
            "span_ns": summary.span_ns,
            "idle_ns": summary.idle_ns,
            "compute_ns": summary.compute_ns,
            "comm_ns": summary.comm_ns,
            "copy_ns": summary.copy_ns,
            "comm_and_compute_ns": summary.comm_and_compute_ns,
            "copy_and_compute_ns": summary.copy_and_compute_ns,
        });
        let theirs = expected
            .as_object_mut()
            .unwrap()
            .remove("hta_overlap_percent");
        assert_eq!(found, expected, "{name}");
        if let Some(theirs) = theirs.unwrap().as_f64() {
            let ours = 100.0 * summary.comm_and_compute_ns as f64 / summary.comm_ns as f64;
            assert!(
                (ours - theirs).abs() <= 0.005,
                "{name}: {ours} and {theirs}"
            );
        }
    }
}

#[test]
fn the_late_rank_of_eight_is_found() {
    let Some(trace) = open("dlrm-8-ranks") else {
        return;
    };
    let analysis = Analysis::new(&trace);
    let ranks: Vec<_> = trace.groups().iter().map(|group| group.rank).collect();
    assert_eq!(ranks, (0..8).map(Some).collect::<Vec<_>>());
    assert_eq!(analysis.collectives.len(), 8);
    assert!(analysis.collectives.iter().all(|c| c.spans.len() == 8));
    let first = &analysis.collectives[0];
    assert_eq!((first.late_rank, first.late_ns), (Some(7), 7_624_000));
    let late = &analysis.findings[0];
    assert_eq!(late.kind, FindingKind::LateRank(7));
    assert!(late.text.starts_with("rank 7 arrived 7.62 ms late"));
    let launch = trace.causes(late.spans[0]).next().unwrap();
    assert!(analysis.critical_path.contains(launch));
}

#[test]
fn an_unclosed_array_opens() {
    let Some(trace) = open("unclosed-array.json") else {
        return;
    };
    let times: Vec<_> = trace.spans().iter().map(|span| span.time_ns()).collect();
    assert_eq!(times, [0..14_000, 1000..13_000, 2000..7000, 7000..7000]);
    assert!(trace.warnings()[0].contains("cut off"));
}

#[test]
fn flows_with_string_ids_join_their_spans() {
    let Some(trace) = open("flows.json") else {
        return;
    };
    let arrows = trace
        .causes
        .pairs()
        .map(|(to, from)| (trace.name(from), trace.name(to)));
    let expected = [
        ("SenderB", "Blergh"),
        ("SenderA", "OtherSlice"),
        ("OtherSlice", "SomeSlice"),
    ];
    assert_eq!(arrows.collect::<Vec<_>>(), expected);
}
