//! A finding as a row that zooms to its evidence, and the list of all.

use allfold_trace::{Finding, FindingKind};
use egui::text::LayoutJob;
use egui::{Align2, Frame, Margin, Rect, Ui, vec2};

use crate::state::document::Document;
use crate::style::theme::{Palette, regular, strong};
use crate::style::{text, widgets};

pub(super) fn show(ui: &mut Ui, document: &mut Document) {
    let run = document.run.clone();
    widgets::scroll_area().show(ui, |ui| {
        ui.spacing_mut().item_spacing.y = 0.0;
        Frame::new()
            .inner_margin(Margin::symmetric(8, 0))
            .show(ui, |ui| {
                for finding in &run.analysis.findings {
                    row(ui, document, finding, 36.0);
                }
            });
    });
}

pub(super) fn row(ui: &mut Ui, document: &mut Document, finding: &Finding, height: f32) {
    let palette = Palette::of(ui);
    let (name, colour) = match finding.kind {
        FindingKind::Failed => ("Failed", palette.exposed),
        FindingKind::LateRank(_) => ("Late rank", palette.waiting),
        FindingKind::SlowLink { .. } => ("Slow link", palette.exposed),
        FindingKind::NoOverlap => ("No overlap", palette.exposed),
        FindingKind::HostBound => ("Host-bound", palette.weak),
        kind => (kind.title(), palette.exposed),
    };
    let response = widgets::row_button(ui, height, &finding.text);
    let (rect, painter) = (response.rect, ui.painter());
    let chip = Rect::from_min_size(rect.left_center() - vec2(0.0, 10.0), vec2(80.0, 20.0));
    painter.rect_filled(chip, 5, colour.gamma_multiply(0.16));
    painter.text(
        chip.center(),
        Align2::CENTER_CENTER,
        name,
        strong(11.0),
        colour,
    );
    let at = rect.right_center() - vec2(4.0, 0.0);
    let link = painter.text(
        at,
        Align2::RIGHT_CENTER,
        "Show →",
        regular(12.0),
        palette.accent,
    );
    let left = chip.right() + 10.0;
    let sentence = text::sentence(&finding.text);
    let mut job = LayoutJob::simple(
        sentence.clone(),
        regular(12.5),
        palette.text,
        link.left() - left - 12.0,
    );
    job.wrap.max_rows = 2;
    let galley = painter.layout_job(job);
    let response = if galley.elided {
        response.on_hover_text(sentence)
    } else {
        response
    };
    painter.galley(
        egui::pos2(left, at.y - galley.size().y / 2.0),
        galley,
        palette.text,
    );
    if response.clicked() {
        document.zoom_to(finding.spans[0], &finding.spans, finding.time_ns.clone());
    }
}
