//! Which runs `--threshold` can judge. One that is incomplete would pass for a fast one.

use std::path::Path;

use allfold_trace::{Analysis, Trace};

use crate::base::error::{Result, usage};

/// Refuses anything but one whole run, and returns its ranks.
pub(super) fn check_run(path: &Path, trace: &Trace, analysis: &Analysis) -> Result<Vec<u32>> {
    let ranks: Vec<_> = trace.groups().iter().filter_map(|g| g.rank).collect();
    let flaw = if trace.is_cut_off() {
        "is cut off".into()
    } else if let Some(file) = trace.left_out().first() {
        format!(
            "holds {}, which could not be read as a trace",
            file.display()
        )
    } else if trace.dropped() > 0 {
        format!("lacks {} events that were dropped", trace.dropped())
    } else if trace.skipped() > 0 {
        format!("has {} events that could not be read", trace.skipped())
    } else if let Some(pair) = ranks.windows(2).find(|pair| pair[0] == pair[1]) {
        format!("holds rank {} of more than one run", pair[0])
    } else if analysis.time_ns.is_empty() {
        "records nothing".into()
    } else if analysis.collectives.iter().any(|c| c.failed) {
        "has a collective that failed".into()
    } else if analysis.collectives.iter().any(|c| c.is_open) {
        "has a collective that never ended".into()
    } else {
        return Ok(ranks);
    };
    let path = path.display();
    Err(usage!("{path} {flaw}, so --threshold can't judge it"))
}

/// Refuses two runs whose ranks, which are in order, differ.
pub(super) fn check_ranks(a: (&Path, &[u32]), b: (&Path, &[u32])) -> Result<()> {
    for ((path, ranks), (other, others)) in [(a, b), (b, a)] {
        if let Some(rank) = ranks.iter().find(|r| others.binary_search(r).is_err()) {
            return Err(usage!(
                "rank {rank} is in {} and not in {}, so --threshold can't compare them",
                path.display(),
                other.display(),
            ));
        }
    }
    Ok(())
}
