//! Runs the kernels on every adapter present, against a scalar reference.

mod addresses;
mod amd;
mod fold;
mod gpu;
mod inputs;
mod lines;
mod probe;
mod ptx;
mod radv;
mod realign;
mod reference;
mod shapes;
mod translation;

use std::io::Write;

/// Says that `test` does not run for want of `lack`, which is a failure when `CI=true`.
fn skip(test: &str, lack: &str) {
    let in_ci = std::env::var("CI").as_deref() == Ok("true");
    assert!(!in_ci, "CI=true allows no skip, and this needs {lack}");
    // The harness would hide `eprintln!`.
    let line = format!("SKIPPED {test}: it needs {lack}\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
