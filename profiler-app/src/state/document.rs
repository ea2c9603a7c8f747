//! An open run, and where its reader is in it.

use std::ops::Range;
use std::sync::Arc;

use allfold_trace::{FindingKind, GroupId, SpanId, Step, Trace};
use egui::Rect;

use super::derived::Derivations;
use super::figures::{Figures, Focus};
use super::sort::{CollectiveKey, KernelKey, Sort};
use super::timeline::Timeline;
use super::viewport::Viewport;
use crate::sources::run::Run;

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
    Findings,
    Ongoing,
    Steps,
    Collectives,
    Kernels,
    Idle,
    Links,
    Ranks,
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
    pub(crate) focus: Option<Focus>,
    pub(crate) critical_only: bool,
    pub(crate) colours_by_name: bool,
    pub(crate) tab: Tab,
    pub(crate) collective_sort: Sort<CollectiveKey>,
    pub(crate) kernel_sort: Sort<KernelKey>,
    /// The one group whose gaps are listed.
    pub(crate) idle_group: Option<GroupId>,
    pub(crate) query: String,
    /// The match that was visited last.
    pub(crate) visited: Option<usize>,
    /// Steps through the matches that wait for the search to finish.
    pub(crate) pending_steps: isize,
    pub(super) whole: Arc<Figures>,
    pub(super) derived: Derivations,
}

fn is_stuck(run: &Run) -> bool {
    (run.analysis.findings.iter()).any(|finding| finding.kind == FindingKind::Stuck)
}

/// Where the timeline begins, which is later than 0 once a followed run has left spans behind.
fn first_ns(run: &Run) -> i64 {
    match run.trace.earlier_spans() {
        0 => 0,
        _ => run.trace.time_ns().start,
    }
}

impl Document {
    pub(crate) fn new(run: Arc<Run>) -> Self {
        Self {
            baseline: None,
            viewport: Viewport::new(first_ns(&run)..run.trace.time_ns().end),
            timeline: Timeline::default(),
            selection: Selection::None,
            related: Vec::new(),
            focus: None,
            critical_only: false,
            colours_by_name: false,
            tab: match () {
                () if is_stuck(&run) => Tab::Ongoing,
                () if run.analysis.collectives.is_empty() => Tab::Kernels,
                () => Tab::Collectives,
            },
            collective_sort: Sort::default(),
            kernel_sort: Sort::default(),
            idle_group: None,
            query: String::new(),
            visited: None,
            pending_steps: 0,
            whole: Arc::new(Figures::new(run.clone(), None)),
            derived: Derivations::default(),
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

    /// The time to which the tables and findings are limited.
    pub fn limited_to_ns(&self) -> Option<Range<i64>> {
        Some(self.focus.as_ref()?.time_ns.clone())
    }

    /// Takes a newer reading of a followed source.
    pub(crate) fn update(&mut self, run: Arc<Run>) {
        let old = self.run.clone();
        // The file may have been replaced by another run's.
        if old.trace.spans().is_empty() || run.ended_spans() < old.ended_spans() {
            *self = Self {
                baseline: self.baseline.take(),
                query: std::mem::take(&mut self.query),
                ..Self::new(run)
            };
            return self.fit_viewport();
        }
        match (is_stuck(&old), is_stuck(&run)) {
            // The groups are folded anew, to open the one that the others wait for.
            (false, true) => (self.tab, self.timeline.areas) = (Tab::Ongoing, None),
            (true, false) if self.tab == Tab::Ongoing => self.tab = Tab::Collectives,
            _ => {}
        }
        let carry = |id| run.carried(&old, id);
        if let Selection::Span(id) = self.selection {
            self.selection = carry(id).map_or(Selection::None, Selection::Span);
        }
        self.related = self.related.drain(..).filter_map(carry).collect();
        self.timeline.reveal = self.timeline.reveal.and_then(carry);
        self.whole = Arc::new(Figures::new(run.clone(), None));
        self.run = run;
        self.fit_viewport();
    }

    pub(crate) fn set_baseline(&mut self, baseline: Option<Arc<Run>>) {
        self.tab = if baseline.is_some() {
            Tab::Comparison
        } else {
            Tab::Collectives
        };
        self.baseline = baseline;
        self.fit_viewport();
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

    fn fit_viewport(&mut self) {
        let baseline_end_ns = self.baseline.as_deref().map_or(0, |baseline| {
            (baseline.analysis.time_ns.end).saturating_add(self.baseline_shift_ns(baseline))
        });
        self.viewport
            .set_extent(first_ns(&self.run)..self.trace().time_ns().end.max(baseline_end_ns));
    }

    pub(super) fn step_through_matches(&mut self, steps: isize) {
        let Some(matches) = self
            .fresh_matches()
            .filter(|matches| !matches.spans.is_empty())
        else {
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

    /// Selects a range, and limits the tables and findings to it.
    pub(crate) fn limit_to(&mut self, time_ns: Range<i64>, step: Option<String>) {
        self.select(Selection::Range(time_ns.clone()));
        self.focus = Some(Focus { time_ns, step });
    }

    /// Goes back to the figures of the whole run.
    pub(crate) fn unlimit(&mut self) {
        self.focus = None;
        if let Selection::Range(_) = self.selection {
            self.select(Selection::None);
        }
    }

    pub(crate) fn go_to_step(&mut self, step: &Step) {
        self.limit_to(step.time_ns.clone(), Some(step.name.clone()));
        self.viewport.frame(step.time_ns.clone());
    }

    /// Goes to the step after the present one, or before it.
    pub(crate) fn next_step(&mut self, is_forward: bool) {
        let run = self.run.clone();
        let (steps, from_ns) = (&run.analysis.steps, self.limited_to_ns().map(|it| it.start));
        let next = match is_forward {
            true => (steps.iter()).find(|it| from_ns.is_none_or(|ns| it.time_ns.start > ns)),
            false => (steps.iter()).rfind(|it| from_ns.is_none_or(|ns| it.time_ns.start < ns)),
        };
        next.into_iter().for_each(|step| self.go_to_step(step));
    }

    /// As [`go_to`](Self::go_to), for a span of a reading that may be an earlier one.
    pub(crate) fn go_to_span_of(&mut self, run: &Run, id: SpanId) {
        self.run
            .carried(run, id)
            .into_iter()
            .for_each(|id| self.go_to(id));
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

    /// Zooms to the evidence of a finding or a collective of `run`, and selects the first of `spans`.
    pub(crate) fn zoom_to(
        &mut self,
        run: &Run,
        spans: impl IntoIterator<Item = SpanId>,
        time_ns: Range<i64>,
    ) {
        let spans = Vec::from_iter(spans.into_iter().filter_map(|id| self.run.carried(run, id)));
        self.timeline.reveal = spans.first().copied();
        self.select(
            self.timeline
                .reveal
                .map_or(Selection::None, Selection::Span),
        );
        self.related.extend(spans);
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
