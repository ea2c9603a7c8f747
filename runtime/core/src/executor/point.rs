//! Asks how far a lane has got.

use std::time::{Duration, Instant};

use allfold_plan::Lane;

use super::Executor;
use crate::device::backend::{Ticket, queue_timeout};
use crate::transport::Way;
use crate::{Error, Result};

/// A position on a lane of a device or of messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Point {
    pub(crate) lane: Lane,
    pub(crate) ticket: Ticket,
}

pub(super) fn way(lane: Lane) -> Way {
    match lane {
        Lane::Send => Way::Send,
        _ => Way::Receive,
    }
}

impl Executor {
    pub(crate) fn is_reached(&self, point: Point) -> Result<bool> {
        let rank = match point.lane {
            Lane::Device(rank) => rank,
            Lane::Copy(..) => return self.sleep_until(point, Instant::now()),
            lane => return self.processes().wait_until(way(lane), point.ticket, None),
        };
        let member = self.member(rank);
        (member.gpu().reached(point.ticket)).map_err(|error| member.blame(error))
    }

    /// Sleeps until `point` is reached or `until`, and says whether it was reached.
    pub(crate) fn sleep_until(&self, point: Point, until: Instant) -> Result<bool> {
        let Point { lane, ticket } = point;
        let Some(member) = lane.rank().map(|rank| self.member(rank)) else {
            return self.processes().wait_until(way(lane), ticket, Some(until));
        };
        let reached = match lane {
            _ if member.device.is_none() => return self.wait_for_peer(member.rank, ticket, until),
            Lane::Copy(_, direction) => member.copy_queues().wait_until(direction, ticket, until),
            _ => member.gpu().wait_until(ticket, until),
        };
        reached.map_err(|error| member.blame(error))
    }

    /// The error for a `point` that is not reached within `timeout`. Only if it `is_due` are the
    /// other processes asked who still answers.
    pub(crate) fn overdue(&self, point: Point, timeout: Duration, is_due: bool) -> Error {
        match point.lane.rank() {
            Some(rank) if self.member(rank).device.is_none() => {
                let processes = self.processes();
                processes.held_up(&[processes.network.process_of(rank)], timeout)
            }
            Some(rank) => self.member(rank).blame(queue_timeout(timeout)),
            None if is_due => self.processes().stall(&self.processes().awaited(), timeout),
            None => self
                .processes()
                .held_up(&self.processes().awaited(), timeout),
        }
    }

    /// A point behind all that has been submitted to the queue of `rank`, if that has one.
    pub(super) fn end_of_queue(&self, rank: u32) -> Result<Option<Point>> {
        let (member, lane) = (self.member(rank), Lane::Device(rank));
        let ticket = member.device.as_ref().map(|device| device.submit(&[]));
        let ticket = ticket.transpose().map_err(|error| member.blame(error))?;
        Ok(ticket.map(|ticket| Point { lane, ticket }))
    }
}
