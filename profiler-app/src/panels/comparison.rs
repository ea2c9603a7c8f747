//! What changed from a baseline to the open run.

use allfold_trace::{Change, Subject, units};
use egui::{Align, Layout, Ui, vec2};

use super::table::{self, Column};
use crate::sources::dialog::DialogKind;
use crate::state::document::Document;
use crate::state::session::Command;
use crate::style::theme::Palette;
use crate::style::{text, widgets};

/// A smaller change is shown without colour.
const NOTABLE_PERCENT: f64 = 2.0;
const COLUMNS: [Column; 6] = [
    Column::text("Of", 13.0),
    Column::text("Figure", 42.0),
    Column::number("Baseline", 11.0),
    Column::number("This run", 11.0),
    Column::number("Difference", 11.0),
    Column::number("Change", 11.0),
];

pub(super) fn show(ui: &mut Ui, document: &mut Document, commands: &mut Vec<Command>) {
    let Some(baseline) = document.baseline.clone() else {
        let how = "Drop an earlier run here, choose one, or start with --compare FILE.";
        widgets::empty(ui, "Compare this run with another", how);
        ui.vertical_centered(|ui| {
            if ui.button("Choose a baseline…").clicked() {
                commands.push(Command::ShowDialog(DialogKind::BaselineFiles));
            }
        });
        return;
    };
    let size = vec2((ui.available_width() - 8.0).max(0.0), 22.0);
    ui.allocate_ui_with_layout(size, Layout::right_to_left(Align::Center), |ui| {
        ui.spacing_mut().button_padding.y = 2.0;
        if ui.button("Stop comparing").clicked() {
            document.set_baseline(None);
        }
        if ui.button("Swap").clicked() {
            commands.push(Command::SwapRuns);
        }
        ui.with_layout(Layout::left_to_right(Align::Center), |ui| {
            ui.add_space(8.0);
            widgets::note(
                ui,
                format!("Baseline: {}", text::shortened(&baseline.source.name(), 48)),
            );
        });
    });
    let Some(diff) = document.diff() else {
        return;
    };
    table::header(ui, &COLUMNS, None);
    let query = document.query.trim().to_lowercase();
    let sections = [
        std::slice::from_ref(&diff.total),
        &diff.collectives,
        &diff.critical_path,
        &diff.ranks,
        &diff.names,
    ];
    let is_wanted =
        |change: &&Change| query.is_empty() || change.name.to_lowercase().contains(&query);
    let rows = Vec::from_iter(sections.into_iter().flatten().filter(is_wanted));
    table::body(ui, "comparison", rows.len(), |ui, index| {
        row(ui, rows[index])
    });
}

fn row(ui: &mut Ui, change: &Change) {
    let (section, name) = match &change.subject {
        Subject::Total => ("Run", &*change.name),
        Subject::Collectives { .. } => ("Collective", &*change.name),
        Subject::Path(part) => ("Critical path", part.title()),
        Subject::Figure { .. } => ("Rank", &*change.name),
        Subject::Work(name) => ("Work", &**name),
        Subject::Scope(name) => ("Host scope", &**name),
    };
    let palette = Palette::of(ui);
    table::row(ui, &COLUMNS, |cells| {
        cells.weak(section);
        cells.text(name);
        cells.maybe(change.before_ns.map(units::duration));
        cells.maybe(change.after_ns.map(units::duration));
        cells.maybe(
            change
                .before_ns
                .zip(change.after_ns)
                .map(|(before, after)| {
                    let sign = if after < before { '−' } else { '+' };
                    format!("{sign}{}", units::duration((after - before).abs()))
                }),
        );
        match change.percent() {
            Some(percent) => cells.coloured(&signed(percent), colour(percent, palette)),
            None => cells.maybe(None),
        }
    });
}

pub(super) fn signed(percent: f64) -> String {
    format!("{percent:+.1}%").replace('-', "−")
}

pub(super) fn colour(percent: f64, palette: &Palette) -> egui::Color32 {
    match percent {
        NOTABLE_PERCENT.. => palette.exposed,
        _ if percent <= -NOTABLE_PERCENT => palette.hidden,
        _ => palette.weak,
    }
}
