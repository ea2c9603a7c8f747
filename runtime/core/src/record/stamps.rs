//! Lends out a device's timestamp slots, and turns what they caught into host time.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_trace::write::DeviceClock;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::calibration::Calibration;
use super::queue::Queue;
use crate::Result;
use crate::device::backend::STAMP_SLOTS;

const CALIBRATION_PERIOD: Duration = Duration::from_secs(1);

pub(crate) struct StampPool {
    rank: u32,
    queue: Arc<Queue>,
    slots: Mutex<Slots>,
    clock: Mutex<Clock>,
}

#[derive(Default)]
struct Slots {
    free: Vec<u32>,
    ever_used: u32,
}

struct Clock {
    clock: DeviceClock,
    origin: Instant,
    calibrated: Instant,
    calibration: Calibration,
}

/// Timestamp slots, which go back to their pool when this is dropped.
pub(crate) struct Stamps {
    pool: Arc<StampPool>,
    pub(crate) slots: SmallVec<[u32; 4]>,
}

/// What a range of a device's slots held at one time.
pub(super) struct Readings {
    first: u32,
    ticks: Vec<u64>,
    clock: DeviceClock,
}

impl StampPool {
    /// `None` if the device has no timestamps that can be put on the host's clock.
    pub(super) fn new(rank: u32, queue: &Arc<Queue>, origin: Instant) -> Option<Arc<Self>> {
        let stopwatch = queue.device.stopwatch()?;
        let pool = Self {
            rank,
            queue: queue.clone(),
            slots: Mutex::default(),
            clock: Mutex::new(Clock {
                clock: DeviceClock::new(stopwatch.valid_bits, stopwatch.period_ns)?,
                origin,
                calibrated: origin,
                calibration: Calibration::default(),
            }),
        };
        let is_calibrated = pool.calibrate(&mut pool.clock.lock());
        is_calibrated.then(|| Arc::new(pool))
    }

    pub(super) fn take(self: &Arc<Self>, count: usize) -> Option<Stamps> {
        let mut all = self.slots.lock();
        // The last slot is the calibration's.
        if count > all.free.len() + (STAMP_SLOTS - 1 - all.ever_used) as usize {
            return None;
        }
        let mut next = || {
            all.free.pop().unwrap_or_else(|| {
                all.ever_used += 1;
                all.ever_used - 1
            })
        };
        let slots = (0..count).map(|_| next()).collect();
        Some(Stamps {
            pool: self.clone(),
            slots,
        })
    }

    pub(super) fn has_lent(&self) -> bool {
        let slots = self.slots.lock();
        slots.free.len() < slots.ever_used as usize
    }

    /// Reads `slots` once all that is on the queue has run.
    pub(super) fn read(&self, slots: Range<u32>) -> Result<Readings> {
        let queue = &self.queue;
        let ticks = queue.device.read_stamps(slots.clone(), queue.timeout())?;
        let mut clock = self.clock.lock();
        if clock.calibrated.elapsed() >= CALIBRATION_PERIOD {
            self.calibrate(&mut clock);
        }
        Ok(Readings {
            first: slots.start,
            ticks,
            clock: clock.clock.clone(),
        })
    }

    /// Says whether any reading was good enough. If not, the last calibration holds.
    fn calibrate(&self, clock: &mut Clock) -> bool {
        let queue = &self.queue;
        let read = || {
            queue
                .device
                .read_clock(STAMP_SLOTS - 1, queue.timeout())
                .ok()
        };
        let chosen = clock.calibration.choose(std::iter::from_fn(read));
        clock.calibrated = Instant::now();
        if let Some((ticks, at)) = chosen {
            let host_ns = (at - clock.origin).as_nanos() as u64;
            clock.clock.calibrate(ticks, host_ns);
        }
        chosen.is_some()
    }
}

impl Stamps {
    pub(super) fn rank(&self) -> usize {
        self.pool.rank as usize
    }

    /// The host times from one of the stamps to another, if they were measured.
    pub(super) fn interval(
        &self,
        between: Range<usize>,
        readings: &[Option<Readings>],
        near_ns: u64,
    ) -> Option<Range<u64>> {
        let Readings {
            first,
            ticks,
            clock,
        } = readings[self.rank()].as_ref()?;
        let ticks = |index: usize| ticks[(self.slots[index] - first) as usize];
        clock.interval(ticks(between.start), ticks(between.end), near_ns)
    }
}

impl Drop for Stamps {
    fn drop(&mut self) {
        self.pool.slots.lock().free.extend_from_slice(&self.slots);
    }
}
