//! Two runs side by side.

use super::Analysis;

/// One time in both runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// What was measured.
    pub name: String,
    /// In the first run, if it has it.
    pub before_ns: Option<i64>,
    /// In the second.
    pub after_ns: Option<i64>,
}

impl Change {
    /// How much longer the second took, if both have it and the first is not 0.
    pub fn percent(&self) -> Option<f64> {
        let (before, after) = (self.before_ns.filter(|&ns| ns > 0)?, self.after_ns?);
        Some((after - before) as f64 * 100.0 / before as f64)
    }
}

/// What differs between two runs.
#[derive(Clone, Debug)]
pub struct Diff {
    /// From the first work or call to the last.
    pub total: Change,
    /// The median length of the collectives of each name and size.
    pub collectives: Vec<Change>,
    /// Each part of the critical path.
    pub critical_path: Vec<Change>,
    /// Each rank's idle, compute, comm, copy and exposed time.
    pub ranks: Vec<Change>,
    /// The total time of the work of each name, the largest difference first.
    pub names: Vec<Change>,
}

impl Diff {
    /// Of the total and the collectives, those that grew by more than `percent`. The other figures
    /// explain a change, and can grow in a run that got faster.
    pub fn regressions(&self, percent: f64) -> impl Iterator<Item = &Change> {
        let judged = std::iter::once(&self.total).chain(&self.collectives);
        judged.filter(move |change| change.percent().is_some_and(|grown| grown > percent))
    }
}

/// Compares two runs.
pub fn diff(_before: &Analysis, _after: &Analysis) -> Diff {
    unimplemented!()
}
