//! Seeded pauses that make a program's missing waits show in its tests.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// Long beside a kernel launch and a read-back, so that a program that does not wait loses the race.
const MAX_PAUSE_MICROS: u64 = 2000;

/// One sequence of pauses. Each rank and the executor has its own, so a seed gives each the same
/// pauses whatever the other threads do.
pub(crate) struct Delays {
    seed: u64,
    stream: u32,
    drawn: AtomicU64,
}

impl Delays {
    pub(crate) fn new(seed: u64, stream: u32) -> Self {
        let drawn = AtomicU64::new(0);
        Self {
            seed,
            stream,
            drawn,
        }
    }

    /// Sleeps half of the times.
    pub(crate) fn pause(&self) {
        let index = self.drawn.fetch_add(1, Ordering::Relaxed);
        let random =
            BuildHasherDefault::<DefaultHasher>::new().hash_one((self.seed, self.stream, index));
        if random & 1 == 1 {
            std::thread::sleep(Duration::from_micros((random >> 1) % MAX_PAUSE_MICROS));
        }
    }
}
