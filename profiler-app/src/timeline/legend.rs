//! The line beneath the tracks: what the colours mean, and the switches of the view.

use allfold_trace::Kind;
use egui::{Align, Button, Layout, Rect, RichText, Ui, UiBuilder, vec2};

use crate::state::document::Document;
use crate::style::theme::{Palette, regular};
use crate::style::widgets::key;

/// So many keys are of spans, and the rest are of the strips.
const KINDS: usize = 4;

pub(super) fn show(ui: &mut Ui, document: &mut Document, rect: Rect) {
    let palette = Palette::of(ui);
    ui.painter()
        .hline(rect.x_range(), rect.top() + 0.5, palette.hairline());
    let area = UiBuilder::new().max_rect(rect.shrink2(vec2(16.0, 0.0)));
    let ui = &mut ui.new_child(area.layout(Layout::right_to_left(Align::Center)));
    ui.spacing_mut().button_padding = vec2(8.0, 2.0);
    let mut switch = |is_on, text: &str, keys: &str| {
        let button = Button::selectable(is_on, RichText::new(text).font(regular(11.5)));
        ui.add(button)
            .on_hover_text(format!("Key: {keys}"))
            .clicked()
    };
    if switch(false, "Fit all", "0") {
        document.viewport = document.viewport.whole();
    }
    let (folds, trace) = (&mut document.timeline.folds, &document.run.trace);
    if switch(
        false,
        if folds.all_open(trace) {
            "Collapse all"
        } else {
            "Expand all"
        },
        "E",
    ) {
        folds.toggle_all(trace);
    }
    if !document.run.counters.is_empty() && switch(folds.shows_counters, "Counters", "M") {
        folds.shows_counters ^= true;
    }
    if switch(document.colours_by_name, "Colour by name", "N") {
        document.colours_by_name ^= true;
    }
    if switch(document.critical_only, "Highlight critical path", "C") {
        document.critical_only ^= true;
    }
    ui.with_layout(Layout::left_to_right(Align::Center), |ui| {
        ui.shrink_clip_rect(ui.available_rect_before_wrap());
        for (colour, name, meaning) in [
            (
                palette.kind(Kind::Compute),
                "compute",
                "Your own kernels and scopes",
            ),
            (palette.kind(Kind::Copy), "copy", "Transfers"),
            (palette.kind(Kind::Comm), "comm", "A collective's kernels"),
            (
                palette.kind(Kind::Call),
                "call",
                "Calls, batches and launches on the host",
            ),
            (
                palette.hidden,
                "hidden",
                "Copies or comm while the rank computes",
            ),
            (
                palette.exposed,
                "exposed",
                "Copies or comm while it does not",
            ),
            (
                palette.waiting,
                "waiting",
                "In a collective that a late rank has yet to join",
            ),
        ]
        .into_iter()
        .skip(if document.colours_by_name { KINDS } else { 0 })
        {
            if name == "hidden" && !document.colours_by_name {
                ui.add_space(16.0);
            }
            key(ui, colour, name).on_hover_text(meaning);
        }
    });
}
