//! What the pool and the hand-offs between threads are built from. `tests/loom` checks those by
//! putting loom's types in place of these.
//!
//! A lock need not come from here if nothing from here is used while it is held.

pub(crate) use std::sync::OnceLock;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicUsize};
pub(crate) use std::time::Instant as Stopwatch;
pub(crate) use std::{thread, thread_local};

pub(crate) use crossbeam_channel::{Receiver, Sender, bounded};
pub(crate) use parking_lot::{Condvar, Mutex, MutexGuard};
