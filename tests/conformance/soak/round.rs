//! Some calls in a row on ranges of one buffer a rank, and a copy on the host that follows them.
//!
//! Each output has a range of its own, right beside the last, and inputs are often earlier outputs.
//! So one upload and one download check them all, with their order and their neighbours.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use allfold::{Algorithm, Buffer, Error, ErrorKind, Group, Op, Pending, Rank, Report, Result};

use super::Fault;
use super::step::{Sizes, Step, Style, steps};
use crate::harness::buffers::{Kind, Placed};
use crate::harness::case::{Case, Collective};
use crate::harness::reference::Scalar;
use crate::harness::values::{Random, assert_same};

#[derive(Clone, Copy)]
pub(super) enum Event<'a> {
    None,
    /// Runs before and after the calls.
    Around(&'a dyn Fn(), &'a dyn Fn()),
    /// Runs on another thread, some time after this many calls have begun.
    During(usize, &'a (dyn Fn() + Sync)),
    /// In place of this step, this rank does that.
    Leaves(usize, usize, Fault),
}

pub(super) struct Round<T: Scalar> {
    style: Style,
    steps: Vec<Step>,
    buffers: Vec<Buffer<T>>,
    contents: Vec<Vec<T>>,
    seed: u64,
}

/// What each rank got from each step that it reached.
pub(super) type Outcomes = Vec<Vec<Option<Result<Report>>>>;

impl<T: Scalar> Round<T> {
    pub(super) fn new(
        group: &Group,
        (style, sizes, calls): (Style, Sizes, usize),
        ops: &[Op],
        random: &mut Random,
    ) -> Result<Self> {
        let mut ends = vec![0; group.size()];
        let steps = steps::<T>((style, sizes, calls), ops, &mut ends, random);
        let contents: Vec<Vec<T>> = ends.iter().map(|&len| random.values(len + 1)).collect();
        let upload = |(rank, data): (&Rank, &Vec<T>)| {
            Placed::new(rank, random.pick(&Kind::ALL), 0, data).map(|placed| placed.buffer)
        };
        let buffers = group.ranks().iter().zip(&contents).map(upload);
        Ok(Self {
            buffers: buffers.collect::<Result<_>>()?,
            seed: random.bits(),
            style,
            steps,
            contents,
        })
    }

    fn operand(&self, step: &Step, rank: usize, side: usize) -> Buffer<T> {
        (self.buffers[rank].slice(step.ranges[rank][side].clone())).unwrap()
    }

    /// The inputs and the outputs of all ranks.
    fn operands(&self, step: &Step) -> [Vec<Buffer<T>>; 2] {
        let ranks = || 0..self.buffers.len();
        [0, 1].map(|side| Vec::from_iter(ranks().map(|rank| self.operand(step, rank, side))))
    }

    /// Starts the calls of a round of [`Style::Started`].
    pub(super) fn start(&self, group: &Group) -> Vec<Result<Pending>> {
        let start = |step| {
            let [x, y] = self.operands(step);
            group.start().all_reduce_into(&x, &y, step.case.op)
        };
        self.steps.iter().map(start).collect()
    }

    /// A thread that waits may run the calls itself. Awaited ones are left to the group's threads.
    pub(super) fn wait(&self, started: Vec<Result<Pending>>) -> Outcomes {
        let wait = Random(self.seed).pick(&[Pending::wait, pollster::block_on::<Pending>]);
        let outcomes = started
            .into_iter()
            .map(|pending| Some(pending.and_then(wait)));
        vec![outcomes.collect(); self.buffers.len()]
    }

    /// Whether some call has yet to run on `rank`, which shows in that its buffer can't be read.
    pub(super) fn is_pending_on(&self, rank: usize) -> bool {
        (self.buffers[rank].to_vec()).is_err_and(|error| error.kind() == ErrorKind::Invalid)
    }

    /// Makes the calls. A rank stops at its first error.
    pub(super) fn run(&self, group: &Group, event: Event<'_>) -> Outcomes {
        let (begun, leaves) = (AtomicUsize::new(0), event.leaves());
        let calls = || match self.style {
            Style::One => vec![self.call_group(group, &begun); group.size()],
            Style::Started => self.wait(self.start(group)),
            _ => self.call_ranks(group, &begun, leaves),
        };
        match event {
            Event::Around(before, after) => {
                before();
                let outcomes = calls();
                after();
                outcomes
            }
            Event::During(step, strike) => std::thread::scope(|scope| {
                let (begun, micros) = (&begun, Random(self.seed).below(500) as u64);
                scope.spawn(move || {
                    while begun.load(Ordering::Relaxed) <= step {
                        std::thread::sleep(Duration::from_micros(50));
                    }
                    std::thread::sleep(Duration::from_micros(micros));
                    strike();
                });
                let outcomes = calls();
                begun.store(usize::MAX, Ordering::Relaxed);
                outcomes
            }),
            _ => calls(),
        }
    }

    fn call_group(&self, group: &Group, begun: &AtomicUsize) -> Vec<Option<Result<Report>>> {
        let mut outcomes = vec![None; self.steps.len()];
        for (step, outcome) in self.steps.iter().zip(&mut outcomes) {
            begun.fetch_add(1, Ordering::Relaxed);
            let [x, y] = self.operands(step);
            if !step.goes_on(outcome.insert(step.case.call_group(group, &x, &y))) {
                break;
            }
        }
        outcomes
    }

    fn call_ranks(
        &self,
        group: &Group,
        begun: &AtomicUsize,
        leaves: Option<(usize, usize, Fault)>,
    ) -> Outcomes {
        // One more, for a barrier that no rank can pass without all the others.
        let outcomes = Mutex::new(vec![vec![None; self.steps.len() + 1]; group.size()]);
        let (finished, changed) = (Mutex::new(0), Condvar::new());
        let calls = |rank: &Rank| {
            let (r, mut started) = (rank.index(), Vec::new());
            let note = |index: usize, outcome| outcomes.lock().unwrap()[r][index] = Some(outcome);
            let mut random = Random(self.seed ^ r as u64);
            let mut order = Vec::from_iter(0..self.steps.len());
            if self.style == Style::Keyed {
                order.sort_by_cached_key(|_| random.bits());
            }
            for (position, index) in order.into_iter().enumerate() {
                if random.below(16) == 0 {
                    std::thread::sleep(Duration::from_micros(random.below(300) as u64));
                }
                begun.fetch_max(position + 1, Ordering::Relaxed);
                match leaves.filter(|&(step, leaver, _)| (step, leaver) == (index, r)) {
                    // Unlike `panic!`, this does not run the hook, which counts all others.
                    Some((.., Fault::Panic)) => resume_unwind(Box::new(PLANTED)),
                    Some((.., Fault::Absent)) => {
                        let others_call = |count: &mut usize| *count + 1 < rank.size();
                        return drop(changed.wait_while(finished.lock().unwrap(), others_call));
                    }
                    Some(_) => return,
                    None => {}
                }
                let step = &self.steps[index];
                let [x, y] = [0, 1].map(|side| self.operand(step, r, side));
                if self.style == Style::Keyed {
                    let start = rank.start().key(format!("tensor {index}"));
                    started.push((index, start.all_reduce_into(&x, &y, step.case.op)));
                    continue;
                }
                let outcome = match (step.odd_rank == Some(r), step.case.seed % 3) {
                    (false, _) => step.case.call_rank(rank, &x, &y),
                    (true, 0) => rank.all_reduce(&y.slice(1..).unwrap(), step.case.op),
                    (true, 1) if step.case.op != Op::Max => rank.all_reduce(&y, Op::Max),
                    (true, _) => rank.broadcast(&y, 0),
                };
                note(index, outcome.clone());
                if !step.goes_on(&outcome) {
                    return;
                }
            }
            for (index, pending) in started {
                note(index, pending.and_then(|pending| pending.wait()));
            }
            note(self.steps.len(), rank.barrier());
        };
        let work = |rank: &Rank| {
            calls(rank);
            *finished.lock().unwrap() += 1;
            changed.notify_all();
            Ok(())
        };
        match catch_unwind(AssertUnwindSafe(|| group.run(work))) {
            Err(panic) if panic.downcast_ref() == Some(&PLANTED) => {}
            result => drop(result.unwrap_or_else(|panic| resume_unwind(panic)).unwrap()),
        }
        outcomes.into_inner().unwrap()
    }

    /// The errors that are not those of planted mismatches.
    pub(super) fn errors(&self, outcomes: &Outcomes) -> Vec<Error> {
        let all = outcomes
            .iter()
            .flat_map(|of_rank| of_rank.iter().enumerate());
        let error = |(index, outcome): (usize, &Option<Result<Report>>)| {
            let outcome = outcome.clone()?;
            let is_due = (self.steps.get(index)).is_some_and(|step| step.goes_on(&outcome));
            outcome.err().filter(|_| !is_due)
        };
        all.filter_map(error).collect()
    }

    /// Checks that each call that succeeded is right, and that all else is as it was, except the
    /// outputs that an error leaves undefined. Counts the right calls and the mismatches.
    pub(super) fn check(
        mut self,
        outcomes: &Outcomes,
        may_be_lost: &dyn Fn(usize) -> bool,
    ) -> Result<(usize, usize)> {
        let (mut right, mut refused, mut undefined) = (0, 0, Vec::new());
        for (index, step) in self.steps.iter().enumerate() {
            let outcomes: Vec<_> = outcomes.iter().map(|all| all[index].as_ref()).collect();
            let mut reports = outcomes.iter().flat_map(|&outcome| outcome?.as_ref().ok());
            let is_ring = reports.any(|report| report.algorithm() == Some(Algorithm::Ring));
            let inputs = (step.ranges.iter().zip(&self.contents))
                .map(|([input, _], contents)| contents[input.clone()].to_vec());
            let expected = step.case.expected(&Vec::from_iter(inputs), is_ring);
            for (rank, (outcome, expected)) in outcomes.iter().zip(expected).enumerate() {
                let output = step.ranges[rank][1].clone();
                match (outcome, expected) {
                    (Some(Ok(_)), Some(values)) => {
                        self.contents[rank][output].copy_from_slice(&values)
                    }
                    (Some(Err(error)), Some(_)) if may_have_written(&step.case, error) => {
                        undefined.push((rank, output))
                    }
                    _ => {}
                }
            }
            let is = |kind| {
                let of = |outcome: &Result<Report>| outcome.as_ref().err().map(Error::kind);
                outcomes.iter().all(|outcome| outcome.map(of) == Some(kind))
            };
            right += usize::from(is(None));
            refused += usize::from(is(Some(ErrorKind::Mismatch)));
        }
        for (rank, (buffer, expected)) in self.buffers.iter().zip(&mut self.contents).enumerate() {
            let found = match buffer.to_vec() {
                Err(_) if may_be_lost(rank) => continue,
                found => found?,
            };
            for (_, range) in undefined.iter().filter(|(owner, _)| *owner == rank) {
                expected[range.clone()].copy_from_slice(&found[range.clone()]);
            }
            let wrong = |step: &&Step| {
                let [found, expected] =
                    [&found, &*expected].map(|all| &all[step.ranges[rank][1].clone()]);
                bytemuck::cast_slice::<T, u8>(found) != bytemuck::cast_slice::<T, u8>(expected)
            };
            let first = self
                .steps
                .iter()
                .find(wrong)
                .map(|step| (&step.case, &step.ranges));
            assert_same(
                &found,
                expected,
                format_args!("rank {rank}, {:?}, {first:?}", self.style),
            );
        }
        Ok((right, refused))
    }
}

const PLANTED: &str = "a planted panic";

/// As docs/results-and-errors.md has it.
fn may_have_written(case: &Case, error: &Error) -> bool {
    match error.kind() {
        _ if case.collective == Collective::SendReceive => true,
        ErrorKind::Aborted | ErrorKind::Device => true,
        ErrorKind::Timeout => !error.to_string().contains("never started"),
        _ => false,
    }
}

impl Event<'_> {
    fn leaves(self) -> Option<(usize, usize, Fault)> {
        match self {
            Self::Leaves(step, rank, fault) => Some((step, rank, fault)),
            _ => None,
        }
    }
}
