//! The times of a run's steps, as a chart and as a table. A click limits all else to one.

use std::ops::Range;

use allfold_trace::{Step, units};
use egui::{Rect, Role, Sense, Shape, Stroke, Ui, WidgetInfo, pos2};

use super::table::{self, Column};
use crate::state::document::Document;
use crate::style::theme::Palette;
use crate::style::widgets;

/// Where bars would be narrower, each stands for the longest of several steps.
const NARROWEST_PX: f32 = 2.0;
const WIDEST_PX: f32 = 40.0;
const COLUMNS: [Column; 5] = [
    Column::text("Step", 24.0),
    Column::number("Start", 10.0),
    Column::number("Time", 10.0),
    Column::number("Against the median", 15.0),
    Column::text("", 45.0),
];

fn is_chosen(document: &Document, step: &Step) -> bool {
    (document.focus.as_ref()).is_some_and(|focus| focus.time_ns == step.time_ns)
}

fn touches(step: &Step, time_ns: &Range<i64>) -> bool {
    step.time_ns.start < time_ns.end && time_ns.start < step.time_ns.end
}

/// `1.04 ×`.
fn ratio(step: &Step, usual_ns: Option<i64>) -> Option<String> {
    let usual_ns = usual_ns.filter(|&ns| ns > 0)?;
    Some(format!(
        "{:.2} ×",
        step.duration_ns() as f64 / usual_ns as f64
    ))
}

/// A bar for each step of the whole run, and a line at their median.
pub(super) fn chart(ui: &mut Ui, document: &mut Document, rect: Rect) {
    let (run, palette) = (document.run.clone(), Palette::of(ui));
    let (steps, usual_ns) = (&run.analysis.steps, run.analysis.usual_step_ns);
    let each = steps
        .len()
        .div_ceil((rect.width() / NARROWEST_PX).max(1.0) as usize);
    let bars = (steps.chunks(each.max(1)))
        .filter_map(|steps| steps.iter().max_by_key(|it| it.duration_ns()));
    let bars = Vec::from_iter(bars);
    let longest_ns = bars
        .iter()
        .map(|step| step.duration_ns())
        .max()
        .unwrap_or(0);
    let top =
        |ns: i64| rect.bottom() - (ns as f32 / longest_ns.max(1) as f32 * rect.height()).max(1.5);
    let width = (rect.width() / bars.len() as f32).min(WIDEST_PX);

    let response = ui.interact(rect, ui.scope_id().with("steps"), Sense::click());
    response.widget_info(|| WidgetInfo::labeled(Role::Canvas, true, "Chart of steps"));
    let pointer = response.hover_pos().or(response.interact_pointer_pos());
    let hovered = pointer.map(|at| ((at.x - rect.left()) / width) as usize);
    for (index, step) in bars.iter().enumerate() {
        let left = rect.left() + index as f32 * width;
        let right = left + width - (width / 5.0).floor().min(3.0);
        let bar = Rect::from_x_y_ranges(left..=right, top(step.duration_ns())..=rect.bottom());
        let is_outside = (document.focus.as_ref()).is_some_and(|focus| match focus.step {
            Some(_) => focus.time_ns != step.time_ns,
            None => !touches(step, &focus.time_ns),
        });
        let colour = match () {
            () if hovered == Some(index) => palette.text,
            () if step.is_outlier => palette.exposed,
            () => palette.compute,
        };
        let is_faded = is_outside && hovered != Some(index);
        (ui.painter()).rect_filled(
            bar,
            0,
            palette.faded(colour, if is_faded { 0.4 } else { 1.0 }),
        );
    }
    if let Some(y) = usual_ns.map(top) {
        let ends = [0.0, width * bars.len() as f32].map(|x| pos2(rect.left() + x, y));
        (ui.painter()).extend(Shape::dashed_line(
            &ends,
            Stroke::new(1.0, palette.weak),
            3.0,
            3.0,
        ));
    }
    if let Some(&step) = hovered.and_then(|index| bars.get(index)) {
        let response = response
            .on_hover_cursor(egui::CursorIcon::PointingHand)
            .on_hover_ui_at_pointer(|ui| {
                ui.label(format!(
                    "{}  ·  {}",
                    step.name,
                    units::duration(step.duration_ns())
                ));
                widgets::note(ui, "Click to limit the tables and findings to it");
            });
        match response.clicked() {
            true if is_chosen(document, step) => document.unlimit(),
            true => document.go_to_step(step),
            false => {}
        }
    }
}

/// The steps that a dragged range touches, or else all.
pub(super) fn show(ui: &mut Ui, document: &mut Document) {
    let (run, palette) = (document.run.clone(), Palette::of(ui));
    let (whole, range) = (
        &run.analysis,
        document.focus.as_ref().filter(|it| it.step.is_none()),
    );
    let is_listed = |step: &&Step| range.is_none_or(|range| touches(step, &range.time_ns));
    let steps = Vec::from_iter(whole.steps.iter().filter(is_listed));
    let Some(longest_ns) = steps.iter().map(|step| step.duration_ns()).max() else {
        let why = "A step is a ProfilerStep, or a scope that repeats.";
        return widgets::empty(ui, "No steps here", why);
    };
    table::header(ui, &COLUMNS, None);
    table::body(ui, "steps", steps.len(), |ui, row| {
        let step = steps[row];
        let response = table::button_row(
            ui,
            &COLUMNS,
            (&step.name, is_chosen(document, step)),
            |cells| {
                match step.is_outlier {
                    true => cells.coloured(&format!("{} (slow)", step.name), palette.exposed),
                    false => cells.text(&step.name),
                }
                cells.weak(&units::duration(step.time_ns.start));
                cells.text(&units::duration(step.duration_ns()));
                cells.maybe(ratio(step, whole.usual_step_ns));
                let colour = if step.is_outlier {
                    palette.exposed
                } else {
                    palette.compute
                };
                cells.bar(colour, step.duration_ns(), longest_ns);
            },
        );
        if response.clicked() {
            document.go_to_step(step);
        }
    });
}
