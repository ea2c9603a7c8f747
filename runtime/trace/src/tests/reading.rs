//! What other profilers write, and what is no trace.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use super::{named, parse};
use crate::{Analysis, Kind, SpanId, load_bytes};

fn refusal(bytes: impl AsRef<[u8]>) -> String {
    load_bytes("bad", bytes.as_ref()).unwrap_err().to_string()
}

#[test]
fn times_are_exact_in_every_notation() {
    let trace = parse(
        r#"[{"ph":"X","ts":1712195495406752.797,"dur":0.001}, {"ph":"X","ts":"1712195495406753","dur":2.5},
        {"ph":"X","ts":1.712195495406754e15,"dur":15E-4}, {"ph":"X","ts":1712195495406755.0004,"dur":1e3}]"#,
    );
    let times: Vec<_> = trace
        .spans()
        .iter()
        .map(|s| (s.start_ns, s.duration_ns()))
        .collect();
    assert_eq!(times, [(0, 1), (203, 2500), (1203, 2), (2203, 1_000_000)]);
}

#[test]
fn a_named_track_may_have_no_spans() {
    let trace =
        parse(r#"[{"ph":"M","name":"thread_name","pid":1,"tid":1,"args":{"name":"queue"}}]"#);
    assert_eq!((trace.tracks().len(), trace.groups().len()), (1, 0));
    assert!(Analysis::new(&trace).activities.is_empty());
}

#[test]
fn spans_that_partly_overlap_are_both_drawn_and_counted() {
    let trace = parse(
        r#"[{"ph":"X","cat":"Kernel","name":"ncclKernel","pid":0,"tid":"7","ts":5,"dur":10},
        {"ph":"X","cat":"kernel","name":"gemm","pid":"0","tid":7,"ts":0,"dur":10}]"#,
    );
    let [track] = trace.tracks() else { panic!() };
    let rows: Vec<_> = track.rows.iter().map(|row| row.spans()).collect();
    assert_eq!(rows, [[SpanId(1)], [SpanId(0)]]);
    let summary = &Analysis::new(&trace).activities[0].summary;
    assert_eq!(
        (
            summary.device_spans,
            summary.span_ns,
            summary.comm_and_compute_ns
        ),
        (2, 15_000, 5000)
    );
}

#[test]
fn begins_meet_their_ends_in_any_order_or_last_to_the_end() {
    let trace = parse(
        r#"[{"ph":"E","ts":3}, {"ph":"B","name":"inner","ts":2}, {"ph":"B","name":"outer","ts":0},
        {"ph":"b","name":"async","id":"a","ts":1}, {"ph":"b","name":"async","id":"b","ts":2},
        {"ph":"e","id":"a","ts":4}, {"ph":"e","id":"b","ts":9}, {"ph":"C","ts":1}, {"ph":"i","ts":1}]"#,
    );
    let times: Vec<_> = trace.spans().iter().map(|span| span.time_ns()).collect();
    assert_eq!(times, [2000..3000, 0..9000, 1000..4000, 2000..9000]);
    assert_eq!(trace.span(named(&trace, "inner")[0]).row, 1);
    assert!(trace.warnings()[0].contains("never end"));
}

#[test]
fn odd_names_and_arguments_are_kept_and_bad_times_are_counted() {
    let trace = parse(
        "\u{feff}[{\"ph\":\"X\",\"name\":\"a\u{1}\n\\ud83d\\ude00\\\\\",\"ts\":-1,\"args\":
        {\"n\":18446744073709551615,\"f\":-0.5,\"dims\":[[1], []],\"x\":NaN,\"after\":[1, 2]}},
        {\"ph\":\"X\",\"ts\":1,\"dur\":-1}, {\"ph\":\"X\",\"ts\":1e30}, {\"ph\":\"X\"}]",
    );
    assert_eq!(trace.name(SpanId(0)), "a  😀\\");
    let args: Vec<_> = (trace.args(SpanId(0)).iter())
        .map(|(k, v)| format!("{k}={v}"))
        .collect();
    assert_eq!(
        args.join(" "),
        "n=18446744073709551615 f=-0.5 dims=[[1], []] x=NaN after=[1, 2]"
    );
    assert!(trace.warnings()[0].ends_with("valid time: 3"));
}

#[test]
fn a_kernel_never_starts_before_its_launch() {
    let trace = parse(
        r#"[{"ph":"X","cat":"Runtime","ts":5000,"dur":5,"tid":1,"args":{"correlation":9}},
        {"ph":"X","cat":"Memcpy","ts":0,"dur":7,"tid":2,"args":{"correlation":9}}]"#,
    );
    let copy = trace.span(SpanId(1));
    assert_eq!(
        (copy.kind, copy.time_ns()),
        (Kind::Copy, 5_000_000..5_007_000)
    );
    assert_eq!(trace.causes(SpanId(1)).collect::<Vec<_>>(), [SpanId(0)]);
}

#[test]
fn what_is_no_trace_is_refused_with_the_place() {
    for (input, expected) in [
        ("", "at byte 0: not a trace: the file is empty"),
        (
            "  hello",
            "at byte 2: not a trace: expected `[` or `{`, found `h`",
        ),
        (
            "[1, 2]",
            "at byte 1: not a trace: expected an object, found `1`",
        ),
        (r#"{"a": 1}"#, "no \"traceEvents\""),
        (r#"[{"a": 1}]"#, "no object in the array has a \"ph\""),
        (r#"[{"ph":"i"},{"ph" "X"}]"#, "at byte 18: expected a colon"),
        ("[] []", "at byte 3"),
        (
            r#"[{"ph":"M","name":"allfold","args":{"version":2}}]"#,
            "format version `2`",
        ),
        (
            r#"[{"ph":"M","name":"allfold","args":{"version":0}}]"#,
            "format version `0`",
        ),
    ] {
        assert!(refusal(input).contains(expected), "{}", refusal(input));
    }
}

#[test]
fn limits_stop_nesting_inflation_and_endless_values() {
    let nested = format!(r#"[{{"args":{}"#, "[".repeat(100_000));
    assert_eq!(
        refusal(nested),
        "bad, at byte 72: nested deeper than the limit of 64 levels"
    );

    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(&vec![b' '; 1 << 20]).unwrap();
    let spaces = encoder.finish().unwrap();
    assert!(refusal(spaces.repeat(4000)).contains("inflates beyond the limit of 200 times"));
    let mut damaged = spaces;
    damaged[10] = 0xff;
    assert!(refusal(damaged).contains("damaged gzip data"));

    let endless = [&br#"[{"name":""#[..], &vec![b'a'; 65 << 20]].concat();
    assert!(refusal(endless).contains("at byte 1: a value is longer than the limit of 64 MiB"));
}
