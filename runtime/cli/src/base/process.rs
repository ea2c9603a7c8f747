//! Which process of its job this one is. Without a launcher, it is the first and only one.

use std::sync::OnceLock;

use super::error::{Result, usage};

static INDEX_AND_COUNT: OnceLock<(usize, usize)> = OnceLock::new();

/// Records what joining the job has found.
pub(crate) fn set(index: usize, count: usize) {
    INDEX_AND_COUNT.get_or_init(|| (index, count));
}

/// This process's number.
pub(crate) fn index() -> usize {
    INDEX_AND_COUNT.get().map_or(0, |&(index, _)| index)
}

/// How many processes the job has.
pub(crate) fn count() -> usize {
    INDEX_AND_COUNT.get().map_or(1, |&(_, count)| count)
}

/// Whether this is the process that prints and writes the results.
pub(crate) fn is_first() -> bool {
    index() == 0
}

/// Refuses what has no meaning across processes.
pub(crate) fn require_alone(what: &str) -> Result<()> {
    match count() {
        1 => Ok(()),
        count => Err(usage!(
            "{what} works within one process, and this job has {count}; start it without the launcher"
        )),
    }
}
