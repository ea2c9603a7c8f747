//! Keeps a thread that runs the user's code for allfold from waiting for itself.
//!
//! wgpu runs the user's callbacks within any submit or poll, the executor's too. The batch can't go
//! on until such a callback returns, so a wait for a call is refused there. That holds for the calls
//! of other groups too, whose batches may be in callbacks of their own. Likewise, the other calls of
//! a batch do not end until a guard's destructor returns.

use std::cell::Cell;

use crate::{Error, Result};

/// What a thread does that other calls wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Duty {
    RunsBatch,
    DropsGuards,
}

super::sync::thread_local! {
    static DUTY: Cell<Option<Duty>> = const { Cell::new(None) };
}

/// Marks this thread while it is in `work`, which must not unwind.
pub(crate) fn during<T>(duty: Duty, work: impl FnOnce() -> T) -> T {
    let outer = DUTY.get();
    DUTY.set(outer.or(Some(duty)));
    let value = work();
    DUTY.set(outer);
    value
}

pub(crate) fn duty() -> Option<Duty> {
    DUTY.get()
}

/// Fails on a marked thread, with `advice` on what to do instead.
pub(crate) fn may_block(advice: &str) -> Result<()> {
    let place = match duty() {
        None => return Ok(()),
        Some(Duty::RunsBatch) => "a wgpu callback that runs within a collective",
        Some(Duty::DropsGuards) => "the destructor of a guard or an owner that a call held",
    };
    Err(Error::invalid(format_args!(
        "it can't block in {place}; {advice}"
    )))
}
