//! The table of collectives.

use allfold_trace::units;
use egui::Ui;

use super::table::{self, Column};
use crate::state::document::{Document, Selection};
use crate::state::sort::SortKey;
use crate::style::span::lateness;
use crate::style::theme::Palette;
use crate::style::widgets;

/// Each column, and what a click on its title sorts by.
const COLUMNS: [(Column, SortKey); 8] = [
    (Column::text("Collective", 19.0), SortKey::Name),
    (Column::number("Start", 9.0), SortKey::Start),
    (Column::number("Size", 9.0), SortKey::Size),
    (Column::number("Duration", 10.0), SortKey::Duration),
    (Column::number("Waiting", 9.0), SortKey::Waiting),
    (Column::number("Transfer", 9.0), SortKey::Transfer),
    (Column::text("Last to arrive", 17.0), SortKey::Lateness),
    (
        Column::text("Where the time went", 22.0),
        SortKey::WaitingShare,
    ),
];

pub(super) fn show(ui: &mut Ui, document: &mut Document) {
    let (run, palette) = (document.run.clone(), Palette::of(ui));
    if run.analysis.collectives.is_empty() {
        return widgets::empty(
            ui,
            "No collectives",
            "This trace has no allfold call and no NCCL or RCCL kernel.",
        );
    }
    let columns = COLUMNS.map(|column| column.0);
    let sort = &mut document.sort;
    let sorted = COLUMNS.iter().position(|column| column.1 == sort.key);
    if let Some(column) = table::header(ui, &columns, sorted.map(|at| (at, sort.descends))) {
        sort.choose(COLUMNS[column].1);
    }
    let (order, mut clicked) = (document.collective_order(), None);
    table::body(ui, "collectives", order.len(), |ui, row| {
        // While a followed file grows, the order is that of the reading before.
        let Some(collective) = run.analysis.collectives.get(order[row]) else {
            return;
        };
        let is_selected =
            matches!(document.selection, Selection::Span(id) if collective.spans.contains(&id));
        let shares = widgets::split_shares(&collective.split, palette);
        let response = table::button_row(ui, &columns, (&collective.name, is_selected), |cells| {
            match collective.failed {
                true => cells.coloured(&format!("{} (failed)", collective.name), palette.exposed),
                false => cells.text(&collective.name),
            }
            cells.weak(&units::duration(collective.time_ns.start));
            cells.maybe(collective.bytes.map(units::bytes));
            cells.text(&units::duration(collective.duration_ns()));
            for ns in [collective.split.waiting_ns, collective.split.transfer_ns] {
                cells.maybe((ns > 0).then(|| units::duration(ns)));
            }
            cells.maybe(lateness(collective));
            cells.shares(&shares, 1.0);
        });
        if response
            .on_hover_ui_at_pointer(|ui| widgets::share_list(ui, &shares))
            .clicked()
        {
            clicked = Some(collective);
        }
    });
    if let Some(collective) = clicked {
        let first = collective.late.unwrap_or(collective.spans[0]);
        document.zoom_to(first, &collective.spans, collective.time_ns.clone());
    }
}
