//! An all-reduce that takes the user's last commands into its first submit.
//!
//! It only blocks. While a started call held them back, its caller's next submit could overtake them.

use std::borrow::Borrow;
use std::sync::Arc;
use std::time::Duration;

use allfold_plan::Collective;

use super::{Part, Start, each_rank};
use crate::backend::Preface;
use crate::executor::Failure;
use crate::{Buffer, Element, Group, Op, Pending, Rank, Report, Result};

/// How long commands wait for a peer, which may itself be waiting for their results.
const LONGEST_HOLD: Duration = Duration::from_millis(10);

/// A rank's commands, if it has any.
type Given = Option<Arc<dyn Preface>>;

impl Rank {
    pub(crate) fn prefaced_all_reduce<T: Element>(
        &self,
        preface: Given,
        buffer: &Buffer<T>,
        op: Op,
    ) -> Result<Report> {
        submit_unless_free(self, &preface)?;
        let part = fill(Part::new(self, Collective::AllReduce), &preface, buffer, op);
        let started = Start::blocking(self).launch(smallvec::smallvec![part]);
        let wait = |pending: Pending| {
            let (runtime, release) = (&self.handle.runtime, || submit_rest(self, &preface, Ok(())));
            let released = (preface.as_ref().filter(|it| !it.is_submitted()))
                .and_then(|_| runtime.release_if_late(&pending.completion, LONGEST_HOLD, release));
            let outcome = pending.wait();
            released.unwrap_or(Ok(())).and(outcome)
        };
        submit_rest(self, &preface, started.and_then(wait))
    }
}

impl Group {
    pub(crate) fn prefaced_all_reduce<T: Element>(
        &self,
        prefaces: &[Given],
        buffers: &[impl Borrow<Buffer<T>>],
        op: Op,
    ) -> Result<Report> {
        let lengths = [("commands", prefaces.len()), ("buffer", buffers.len())];
        let is_one_each = prefaces.len() == self.ranks().len();
        let each = || (self.ranks().iter().zip(prefaces)).filter(|_| is_one_each);
        let early = each().try_for_each(|(rank, preface)| submit_unless_free(rank, preface));
        let outcome = early.and_then(|()| {
            let parts = each_rank(self, Collective::AllReduce, &lengths, |local, part| {
                fill(part, &prefaces[local], buffers[local].borrow(), op)
            });
            Start::blocking(self).launch(parts)?.wait()
        });
        each().fold(outcome, |outcome, (rank, preface)| {
            submit_rest(rank, preface, outcome)
        })
    }
}

fn suits(rank: &Rank, preface: &dyn Preface) -> bool {
    (rank.member().device.as_deref()).is_some_and(|device| preface.suits(device))
}

fn fill<'a, T: Element>(part: Part<'a>, given: &Given, buffer: &Buffer<T>, op: Op) -> Part<'a> {
    let mut part = part.data(Some(buffer), Some(buffer)).op(op);
    if given.as_deref().is_some_and(|it| !suits(part.rank, it)) {
        return part.refuse("it was given commands, but is not a wgpu device");
    }
    part.preface = given.clone();
    part
}

/// Commands that were held back behind an earlier batch, or one of another team on the same ranks,
/// would leave their card idle, which costs more than a submit.
fn submit_unless_free(rank: &Rank, given: &Given) -> Result<()> {
    if given.is_none() || rank.handle.runtime.is_free_for(rank.size()) {
        return Ok(());
    }
    // The hook's work goes first either way. The call runs it again, and reports a failure.
    let _ = rank.member().flush();
    submit_rest(rank, given, Ok(()))
}

/// Submits the commands if they have not gone yet, as when their call failed or had nothing to move.
fn submit_rest<T>(rank: &Rank, given: &Given, outcome: Result<T>) -> Result<T> {
    let Some(preface) = (given.as_deref()).filter(|it| !it.is_submitted() && suits(rank, *it))
    else {
        return outcome;
    };
    let (member, runtime) = (rank.member(), &rank.handle.runtime);
    let Err(error) = preface.submit_with(member.gpu(), &[]) else {
        return outcome;
    };
    let error = Failure::from(member.blame(error)).error;
    // The call's own error may be of a kind that promises a usable group.
    let outcome = runtime.check().and(Err(error.clone()));
    runtime.end_with(&error);
    outcome
}
