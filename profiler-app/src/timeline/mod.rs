//! The timeline: a minimap, a ruler and the critical path, above the groups and their tracks.

mod axis;
mod counters;
mod gutter;
mod input;
mod legend;
mod ongoing;
mod overlay;
mod spans;
mod strips;

use allfold_trace::{Activity, GroupId, Segment, SpanId};
use egui::{Color32, Mesh, Painter, Rangef, Rect, Ui};

use crate::sources::run::Run;
use crate::state::document::Document;
use crate::state::layout::{Content, Folds, Layout};
use crate::state::timeline::Areas;
use crate::state::viewport::Scale;
use crate::style::theme::Palette;

/// All that painting needs.
struct Scene<'a> {
    document: &'a Document,
    run: &'a Run,
    areas: Areas,
    scale: Scale,
    palette: &'static Palette,
    /// Clipped to the tracks.
    painter: Painter,
}

impl Scene<'_> {
    fn on_screen(&self, y: Rangef) -> Rangef {
        self.document.timeline.on_screen(&self.areas, y)
    }

    /// The nearest edge of a pixel, no further out than just beyond the tracks.
    fn snapped_x(&self, ns: i64) -> f32 {
        let x = self
            .areas
            .tracks
            .x_range()
            .expand(2.0)
            .clamp(self.scale.x(ns));
        let density = self.painter.pixels_per_point();
        (x * density + 0.5) as i32 as f32 / density
    }

    fn span_rect(&self, id: SpanId) -> Rect {
        let trace = &self.run.trace;
        let y = self.document.timeline.layout.span_y(trace, id);
        Rect::from_x_y_ranges(self.scale.xs(&trace.span(id).time_ns()), self.on_screen(y))
    }

    /// The critical path in view, less segments that end within `px` of the last one's start. It
    /// steps by search, so a path of millions of segments costs no more than a short one.
    fn path_segments(&self, px: f32) -> impl Iterator<Item = &Segment> {
        let path = &self.run.analysis.critical_path;
        let (mut rest, step_ns) = (
            path.segments_in(self.scale.time_ns()),
            self.scale.length_of(px),
        );
        let mut skipped = 0;
        std::iter::from_fn(move || {
            let (segment, later) = rest.split_first()?;
            let drawn_ns = segment.start_ns.saturating_add(step_ns);
            skipped = partition_near(later, skipped, |next| next.end_ns <= drawn_ns);
            rest = &later[skipped..];
            Some(segment)
        })
    }

    /// A group's namesake in the baseline, and what to add to its times.
    fn baseline_of(&self, group: GroupId) -> Option<(&Activity, i64)> {
        let baseline = self.document.baseline.as_deref()?;
        let name = &self.run.trace.group(group).name;
        let activity = baseline
            .analysis
            .activities
            .iter()
            .find(|a| a.name == *name)?;
        Some((activity, self.document.baseline_shift_ns(baseline)))
    }
}

/// As `partition_point`, but it searches outwards from `guess`. A search of a whole long slice would
/// miss the cache at every step.
fn partition_near<T>(items: &[T], guess: usize, is_before: impl Fn(&T) -> bool) -> usize {
    let guess = guess.min(items.len());
    let (mut start, mut end, mut reach) = (guess, guess, 4);
    while start > 0 && !is_before(&items[start - 1]) {
        (start, end, reach) = (start.saturating_sub(reach), start, reach * 4);
    }
    while end < items.len() && is_before(&items[end]) {
        (start, end, reach) = (end, items.len().min(end + reach), reach * 4);
    }
    start + items[start..end].partition_point(is_before)
}

/// Plain rectangles in one mesh. One that continues the last in the same colour only widens it.
#[derive(Default)]
struct Quads {
    mesh: Mesh,
    last: Option<(Rect, Color32)>,
}

impl Quads {
    fn add(&mut self, rect: Rect, colour: Color32) {
        if let Some((last, last_colour)) = &mut self.last
            && *last_colour == colour
            && last.y_range() == rect.y_range()
            && last.x_range().contains(rect.left())
        {
            last.max.x = last.max.x.max(rect.max.x);
        } else if let Some((rect, colour)) = self.last.replace((rect, colour)) {
            self.mesh.add_colored_rect(rect, colour);
        }
    }

    fn paint(mut self, painter: &Painter) {
        if let Some((rect, colour)) = self.last {
            self.mesh.add_colored_rect(rect, colour);
            painter.add(self.mesh);
        }
    }
}

pub(crate) fn show(ui: &mut Ui, document: &mut Document, has_keys: bool) {
    let areas = Areas::new(ui.max_rect());
    let run = document.run.clone();
    if has_keys {
        input::keys(ui, document, &areas);
    }
    arrange(document, areas);
    let hovered = input::pointer(ui, document, &areas);

    let scene = Scene {
        document,
        run: &run,
        areas,
        scale: document.viewport.scale(areas.tracks.x_range()),
        palette: Palette::of(ui),
        painter: ui.painter_at(areas.tracks),
    };
    let timeline = &document.timeline;
    let bands = timeline.layout.bands_in(timeline.visible_y(&areas));
    axis::paint(ui, &scene);
    let clicked = gutter::show(ui, &scene, bands);
    for band in bands {
        match band.content {
            Content::Track { id, rows } => spans::paint(&scene, band, id, rows),
            Content::Counter(index) => counters::paint(ui, &scene, band, &run.counters[index]),
            Content::Header(group) => {
                if let Some(activity) = run.analysis.activity(group) {
                    strips::paint(&scene, band.y.shrink(6.0), activity, 0, 1.0);
                }
            }
            Content::Baseline(group) => {
                if let Some((activity, shift_ns)) = scene.baseline_of(group) {
                    let y = Rangef::new(band.y.min, band.y.max - 6.0);
                    strips::paint(&scene, y, activity, shift_ns, 0.55);
                }
            }
        }
    }
    overlay::paint(ui, &scene, hovered);

    let folds = &mut document.timeline.folds;
    match clicked {
        Some(Content::Header(group)) => folds.toggle_group(run.trace.group(group)),
        Some(Content::Track { id, .. }) => folds.toggle_track(id),
        Some(Content::Baseline(_) | Content::Counter(_)) | None => {}
    }
    legend::show(ui, document, areas.legend);
}

/// Lays the bands out for this frame, and scrolls to the span that was asked for.
fn arrange(document: &mut Document, areas: Areas) {
    let (run, timeline) = (&document.run, &mut document.timeline);
    let (compares, height) = (document.baseline.is_some(), areas.tracks.height());
    if timeline.areas.replace(areas).is_none() {
        timeline.folds = Folds::fitting(run, height, compares);
    }
    let reveal = timeline.reveal.take();
    if let Some(id) = reveal {
        timeline.folds.uncover(&run.trace, id);
    }
    timeline.layout = Layout::new(run, &timeline.folds, compares);
    if let Some(y) = reveal.map(|id| timeline.layout.span_y(&run.trace, id))
        && (y.min < timeline.scroll || y.max > timeline.scroll + height)
    {
        timeline.scroll = y.center() - height / 2.0;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_search_finds_the_same_from_any_guess() {
        let items = Vec::from_iter(0..100);
        for (answer, guess) in (0..=100).flat_map(|it| (0..110).map(move |guess| (it, guess))) {
            assert_eq!(
                super::partition_near(&items, guess, |&it| it < answer),
                answer
            );
        }
    }
}
