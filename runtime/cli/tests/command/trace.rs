//! `allfold trace summary` and `trace diff`.

use std::io::Write;

use serde_json::{Value, json};

use crate::program::{Folder, Outcome};

/// A rank's step as PyTorch records it: a kernel, a copy, and an all-reduce that ends at `end_us`.
fn step(rank: u32, arrival_us: u32, end_us: u32) -> String {
    let span = |cat, name, tid, ts: u32, end: u32| json!({"ph": "X", "cat": cat, "name": name, "pid": 0, "tid": tid, "ts": ts, "dur": end - ts, "args": {"bytes": 4096}});
    let events = [
        span("kernel", "gemm", 7, 0, 500),
        span("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 8, 400, 600),
        span("kernel", "ncclKernel_AllReduce_RING", 9, arrival_us, end_us),
    ];
    json!({"distributedInfo": {"rank": rank}, "traceEvents": events}).to_string()
}

fn two_ranks() -> Folder {
    let folder = Folder::new();
    folder.write("a.json", step(1, 9000, 10_000));
    folder.write("b.json", step(0, 550, 10_000));
    folder
}

#[test]
fn a_summary_has_the_promised_keys_in_rank_order() {
    let summary = two_ranks().json("trace summary .");
    assert_eq!(
        (&summary["spans"], &summary["warnings"]),
        (&json!(6), &json!([]))
    );
    let first = json!({
        "rank": 0, "device_spans": 3, "span_ns": 10_000_000, "idle_ns": 0, "compute_ns": 500_000,
        "comm_ns": 9_450_000, "copy_ns": 200_000, "comm_and_compute_ns": 0,
        "copy_and_compute_ns": 100_000, "copy_and_comm_ns": 50_000,
    });
    for (key, value) in first.as_object().unwrap() {
        assert_eq!(&summary["ranks"][0][key], value, "{key}");
    }
    assert_eq!(summary["ranks"][1]["idle_ns"], 8_400_000);
    assert_eq!(summary["collectives"][0]["waiting_ns"], 8_450_000);
    assert_eq!(summary["findings"][0]["rank"], 1);
}

#[test]
fn a_summary_says_who_was_late() {
    let text = two_ranks().run("trace summary a.json b.json");
    for words in [
        "rank 1 arrived 8.45 ms late at AllReduce #0",
        "host -> rank 0  pinned",
    ] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn a_cut_file_warns_and_what_is_no_trace_is_refused() {
    let folder = Folder::new();
    let whole = step(0, 600, 700);
    folder.write("cut.json", &whole[..whole.len() - 10]);
    let summary = folder.json("trace summary cut.json");
    assert_eq!(summary["spans"], 2);
    assert!(summary["warnings"][0].as_str().unwrap().contains("cut off"));
    folder.write("notes.txt", "hello");
    folder.refuses(
        "trace summary notes.txt",
        &["notes.txt", "byte 0", "not a trace"],
    );
    folder.refuses("trace diff missing.json cut.json", &["missing.json"]);
}

#[test]
fn diff_fails_only_beyond_its_threshold() {
    let folder = Folder::new();
    folder.write("a.json", step(0, 1000, 2000));
    folder.write("b.json", step(0, 1000, 2200));
    assert!(folder.run("trace diff a.json b.json").contains("+20.0%"));
    assert_eq!(
        folder.json("trace diff a.json b.json --threshold 21%")["total"]["percent"],
        10.0
    );
    folder.run("trace diff b.json a.json --threshold 0");
    let outcome = Outcome::of(&mut folder.command("trace diff a.json b.json --threshold 15"));
    assert_eq!(outcome.status, Some(1));
    assert!(
        outcome.stderr.contains("15%: AllReduce, 4.00 KiB (+20.0%)"),
        "{outcome:?}"
    );
    folder.refuses("trace diff a.json b.json --threshold NaN", &["percentage"]);
}

#[test]
fn a_killed_or_empty_run_does_not_pass_for_a_fast_one() {
    let folder = Folder::new();
    let whole = step(0, 1000, 2000);
    folder.write("a.json", &whole);
    folder.write("cut.json", &whole[..whole.len() - 10]);
    folder.write("empty.json", "[]");
    folder.refuses(
        "trace diff a.json cut.json --threshold 5",
        &["cut.json is cut off"],
    );
    folder.refuses(
        "trace diff a.json empty.json --threshold 5",
        &["records nothing"],
    );
}

#[test]
fn summaries_of_real_traces_equal_the_independent_figures() {
    let Some(traces) = std::env::var_os("ALLFOLD_TEST_TRACES").map(std::path::PathBuf::from) else {
        let skip = b"SKIP a test needs the traces that ALLFOLD_TEST_TRACES names\n";
        return std::io::stderr().write_all(skip).unwrap();
    };
    let expected = std::fs::read(traces.join("expected.json")).unwrap();
    let expected: serde_json::Map<_, _> = serde_json::from_slice(&expected).unwrap();
    assert!(!expected.is_empty());
    for (name, figures) in &expected {
        let folder = Folder::new();
        let outcome = Outcome::of(
            folder
                .command("trace summary --json")
                .arg(traces.join(name)),
        );
        let summary: Value = serde_json::from_str(&outcome.stdout).unwrap();
        let figures = figures.as_object().unwrap().iter();
        for (key, value) in figures.filter(|(key, _)| !key.starts_with("hta")) {
            assert_eq!(summary["ranks"][0].get(key), Some(value), "{name}: {key}");
        }
    }
}
