//! The answers, above the timeline: did transfers overlap, what set the pace, how long steps took, and what is wrong.

use allfold_trace::{Analysis, Part, Totals, units};
use egui::{
    Align, Align2, Color32, Frame, Layout, Margin, Panel, Rect, RichText, Sense, StrokeKind, Ui,
    UiBuilder, vec2,
};

use super::{comparison, findings, steps};
use crate::state::document::{Document, Tab};
use crate::style::text;
use crate::style::theme::{Palette, regular, strong};
use crate::style::widgets::{self, Share};

const FINDINGS_SHOWN: usize = 2;
const GAP: f32 = 10.0;
/// A narrower window leaves the steps to their table.
const STEPS_FROM_WIDTH: f32 = 1180.0;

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
            let has_steps =
                !document.run.analysis.steps.is_empty() && all.width() >= STEPS_FROM_WIDTH;
            let mut rest = all;
            let mut next = |share: f32| {
                let width = (all.width() * share).clamp(220.0, 400.0).round();
                let taken = rest.with_max_x(rest.left() + width);
                rest.min.x = taken.right() + GAP;
                taken
            };
            let [first, second] = if has_steps { [0.17, 0.2] } else { [0.23, 0.25] }.map(&mut next);
            overlap(&mut card(ui, first, "Overlap"), document);
            critical_path(&mut card(ui, second, "Critical path"), document);
            if has_steps {
                step_times(&mut card(ui, next(0.16), "Steps"), document);
            }
            verdict(&mut card(ui, rest, "Findings"), document);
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
    let (figures, palette) = (document.figures(), Palette::of(ui));
    let totals = figures.analysis().totals();
    let hidden = |analysis: &Analysis| {
        let totals = analysis.hidden_share().map(|_| analysis.totals());
        totals.map(|totals| text::percent(totals.hidden_ns, totals.transfer_ns()))
    };
    if let Some(share) = document
        .baseline
        .as_ref()
        .and_then(|it| hidden(&it.analysis))
    {
        aside(ui, format!("baseline {share}"), palette.weak);
    }
    let (words, hint) = match hidden(figures.analysis()) {
        _ if totals.transfer_ns() == 0 => ("no transfers", String::new()),
        _ if totals.compute_ns == 0 => (
            "no compute was recorded",
            "Time your own work with a scope.".to_owned(),
        ),
        None => (
            "transfers hardly matter",
            format!(
                "They take {} in all.",
                units::duration(totals.transfer_ns())
            ),
        ),
        Some(share) => {
            let is_wide = ui.available_width() > 290.0;
            let words = if is_wide {
                "of transfer time is hidden by compute"
            } else {
                "of transfers are hidden"
            };
            headline(ui, &share, words);
            return widgets::bar_with_keys(ui, &overlap_shares(&totals, palette));
        }
    };
    headline(ui, "–", words);
    widgets::share_bar(ui, &[]);
    widgets::note(ui, hint);
}

fn step_times(ui: &mut Ui, document: &mut Document) {
    let (run, palette) = (document.run.clone(), Palette::of(ui));
    let (all, usual) = (
        &run.analysis.steps,
        run.analysis.usual_step_ns.map(units::duration),
    );
    match (all.iter().filter(|step| step.is_outlier).count(), usual) {
        (0, Some(usual)) => aside(ui, format!("median {usual}"), palette.weak),
        (slow, Some(usual)) => aside(
            ui,
            format!("median {usual}, {} slow", text::count(slow as u64)),
            palette.weak,
        ),
        (_, None) => {}
    }
    let rect = ui.available_rect_before_wrap();
    steps::chart(ui, document, rect.with_min_y(rect.top() + 2.0));
}

fn critical_path(ui: &mut Ui, document: &Document) {
    let figures = document.figures();
    let (path, palette) = (&figures.analysis().critical_path, Palette::of(ui));
    let shares = Part::ALL.map(|part| (part.title(), path.total_ns(part), palette.part(part)));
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
            let name = if name == Part::Host.title() {
                "host code"
            } else {
                name
            };
            let words = format!("{} of it is {name}", text::percent(ns, path.length_ns()));
            headline(ui, &units::duration(path.length_ns()), &words);
        }
        None => headline(ui, "–", "no device work"),
    }
    widgets::bar_with_keys(ui, &shares);
}

fn verdict(ui: &mut Ui, document: &mut Document) {
    let (figures, palette) = (document.figures(), Palette::of(ui));
    let (found, notes) = (&figures.analysis().findings, figures.analysis().notes.len());
    let link = match found.len() {
        0 | 1 if notes > 0 => Some(text::counted(notes, "note")),
        0 | 1 => None,
        FINDINGS_SHOWN => Some("What to try".to_owned()),
        all => Some(format!("All {all}, and what to try")),
    };
    if let Some(link) = link {
        aside(ui, link, palette.accent);
        let corner = Align2::RIGHT_TOP.align_size_within_rect(vec2(130.0, 16.0), ui.max_rect());
        let response = ui.interact(corner, ui.scope_id().with("all"), Sense::click());
        if widgets::as_button(response, "All findings").clicked() {
            document.tab = Tab::Findings;
        }
    }
    if found.is_empty() {
        ui.add_space(4.0);
        ui.label(RichText::new(text::sentence(&figures.analysis().verdict())).font(strong(14.0)));
        if let ([_], [first, ..]) = (
            &figures.analysis().activities[..],
            &figures.analysis().collectives[..],
        ) && first.spans.len() == 1
        {
            widgets::note(
                ui,
                "To see who waited for whom, open the files of all ranks together.",
            );
        }
        return;
    }
    ui.spacing_mut().item_spacing.y = 0.0;
    // A finding that is alone has room for what to try.
    let (lines, height) = if found.len() == 1 {
        ([2, 2], 70.0)
    } else {
        ([2, 0], 35.0)
    };
    for finding in found.iter().take(FINDINGS_SHOWN) {
        let words = findings::words(ui, finding, lines);
        findings::row(ui, document, (&figures, finding), &words, height)
            .on_hover_ui(|ui| findings::in_full(ui, finding));
    }
}
