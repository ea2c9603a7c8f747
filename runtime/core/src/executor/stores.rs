//! Chooses how the host writes the slots that it lends to other processes.
//!
//! Between cores that share a cache, ordinary stores are the quickest. Between two dies of an AMD
//! processor they are five times slower than stores that go past the caches, because each line must
//! first be taken from its last reader. Processes move between cores, and a virtual machine hides
//! where those are, so this goes by the time that the steps take.

use std::time::Duration;

/// A shorter step is over before its time can be told.
pub(super) const TIMED_BYTES: u64 = 32 << 10;

/// How many steps stream before the caches get another try. It grows with each try that fails.
const STINTS: [u32; 2] = [16, 4096];

/// So many slow steps in a row are no accident of scheduling.
const SLOW_STEPS: u32 = 3;

/// So many steps through the caches show that the try has succeeded.
const SETTLED_STEPS: u32 = 64;

pub(super) struct Stores {
    /// How many steps are still to stream, and how many will after the next slow ones.
    streamed: u32,
    stint: u32,
    /// About the least that a streaming step has lately taken for each byte that it read or wrote.
    streaming_ns: f32,
    /// The steps since it last streamed, and how many of the latest were slow.
    cached: u32,
    slow: u32,
}

impl Default for Stores {
    /// It begins by streaming, which gives it a time to compare with.
    fn default() -> Self {
        Self {
            streamed: STINTS[0],
            stint: STINTS[0],
            streaming_ns: f32::INFINITY,
            cached: 0,
            slow: 0,
        }
    }
}

impl Stores {
    pub(super) fn streams(&self) -> bool {
        self.streamed > 0
    }

    /// Takes the `time` of a step that followed [`streams`](Self::streams).
    pub(super) fn note(&mut self, traffic_bytes: u64, time: Duration) {
        let byte_ns = time.as_nanos() as f32 / traffic_bytes as f32;
        if self.streams() {
            self.streamed -= 1;
            self.streaming_ns = byte_ns.min(self.streaming_ns * 1.05);
            return;
        }
        self.cached = self.cached.saturating_add(1);
        self.slow = (self.slow + 1) * u32::from(byte_ns > 2.5 * self.streaming_ns);
        if self.slow == SLOW_STEPS {
            self.stint = match self.cached < SETTLED_STEPS {
                true => STINTS[1].min(4 * self.stint),
                false => STINTS[0],
            };
            (self.streamed, self.cached, self.slow) = (self.stint, 0, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of so many steps that stream, where those take 20 µs and others `cached_us`.
    fn streamed_share(stores: &mut Stores, steps: u32, cached_us: impl Fn(u32) -> u64) -> f64 {
        let step = |&step: &u32| {
            let streams = stores.streams();
            let time = Duration::from_micros(if streams { 20 } else { cached_us(step) });
            stores.note(1 << 20, time);
            streams
        };
        (0..steps).filter(step).count() as f64 / f64::from(steps)
    }

    #[test]
    fn stores_follow_a_process_that_moves_between_dies() {
        let stores = &mut Stores::default();
        let with_pauses = |step| if step % 50 < 2 { 3000 } else { 12 };
        assert!(streamed_share(stores, 10_000, with_pauses) < 0.01);
        assert!(streamed_share(stores, 10_000, |_| 150) > 0.99);
        streamed_share(stores, STINTS[1], with_pauses);
        assert_eq!(streamed_share(stores, 10_000, with_pauses), 0.0);
    }
}
