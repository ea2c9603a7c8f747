//! Where the timeline is scrolled to, and where the last frame put its parts.

use allfold_trace::{SpanId, Trace};
use egui::{Rangef, Rect};

use super::layout::{Folds, Layout};
use super::viewport::Viewport;

const GUTTER_WIDTH: f32 = 196.0;
const SCROLL_BAR_WIDTH: f32 = 12.0;

/// What the timeline keeps from frame to frame.
#[derive(Debug, Default)]
pub(crate) struct Timeline {
    /// A span to unfold and scroll to in the next frame.
    pub(crate) reveal: Option<SpanId>,
    pub(crate) folds: Folds,
    pub(crate) scroll: f32,
    /// Where the range that is being dragged began.
    pub(crate) anchor_ns: Option<i64>,
    pub(crate) layout: Layout,
    /// `None` before the first frame.
    pub(crate) areas: Option<Areas>,
}

impl Timeline {
    pub(crate) fn span_rect(&self, trace: &Trace, viewport: &Viewport, id: SpanId) -> Option<Rect> {
        let areas = self.areas?;
        let x = viewport
            .scale(areas.tracks.x_range())
            .xs(&trace.span(id).time_ns());
        let rect = Rect::from_x_y_ranges(x, self.on_screen(&areas, self.layout.row_y(trace, id)?));
        Some(rect.intersect(areas.tracks)).filter(|rect| !rect.is_negative())
    }

    pub(crate) fn on_screen(&self, areas: &Areas, y: Rangef) -> Rangef {
        let shift = areas.tracks.top() - self.scroll.round();
        Rangef::new(y.min + shift, y.max + shift)
    }

    pub(crate) fn visible_y(&self, areas: &Areas) -> Rangef {
        Rangef::new(self.scroll, self.scroll + areas.tracks.height())
    }
}

/// The parts of the timeline on the screen. The first four share their left and right edges.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Areas {
    pub(crate) minimap: Rect,
    pub(crate) ruler: Rect,
    pub(crate) path: Rect,
    pub(crate) tracks: Rect,
    /// The tracks with their names and the scroll bar.
    pub(crate) body: Rect,
    pub(crate) legend: Rect,
}

impl Areas {
    pub(crate) fn new(all: Rect) -> Self {
        let left = all.left() + GUTTER_WIDTH;
        let x = left..=(all.right() - SCROLL_BAR_WIDTH).max(left);
        let line =
            |top, bottom| Rect::from_x_y_ranges(x.clone(), all.top() + top..=all.top() + bottom);
        let top = all.top() + 80.0;
        let bottom = (all.bottom() - 28.0).max(top);
        Self {
            minimap: line(6.0, 30.0),
            ruler: line(34.0, 56.0),
            path: line(56.0, 80.0),
            tracks: Rect::from_x_y_ranges(x.clone(), top..=bottom),
            body: Rect::from_x_y_ranges(all.x_range(), top..=bottom),
            legend: Rect::from_x_y_ranges(all.x_range(), bottom..=all.bottom()),
        }
    }
}
