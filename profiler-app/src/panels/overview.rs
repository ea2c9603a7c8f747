//! The answers, above the timeline: did transfers overlap, what set the pace, and what is wrong.

use allfold_trace::{Collective, Finding, FindingKind, Part, Totals, units};
use egui::text::LayoutJob;
use egui::{
    Align, Align2, Color32, Frame, Layout, Margin, Panel, Rect, RichText, ScrollArea, Sense,
    StrokeKind, Ui, UiBuilder, vec2,
};

use super::{Tab, comparison};
use crate::document::Document;
use crate::text;
use crate::theme::{Palette, regular, strong};
use crate::widgets::{self, Share};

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

/// A bar, and beneath it the keys of as many of its largest parts as fit.
pub(super) fn bar_with_keys(ui: &mut Ui, shares: &[Share]) {
    widgets::share_bar(ui, shares);
    let total = shares
        .iter()
        .fold(0, |sum, share| share.1.saturating_add(sum));
    let key =
        |&(name, ns, colour): &Share| (format!("{name} {}", text::percent(ns, total)), ns, colour);
    let mut keys: Vec<_> = shares.iter().filter(|share| share.1 > 0).map(key).collect();
    while keys
        .iter()
        .map(|key| key.0.len() as f32 * 6.2 + 20.0)
        .sum::<f32>()
        > ui.available_width()
        && let Some(smallest) = (0..keys.len()).min_by_key(|&at| keys[at].1)
    {
        keys.remove(smallest);
    }
    ui.horizontal(|ui| {
        for (text, _, colour) in keys {
            widgets::key(ui, colour, &text);
        }
    });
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
        bar_with_keys(ui, &overlap_shares(&totals, palette));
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
    bar_with_keys(ui, &shares);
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
        finding_row(ui, document, finding, 35.0);
    }
}

pub(super) fn finding_list(ui: &mut Ui, document: &mut Document) {
    let run = document.run.clone();
    ScrollArea::vertical()
        .auto_shrink(false)
        .min_scrolled_height(0.0)
        .show(ui, |ui| {
            ui.spacing_mut().item_spacing.y = 0.0;
            Frame::new()
                .inner_margin(Margin::symmetric(8, 0))
                .show(ui, |ui| {
                    for finding in &run.analysis.findings {
                        finding_row(ui, document, finding, 36.0);
                    }
                });
        });
}

fn finding_row(ui: &mut Ui, document: &mut Document, finding: &Finding, height: f32) {
    let palette = Palette::of(ui);
    let (name, colour) = match finding.kind {
        FindingKind::Failed => ("Failed", palette.exposed),
        FindingKind::LateRank(_) => ("Late rank", palette.waiting),
        FindingKind::SlowLink { .. } => ("Slow link", palette.exposed),
        FindingKind::NoOverlap => ("No overlap", palette.exposed),
        FindingKind::HostBound => ("Host-bound", palette.weak),
    };
    let response = widgets::row_button(ui, height, &finding.text);
    let (rect, painter) = (response.rect, ui.painter());
    let chip = Rect::from_min_size(rect.left_center() - vec2(0.0, 10.0), vec2(80.0, 20.0));
    painter.rect_filled(chip, 5, colour.gamma_multiply(0.16));
    painter.text(
        chip.center(),
        Align2::CENTER_CENTER,
        name,
        strong(11.0),
        colour,
    );
    let at = rect.right_center() - vec2(4.0, 0.0);
    let link = painter.text(
        at,
        Align2::RIGHT_CENTER,
        "Show →",
        regular(12.0),
        palette.accent,
    );
    let left = chip.right() + 10.0;
    let sentence = text::sentence(&finding.text);
    let mut job = LayoutJob::simple(
        sentence.clone(),
        regular(12.5),
        palette.text,
        link.left() - left - 12.0,
    );
    job.wrap.max_rows = 2;
    let galley = painter.layout_job(job);
    let response = if galley.elided {
        response.on_hover_text(sentence)
    } else {
        response
    };
    painter.galley(
        egui::pos2(left, at.y - galley.size().y / 2.0),
        galley,
        palette.text,
    );
    if response.clicked() {
        document.present(finding.spans[0], &finding.spans, finding.time_ns.clone());
    }
}
