//! A device's timestamps on the host's clock.

use std::ops::Range;

/// Pairs closer than this say more about their own jitter than about drift.
const BASELINE_NS: f64 = 1e9;
/// A rate further than this from the stated period means that the counter was reset or paused.
const MAX_DRIFT: f64 = 0.01;

/// Converts the ticks of one queue's counter, which wraps and drifts.
#[derive(Clone, Debug)]
pub struct DeviceClock {
    mask: u64,
    stated_period_ns: f64,
    period_ns: f64,
    latest: Option<Pair>,
    /// Where the current measurement of drift began.
    baseline: Option<Pair>,
}

#[derive(Clone, Copy, Debug)]
struct Pair {
    ticks: u64,
    host_ns: u64,
}

impl DeviceClock {
    /// A clock with `valid_bits` bits that ticks every `period_ns`; `None` if those describe a
    /// queue without timestamps.
    pub fn new(valid_bits: u32, period_ns: f64) -> Option<Self> {
        (valid_bits > 0 && period_ns > 0.0 && period_ns.is_finite()).then(|| Self {
            mask: u64::MAX >> (64 - valid_bits.min(64)),
            stated_period_ns: period_ns,
            period_ns,
            latest: None,
            baseline: None,
        })
    }

    /// Notes that the counter read `ticks` at `host_ns`. Once a second is enough to follow drift.
    pub fn calibrate(&mut self, ticks: u64, host_ns: u64) {
        let pair = Pair { ticks, host_ns };
        self.latest = Some(pair);
        let baseline = *self.baseline.get_or_insert(pair);
        let elapsed_ns = host_ns.saturating_sub(baseline.host_ns) as f64;
        if elapsed_ns >= BASELINE_NS {
            let period_ns = elapsed_ns / self.ticks_since(baseline, pair);
            if (period_ns / self.stated_period_ns - 1.0).abs() <= MAX_DRIFT {
                self.period_ns = period_ns;
            }
            self.baseline = Some(pair);
        }
    }

    /// The host times of two timestamps. `near_ns`, such as the time of submission, is within half
    /// a wrap of the start and settles which wrap that is in.
    ///
    /// `None` means unmeasured: a pair of zeros, an end before its start, or no calibration yet.
    pub fn interval(&self, start_ticks: u64, end_ticks: u64, near_ns: u64) -> Option<Range<u64>> {
        let latest = self.latest?;
        let length = end_ticks.wrapping_sub(start_ticks) & self.mask;
        if (start_ticks | end_ticks) & self.mask == 0 || length > self.mask / 2 {
            return None;
        }
        let start = Pair {
            ticks: start_ticks,
            host_ns: near_ns,
        };
        let offset_ns = (self.ticks_since(latest, start) * self.period_ns).round() as i64;
        let start_ns = latest.host_ns.saturating_add_signed(offset_ns);
        let length_ns = (length as f64 * self.period_ns).round() as u64;
        Some(start_ns..start_ns.saturating_add(length_ns))
    }

    /// The ticks between two readings, with as many wraps as best fit their host times.
    fn ticks_since(&self, from: Pair, to: Pair) -> f64 {
        let elapsed_ns = to.host_ns.wrapping_sub(from.host_ns) as i64;
        let expected = (elapsed_ns as f64 / self.period_ns) as i64;
        let counted = to.ticks.wrapping_sub(from.ticks);
        let unused_bits = self.mask.leading_zeros();
        let error = (counted.wrapping_sub(expected as u64) << unused_bits) as i64 >> unused_bits;
        expected as f64 + error as f64
    }
}
