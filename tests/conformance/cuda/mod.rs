//! What is special to CUDA ranks, on the stand-in for the driver. `tests/run` runs these by
//! themselves, under `tests/cuda-rig/run`. Each has its machine in a process of its own.
//!
//! The stand-in ends the process when two streams touch the same bytes with nothing to order them,
//! so a missing wait fails every time, and not by luck.
#![expect(unsafe_code, reason = "takes raw handles, and calls the stand-in")]

mod faults;
mod links;
mod ordering;
mod processes;
mod recording;
mod reuse;
mod stand_in;
mod starting;
mod users_memory;
