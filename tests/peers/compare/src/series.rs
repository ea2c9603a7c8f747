//! One figure for each round, and the ratio of two.

use std::fmt;

#[derive(Default)]
pub struct Series(Vec<f64>);

impl Series {
    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    pub fn median(&self) -> f64 {
        median(&self.0)
    }

    pub fn range(&self) -> (f64, f64) {
        let widen = |(least, most): (f64, f64), &value| (least.min(value), most.max(value));
        self.0.iter().fold((f64::INFINITY, 0.0), widen)
    }

    /// The ratio within each round, so that a slow minute cancels out.
    pub fn over(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(a, b)| a / b).collect())
    }

    /// The median of times in microseconds, with its unit.
    pub fn time(&self) -> String {
        match self.median() {
            us @ ..9.95 => format!("{us:.1} µs"),
            us @ ..999.5 => format!("{us:.0} µs"),
            us @ ..9995.0 => format!("{:.2} ms", us / 1e3),
            us => format!("{:.1} ms", us / 1e3),
        }
    }
}

/// A ratio: the median, and the range in brackets.
impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (least, most) = self.range();
        write!(f, "{:.2} ({least:.2}–{most:.2})", self.median())
    }
}

pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2])
}
