//! How a group ends: a deadline passes, a rank is lost, or the program aborts.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::ThreadId;

use allfold_plan::{Channel, Unmatched};
use smallvec::SmallVec;

use super::{Completion, Endings, Locked, Runtime, State};
use crate::backend::{Ticket, spin};
use crate::executor::wait_for_queue;
use crate::member::Member;
use crate::{Error, ErrorKind, Rank, Result};

/// A rank that will make no more calls on a team, nor on those that were split from it.
pub(super) struct Departure {
    rank: u32,
    team: u64,
    /// What became of it.
    fate: String,
    /// The thread that said so.
    thread: ThreadId,
}

impl Runtime {
    /// Notes that `rank` has left `team`, which fails the calls that wait for it there.
    pub(crate) fn leave(&self, rank: u32, team: u64, fate: String) {
        let thread = std::thread::current().id();
        let mut state = self.state.lock();
        state.gone.push(Departure {
            rank,
            team,
            fate,
            thread,
        });
        let calls = state.sequencer.unmatched();
        let error = calls.into_iter().find_map(|(call, _)| state.lost(&call));
        if let Some(error) = error {
            self.fail(&mut state, error);
        }
    }

    /// Lets the ranks that left on `threads` make calls again, if no one missed them.
    pub(crate) fn rejoin(&self, threads: &[ThreadId]) {
        let mut state = self.state.lock();
        state.gone.retain(|gone| !threads.contains(&gone.thread));
    }

    pub(crate) fn abort(&self) {
        let error = Error::new(ErrorKind::Aborted, "the group was aborted");
        self.aborted.store(true, Ordering::Relaxed);
        self.cancel(&mut self.state.lock(), error);
    }

    /// Fails with the cause, if the group has ended.
    pub(crate) fn check(&self) -> Result<()> {
        self.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// Waits for a rank's queue outside any plan. A failure ends the group, as it does in one.
    pub(crate) fn wait_for_queue(&self, member: &Member, ticket: Ticket) -> Result<()> {
        wait_for_queue(member, ticket, &self.aborted).inspect_err(|error| self.end_with(error))
    }

    /// Waits for all of allfold's work on the queues of `ranks`.
    pub(crate) fn synchronize(&self, ranks: &[Rank]) -> Result<()> {
        self.check()?;
        let fail = |member: &Member, error| {
            let error = member.blame(error);
            self.end_with(&error);
            error
        };
        // A ticket may take a submit, and all queues should have theirs before any is waited for.
        let mut tickets = SmallVec::<[_; 8]>::new();
        for member in ranks.iter().map(Rank::member) {
            if let Some(device) = &member.device {
                tickets.push((member, device.last_ticket().map_err(|e| fail(member, e))?));
            }
        }
        for (member, ticket) in tickets {
            // What is left is mostly one short copy, which costs less than a sleep.
            if !spin(|| member.gpu().reached(ticket)).map_err(|e| fail(member, e))? {
                self.wait_for_queue(member, ticket)?;
            }
        }
        Ok(())
    }

    /// Ends the group for a failure outside any plan.
    pub(crate) fn end_with(&self, error: &Error) {
        self.cancel(&mut self.state.lock(), error.clone());
    }

    /// Ends the group if `completion` still waits for a rank to make its call.
    pub(super) fn expire(&self, state: &mut Locked<'_>, completion: &Arc<Completion>) {
        let calls = || state.sequencer.unmatched();
        let Some((call, _)) = calls().find(|(_, work)| Arc::ptr_eq(&work.completion, completion))
        else {
            return;
        };
        let (name, missing) = (&call.name, ranks(&call.missing));
        let mut message = format!(
            "{name} timed out after {:?}: {missing} never started it",
            self.timeout
        );
        // A misspelt key, or calls in different orders, show as calls that only the others made.
        let mut others: Vec<String> = Vec::new();
        for (other, _) in
            calls().filter(|(other, _)| !call.missing.iter().all(|r| other.missing.contains(r)))
        {
            let text = format!("{} waits for {}", other.name, ranks(&other.missing));
            if others.len() < 3 && !others.contains(&text) {
                others.push(text);
            }
        }
        if !others.is_empty() {
            let _ = write!(message, " (meanwhile {})", others.join("; "));
        }
        self.fail(state, Error::new(ErrorKind::Timeout, message));
    }

    /// Ends the group. Calls that every rank has made still run.
    pub(super) fn fail(&self, state: &mut Locked<'_>, error: Error) {
        let cause = state.failure.get_or_insert(error).clone();
        let mut endings = Endings::new();
        for (name, post) in state.sequencer.take_unmatched() {
            self.recorder()
                .inspect(|recorder| recorder.unmatched(&name, &post, &cause));
            endings.push((post.token.completion, Err(cause.clone())));
        }
        self.announce(state, endings);
    }

    /// Ends the group and every call that has not begun.
    pub(super) fn cancel(&self, state: &mut Locked<'_>, error: Error) {
        let cause = Err(state.failure.get_or_insert(error.clone()).clone());
        let mut endings = Endings::new();
        for turn in std::iter::from_fn(|| state.sequencer.next_batch()).flatten() {
            self.end(turn, None, &cause, &mut endings);
        }
        self.fail(state, error);
        self.announce(state, endings);
    }
}

impl State {
    /// The error for a call on `channel` that waits for a rank that has left.
    pub(super) fn stranded_on(&self, channel: &Channel) -> Option<Error> {
        let is_gone = |rank| self.gone_from(channel.team).any(|gone| gone.rank == rank);
        self.lost(&self.sequencer.stranded(channel, is_gone)?)
    }

    fn gone_from(&self, team: u64) -> impl Iterator<Item = &Departure> {
        (self.gone.iter()).filter(move |gone| self.teams.is_within(team, gone.team))
    }

    fn lost(&self, call: &Unmatched) -> Option<Error> {
        let is_missed = |gone: &&Departure| call.missing.contains(&gone.rank);
        let Departure { rank, fate, .. } = self.gone_from(call.team).find(is_missed)?;
        let message = format_args!("{} needs rank {rank}, which {fate}", call.name);
        Some(Error::new(ErrorKind::RankLost, message))
    }
}

fn ranks(ranks: &[u32]) -> String {
    let list: Vec<_> = ranks.iter().map(u32::to_string).collect();
    format!(
        "rank{} {}",
        if ranks.len() == 1 { "" } else { "s" },
        list.join(", ")
    )
}
