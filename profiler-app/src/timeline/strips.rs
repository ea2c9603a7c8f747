//! Overlap strips. Compute hangs from the top, a hidden transfer lies beneath it, and an exposed
//! one takes the whole height, so the shape says what the colours do.

use std::ops::Range;

use allfold_trace::{Activity, Intervals};
use egui::{Color32, Painter, Rangef, Rect};

use super::{Quads, Scene};
use crate::style::theme::Palette;

/// The width of a column, each of which costs a search of the intervals.
const COLUMN_PX: f32 = 2.0;
/// With this much width for each interval, they are drawn one by one.
const EXACT_FROM_PX: f32 = 8.0;

/// The shares of each column that are compute, hidden and exposed.
pub(super) struct Columns([Vec<f32>; 3]);

impl Columns {
    /// The mean of several ranks.
    pub(super) fn new<'a>(
        activities: impl Iterator<Item = &'a Activity> + Clone,
        time_ns: Range<i64>,
        width: f32,
    ) -> Self {
        let bins = (width / COLUMN_PX).max(1.0) as usize;
        let weight = 1.0 / activities.clone().count() as f32;
        let mean = |of: fn(&Activity) -> &Intervals| {
            let mut mean = vec![0.0; bins];
            for activity in activities.clone() {
                let shares = of(activity).coverage(time_ns.clone(), bins);
                mean.iter_mut()
                    .zip(shares)
                    .for_each(|(mean, share)| *mean += share * weight);
            }
            mean
        };
        Self([
            mean(|activity| &activity.overlap.compute),
            mean(|activity| &activity.overlap.hidden),
            mean(|activity| &activity.overlap.exposed),
        ])
    }

    pub(super) fn paint(&self, painter: &Painter, rect: Rect, palette: &Palette, strength: f32) {
        let [compute, hidden, exposed] = &self.0;
        let width = rect.width() / compute.len() as f32;
        let mut quads = Quads::default();
        let mut layer = |colour: Color32, y: &dyn Fn(usize) -> Rangef| {
            let colour = palette.faded(colour, strength);
            for column in 0..compute.len() {
                let x = [column, column + 1].map(|edge| rect.left() + edge as f32 * width);
                let y = y(column);
                if y.span() > 0.0 {
                    quads.add(Rect::from_x_y_ranges(x[0]..=x[1], y), colour);
                }
            }
        };
        // Rounded up, so that a little never looks like nothing.
        let tall = |share: f32| (share * rect.height() - 0.01).ceil().max(0.0);
        let (top, bottom) = (rect.top(), rect.bottom());
        layer(palette.compute, &|at| {
            Rangef::new(top, top + tall(compute[at] / 2.0))
        });
        layer(palette.hidden, &|at| {
            let floor = bottom - tall(exposed[at]);
            Rangef::new((floor - tall(hidden[at] / 2.0)).max(top), floor)
        });
        layer(palette.exposed, &|at| {
            Rangef::new(bottom - tall(exposed[at]), bottom)
        });
        quads.paint(painter);
    }
}

pub(super) fn paint(
    scene: &Scene<'_>,
    y: Rangef,
    activity: &Activity,
    shift_ns: i64,
    strength: f32,
) {
    let rect = Rect::from_x_y_ranges(scene.areas.tracks.x_range(), scene.on_screen(y));
    let view = scene.scale.time_ns();
    let time_ns = view.start.saturating_sub(shift_ns)..view.end.saturating_sub(shift_ns);
    let is_muted = scene.document.critical_only || scene.document.matches().is_some();
    let strength = if is_muted { strength * 0.35 } else { strength };
    let overlap = &activity.overlap;
    let layers = [
        (
            &overlap.compute,
            scene.palette.compute,
            Rangef::new(rect.top(), rect.center().y),
        ),
        (
            &overlap.hidden,
            scene.palette.hidden,
            Rangef::new(rect.center().y, rect.bottom()),
        ),
        (&overlap.exposed, scene.palette.exposed, rect.y_range()),
    ];
    let in_view: usize = layers
        .iter()
        .map(|layer| layer.0.within(time_ns.clone()).len())
        .sum();
    if in_view as f32 * EXACT_FROM_PX > rect.width() {
        let columns = Columns::new(std::iter::once(activity), time_ns, rect.width());
        return columns.paint(&scene.painter, rect, scene.palette, strength);
    }
    let mut quads = Quads::default();
    for (intervals, colour, y) in layers {
        let colour = scene.palette.faded(colour, strength);
        for interval in intervals.within(time_ns.clone()) {
            let [left, right] = [interval.start, interval.end]
                .map(|ns| scene.snapped_x(ns.saturating_add(shift_ns)));
            quads.add(
                Rect::from_x_y_ranges(left..=right.max(left + 1.0), y),
                colour,
            );
        }
    }
    quads.paint(&scene.painter);
}
