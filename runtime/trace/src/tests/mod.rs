//! Tests of the crate from the outside: events or JSON go in, and figures come out.

mod agreement;
mod clocks;
mod diagnoses;
mod drift;
mod files;
mod format;
mod generate;
mod planted;
mod processes;
mod properties;
mod queues;
mod reading;
mod real;
mod run;
mod version1;

use crate::{SpanId, Trace, load_bytes};

fn parse(json: &str) -> Trace {
    agreement::checked(load_bytes("test.json", json.as_bytes()).unwrap())
}

/// The spans of one name, in the file's order.
fn named(trace: &Trace, name: &str) -> Vec<SpanId> {
    let ids = trace.iter().map(|(id, _)| id);
    ids.filter(|&id| trace.name(id) == name).collect()
}
