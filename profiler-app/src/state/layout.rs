//! What is folded, and so how far down each group and row is.

use std::collections::{HashMap, HashSet};

use allfold_trace::{FindingKind, Group, GroupId, SpanId, Trace, TrackId};
use egui::Rangef;

use crate::sources::run::Run;

pub(crate) const HEADER_HEIGHT: f32 = 28.0;
pub(crate) const ROW_HEIGHT: f32 = 18.0;
const BASELINE_HEIGHT: f32 = 22.0;
const COUNTER_HEIGHT: f32 = 24.0;
const TRACK_PADDING: f32 = 2.0;

/// Which groups and tracks show all that they have.
#[derive(Debug, Default)]
pub(crate) struct Folds {
    /// By name, since a group's id changes when a followed run gains a rank.
    groups: HashMap<String, bool>,
    open_by_default: bool,
    deep_tracks: HashSet<TrackId>,
    pub(crate) shows_counters: bool,
}

impl Folds {
    /// Opens as much as fits into `height`, a late or missing rank first. Every rank's strip stays in view.
    pub(crate) fn fitting(run: &Run, height: f32, compares: bool) -> Self {
        let mut folds = Self::default();
        let trace = &run.trace;
        let late = run
            .analysis
            .findings
            .iter()
            .find_map(|finding| match finding.kind {
                FindingKind::LateRank(rank) => Some(rank),
                FindingKind::Stuck | FindingKind::Failed => finding.rank,
                _ => None,
            });
        let mut groups: Vec<_> = trace.groups().iter().collect();
        groups.sort_by_key(|group| late.is_none() || group.rank != late);
        let mut used = Layout::new(run, &folds, compares).height;
        // With one group there is no other strip to push out of view.
        let is_alone = run.analysis.activities.len() <= 1;
        folds.open_by_default = true;
        for group in groups {
            let heights = group
                .tracks
                .iter()
                .map(|&id| track_height(folds.rows(trace, id)));
            let needed: f32 = heights.sum();
            let fits = is_alone || used + needed <= height + TRACK_PADDING;
            used += if fits { needed } else { 0.0 };
            folds.groups.insert(group.name.clone(), fits);
        }
        let is_all_open = folds.all_open(trace);
        folds.shows_counters = true;
        folds.shows_counters =
            is_alone || is_all_open && Layout::new(run, &folds, compares).height <= height;
        folds
    }

    pub(crate) fn is_open(&self, group: &Group) -> bool {
        *self
            .groups
            .get(&group.name)
            .unwrap_or(&self.open_by_default)
    }

    pub(crate) fn toggle_group(&mut self, group: &Group) {
        self.groups.insert(group.name.clone(), !self.is_open(group));
    }

    /// Opens every group, or closes them if all are open.
    pub(crate) fn toggle_all(&mut self, trace: &Trace) {
        self.open_by_default = !self.all_open(trace);
        self.groups.clear();
    }

    pub(crate) fn all_open(&self, trace: &Trace) -> bool {
        trace.groups().iter().all(|group| self.is_open(group))
    }

    pub(crate) fn toggle_track(&mut self, id: TrackId) {
        if !self.deep_tracks.remove(&id) {
            self.deep_tracks.insert(id);
        }
    }

    /// Opens whatever hides a span.
    pub(crate) fn uncover(&mut self, trace: &Trace, id: SpanId) {
        let span = trace.span(id);
        self.groups
            .insert(trace.group(trace.group_of(id)).name.clone(), true);
        if usize::from(span.row) >= self.rows(trace, span.track) {
            self.deep_tracks.insert(span.track);
        }
    }

    fn rows(&self, trace: &Trace, id: TrackId) -> usize {
        match self.deep_tracks.contains(&id) {
            true => trace.track(id).rows.len(),
            false => folded_rows(trace, id),
        }
    }
}

/// How many rows a track shows until it is unfolded. Host stacks run dozens deep.
pub(crate) fn folded_rows(trace: &Trace, id: TrackId) -> usize {
    let track = trace.track(id);
    match track.rows.len() {
        rows if track.has_work => rows.min(4),
        rows @ ..=2 => rows,
        _ => 1,
    }
}

fn track_height(rows: usize) -> f32 {
    rows as f32 * ROW_HEIGHT + 2.0 * TRACK_PADDING
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Content {
    /// A group's name and strip.
    Header(GroupId),
    /// The strip of the same group in the baseline.
    Baseline(GroupId),
    Track {
        id: TrackId,
        rows: usize,
    },
    /// One of the run's counters, by its index.
    Counter(usize),
}

/// A horizontal band of the timeline. Heights count from the top of the first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Band {
    pub(crate) content: Content,
    pub(crate) y: Rangef,
}

impl Band {
    pub(crate) fn row_y(&self, row: usize) -> Rangef {
        let top = self.y.min + TRACK_PADDING + row as f32 * ROW_HEIGHT;
        Rangef::new(top, top + ROW_HEIGHT - 1.0)
    }

    /// The row at `y`, or the nearest above it.
    pub(crate) fn row_at(&self, y: f32) -> usize {
        ((y - self.y.min - TRACK_PADDING) / ROW_HEIGHT) as usize
    }
}

#[derive(Debug, Default)]
pub(crate) struct Layout {
    bands: Vec<Band>,
    /// The band of each group, and of each track that has one.
    headers: Vec<usize>,
    tracks: Vec<Option<usize>>,
    pub(crate) height: f32,
}

impl Layout {
    pub(crate) fn new(run: &Run, folds: &Folds, compares: bool) -> Self {
        let (trace, mut counters) = (&run.trace, run.counters.iter().enumerate().peekable());
        let mut layout = Self {
            tracks: vec![None; trace.tracks().len()],
            ..Self::default()
        };
        for (group, index) in trace.groups().iter().zip(0..) {
            let header = layout.add(Content::Header(GroupId(index)), HEADER_HEIGHT);
            layout.headers.push(header);
            if compares && group.tracks.iter().any(|&id| trace.track(id).has_work) {
                layout.add(Content::Baseline(GroupId(index)), BASELINE_HEIGHT);
            }
            for &id in run.tracks[index as usize]
                .iter()
                .filter(|_| folds.is_open(group))
            {
                let rows = folds.rows(trace, id);
                let band = layout.add(Content::Track { id, rows }, track_height(rows));
                layout.tracks[id.0 as usize] = Some(band);
            }
            while let Some((counter, _)) = counters.next_if(|it| it.1.group == GroupId(index)) {
                if folds.shows_counters && folds.is_open(group) {
                    layout.add(Content::Counter(counter), COUNTER_HEIGHT);
                }
            }
        }
        layout
    }

    fn add(&mut self, content: Content, height: f32) -> usize {
        let y = Rangef::new(self.height, self.height + height);
        self.height = y.max;
        self.bands.push(Band { content, y });
        self.bands.len() - 1
    }

    pub(crate) fn bands_in(&self, y: Rangef) -> &[Band] {
        let rest = &self.bands[self.bands.partition_point(|band| band.y.max <= y.min)..];
        &rest[..rest.partition_point(|band| band.y.min <= y.max)]
    }

    /// A span's row, unless it is folded away.
    pub(crate) fn row_y(&self, trace: &Trace, id: SpanId) -> Option<Rangef> {
        let span = trace.span(id);
        let band = &self.bands[(*self.tracks.get(span.track.0 as usize)?)?];
        let row = usize::from(span.row);
        matches!(band.content, Content::Track { rows, .. } if row < rows).then(|| band.row_y(row))
    }

    pub(crate) fn strip_y(&self, group: GroupId) -> Rangef {
        self.bands[self.headers[group.0 as usize]].y.shrink(6.0)
    }

    /// A span's row, or else what stands in for it: its track's last row, or its group's strip.
    pub(crate) fn span_y(&self, trace: &Trace, id: SpanId) -> Rangef {
        let span = trace.span(id);
        match self.tracks[span.track.0 as usize].map(|band| self.bands[band]) {
            Some(
                band @ Band {
                    content: Content::Track { rows, .. },
                    ..
                },
            ) => band.row_y(usize::from(span.row).min(rows - 1)),
            _ => self.strip_y(trace.group_of(id)),
        }
    }
}
