//! An all-reduce that takes the user's last commands into its first submit.
//!
//! It only blocks. While a started call held them back, its caller's next submit could overtake them.

use std::borrow::Borrow;
use std::sync::Arc;
use std::time::Duration;

use allfold_plan::Collective;

use super::{Part, Start, each_rank};
use crate::device::backend::UserCommands;
use crate::executor::Failure;
use crate::{Buffer, Element, Group, Op, Pending, Rank, Report, Result};

/// How long commands wait for a peer, which may itself be waiting for their results.
const LONGEST_HOLD: Duration = Duration::from_millis(10);

/// A rank's commands, if it has any.
type Given = Option<Arc<dyn UserCommands>>;

impl Rank {
    pub(crate) fn all_reduce_after<T: Element>(
        &self,
        user_commands: Given,
        buffer: &Buffer<T>,
        op: Op,
    ) -> Result<Report> {
        submit_unless_free(self, &user_commands)?;
        let part = fill(
            Part::new(self, Collective::AllReduce),
            &user_commands,
            buffer,
            op,
        );
        let started = Start::blocking(self).launch(smallvec::smallvec![part]);
        let wait = |pending: Pending| {
            let (runtime, release) = (&self.handle.runtime, || {
                submit_rest(self, &user_commands, Ok(()))
            });
            let released = (user_commands.as_ref().filter(|it| !it.is_submitted()))
                .and_then(|_| runtime.release_if_late(&pending.completion, LONGEST_HOLD, release));
            let outcome = pending.wait();
            released.unwrap_or(Ok(())).and(outcome)
        };
        submit_rest(self, &user_commands, started.and_then(wait))
    }
}

impl Group {
    pub(crate) fn all_reduce_after<T: Element>(
        &self,
        lists: &[Given],
        buffers: &[impl Borrow<Buffer<T>>],
        op: Op,
    ) -> Result<Report> {
        let lengths = [("commands", lists.len()), ("buffer", buffers.len())];
        let is_one_each = lists.len() == self.ranks().len();
        let each = || (self.ranks().iter().zip(lists)).filter(|_| is_one_each);
        let early =
            each().try_for_each(|(rank, user_commands)| submit_unless_free(rank, user_commands));
        let outcome = early.and_then(|()| {
            let parts = each_rank(self, Collective::AllReduce, &lengths, |local, part| {
                fill(part, &lists[local], buffers[local].borrow(), op)
            });
            Start::blocking(self).launch(parts)?.wait()
        });
        each().fold(outcome, |outcome, (rank, user_commands)| {
            submit_rest(rank, user_commands, outcome)
        })
    }
}

fn suits(rank: &Rank, user_commands: &dyn UserCommands) -> bool {
    (rank.member().device.as_deref()).is_some_and(|device| user_commands.suits(device))
}

fn fill<'a, T: Element>(part: Part<'a>, given: &Given, buffer: &Buffer<T>, op: Op) -> Part<'a> {
    let mut part = part.data(Some(buffer), Some(buffer)).op(op);
    if given.as_deref().is_some_and(|it| !suits(part.rank, it)) {
        return part.refuse("it was given commands, but is not a wgpu device");
    }
    part.work.user_commands = given.clone();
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
    let Some(user_commands) =
        (given.as_deref()).filter(|it| !it.is_submitted() && suits(rank, *it))
    else {
        return outcome;
    };
    let (member, runtime) = (rank.member(), &rank.handle.runtime);
    let Err(error) = user_commands.submit_with(member.gpu(), &[]) else {
        return outcome;
    };
    let error = Failure::from(member.blame(error)).error;
    // The call's own error may be of a kind that promises a usable group.
    let outcome = runtime.check().and(Err(error.clone()));
    runtime.end_with(&error);
    outcome
}
