//! The bar above the tables: their names, and the tools of the one that is shown.

use allfold_trace::Table;
use egui::{Align, Align2, Button, Layout, Rect, RichText, Sense, Ui, UiBuilder, pos2, vec2};

use super::{TAB_HEIGHT, kernels};
use crate::sources::dialog::DialogKind;
use crate::state::document::{Document, Tab};
use crate::state::session::Command;
use crate::style::theme::{Palette, regular, strong};
use crate::style::{text, widgets};

/// The tabs and their counts need this much to stand apart.
const ROOMY_WIDTH: f32 = 900.0;

pub(super) fn show(
    ui: &mut Ui,
    document: &mut Document,
    pattern: &mut String,
    commands: &mut Vec<Command>,
) {
    let (palette, figures) = (Palette::of(ui), document.figures());
    let (bar, _) = ui.allocate_exact_size(vec2(ui.available_width(), TAB_HEIGHT), Sense::hover());
    (ui.painter()).hline(bar.x_range(), bar.bottom() - 0.5, palette.hairline());
    let (run, analysis) = (document.run.clone(), figures.analysis());
    let (warnings, is_roomy) = (run.trace.warnings().len(), bar.width() >= ROOMY_WIDTH);
    let mut left = bar.left() + 16.0;
    for (tab, name, count, is_offered) in [
        (Tab::Ongoing, "Ongoing", 0, !run.open.is_empty()),
        (Tab::Findings, "Findings", analysis.findings.len(), true),
        (Tab::Steps, "Steps", 0, !run.analysis.steps.is_empty()),
        (
            Tab::Collectives,
            "Collectives",
            analysis.collectives.len(),
            true,
        ),
        (Tab::Kernels, "Kernels", 0, true),
        (Tab::Idle, "Idle", 0, true),
        (Tab::Links, "Links", 0, true),
        (Tab::Ranks, "Ranks", 0, true),
        (Tab::Comparison, "Comparison", 0, true),
        (Tab::Warnings, "Warnings", warnings, warnings > 0),
    ] {
        if is_offered || document.tab == tab {
            let count = if is_roomy { count } else { 0 };
            left = title(ui, bar.with_min_x(left), document, (tab, name, count));
            left += if is_roomy { 18.0 } else { 10.0 };
        }
    }
    let room = bar.with_min_x(left).with_max_x(bar.right() - 12.0);
    if room.width() < 76.0 {
        return;
    }
    let tools = UiBuilder::new()
        .max_rect(room)
        .layout(Layout::right_to_left(Align::Center));
    let ui = &mut ui.new_child(tools);
    ui.spacing_mut().button_padding = vec2(8.0, 3.0);
    let table = match document.tab {
        Tab::Steps => Table::Steps,
        Tab::Collectives => Table::Collectives,
        Tab::Kernels => Table::Kernels,
        Tab::Idle => Table::Idle,
        _ => return,
    };
    if (ui.add(Button::new(RichText::new("Export CSV").font(regular(11.5))))).clicked() {
        commands.push(Command::ShowDialog(DialogKind::Export(table)));
    }
    if document.tab == Tab::Kernels && ui.available_width() >= 80.0 {
        kernels::pattern_box(ui, pattern, commands);
    }
}

/// One tab at the left of `bar`. Returns where it ends.
fn title(
    ui: &Ui,
    bar: Rect,
    document: &mut Document,
    (tab, name, count): (Tab, &str, usize),
) -> f32 {
    let (palette, painter, is_shown) = (Palette::of(ui), ui.painter(), document.tab == tab);
    let colour = if is_shown { palette.text } else { palette.weak };
    let (at, anchor) = (bar.left_center(), Align2::LEFT_CENTER);
    let mut right = painter.text(at, anchor, name, strong(12.5), colour).right();
    if count > 0 {
        let (at, count) = (pos2(right + 5.0, at.y), text::count(count as u64));
        right = (painter.text(at, anchor, count, regular(11.5), palette.weak)).right();
    }
    let rect = bar.with_max_x(right);
    let response = ui.interact(
        rect.expand2(vec2(5.0, 0.0)),
        ui.scope_id().with(name),
        Sense::click(),
    );
    if is_shown || response.hovered() || response.has_focus() {
        let colour = if is_shown {
            palette.accent
        } else {
            palette.line
        };
        painter.rect_filled(rect.with_min_y(rect.bottom() - 2.0), 1, colour);
    }
    if widgets::as_button(response, name).clicked() {
        document.tab = tab;
    }
    right
}
