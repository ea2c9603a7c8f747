//! Two runs side by side.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::{Analysis, Kernel, Part};
use crate::units;

/// What a time is of.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    /// The whole run.
    Total,
    /// The collectives of one operation and size.
    Collectives {
        /// Such as `all_reduce`.
        operation: Arc<str>,
        /// Their size, if the trace says.
        bytes: Option<u64>,
    },
    /// A part of the critical path.
    Path(Part),
    /// A figure of a rank or a host.
    Figure {
        /// The name of its group.
        group: String,
        /// Its number, if it is a rank that has one.
        rank: Option<u32>,
        /// Such as `idle`. Scripts rely on these.
        figure: &'static str,
    },
    /// The work of one name.
    Work(String),
    /// The host scopes of one name.
    Scope(String),
}

impl Subject {
    fn label(&self) -> String {
        match self {
            Self::Total => "whole run".into(),
            Self::Collectives { operation, bytes } => match *bytes {
                // Sizes that round to one text must stay apart.
                Some(bytes) if !bytes.is_power_of_two() => format!("{operation}, {bytes} B"),
                Some(bytes) => format!("{operation}, {}", units::bytes(bytes)),
                None => operation.to_string(),
            },
            Self::Path(part) => part.label().into(),
            Self::Figure { group, figure, .. } => format!("{group} {figure}"),
            Self::Work(name) | Self::Scope(name) => name.clone(),
        }
    }
}

/// One time in both runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// What was measured.
    pub subject: Subject,
    /// That, in words.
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
    /// The total time of the work and the host scopes of each name, the largest difference first.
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
pub fn diff(before: &Analysis, after: &Analysis) -> Diff {
    let compare = |figures: fn(&Analysis) -> Figures| pair(figures(before), figures(after));
    let length = |run: &Analysis| Some(run.time_ns.end - run.time_ns.start);
    let mut names = compare(|run| {
        let total = |row: &Kernel| match row.is_scope {
            true => (Subject::Scope(row.name.to_string()), row.total_ns),
            false => (Subject::Work(row.name.to_string()), row.total_ns),
        };
        run.kernels.iter().map(total).collect()
    });
    names.sort_by_key(|c| -(c.after_ns.unwrap_or(0) - c.before_ns.unwrap_or(0)).abs());
    Diff {
        total: Change {
            subject: Subject::Total,
            name: Subject::Total.label(),
            before_ns: length(before),
            after_ns: length(after),
        },
        collectives: compare(collectives),
        critical_path: compare(|run| {
            let total = |part: Part| (Subject::Path(part), run.critical_path.total_ns(part));
            Part::ALL.map(total).into()
        }),
        ranks: compare(ranks),
        names,
    }
}

type Figures = Vec<(Subject, i64)>;

/// Joins figures by subject, in order of first appearance. Those of one subject in one run add up.
fn pair(before: Figures, after: Figures) -> Vec<Change> {
    let (mut changes, mut places) = (Vec::new(), HashMap::default());
    for (figures, is_before) in [(before, true), (after, false)] {
        for (subject, ns) in figures {
            let place = *places.entry(subject.clone()).or_insert_with(|| {
                changes.push(Change {
                    name: subject.label(),
                    subject,
                    before_ns: None,
                    after_ns: None,
                });
                changes.len() - 1
            });
            let side = match is_before {
                true => &mut changes[place].before_ns,
                false => &mut changes[place].after_ns,
            };
            *side = Some(side.unwrap_or(0).saturating_add(ns));
        }
    }
    changes
}

fn collectives(run: &Analysis) -> Figures {
    let mut lengths = BTreeMap::<_, Vec<i64>>::new();
    for collective in run.collectives.iter().filter(|c| !c.failed && !c.is_open) {
        let key = (collective.operation.clone(), collective.bytes);
        lengths
            .entry(key)
            .or_default()
            .push(collective.duration_ns());
    }
    let median = |((operation, bytes), mut lengths): ((_, Option<u64>), Vec<i64>)| {
        lengths.sort_unstable();
        let subject = Subject::Collectives { operation, bytes };
        (subject, lengths[lengths.len() / 2])
    };
    lengths.into_iter().map(median).collect()
}

fn ranks(run: &Analysis) -> Figures {
    let figures = run.activities.iter().flat_map(|activity| {
        let summary = &activity.summary;
        let figures = [
            ("idle", summary.idle_ns),
            ("compute", summary.compute_ns),
            ("comm", summary.comm_ns),
            ("copy", summary.copy_ns),
            ("exposed", summary.exposed_ns),
        ];
        figures.map(|(figure, ns)| {
            let (group, rank) = (activity.name.clone(), activity.rank);
            (
                Subject::Figure {
                    group,
                    rank,
                    figure,
                },
                ns,
            )
        })
    });
    figures.collect()
}
