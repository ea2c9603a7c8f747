//! A counter's track: the most that it reached in each column.

use allfold_trace::{Counter, units};
use egui::{Rangef, Rect, Ui};

use super::{Quads, Scene};
use crate::state::layout::Band;
use crate::style::text;

const COLUMN_PX: f32 = 2.0;

pub(super) fn worded(counter: &Counter, value: f64) -> String {
    match value {
        _ if counter.is_bytes && value >= 0.0 => units::bytes(value as u64),
        _ if value.fract() == 0.0 && value >= 0.0 => text::count(value as u64),
        _ => format!("{value:.2}"),
    }
}

pub(super) fn paint(ui: &Ui, scene: &Scene<'_>, band: &Band, counter: &Counter) {
    let rect = Rect::from_x_y_ranges(
        scene.areas.tracks.x_range(),
        scene.on_screen(band.y.shrink(3.0)),
    );
    let bins = (rect.width() / COLUMN_PX).max(1.0) as usize;
    let peaks = counter.peaks(scene.scale.time_ns(), bins);
    let (width, peak) = (rect.width() / bins as f32, counter.peak() as f32);
    let (palette, end_x) = (scene.palette, scene.scale.x(scene.run.trace.time_ns().end));
    let (mut areas, mut lines) = (Quads::default(), Quads::default());
    for (column, &value) in peaks.iter().enumerate().filter(|it| *it.1 > 0.0) {
        let [left, right] = [column, column + 1].map(|edge| rect.left() + edge as f32 * width);
        let x = Rangef::new(left.min(end_x), right.min(end_x));
        let top = rect.bottom() - (value / peak * rect.height()).ceil();
        areas.add(
            Rect::from_x_y_ranges(x, top..=rect.bottom()),
            palette.faded(palette.accent, 0.16),
        );
        lines.add(
            Rect::from_x_y_ranges(x, top..=top + 1.0),
            palette.faded(palette.accent, 0.75),
        );
    }
    areas.paint(&scene.painter);
    lines.paint(&scene.painter);

    let pointer = ui.input(|input| input.pointer.hover_pos());
    if let Some(at) =
        pointer.filter(|_| ui.rect_contains_pointer(rect.intersect(scene.areas.tracks)))
        && let Some(value) = counter.at(scene.scale.ns(at.x))
    {
        let words = format!("{}: {}", counter.name, worded(counter, value));
        super::overlay::tooltip_at_pointer(ui, "counter", |ui| _ = ui.label(words));
    }
}
