//! The first finding names the cause that was planted in a generated run.

use std::ops::Range;
use std::path::Path;

use super::generate::{Planted, Ranges, Run};
use super::run::{MS, US, open};
use crate::{Analysis, FindingKind};

const USUAL: Ranges = Ranges {
    ranks: 2..7,
    steps: 8..24,
    layers: 3..7,
    kernel_ns: 500 * US..10 * MS,
    noise: 0.01..0.06,
    severity: 0.3..1.5,
};

fn names_the_cause(run: &Run, analysis: &Analysis) -> bool {
    let Some(first) = analysis.findings.first() else {
        return run.planted == Planted::Nothing;
    };
    let says = |words: &str| first.text.contains(words);
    match (run.planted, first.kind) {
        (Planted::LateHost, FindingKind::LateRank(rank)) => rank == run.rank && says("load batch"),
        (Planted::LateDevice, FindingKind::LateRank(rank)) => {
            rank == run.rank && (says("gemm") || says("computing"))
        }
        (Planted::SlowLink, FindingKind::SlowLink { .. }) => first.rank == Some(run.rank),
        (Planted::SlowLoader, FindingKind::HostBound) => says("load batch"),
        (Planted::SlowStep, FindingKind::SlowStep) => {
            says(&format!("#{} took", run.step)) && says("save")
        }
        (Planted::NoOverlap, FindingKind::NoOverlap) => true,
        _ => false,
    }
}

/// No healthy run may have a finding, and of the others one in twenty may be missed.
fn check(ranges: &Ranges, seeds: Range<u64>, save: fn(&mut Run, &Path)) {
    let mut failures = Vec::new();
    for planted in Planted::ALL {
        let miss = |seed| {
            let (mut run, folder) = (
                Run::new(planted, seed, ranges),
                tempfile::tempdir().unwrap(),
            );
            save(&mut run, folder.path());
            let analysis = Analysis::new(&open(folder.path()));
            let texts = Vec::from_iter(analysis.findings.iter().map(|it| &it.text));
            (!names_the_cause(&run, &analysis)).then(|| format!("{planted:?} {seed}: {texts:?}"))
        };
        let (misses, runs) = (
            Vec::from_iter(seeds.clone().filter_map(miss)),
            seeds.clone().count(),
        );
        println!("{planted:?}: {} of {runs}", runs - misses.len());
        if misses.len()
            > if planted == Planted::Nothing {
                0
            } else {
                runs / 20
            }
        {
            failures.extend(misses.into_iter().take(4));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn the_planted_cause_comes_first_in_allfolds_traces() {
    check(&USUAL, 0..40, Run::save_as_allfold);
}

#[test]
fn the_planted_cause_comes_first_in_pytorchs_traces() {
    check(&USUAL, 0..40, Run::save_as_pytorch);
}

/// More ranks, shorter kernels, more noise and milder causes.
const WIDE: Ranges = Ranges {
    ranks: 2..13,
    steps: 5..40,
    layers: 2..10,
    kernel_ns: 100 * US..4 * MS,
    noise: 0.0..0.12,
    severity: 0.22..3.0,
};

#[test]
#[ignore = "takes a minute"]
fn the_planted_cause_comes_first_over_wide_ranges() {
    check(&WIDE, 1000..1100, Run::save_as_allfold);
    check(&WIDE, 2000..2100, Run::save_as_pytorch);
}
