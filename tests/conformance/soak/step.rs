//! One random call of a round, and where its operands lie.

use std::ops::Range;

use allfold::{Error, ErrorKind, Op, Report, Result};

use crate::harness::case::{Case, Collective, Form};
use crate::harness::values::Random;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Style {
    /// A thread for each rank.
    Threads,
    /// One thread for all.
    One,
    /// All-reduces that each rank's thread starts in an order of its own, and then waits for.
    Keyed,
    /// All-reduces that one thread starts for all ranks, and then waits for.
    Started,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sizes {
    /// Mostly some hundred elements, with a few of none and a few of many thousands.
    Mixed,
    /// Small, and in long runs of one operation and layout, so that started calls fuse.
    Burst,
    /// Too large to be fused, and large enough for the copy queues.
    Large,
}

/// What the calls of a burst have in common.
#[derive(Clone, Copy)]
struct Layout {
    op: Op,
    in_place: bool,
    is_aligned: bool,
}

pub(super) struct Step {
    pub(super) case: Case,
    /// Each rank's input and output.
    pub(super) ranges: Vec<[Range<usize>; 2]>,
    /// The rank that makes another call than its peers.
    pub(super) odd_rank: Option<usize>,
}

impl Style {
    /// Whether the calls are all in flight at once, so that none may use another's output.
    fn is_started(self) -> bool {
        matches!(self, Self::Keyed | Self::Started)
    }
}

impl Sizes {
    /// Each rank's share of one call on elements of `T`.
    pub(super) fn counts<T>(self, ranks: usize, random: &mut Random) -> Vec<usize> {
        let large = (256 << 10) / size_of::<T>() / ranks + 1;
        let (least, spread) = match (self, random.below(200)) {
            (Self::Large, _) => (large, large / 2),
            (Self::Burst, _) => (1, 32),
            (_, 0) => (0, 30_000),
            (_, 1..10) => (0, 2000),
            (_, 10..50) => (0, 3),
            _ => (0, 100),
        };
        Vec::from_iter((0..ranks).map(|_| least + random.below(spread)))
    }
}

/// Makes `calls` steps. `ends` says how much of each rank's buffer they use.
pub(super) fn steps<T>(
    (style, sizes, calls): (Style, Sizes, usize),
    ops: &[Op],
    ends: &mut [usize],
    random: &mut Random,
) -> Vec<Step> {
    let mut last = None;
    let step = |_| {
        let kept = last.filter(|_| sizes == Sizes::Burst && random.below(100) > 0);
        let layout = *last.insert(kept.unwrap_or_else(|| Layout {
            op: random.pick(ops),
            in_place: random.below(2) == 0,
            is_aligned: random.below(2) == 0,
        }));
        let counts = sizes.counts::<T>(ends.len(), random);
        Step::new(style, layout, counts, ends, random)
    };
    (0..calls).map(step).collect()
}

impl Step {
    fn new(
        style: Style,
        layout: Layout,
        mut counts: Vec<usize>,
        ends: &mut [usize],
        random: &mut Random,
    ) -> Self {
        let is_odd = style == Style::Threads && random.below(20) == 0;
        let collective = match style.is_started() || is_odd {
            true => Collective::AllReduce,
            false => random.pick(&Collective::ALL),
        };
        counts[0] += usize::from(is_odd);
        let case = Case {
            op: layout.op,
            root: random.below(ends.len()),
            in_place: layout.in_place,
            form: Form::ALL[random.below(2) + 2 * usize::from(style == Style::One)],
            seed: random.bits(),
            ..Case::new(collective, &counts)
        };
        let place = |(rank, end): (usize, &mut usize)| {
            let start = end.next_multiple_of(if layout.is_aligned { 256 } else { 1 });
            let (input, output) = (case.input_len(rank), case.output_len(rank));
            let ranges = match case.shared_ranges(rank) {
                Some(ranges) => ranges.map(|range| start + range.start..start + range.end),
                None if !style.is_started() && input < start => {
                    let earlier = random.below(start - input);
                    [earlier..earlier + input, start..start + output]
                }
                None => [start..start + input, start + input..start + input + output],
            };
            *end = ranges[0].end.max(ranges[1].end);
            ranges
        };
        Self {
            ranges: ends.iter_mut().enumerate().map(place).collect(),
            odd_rank: is_odd.then_some(case.root),
            case,
        }
    }

    /// Whether `outcome` is what the step gives when there is no fault.
    pub(super) fn goes_on(&self, outcome: &Result<Report>) -> bool {
        assert!(
            outcome.is_err() || self.odd_rank.is_none(),
            "a mismatch passed"
        );
        let is_due = |error: &Error| self.odd_rank.is_some() && error.kind() == ErrorKind::Mismatch;
        outcome.as_ref().err().is_none_or(is_due)
    }
}
