//! Calls and scopes that do not end, and calls that time out.

use std::ops::Range;

use serde_json::{Value, json};

use super::run::*;
use super::{kinds, parse};
use crate::write::Event;
use crate::{Analysis, FindingKind, Trace};

/// One of allfold's files, which a kill has cut off.
fn killed(events: impl IntoIterator<Item = Value>) -> Trace {
    let header = json!({"ph": "M", "name": "allfold", "args": {"version": 1}});
    let lines = [header]
        .into_iter()
        .chain(events)
        .map(|event| format!("{event},\n"));
    parse(&format!("[\n{}", String::from_iter(lines)))
}

fn begun_call(id: u64, rank: u32, name: &str, meeting: u64, missing: &[u32]) -> Value {
    let mut args =
        json!({"id": id, "cat": "call", "track": "calls", "number": 3, "meeting": meeting});
    if !missing.is_empty() {
        args["missing"] = json!(missing);
    }
    json!({"ph": "i", "name": name, "cat": "begun", "pid": rank + 1, "ts": 2000, "args": args})
}

fn begun_scope(id: u64, rank: u32, name: &str, [category, track]: [&str; 2]) -> Value {
    let args = json!({"id": id, "cat": category, "track": track});
    json!({"ph": "i", "name": name, "cat": "begun", "pid": rank + 1, "ts": id, "args": args})
}

fn heartbeat(after_ms: u64, open: &[u64]) -> Value {
    json!({"ph": "i", "name": "heartbeat", "cat": "heartbeat", "ts": 2000 + after_ms * 1000, "args": {"open": open}})
}

fn waiting_for_rank_2() -> Vec<Value> {
    let mut events = vec![
        begun_scope(10, 2, "epoch", ["host", "scopes"]),
        begun_scope(11, 2, "read shard", ["host", "scopes"]),
        begun_call(0, 0, "all_reduce", 7, &[1, 2, 3]),
    ];
    events.extend([0, 1, 3].map(|rank| begun_call(rank.into(), rank, "all_reduce", 7, &[2])));
    events
}

#[test]
fn p3_a_hang_says_who_waits_in_what_for_whom_and_where_that_rank_is() {
    let trace = killed(
        [
            waiting_for_rank_2(),
            vec![heartbeat(4000, &[0, 1, 3, 10, 11])],
        ]
        .concat(),
    );
    let analysis = Analysis::new(&trace);
    let [stuck] = &analysis.findings[..] else {
        panic!("{:?}", analysis.findings)
    };
    assert_eq!((stuck.kind, stuck.rank), (FindingKind::Stuck, Some(2)));
    assert_eq!(
        stuck.text,
        "ranks 0, 1 and 3 have waited 4.00 s in all_reduce #3 for rank 2, which is in \"read shard\""
    );
    let [row] = &analysis.collectives[..] else {
        panic!("{:?}", analysis.collectives)
    };
    assert_eq!(
        (row.is_open, &row.missing[..], row.split.waiting_ns),
        (true, &[2][..], 4_000_000_000)
    );
    assert!(trace.is_open(stuck.spans[0]) && trace.name(stuck.spans[0]) == "read shard");
}

#[test]
fn a_young_call_and_one_that_has_ended_are_no_hang() {
    let young = [
        waiting_for_rank_2(),
        vec![heartbeat(300, &[0, 1, 3, 10, 11])],
    ]
    .concat();
    assert_eq!(kinds(&Analysis::new(&killed(young.clone()))), []);
    let later = vec![
        heartbeat(9000, &[10]),
        ended("host", "read shard", 2, 0..9000),
    ];
    let trace = killed([young, later].concat());
    assert_eq!(
        (trace.spans().len(), kinds(&Analysis::new(&trace))),
        (2, vec![])
    );
}

/// Times count as a heartbeat's do.
fn ended(category: &str, name: &str, rank: u32, time_ms: Range<u64>) -> Value {
    let track = if category == "host" {
        "scopes"
    } else {
        category
    };
    let (ts, dur) = (
        2000 + time_ms.start * 1000,
        (time_ms.end - time_ms.start) * 1000,
    );
    json!({"ph": "X", "cat": category, "name": name, "pid": rank + 1, "tid": track, "ts": ts, "dur": dur})
}

/// Ranks that have read and computed ten times, and have been reading again for `since_ms`.
fn reading(ranks: u32, backend: &str, usual_ms: u64, since_ms: u64) -> Analysis {
    let (mut events, step_ms) = (Vec::new(), 20 * usual_ms);
    let category = if backend == "cpu" { "scope" } else { "host" };
    for rank in 0..ranks {
        events.push(json!({"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"device": "a", "backend": backend}}));
        for start_ms in (0..10).map(|step| step * step_ms) {
            let read_ms = start_ms + usual_ms;
            events.push(ended(category, "read shard", rank, start_ms..read_ms));
            events.push(ended("kernel", "gemm", rank, read_ms..start_ms + step_ms));
        }
        let mut scope = begun_scope(rank.into(), rank, "read shard", [category, "scopes"]);
        scope["ts"] = json!(2000 + 10 * step_ms * 1000);
        events.push(scope);
    }
    events.push(heartbeat(
        10 * step_ms + since_ms,
        &Vec::from_iter(0..ranks.into()),
    ));
    Analysis::new(&killed(events))
}

#[test]
fn a_scope_that_lasts_far_longer_than_usual_is_a_hang_without_any_call() {
    for backend in ["vulkan", "cpu"] {
        for (ranks, who) in [(1, "rank 0 is"), (2, "ranks 0 and 1 are")] {
            let analysis = reading(ranks, backend, 1, 4000);
            let stuck = &analysis.findings[0];
            assert_eq!(
                (kinds(&analysis), stuck.rank, stuck.cost_ns),
                (vec![FindingKind::Stuck], Some(0), 4_000_000_000)
            );
            let text =
                format!("{who} in \"read shard\", and nothing has begun or ended for 4.00 s");
            assert_eq!(stuck.text, text);
            assert!(!analysis.verdict().contains("bound by"));
        }
        for (usual_ms, since_ms, is_stuck) in [
            (1, 400, false),
            (1, 600, true),
            (2000, 5000, false),
            (2000, 7000, true),
        ] {
            let kinds = kinds(&reading(2, backend, usual_ms, since_ms));
            assert_eq!(kinds.contains(&FindingKind::Stuck), is_stuck, "{since_ms}");
        }
    }
}

#[test]
fn a_long_outer_scope_is_a_hang_only_once_nothing_happens_in_it() {
    let is_stuck = |kernel_ms: u64, since_ms: u64| {
        let kernel = |it| ended("kernel", "gemm", 0, it * kernel_ms..(it + 1) * kernel_ms);
        let rest = [
            begun_scope(1, 0, "train", ["host", "scopes"]),
            heartbeat(100 * kernel_ms + since_ms, &[1]),
        ];
        kinds(&Analysis::new(&killed((0..100).map(kernel).chain(rest)))) == [FindingKind::Stuck]
    };
    assert!(!is_stuck(100, 250) && !is_stuck(3000, 4000));
    assert!(is_stuck(100, 2000) && is_stuck(3000, 10_000));
}

#[test]
fn a_rank_that_goes_on_computing_does_not_wait_in_its_early_receive() {
    let run = |since_ms: u64| {
        let step = |at_ms| {
            [
                ended("host", "load", 0, at_ms..at_ms + 60),
                ended("kernel", "gemm", 0, at_ms + 60..at_ms + 100),
            ]
        };
        let rest = [
            begun_call(0, 0, "recv", 7, &[1]),
            heartbeat(3000 + since_ms, &[0]),
        ];
        Analysis::new(&killed((0..3000).step_by(100).flat_map(step).chain(rest)))
    };
    assert_eq!(kinds(&run(10)), [FindingKind::HostBound]);
    let stuck = &run(2000).findings[0];
    assert!(
        stuck.text.starts_with("rank 0 has waited 2.00 s in recv"),
        "{stuck:?}"
    );
}

#[test]
fn ranks_that_wait_for_each_other_in_different_calls_are_told_so() {
    let events = [
        begun_call(0, 0, "all_reduce", 7, &[1]),
        begun_call(1, 1, "barrier", 8, &[0]),
        heartbeat(2000, &[0, 1]),
    ];
    let stuck = &Analysis::new(&killed(events)).findings[0];
    assert!(
        stuck.text.ends_with("for rank 1, which is in barrier #3"),
        "{stuck:?}"
    );
}

#[test]
fn the_rank_at_the_end_of_a_chain_of_waits_is_named() {
    let events = [
        begun_call(0, 0, "recv", 7, &[1]),
        begun_call(1, 1, "recv", 8, &[2]),
        begun_scope(2, 2, "read shard", ["host", "scopes"]),
        heartbeat(2000, &[0, 1, 2]),
    ];
    assert_eq!(Analysis::new(&killed(events)).findings[0].rank, Some(2));
}

#[test]
fn a_call_that_all_have_made_names_the_queue_that_holds_it_up() {
    let calls = [0, 1].map(|rank| begun_call(rank.into(), rank, "all_reduce", 7, &[]));
    let rest = [
        begun_scope(5, 1, "backward", ["scope", "queue"]),
        heartbeat(2000, &[0, 1, 5]),
    ];
    let stuck = &Analysis::new(&killed([calls, rest].concat())).findings[0];
    assert_eq!(stuck.rank, Some(1));
    assert!(
        stuck.text.ends_with("rank 1 has not finished \"backward\""),
        "{stuck:?}"
    );
}

/// In a file of the first release, which says who was missing only in the error.
#[test]
fn p4_a_timeout_is_one_row_and_comes_before_a_harmless_mismatch() {
    let mut events = vec![scope(2, "read shard", 3000 * MS..9000 * MS)];
    for rank in 0..RANKS {
        let mut mismatch = call(rank, 0, 0..3000 * MS);
        (mismatch.batch, mismatch.error) = (None, Some("all_reduce #0 differs: in length".into()));
        let mut timeout = call(rank, 1, 3001 * MS + u64::from(rank)..4000 * MS);
        (timeout.turn, timeout.batch) = (None, None);
        timeout.error = Some("all_reduce #1 timed out after 1s: rank 2 never started it".into());
        events.push(Event::Call(mismatch));
        events.extend((rank != 2).then_some(Event::Call(timeout)));
    }
    let analysis = Analysis::new(&record(&events));
    let [_, row] = &analysis.collectives[..] else {
        panic!("{:?}", analysis.collectives)
    };
    assert_eq!(
        (row.failed, row.late_rank, row.spans.len()),
        (true, Some(2), 3)
    );
    assert_eq!(
        (row.split.waiting_ns, row.split.queued_ns),
        (999_000_000, 0)
    );
    let [fatal, harmless] = &analysis.findings[..] else {
        panic!("{:?}", analysis.findings)
    };
    let start = "all_reduce #1 failed after waiting 999 ms for rank 2, which was in \"read shard\"";
    assert!(
        fatal.text.starts_with(start) && fatal.rank == Some(2),
        "{fatal:?}"
    );
    assert!(harmless.text.contains("differs"));
}

#[test]
fn p8_a_recorded_wait_is_waiting_and_a_compilation_is_named() {
    let span = |cat, name, rank: u32, ts: u64, dur: u64| json!({"ph": "X", "cat": cat, "name": name, "pid": rank + 1, "tid": cat, "ts": ts, "dur": dur, "args": {"turn": 5, "number": 0}});
    let calls = [0, 1].map(|rank| span("call", "barrier", rank, 0, 171_000));
    let analysis = Analysis::new(&killed(calls.iter().cloned().chain([span(
        "wait",
        "wait for queue",
        1,
        0,
        170_000,
    )])));
    assert_eq!(analysis.collectives[0].split.waiting_ns, 170_000_000);
    assert_eq!(kinds(&analysis), [FindingKind::LateRank(1)]);

    let compile = span("compile", "compile sum of f32", 0, 100, 160_000);
    let analysis = Analysis::new(&killed(calls.into_iter().chain([compile])));
    assert_eq!(kinds(&analysis), [FindingKind::Compile]);
    assert!(analysis.findings[0].text.contains("compile sum of f32"));
}

#[test]
fn the_summary_says_when_recording_was_costly() {
    let notes = |software_timestamps: u64| {
        let kernel = json!({"ph": "X", "cat": "kernel", "pid": 1, "ts": 0, "dur": 100_000, "args": {"timing": "device"}});
        let args = json!({"writing_ns": 1000, "software_timestamps": software_timestamps});
        Analysis::new(&killed([
            kernel,
            json!({"ph": "i", "name": "overhead", "args": args}),
        ]))
        .notes
    };
    assert_eq!(notes(10), [""; 0]);
    assert!(notes(1000)[0].starts_with("recording may have distorted this run"));
}
