//! The answers, above the timeline: did transfers overlap, what set the pace, and what is wrong.

use allfold_trace::{Collective, Part, Totals, units};
use egui::{
    Align, Align2, Color32, Frame, Layout, Margin, Panel, Rect, RichText, Sense, StrokeKind, Ui,
    UiBuilder, vec2,
};

use super::comparison;
use crate::state::document::{Document, Tab};
use crate::style::text;
use crate::style::theme::{Palette, regular, strong};
use crate::style::widgets::{self, Share};

pub(super) const FINDINGS_SHOWN: usize = 2;
const GAP: f32 = 10.0;

pub(crate) fn show(ui: &mut Ui, document: &mut Document) {
    let frame = Frame::new()
        .fill(Palette::of(ui).panel)
        .inner_margin(Margin {
            top: 0,
            ..Margin::symmetric(16, 10)
        });
    Panel::top("overview")
        .frame(frame)
        .exact_size(116.0)
        .resizable(false)
        .show(ui, |ui| {
            let all = ui.max_rect();
            let width = (all.width() * 0.25).clamp(250.0, 400.0).round();
            let (first, rest) = all.split_left_right_at_x(all.left() + width);
            let (second, third) = rest.split_left_right_at_x(rest.left() + GAP + width);
            overlap(&mut card(ui, first, "Overlap"), document);
            critical_path(
                &mut card(ui, second.with_min_x(second.left() + GAP), "Critical path"),
                document,
            );
            findings(
                &mut card(ui, third.with_min_x(third.left() + GAP), "Findings"),
                document,
            );
        });
}

fn card(ui: &mut Ui, rect: Rect, caption: &str) -> Ui {
    let palette = Palette::of(ui);
    ui.painter().rect(
        rect,
        8,
        palette.raised,
        palette.hairline(),
        StrokeKind::Inside,
    );
    let inside = UiBuilder::new()
        .id_salt(caption)
        .max_rect(rect.shrink2(vec2(14.0, 11.0)));
    let mut ui = ui.new_child(inside.layout(Layout::top_down(Align::Min)));
    ui.shrink_clip_rect(rect.shrink(3.0));
    widgets::caption(&mut ui, caption);
    ui
}

/// A large figure and the words that finish its sentence.
fn headline(ui: &mut Ui, figure: &str, words: &str) {
    let (rect, _) = ui.allocate_exact_size(vec2(ui.available_width(), 27.0), Sense::hover());
    let (palette, painter) = (Palette::of(ui), ui.painter());
    let figure = painter.text(
        rect.left_bottom(),
        Align2::LEFT_BOTTOM,
        figure,
        strong(24.0),
        palette.text,
    );
    let at = (figure.right_bottom() + vec2(8.0, -3.0), Align2::LEFT_BOTTOM);
    widgets::fitted(
        painter,
        at,
        rect.right() - at.0.x,
        words,
        (regular(12.5), palette.text),
    );
}

/// A remark at the right of a card's caption.
fn aside(ui: &Ui, text: String, colour: Color32) {
    ui.painter().text(
        ui.max_rect().right_top(),
        Align2::RIGHT_TOP,
        text,
        regular(11.5),
        colour,
    );
}

pub(super) fn overlap_shares(totals: &Totals, palette: &Palette) -> [Share; 2] {
    [
        ("hidden", totals.hidden_ns, palette.hidden),
        ("exposed", totals.exposed_ns, palette.exposed),
    ]
}

fn overlap(ui: &mut Ui, document: &Document) {
    let (totals, palette) = (document.run.analysis.totals(), Palette::of(ui));
    let hidden = |totals: Totals| text::percent(totals.hidden_ns, totals.transfer_ns());
    if let Some(baseline) = &document.baseline {
        aside(
            ui,
            format!("baseline {}", hidden(baseline.analysis.totals())),
            palette.weak,
        );
    }
    if totals.transfer_ns() == 0 {
        headline(ui, "–", "no transfers in this trace");
        widgets::share_bar(ui, &[]);
    } else if totals.compute_ns == 0 {
        headline(ui, "–", "no compute was recorded");
        widgets::share_bar(ui, &[]);
        widgets::note(ui, "Time your own work with a scope.");
    } else {
        headline(ui, &hidden(totals), "of transfer time is hidden by compute");
        widgets::bar_with_keys(ui, &overlap_shares(&totals, palette));
    }
}

fn critical_path(ui: &mut Ui, document: &Document) {
    let (path, palette) = (&document.run.analysis.critical_path, Palette::of(ui));
    let shares = Part::ALL.map(|part| (part.label(), path.total_ns(part), palette.part(part)));
    if let Some(percent) = document.diff().and_then(|diff| diff.total.percent()) {
        let text = format!("whole run {}", comparison::signed(percent));
        aside(ui, text, comparison::colour(percent, palette));
    }
    match shares
        .iter()
        .max_by_key(|share| share.1)
        .filter(|share| share.1 > 0)
    {
        Some(&(name, ns, _)) => {
            let name = if name == Part::Host.label() {
                "host code"
            } else {
                name
            };
            let words = format!(
                "long, and {} of it is {name}",
                text::percent(ns, path.length_ns())
            );
            headline(ui, &units::duration(path.length_ns()), &words);
        }
        None => headline(ui, "–", "no device work in this trace"),
    }
    widgets::bar_with_keys(ui, &shares);
}

fn findings(ui: &mut Ui, document: &mut Document) {
    let (run, palette) = (document.run.clone(), Palette::of(ui));
    let found = &run.analysis.findings;
    if found.is_empty() {
        let alone = |collective: &Collective| collective.spans.len() == 1;
        let (verdict, detail) = if run.analysis.activities.is_empty() {
            (
                "Nothing to judge",
                "Findings need kernels, copies or collectives, and this trace has none.",
            )
        } else if run.analysis.activities.len() == 1
            && run.analysis.collectives.first().is_some_and(alone)
        {
            (
                "Nothing stands out on this rank",
                "To see who waited for whom, open the files of all ranks together.",
            )
        } else {
            (
                "Nothing stands out",
                "No failed call, late rank, slow link, missed overlap or long wait for host code.",
            )
        };
        ui.add_space(6.0);
        ui.label(RichText::new(verdict).font(strong(16.0)));
        widgets::note(ui, detail);
        return;
    }
    if found.len() > FINDINGS_SHOWN {
        aside(ui, format!("All {}", found.len()), palette.accent);
        let corner = Align2::RIGHT_TOP.align_size_within_rect(vec2(48.0, 16.0), ui.max_rect());
        let response = ui.interact(corner, ui.scope_id().with("all"), Sense::click());
        if widgets::as_button(response, "All findings").clicked() {
            document.tab = Tab::Findings;
        }
    }
    ui.spacing_mut().item_spacing.y = 0.0;
    for finding in found.iter().take(FINDINGS_SHOWN) {
        super::findings::row(ui, document, finding, 35.0);
    }
}
