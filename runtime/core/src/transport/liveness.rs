//! How a process that exits after a failure tells a stopped peer from one that is still working.
//!
//! The thread that calls MPI answers whatever the rest of its process does, such as saving a
//! checkpoint. So only a process that is stopped or cut off stays silent.

use std::time::{Duration, Instant};

use super::line::Line;
use super::messages::Message;

/// The pause between an answer and the next question.
const PING_PERIOD: Duration = Duration::from_millis(100);
/// A process is silent after the group's timeout, within these bounds.
const SHORTEST_SILENCE: Duration = Duration::from_secs(5);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Condition {
    /// Its program goes on, or may.
    Working,
    /// It only waits for the others.
    Exiting,
    Silent,
}

/// What is known of one process.
#[derive(Clone, Copy, Default)]
pub(super) struct Pulse {
    /// When it was last asked.
    asked: Option<Instant>,
    is_answered: bool,
    is_exiting: bool,
}

impl Pulse {
    pub(super) fn hear(&mut self, is_exiting: bool) {
        (self.is_answered, self.is_exiting) = (true, is_exiting);
    }
}

impl Line {
    /// How long a process gets to answer.
    pub(super) fn silence(&self) -> Duration {
        self.timeout.clamp(SHORTEST_SILENCE, LONGEST_SILENCE)
    }

    /// The condition of each process, as far as it is known, and new questions where they are due.
    /// The group must have failed, so that its communicator is never reused.
    pub(super) fn survey(&self) -> Vec<Condition> {
        let mut mailbox = self.mailbox.lock();
        mailbox
            .pulses
            .resize(self.processes as usize, Pulse::default());
        let examine = |(process, pulse): (u32, &mut Pulse)| {
            let waited = pulse.asked.map(|at| at.elapsed());
            if waited.is_none_or(|waited| pulse.is_answered && waited > PING_PERIOD) {
                (pulse.asked, pulse.is_answered) = (Some(Instant::now()), false);
                self.tell([process], &Message::Ping);
            } else if !pulse.is_answered && waited > Some(self.silence()) {
                return Condition::Silent;
            }
            match pulse.is_exiting {
                true => Condition::Exiting,
                false => Condition::Working,
            }
        };
        (0..).zip(&mut mailbox.pulses).map(examine).collect()
    }
}
