//! The screens with no timeline: the start page, loading, and a trace with nothing in it.

use std::path::Path;

use egui::{
    Align, Align2, Button, Frame, Key, LayerId, Layout, Margin, Order, Rect, RichText, ScrollArea,
    Sense, Stroke, StrokeKind, TextEdit, Ui, UiBuilder, vec2,
};

use crate::sources::dialog::DialogKind;
use crate::sources::loading::{Loader, Source};
use crate::state::session::{Command, Session};
use crate::style::theme::{Palette, regular, strong};
use crate::style::{text, widgets};

const WIDTH: f32 = 560.0;

pub(crate) fn show(ui: &mut Ui, session: &mut Session) {
    ScrollArea::vertical().auto_shrink(false).show(ui, |ui| {
        let all = ui.max_rect();
        let margin =
            vec2((all.width() - WIDTH) / 2.0, (all.height() - 560.0) * 0.42).max(vec2(16.0, 24.0));
        let column = Rect::from_min_size(all.min + margin.round(), vec2(WIDTH, all.height()));
        ui.scope_builder(UiBuilder::new().max_rect(column), |ui| {
            if let Some(error) = session.error.clone() {
                super::error::notice(ui, &error, &mut session.commands);
                ui.add_space(20.0);
            }
            match (&session.loading, &session.document) {
                (Some(loader), _) => loading(ui, loader, &mut session.commands),
                (None, Some(_)) => nothing_recorded(ui, session),
                (None, None) => start(ui, session),
            }
        });
    });
}

fn heading(ui: &mut Ui, title: &str, explanation: &str) {
    ui.label(RichText::new(title).font(strong(24.0)));
    ui.label(
        RichText::new(explanation)
            .font(regular(14.0))
            .line_height(Some(21.0))
            .weak(),
    );
    ui.add_space(14.0);
}

fn loading(ui: &mut Ui, loader: &Loader, commands: &mut Vec<Command>) {
    let (palette, fraction) = (Palette::of(ui), loader.fraction());
    ui.add_space(170.0);
    let stage = match fraction {
        1.0.. => "Laying out tracks and following the critical path…".to_owned(),
        _ => format!("Reading: {:.0}%", fraction * 100.0),
    };
    heading(ui, &text::shortened(&loader.source.name(), 40), &stage);
    let (rail, _) = ui.allocate_exact_size(vec2(ui.available_width(), 6.0), Sense::hover());
    ui.painter().rect_filled(rail, 3, palette.line);
    ui.painter().rect_filled(
        rail.split_left_right_at_fraction(fraction).0,
        3,
        palette.accent,
    );
    ui.add_space(14.0);
    if ui.button("Cancel").clicked() {
        commands.push(Command::CancelLoading);
    }
    ui.ctx().request_repaint_after_secs(0.05);
}

fn nothing_recorded(ui: &mut Ui, session: &mut Session) {
    ui.add_space(170.0);
    match session.following {
        Some(_) => heading(
            ui,
            "Waiting for the first span",
            "The timeline appears as soon as the program records one.",
        ),
        None => heading(
            ui,
            "This trace has no spans",
            "It is a valid trace, but nothing was recorded in it.",
        ),
    }
    for warning in session
        .document
        .iter()
        .flat_map(|document| document.trace().warnings())
        .take(8)
    {
        widgets::note(ui, warning);
    }
    if ui.button("Close").clicked() {
        session.commands.push(Command::Close);
    }
}

fn start(ui: &mut Ui, session: &mut Session) {
    let palette = Palette::of(ui);
    widgets::logo(ui, 44.0);
    ui.add_space(12.0);
    heading(
        ui,
        "See what every rank was waiting for",
        "Drop a trace from allfold, PyTorch, JAX, rocprofv3 or Nsight Systems on this window. \
        Several files, or a folder, open as the ranks of one run.",
    );
    ui.horizontal(|ui| {
        ui.spacing_mut().button_padding = vec2(16.0, 9.0);
        let text = RichText::new("Explore a sample trace")
            .font(strong(13.0))
            .color(palette.canvas);
        if ui
            .add(Button::new(text).fill(palette.accent).stroke(Stroke::NONE))
            .clicked()
        {
            session.commands.push(Command::Open(Source::Sample));
        }
        for (text, kind) in [
            ("Open files…", DialogKind::Files),
            ("Open a folder…", DialogKind::Folder),
        ] {
            if ui.button(text).clicked() {
                session.commands.push(Command::ShowDialog(kind));
            }
        }
    });
    ui.add_space(4.0);
    let edit =
        TextEdit::singleline(&mut session.typed_path).hint_text("or type a path and press Enter");
    let response = ui.add(
        edit.desired_width(f32::INFINITY)
            .margin(Margin::symmetric(12, 9)),
    );
    response
        .ctx
        .accesskit_node_builder(response.id, |node| node.set_label("Path"));
    let path = session.typed_path.trim();
    if response.lost_focus() && ui.input(|input| input.key_pressed(Key::Enter)) && !path.is_empty()
    {
        session
            .commands
            .push(Command::Open(Source::Files(vec![path.into()])));
    }
    recent(ui, session);

    ui.add_space(22.0);
    widgets::caption(ui, "Record your own");
    let frame = Frame::new()
        .fill(palette.panel)
        .stroke(palette.hairline())
        .corner_radius(8);
    frame
        .inner_margin(Margin::symmetric(14, 10))
        .show(ui, |ui| {
            for (command, what) in [
                (
                    "ALLFOLD_TRACE=run.json ./your-program",
                    "any program that uses allfold",
                ),
                ("allfold bench --trace run.json", "or a benchmark"),
            ] {
                ui.horizontal(|ui| {
                    ui.label(command);
                    ui.with_layout(Layout::right_to_left(Align::Center), |ui| {
                        widgets::note(ui, what)
                    });
                });
            }
        });
}

fn recent(ui: &mut Ui, session: &mut Session) {
    let palette = Palette::of(ui);
    if !session.recent.entries.is_empty() {
        ui.add_space(22.0);
        widgets::caption(ui, "Recent");
    }
    ui.scope(|ui| {
        ui.spacing_mut().item_spacing.y = 0.0;
        for paths in &session.recent.entries {
            let source = Source::Files(paths.clone());
            let response = widgets::row_button(ui, 26.0, &source.name());
            let (rect, painter) = (response.rect, ui.painter());
            let at = (rect.left_center(), Align2::LEFT_CENTER);
            widgets::fitted(
                painter,
                at,
                250.0,
                &source.name(),
                (regular(13.0), palette.accent),
            );
            let folder = paths[0].parent().unwrap_or(Path::new("")).to_string_lossy();
            let at = (rect.right_center(), Align2::RIGHT_CENTER);
            widgets::fitted(painter, at, 290.0, &folder, (regular(12.0), palette.weak));
            if response.clicked() {
                session.commands.push(Command::Open(source));
            }
        }
    });
}

/// Covers the window while files are dragged over it.
pub(crate) fn drop_hint(ui: &Ui, compares: bool) {
    if ui.input(|input| input.raw.hovered_files.is_empty()) {
        return;
    }
    let (palette, rect) = (Palette::of(ui), ui.ctx().content_rect());
    let painter = ui
        .ctx()
        .layer_painter(LayerId::new(Order::Foreground, ui.scope_id().with("drop")));
    painter.rect_filled(rect, 0, palette.canvas.gamma_multiply(0.88));
    painter.rect_stroke(
        rect.shrink(24.0),
        14,
        Stroke::new(2.0, palette.accent),
        StrokeKind::Inside,
    );
    let text = if compares {
        "Drop to compare"
    } else {
        "Drop to open"
    };
    painter.text(
        rect.center(),
        Align2::CENTER_CENTER,
        text,
        strong(24.0),
        palette.text,
    );
}
