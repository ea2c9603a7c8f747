//! The conformance suite: allfold's promises, checked through its public API on every link, engine
//! and driver against a scalar reference.
//!
//! `tests/run` runs it with the drivers and the validation layer that it needs. Whatever is missing
//! is a `SKIPPED` line, and a failure when `CI=true`.

mod harness;

mod collectives;
mod corners;
mod matrix;
mod recording;
mod sharded;
#[cfg(target_os = "linux")]
mod rig;
mod types;
mod validation;
