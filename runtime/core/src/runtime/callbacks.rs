//! Keeps the driver from waiting for itself.
//!
//! wgpu runs the user's callbacks within any submit or poll, the executor's too. No batch runs
//! until such a callback returns, so it must not wait for a call. That holds for the calls of other
//! groups too, whose drivers may be in callbacks of their own.

use std::cell::Cell;

use crate::Error;

thread_local! {
    static IS_IN_BATCH: Cell<bool> = const { Cell::new(false) };
}

/// Marks this thread while it is in `execute`, which must not unwind.
pub(super) fn in_batch<T>(execute: impl FnOnce() -> T) -> T {
    IS_IN_BATCH.set(true);
    let value = execute();
    IS_IN_BATCH.set(false);
    value
}

pub(crate) fn is_in_batch() -> bool {
    IS_IN_BATCH.get()
}

/// The error for a wait on a marked thread, with what to do instead.
pub(crate) fn refusal(advice: &str) -> Error {
    Error::invalid(format_args!(
        "it can't block in a wgpu callback that runs within a collective; {advice}"
    ))
}
