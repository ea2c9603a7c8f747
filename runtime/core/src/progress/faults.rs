//! How a group ends: a deadline passes, a rank is lost, or the program aborts.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;

use super::remote::Verdict;
use super::{Endings, Locked, Runtime};
use crate::base::backoff::Pace;
use crate::memory::member::Member;
use crate::{Error, ErrorKind, Result};

impl Runtime {
    pub(crate) fn abort(&self) {
        let error = Error::new(ErrorKind::Aborted, "the group was aborted");
        self.aborted.store(true, Ordering::Relaxed);
        self.cancel(&mut self.state.lock(), self.report_end(error));
    }

    /// Fails with the cause, if the group has ended.
    pub(crate) fn check(&self) -> Result<()> {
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

    /// Waits for all of allfold's work on the queues of `members`.
    pub(crate) fn synchronize<'a>(
        &self,
        members: impl Iterator<Item = &'a Arc<Member>> + Clone,
    ) -> Result<()> {
        self.check()?;
        let fail = |member: &Member, error| {
            let error = member.blame(error);
            self.end_with(&error);
            error
        };
        // A ticket may take a submit, and all queues should have theirs before any is waited for.
        let mut tickets = SmallVec::<[_; 8]>::new();
        for member in members.clone() {
            if let Some(device) = &member.device {
                tickets.push((member, device.last_ticket().map_err(|e| fail(member, e))?));
            }
        }
        for (member, ticket) in tickets {
            // What is left is mostly one short copy, which costs less than a sleep.
            self.wait_for_ticket(member, ticket, Pace::Submit)?;
        }
        // Each rank has its own copy of a call's error, and one answer covers them all.
        let errors = members.map(|it| it.unreported.check_detached());
        errors.fold(Ok(()), Result::and)
    }

    /// Ends the group for a failure outside any plan.
    pub(crate) fn end_with(&self, error: &Error) {
        self.cancel(&mut self.state.lock(), self.report_end(error.clone()));
    }

    /// Ends the group. Calls that every rank has made still run.
    pub(super) fn fail(&self, state: &mut Locked<'_>, error: Error) {
        self.processes.iter().for_each(|all| all.end(&error, false));
        self.fail_here(state, error);
    }

    /// Ends the group and every call that has not begun.
    pub(super) fn cancel(&self, state: &mut Locked<'_>, error: Error) {
        self.processes.iter().for_each(|all| all.end(&error, true));
        self.cancel_here(state, error);
    }

    /// Calls that span processes stay, since the leader may have matched them already.
    pub(super) fn fail_here(&self, state: &mut Locked<'_>, error: Error) {
        let cause = state.failure.get_or_insert(error).clone();
        let mut endings = Endings::new();
        for (name, post) in state.sequencer.take_unmatched() {
            self.give_up(&name, post, &cause, &mut endings);
        }
        self.announce(state, endings);
    }

    pub(super) fn cancel_here(&self, state: &mut Locked<'_>, error: Error) {
        let cause = state.failure.get_or_insert(error.clone()).clone();
        let mut endings = Endings::new();
        self.end_posted(state, &cause, &mut endings);
        let mut turns = state.schedule.cancel();
        while let Some(verdict) = state.remote.next_verdict() {
            if let Verdict::Refuse(turn, _) = verdict {
                turns.push(turn);
            }
        }
        for turn in turns {
            self.end(turn, None, Err(cause.clone()), &mut endings);
        }
        self.fail_here(state, error);
        self.announce(state, endings);
        // A group that is closing may have waited for nothing else.
        self.chores.notify_all();
    }
}
