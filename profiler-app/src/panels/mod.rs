//! Everything around the timeline. This file is the panel beneath it: the tables and the inspector.

mod collectives;
mod comparison;
pub(crate) mod error;
mod findings;
pub(crate) mod help;
mod inspector;
mod links;
pub(crate) mod overview;
mod ranks;
mod selected_range;
mod table;
pub(crate) mod top_bar;
pub(crate) mod welcome;

use egui::{CentralPanel, Frame, Margin, Panel, Rect, ScrollArea, Sense, Ui, vec2};

use crate::state::document::{Document, Tab};
use crate::state::session::Command;
use crate::style::theme::{Palette, regular, strong};
use crate::style::{text, widgets};

const TAB_HEIGHT: f32 = 34.0;

pub(crate) fn show(ui: &mut Ui, document: &mut Document, commands: &mut Vec<Command>) {
    Panel::right("inspector")
        .frame(Frame::new())
        .resizable(true)
        .default_size(440.0)
        .size_range(300.0..=(ui.available_width() - 560.0).max(300.0))
        .show(ui, |ui| inspector::show(ui, document));
    CentralPanel::no_frame().show(ui, |ui| {
        tabs(ui, document);
        Frame::new()
            .inner_margin(Margin::symmetric(8, 0))
            .show(ui, |ui| match document.tab {
                Tab::Collectives => collectives::show(ui, document),
                Tab::Links => links::show(ui, document),
                Tab::Ranks => ranks::show(ui, document),
                Tab::Findings => findings::show(ui, document),
                Tab::Comparison => comparison::show(ui, document, commands),
                Tab::Warnings => warnings(ui, document),
            });
    });
}

fn tabs(ui: &mut Ui, document: &mut Document) {
    let (palette, run) = (Palette::of(ui), document.run.clone());
    let (bar, _) = ui.allocate_exact_size(vec2(ui.available_width(), TAB_HEIGHT), Sense::hover());
    let painter = ui.painter_at(bar);
    painter.hline(bar.x_range(), bar.bottom() - 0.5, palette.hairline());
    let (findings, warnings) = (run.analysis.findings.len(), run.trace.warnings().len());
    let mut left = bar.left() + 16.0;
    for (tab, name, count, is_offered) in [
        (
            Tab::Collectives,
            "Collectives",
            run.analysis.collectives.len(),
            true,
        ),
        (Tab::Links, "Links", 0, true),
        (Tab::Ranks, "Ranks", 0, true),
        (
            Tab::Findings,
            "Findings",
            findings,
            findings > overview::FINDINGS_SHOWN,
        ),
        (Tab::Comparison, "Comparison", 0, true),
        (Tab::Warnings, "Warnings", warnings, warnings > 0),
    ] {
        if !is_offered && document.tab != tab {
            continue;
        }
        let colour = if document.tab == tab {
            palette.text
        } else {
            palette.weak
        };
        let (at, anchor) = (
            bar.with_min_x(left).left_center(),
            egui::Align2::LEFT_CENTER,
        );
        let mut right = painter.text(at, anchor, name, strong(12.5), colour).right();
        if count > 0 {
            let at = egui::pos2(right + 6.0, at.y);
            right = painter
                .text(
                    at,
                    anchor,
                    text::count(count as u64),
                    regular(11.5),
                    palette.weak,
                )
                .right();
        }
        let rect = Rect::from_x_y_ranges(left..=right, bar.y_range());
        let response = ui.interact(
            rect.expand2(vec2(10.0, 0.0)),
            ui.scope_id().with(name),
            Sense::click(),
        );
        if document.tab == tab || response.hovered() || response.has_focus() {
            let colour = if document.tab == tab {
                palette.accent
            } else {
                palette.line
            };
            painter.rect_filled(rect.with_min_y(rect.bottom() - 2.0), 1, colour);
        }
        if widgets::as_button(response, name).clicked() {
            document.tab = tab;
        }
        left = right + 22.0;
    }
}

fn warnings(ui: &mut Ui, document: &Document) {
    ScrollArea::vertical().auto_shrink(false).show(ui, |ui| {
        Frame::new().inner_margin(8).show(ui, |ui| {
            for warning in document.trace().warnings() {
                ui.label(warning);
            }
        });
    });
}
