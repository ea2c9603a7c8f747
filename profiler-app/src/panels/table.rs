//! Tables of any length, of which only the rows in view are laid out.

use egui::{Align2, Color32, Painter, Rect, Response, Sense, Ui, vec2};

use crate::state::sort::{Key, Sort};
use crate::style::theme::{Palette, regular, strong};
use crate::style::widgets::{self, Share};

const ROW_HEIGHT: f32 = 23.0;
const PADDING: f32 = 8.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Column {
    title: &'static str,
    /// Its part of the table's width.
    weight: f32,
    anchor: Align2,
}

impl Column {
    pub(super) const fn text(title: &'static str, weight: f32) -> Self {
        Self {
            title,
            weight,
            anchor: Align2::LEFT_CENTER,
        }
    }

    pub(super) const fn number(title: &'static str, weight: f32) -> Self {
        Self {
            title,
            weight,
            anchor: Align2::RIGHT_CENTER,
        }
    }
}

/// A row that is being filled, from the left.
pub(super) struct Cells<'a> {
    painter: &'a Painter,
    palette: &'static Palette,
    columns: std::slice::Iter<'a, Column>,
    rest: Rect,
    unit: f32,
    /// That of the cell before.
    anchor: Align2,
}

impl<'a> Cells<'a> {
    fn new(ui: &'a Ui, rect: Rect, columns: &'a [Column]) -> Self {
        Self {
            painter: ui.painter(),
            palette: Palette::of(ui),
            columns: columns.iter(),
            rest: rect,
            anchor: Align2::LEFT_CENTER,
            unit: rect.width() / columns.iter().map(|column| column.weight).sum::<f32>(),
        }
    }

    fn next(&mut self) -> (Rect, Align2) {
        let column = self
            .columns
            .next()
            .expect("a row has a cell for each column");
        let cell;
        (cell, self.rest) = self
            .rest
            .split_left_right_at_x(self.rest.left() + column.weight * self.unit);
        // Text that follows a number would otherwise read as one cell with it.
        let indent = if self.anchor == Align2::RIGHT_CENTER && column.anchor != self.anchor {
            14.0
        } else {
            0.0
        };
        self.anchor = column.anchor;
        (
            cell.with_min_x(cell.left() + indent)
                .shrink2(vec2(PADDING, 0.0)),
            column.anchor,
        )
    }

    pub(super) fn text(&mut self, text: &str) {
        self.coloured(text, self.palette.text);
    }

    pub(super) fn weak(&mut self, text: &str) {
        self.coloured(text, self.palette.weak);
    }

    /// The text, or a dash for a figure that the trace does not have.
    pub(super) fn maybe(&mut self, text: Option<String>) {
        match text {
            Some(text) => self.text(&text),
            None => self.weak("–"),
        }
    }

    pub(super) fn coloured(&mut self, text: &str, colour: Color32) {
        let (rect, anchor) = self.next();
        let at = (anchor.pos_in_rect(&rect), anchor);
        widgets::fitted(
            self.painter,
            at,
            rect.width(),
            text,
            (regular(12.0), colour),
        );
    }

    /// A name after the swatch of its kind.
    pub(super) fn named(&mut self, text: &str, colour: Color32) {
        let (rect, anchor) = self.next();
        let swatch = Rect::from_center_size(rect.left_center() + vec2(4.0, 0.0), vec2(8.0, 8.0));
        self.painter.rect_filled(swatch, 2, colour);
        let at = (rect.left_center() + vec2(14.0, 0.0), anchor);
        widgets::fitted(
            self.painter,
            at,
            rect.width() - 14.0,
            text,
            (regular(12.0), self.palette.text),
        );
    }

    /// A bar of one colour.
    pub(super) fn bar(&mut self, colour: Color32, part: i64, whole: i64) {
        self.shares(&[("", part, colour)], part as f32 / whole.max(1) as f32);
    }

    /// A bar that fills `length`, from 0 to 1, of its cell.
    pub(super) fn shares(&mut self, shares: &[Share], length: f32) {
        let rect = self.next().0.shrink2(vec2(0.0, 7.5));
        let rect = rect.with_max_x(rect.left() + rect.width() * length);
        widgets::paint_shares(self.painter, rect, shares);
    }
}

/// The titles. `sorted` is a column and whether it descends; with it, a click returns a column.
pub(super) fn header(
    ui: &mut Ui,
    columns: &[Column],
    sorted: Option<(usize, bool)>,
) -> Option<usize> {
    ui.spacing_mut().item_spacing.y = 0.0;
    let (rect, _) = ui.allocate_exact_size(vec2(ui.available_width(), 20.0), Sense::hover());
    let (palette, mut cells) = (Palette::of(ui), Cells::new(ui, rect, columns));
    let mut clicked = None;
    for (index, column) in columns.iter().enumerate() {
        let (cell, anchor) = cells.next();
        let (arrow, colour) = match sorted {
            Some((by, descends)) if by == index => {
                (if descends { " ↓" } else { " ↑" }, palette.text)
            }
            _ => ("", palette.weak),
        };
        let (at, title) = (
            (anchor.pos_in_rect(&cell), anchor),
            format!("{}{arrow}", column.title),
        );
        widgets::fitted(
            ui.painter(),
            at,
            cell.width() + PADDING,
            &title,
            (strong(11.0), colour),
        );
        if sorted.is_some() {
            let response = ui.interact(cell, ui.scope_id().with(column.title), Sense::click());
            let response = widgets::as_button(response, &format!("Sort by {}", column.title));
            clicked = clicked.or(response.clicked().then_some(index));
        }
    }
    clicked
}

/// Titles that sort the table when they are clicked.
pub(super) fn sorting_header<K: Key, const N: usize>(
    ui: &mut Ui,
    columns: [(Column, K); N],
    sort: &mut Sort<K>,
) -> [Column; N] {
    let (sorted, plain) = (
        columns.iter().position(|it| it.1 == sort.key),
        columns.map(|it| it.0),
    );
    if let Some(column) = header(ui, &plain, sorted.map(|at| (at, sort.descends))) {
        sort.choose(columns[column].1);
    }
    plain
}

/// Calls `row` with the index of each row that is in view.
pub(super) fn body(ui: &mut Ui, name: &str, rows: usize, mut row: impl FnMut(&mut Ui, usize)) {
    let area = widgets::scroll_area().id_salt(name);
    area.show_rows(ui, ROW_HEIGHT, rows, |ui, shown| {
        shown.for_each(|index| row(ui, index))
    });
}

/// A row that can be clicked. `label` names it to a screen reader.
pub(super) fn button_row(
    ui: &mut Ui,
    columns: &[Column],
    (label, is_selected): (&str, bool),
    fill: impl FnOnce(&mut Cells<'_>),
) -> Response {
    let response = widgets::row_button(ui, ROW_HEIGHT, label);
    if is_selected {
        ui.painter()
            .rect_filled(response.rect, 4, ui.visuals().selection.bg_fill);
    }
    fill(&mut Cells::new(ui, response.rect, columns));
    response
}

pub(super) fn row(ui: &mut Ui, columns: &[Column], fill: impl FnOnce(&mut Cells<'_>)) -> Response {
    let response = ui.allocate_response(vec2(ui.available_width(), ROW_HEIGHT), Sense::hover());
    fill(&mut Cells::new(ui, response.rect, columns));
    response
}
