//! Steps, kernels, idle time, counters, parts of a run, search and CSV.

use serde_json::json;

use super::{event, of_ranks, parse};
use crate::{Analysis, Cause, Table, Trace, counters};

fn scopes(scopes: impl IntoIterator<Item = (&'static str, u64, u64)>) -> Trace {
    let scope =
        |(name, start_us, end_us)| event("user_annotation", name, start_us..end_us, json!({}));
    of_ranks([scopes.into_iter().map(scope).collect()])
}

fn steps_us(trace: &Trace) -> Vec<(String, i64)> {
    let steps = Analysis::new(trace).steps.into_iter();
    steps
        .map(|it| (it.name.clone(), it.duration_ns() / 1000))
        .collect()
}

#[test]
fn a_repeated_scope_holds_a_step_or_marks_its_start() {
    let inner = (0..6).flat_map(|it| {
        [
            ("load", it * 100, it * 100 + 10),
            ("layer", it * 100 + 10, it * 100 + 20),
            ("layer", it * 100 + 20, it * 100 + 30),
        ]
    });
    assert_eq!(steps_us(&scopes(inner.clone()))[4], ("load #4".into(), 100));
    let outer = (0..6).map(|it| ("train step", it * 100, it * 100 + 90));
    let epochs = (0..3).map(|it| ("epoch", it * 200, it * 200 + 200));
    let steps = steps_us(&scopes(inner.chain(outer).chain(epochs)));
    assert_eq!((steps.len(), &steps[5]), (6, &("train step #5".into(), 90)));
    assert_eq!(
        steps_us(&scopes([("once", 0, 5), ("twice", 5, 6), ("twice", 6, 7)])),
        []
    );
}

#[test]
fn the_last_layer_of_each_step_is_no_outlier() {
    let layer = |it: u64| {
        (
            "layer",
            it / 8 * 20_000 + it % 8 * 1000,
            it / 8 * 20_000 + it % 8 * 1000 + 500,
        )
    };
    assert!(
        !Analysis::new(&scopes((0..40).map(layer)))
            .steps
            .iter()
            .any(|it| it.is_outlier)
    );
}

#[test]
fn a_kernels_row_has_its_count_total_percentile_and_spread() {
    let rank = |extra_us: u64| {
        Vec::from_iter(
            (1..=100).map(|it| event("kernel", "gemm", it * 1000..it * 1001 + extra_us, json!({}))),
        )
    };
    let trace = of_ranks([rank(0), rank(100)]);
    let [row] = &Analysis::new(&trace).kernels[..] else {
        panic!()
    };
    assert_eq!(
        (row.count, row.total_ns, row.mean_ns(), row.p99_ns),
        (200, 20_100_000, 100_500, 198_000)
    );
    assert_eq!(
        (row.spread_ns, trace.group(row.slowest.unwrap()).rank),
        (Some(10_000_000), Some(1))
    );
}

#[test]
fn idle_time_is_split_by_cause_and_by_the_host_code_in_it() {
    let of = |id: u32| json!({"correlation": id});
    let mut worker = event("user_annotation", "prefetch", 500..900, json!({}));
    worker["tid"] = json!(2);
    let trace = of_ranks([vec![
        event("kernel", "a", 0..100, json!({})),
        event("user_annotation", "load", 50..700, json!({})),
        event("user_annotation", "decode", 200..300, json!({})),
        event("cpu_op", "aten::cat", 400..800, json!({})),
        event("cuda_runtime", "cudaLaunchKernel", 950..960, of(1)),
        event("kernel", "b", 1000..1100, of(1)),
        event("kernel", "c", 1400..1500, json!({})),
        worker,
    ]]);
    let whole = Analysis::new(&trace);
    let figures_us = |analysis: &Analysis| {
        let idle = &analysis.activities[0].idle;
        let fillers = idle
            .fillers
            .iter()
            .map(|it| format!("{} {}", trace.name(it.span), it.total_ns / 1000));
        (
            Cause::ALL.map(|it| idle.total_ns(it) / 1000),
            Vec::from_iter(fillers).join(", "),
        )
    };
    let all = "load 500, decode 100, aten::cat 100, cudaLaunchKernel 10";
    assert_eq!(figures_us(&whole), ([860, 0, 0, 40, 300], all.into()));
    let gap = &whole.activities[0].idle.gaps[0];
    assert_eq!(
        [gap.filler, gap.next].map(|id| trace.name(id.unwrap())),
        ["load", "b"]
    );
    let inside = whole.within(&trace, 250_000..450_000);
    assert_eq!(
        figures_us(&inside),
        ([200, 0, 0, 0, 0], "load 150, decode 50".into())
    );
    assert!(
        whole
            .csv(&trace, Table::Idle)
            .contains("\"rank 0\",host,\"\",150000\n")
    );
}

#[test]
fn counters_hold_their_value_and_know_their_peaks() {
    let value = |at: i64| at * 37 % 101;
    let samples = (1..1000).map(
        |at| json!({"ph": "C", "name": "pool", "pid": 0, "ts": at, "args": {"bytes": value(at)}}),
    );
    let launch = |id: u64| {
        let args = json!({"correlation": id});
        [
            event("cuda_runtime", "launch", id..id + 1, args.clone()),
            event("kernel", "k", 10 + id * 10..20 + id * 10, args),
        ]
    };
    let trace = of_ranks([samples.chain((0..3).flat_map(launch)).collect()]);
    let [pool, depth] = &counters(&trace)[..] else {
        panic!()
    };
    assert_eq!(
        (&*pool.name, pool.is_bytes, pool.at(500), pool.at(2500)),
        ("pool", true, None, Some(74.0))
    );
    for (from, length) in (1..900)
        .step_by(7)
        .flat_map(|from| [1, 2, 17, 40, 99].map(|length| (from, length)))
    {
        let expected = (from..from + length).map(value).max().map(|it| it as f64);
        assert_eq!(pool.peak_in(from * 1000..(from + length) * 1000), expected);
    }
    assert_eq!(depth.peaks(0..50_000, 5), [3.0, 3.0, 2.0, 1.0, 0.0]);
}

#[test]
fn search_takes_text_or_a_regular_expression() {
    let trace = scopes([("Gemm<(128", 0, 1), ("conv_7", 1, 2), ("conv_x", 2, 3)]);
    let found = |text| trace.search(text).spans.len();
    assert_eq!(
        ["gemm<(", r"^CONV_\d", "gemm|_x", ""].map(found),
        [1, 1, 2, 0]
    );
}

#[test]
fn no_name_becomes_a_formula_or_a_number() {
    for name in ["=1+a", "+a", "-a", "@a", " =a", "007", "1e5", "TRUE", "＝a"] {
        let trace = parse(&json!([event("kernel", name, 0..1, json!({}))]).to_string());
        let csv = Analysis::new(&trace).csv(&trace, Table::Kernels);
        assert!(
            csv.lines()
                .nth(1)
                .unwrap()
                .starts_with(&format!("\"'{name}\",")),
            "{csv}"
        );
    }
}
