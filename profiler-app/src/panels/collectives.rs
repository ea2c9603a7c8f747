//! The table of collectives.

use allfold_trace::units;
use egui::Ui;

use super::table::{self, Column};
use crate::state::document::{Document, Selection};
use crate::state::sort::CollectiveKey as By;
use crate::style::span::lateness;
use crate::style::theme::Palette;
use crate::style::widgets;

/// Each column, and what a click on its title sorts by.
const COLUMNS: [(Column, By); 9] = [
    (Column::text("Collective", 20.0), By::Name),
    (Column::number("Start", 8.5), By::Start),
    (Column::number("Size", 9.0), By::Size),
    (Column::number("Duration", 9.5), By::Duration),
    (Column::number("Waiting", 8.5), By::Waiting),
    (Column::number("Transfer", 8.5), By::Transfer),
    (Column::number("Bus bandwidth", 12.0), By::BusBandwidth),
    (Column::text("Last to arrive", 16.0), By::Lateness),
    (Column::text("Where the time went", 16.0), By::WaitingShare),
];

pub(super) fn show(ui: &mut Ui, document: &mut Document) {
    let Some(rows) = document.collective_rows() else {
        return;
    };
    let (figures, palette) = (&rows.figures, Palette::of(ui));
    if rows.order.is_empty() {
        let why = format!(
            "There is no call and no collective's kernel in {}.",
            figures.extent()
        );
        return widgets::empty(ui, "No collectives", &why);
    }
    let columns = table::sorting_header(ui, COLUMNS, &mut document.collective_sort);
    let selected = match document.selection {
        Selection::Span(id) => figures.run.carried(&document.run, id),
        _ => None,
    };
    table::body(ui, "collectives", rows.order.len(), |ui, row| {
        let collective = &figures.analysis().collectives[rows.order[row]];
        let is_selected = selected.is_some_and(|id| collective.spans.contains(&id));
        let (name, shares) = (
            &collective.name,
            widgets::split_shares(&collective.split, palette),
        );
        let response = table::button_row(ui, &columns, (name, is_selected), |cells| {
            match () {
                () if collective.failed => {
                    cells.coloured(&format!("{name} (failed)"), palette.exposed)
                }
                () if collective.is_open => {
                    cells.coloured(&format!("{name} (ongoing)"), palette.waiting)
                }
                () => cells.text(name),
            }
            cells.weak(&units::duration(collective.time_ns.start));
            cells.maybe(collective.bytes.map(units::bytes));
            cells.text(&units::duration(collective.duration_ns()));
            for ns in [collective.split.waiting_ns, collective.split.transfer_ns] {
                cells.maybe((ns > 0).then(|| units::duration(ns)));
            }
            cells.maybe(collective.bus_bandwidth().map(units::bandwidth));
            cells.maybe(lateness(collective));
            cells.shares(&shares, 1.0);
        });
        if (response.on_hover_ui_at_pointer(|ui| widgets::share_list(ui, &shares))).clicked() {
            let spans = collective.late.iter().chain(&collective.spans).copied();
            document.zoom_to(&figures.run, spans, collective.time_ns.clone());
        }
    });
}
