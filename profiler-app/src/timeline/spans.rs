//! The spans of one track.

use allfold_trace::{Block, Kind, SpanId, TrackId};
use egui::{Color32, Rect, pos2};

use super::{Quads, Scene};
use crate::state::layout::Band;
use crate::style::theme::{ink_on, name_colour, regular};
use crate::style::{span, text};

/// Spans that together are narrower than this are drawn as one.
const RESOLUTION_PX: f32 = 3.0;
/// From this width a span stands apart from its neighbours.
const GAP_FROM_PX: f32 = 4.0;
const LABEL_FROM_PX: f32 = 44.0;
/// A little above the mean width of a character in a label.
const CHARACTER_PX: f32 = 6.2;
const DIMMED: f32 = 0.2;

pub(super) fn paint(scene: &Scene<'_>, band: &Band, id: TrackId, rows: usize) {
    let (trace, scale) = (&scene.run.trace, scene.scale);
    let visible = scene.document.timeline.visible_y(&scene.areas);
    let (mut quads, mut labels) = (Quads::default(), Vec::new());
    for index in band.row_at(visible.min)..rows.min(band.row_at(visible.max) + 1) {
        let y = scene.on_screen(band.row_y(index));
        let row = &trace.track(id).rows[index];
        trace.blocks(
            row,
            scale.time_ns(),
            scale.length_of(RESOLUTION_PX),
            |block| {
                let (left, right) = (
                    scene.snapped_x(block.start_ns),
                    scene.snapped_x(block.end_ns),
                );
                let gap = if right - left >= GAP_FROM_PX {
                    1.0
                } else {
                    0.0
                };
                let rect = Rect::from_x_y_ranges(left..=(right - gap).max(left + 1.0), y);
                let fill = fill(scene, &block);
                quads.add(rect, fill);
                if rect.width() >= LABEL_FROM_PX {
                    labels.push((block.span, rect, fill, fill != colour(scene, &block)));
                }
            },
        );
    }
    quads.paint(&scene.painter);
    for (id, rect, fill, is_dimmed) in labels {
        label(scene, id, rect, fill, is_dimmed);
    }
}

fn colour(scene: &Scene<'_>, block: &Block) -> Color32 {
    match scene.document.colours_by_name {
        true => name_colour(scene.run.name_hash(block.name_id)),
        false => scene.palette.kind(block.kind),
    }
}

fn fill(scene: &Scene<'_>, block: &Block) -> Color32 {
    let colour = colour(scene, block);
    let document = scene.document;
    let is_wanted = match document.matches() {
        Some(matches) => matches.contains(scene.run.trace.span(block.span)),
        None => !document.critical_only || scene.run.analysis.critical_path.contains(block.span),
    };
    if !is_wanted {
        scene.palette.faded(colour, DIMMED)
    } else if block.busy_ns < (block.end_ns - block.start_ns) / 2 {
        // A run that is mostly gaps should not look as busy as a solid one.
        scene.palette.faded(colour, 0.65)
    } else {
        colour
    }
}

fn label(scene: &Scene<'_>, id: SpanId, rect: Rect, fill: Color32, is_dimmed: bool) {
    let trace = &scene.run.trace;
    let kind = trace.span(id).kind;
    let left = rect.left().max(scene.areas.tracks.left()) + 5.0;
    let chars = (((rect.right() - left - 6.0) / CHARACTER_PX) as usize).min(120);
    let text = match kind {
        _ if trace.is_open(id) => {
            let words = format!("{}  ·  {}", trace.title(id), span::length(trace, id));
            text::shortened(&words, chars).into_owned()
        }
        Kind::Relay => text::shortened("handover", chars).into_owned(),
        Kind::Call => text::shortened(&trace.title(id), chars).into_owned(),
        _ => text::shortened(trace.name(id), chars).into_owned(),
    };
    let ink = if is_dimmed {
        scene.palette.faded(scene.palette.weak, 0.7)
    } else {
        ink_on(fill)
    };
    let galley = scene.painter.layout_no_wrap(text, regular(11.0), ink);
    let at = pos2(left, rect.center().y - galley.size().y / 2.0);
    // Each clip rectangle is a draw call, so only the rare label of wide letters gets its own.
    match left + galley.size().x > rect.right() {
        true => scene.painter.with_clip_rect(rect).galley(at, galley, ink),
        false => scene.painter.galley(at, galley, ink),
    }
}
