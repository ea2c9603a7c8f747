//! The figures of several ranks as one.

use super::{Activity, Analysis, Split, Summary};

/// Transfers that are less than one part in so many of the time tell nothing about overlap.
const NEGLIGIBLE: i64 = 100;

/// Sums over ranks, so each can be longer than the run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// The user's kernels.
    pub compute_ns: i64,
    /// Comm or copies during compute.
    pub hidden_ns: i64,
    /// Comm or copies with no compute.
    pub exposed_ns: i64,
}

impl Totals {
    /// Adds summaries up.
    pub fn of<'a>(summaries: impl IntoIterator<Item = &'a Summary>) -> Self {
        summaries.into_iter().fold(Self::default(), |sum, s| Self {
            compute_ns: sum.compute_ns.saturating_add(s.compute_ns),
            hidden_ns: sum.hidden_ns.saturating_add(s.hidden_ns),
            exposed_ns: sum.exposed_ns.saturating_add(s.exposed_ns),
        })
    }

    /// Comm or copies, hidden or not.
    pub fn transfer_ns(&self) -> i64 {
        self.hidden_ns.saturating_add(self.exposed_ns)
    }

    fn hidden_share(&self, span_ns: i64) -> Option<f64> {
        let transfer_ns = self.transfer_ns();
        (transfer_ns > span_ns / NEGLIGIBLE).then(|| self.hidden_ns as f64 / transfer_ns as f64)
    }
}

impl Activity {
    /// The share of its comm and copies that ran during compute, unless they are negligible.
    pub fn hidden_share(&self) -> Option<f64> {
        Totals::of([&self.summary]).hidden_share(self.summary.span_ns)
    }
}

impl Analysis {
    /// Where the time of all collectives went. One pass over them.
    pub fn total_split(&self) -> Split {
        let splits = self.collectives.iter().map(|collective| collective.split);
        splits.fold(Split::default(), |sum, split| Split {
            waiting_ns: sum.waiting_ns.saturating_add(split.waiting_ns),
            queued_ns: sum.queued_ns.saturating_add(split.queued_ns),
            transfer_ns: sum.transfer_ns.saturating_add(split.transfer_ns),
            arithmetic_ns: sum.arithmetic_ns.saturating_add(split.arithmetic_ns),
            relay_ns: sum.relay_ns.saturating_add(split.relay_ns),
        })
    }

    /// The share of all comm and copies that ran during compute, unless they are negligible.
    pub fn hidden_share(&self) -> Option<f64> {
        let spans_ns = self.activities.iter().map(|it| it.summary.span_ns);
        self.totals()
            .hidden_share(spans_ns.fold(0, i64::saturating_add))
    }

    /// The sums over every rank and host.
    pub fn totals(&self) -> Totals {
        Totals::of(self.activities.iter().map(|activity| &activity.summary))
    }
}
