//! What happens to a call that a peer does not make: first a warning, and then the group ends.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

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
    /// alarm. One follows the deadline where only the leader can tell who is missing.
    pub(super) fn ring(
        &self,
        state: &mut Locked<'_>,
        alarm: Alarm,
        completion: &Arc<Completion>,
    ) -> Option<(Alarm, Duration)> {
        let patience = match alarm {
            Alarm::Warning => {
                self.warn(state, completion);
                self.timeout - WARNING_TIME
            }
            Alarm::Deadline => {
                if let Some(error) = self.overdue(state, completion) {
                    self.fail(state, error);
                }
                self.expire_remote(state, completion)?
            }
        };
        Some((Alarm::Deadline, patience))
    }

    fn overdue(&self, state: &State, completion: &Arc<Completion>) -> Option<Error> {
        let message =
            (state.sequencer).overdue(|work| work.is_part_of(completion), self.timeout)?;
        Some(Error::new(ErrorKind::Timeout, message))
    }

    /// One stall gets one warning, however many ranks and calls wait in it.
    fn warn(&self, state: &mut Locked<'_>, completion: &Arc<Completion>) {
        if (state.warned_of.upgrade()).is_some_and(|call| !call.is_done()) {
            return;
        }
        let error = self.overdue(state, completion);
        if self.warn_remote(state, completion) || error.is_some() {
            state.warned_of = Arc::downgrade(completion);
        }
        if let Some(error) = error {
            Locked::unlocked(state, || stall::warn(&error));
        }
    }
}

impl State {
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
