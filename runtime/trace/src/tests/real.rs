//! Other projects' traces, from the folder that `ALLFOLD_TEST_TRACES` names.

use std::io::Write;
use std::path::PathBuf;

use super::kinds;
use crate::{Analysis, FindingKind, Kind, Trace};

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
    Some(super::run::open(&folder()?.join(name)))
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
fn p10_a_rank_that_began_recording_late_is_not_blamed() {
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
    // Rank 7 began recording 7.49 ms after rank 1.
    assert_eq!(kinds(&analysis), [FindingKind::HostBound]);
    assert!(analysis.notes[0].contains("began recording at different times"));
}

#[test]
fn each_trace_gets_its_verdict() {
    for (name, kind, words) in [
        (
            "a100-nccl.json.gz",
            "host-bound",
            "DistributedDataParallel.forward",
        ),
        ("b200-overlapping.json.gz", "host-bound", "84% of the run"),
        ("event-sync.json.gz", "gap", "18.8 ms"),
        ("gloo-3-ranks", "late-rank", "in \"load batch\""),
        ("jax-mi300.json.gz", "host-bound", "and 7 more"),
        ("mi250-rocm.json.gz", "gap", "hipLaunchKernel"),
        ("mi300-rccl.json.gz", "comm-bound", "ncclDevKernel_Generic"),
        ("nsys-2-h100.sqlite.gz", "comm-bound", "copies"),
        ("rocprofv3.json.gz", "idle", "10.9 s"),
    ] {
        let Some(trace) = open(name) else { return };
        let first = &Analysis::new(&trace).findings[0];
        assert!(
            first.kind.label() == kind && first.text.contains(words),
            "{name}: {first:?}"
        );
        assert_eq!(trace.warnings(), [""; 0]);
    }
}

#[test]
fn p11_a_graph_that_was_launched_early_is_bound_by_the_gpu() {
    let Some(trace) = open("vllm-graph.json.gz") else {
        return;
    };
    let analysis = Analysis::new(&trace);
    assert_eq!(analysis.critical_path.length_ns(), analysis.duration_ns());
    assert!(analysis.verdict().starts_with("bound by the GPU"));
}

#[test]
fn p12_other_profilers_kernels_are_each_counted_once() {
    for (name, ranks, count) in [
        ("jax-mi300.json.gz", 8, 235),
        ("rocprofv3.json.gz", 1, 43_915),
        ("nsys-2-h100.sqlite.gz", 2, 3442),
    ] {
        let Some(trace) = open(name) else { return };
        let analysis = Analysis::new(&trace);
        let kernels = analysis.kernels.iter().filter(|it| it.kind <= Kind::Comm);
        assert_eq!(
            (analysis.activities.len(), kernels.map(|it| it.count).sum()),
            (ranks, count)
        );
        if name.starts_with("nsys") {
            let computes_ns = analysis.activities.iter().map(|it| it.summary.compute_ns);
            assert_eq!(Vec::from_iter(computes_ns), [22_385_163, 22_444_359]);
        }
    }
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
