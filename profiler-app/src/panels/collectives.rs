//! The table of collectives.

use allfold_trace::{Collective, units};
use egui::Ui;

use super::table::{self, Column};
use crate::document::{Document, Selection};
use crate::theme::Palette;
use crate::widgets;

type Key = fn(&Collective) -> i64;

/// Each column, and the figure by which it sorts. The first sorts by name.
const COLUMNS: [(Column, Key); 8] = [
    (Column::text("Collective", 19.0), |_| 0),
    (Column::number("Start", 9.0), |c| c.time_ns.start),
    (Column::number("Size", 9.0), |c| {
        c.bytes.map_or(-1, |bytes| bytes as i64)
    }),
    (Column::number("Duration", 10.0), Collective::duration_ns),
    (Column::number("Waiting", 9.0), |c| c.split.waiting_ns),
    (Column::number("Transfer", 9.0), |c| c.split.transfer_ns),
    (Column::text("Last to arrive", 17.0), |c| c.late_ns),
    (Column::text("Where the time went", 22.0), |c| {
        (c.split.waiting_ns as f64 * 1e6 / c.duration_ns() as f64) as i64
    }),
];

/// The order of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sort {
    column: usize,
    descends: bool,
}

impl Default for Sort {
    /// The longest first.
    fn default() -> Self {
        Self {
            column: 3,
            descends: true,
        }
    }
}

impl Sort {
    pub(crate) fn order(self, collectives: &[Collective]) -> Vec<usize> {
        let mut order: Vec<_> = (0..collectives.len()).collect();
        match self.column {
            0 => order.sort_by_key(|&index| &collectives[index].operation),
            column => order.sort_by_cached_key(|&index| COLUMNS[column].1(&collectives[index])),
        }
        if self.descends {
            order.reverse();
        }
        order
    }

    /// A second click turns the order round. Names and starts begin upwards, sizes downwards.
    fn click(&mut self, column: usize) {
        let descends = if column == self.column {
            !self.descends
        } else {
            column > 1
        };
        *self = Self { column, descends };
    }
}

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
    if let Some(column) = table::header(
        ui,
        &columns,
        Some((document.sort.column, document.sort.descends)),
    ) {
        document.sort.click(column);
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
        document.present(first, &collective.spans, collective.time_ns.clone());
    }
}

/// `rank 3, +7.62 ms`.
pub(super) fn lateness(collective: &Collective) -> Option<String> {
    let rank = collective.late_rank.filter(|_| collective.late_ns > 0)?;
    Some(format!(
        "rank {rank}, +{}",
        units::duration(collective.late_ns)
    ))
}
