//! Asks how far a device's lane has got, and waits for it with a deadline and an eye on aborts.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use allfold_plan::Lane;

use crate::backend::{Ticket, queue_timeout, spin};
use crate::member::Member;
use crate::{Error, ErrorKind, Result};

/// How long an abort may go unnoticed.
const SLICE: Duration = Duration::from_millis(50);

/// A position on one of `member`'s lanes.
#[derive(Clone, Copy)]
pub(super) struct Point<'a> {
    pub(super) member: &'a Member,
    pub(super) lane: Lane,
    pub(super) ticket: Ticket,
}

impl Point<'_> {
    pub(super) fn is_reached(self) -> Result<bool> {
        match self.lane {
            Lane::Copy(..) => self.wait_until(Instant::now()),
            _ => (self.member.gpu().reached(self.ticket)).map_err(|error| self.member.blame(error)),
        }
    }

    /// With `spins`, it polls for a moment before it sleeps.
    pub(super) fn wait(self, spins: bool, aborted: &AtomicBool) -> Result<()> {
        if spins && spin(|| self.is_reached())? {
            return Ok(());
        }
        let deadline = Instant::now() + self.member.timeout;
        while !self.wait_until(deadline.min(Instant::now() + SLICE))? {
            check(aborted)?;
            if Instant::now() >= deadline {
                return Err(self.member.blame(queue_timeout(self.member.timeout)));
            }
        }
        Ok(())
    }

    fn wait_until(self, until: Instant) -> Result<bool> {
        let Self { member, ticket, .. } = self;
        let reached = match self.lane {
            Lane::Copy(_, direction) => member.copy_queues().wait_until(direction, ticket, until),
            _ => member.gpu().wait_until(ticket, until),
        };
        reached.map_err(|error| member.blame(error))
    }
}

/// Waits for the queue that `member` shares with the user, until its deadline or an abort.
pub(crate) fn wait_for_queue(member: &Member, ticket: Ticket, aborted: &AtomicBool) -> Result<()> {
    let lane = Lane::Device(member.rank);
    Point {
        member,
        lane,
        ticket,
    }
    .wait(false, aborted)
}

pub(super) fn check(aborted: &AtomicBool) -> Result<()> {
    match aborted.load(Ordering::Relaxed) {
        true => Err(Error::new(ErrorKind::Aborted, "the group was aborted")),
        false => Ok(()),
    }
}
