//! What the recorder counts: the ranks' memory, and its own cost.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use allfold_trace::write::{Counter, Event};

use super::Recorder;

/// What recording has cost so far.
#[derive(Default)]
pub(super) struct Overhead {
    pub(super) writing_ns: AtomicU64,
    pub(super) software_timestamps: AtomicU64,
}

impl Overhead {
    /// The event for it, unless it is the same as `told`, which it then becomes.
    pub(super) fn news(&self, told: &mut [u64; 2], at_ns: u64) -> Option<Event> {
        let now =
            [&self.writing_ns, &self.software_timestamps].map(|it| it.load(Ordering::Relaxed));
        (std::mem::replace(told, now) != now).then_some(Event::Overhead {
            at_ns,
            writing_ns: now[0],
            software_timestamps: now[1],
        })
    }
}

/// Counts towards a rank's buffer memory until it is dropped.
pub(crate) struct CountedBytes {
    recorder: Arc<Recorder>,
    rank: u32,
    bytes: u64,
}

impl CountedBytes {
    pub(crate) fn new(recorder: &Arc<Recorder>, rank: u32, bytes: u64) -> Self {
        recorder.change_memory(rank, |held| held + bytes);
        Self {
            recorder: recorder.clone(),
            rank,
            bytes,
        }
    }
}

impl Drop for CountedBytes {
    fn drop(&mut self) {
        (self.recorder).change_memory(self.rank, |held| held - self.bytes);
    }
}

impl Recorder {
    fn change_memory(&self, rank: u32, change: impl FnOnce(u64) -> u64) {
        // A child of `fork` drops buffers too, and may lack the thread that held a lock.
        if std::process::id() != self.process_id {
            return;
        }
        let mut held = self.buffer_bytes[rank as usize].lock();
        *held = change(*held);
        self.count(rank, Counter::BufferMemory, *held);
    }

    /// The caller holds the lock of the count, so that the times are in the order of the values.
    pub(super) fn count(&self, rank: u32, counter: Counter, value: u64) {
        self.event(Event::Counter {
            rank,
            counter,
            at_ns: self.now_ns(),
            value,
        });
    }
}
