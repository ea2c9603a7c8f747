//! What stays above the tracks: the minimap, the ruler and the critical path.

use allfold_trace::units;
use egui::{Align2, Painter, Rangef, Rect, Stroke, StrokeKind, Ui, pos2};

use super::strips::Columns;
use super::{Quads, Scene};
use crate::style::text;
use crate::style::theme::{ink_on, regular};
use crate::style::widgets::fitted;

/// The minimap is the mean of so many ranks at most, evenly picked.
const MINIMAP_RANKS: usize = 8;

pub(super) fn paint(ui: &Ui, scene: &Scene<'_>) {
    let (areas, palette, painter) = (&scene.areas, scene.palette, ui.painter());
    let view = scene.scale.time_ns();
    let in_view = format!("{} in view", units::duration(view.end - view.start));
    for (area, name) in [
        (areas.minimap, "Whole run"),
        (areas.ruler, &in_view),
        (areas.path, "Critical path"),
    ] {
        let at = pos2(areas.body.left() + 16.0, area.center().y);
        painter.text(at, Align2::LEFT_CENTER, name, regular(11.5), palette.weak);
    }
    minimap(painter, scene);
    ruler(&ui.painter_at(areas.ruler), scene);
    critical_path(&ui.painter_at(areas.path), scene);
    painter.hline(
        areas.body.x_range(),
        areas.ruler.bottom() - 0.5,
        palette.hairline(),
    );
}

fn minimap(painter: &Painter, scene: &Scene<'_>) {
    let (rect, palette) = (scene.areas.minimap, scene.palette);
    let whole = scene.document.viewport.whole().scale(rect.x_range());
    let activities = &scene.run.analysis.activities;
    let picked = activities
        .iter()
        .step_by(activities.len().div_ceil(MINIMAP_RANKS).max(1));
    painter.rect_filled(rect, 4, palette.grid);
    let columns = Columns::new(picked, whole.time_ns(), rect.width());
    columns.paint(painter, rect.shrink2([0.0, 3.0].into()), palette, 0.7);
    if scene.scale.time_ns() == whole.time_ns() {
        return;
    }
    let window = Rect::from_x_y_ranges(whole.xs(&scene.scale.time_ns()), rect.y_range());
    let veil = palette.canvas.gamma_multiply(0.6);
    painter.rect_filled(rect.with_max_x(window.left()), 0, veil);
    painter.rect_filled(rect.with_min_x(window.right()), 0, veil);
    painter.rect_stroke(
        window.expand(0.5),
        3,
        Stroke::new(1.5, palette.accent),
        StrokeKind::Outside,
    );
}

fn ruler(painter: &Painter, scene: &Scene<'_>) {
    let (rect, palette) = (scene.areas.ruler, scene.palette);
    let (step_ns, ticks) = scene.scale.ticks(96.0);
    for ns in ticks {
        let x = painter.round_to_pixel_center(scene.scale.x(ns));
        let label = text::instant(ns, step_ns, scene.scale.time_ns().end);
        let label = painter.layout_no_wrap(label, regular(11.0), palette.weak);
        painter.vline(x, rect.top() + 5.0..=rect.bottom(), palette.hairline());
        if x + 5.0 + label.size().x <= rect.right() {
            painter.galley(pos2(x + 5.0, rect.top() + 4.0), label, palette.weak);
        }
        scene.painter.vline(
            x,
            scene.areas.tracks.y_range(),
            Stroke::new(1.0, palette.grid),
        );
    }
}

fn critical_path(painter: &Painter, scene: &Scene<'_>) {
    let (rect, scale, trace) = (scene.areas.path, scene.scale, &scene.run.trace);
    let path = &scene.run.analysis.critical_path;
    let (Some(first), Some(last)) = (path.segments.first(), path.segments.last()) else {
        return;
    };
    let thread = Stroke::new(1.0, scene.palette.relay);
    painter.hline(
        scale.xs(&(first.start_ns..last.end_ns)),
        rect.center().y,
        thread,
    );
    let y = rect.y_range().shrink(4.0);
    let (mut quads, mut labels) = (Quads::default(), Vec::new());
    for segment in scene.path_segments(1.5) {
        let x = scale
            .xs(&(segment.start_ns..segment.end_ns))
            .intersection(rect.x_range());
        let (left, right) = (x.min.round(), x.max.round().max(x.min.round() + 1.0));
        let gap = if right - left >= 4.0 { 1.0 } else { 0.0 };
        let block = Rect::from_x_y_ranges(Rangef::new(left, right - gap), y);
        let colour = scene.palette.part(segment.part);
        quads.add(block, colour);
        if block.width() >= 44.0 {
            labels.push((segment.span, block, colour));
        }
    }
    quads.paint(painter);
    for (id, block, colour) in labels {
        let group = &trace.group(trace.group_of(id)).name;
        let label = match block.width() {
            ..100.0 => group.clone(),
            _ => format!("{group} · {}", text::shortened(trace.name(id), 80)),
        };
        let at = (
            pos2(block.left() + 5.0, block.center().y),
            Align2::LEFT_CENTER,
        );
        fitted(
            painter,
            at,
            block.width() - 8.0,
            &label,
            (regular(11.0), ink_on(colour)),
        );
    }
}
