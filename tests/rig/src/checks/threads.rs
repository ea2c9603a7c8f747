//! Finds calls that the driver can't take from two threads at once.

use std::sync::atomic::{AtomicUsize, Ordering};

/// The threads that are in calls of one kind.
#[derive(Default)]
pub(crate) struct Callers(AtomicUsize);

/// One of them, until this is dropped.
pub(crate) struct Caller<'a>(&'a Callers);

impl Callers {
    pub(crate) fn enter(&self) -> Caller<'_> {
        self.0.fetch_add(1, Ordering::SeqCst);
        Caller(self)
    }

    pub(crate) fn count(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Ordering::SeqCst);
    }
}
