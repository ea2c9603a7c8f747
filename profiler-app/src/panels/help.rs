//! The sheet of keys and gestures.

use egui::{Align2, Frame, Modal, RichText, Sense, StrokeKind, Ui, vec2};

use crate::style::theme::{Palette, regular, strong};
use crate::style::widgets;

type Section = (
    &'static str,
    &'static [(&'static [&'static str], &'static str)],
);

const COLUMNS: [[Section; 2]; 2] = [
    [
        (
            "Move",
            &[
                (&["W", "S"], "Zoom in and out"),
                (&["A", "D"], "Pan left and right"),
                (&["Ctrl", "wheel"], "Zoom at the pointer"),
                (&["Shift", "drag"], "Pan"),
                (&["F"], "Fit the selection"),
                (&["0"], "Fit everything"),
            ],
        ),
        (
            "View",
            &[
                (&["C"], "Highlight the critical path"),
                (&["E"], "Expand or collapse all"),
                (&["N"], "Colour by name or by kind"),
                (&["M"], "Show or hide the counters"),
                (&["T"], "Light or dark"),
                (&["?"], "This sheet"),
            ],
        ),
    ],
    [
        (
            "Select",
            &[
                (&["click"], "A span and its dependencies"),
                (&["drag"], "Limit the tables to a range"),
                (&["J", "K"], "Previous and next step"),
                (&[",", "."], "Previous and next in the row"),
                (&["[", "]"], "What it waited for, and led to"),
                (&["double click"], "Select and fit"),
                (&["Esc"], "Clear selection, limit and search"),
            ],
        ),
        (
            "Find",
            &[
                (&["/"], "Search by name or regex"),
                (&["Enter"], "Next match"),
                (&["Shift", "Enter"], "Previous match"),
                (&["Ctrl", "O"], "Open files"),
            ],
        ),
    ],
];

/// Returns whether it stays open.
pub(crate) fn show(ui: &Ui) -> bool {
    let frame = Frame::popup(ui.style()).inner_margin(24).corner_radius(12);
    let modal = Modal::new(ui.scope_id().with("help"))
        .frame(frame)
        .show(ui.ctx(), |ui| {
            ui.set_width(640.0);
            ui.label(RichText::new("Keys and gestures").font(strong(18.0)));
            ui.columns(COLUMNS.len(), |columns| {
                for (ui, sections) in columns.iter_mut().zip(COLUMNS) {
                    for (title, lines) in sections {
                        ui.add_space(12.0);
                        widgets::caption(ui, title);
                        lines
                            .iter()
                            .for_each(|(keys, effect)| line(ui, keys, effect));
                    }
                }
            });
        });
    !modal.should_close()
}

fn line(ui: &mut Ui, keys: &[&str], effect: &str) {
    let (rect, _) = ui.allocate_exact_size(vec2(ui.available_width(), 21.0), Sense::hover());
    let (palette, painter) = (Palette::of(ui), ui.painter());
    let mut at = rect.left_center();
    for &key in keys {
        let galley = painter.layout_no_wrap(key.to_owned(), strong(11.0), palette.text);
        let cap =
            Align2::LEFT_CENTER.anchor_size(at, vec2((galley.size().x + 12.0).max(22.0), 21.0));
        painter.rect(
            cap,
            5,
            palette.hover,
            palette.hairline(),
            StrokeKind::Inside,
        );
        painter.galley(cap.center() - galley.size() / 2.0, galley, palette.text);
        at.x = cap.right() + 4.0;
    }
    let at = rect.left_center() + vec2(104.0, 0.0);
    painter.text(at, Align2::LEFT_CENTER, effect, regular(12.5), palette.text);
}
