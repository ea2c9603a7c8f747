//! A device's spare queues as lanes for downloads and uploads, each with its own timeline.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_plan::Direction;
use ash::vk;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::barriers::Barriers;
use super::frame::Frame;
use super::{Timeline, Vulkan, failed};
use crate::Result;
use crate::device::backend::{Command, Gate, Ticket, TimelineExport};

pub(crate) struct CopyLanes {
    /// One lock for both lanes: they may share a queue. It is dropped before the timelines, which
    /// keep the device.
    state: Mutex<State>,
    lanes: [Lane; 2],
    main: Arc<Timeline>,
    raw: ash::Device,
    drain_timeout: Duration,
}

struct Lane {
    queue: vk::Queue,
    family: u32,
    timeline: Arc<Timeline>,
    barriers: Barriers,
    is_timed: bool,
}

#[derive(Default)]
struct State {
    frames: [Frames; 2],
    /// The ticks of the timestamp slots that these lanes, and not wgpu's queue, wrote last.
    stamps: HashMap<u32, u64>,
    /// Twins of the lanes' timelines, for other ranks. The lanes' own stay private, since the
    /// validation layer (1.4.341) takes a wait on an exported timeline for no wait at all.
    exported: Option<[Timeline; 2]>,
    /// The imported timelines, by rank.
    peers: HashMap<u32, Arc<[Timeline; 2]>>,
    /// The last download of each of those that has been waited for.
    awaited: HashMap<u32, Ticket>,
}

#[derive(Default)]
struct Frames {
    /// Those of the tickets after `done`.
    pending: VecDeque<Frame>,
    idle: Vec<Frame>,
    done: Ticket,
    /// The last ticket that the exported twin was given.
    last_exported: Ticket,
}

impl State {
    fn note_wait(&mut self, rank: u32, ticket: Ticket) {
        let last = self.awaited.entry(rank).or_default();
        *last = ticket.max(*last);
    }

    fn signalled<'a>(
        &'a self,
        lane: &'a Lane,
        way: Direction,
    ) -> impl Iterator<Item = &'a Timeline> {
        let twin = self.exported.iter().map(move |both| &both[way as usize]);
        [&*lane.timeline].into_iter().chain(twin)
    }
}

impl Frames {
    fn last_ticket(&self) -> Ticket {
        self.done + self.pending.len() as u64
    }
}

impl Vulkan {
    /// `None` if the device was opened with no spare queue. wgpu's queue signals `main`, and has
    /// timestamps of `period_ns`.
    pub(crate) fn copy_lanes(
        &self,
        main: &Arc<Timeline>,
        period_ns: f32,
        drain_timeout: Duration,
    ) -> Result<Option<CopyLanes>> {
        let Some(spare) = self.spare_queues else {
            return Ok(None);
        };
        let [download, upload] = spare.0.map(|(family, index)| -> Result<Lane> {
            Ok(Lane {
                // SAFETY: the device was opened with this queue, for this one rank.
                queue: unsafe { self.raw.get_device_queue(family, index) },
                family,
                timeline: Arc::new(self.create_timeline(Default::default())?),
                barriers: self.barriers(family),
                is_timed: self.shares_clock(family, period_ns),
            })
        });
        Ok(Some(CopyLanes {
            state: Mutex::default(),
            lanes: [download?, upload?],
            main: main.clone(),
            raw: self.raw.clone(),
            drain_timeout,
        }))
    }
}

impl CopyLanes {
    /// Each gate holds a value of its timeline.
    pub(crate) fn submit(
        &self,
        direction: Direction,
        gates: &[Gate],
        commands: &[Command<'_>],
    ) -> Result<Ticket> {
        self.collect()?;
        let (lane, mut state) = (&self.lanes[direction as usize], self.state.lock());
        let idle = state.frames[direction as usize].idle.pop();
        let mut frame = idle.map_or_else(|| Frame::new(&self.raw, lane.family), Ok)?;
        frame.record(&lane.barriers, commands, lane.is_timed)?;
        for command in commands {
            if let Command::Stamp(slot) = *command {
                state.stamps.insert(slot, 0);
            }
        }

        for gate in gates {
            if let Gate::Peer(rank, Direction::Download, ticket) = *gate {
                state.note_wait(rank, ticket);
            }
        }

        let point = |gate: &Gate| match *gate {
            Gate::Main(value) => (self.main.semaphore, value),
            Gate::Own(way, value) => (self.lanes[way as usize].timeline.semaphore, value),
            Gate::Peer(rank, way, value) => (state.peers[&rank][way as usize].semaphore, value),
        };
        // Each timeline once, at its highest value.
        let mut points: SmallVec<[_; 4]> = gates.iter().map(point).collect();
        points.sort_unstable_by(|a, b| b.cmp(a));
        points.dedup_by_key(|point| point.0);
        let (awaited, values): (SmallVec<[_; 4]>, SmallVec<[_; 4]>) = points.into_iter().unzip();
        let stages =
            SmallVec::<[_; 4]>::from_elem(vk::PipelineStageFlags::ALL_COMMANDS, values.len());

        let signalled = state.signalled(lane, direction).map(|t| t.semaphore);
        let signalled: SmallVec<[_; 2]> = signalled.collect();
        let frames = &mut state.frames[direction as usize];
        let ticket = [frames.last_ticket() + 1; 2];
        let buffers = [frame.commands];
        let mut timelines = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&values)
            .signal_semaphore_values(&ticket[..signalled.len()]);
        let batch = vk::SubmitInfo::default()
            .wait_semaphores(&awaited)
            .wait_dst_stage_mask(&stages)
            .command_buffers(&buffers)
            .signal_semaphores(&signalled)
            .push_next(&mut timelines);
        // SAFETY: the lock makes the queue ours, and the device's own function keeps the submit
        // apart from wgpu's waits for all queues. The frame and the timelines are kept until the
        // ticket is reached, and a submit that fails has changed nothing unless the device is lost.
        unsafe {
            self.raw
                .queue_submit(lane.queue, &[batch], vk::Fence::null())
        }
        .map_err(failed("vkQueueSubmit"))?;
        frames.pending.push_back(frame);
        if signalled.len() > 1 {
            frames.last_exported = ticket[0];
        }
        Ok(ticket[0])
    }

    pub(crate) fn wait_until(
        &self,
        direction: Direction,
        ticket: Ticket,
        until: Instant,
    ) -> Result<bool> {
        if self.state.lock().frames[direction as usize].done >= ticket {
            return Ok(true);
        }
        let reached = self.lanes[direction as usize]
            .timeline
            .wait_until(ticket, until)?;
        if reached {
            self.collect()?;
        }
        Ok(reached)
    }

    /// Takes back the frames that have run.
    pub(crate) fn collect(&self) -> Result<()> {
        let State { frames, stamps, .. } = &mut *self.state.lock();
        for (lane, frames) in self.lanes.iter().zip(frames) {
            if frames.pending.is_empty() {
                continue;
            }
            let reached = lane.timeline.value()?.min(frames.last_ticket());
            for mut frame in frames
                .pending
                .drain(..reached.saturating_sub(frames.done) as usize)
            {
                frame.finish(|slot, ticks| stamps.extend([(slot, ticks)]));
                frames.idle.push(frame);
                frames.done += 1;
            }
        }
        Ok(())
    }

    /// The last signal of each lane that still runs.
    pub(crate) fn unfinished(&self) -> Result<Vec<(Arc<Timeline>, u64)>> {
        self.collect()?;
        let state = self.state.lock();
        Ok((self.lanes.iter().zip(&state.frames))
            .filter(|(_, frames)| !frames.pending.is_empty())
            .map(|(lane, frames)| (lane.timeline.clone(), frames.last_ticket()))
            .collect())
    }

    /// Puts the stamps that these lanes wrote into `ticks`, which begin at slot `first`.
    pub(crate) fn fill_in_stamps(&self, first: u32, ticks: &mut [u64]) {
        let state = self.state.lock();
        for (slot, ticks) in (first..).zip(ticks) {
            *ticks = state.stamps.get(&slot).copied().unwrap_or(*ticks);
        }
    }

    /// Notes that wgpu's queue writes `slot` next.
    pub(crate) fn forget_stamp(&self, slot: u32) {
        self.state.lock().stamps.remove(&slot);
    }

    /// Moves both timelines off 0 first, so that an importer can see that it has the real ones.
    pub(crate) fn export(
        &self,
        vulkan: &Vulkan,
        timeout: Duration,
    ) -> Result<Option<TimelineExport>> {
        let handle = vulkan.timeline_handle();
        if handle.is_empty() {
            return Ok(None);
        }
        if self.state.lock().exported.is_none() {
            let twins = [
                vulkan.create_timeline(handle)?,
                vulkan.create_timeline(handle)?,
            ];
            self.state.lock().exported = Some(twins);
        }
        for direction in Direction::ALL {
            if self.state.lock().frames[direction as usize].last_exported == 0 {
                self.submit(direction, &[], &[])?;
            }
        }
        let (state, until) = (self.state.lock(), Instant::now() + timeout);
        let twins = state.exported.as_ref().expect("they were just made");
        for twin in twins {
            if !twin.wait_until(1, until)? {
                return Err(crate::device::backend::queue_timeout(timeout));
            }
        }
        vulkan.export_timelines(twins.each_ref()).map(Some)
    }

    pub(crate) fn import(&self, vulkan: &Vulkan, rank: u32, export: TimelineExport) -> Result<()> {
        let timelines = vulkan.import_timelines(export)?;
        for timeline in &timelines {
            if timeline.value()? == 0 {
                return Err(crate::Error::device("an imported timeline did not advance"));
            }
        }
        self.state.lock().peers.insert(rank, timelines.into());
        Ok(())
    }

    pub(crate) fn sees(&self, rank: u32) -> bool {
        self.state.lock().peers.contains_key(&rank)
    }

    pub(crate) fn wait_for_peer(&self, rank: u32, ticket: Ticket, until: Instant) -> Result<bool> {
        let mut state = self.state.lock();
        state.note_wait(rank, ticket);
        let timelines = state.peers[&rank].clone();
        drop(state);
        timelines[Direction::Download as usize].wait_until(ticket, until)
    }

    pub(crate) fn release_peer(&self, rank: u32) -> Result<()> {
        let mut state = self.state.lock();
        match state.awaited.remove(&rank) {
            Some(ticket) => state.peers[&rank][Direction::Download as usize].raise(ticket),
            None => Ok(()),
        }
    }
}

impl Drop for CopyLanes {
    fn drop(&mut self) {
        let (state, until) = (self.state.get_mut(), Instant::now() + self.drain_timeout);
        // A lost device runs nothing more, so an error is as good as the signal.
        let is_busy = |(lane, way): (&Lane, Direction)| {
            let frames = &state.frames[way as usize];
            let values = [frames.last_ticket(), frames.last_exported];
            (state.signalled(lane, way).zip(values))
                .any(|(timeline, value)| matches!(timeline.wait_until(value, until), Ok(false)))
        };
        if self.lanes.iter().zip(Direction::ALL).any(is_busy) {
            tracing::warn!("leaking a device whose copy queues are still busy");
            let timelines = self.lanes.each_ref().map(|lane| lane.timeline.clone());
            std::mem::forget((std::mem::take(state), timelines, self.main.clone()));
        }
    }
}
