//! The bandwidth between each two places, as a matrix.

use std::collections::BTreeSet;

use allfold_trace::{Analysis, FindingKind, Link, Place, SpanId, units};
use egui::{Align2, Rect, ScrollArea, Sense, Stroke, StrokeKind, Ui, vec2};

use crate::state::document::Document;
use crate::style::theme::{Palette, ink_on, regular, strong};
use crate::style::{text, widgets};

pub(super) fn show(ui: &mut Ui, document: &mut Document) {
    let figures = document.figures();
    let links = &figures.analysis().links;
    if links.is_empty() {
        let why = format!(
            "There is no copy in {}. What NCCL moves inside its kernels is not recorded.",
            figures.extent()
        );
        return widgets::empty(ui, "No links", &why);
    }
    let places: BTreeSet<_> = links.iter().flat_map(|link| [link.from, link.to]).collect();
    let places = Vec::from_iter(places);
    let (palette, count) = (Palette::of(ui), places.len() as f32 + 1.0);
    let room = ui.available_size() - vec2(16.0, 8.0);
    let size = (room / count)
        .clamp(vec2(78.0, 18.0), vec2(124.0, 36.0))
        .floor();
    // Copies within a device are far faster than any link, and would wash the rest out.
    let between = links.iter().filter(|link| link.from != link.to);
    let fastest = between.filter_map(Link::bandwidth).fold(1.0, f64::max);

    ScrollArea::both()
        .auto_shrink(false)
        .min_scrolled_height(0.0)
        .show(ui, |ui| {
            let (all, _) = ui.allocate_exact_size(size * count + vec2(8.0, 0.0), Sense::hover());
            let cell = |row: usize, column: usize| {
                let corner = all.min + vec2(8.0, 0.0) + size * vec2(column as f32, row as f32);
                Rect::from_min_size(corner, size).shrink(1.0)
            };
            let title = |at, anchor, text: &str| {
                ui.painter()
                    .text(at, anchor, text, strong(11.0), palette.weak)
            };
            title(
                cell(0, 0).left_center(),
                Align2::LEFT_CENTER,
                "From ↓  to →",
            );
            for (&from, row) in places.iter().zip(1..) {
                title(
                    cell(row, 0).left_center(),
                    Align2::LEFT_CENTER,
                    &from.to_string(),
                );
                title(
                    cell(0, row).center(),
                    Align2::CENTER_CENTER,
                    &from.to_string(),
                );
                if !ui.clip_rect().y_range().intersects(cell(row, 0).y_range()) {
                    continue;
                }
                for (&to, column) in places.iter().zip(1..) {
                    let rect = cell(row, column);
                    if ui.is_rect_visible(rect)
                        && let Some(longest) =
                            pair(ui, figures.analysis(), rect, (from, to), fastest)
                    {
                        document.go_to_span_of(&figures.run, longest);
                    }
                }
            }
        });
}

/// One cell, which shows the means that carried the most. A click returns its longest copy.
fn pair(
    ui: &Ui,
    analysis: &Analysis,
    rect: Rect,
    (from, to): (Place, Place),
    fastest: f64,
) -> Option<SpanId> {
    let (links, palette, painter) = (&analysis.links, Palette::of(ui), ui.painter());
    let links = &links[links.partition_point(|link| (link.from, link.to) < (from, to))..];
    let links = &links[..links.partition_point(|link| (link.from, link.to) == (from, to))];
    let Some(main) = links.iter().max_by_key(|link| link.bytes) else {
        painter.rect_filled(rect, 3, palette.panel.lerp_to_gamma(palette.hover, 0.45));
        return None;
    };
    let fill = match main.bandwidth().filter(|_| from != to) {
        Some(rate) => palette.faded(palette.compute, 0.2 + 0.8 * (rate / fastest) as f32),
        None => palette.host,
    };
    painter.rect_filled(rect, 3, fill);
    painter.text(
        rect.center(),
        Align2::CENTER_CENTER,
        rate(main),
        regular(11.5),
        ink_on(fill),
    );
    if analysis
        .findings
        .iter()
        .any(|finding| finding.kind == FindingKind::SlowLink { from, to })
    {
        painter.rect_stroke(
            rect,
            3,
            Stroke::new(2.0, palette.exposed),
            StrokeKind::Inside,
        );
    }
    let name = format!("{from} to {to}");
    let response = ui.interact(rect, ui.scope_id().with((from, to)), Sense::click());
    let response = widgets::as_button(response, &name).on_hover_ui(|ui| {
        ui.label(egui::RichText::new(&name).font(strong(12.5)));
        for link in links {
            let means = if link.name.is_empty() {
                "copies"
            } else {
                &link.name
            };
            let by = if link.by_host { ", by the host" } else { "" };
            let (bytes, copies) = (units::bytes(link.bytes), text::count(link.copies));
            ui.label(format!("{means}{by}: {}, {bytes} in {copies}", rate(link)));
        }
        widgets::note(ui, "Click for the longest copy");
    });
    response.clicked().then_some(main.longest)
}

fn rate(link: &Link) -> String {
    link.bandwidth()
        .map_or_else(|| "not timed".to_owned(), units::bandwidth)
}
