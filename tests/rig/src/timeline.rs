//! A number that threads wait for, and once it is exported, processes too.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use crate::export::Export;

/// It has no lock, so a process that is killed can't leave one held.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Counter {
    pub(crate) value: AtomicU64,
    /// The futex, which has only 32 bits.
    changes: AtomicU32,
    sleepers: AtomicU32,
    pub(crate) is_binary: AtomicBool,
    /// For a binary semaphore, the signals submitted so far.
    binary_signals: AtomicU64,
}

pub(crate) enum Timeline {
    Private(Counter),
    Exportable(Arc<Export>),
}

impl Default for Timeline {
    fn default() -> Self {
        Self::Private(Counter::default())
    }
}

impl std::ops::Deref for Timeline {
    type Target = Counter;

    fn deref(&self) -> &Counter {
        match self {
            Self::Private(counter) => counter,
            Self::Exportable(export) => export.counter(),
        }
    }
}

impl Counter {
    fn futex(&self, operation: i32, argument: u32, timeout: Duration) {
        let timeout = libc::timespec {
            tv_sec: timeout.as_secs() as _,
            tv_nsec: timeout.subsec_nanos() as _,
        };
        let word = self.changes.as_ptr();
        // SAFETY: the word and the timeout outlive the call, which writes neither.
        unsafe { libc::syscall(libc::SYS_futex, word, operation, argument, &timeout) };
    }
}

/// A value of a timeline.
pub(crate) struct Point(pub(crate) Arc<Timeline>, pub(crate) u64);

impl Point {
    /// What a submit means that waits for or `signals` a semaphore.
    pub(crate) fn submitted(timeline: Arc<Timeline>, value: u64, signals: bool) -> Self {
        let added = u64::from(signals);
        let value = match timeline.is_binary.load(SeqCst) {
            true => timeline.binary_signals.fetch_add(added, SeqCst) + added,
            false => value,
        };
        Self(timeline, value)
    }

    pub(crate) fn signal(&self) {
        self.0.value.fetch_max(self.1, SeqCst);
        self.0.changes.fetch_add(1, SeqCst);
        if self.0.sleepers.load(SeqCst) > 0 {
            (self.0).futex(libc::FUTEX_WAKE, i32::MAX as u32, Duration::ZERO);
        }
    }

    /// Sleeps until it is reached or `timeout` has passed, and says whether it is reached.
    pub(crate) fn wait_for(&self, timeout: Duration) -> bool {
        let start = Instant::now();
        loop {
            // A signal after this load keeps the futex from sleeping.
            let changes = self.0.changes.load(SeqCst);
            let left = timeout.checked_sub(start.elapsed());
            let Some(left) = left.filter(|_| !self.is_reached()) else {
                return self.is_reached();
            };
            self.0.sleepers.fetch_add(1, SeqCst);
            self.0.futex(libc::FUTEX_WAIT, changes, left);
            self.0.sleepers.fetch_sub(1, SeqCst);
        }
    }

    pub(crate) fn is_reached(&self) -> bool {
        self.0.value.load(SeqCst) >= self.1
    }
}
