//! Lends device memory while the download that writes it is still running.
//!
//! Processes on one card have each other's timelines. So the borrower's copy queue waits for that
//! download on the device, and neither host relays. A timeline also advances when a driver drops the
//! work of a killed process or of a lost device. Such a call therefore ends with a barrier, by which
//! each process says that its own copies have completed.

use std::time::Instant;

use allfold_plan::{Direction, Lane, Pass, Place, SlotKind};

use super::arena::Slot;
use super::steps::Bound;
use super::{Executor, Point};
use crate::Result;
use crate::device::backend::Ticket;

impl Executor {
    /// Whether `pass` may lend early. All of its processes agree on that.
    pub(super) fn lends_early(&self, pass: &Pass) -> bool {
        self.processes.as_ref().is_some_and(|it| {
            it.has_timelines
                && pass.plan.choice.copy_queues
                && pass
                    .request
                    .buffers
                    .iter()
                    .any(|buffer| !it.network.is_here(buffer.rank))
                && it.network.stays_on_card(&pass.request)
        })
    }

    /// The download of `owner` that is still writing `slot`, if there is one.
    pub(super) fn running_download(
        &self,
        slot: &Slot,
        owner: u32,
    ) -> Result<Option<(u32, Ticket)>> {
        let lane = Lane::Copy(owner, Direction::Download);
        let last = slot
            .last_uses
            .lock()
            .iter()
            .copied()
            .find(|it| it.lane == lane);
        Ok(match last {
            Some(point) if !self.is_reached(point)? => Some((owner, point.ticket)),
            _ => None,
        })
    }

    /// Sleeps until a download of another process's `rank` is complete or `until`, and says which.
    pub(super) fn wait_for_peer(&self, rank: u32, ticket: Ticket, until: Instant) -> Result<bool> {
        let member = self.member(self.processes().own_ranks[0]);
        let reached = member.copy_queues().wait_for_peer(rank, ticket, until);
        reached.map_err(|error| member.blame(error))
    }

    /// Lets the queues go on that wait for a process which has ended.
    pub(crate) fn release_dead_peers(&self) {
        let Some(processes) = self.processes.as_ref().filter(|it| it.has_timelines) else {
            return;
        };
        let dead = processes
            .others
            .iter()
            .filter(|&&it| processes.has_ended(it));
        for rank in dead.flat_map(|&it| processes.network.ranks_of(it)) {
            let queues = self
                .members
                .iter()
                .filter_map(|it| it.device.as_ref()?.copy_queues());
            // This fails on a lost device, where nothing waits any more.
            queues.for_each(|queues| _ = queues.release_peer(rank));
        }
    }
}

impl Bound<'_> {
    /// Whether step `id` is a send that need not wait for `point`, since the borrower will.
    pub(super) fn may_lend_before(&self, id: u32, point: Point) -> bool {
        let step = self.step(id);
        let Some(Place::Slot(slot)) = step.action.message().map(|it| it.place) else {
            return false;
        };
        let pool = self.pass.plan.slots[slot as usize].pool;
        (step.lane, pool.kind) == (Lane::Send, SlotKind::Exported)
            && point.lane == Lane::Copy(pool.owner, Direction::Download)
            && self.executor.lends_early(self.pass)
    }
}
