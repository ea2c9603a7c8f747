//! Which time is on the screen, and at which pixel.
//!
//! Times stay integers until they are relative to the view, so a nanosecond is as sharp a week
//! into a trace as at its start.

use std::ops::Range;

use egui::Rangef;

/// The closest zoom: about a nanosecond a pixel, which is all that a trace resolves.
const SHORTEST_NS: i64 = 1_000;
/// Leaves room for the sums and margins below.
const LATEST_NS: i64 = i64::MAX / 4;
/// How far outside the view a position may lie. An `f32` is still exact to a fraction of a pixel.
const OVERHANG_PX: f64 = 100_000.0;

/// The visible part of a trace's time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Viewport {
    start_ns: i64,
    length_ns: i64,
    limits_ns: Range<i64>,
}

impl Viewport {
    /// Shows all of a trace that covers `time_ns`.
    pub(crate) fn new(time_ns: Range<i64>) -> Self {
        let start_ns = time_ns.start.clamp(0, LATEST_NS - SHORTEST_NS);
        let end_ns = time_ns.end.clamp(start_ns + SHORTEST_NS, LATEST_NS);
        let margin_ns = (end_ns - start_ns) / 100;
        let limits_ns = start_ns - margin_ns..end_ns + margin_ns;
        Self {
            start_ns: limits_ns.start,
            length_ns: limits_ns.end - limits_ns.start,
            limits_ns,
        }
    }

    pub(crate) fn time_ns(&self) -> Range<i64> {
        self.start_ns..self.start_ns + self.length_ns
    }

    /// The same trace, zoomed out.
    pub(crate) fn whole(&self) -> Self {
        let mut whole = self.clone();
        whole.place(self.limits_ns.start, i64::MAX);
        whole
    }

    /// Follows a trace that now covers `time_ns`: a view of all of it stays that, one of its end
    /// slides along, and any other stays put.
    pub(crate) fn set_extent(&mut self, time_ns: Range<i64>) {
        let old = std::mem::replace(self, Self::new(time_ns));
        if old.time_ns().end < old.limits_ns.end {
            self.place(old.start_ns, old.length_ns);
        } else if old.start_ns > old.limits_ns.start {
            self.place(i64::MAX, old.length_ns);
        }
    }

    /// Fills the view with `time_ns` and a margin.
    pub(crate) fn frame(&mut self, time_ns: Range<i64>) {
        let [start, end] = [time_ns.start, time_ns.end].map(|ns| ns.clamp(-LATEST_NS, LATEST_NS));
        let length_ns = (end - start + (end - start) / 6).max(SHORTEST_NS);
        self.place(start.midpoint(end) - length_ns / 2, length_ns);
    }

    pub(crate) fn centre_on(&mut self, ns: i64) {
        self.place(ns.saturating_sub(self.length_ns / 2), self.length_ns);
    }

    /// Magnifies by `factor`, keeping the time at `anchor`, a share of the width, where it is.
    pub(crate) fn zoom(&mut self, factor: f64, anchor: f64) {
        let length_ns = self.allowed((self.length_ns as f64 / factor).round() as i64);
        let shift_ns = ((self.length_ns - length_ns) as f64 * anchor.clamp(0.0, 1.0)).round();
        self.place(self.start_ns + shift_ns as i64, length_ns);
    }

    /// Moves later by a share of the width.
    pub(crate) fn pan(&mut self, share: f64) {
        let shift_ns = (self.length_ns as f64 * share).round() as i64;
        self.place(self.start_ns.saturating_add(shift_ns), self.length_ns);
    }

    pub(crate) fn scale(&self, x: Rangef) -> Scale {
        Scale {
            start_ns: self.start_ns,
            length_ns: self.length_ns,
            left: x.min,
            width: x.span().max(1.0),
        }
    }

    fn allowed(&self, length_ns: i64) -> i64 {
        length_ns.clamp(SHORTEST_NS, self.limits_ns.end - self.limits_ns.start)
    }

    fn place(&mut self, start_ns: i64, length_ns: i64) {
        self.length_ns = self.allowed(length_ns);
        self.start_ns = start_ns.clamp(self.limits_ns.start, self.limits_ns.end - self.length_ns);
    }
}

/// Time to pixel and back, for one frame.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scale {
    start_ns: i64,
    length_ns: i64,
    left: f32,
    width: f32,
}

impl Scale {
    pub(crate) fn time_ns(&self) -> Range<i64> {
        self.start_ns..self.start_ns + self.length_ns
    }

    pub(crate) fn x(&self, ns: i64) -> f32 {
        let px = ns.saturating_sub(self.start_ns) as f64 / self.ns_per_px();
        self.left + px.clamp(-OVERHANG_PX, OVERHANG_PX) as f32
    }

    pub(crate) fn xs(&self, time_ns: &Range<i64>) -> Rangef {
        Rangef::new(self.x(time_ns.start), self.x(time_ns.end))
    }

    pub(crate) fn ns(&self, x: f32) -> i64 {
        self.start_ns.saturating_add(self.length_of(x - self.left))
    }

    /// The time that a distance stands for.
    pub(crate) fn length_of(&self, px: f32) -> i64 {
        (f64::from(px) * self.ns_per_px()).round() as i64
    }

    /// Where `x` is, from 0 at the left to 1 at the right.
    pub(crate) fn share(&self, x: f32) -> f64 {
        f64::from((x - self.left) / self.width)
    }

    /// The roundest step that keeps ticks `spacing` apart, and its multiples in view from 0 on.
    pub(crate) fn ticks(&self, spacing: f32) -> (i64, impl Iterator<Item = i64> + use<>) {
        let least_ns = self.length_of(spacing).clamp(1, LATEST_NS);
        let decade = 10_i64.pow(least_ns.ilog10());
        let times = [1, 2, 5]
            .into_iter()
            .find(|times| times * decade >= least_ns);
        let step_ns = decade.saturating_mul(times.unwrap_or(10));
        let first = (self.start_ns - 1).div_euclid(step_ns) + 1;
        let last = self.time_ns().end.div_euclid(step_ns);
        (step_ns, (first.max(0)..=last).map(move |n| n * step_ns))
    }

    fn ns_per_px(&self) -> f64 {
        self.length_ns as f64 / f64::from(self.width)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const X: Rangef = Rangef {
        min: 200.0,
        max: 1200.0,
    };

    #[test]
    fn a_nanosecond_is_a_pixel_even_beyond_what_an_f64_holds() {
        let late_ns = (1 << 60) + 1;
        let mut viewport = Viewport::new(0..late_ns + 5_000);
        viewport.frame(late_ns..late_ns);
        let scale = viewport.scale(X);
        assert_eq!([scale.x(late_ns), scale.x(late_ns + 1)], [700.0, 701.0]);
        assert_eq!(scale.ns(703.0), late_ns + 3);
    }

    #[test]
    fn zooming_keeps_the_time_under_the_pointer() {
        let mut viewport = Viewport::new(0..60_000_000_000);
        let under_ns = viewport.scale(X).ns(450.0);
        for _ in 0..40 {
            viewport.zoom(1.37, 0.25);
            assert!((viewport.scale(X).x(under_ns) - 450.0).abs() < 0.5);
        }
        assert!(viewport.length_ns < 1_000_000);
    }

    #[test]
    fn no_gesture_leaves_the_trace_or_overflows() {
        for end_ns in [0, 1, 1_000_000, i64::MAX] {
            let mut viewport = Viewport::new(0..end_ns);
            let whole = viewport.time_ns();
            for amount in [1e30, 1e-30, 0.0, -1e30, f64::NAN, 3.0] {
                viewport.zoom(amount, 0.9);
                viewport.pan(amount);
                let time = viewport.time_ns();
                assert!(whole.start <= time.start && time.end <= whole.end);
                assert!(time.end - time.start >= SHORTEST_NS);
                assert!(viewport.scale(X).x(i64::MIN).is_finite());
                assert!(viewport.scale(X).ticks(100.0).1.count() <= 11);
            }
            viewport.frame(i64::MIN..i64::MAX);
            assert_eq!(viewport.time_ns(), whole);
        }
    }

    #[test]
    fn ticks_are_round_and_in_view() {
        let mut viewport = Viewport::new(0..1_000_000);
        viewport.place(12_345, 15_000);
        let (step_ns, ticks) = viewport.scale(X).ticks(200.0);
        assert_eq!(step_ns, 5_000);
        assert_eq!(ticks.collect::<Vec<_>>(), [15_000, 20_000, 25_000]);
    }

    #[test]
    fn a_growing_trace_moves_only_a_view_of_its_end() {
        let grown = |start_ns, length_ns| {
            let mut viewport = Viewport::new(0..100_000);
            viewport.place(start_ns, length_ns);
            viewport.set_extent(0..200_000);
            viewport.time_ns()
        };
        assert_eq!(grown(0, i64::MAX), -2_000..202_000);
        assert_eq!(grown(99_000, 10_000), 192_000..202_000);
        assert_eq!(grown(20_000, 10_000), 20_000..30_000);
    }
}
