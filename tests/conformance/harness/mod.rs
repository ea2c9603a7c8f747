//! What every test stands on. A test is a call of [`on`], which gives it a builder, and fails it if
//! the validation layer says anything before its last group is gone.

pub(crate) mod buffers;
pub(crate) mod case;
mod drivers;
pub(crate) mod gpu;
pub(crate) mod layer;
pub(crate) mod reference;
#[cfg(target_os = "linux")]
pub(crate) mod rig;
pub(crate) mod values;

use std::io::Write;

pub(crate) use self::drivers::{Driver, on};

/// Says that a test can't run here. With `CI=true` that fails it.
pub(crate) fn skip(lacking: &str) {
    let in_ci = std::env::var("CI").as_deref() == Ok("true");
    assert!(!in_ci, "CI=true allows no skip, and this needs {lacking}");
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    // The test runner would hide `eprintln!`.
    let line = format!("SKIPPED {test}: it needs {lacking}; see tests/run\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
