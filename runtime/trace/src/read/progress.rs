//! What a loading thread shares with the one that shows it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::Error;

/// How far loading is, and a way to stop it.
#[derive(Debug, Default)]
pub struct Progress {
    pub(super) read_bytes: AtomicU64,
    pub(super) total_bytes: AtomicU64,
    cancelled: AtomicBool,
}

impl Progress {
    /// The share of the files that is read, from 0 to 1. Layout follows at 1.
    pub fn fraction(&self) -> f32 {
        let total = self.total_bytes.load(Relaxed).max(1);
        (self.read_bytes.load(Relaxed) as f32 / total as f32).min(1.0)
    }

    /// Makes loading end soon with [`Error::Cancelled`].
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    /// Whether it was cancelled.
    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        match self.is_cancelled() {
            true => Err(Error::Cancelled),
            false => Ok(()),
        }
    }
}
