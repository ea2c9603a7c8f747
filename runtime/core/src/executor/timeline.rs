//! Asks how far a lane has got, and waits for it with a deadline and an eye on aborts.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use allfold_plan::Lane;

use super::messages;
use crate::base::stall::{self, WARNING_TIME};
use crate::device::backend::{Ticket, queue_timeout, spin};
use crate::memory::member::Member;
use crate::transport::Processes;
use crate::{Error, ErrorKind, Result};

/// How long an abort may go unnoticed.
const SLICE: Duration = Duration::from_millis(50);

/// Who counts a lane's tickets.
#[derive(Clone, Copy)]
pub(super) enum Timeline<'a> {
    Device(&'a Member),
    /// The line to the other processes, with the deadline of a wait on it.
    Line(&'a Processes, Duration),
}

/// A position on a lane.
#[derive(Clone, Copy)]
pub(super) struct Point<'a> {
    pub(super) timeline: Timeline<'a>,
    pub(super) lane: Lane,
    pub(super) ticket: Ticket,
}

impl Point<'_> {
    pub(super) fn is_reached(self) -> Result<bool> {
        match (self.timeline, self.lane) {
            (Timeline::Device(member), Lane::Device(_)) => {
                (member.gpu().reached(self.ticket)).map_err(|error| member.blame(error))
            }
            _ => self.wait_until(Instant::now()),
        }
    }

    pub(super) fn timeout(self) -> Duration {
        match self.timeline {
            Timeline::Device(member) => member.timeout,
            Timeline::Line(_, timeout) => timeout,
        }
    }

    /// With `spins`, it polls for a moment before it sleeps.
    pub(super) fn wait(self, spins: bool, aborted: &AtomicBool) -> Result<()> {
        if spins && spin(|| self.is_reached())? {
            return Ok(());
        }
        let start = Instant::now();
        let (deadline, mut is_silent) = (start + self.timeout(), true);
        while !self.wait_until(deadline.min(Instant::now() + SLICE))? {
            check(aborted)?;
            if Instant::now() >= deadline {
                return Err(match self.timeline {
                    Timeline::Device(member) => member.blame(queue_timeout(member.timeout)),
                    Timeline::Line(processes, timeout) => processes.stall(timeout),
                });
            }
            if start.elapsed() >= WARNING_TIME && std::mem::take(&mut is_silent) {
                stall::warn(&match self.timeline {
                    Timeline::Device(member) => member.blame(queue_timeout(member.timeout)),
                    Timeline::Line(processes, timeout) => processes.held_up(timeout),
                });
            }
        }
        Ok(())
    }

    fn wait_until(self, until: Instant) -> Result<bool> {
        let Self { lane, ticket, .. } = self;
        let member = match self.timeline {
            Timeline::Device(member) => member,
            Timeline::Line(processes, _) => {
                return (processes.line()).wait_until(messages::way(lane), ticket, until);
            }
        };
        let reached = match lane {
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
        timeline: Timeline::Device(member),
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
