//! How a group ends: a deadline passes, a rank is lost, or the program aborts.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use allfold_plan::Post;
use smallvec::SmallVec;

use super::{Locked, Runtime, State};
use crate::base::backoff::Pace;
use crate::memory::member::Member;
use crate::transport::{Ending, Fault, Letter};
use crate::{Error, ErrorKind, Result};

impl Runtime {
    pub(crate) fn abort(&self) {
        self.abort_with(Error::new(ErrorKind::Aborted, "the group was aborted"));
    }

    pub(crate) fn abort_with(&self, error: Error) {
        if !self.is_inherited() {
            self.interrupt(&mut self.state.lock(), error);
        }
    }

    /// Ends the group and all its calls, also those that are running.
    pub(super) fn interrupt(&self, state: &mut Locked<'_>, error: Error) {
        self.aborted.store(true, Ordering::Relaxed);
        self.cancel(state, self.report_end(error));
    }

    /// Fails with the cause, if the group has ended.
    pub(crate) fn check(&self) -> Result<()> {
        self.check_owner()?;
        let failure = self.state.lock().failure.clone();
        failure.map_or(Ok(()), |cause| Err(self.report_end(cause)))
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.state.lock().failure.is_some()
    }

    /// Notes that this thread learns of the group's end, which covers every call that failed.
    pub(super) fn report_end(&self, cause: Error) -> Error {
        (self.members.iter()).for_each(|member| member.unreported.inform());
        cause
    }

    /// Waits for the queues of `members`, and gives the error of a call that no one waits for.
    pub(crate) fn synchronize<'a>(
        &self,
        members: impl Iterator<Item = &'a Arc<Member>> + Clone,
    ) -> Result<()> {
        self.wait_for_queues(members.clone())?;
        // Each rank has its own copy of a call's error, and one answer covers them all.
        let errors = members.map(|it| it.unreported.check_detached());
        errors.fold(Ok(()), Result::and)
    }

    /// Waits for all of allfold's work on the queues of `members`.
    pub(crate) fn wait_for_queues<'a>(
        &self,
        members: impl Iterator<Item = &'a Arc<Member>>,
    ) -> Result<()> {
        self.check()?;
        let fail = |member: &Member, error| {
            let error = member.blame(error).ending();
            self.end_with(&error);
            error
        };
        // A ticket may take a submit, and all queues should have theirs before any is waited for.
        let mut tickets = SmallVec::<[_; 8]>::new();
        for member in members {
            if let Some(device) = &member.device {
                tickets.push((member, device.last_ticket().map_err(|e| fail(member, e))?));
            }
        }
        for (member, ticket) in tickets {
            // What is left is mostly one short copy, which costs less than a sleep.
            self.wait_for_ticket(member, ticket, Pace::Submit)?;
        }
        Ok(())
    }

    /// Ends the group for a failure outside any plan.
    pub(crate) fn end_with(&self, error: &Error) {
        self.cancel(
            &mut self.state.lock(),
            self.report_end(error.clone().ending()),
        );
    }

    /// Ends the group. Calls that every rank has made still run.
    pub(super) fn fail(&self, state: &mut Locked<'_>, error: Error) {
        self.end_group(state, error, false);
        self.announce(state);
    }

    /// Ends the group and every call that has not begun.
    pub(super) fn cancel(&self, state: &mut Locked<'_>, error: Error) {
        self.end_group(state, error, true);
        self.announce(state);
    }

    /// Either of those, but it leaves the calls that end for another to announce.
    pub(super) fn end_group(&self, state: &mut State, error: Error, cancels: bool) {
        let cause = self.fail_here(state, error.clone());
        self.end_remote(state, &error, cancels, None);
        if cancels {
            // Batches that span processes can't end without their peers.
            self.aborted
                .fetch_or(self.processes.is_some(), Ordering::Relaxed);
            for turn in state.schedule.cancel() {
                self.end(turn, None, Err(cause.clone()), &mut state.endings);
            }
        }
    }

    /// Refuses new calls, ends those that wait for a rank of this process alone, and gives the cause.
    pub(super) fn fail_here(&self, state: &mut State, error: Error) -> Error {
        self.tally.count_matched(&state.sequencer);
        self.record_missing(state);
        let cause = state.failure.get_or_insert(error).clone();
        for (name, post) in state.sequencer.take_unmatched() {
            self.give_up(&name, post, &cause, &mut state.endings);
        }
        cause
    }

    /// Matches no more calls with the other processes, and tells them so, with the first cause. A
    /// later one can still stop the matched calls. `unposted` is a call that was kept from the
    /// sequencer.
    pub(super) fn end_remote(
        &self,
        state: &mut State,
        error: &Error,
        cancels: bool,
        unposted: Option<u64>,
    ) {
        self.record_missing(state);
        let Some(remote) = &mut state.remote else {
            return;
        };
        let heard = remote.heard_end.take().map(|(cause, _)| cause);
        let cause = match &remote.ending {
            Some((_, has_cancelled)) if *has_cancelled || !cancels => return,
            Some((first, _)) => first.clone(),
            None => heard.unwrap_or_else(|| error.clone()),
        };
        remote.ending = Some((cause.clone(), cancels));
        remote.processes.note_failure(&cause);
        self.tally.count_matched(&remote.sequencer);
        let mut withdrawn = Vec::from_iter(unposted);
        for (name, Post { call, token }) in remote.sequencer.take_unmatched() {
            if let Ok(work) = token.memory {
                withdrawn.push(token.id.number);
                remote.unmatched -= 1;
                self.give_up(
                    &name,
                    Post { call, token: work },
                    &cause,
                    &mut state.endings,
                );
            }
        }
        let fault = Fault::new(&cause);
        remote.tell_all(Letter::End(Ending {
            fault,
            cancels,
            withdrawn,
        }));
        if cancels {
            remote.processes.withdraw_loans();
        }
        self.drop_hopeless(state);
    }
}
