//! Gives the steps of one pass to their lanes.
//!
//! No timeline crosses two GPUs, so the host relays: it submits every step whose dependencies are
//! complete, does its own steps, and otherwise waits for the timeline that holds up the earliest
//! step. A plan lists its steps in the order in which they should become ready, so that one
//! timeline is the right one to sleep on. Only a copy queue is given a step sooner, when it can
//! wait for the rest on the device.

use std::sync::Arc;

use allfold_plan::{Action, HOST_RUN_BYTES, Lane, Pass, Place};

use super::arena::Slots;
use super::job::Job;
use super::lanes::{Gates, Lanes, Obstacle};
use super::log::{Log, stamp_commands};
use super::messages::Borrowing;
use super::planes::Planes;
use super::steps::{Bound, Commands};
use super::{Executor, Next, Point};
use crate::Result;
use crate::device::backend::Gate;

/// A pass that is running.
pub(super) struct Relay<'a> {
    executor: &'a Executor,
    pass: Arc<Pass>,
    slots: Slots,
    borrowings: Vec<Borrowing>,
    planes: Planes,
    lanes: Lanes<'a>,
    is_done: bool,
}

impl<'a> Relay<'a> {
    /// `batch` is the number under which it is recorded.
    pub(super) fn new(executor: &'a Executor, pass: Arc<Pass>, slots: Slots, batch: u64) -> Self {
        Self {
            borrowings: Borrowing::of(&pass),
            planes: Planes::new(pass.request.reduction, slots.len()),
            lanes: Lanes::new(&pass, Log::new(executor, &pass, batch)),
            executor,
            pass,
            slots,
            is_done: false,
        }
    }

    pub(super) fn pass(&self) -> &Arc<Pass> {
        &self.pass
    }

    /// Gives each lane in turn its next beat. When it is done, the last steps on the queues that the
    /// user shares may still be running.
    pub(super) fn advance(&mut self, job: &Job<'_>) -> Result<Next> {
        let bound = &Bound {
            executor: self.executor,
            job,
            pass: &self.pass,
            slots: &self.slots,
            borrowings: &self.borrowings,
            planes: &self.planes,
        };
        let (pass, lanes) = (bound.pass, &mut self.lanes);
        if let Some(point) = lanes.log.awaited() {
            lanes.is_reached(bound, point)?;
        }
        let mut has_issued = false;
        for &lane in &pass.queues {
            has_issued |= match lane.rank() {
                Some(rank) => submit_ready(bound, lanes, lane, rank)?,
                None => post_ready(bound, lanes, lane)?,
            };
        }
        has_issued |= run_host_steps(bound, lanes)?;
        let all = pass.queues.iter().chain([&Lane::Host]);
        let Some(&earliest) = all.filter_map(|&lane| lanes.left(pass, lane).first()).min() else {
            let next = last_wait(bound, lanes)?;
            self.is_done = next == Next::Done;
            return Ok(next);
        };
        // A submit may have opened the way for a copy queue that came before it.
        if !has_issued
            && let Some(Obstacle::Running(point)) =
                lanes.obstacle(bound, earliest, &mut Gates::new())?
        {
            lanes.log.waits(point, earliest);
            return wait(bound, lanes, point);
        }
        Ok(Next::Again)
    }
}

impl Drop for Relay<'_> {
    /// After a failure or a panic, puts the user's later work behind the copies that still run.
    fn drop(&mut self) {
        if self.is_done {
            return;
        }
        self.executor.release_dead_peers();
        let mut ranks = Vec::from_iter(self.pass.queues.iter().filter_map(|lane| lane.rank()));
        ranks.dedup();
        for rank in ranks {
            // This fails on a lost device, where nothing runs any more.
            let _ = (self.executor.member(rank).gpu().copy_queues()).map(|it| it.hold_main_queue());
        }
    }
}

/// wgpu's queue must never wait on the device, so the host waits for the last copies. It waits for
/// the last messages too, since the program may end next.
fn last_wait(bound: &Bound<'_>, lanes: &mut Lanes<'_>) -> Result<Next> {
    for &lane in &bound.pass.queues {
        if !matches!(lane, Lane::Device(_))
            && let Some(end) = lanes.end(bound.pass, lane)
            && !lanes.is_reached(bound, end)?
        {
            return wait(bound, lanes, end);
        }
    }
    Ok(Next::Done)
}

/// A trace is to show which rank was late, so it keeps an eye on the other ranks' markers too.
fn wait(bound: &Bound<'_>, lanes: &mut Lanes<'_>, point: Point) -> Result<Next> {
    let mut next = Next::Wait(point);
    if lanes.log.is_on() {
        let is_marker = |&id: &u32| matches!(bound.step(id).action, Action::Marker { .. });
        for id in (0..bound.pass.plan.steps.len() as u32).take_while(is_marker) {
            if let Some(marker) = lanes.end_of(bound.pass, id)
                && marker.lane != point.lane
                && !lanes.is_reached(bound, marker)?
            {
                next = Next::Poll(point);
            }
        }
    }
    Ok(next)
}

/// Submits the ready steps of a device lane's next beat, and says whether there were any.
fn submit_ready(bound: &Bound<'_>, lanes: &mut Lanes<'_>, lane: Lane, rank: u32) -> Result<bool> {
    let (member, left) = (bound.executor.member(rank), lanes.left(bound.pass, lane));
    let (mut count, mut gates) = (0, Gates::new());
    while count < left.len()
        && bound.step(left[count]).beat == bound.step(left[0]).beat
        && lanes.obstacle(bound, left[count], &mut gates)?.is_none()
    {
        count += 1;
    }
    let (Some(&head), first) = (left[..count].first(), lanes.issued(lane)) else {
        return Ok(false);
    };
    if let Some(ticket) = bound.issue_without_submit(member, head)? {
        let point = Point { lane, ticket };
        lanes.issue(point, &[head]);
        (lanes.log).issued(point, first..first + 1, lanes.log.now_ns(), None);
        return Ok(true);
    }
    let steps = &left[..count];
    // A marker takes no time of its own, so the host's view of it is enough.
    let is_marker = |id: u32| matches!(bound.step(id).action, Action::Marker { .. });
    let stamps = (count > 1 || !is_marker(head)).then(|| lanes.log.stamping(lane, &gates, count));
    let stamps = stamps.flatten();
    let mut slots = stamp_commands(stamps.as_ref());
    let mut commands = Commands::from_iter(slots.next().flatten());
    for &id in steps {
        bound.encode(rank, id, &mut commands);
        commands.extend(slots.next().flatten());
    }
    drop(slots);
    let submit_ns = lanes.log.now_ns();
    let ticket = match lane {
        Lane::Copy(_, direction) => member.copy_queues().submit(direction, &gates, &commands),
        _ if is_marker(head) => bound.submit_marker(member, &commands),
        _ => member.gpu().submit(&commands),
    };
    let ticket = ticket.map_err(|error| member.blame(error))?;
    if gates.iter().any(|gate| matches!(gate, Gate::Main(_))) {
        // The backend may have waited for a later point than the gate's own.
        let last = member.gpu().last_ticket();
        lanes.set_main_gate(rank, last.map_err(|error| member.blame(error))?);
    }
    let point = Point { lane, ticket };
    for access in steps.iter().flat_map(|&id| bound.pass.accesses(id)) {
        if let Place::Slot(slot) = access.place
            && !bound.pass.plan.slots[slot as usize].pool.kind.is_borrowed()
        {
            bound.slots[slot as usize].record_use(point);
        }
    }
    lanes.issue(point, steps);
    (lanes.log).issued(point, first..first + count, submit_ns, stamps);
    Ok(true)
}

/// Starts the ready messages of `lane`, and says whether there were any.
fn post_ready(bound: &Bound<'_>, lanes: &mut Lanes<'_>, lane: Lane) -> Result<bool> {
    let first = lanes.issued(lane);
    for (position, &id) in (first..).zip(lanes.left(bound.pass, lane)) {
        if lanes.obstacle(bound, id, &mut Gates::new())?.is_some() {
            break;
        }
        let start_ns = lanes.log.now_ns();
        let ticket = bound.post(id)?;
        let point = Point { lane, ticket };
        lanes.issue(point, &[id]);
        (lanes.log).issued(point, position..position + 1, start_ns, None);
    }
    Ok(lanes.issued(lane) > first)
}

/// Runs the host's next ready steps, and says whether there were any. Small ones of one beat go
/// together, or each would be followed by a submit on every device for the slot that it frees.
fn run_host_steps(bound: &Bound<'_>, lanes: &mut Lanes<'_>) -> Result<bool> {
    let (lane, mut bytes) = (Lane::Host, 0);
    let (first, left) = (lanes.issued(lane), lanes.left(bound.pass, lane));
    for (position, &id) in (first..).zip(left) {
        if bytes >= HOST_RUN_BYTES
            || bound.step(id).beat != bound.step(left[0]).beat
            || lanes.obstacle(bound, id, &mut Gates::new())?.is_some()
        {
            break;
        }
        let (point, start_ns) = (Point { lane, ticket: 0 }, lanes.log.now_ns());
        if let Action::Release(message) = &bound.step(id).action {
            bound.release(message)?;
        } else {
            bytes += bound.run_on_host(id)?;
            (lanes.log).issued(point, position..position + 1, start_ns, None);
        }
        lanes.issue(point, &[id]);
    }
    Ok(lanes.issued(lane) > first)
}
