//! Lends out a device's timestamp slots, and turns what they caught into host time.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_trace::write::DeviceClock;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::Result;
use crate::backend::{Device, STAMP_SLOTS};

/// A queue that is busy for longer than this leaves its spans unmeasured.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const CALIBRATION_PERIOD: Duration = Duration::from_secs(1);

pub(crate) struct StampPool {
    rank: u32,
    device: Arc<dyn Device>,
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
    /// The least uncertainty that any reading has had.
    best_window: Duration,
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
    pub(super) fn new(rank: u32, device: &Arc<dyn Device>, origin: Instant) -> Option<Arc<Self>> {
        let stopwatch = device.stopwatch()?;
        let pool = Self {
            rank,
            device: device.clone(),
            slots: Mutex::default(),
            clock: Mutex::new(Clock {
                clock: DeviceClock::new(stopwatch.valid_bits, stopwatch.period_ns)?,
                origin,
                calibrated: origin,
                best_window: Duration::MAX,
            }),
        };
        // The first readings are slow, and so uncertain.
        (0..5)
            .try_for_each(|_| pool.calibrate(&mut pool.clock.lock()))
            .ok()?;
        Some(Arc::new(pool))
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

    /// Runs the callbacks that record device scopes, which the program may never poll for. With
    /// `all`, it first waits for the queue.
    pub(super) fn collect_scopes(&self, all: bool) {
        let slots = self.slots.lock();
        let any_lent = slots.free.len() < slots.ever_used as usize;
        drop(slots);
        if any_lent
            && let Ok(ticket) = self.device.submit(&[])
            && all
        {
            let _ = self.device.wait(ticket, READ_TIMEOUT);
        }
    }

    /// Reads `slots` once all that is on the queue has run.
    pub(super) fn read(&self, slots: Range<u32>) -> Result<Readings> {
        let ticks = self.device.read_stamps(slots.clone(), READ_TIMEOUT)?;
        let mut clock = self.clock.lock();
        if clock.calibrated.elapsed() >= CALIBRATION_PERIOD {
            self.calibrate(&mut clock)?;
        }
        Ok(Readings {
            first: slots.start,
            ticks,
            clock: clock.clock.clone(),
        })
    }

    fn calibrate(&self, clock: &mut Clock) -> Result<()> {
        let (ticks, window) = self.device.read_clock(STAMP_SLOTS - 1, READ_TIMEOUT)?;
        let length = window.end - window.start;
        clock.best_window = clock.best_window.min(length);
        clock.calibrated = window.end;
        // A reading that waited behind other work says less than the last one still does.
        if length <= 2 * clock.best_window {
            let host = window.start + length / 2 - clock.origin;
            clock.clock.calibrate(ticks, host.as_nanos() as u64);
        }
        Ok(())
    }
}

impl Stamps {
    pub(super) fn rank(&self) -> usize {
        self.pool.rank as usize
    }

    /// The host times from stamp number `index` to the next, if they were measured.
    pub(super) fn interval(
        &self,
        index: usize,
        readings: &[Option<Readings>],
        near_ns: u64,
    ) -> Option<Range<u64>> {
        let Readings {
            first,
            ticks,
            clock,
        } = readings[self.rank()].as_ref()?;
        let ticks = |index: usize| ticks[(self.slots[index] - first) as usize];
        clock.interval(ticks(index), ticks(index + 1), near_ns)
    }
}

impl Drop for Stamps {
    fn drop(&mut self) {
        self.pool.slots.lock().free.extend_from_slice(&self.slots);
    }
}
