//! What happens to a call that a peer does not make: first a warning, and then the group ends.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use allfold_plan::CallName;

use super::{Completion, Locked, Runtime, State};
use crate::base::stall::{self, WARNING_TIME};
use crate::{Error, ErrorKind};

#[derive(Clone, Copy)]
pub(super) enum Alarm {
    Warning,
    Deadline,
}

impl Runtime {
    /// The first alarm of a wait, and the time until then.
    pub(super) fn first_alarm(&self) -> (Alarm, Duration) {
        match self.timeout > WARNING_TIME {
            true => (Alarm::Warning, WARNING_TIME),
            false => (Alarm::Deadline, self.timeout),
        }
    }

    /// Acts on `alarm` if `completion` still waits for a rank to make its call, and gives the next
    /// alarm. One follows the deadline of a call that was matched late, and waits for votes.
    pub(super) fn ring(
        &self,
        state: &mut Locked<'_>,
        alarm: Alarm,
        completion: &Arc<Completion>,
    ) -> Option<(Alarm, Duration)> {
        // The call that it waits for may be in the mail.
        if self.read_mail(state, true) {
            self.announce(state);
            self.hand_over(state);
        }
        let patience = match alarm {
            Alarm::Warning => {
                self.warn(state, completion);
                self.timeout - WARNING_TIME
            }
            Alarm::Deadline => {
                if let Some(error) = self.overdue(state, completion) {
                    self.fail(state, error);
                }
                self.expire_ballot(state, completion)?
            }
        };
        Some((Alarm::Deadline, patience))
    }

    fn overdue(&self, state: &State, completion: &Arc<Completion>) -> Option<Error> {
        state.overdue(completion, self.timeout)
    }

    /// The error for a wait for `completion` that has ended after `waited`, before its deadline.
    pub(crate) fn lateness(&self, completion: &Arc<Completion>, waited: Duration) -> Error {
        let state = self.state.lock();
        let unvoted = || {
            let (name, awaited, _) = state.ballot(completion)?;
            Some((self.processes.as_ref()?.held_up(&awaited, waited)).context(name))
        };
        let running = || {
            let why = format_args!("timed out after {waited:?}: the call is still running");
            Error::new(ErrorKind::Timeout, why)
        };
        (state.overdue(completion, waited).or_else(unvoted)).unwrap_or_else(running)
    }

    /// Ends the group if `completion` has waited too long for a vote, or else says how long is left.
    fn expire_ballot(
        &self,
        state: &mut Locked<'_>,
        completion: &Arc<Completion>,
    ) -> Option<Duration> {
        let (name, awaited, waited) = state.ballot(completion)?;
        if waited >= self.timeout {
            let processes = self.processes.as_ref()?;
            let error = Locked::unlocked(state, || processes.stall(&awaited, self.timeout));
            self.cancel(state, error.context(name));
        }
        self.timeout.checked_sub(waited)
    }

    /// One stall gets one warning, however many ranks and calls wait in it.
    fn warn(&self, state: &mut Locked<'_>, completion: &Arc<Completion>) {
        if (state.warned_of.upgrade()).is_some_and(|call| !call.is_done()) {
            return;
        }
        let unvoted = || {
            let (name, awaited, waited) = state.ballot(completion)?;
            let error = self.processes.as_ref()?.held_up(&awaited, self.timeout);
            (waited > WARNING_TIME / 2).then(|| error.context(name))
        };
        if let Some(error) = self.overdue(state, completion).or_else(unvoted) {
            state.warned_of = Arc::downgrade(completion);
            Locked::unlocked(state, || stall::warn(&error));
        }
    }
}

impl State {
    /// Says who has not made the call of `completion`, unless all have.
    fn overdue(&self, completion: &Arc<Completion>, waited: Duration) -> Option<Error> {
        let local = (self.sequencer).overdue(|work| work.is_part_of(completion), waited);
        let spanning =
            || (self.remote.as_ref()?.sequencer).overdue(|it| it.is_part_of(completion), waited);
        Some(Error::new(ErrorKind::Timeout, local.or_else(spanning)?))
    }

    /// If `completion` is matched and waits for its place: its name, the processes whose votes are
    /// missing, and how long it has waited.
    fn ballot(&self, completion: &Arc<Completion>) -> Option<(CallName, Vec<u32>, Duration)> {
        let order = &self.remote.as_ref()?.order;
        let turn = (order.turns()).find(|it| {
            it.posts
                .iter()
                .any(|post| post.token.is_part_of(completion))
        })?;
        let mut awaited = Vec::from_iter(order.awaited().map(|(process, _)| process));
        awaited.sort_unstable();
        awaited.dedup();
        Some((
            turn.name.clone(),
            awaited,
            turn.posts[0].token.matched?.elapsed(),
        ))
    }

    /// Has a background thread ring `alarm` for `call` after `patience`, and says whether that is
    /// the next thing for it to do.
    pub(super) fn watch(
        &mut self,
        call: Weak<Completion>,
        alarm: Alarm,
        patience: Duration,
    ) -> bool {
        if self.watched.len() == self.watched.capacity() {
            // Only a count is read, since the last handle to a call must not go under this lock.
            self.watched.retain(|(.., call)| call.strong_count() > 0);
            self.watched.reserve(self.watched.len() + 16);
        }
        let at = Instant::now() + patience;
        let position = self.watched.partition_point(|(other, ..)| *other <= at);
        self.watched.insert(position, (at, alarm, call));
        position == 0
    }
}
