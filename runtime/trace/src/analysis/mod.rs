//! Where the time went.

mod collectives;
mod critical;
mod diff;
mod findings;
mod intervals;
mod links;
mod order;
mod summary;
mod totals;

use std::ops::Range;

pub use self::collectives::{Collective, Split};
pub use self::critical::{CriticalPath, Part, Segment};
pub use self::diff::{Change, Diff, Subject, diff};
pub use self::findings::{Finding, FindingKind};
pub use self::intervals::Intervals;
pub use self::links::{Link, Place};
pub use self::summary::{NameStatistics, Overlap, Statistics, Summary, statistics};
pub use self::totals::Totals;
use crate::{GroupId, Kind, Trace};

/// A rank or a host that has work.
#[derive(Clone, Debug)]
pub struct Activity {
    /// Its group's name.
    pub name: String,
    /// Its group's rank.
    pub rank: Option<u32>,
    /// Its figures.
    pub summary: Summary,
    /// Its strip.
    pub overlap: Overlap,
}

/// Everything that is worked out from a whole trace.
#[derive(Clone, Debug, Default)]
pub struct Analysis {
    /// From the first work or call to the last; the whole trace if it has neither.
    pub time_ns: Range<i64>,
    /// In the order of [`Trace::groups`].
    pub activities: Vec<Activity>,
    /// In order of start.
    pub collectives: Vec<Collective>,
    /// In order of source and destination.
    pub links: Vec<Link>,
    /// The chain that decided when the run ended.
    pub critical_path: CriticalPath,
    /// Failures first, then the costliest. A healthy run has none.
    pub findings: Vec<Finding>,
    /// The total time of the work of each name, the largest first.
    pub work_by_name: Vec<(String, i64)>,
}

impl Analysis {
    /// Takes a few passes over all spans, so run it on the thread that loaded them.
    pub fn new(trace: &Trace) -> Self {
        let order = order::Order::new(trace);
        let collectives = collectives::collectives(trace, &order);
        let critical_path = critical::critical_path(trace, &order, &collectives);
        drop(order);
        let links = links::links(trace);

        let whole = trace.time_ns();
        let activities = (0..)
            .map(GroupId)
            .zip(trace.groups())
            .filter_map(|(id, group)| {
                let (summary, overlap) = summary::measure(trace, id, &whole)?;
                Some(Activity {
                    name: group.name.clone(),
                    rank: group.rank,
                    summary,
                    overlap,
                })
            });
        let work = trace.iter().filter(|(_, span)| span.kind.is_work());
        let names = summary::by_name(trace, work.map(|(id, _)| id), &whole);
        let total = |name: NameStatistics| (trace.name(name.longest).to_owned(), name.total_ns);
        let active = trace
            .spans()
            .iter()
            .filter(|span| span.kind.is_work() || span.kind == Kind::Call);
        let extent = active
            .map(|span| span.time_ns())
            .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));

        let mut analysis = Self {
            time_ns: extent.unwrap_or(whole.clone()),
            activities: activities.collect(),
            collectives,
            links,
            critical_path,
            findings: Vec::new(),
            work_by_name: names.into_iter().map(total).collect(),
        };
        analysis.findings = findings::findings(trace, &analysis);
        analysis
    }

    /// A group's figures and strip, if it has work.
    pub fn activity(&self, group: GroupId) -> Option<&Activity> {
        self.activities.iter().find(|a| a.summary.group == group)
    }
}
