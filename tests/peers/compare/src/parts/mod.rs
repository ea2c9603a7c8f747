//! One module for each table.

pub mod baselines;
pub mod lines;
pub mod own;
pub mod plain;
pub mod processes;
pub mod scaling;
pub mod small;
pub mod sum;

const OWN: &str = "all-reduce --buffers own";
const PLAIN: &str = "all-reduce --buffers plain --memory discrete";

/// The timed iterations of one turn.
fn iterations(bytes: usize) -> usize {
    ((32 << 20) / bytes).clamp(5, 200)
}
