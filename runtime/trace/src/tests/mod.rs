//! Tests of the crate from the outside: events or JSON go in, and figures come out.

mod agreement;
mod clocks;
mod diagnoses;
mod drift;
mod files;
mod following;
mod format;
mod generate;
mod hangs;
mod planted;
mod processes;
mod properties;
mod queues;
mod reading;
mod real;
mod run;
mod sources;
mod tables;
mod verdicts;
mod version1;

use std::ops::Range;

use serde_json::{Value, json};

use crate::{Analysis, FindingKind, SpanId, Trace, load_bytes};

fn parse(json: &str) -> Trace {
    agreement::checked(load_bytes("test.json", json.as_bytes()).unwrap())
}

/// The spans of one name, in the file's order.
fn named(trace: &Trace, name: &str) -> Vec<SpanId> {
    let ids = trace.iter().map(|(id, _)| id);
    ids.filter(|&id| trace.name(id) == name).collect()
}

/// An event of PyTorch's, with times in microseconds. Kernels and copies are on one stream, except
/// NCCL's, and the rest on one thread.
fn event(category: &str, name: &str, time_us: Range<u64>, args: Value) -> Value {
    let tid = match category {
        _ if name.starts_with("nccl") => 20,
        "kernel" | "gpu_memcpy" => 7,
        _ => 1,
    };
    let (ts, dur) = (time_us.start, time_us.end - time_us.start);
    json!({"ph": "X", "cat": category, "name": name, "pid": 0, "tid": tid, "ts": ts, "dur": dur, "args": args})
}

/// Opens a file of PyTorch's for each rank.
fn of_ranks(ranks: impl IntoIterator<Item = Vec<Value>>) -> Trace {
    let folder = tempfile::tempdir().unwrap();
    for (rank, events) in ranks.into_iter().enumerate() {
        let file =
            json!({"schemaVersion": 1, "distributedInfo": {"rank": rank}, "traceEvents": events});
        std::fs::write(folder.path().join(format!("{rank}.json")), file.to_string()).unwrap();
    }
    run::open(folder.path())
}

fn kinds(analysis: &Analysis) -> Vec<FindingKind> {
    analysis.findings.iter().map(|it| it.kind).collect()
}
