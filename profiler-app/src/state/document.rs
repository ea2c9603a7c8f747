//! An open run, and where its reader is in it.

use std::ops::Range;
use std::sync::Arc;

use allfold_trace::{Diff, Matches, SpanId, Statistics, Trace};
use egui::{Context, Rect};

use super::background::Derived;
use super::sort::Sort;
use super::timeline::Timeline;
use super::viewport::Viewport;
use crate::sources::loading::Run;

/// What the inspector describes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Selection {
    /// Nothing.
    #[default]
    None,
    /// One span.
    Span(SpanId),
    /// A dragged range of time.
    Range(Range<i64>),
}

/// Which table the panel beneath the timeline shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tab {
    Collectives,
    Links,
    Ranks,
    Findings,
    Comparison,
    Warnings,
}

/// An open run, and where its reader is in it.
#[derive(Debug)]
pub struct Document {
    pub(crate) run: Arc<Run>,
    pub(crate) baseline: Option<Arc<Run>>,
    pub(crate) viewport: Viewport,
    pub(crate) timeline: Timeline,
    pub(crate) selection: Selection,
    /// The spans that belong with the selection: those of its finding or collective.
    pub(crate) related: Vec<SpanId>,
    pub(crate) critical_only: bool,
    pub(crate) tab: Tab,
    pub(crate) sort: Sort,
    pub(crate) query: String,
    /// The match that was visited last.
    pub(crate) visited: Option<usize>,
    /// Steps through the matches that wait for the search to finish.
    pub(crate) pending_steps: isize,
    /// Counts the changes of either run, and so tells what was derived from an earlier one.
    version: u64,
    matches: Derived<(u64, String), Matches>,
    statistics: Derived<(u64, Range<i64>), Statistics>,
    order: Derived<(u64, Sort), Vec<usize>>,
    diff: Derived<u64, Option<Diff>>,
}

impl Document {
    pub(crate) fn new(run: Arc<Run>) -> Self {
        let has_collectives = !run.analysis.collectives.is_empty();
        Self {
            baseline: None,
            viewport: Viewport::new(run.trace.time_ns().end),
            timeline: Timeline::default(),
            selection: Selection::None,
            related: Vec::new(),
            critical_only: false,
            tab: if has_collectives {
                Tab::Collectives
            } else {
                Tab::Ranks
            },
            sort: Sort::default(),
            query: String::new(),
            visited: None,
            pending_steps: 0,
            version: 0,
            matches: Derived::default(),
            statistics: Derived::default(),
            order: Derived::default(),
            diff: Derived::default(),
            run,
        }
    }

    /// The trace.
    pub fn trace(&self) -> &Trace {
        &self.run.trace
    }

    /// The time that the timeline shows.
    pub fn visible_ns(&self) -> Range<i64> {
        self.viewport.time_ns()
    }

    /// What is selected.
    pub fn selection(&self) -> &Selection {
        &self.selection
    }

    /// Where the last frame put a span, unless its row was folded or scrolled away.
    pub fn span_rect(&self, id: SpanId) -> Option<Rect> {
        self.timeline.span_rect(self.trace(), &self.viewport, id)
    }

    /// What the search found, if there is one.
    pub fn matches(&self) -> Option<&Matches> {
        self.matches.get()
    }

    /// The figures of the selected range.
    pub fn statistics(&self) -> Option<&Statistics> {
        self.statistics.get()
    }

    /// The indices of the collectives, as their table is sorted.
    pub fn collective_order(&self) -> &[usize] {
        self.order.get().map_or(&[], Vec::as_slice)
    }

    /// What changed from the baseline to this run.
    pub fn diff(&self) -> Option<&Diff> {
        self.diff.get()?.as_ref()
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.matches.is_busy()
            || self.statistics.is_busy()
            || self.order.is_busy()
            || self.diff.is_busy()
    }

    /// Takes a newer reading of a followed source.
    pub(crate) fn update(&mut self, run: Arc<Run>) {
        let (old, new) = (self.trace(), &run.trace);
        // A file that was replaced by a shorter one would leave ids that point at nothing.
        if old.spans().is_empty()
            || new.tracks().len() < old.tracks().len()
            || new.spans().len() < old.spans().len()
            || new.groups().len() < old.groups().len()
        {
            *self = Self {
                baseline: self.baseline.take(),
                query: std::mem::take(&mut self.query),
                ..Self::new(run)
            };
        } else {
            if let Selection::Span(id) = self.selection
                && (old.name(id), old.span(id).track) != (new.name(id), new.span(id).track)
            {
                self.select(Selection::None);
            }
            self.run = run;
        }
        self.runs_changed();
    }

    pub(crate) fn set_baseline(&mut self, baseline: Option<Arc<Run>>) {
        self.tab = if baseline.is_some() {
            Tab::Comparison
        } else {
            Tab::Collectives
        };
        self.baseline = baseline;
        self.runs_changed();
    }

    /// Whether a dropped file is the baseline. A modifier key cannot say so: during a drag the
    /// keyboard belongs to the other window.
    pub(crate) fn awaits_baseline(&self) -> bool {
        self.tab == Tab::Comparison && self.baseline.is_none()
    }

    /// What to add to the baseline's times so that the first work of both runs lines up.
    pub(crate) fn baseline_shift_ns(&self, baseline: &Run) -> i64 {
        self.run.analysis.time_ns.start - baseline.analysis.time_ns.start
    }

    fn runs_changed(&mut self) {
        self.version += 1;
        let baseline_end_ns = self.baseline.as_deref().map_or(0, |baseline| {
            (baseline.analysis.time_ns.end).saturating_add(self.baseline_shift_ns(baseline))
        });
        self.viewport
            .set_end(self.trace().time_ns().end.max(baseline_end_ns));
    }

    /// Collects what other threads have worked out, and starts what is now needed.
    pub(crate) fn derive(&mut self, ctx: &Context) {
        let (version, query) = (self.version, self.query.trim());
        let run = self.run.clone();
        let key = (!query.is_empty()).then(|| (version, query.to_owned()));
        self.matches
            .request(ctx, key, move |key| run.trace.search(&key.1));

        let run = self.run.clone();
        let key = match &self.selection {
            Selection::Range(time_ns) => Some((version, time_ns.clone())),
            _ => None,
        };
        (self.statistics).request(ctx, key, move |key| {
            let mut statistics = allfold_trace::statistics(&run.trace, key.1);
            // Whatever encloses the range is longest, and says least.
            statistics.names.sort_by_key(|named| !named.kind.is_work());
            statistics
        });

        let run = self.run.clone();
        let key = Some((version, self.sort));
        self.order
            .request(ctx, key, move |key| key.1.order(&run.analysis.collectives));

        let (run, baseline) = (self.run.clone(), self.baseline.clone());
        self.diff
            .request(ctx, baseline.is_some().then_some(version), move |_| {
                let mut diff = allfold_trace::diff(&baseline?.analysis, &run.analysis);
                // What only one run has goes after what can be compared.
                diff.collectives
                    .sort_by_key(|change| change.percent().is_none());
                Some(diff)
            });

        if self.pending_steps != 0 && !self.matches.is_busy() {
            let steps = std::mem::take(&mut self.pending_steps);
            self.step_through_matches(steps);
            ctx.request_repaint();
        }
    }

    fn step_through_matches(&mut self, steps: isize) {
        let Some(matches) = self.matches().filter(|matches| !matches.spans.is_empty()) else {
            return;
        };
        let from = self
            .visited
            .map_or(-isize::from(steps > 0), |at| at as isize);
        let at = (from + steps).rem_euclid(matches.spans.len() as isize) as usize;
        self.go_to(matches.spans[at]);
        self.visited = Some(at);
    }

    pub(crate) fn select(&mut self, selection: Selection) {
        let collective = match selection {
            Selection::Span(id) => self.run.collective_of(id),
            _ => None,
        };
        self.related = collective.map_or_else(Vec::new, |collective| collective.spans.clone());
        self.selection = selection;
    }

    /// Selects a span and moves the view no more than it takes to see it.
    pub(crate) fn go_to(&mut self, id: SpanId) {
        self.select(Selection::Span(id));
        self.timeline.reveal = Some(id);
        let (span, view) = (*self.trace().span(id), self.visible_ns());
        let length_ns = span.duration_ns();
        if length_ns < (view.end - view.start) / 200 {
            let margin_ns = length_ns.saturating_mul(8);
            self.viewport
                .frame(span.start_ns - margin_ns..span.end_ns.saturating_add(margin_ns));
        } else if span.end_ns < view.start || span.start_ns > view.end {
            self.viewport.centre_on(span.start_ns.midpoint(span.end_ns));
        }
    }

    /// Zooms to the evidence of a finding or a collective, and selects `first` of it.
    pub(crate) fn zoom_to(&mut self, first: SpanId, spans: &[SpanId], time_ns: Range<i64>) {
        self.select(Selection::Span(first));
        self.related.extend(spans);
        self.timeline.reveal = Some(first);
        self.viewport.frame(time_ns);
    }

    /// Fills the view with the selection, or with everything if there is none.
    pub(crate) fn frame_selection(&mut self) {
        match self.selection.clone() {
            Selection::None => self.viewport = self.viewport.whole(),
            Selection::Range(time_ns) => self.viewport.frame(time_ns),
            Selection::Span(id) => {
                self.viewport.frame(self.trace().span(id).time_ns());
                self.timeline.reveal = Some(id);
            }
        }
    }
}
