//! Markdown tables, and their cells.

use std::fmt;

pub struct Table<const COLUMNS: usize>(Vec<[String; COLUMNS]>);

impl<const COLUMNS: usize> Table<COLUMNS> {
    pub fn new(head: [&str; COLUMNS]) -> Self {
        Self(vec![
            head.map(str::to_owned),
            head.map(|_| "---".to_owned()),
        ])
    }

    pub fn row(&mut self, cells: [&dyn fmt::Display; COLUMNS]) {
        self.0.push(cells.map(ToString::to_string));
    }
}

impl<const COLUMNS: usize> fmt::Display for Table<COLUMNS> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.0.iter()).try_for_each(|row| writeln!(f, "| {} |", row.join(" | ")))
    }
}

/// A whole number of KiB or MiB.
pub fn size(bytes: usize) -> String {
    match bytes.trailing_zeros() {
        20.. => format!("{} MiB", bytes >> 20),
        _ => format!("{} KiB", bytes >> 10),
    }
}
