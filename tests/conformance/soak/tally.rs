//! What a soak has checked, by the kind of ranks that it ran on.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;

use allfold::{DeviceKind, Rank};

const COLUMNS: [&str; 3] = ["GPU ranks", "GPU and CPU", "CPU ranks"];

/// What else the group was doing when it made a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Traffic {
    /// Nothing.
    Alone,
    /// Nothing but the rest of a long burst.
    Burst,
    /// Other sub-groups and pairs were making calls.
    SideBySide,
    /// Sub-groups that never pause were competing with the whole group.
    Crowded,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Row {
    /// Calls that succeeded and were right: one for all the ranks that took part.
    Collectives(Traffic),
    /// A fault that struck.
    Fault(String),
}

#[derive(Default)]
pub(super) struct Tally(Mutex<BTreeMap<Row, [usize; 3]>>);

impl Tally {
    pub(super) fn add(&self, row: Row, ranks: &[Rank], count: usize) {
        let is_cpu = |rank: &Rank| rank.info().kind() == DeviceKind::Cpu;
        let column = usize::from(ranks.iter().any(is_cpu)) + usize::from(ranks.iter().all(is_cpu));
        self.0.lock().unwrap().entry(row).or_default()[column] += count;
    }

    /// The count where some rank was a GPU.
    pub(super) fn with_gpus(&self, row: &Row) -> usize {
        self.0
            .lock()
            .unwrap()
            .get(row)
            .map_or(0, |counts| counts[0] + counts[1])
    }

    /// All the collectives, in each column.
    pub(super) fn collectives(&self) -> [usize; 3] {
        let rows = self.0.lock().unwrap();
        let rows = rows
            .iter()
            .filter(|(row, _)| matches!(row, Row::Collectives(_)));
        [0, 1, 2].map(|column| rows.clone().map(|(_, counts)| counts[column]).sum())
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |title: &str, cells: [String; 3]| {
            writeln!(
                f,
                "{title:<24}{}",
                cells.map(|cell| format!("{cell:>13}")).concat()
            )
        };
        line("", COLUMNS.map(str::to_owned))?;
        line(
            "collectives",
            self.collectives().map(|count| count.to_string()),
        )?;
        for (row, counts) in self.0.lock().unwrap().iter() {
            let title = match row {
                Row::Collectives(traffic) => format!("  {traffic:?}"),
                Row::Fault(name) => name.clone(),
            };
            line(&title, counts.map(|count| count.to_string()))?;
        }
        Ok(())
    }
}
