//! Runs calls that have met.

use std::panic::{AssertUnwindSafe, catch_unwind};

use allfold_plan::{Batch, Collective, Detail, Grant, Post, Turn};

use super::{Completion, Endings, Locked, Runtime, State, Work};
use crate::base::callbacks::{self, Duty};
use crate::base::delays::Delays;
use crate::base::error::panic_text;
use crate::base::sync::MutexGuard;
use crate::executor::{Execution, Failure};
use crate::{Error, ErrorKind, Report, Result};

impl Runtime {
    /// Acts on a verdict of the leader's, or runs a batch, and says whether there was either.
    /// A caller gives the call that it waits for, and gets only that call's batch or one in front.
    pub(super) fn drive(&self, state: &mut Locked<'_>, awaited: Option<&Completion>) -> bool {
        let mut endings = Endings::new();
        if let Some(verdict) = state.remote.next_verdict() {
            self.obey(state, verdict, &mut endings);
        } else if let Some((batch, grant)) = match awaited {
            Some(call) if call.has_waiting_parts() => state.schedule.take_for(&call.ranks),
            Some(_) => None,
            None => state.schedule.take(),
        } {
            self.run(state, batch, grant, awaited.is_some(), &mut endings);
        } else {
            return false;
        }
        if state.closing {
            self.chores.notify_all();
        }
        self.announce(state, endings);
        true
    }

    /// Gives the parties of a split their teams, and those of an exchange their notes.
    fn share_out(&self, state: &mut State, turn: &Turn<Box<Work>>) {
        let completions = (turn.posts.iter()).flat_map(|post| &post.token.completion);
        match turn.name.collective {
            Collective::Split => {
                self.forget_dropped_teams(state);
                let split = state.teams.split(turn);
                completions.for_each(|call| _ = call.split.set(split.clone()));
            }
            Collective::Sharded => {
                let note = |post: &Post<Box<Work>>| match &post.call.detail {
                    Detail::Note(note) => note.clone(),
                    _ => Vec::new(),
                };
                let notes = || turn.posts.iter().map(note).collect();
                completions.for_each(|call| _ = call.notes.get_or_init(notes));
            }
            _ => {}
        }
    }

    /// The lock is released while the batch runs.
    fn run(
        &self,
        state: &mut Locked<'_>,
        mut batch: Batch<Box<Work>>,
        grant: Grant,
        is_awaited: bool,
        endings: &mut Endings,
    ) {
        state.background.is_urgent = false;
        let posts = batch.iter_mut().flat_map(|turn| &mut turn.posts);
        posts.for_each(|post| post.token.begin());
        self.share_out(state, &batch[0]);
        self.hand_over(state);
        self.guard_alarms(state);
        let fatal = MutexGuard::unlocked(state, || {
            let mut id = None;
            let outcome = self.execute(&batch, &mut id, is_awaited);
            let fatal = outcome.as_ref().err().filter(|failure| failure.fatal);
            let fatal = fatal.map(|failure| failure.error.clone().context(&batch[0].name));
            let outcome = outcome.map_err(|failure| failure.error);
            for turn in batch {
                let outcome = outcome.clone().map_err(|error| error.context(&turn.name));
                self.end(turn, id, outcome, endings);
            }
            fatal
        });
        state.schedule.release(grant);
        // This takes the batches behind a failed one away before the lock is next released.
        if let Some(error) = fatal {
            self.cancel(state, error);
        }
        self.schedule_trim(state);
    }

    fn execute(
        &self,
        batch: &[Turn<Box<Work>>],
        id: &mut Option<u64>,
        is_awaited: bool,
    ) -> Result<Report, Failure> {
        self.delays.iter().for_each(Delays::pause);
        let execute = AssertUnwindSafe(|| -> Result<Report, Failure> {
            let mut execution = Execution::new(&self.executor, batch);
            let outcome = self.complete(&mut execution, is_awaited);
            *id = execution.id();
            outcome.map_err(|error| execution.failure(error))?;
            Ok(execution.report())
        });
        let outcome = callbacks::during(Duty::RunsBatch, || catch_unwind(execute));
        let outcome = outcome.unwrap_or_else(|panic| {
            Err(Error::device(format_args!("a bug in allfold: {}", panic_text(&*panic))).into())
        });
        // What stops a batch from outside may be another process's failure.
        outcome.map_err(|failure| match self.state.lock().failure.clone() {
            Some(cause)
                if failure.error.kind() == ErrorKind::Aborted && self.processes.is_some() =>
            {
                cause.into()
            }
            _ => failure,
        })
    }
}
