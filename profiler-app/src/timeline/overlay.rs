//! What is drawn over the spans: who waited for whom, the selection and its dependencies.

use std::fmt::Debug;
use std::hash::Hash;
use std::ops::Range;

use allfold_trace::{Collective, Intervals, SpanId, units};
use egui::epaint::CubicBezierShape;
use egui::{
    Align2, Color32, Painter, PopupAnchor, Pos2, Rect, Shape, Stroke, StrokeKind, Tooltip, Ui,
    pos2, vec2,
};

use super::Scene;
use crate::state::document::Selection;
use crate::style::span::tooltip;
use crate::style::theme::{ink_on, strong};

/// More of any of these would be a smear, and would make a frame cost what the trace is long.
const MOST_ARROWS: usize = 48;

const MOST_MATCHES: usize = 400;
const MOST_COLLECTIVES: usize = 4096;
/// A shorter wait is not marked.
const WAIT_FROM_PX: f32 = 14.0;

pub(super) fn paint(ui: &Ui, scene: &Scene<'_>, hovered: Option<SpanId>) {
    let (document, palette, trace) = (scene.document, scene.palette, &scene.run.trace);
    match document.matches() {
        Some(_) => outline_matches(scene, document.fresh_matches().map_or(&[], |it| &it.spans)),
        None if document.critical_only => critical_path(scene),
        None => waits(scene),
    }
    super::ongoing::paint(scene);
    if let Some(focus) = &document.focus {
        range(ui, scene, &focus.time_ns, focus.step.is_none());
    }
    // A strip shows work, so work is all that it can stand in for.
    let is_drawn =
        |id| document.timeline.layout.row_y(trace, id).is_some() || trace.span(id).kind.is_work();
    for &id in document.related.iter().filter(|&&id| is_drawn(id)) {
        outline(
            scene,
            id,
            Stroke::new(1.0, palette.text.gamma_multiply(0.7)),
        );
    }
    match &document.selection {
        Selection::None | Selection::Range(_) => {}
        &Selection::Span(id) => {
            outline(scene, id, Stroke::new(2.0, palette.text));
            let causes = trace.causes(id).take(MOST_ARROWS).map(|cause| (cause, id));
            let effects = trace
                .effects(id)
                .take(MOST_ARROWS)
                .map(|effect| (id, effect));
            for (from, to) in causes.chain(effects) {
                outline(
                    scene,
                    if from == id { to } else { from },
                    Stroke::new(1.0, palette.weak),
                );
                let (from, to) = (scene.span_rect(from), scene.span_rect(to));
                // A call lasts until its effects are done, so its arrow leaves from its start.
                let leaves = if from.right() > to.left() + 1.0 {
                    from.left_center()
                } else {
                    from.right_center()
                };
                arrow(&scene.painter, leaves, to.left_center(), palette.text);
            }
        }
    }
    if let Some(id) = hovered {
        outline(scene, id, Stroke::new(1.0, palette.text));
        tooltip_at_pointer(ui, id, |ui| tooltip(ui, scene.run, id));
    }
}

pub(super) fn tooltip_at_pointer(ui: &Ui, of: impl Hash + Debug, content: impl FnOnce(&mut Ui)) {
    let id = ui.scope_id().with(("tooltip", of));
    Tooltip::always_open(ui.ctx().clone(), ui.layer_id(), id, PopupAnchor::Pointer)
        .gap(14.0)
        .show(content);
}

fn outline(scene: &Scene<'_>, id: SpanId, stroke: Stroke) {
    let rect = scene
        .span_rect(id)
        .intersect(scene.areas.tracks.expand(8.0));
    if !rect.is_negative() {
        let rect = rect.with_max_x(rect.right().max(rect.left() + 1.0));
        scene
            .painter
            .rect_stroke(rect, 2, stroke, StrokeKind::Outside);
    }
}

/// A rare match would otherwise be lost in a run of its neighbours, or in a folded group.
fn outline_matches(scene: &Scene<'_>, matches: &[SpanId]) {
    let view = scene.scale.time_ns();
    let before = |ns| matches.partition_point(|&id| scene.run.trace.span(id).start_ns < ns);
    let shown = matches
        .get(before(view.start)..before(view.end))
        .unwrap_or_default();
    if shown.len() <= MOST_MATCHES {
        for &id in shown {
            outline(scene, id, Stroke::new(1.0, scene.palette.accent));
        }
    }
}

fn arrow(painter: &Painter, from: Pos2, to: Pos2, colour: Color32) {
    let bend = vec2(((to.x - from.x).abs() / 2.0).clamp(18.0, 80.0), 0.0);
    let neck = to - vec2(5.0, 0.0);
    let points = [from, from + bend, neck - bend, neck];
    let stroke = Stroke::new(1.2, colour);
    painter.add(CubicBezierShape::from_points_stroke(
        points,
        false,
        Color32::TRANSPARENT,
        stroke,
    ));
    painter.circle_filled(from, 2.0, colour);
    let head = vec![to, to + vec2(-7.0, 3.5), to + vec2(-7.0, -3.5)];
    painter.add(Shape::convex_polygon(head, colour, Stroke::NONE));
}

/// One line through the spans of the path, from rank to rank.
fn critical_path(scene: &Scene<'_>) {
    let stroke = Stroke::new(1.5, scene.palette.text);
    let mut last = None;
    for segment in scene.path_segments(3.0) {
        let y = scene.span_rect(segment.span).bottom();
        let [from, to] = [segment.start_ns, segment.end_ns].map(|ns| pos2(scene.scale.x(ns), y));
        if let Some(last) = last.replace(to) {
            let stroke = if last.y == y {
                stroke
            } else {
                Stroke::new(1.0, scene.palette.weak)
            };
            scene.painter.line_segment([last, from], stroke);
        }
        scene.painter.line_segment([from, to], stroke);
    }
}

fn waits(scene: &Scene<'_>) {
    let (collectives, view) = (&scene.run.analysis.collectives, scene.scale.time_ns());
    let begun = &collectives[..collectives.partition_point(|c| c.time_ns.start < view.end)];
    let least_ns = scene.scale.length_of(WAIT_FROM_PX);
    let latest = &begun[begun.len().saturating_sub(MOST_COLLECTIVES)..];
    let selected = match scene.document.selection {
        Selection::Span(id) => scene.run.collective_of(id),
        _ => None,
    };
    let is_long = |c: &&Collective| c.late_ns >= least_ns && c.time_ns.end > view.start;
    let mut longest: Vec<_> = latest.iter().filter(is_long).collect();
    longest.sort_by_key(|collective| std::cmp::Reverse(collective.late_ns));
    // Collectives that are pending together wait through the same time, and one mark says so.
    let mut marked = Vec::<Range<i64>>::new();
    for collective in selected.filter(is_long).into_iter().chain(longest) {
        if let Some(time_ns) = collective.wait_ns(&scene.run.trace)
            && marked
                .iter()
                .all(|other| other.end <= time_ns.start || time_ns.end <= other.start)
        {
            marked.push(time_ns.clone());
            wait(scene, collective, time_ns);
        }
    }
}

/// Underlines the strips of the ranks that waited, and flags the one for which they did.
fn wait(scene: &Scene<'_>, collective: &Collective, time_ns: Range<i64>) {
    let (trace, painter, colour) = (&scene.run.trace, &scene.painter, scene.palette.waiting);
    let Some(late) = collective.late.map(|id| trace.group_of(id)) else {
        return;
    };
    let layout = &scene.document.timeline.layout;
    let x = scene.scale.xs(&time_ns);
    let strip = |group| Rect::from_x_y_ranges(x, scene.on_screen(layout.strip_y(group)));
    let culprit = &trace.group(late).name;
    for &id in &collective.spans {
        let (group, start_ns) = (
            trace.group_of(id),
            trace.span(id).start_ns.max(time_ns.start),
        );
        let rect = strip(group).with_min_x(scene.scale.x(start_ns));
        if group == late || rect.width() < 2.0 || !rect.intersects(scene.areas.tracks) {
            continue;
        }
        let line = rect
            .with_min_y(rect.bottom() + 1.0)
            .with_max_y(rect.bottom() + 4.0);
        painter.rect_filled(line, 1, colour);
        // The words go only where they hide none of the rank's own work.
        let text = format!("waiting for {culprit}");
        let room = rect.with_min_x(rect.right() - 7.0 * text.len() as f32);
        let beneath_ns = scene.scale.ns(room.left())..time_ns.end;
        let share = |of: &Intervals| of.coverage(beneath_ns.clone(), 1)[0];
        if room.left() >= rect.left()
            && let Some(activity) = scene.run.analysis.activity(group)
            && share(&activity.overlap.compute) < 0.1
            && !(0.01..0.8).contains(&share(&activity.overlap.exposed))
        {
            let is_exposed = share(&activity.overlap.exposed) > 0.5;
            let ink = if is_exposed {
                ink_on(scene.palette.exposed)
            } else {
                colour
            };
            let at = rect.right_center() - vec2(6.0, 0.0);
            painter.text(at, Align2::RIGHT_CENTER, text, strong(11.0), ink);
        }
    }
    let rect = strip(late);
    if x.span() >= 56.0 && x.max - scene.areas.tracks.left() >= 84.0 {
        painter.vline(
            x.max,
            scene.areas.tracks.y_range(),
            Stroke::new(1.0, colour.gamma_multiply(0.7)),
        );
        let text = format!("{} late", units::duration(collective.late_ns));
        tag(
            painter,
            (rect.right_center(), Align2::RIGHT_CENTER),
            text,
            colour,
        );
    } else {
        painter.vline(x.max, rect.y_range().expand(3.0), Stroke::new(2.0, colour));
    }
}

/// A step mostly fills the view, so only the ruler is tinted for it.
fn range(ui: &Ui, scene: &Scene<'_>, time_ns: &Range<i64>, is_dragged: bool) {
    let (area, accent) = (
        scene.areas.ruler.union(scene.areas.tracks),
        scene.palette.accent,
    );
    let painter = ui.painter_at(area);
    let x = scene.scale.xs(time_ns);
    let tinted = if is_dragged { area } else { scene.areas.ruler };
    painter.rect_filled(
        Rect::from_x_y_ranges(x, tinted.y_range()),
        0,
        accent.gamma_multiply(0.13),
    );
    for edge in [x.min, x.max] {
        painter.vline(edge, area.y_range(), Stroke::new(1.0, accent));
    }
    if x.intersects(area.x_range()) {
        let at = pos2(
            x.intersection(area.x_range()).center(),
            scene.areas.ruler.center().y,
        );
        tag(
            &painter,
            (at, Align2::CENTER_CENTER),
            units::duration(time_ns.end - time_ns.start),
            accent,
        );
    }
}

pub(super) fn tag(painter: &Painter, (at, anchor): (Pos2, Align2), text: String, fill: Color32) {
    let galley = painter.layout_no_wrap(text, strong(11.0), ink_on(fill));
    let rect = anchor.anchor_size(at, vec2(galley.size().x + 12.0, 18.0));
    painter.rect_filled(rect, 4, fill);
    painter.galley(rect.center() - galley.size() / 2.0, galley, fill);
}
