//! Joins a device's copy lanes to wgpu's queue.

use std::time::{Duration, Instant};

use allfold_plan::Direction;
use smallvec::SmallVec;

use super::Gpu;
use super::vulkan::CopyLanes;
use crate::Result;
use crate::device::backend::{Command, CopyQueues, Gate, Ticket, TimelineExport};

impl Gpu {
    fn lanes(&self) -> &CopyLanes {
        (self.copy_lanes.as_ref()).expect("only a device with copy lanes offers them")
    }
}

impl CopyQueues for Gpu {
    fn submit(
        &self,
        direction: Direction,
        gates: &[Gate],
        commands: &[Command<'_>],
    ) -> Result<Ticket> {
        let mut on_timelines = SmallVec::<[Gate; 4]>::new();
        for &gate in gates {
            on_timelines.extend(match gate {
                // On wgpu's queue, tickets and the timeline's values differ.
                Gate::Main(ticket) => self.lane.signal_after(ticket)?.map(Gate::Main),
                _ => Some(gate),
            });
        }
        self.lanes().submit(direction, &on_timelines, commands)
    }

    fn wait_until(&self, direction: Direction, ticket: Ticket, until: Instant) -> Result<bool> {
        self.lanes().wait_until(direction, ticket, until)
    }

    fn hold_main_queue(&self) -> Result<()> {
        (self.lanes().unfinished()?.into_iter())
            .try_for_each(|(timeline, value)| self.lane.hold_until(timeline, value))
    }

    fn export_timelines(&self, timeout: Duration) -> Result<Option<TimelineExport>> {
        self.lanes().export(self.vulkan()?, timeout)
    }

    fn import_timelines(&self, rank: u32, export: TimelineExport) -> Result<()> {
        self.lanes().import(self.vulkan()?, rank, export)
    }

    fn sees(&self, rank: u32) -> bool {
        self.lanes().sees(rank)
    }

    fn wait_for_peer(&self, rank: u32, ticket: Ticket, until: Instant) -> Result<bool> {
        self.lanes().wait_for_peer(rank, ticket, until)
    }

    fn release_peer(&self, rank: u32) -> Result<()> {
        self.lanes().release_peer(rank)
    }
}
