//! Exchanges between all processes while they have no group. Whatever fails in one is an error in all.

use std::time::{Instant, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::damaged;
use super::line::Line;
use super::messages::{Fault, Message, encode};
use crate::device::backend::probe_timeout;
use crate::{Error, ErrorKind, Result};

/// The process that gathers each exchange, and whose clock the others go by.
const FIRST: u32 = 0;

/// How often a process asks it for the time. The quickest answer counts.
const CLOCK_ROUNDS: usize = 16;

type Outcome<T> = std::result::Result<T, Fault>;

impl Line {
    /// Every process's value, or the first error of any.
    pub(super) fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        let blame = |error: &Error| error.clone().context(format_args!("process {}", self.here));
        let told: Outcome<&T> = own.as_ref().map_err(|error| Fault::new(&blame(error)));
        self.say([FIRST], &told);
        if self.here == FIRST {
            let until = Instant::now() + probe_timeout(self.timeout);
            let hear = |process| {
                let heard = self.hear_from::<Outcome<T>>(process, until);
                heard.unwrap_or_else(|error| Err(Fault::new(&error)))
            };
            // Every note is read, even after an error, so that the next one is the answer.
            let all = Vec::from_iter((0..self.processes).map(hear));
            self.say(0..self.processes, &Outcome::<Vec<T>>::from_iter(all));
        }
        // Process 0 knows who is missing, so it gets the time to say so.
        let until = Instant::now() + 2 * probe_timeout(self.timeout);
        let all = self.hear_from::<Outcome<Vec<T>>>(FIRST, until);
        let all = all.and_then(|all| all.map_err(|fault| fault.error()));
        if let Some(error) = (all.as_ref().err()).filter(|it| it.kind() == ErrorKind::Timeout) {
            self.note_failure(error);
        }
        match own.and(all)? {
            all if all.len() == self.processes as usize => Ok(all),
            _ => Err(damaged(FIRST, "a list of other processes than these")),
        }
    }

    /// How far process 0's wall clock is ahead. Clocks that the messages can't tell apart are equal,
    /// as those of one machine are.
    pub(super) fn clock_lag_ns(&self) -> Result<i64> {
        let now_ns = || {
            SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_nanos() as i64
        };
        let until = || Instant::now() + probe_timeout(self.timeout);
        if self.here == FIRST {
            for process in (1..self.processes).flat_map(|process| [process; CLOCK_ROUNDS]) {
                self.hear_from::<bool>(process, until())?;
                self.say([process], &now_ns());
            }
            return Ok(0);
        }
        // Process 0 read its clock after the question and before the answer.
        let (mut least, mut most) = (i64::MIN, i64::MAX);
        for _ in 0..CLOCK_ROUNDS {
            let asked_ns = now_ns();
            self.say([FIRST], &true);
            let theirs_ns = self.hear_from::<i64>(FIRST, until())?;
            least = least.max(theirs_ns.saturating_sub(now_ns()));
            most = most.min(theirs_ns.saturating_sub(asked_ns));
        }
        Ok(match (least..=most).contains(&0) {
            true => 0,
            false => least.midpoint(most),
        })
    }

    pub(super) fn say(&self, processes: impl IntoIterator<Item = u32>, value: &impl Serialize) {
        let (data, trailer) = (encode(value), Message::Note.trailer(0));
        self.with_mail(|mail| {
            processes
                .into_iter()
                .for_each(|to| mail.send(to, &data, &trailer))
        });
    }

    pub(super) fn hear_from<T: DeserializeOwned>(&self, process: u32, until: Instant) -> Result<T> {
        let Some(note) = self.hear(process, until)? else {
            let timeout = probe_timeout(self.timeout);
            let why = format_args!("process {process} did not build the group within {timeout:?}");
            let error = Error::new(ErrorKind::Timeout, why);
            self.note_failure(&error);
            return Err(error);
        };
        postcard::from_bytes(&note).map_err(|_| damaged(process, "a note that this one can't read"))
    }
}
