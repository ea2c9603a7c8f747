//! The names at the left of the tracks, which fold and unfold them.

use allfold_trace::{Activity, Counter, GroupId, TrackId};
use egui::{Align2, Painter, Rect, Sense, Ui, pos2, vec2};

use super::Scene;
use crate::state::layout::{Band, Content, folded_rows};
use crate::style::text;
use crate::style::theme::{regular, strong};
use crate::style::widgets::{as_button, chevron, fitted};

/// Paints the bands' names and backgrounds, and returns the one that was clicked.
pub(super) fn show(ui: &Ui, scene: &Scene<'_>, bands: &[Band]) -> Option<Content> {
    let (areas, palette) = (&scene.areas, scene.palette);
    let painter = ui.painter_at(areas.body);
    let mut clicked = None;
    for band in bands {
        let whole = Rect::from_x_y_ranges(areas.body.x_range(), scene.on_screen(band.y));
        let rect = whole.with_max_x(areas.tracks.left());
        if matches!(band.content, Content::Header(_) | Content::Baseline(_)) {
            painter.rect_filled(whole.with_max_x(areas.tracks.right()), 0, palette.panel);
        }
        let was_clicked = match band.content {
            Content::Header(id) => {
                painter.hline(whole.x_range(), whole.top() + 0.5, palette.hairline());
                header(ui, &painter, scene, rect, id)
            }
            Content::Track { id, rows } => track(ui, &painter, scene, rect, id, rows),
            Content::Counter(index) => {
                counter(&painter, scene, rect, &scene.run.counters[index]);
                false
            }
            Content::Baseline(id) => {
                let rect = rect.translate(vec2(0.0, -3.0));
                let at = rect.left_center() + vec2(30.0, 0.0);
                painter.text(
                    at,
                    Align2::LEFT_CENTER,
                    "baseline",
                    regular(11.5),
                    palette.weak,
                );
                hidden_share(
                    &painter,
                    scene,
                    rect,
                    scene.baseline_of(id).map(|found| found.0),
                );
                false
            }
        };
        clicked = clicked.or(was_clicked.then_some(band.content));
    }
    clicked
}

fn header(ui: &Ui, painter: &Painter, scene: &Scene<'_>, rect: Rect, id: GroupId) -> bool {
    let (group, palette) = (scene.run.trace.group(id), scene.palette);
    let response = ui.interact(
        rect.intersect(scene.areas.body),
        ui.scope_id().with(("group", id)),
        Sense::CLICK,
    );
    let mut response = as_button(response, &group.name);
    if !group.detail.is_empty() {
        response = response.on_hover_text(text::shortened(&group.detail, 300));
    }
    let is_open = scene.document.timeline.folds.is_open(group);
    let colour = if response.hovered() {
        palette.text
    } else {
        palette.weak
    };
    chevron(
        painter,
        rect.left_center() + vec2(19.0, 0.0),
        is_open,
        colour,
    );
    let right = hidden_share(painter, scene, rect, scene.run.analysis.activity(id));
    let at = rect.left_center() + vec2(30.0, 0.0);
    let style = (strong(12.5), palette.text);
    fitted(
        painter,
        (at, Align2::LEFT_CENTER),
        right - at.x - 6.0,
        &group.name,
        style,
    );
    response.clicked()
}

/// Writes how much of a rank's transfers its compute hid, if it has both. Returns where the text
/// begins.
fn hidden_share(
    painter: &Painter,
    scene: &Scene<'_>,
    rect: Rect,
    activity: Option<&Activity>,
) -> f32 {
    let at = rect.right_center() - vec2(10.0, 0.0);
    let Some(summary) = activity
        .filter(|it| it.summary.compute_ns > 0 && it.hidden_share().is_some())
        .map(|it| &it.summary)
    else {
        return at.x;
    };
    let share = text::percent(summary.hidden_ns, summary.hidden_ns + summary.exposed_ns);
    let text = format!("{share} hidden");
    painter
        .text(
            at,
            Align2::RIGHT_CENTER,
            text,
            regular(11.0),
            scene.palette.weak,
        )
        .left()
}

/// Its name, and its peak, which is the top of its track.
fn counter(painter: &Painter, scene: &Scene<'_>, rect: Rect, counter: &Counter) {
    let (at, weak) = (rect.right_center() - vec2(10.0, 0.0), scene.palette.weak);
    let peak = super::counters::worded(counter, counter.peak());
    let peak = painter.text(at, Align2::RIGHT_CENTER, peak, regular(11.0), weak);
    let at = rect.left_center() + vec2(30.0, 0.0);
    let (width, style) = (peak.left() - at.x - 6.0, (regular(11.5), weak));
    fitted(
        painter,
        (at, Align2::LEFT_CENTER),
        width,
        &counter.name,
        style,
    );
}

fn track(
    ui: &Ui,
    painter: &Painter,
    scene: &Scene<'_>,
    rect: Rect,
    id: TrackId,
    rows: usize,
) -> bool {
    let (track, weak) = (scene.run.trace.track(id), scene.palette.weak);
    // The name of a deep track stays in view for as long as any of the track does.
    let middle = (rect.top().max(scene.areas.body.top()) + 10.5).min(rect.bottom() - 10.5);
    let at = (pos2(rect.left() + 30.0, middle), Align2::LEFT_CENTER);
    let can_fold = track.rows.len() > folded_rows(&scene.run.trace, id);
    let width = rect.width() - if can_fold { 84.0 } else { 38.0 };
    // The file has the executor's own word for it.
    let name = if track.name == "relays" {
        "handovers"
    } else {
        &track.name
    };
    fitted(painter, at, width, name, (regular(11.5), weak));
    if !can_fold {
        return false;
    }
    let more = track.rows.len() - rows;
    chevron(painter, pos2(rect.right() - 14.0, middle), more == 0, weak);
    if more > 0 {
        let at = pos2(rect.right() - 22.0, middle);
        painter.text(
            at,
            Align2::RIGHT_CENTER,
            format!("+{more}"),
            regular(11.0),
            weak,
        );
    }
    let response = ui.interact(
        rect.intersect(scene.areas.body),
        ui.scope_id().with(("track", id)),
        Sense::CLICK,
    );
    as_button(response, &track.name).clicked()
}
