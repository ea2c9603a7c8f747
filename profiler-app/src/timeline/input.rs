//! The keys and the pointer, as in Perfetto.

use allfold_trace::SpanId;
use egui::{
    CursorIcon, Key, Modifiers, PointerButton, Pos2, Rangef, Rect, Response, Role, Sense, Ui,
    WidgetInfo,
};

use crate::state::document::{Document, Selection};
use crate::state::layout::Content;
use crate::state::timeline::Areas;
use crate::style::theme::Palette;

/// While a key is held: factors of e, and widths of the view, in a second.
const ZOOM_RATE: f64 = 3.5;
const PAN_RATE: f64 = 1.0;
/// A tap moves as far as a hold of this many seconds, however short it was.
const TAP_SECONDS: f64 = 0.08;
/// How far from a thin span the pointer may be.
const SLACK_PX: f32 = 3.0;

pub(super) fn keys(ui: &Ui, document: &mut Document, areas: &Areas) {
    let scale = document.viewport.scale(areas.tracks.x_range());
    let (zoom, pan, pointer) = ui.input(|input| {
        let seconds = |key| {
            let tapped = input.events.iter().any(|event| {
                matches!(event, egui::Event::Key { key: k, pressed: true, repeat: false, .. } if *k == key)
            });
            match (tapped, input.key_down(key)) {
                _ if input.modifiers.command => 0.0,
                (true, _) => TAP_SECONDS,
                (_, true) => f64::from(input.stable_dt.min(0.1)),
                _ => 0.0,
            }
        };
        let (zoom, pan) = (seconds(Key::W) - seconds(Key::S), seconds(Key::D) - seconds(Key::A));
        (zoom, pan, input.pointer.hover_pos())
    });
    if zoom != 0.0 || pan != 0.0 {
        let pointer = pointer.filter(|at| areas.tracks.union(areas.ruler).contains(*at));
        let anchor = pointer.map_or(0.5, |at| scale.share(at.x));
        document.viewport.zoom((zoom * ZOOM_RATE).exp(), anchor);
        document.viewport.pan(pan * PAN_RATE);
        ui.ctx().request_repaint();
    }

    let pressed = |key| ui.input_mut(|input| input.consume_key(Modifiers::NONE, key));
    if pressed(Key::F) {
        document.frame_selection();
    }
    if pressed(Key::Num0) || pressed(Key::Home) {
        document.viewport = document.viewport.whole();
    }
    if pressed(Key::C) {
        document.critical_only ^= true;
    }
    if pressed(Key::E) {
        document.timeline.folds.toggle_all(&document.run.trace);
    }
    if pressed(Key::N) {
        document.colours_by_name ^= true;
    }
    if pressed(Key::M) {
        document.timeline.folds.shows_counters ^= true;
    }
    for (key, is_forward) in [(Key::J, false), (Key::K, true)] {
        if pressed(key) {
            document.next_step(is_forward);
        }
    }
    if pressed(Key::Escape) {
        document.unlimit();
        document.select(Selection::None);
        document.query.clear();
    }
    if let Selection::Span(id) = document.selection {
        let trace = document.trace();
        let span = trace.span(id);
        let neighbour = |step| {
            let row = &trace.track(span.track).rows[usize::from(span.row)];
            let at = row.spans().iter().position(|&other| other == id)?;
            row.spans().get(at.checked_add_signed(step)?).copied()
        };
        let next = match () {
            () if pressed(Key::Comma) => neighbour(-1),
            () if pressed(Key::Period) => neighbour(1),
            () if pressed(Key::OpenBracket) => {
                trace.causes(id).max_by_key(|&id| trace.span(id).end_ns)
            }
            () if pressed(Key::CloseBracket) => {
                trace.effects(id).min_by_key(|&id| trace.span(id).start_ns)
            }
            () => None,
        };
        if let Some(next) = next {
            document.go_to(next);
        }
    }
}

/// Handles the pointer, and returns the span under it.
pub(super) fn pointer(ui: &Ui, document: &mut Document, areas: &Areas) -> Option<SpanId> {
    minimap(ui, document, areas.minimap);
    let width = f64::from(areas.tracks.width().max(1.0));
    let response = canvas(ui, areas.ruler.union(areas.tracks), "Timeline");
    let scale = document.viewport.scale(areas.tracks.x_range());
    if ui.rect_contains_pointer(areas.body.union(areas.minimap)) {
        let (zoom, scroll, at) = ui.input(|input| {
            (
                input.zoom_delta(),
                input.smooth_scroll_delta(),
                input.pointer.hover_pos(),
            )
        });
        if zoom != 1.0 {
            document
                .viewport
                .zoom(zoom.into(), at.map_or(0.5, |at| scale.share(at.x)));
        }
        document.viewport.pan(-f64::from(scroll.x) / width);
        document.timeline.scroll -= scroll.y;
    }

    let (shift, origin) = ui.input(|input| (input.modifiers.shift, input.pointer.press_origin()));
    if response.drag_started_by(PointerButton::Primary) && !shift {
        document.timeline.anchor_ns = origin.map(|at| scale.ns(at.x));
    }
    // The pointer may have moved on within the frame in which it was released.
    let released_at = ui.input(|input| {
        input.events.iter().find_map(|event| match *event {
            egui::Event::PointerButton {
                pos,
                pressed: false,
                ..
            } => Some(pos),
            _ => None,
        })
    });
    match (
        document.timeline.anchor_ns,
        released_at.or(response.interact_pointer_pos()),
    ) {
        (Some(anchor_ns), Some(at)) => {
            let ns = scale.ns(areas.tracks.x_range().clamp(at.x));
            document.limit_to(anchor_ns.min(ns).max(0)..anchor_ns.max(ns).max(0), None);
        }
        _ if response.dragged() => {
            document
                .viewport
                .pan(-f64::from(response.drag_delta().x) / width);
            document.timeline.scroll -= response.drag_delta().y;
            ui.ctx().set_cursor_icon(CursorIcon::Grabbing);
        }
        _ => {}
    }
    if !response.dragged() {
        document.timeline.anchor_ns = None;
    }
    scroll_bar(ui, document, areas);

    let at = response.hover_pos().filter(|_| !response.dragged());
    let hovered = at.and_then(|at| span_at(document, areas, at));
    if response.clicked() {
        if hovered.is_none() {
            document.unlimit();
        }
        document.select(hovered.map_or(Selection::None, Selection::Span));
        // The inspector was drawn before the click was known.
        ui.ctx().request_repaint();
    }
    if response.double_clicked() && hovered.is_some() {
        document.frame_selection();
    }
    hovered
}

fn canvas(ui: &Ui, rect: Rect, name: &str) -> Response {
    let response = ui.interact(rect, ui.scope_id().with(name), Sense::CLICK | Sense::DRAG);
    response.widget_info(|| WidgetInfo::labeled(Role::Canvas, true, name));
    response
}

fn span_at(document: &Document, areas: &Areas, at: Pos2) -> Option<SpanId> {
    let (trace, timeline) = (document.trace(), &document.timeline);
    let scale = document.viewport.scale(areas.tracks.x_range());
    let (at_ns, slack_ns) = (scale.ns(at.x), scale.length_of(SLACK_PX));
    if areas.path.contains(at) {
        let path = &document.run.analysis.critical_path;
        let segments = path.segments_in(at_ns..at_ns.saturating_add(slack_ns));
        return segments.first().map(|segment| segment.span);
    }
    let y = at.y - areas.tracks.top() + timeline.scroll;
    let band = timeline.layout.bands_in(Rangef::point(y)).first();
    let band = band.filter(|_| areas.tracks.contains(at))?;
    match band.content {
        Content::Track { id, rows } => trace.span_at(
            &trace.track(id).rows[band.row_at(y).min(rows - 1)],
            at_ns,
            slack_ns,
        ),
        // A strip stands for the work beneath it, and a transfer is what one looks for there.
        Content::Header(group) => (trace.group(group).tracks.iter().map(|&id| trace.track(id)))
            .filter(|track| track.has_work)
            .flat_map(|track| track.rows.iter().take(8))
            .filter_map(|row| trace.span_at(row, at_ns, slack_ns / 3))
            .filter(|&id| trace.span(id).kind.is_work())
            .max_by_key(|&id| trace.span(id).kind),
        Content::Baseline(_) | Content::Counter(_) => None,
    }
}

/// A press or a drag moves the view. With everything in view, a click zooms in there.
fn minimap(ui: &Ui, document: &mut Document, rect: Rect) {
    let response = canvas(ui, rect, "Minimap").on_hover_cursor(CursorIcon::ResizeHorizontal);
    let whole = document.viewport.whole();
    let scale = whole.scale(rect.x_range());
    if let Some(at) = response.interact_pointer_pos() {
        if document.viewport == whole && response.clicked() {
            document.viewport.zoom(5.0, 0.5);
        }
        document.viewport.centre_on(scale.ns(at.x));
    }
}

fn scroll_bar(ui: &Ui, document: &mut Document, areas: &Areas) {
    let timeline = &mut document.timeline;
    let rail = areas.body.with_min_x(areas.tracks.right()).shrink(3.0);
    let hidden = timeline.layout.height - areas.tracks.height();
    if hidden <= 0.0 {
        timeline.scroll = 0.0;
        return;
    }
    let length = (rail.height() * areas.tracks.height() / timeline.layout.height).max(24.0);
    let travel = (rail.height() - length).max(1.0);
    let response = canvas(ui, rail.expand(3.0), "Scroll bar");
    timeline.scroll += response.drag_delta().y * hidden / travel;
    timeline.scroll = timeline.scroll.clamp(0.0, hidden);
    let top = rail.top() + travel * timeline.scroll / hidden;
    let palette = Palette::of(ui);
    let colour = if response.hovered() {
        palette.weak
    } else {
        palette.host
    };
    let thumb = Rect::from_x_y_ranges(rail.x_range(), top..=top + length);
    ui.painter().rect_filled(thumb, 3, colour);
}
