//! The table of what has begun and not ended, which shows where each rank of a stuck run is.

use std::collections::HashSet;

use allfold_trace::{Kind, SpanId, units};
use egui::Ui;

use super::table::{self, Column};
use crate::state::document::{Document, Selection};
use crate::style::span::missing;
use crate::style::text;
use crate::style::theme::Palette;
use crate::style::widgets;

const COLUMNS: [Column; 5] = [
    Column::text("Rank", 10.0),
    Column::text("Is in", 26.0),
    Column::number("For", 9.0),
    Column::text("Waiting for", 22.0),
    Column::text("Also in", 33.0),
];
/// Of the other calls and scopes that a rank is in.
const MOST_NAMED: usize = 4;

/// A row for each rank, and first for those that others wait for.
pub(super) fn show(ui: &mut Ui, document: &mut Document) {
    let (run, palette) = (document.run.clone(), Palette::of(ui));
    if run.open.is_empty() {
        return widgets::empty(ui, "Nothing is going on", "Every call and scope has ended.");
    }
    let trace = &run.trace;
    let awaited: HashSet<_> = (run.unmet().filter(|it| it.is_open))
        .flat_map(|it| &it.missing)
        .collect();
    let group = |open: &[SpanId]| trace.group(trace.group_of(open[0]));
    let is_awaited = |open: &[SpanId]| group(open).rank.is_some_and(|rank| awaited.contains(&rank));
    let mut rows = Vec::from_iter(
        run.open
            .chunk_by(|&a, &b| trace.group_of(a) == trace.group_of(b)),
    );
    rows.sort_by_key(|open| !is_awaited(open));
    table::header(ui, &COLUMNS, None);
    table::body(ui, "ongoing", rows.len(), |ui, row| {
        // Its oldest call, or else its innermost scope.
        let open = rows[row];
        let id = *(open.iter().rfind(|&&id| trace.span(id).kind == Kind::Call)).unwrap_or(&open[0]);
        let (name, title) = (&group(open).name, trace.title(id));
        let others = open.iter().filter(|&&other| other != id).take(MOST_NAMED);
        let mut others = Vec::from_iter(others.map(|&id| trace.title(id)));
        if let more @ 1.. = open.len() - 1 - others.len() {
            others.push(format!("{} more", text::count(more as u64)));
        }
        let (label, is_selected) = (
            format!("{name} is in {title}"),
            document.selection == Selection::Span(id),
        );
        let response = table::button_row(ui, &COLUMNS, (&label, is_selected), |cells| {
            let colour = if is_awaited(open) {
                palette.exposed
            } else {
                palette.text
            };
            cells.coloured(name, colour);
            cells.coloured(&title, colour);
            cells.text(&units::duration(trace.span(id).duration_ns()));
            match run.collective_of(id).and_then(missing) {
                Some(ranks) => cells.coloured(&ranks, palette.waiting),
                None if trace.span(id).kind == Kind::Call => cells.weak("no rank: all have called"),
                None if is_awaited(open) => cells.weak("others wait for this rank"),
                None => cells.maybe(None),
            }
            cells.maybe((!others.is_empty()).then(|| others.join(", ")));
        });
        if response.clicked() {
            document.go_to(id);
        }
    });
}
