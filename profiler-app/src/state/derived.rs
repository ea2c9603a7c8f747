//! What other threads work out for a document, as its search, range and orders change.

use std::ops::Range;
use std::sync::Arc;

use allfold_trace::{Diff, Matches, Statistics};
use egui::Context;

use super::background::Derived;
use super::document::{Document, Selection};
use super::figures::Figures;
use super::sort::{CollectiveKey, KernelKey, Sort};
use crate::sources::run::Run;

/// A value with the reading of the run whose ids it has.
#[derive(Debug)]
pub(crate) struct Of<T> {
    pub(crate) run: Arc<Run>,
    pub(crate) value: T,
}

/// The rows of a table, as indices into its figures.
#[derive(Debug)]
pub(crate) struct Rows {
    pub(crate) figures: Arc<Figures>,
    pub(crate) order: Vec<usize>,
}

/// A key that is equal to another if it is the very same value.
#[derive(Debug)]
struct Same<T>(Arc<T>);

impl<T> PartialEq for Same<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T> Clone for Same<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

type KernelsKey = (Same<Figures>, Sort<KernelKey>, Option<Same<Of<Matches>>>);

#[derive(Debug, Default)]
pub(super) struct Derivations {
    matches: Derived<(Same<Run>, String), Arc<Of<Matches>>>,
    statistics: Derived<(Same<Run>, Range<i64>), Of<Statistics>>,
    part: Derived<(Same<Run>, Range<i64>), Arc<Figures>>,
    collectives: Derived<(Same<Figures>, Sort<CollectiveKey>), Arc<Rows>>,
    kernels: Derived<KernelsKey, Arc<Rows>>,
    diff: Derived<[Same<Run>; 2], Diff>,
}

impl Document {
    /// What the search found, if there is one.
    pub fn matches(&self) -> Option<&Matches> {
        Some(&self.derived.matches.get()?.value)
    }

    /// The same, unless its ids are those of an earlier reading.
    pub(crate) fn fresh_matches(&self) -> Option<&Matches> {
        let found = self.derived.matches.get()?;
        Arc::ptr_eq(&found.run, &self.run).then_some(&found.value)
    }

    /// The figures of the selected range.
    pub fn statistics(&self) -> Option<&Statistics> {
        Some(&self.range_statistics()?.value)
    }

    pub(crate) fn range_statistics(&self) -> Option<&Of<Statistics>> {
        self.derived.statistics.get()
    }

    /// What the tables and findings show.
    pub(crate) fn figures(&self) -> Arc<Figures> {
        self.derived.part.get().unwrap_or(&self.whole).clone()
    }

    /// Whether those are not yet of the part that was asked for.
    pub(crate) fn is_limiting(&self) -> bool {
        self.focus.is_some() && self.derived.part.get().is_none()
    }

    /// The indices of the collectives, as their table is sorted.
    pub fn collective_order(&self) -> &[usize] {
        (self.derived.collectives.get()).map_or(&[], |rows| &rows.order)
    }

    pub(crate) fn collective_rows(&self) -> Option<Arc<Rows>> {
        self.derived.collectives.get().cloned()
    }

    /// Those that match the search, if there is one.
    pub(crate) fn kernel_rows(&self) -> Option<Arc<Rows>> {
        self.derived.kernels.get().cloned()
    }

    /// What changed from the baseline to this run.
    pub fn diff(&self) -> Option<&Diff> {
        self.derived.diff.get()
    }

    pub(crate) fn is_busy(&self) -> bool {
        let derived = &self.derived;
        derived.matches.is_busy()
            || derived.statistics.is_busy()
            || derived.part.is_busy()
            || derived.collectives.is_busy()
            || derived.kernels.is_busy()
            || derived.diff.is_busy()
    }

    /// Collects what other threads have worked out, and starts what is now needed.
    pub(crate) fn derive(&mut self, ctx: &Context) {
        let (run, query) = (Same(self.run.clone()), self.query.trim());
        let key = (!query.is_empty()).then(|| (run.clone(), query.to_owned()));
        self.derived
            .matches
            .request(ctx, key, |(Same(run), query)| {
                let value = run.trace.search(&query);
                Arc::new(Of { run, value })
            });

        let key = match &self.selection {
            Selection::Range(time_ns) => Some((run.clone(), time_ns.clone())),
            _ => None,
        };
        (self.derived.statistics).request(ctx, key, |(Same(run), time_ns)| {
            let mut value = allfold_trace::statistics(&run.trace, time_ns);
            // Whatever encloses the range is longest, and says least.
            value.names.sort_by_key(|named| !named.kind.is_work());
            Of { run, value }
        });

        let key = (self.focus.as_ref()).map(|focus| (run.clone(), focus.time_ns.clone()));
        (self.derived.part).request(ctx, key, |(Same(run), time_ns)| {
            Arc::new(Figures::new(run, Some(time_ns)))
        });
        self.derive_rows(ctx);

        let key = (self.baseline.clone()).map(|baseline| [Same(baseline), run]);
        self.derived.diff.request(ctx, key, |[baseline, run]| {
            let mut diff = allfold_trace::diff(&baseline.0.analysis, &run.0.analysis);
            // What only one run has goes after what can be compared.
            (diff.collectives).sort_by_key(|change| change.percent().is_none());
            diff
        });

        if self.pending_steps != 0 && !self.derived.matches.is_busy() {
            let steps = std::mem::take(&mut self.pending_steps);
            self.step_through_matches(steps);
            ctx.request_repaint();
        }
    }

    fn derive_rows(&mut self, ctx: &Context) {
        let figures = Same(self.figures());
        let key = Some((figures.clone(), self.collective_sort));
        (self.derived.collectives).request(ctx, key, |(Same(figures), sort)| {
            let order = sort.of_collectives(&figures.analysis().collectives);
            Arc::new(Rows { figures, order })
        });

        let found = self.derived.matches.get().cloned().map(Same);
        let key = Some((figures, self.kernel_sort, found));
        (self.derived.kernels).request(ctx, key, |(Same(figures), sort, found)| {
            let kernels = &figures.analysis().kernels;
            let mut order = sort.of_kernels(kernels);
            if let Some(Same(found)) = found {
                let span = |index: usize| figures.trace().span(kernels[index].longest);
                order.retain(|&index| found.value.contains(span(index)));
            }
            Arc::new(Rows { figures, order })
        });
    }
}
