//! Which readings of a device's clock are worth using.

use std::ops::Range;
use std::time::{Duration, Instant};

/// Clocks drift apart by up to one part in this many: 100 ppm.
const DRIFT: u32 = 10_000;

/// A counter's ticks, and the host times between which it had them.
pub(super) type Reading = (u64, Range<Instant>);

#[derive(Default)]
pub(super) struct Calibration {
    /// The least uncertainty that any reading has had, and when one was last accepted.
    known: Option<(Duration, Instant)>,
}

impl Calibration {
    /// The most certain of `readings`, as ticks and their time. `None` if even that waited behind
    /// other work, and so says less than the last one still does after its drift.
    pub(super) fn choose(
        &mut self,
        readings: impl Iterator<Item = Reading>,
    ) -> Option<(u64, Instant)> {
        let (ticks, window) = readings.min_by_key(|(_, window)| window.end - window.start)?;
        let length = window.end - window.start;
        let (best, accepted) = self.known.unwrap_or((length, window.end));
        if length > 2 * best + (window.end - accepted) / DRIFT {
            return None;
        }
        self.known = Some((best.min(length), window.end));
        Some((ticks, window.start + length / 2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_lucky_reading_does_not_stop_calibration_for_good() {
        let (start, mut calibration) = (Instant::now(), Calibration::default());
        // Each reading's ticks are its window's length, to tell which was chosen.
        let mut choose = |second, windows_us: [u64; 3]| {
            let at = start + Duration::from_secs(second);
            let readings = windows_us.map(|us| (us, at..at + Duration::from_micros(us)));
            let (ticks, time) = calibration.choose(readings.into_iter())?;
            assert_eq!(time - at, Duration::from_micros(ticks) / 2);
            Some(ticks)
        };
        assert_eq!(choose(0, [900, 10, 50]), Some(10));
        assert_eq!(choose(1, [5000, 5000, 100]), Some(100));
        let busy = [2, 3, 4, 5].map(|second| choose(second, [300, 9000, 400]));
        assert_eq!(busy, [None, None, Some(300), None]);
    }
}
