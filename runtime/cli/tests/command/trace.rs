//! `allfold trace summary` and `trace diff`.

use std::io::Write;

use serde_json::{Value, json};

use crate::program::{Folder, Outcome, npy};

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
fn a_gate_refuses_runs_that_are_incomplete_mixed_or_of_other_ranks() {
    let folder = Folder::new();
    let rank = |rank| step(rank, 1000, 2000);
    let ours = |last: Value| {
        let header = json!({"ph": "M", "name": "allfold", "args": {"version": 1}});
        let kernel = json!({"ph": "X", "cat": "kernel", "pid": 2, "ts": 0, "dur": 1});
        json!([header, kernel, last]).to_string()
    };
    let dropped = ours(json!({"ph": "i", "name": "dropped", "args": {"count": 7}}));
    let skipped = ours(json!({"ph": "X", "ts": "soon"}));
    for (name, files, words) in [
        ("whole", vec![rank(0), rank(1)], ""),
        ("dropped", vec![rank(0), dropped], "lacks 7 events"),
        (
            "skipped",
            vec![rank(0), skipped],
            "1 events that could not be read",
        ),
        (
            "unread",
            vec![rank(0), String::new()],
            "1.json, which could not be read",
        ),
        (
            "twice",
            vec![rank(0), rank(1), rank(1)],
            "rank 1 of more than one run",
        ),
        (
            "fewer",
            vec![rank(0)],
            "rank 1 is in whole and not in fewer",
        ),
        ("other", vec![rank(0), rank(2)], "can't compare"),
    ] {
        std::fs::create_dir(folder.path(name)).unwrap();
        for (index, file) in files.iter().enumerate() {
            folder.write(&format!("{name}/{index}.json"), file);
        }
        folder.run(&format!("trace diff whole {name}"));
        for pair in [format!("whole {name}"), format!("{name} whole")] {
            let gate = format!("trace diff {pair} --threshold 5");
            match words {
                "" => drop(folder.run(&gate)),
                _ => folder.refuses(&gate, &[words]),
            }
        }
    }
}

/// The keys of an object, in the order of the alphabet.
fn keys(object: &Value) -> String {
    let mut keys: Vec<_> = object.as_object().unwrap().keys().cloned().collect();
    keys.sort();
    keys.join(" ")
}

/// Keys may be added here, but never changed or removed.
#[test]
fn the_keys_of_a_summary_are_those_documented() {
    let summary = two_ranks().json("trace summary .");
    for (pointer, expected) in [
        (
            "",
            "collectives copies counters critical_path dropped findings hidden_share hosts kernels links \
             notes ranks scopes spans steps verdict warnings",
        ),
        (
            "/ranks/0",
            "comm_and_compute_ns comm_ns compute_ns copy_and_comm_ns copy_and_compute_ns copy_ns \
             device_spans exposed_ns hidden_ns idle idle_in idle_ns name rank span_ns",
        ),
        (
            "/ranks/0/idle",
            "collective_ns host_ns queued_ns ranks_ns unknown_ns",
        ),
        (
            "/kernels/0",
            "count kind mean_ns name p99_ns slowest_rank spread_ns total_ns",
        ),
        (
            "/links/0",
            "busy_ns by_host bytes bytes_per_second copies from link to",
        ),
        (
            "/collectives/0",
            "arithmetic_ns bus_bytes_per_second bytes failed late_ns late_rank missing name open \
             operation queued_ns ranks relay_ns start_ns time_ns transfer_ns waiting_ns",
        ),
        (
            "/critical_path",
            "arithmetic_ns compute_ns host_ns relay_ns transfer_ns",
        ),
        (
            "/findings/0",
            "advice cost_ns end_ns from kind rank start_ns text to",
        ),
    ] {
        assert_eq!(keys(summary.pointer(pointer).unwrap()), expected);
    }
}

/// Ten steps of a kernel of 1 ms and an exchange. The loader of step 6 takes `stall_us`.
fn ten_steps(stall_us: u32) -> String {
    let span = |cat, name: &str, tid, ts: u32, dur: u32| json!({"ph": "X", "cat": cat, "name": name, "tid": tid, "ts": ts, "dur": dur});
    let (mut events, mut now) = (Vec::new(), 0);
    for step in 0..10 {
        let load = if step == 6 { stall_us } else { 30 };
        events.extend([
            span(
                "user_annotation",
                &format!("ProfilerStep#{step}"),
                1,
                now,
                load + 1050,
            ),
            span("user_annotation", "load", 1, now, load),
            span("kernel", "=gemm(1, \"a\")", 7, now + load, 1000),
            span("kernel", "exchange", 7, now + load + 1000, 50),
        ]);
        now += load + 1050;
    }
    json!(events).to_string()
}

#[test]
fn a_summary_has_steps_and_kernels_and_can_be_limited_to_a_part() {
    let folder = Folder::new();
    folder.write("run.json", ten_steps(8000));
    let whole = folder.json("trace summary run.json");
    let slow = json!({"name": "ProfilerStep#6", "start_ns": 6_480_000, "time_ns": 9_050_000, "outlier": true});
    assert_eq!(
        (&whole["steps"][6], &whole["findings"][0]["kind"]),
        (&slow, &json!("slow-step"))
    );
    let first =
        |summary: &Value, key| json!([summary[key][0]["count"], summary[key][0]["total_ns"]]);
    assert_eq!(first(&whole, "kernels"), json!([10, 10_000_000]));
    assert_eq!(first(&whole, "scopes"), json!([10, 8_270_000]));
    for part in [
        "--step 6",
        "--step ProfilerStep#6",
        "--range 6.48ms..15530us",
    ] {
        let part = folder.json(&format!("trace summary run.json {part}"));
        assert_eq!(part["steps"], json!([slow]));
        assert_eq!(first(&part, "kernels"), json!([1, 1_000_000]));
        assert_eq!(
            part["ranks"][0]["idle_in"],
            json!([{"name": "load", "count": 1, "total_ns": 8_000_000}])
        );
    }
    assert_eq!(
        folder.json("trace summary run.json --range ..6ms")["findings"],
        json!([])
    );
    let text = folder.run("trace summary run.json");
    for words in [
        "went to \"load\"",
        "try: ",
        "outlier",
        "host code in the gaps",
        "p99",
    ] {
        assert!(text.contains(words), "{text}");
    }
    folder.refuses(
        "trace summary run.json --step 10",
        &["from `ProfilerStep#0` to `ProfilerStep#9`"],
    );
    folder.refuses("trace summary run.json --range 5..6", &["ns, us, ms or s"]);
    folder.refuses("trace summary run.json --range 1s..", &["after the trace"]);
}

#[test]
fn a_pattern_makes_kernels_communication_and_csv_keeps_names_as_text() {
    let folder = Folder::new();
    folder.write("run.json", ten_steps(30));
    let csv = folder.run("trace summary run.json --comm ^exch|swap --csv kernels");
    let expected = [
        "name,kind,count,total_ns,mean_ns,p99_ns,spread_ns",
        r#""'=gemm(1, ""a"")",compute,10,10000000,1000000,1000000,"#,
        r#""exchange",comm,10,500000,50000,50000,"#,
        r#""load",scope,10,300000,30000,30000,"#,
    ];
    assert_eq!(Vec::from_iter(csv.lines()), expected);
    folder.refuses("trace summary run.json --comm (", &["regular expression"]);
}

#[test]
fn a_diff_covers_host_scopes() {
    let folder = Folder::new();
    folder.write("a.json", ten_steps(30));
    folder.write("b.json", ten_steps(330));
    let row = json!({"kind": "name", "scope": true, "name": "load", "before_ns": 300_000, "after_ns": 600_000, "percent": 100.0});
    assert_eq!(folder.json("trace diff a.json b.json")["names"][0], row);
}

#[test]
fn a_slow_link_is_named_by_its_ends() {
    let folder = Folder::new();
    for (rank, dur) in [100, 900, 100].into_iter().enumerate() {
        let copy = json!({"ph": "X", "cat": "gpu_memcpy", "name": "Memcpy DtoH", "ts": 0, "dur": dur, "args": {"bytes": 1 << 20}});
        folder.write(&format!("{rank}.json"), json!([copy]).to_string());
    }
    let finding = &folder.json("trace summary .")["findings"][0];
    let found = json!([finding["kind"], finding["from"], finding["to"]]);
    assert_eq!(found, json!(["slow-link", 1, "host"]));
}

#[test]
fn each_row_of_a_diff_says_what_it_is_of() {
    let diff = two_ranks().json("trace diff . .");
    assert_eq!(
        keys(&diff),
        "collectives critical_path names ranks regressions total"
    );
    for (pointer, ns, mut row) in [
        (
            "/total",
            10_000_000,
            json!({"kind": "total", "name": "whole run"}),
        ),
        (
            "/collectives/0",
            9_450_000,
            json!({"kind": "collective", "operation": "AllReduce", "bytes": 4096, "name": "AllReduce, 4.00 KiB"}),
        ),
        (
            "/critical_path/1",
            1_200_000,
            json!({"kind": "critical-path", "part": "transfer", "name": "transfer"}),
        ),
        (
            "/ranks/5",
            8_400_000,
            json!({"kind": "rank", "rank": 1, "group": "rank 1", "figure": "idle", "name": "rank 1 idle"}),
        ),
        (
            "/names/1",
            1_000_000,
            json!({"kind": "name", "name": "gemm"}),
        ),
    ] {
        (row["before_ns"], row["after_ns"], row["percent"]) = (json!(ns), json!(ns), json!(0.0));
        assert_eq!(diff.pointer(pointer), Some(&row));
    }
    let figures = (0..5).map(|index| &diff["ranks"][index]["figure"]);
    assert_eq!(
        figures.collect::<Vec<_>>(),
        ["idle", "compute", "comm", "copy", "exposed"]
    );
}

#[test]
fn the_option_and_the_variable_record_a_trace_and_the_option_wins() {
    let folder = Folder::new();
    folder.write("x.npy", npy("<i4", "(2,)", &[1, 2]));
    std::fs::create_dir(folder.path("traces")).unwrap();
    for (index, (option, variable, written)) in [
        ("--trace option.json", "", "option.json"),
        ("", "variable.json.gz", "variable.json.gz"),
        ("", "traces", "traces"),
        ("--trace both.json", "unused.json", "both.json"),
    ]
    .into_iter()
    .enumerate()
    {
        let run = format!("run all-reduce x.npy x.npy --devices cpu --out out{index} {option}");
        let outcome = Outcome::of(folder.command(&run).env("ALLFOLD_TRACE", variable));
        assert_eq!(outcome.status, Some(0), "{outcome:?}");
        let summary = folder.json(&format!("trace summary {written}"));
        assert_eq!(summary["warnings"], json!([]));
        let mut collectives = summary["collectives"].as_array().unwrap().iter();
        let is_sum =
            |c: &Value| c["operation"] == "all_reduce" && c["ranks"] == 2 && c["bytes"] == 8;
        assert!(collectives.any(is_sum), "{summary}");
    }
    assert_eq!(folder.names_in("traces").len(), 1);
    assert_eq!(folder.read("variable.json.gz")[..2], [0x1f, 0x8b]);
    assert!(!folder.path("unused.json").exists());
}

#[test]
fn p2_devices_records_nothing() {
    let folder = Folder::new();
    folder.write("last.json", step(0, 550, 10_000));
    for arguments in ["devices", "devices --devices cpu,cpu"] {
        let outcome = Outcome::of(folder.command(arguments).env("ALLFOLD_TRACE", "last.json"));
        assert_eq!(outcome.status, Some(0), "{outcome:?}");
        assert_eq!(folder.names_in(""), ["last.json"]);
        assert_eq!(folder.read("last.json"), step(0, 550, 10_000).as_bytes());
    }
}

#[test]
fn p2_the_groups_that_a_command_opens_on_the_side_are_not_recorded() {
    for arguments in [
        "bench -e 64 -n 1",
        "bench fold -g 2 -b 64 -n 1",
        "check --link staged --engine host",
    ] {
        let (folder, variables) = (Folder::new(), [("ALLFOLD_TRACE", "run.json")]);
        let mut command = folder.command(arguments);
        let outcome = Outcome::of(command.envs(variables).env("ALLFOLD_DEVICES", "cpu"));
        assert_eq!(outcome.status, Some(0), "{outcome:?}");
        assert_eq!(folder.names_in(""), ["run.json"], "{arguments}");
        let summary = folder.json("trace summary run.json");
        assert!(summary["spans"].as_u64() > Some(0), "{arguments}");
    }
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
