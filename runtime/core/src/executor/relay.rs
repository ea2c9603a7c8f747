//! Runs one plan from one thread.
//!
//! No timeline crosses two GPUs, so the host relays: it submits every step whose dependencies are
//! complete, does its own steps, and otherwise sleeps on the timeline that holds up the earliest
//! step. A plan lists its steps in the order in which they should become ready, so that one
//! timeline is the right one to sleep on. Only a copy queue is given a step sooner, when it can
//! wait for the rest on the device.

use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use allfold_plan::{Action, HOST_RUN_BYTES, Lane, Pass, Place, Step};
use smallvec::SmallVec;

use super::messages;
use super::steps::{Bound, Commands};
use super::timeline::{Point, Timeline, check};
use crate::Result;
use crate::device::backend::{Command, Gate, Ticket};
use crate::memory::member::Member;
use crate::record::{PassLog, Recorder};

/// The most submits that a copy queue holds, which bounds its command buffers and what an abort
/// leaves running.
const COPY_QUEUE_DEPTH: Ticket = 8;

/// How long a traced call polls its markers, and the least pause that is worth a sleep.
const WATCH_TIME: Duration = Duration::from_secs(1);
const SHORTEST_SLEEP: Duration = Duration::from_micros(10);

/// What keeps a step from starting.
enum Obstacle<'a> {
    Unissued,
    Running(Point<'a>),
}

type Gates = SmallVec<[Gate; 4]>;

struct Relay<'a> {
    bound: &'a Bound<'a>,
    pass: &'a Pass,
    /// How many steps each lane has been given.
    issued: SmallVec<[usize; 27]>,
    /// The ticket of each issued step. The host's are complete once issued.
    tickets: SmallVec<[Option<Ticket>; 16]>,
    /// For each rank, a ticket of its main queue that covers all that its copy queues wait for.
    main_gates: SmallVec<[Ticket; 8]>,
    log: Option<(&'a Recorder, PassLog)>,
    /// Whether it polls for a moment before it sleeps.
    spins: bool,
}

/// When a plan fails or panics, puts the user's later work behind the copies that still run.
struct Unfinished<'a>(&'a Bound<'a>, &'a Pass);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        let lanes = self.1.device_lanes.iter();
        let mut ranks = Vec::from_iter(lanes.filter_map(|lane| lane.rank()));
        ranks.dedup();
        let devices = ranks
            .into_iter()
            .map(|rank| self.0.members[rank as usize].gpu());
        for queues in devices.filter_map(|device| device.copy_queues()) {
            // This fails on a lost device, where nothing runs any more.
            let _ = queues.hold_main_queue();
        }
    }
}

/// Returns when the user's next work is sure to follow every step. The last ones on the queues
/// that it shares may still be running.
pub(super) fn run<'a>(
    bound: &'a Bound<'a>,
    pass: &'a Pass,
    log: Option<(&'a Recorder, PassLog)>,
    spins: bool,
    aborted: &AtomicBool,
) -> Result<()> {
    let mut relay = Relay {
        bound,
        pass,
        issued: smallvec::smallvec![0; pass.lanes.len()],
        tickets: smallvec::smallvec![None; bound.plan.steps.len()],
        main_gates: smallvec::smallvec![0; bound.members.len()],
        log,
        spins,
    };
    let unfinished = Unfinished(bound, pass);
    let outcome = (relay.issue_all(aborted)).and_then(|()| relay.drain(aborted));
    if outcome.is_ok() {
        std::mem::forget(unfinished);
    }
    if let Some((recorder, log)) = relay.log {
        recorder.pass(log);
    }
    outcome
}

/// When `ticket` was reached, if `point` is on a lane of messages. This thread may look much later,
/// and the folds that it ran until then would pass for time on the network.
fn message_end_ns(recorder: &Recorder, point: Point<'_>, ticket: Ticket) -> Option<u64> {
    let Timeline::Line(processes, _) = point.timeline else {
        return None;
    };
    let at = (processes.line()).reached_at(messages::way(point.lane), ticket)?;
    Some(recorder.ns_at(at))
}

impl<'a> Relay<'a> {
    fn issue_all(&mut self, aborted: &AtomicBool) -> Result<()> {
        let lanes = &self.pass.device_lanes;
        lanes
            .iter()
            .try_for_each(|&lane| self.release_user_commands(lane))?;
        loop {
            check(aborted)?;
            let mut has_submitted = false;
            for &lane in lanes {
                has_submitted |= self.submit_ready(lane)?;
            }
            for lane in messages::LANES {
                has_submitted |= self.post_ready(lane)?;
            }
            if self.run_host_steps()? {
                continue;
            }
            let all = lanes.iter().chain(&messages::LANES).chain([&Lane::Host]);
            let heads = all.filter_map(|&lane| self.left(lane).first());
            let Some(&earliest) = heads.min() else {
                return Ok(());
            };
            // A submit may have opened the way for a copy queue that came before it.
            if !has_submitted
                && let Some(Obstacle::Running(point)) =
                    self.obstacle(earliest, &mut Gates::new())?
            {
                self.wait(point, Some(earliest), aborted)?;
            }
        }
    }

    /// Submits the user's commands alone if the lane's first step waits for a peer, or they would
    /// stand behind the peer's.
    fn release_user_commands(&self, lane: Lane) -> Result<()> {
        let member = self.member(lane);
        if matches!(lane, Lane::Device(_))
            && self.bound.job.user_commands(member.rank).next().is_some()
            && !self.step(self.left(lane)[0]).after.is_empty()
        {
            (self.bound.submit_first(member, &[])).map_err(|error| member.blame(error))?;
        }
        Ok(())
    }

    /// wgpu's queue must never wait on the device, so the host waits for the last copies. It waits
    /// for the last messages too, since the program may end next.
    fn drain(&mut self, aborted: &AtomicBool) -> Result<()> {
        for &lane in self.pass.device_lanes.iter().chain(&messages::LANES) {
            if let Some(ticket) = self.last_ticket(lane)
                && !matches!(lane, Lane::Device(_))
            {
                self.wait(self.point(lane, ticket), None, aborted)?;
            }
        }
        Ok(())
    }

    fn wait(
        &mut self,
        point: Point<'_>,
        released: Option<u32>,
        aborted: &AtomicBool,
    ) -> Result<()> {
        let start_ns = self.now_ns();
        if self.log.is_some() {
            self.watch_markers(point, aborted)?;
        }
        point.wait(self.spins, aborted)?;
        if let Some((recorder, log)) = &mut self.log {
            let end_ns = recorder.now_ns();
            let known_ns = |ticket| message_end_ns(recorder, point, ticket);
            log.reached(point.lane, point.ticket, |it| {
                known_ns(it).unwrap_or(end_ns)
            });
            if let Some(released) = released {
                log.slept(point.lane, released, start_ns..end_ns);
            }
        }
        Ok(())
    }

    /// While `point` and another rank's marker are both outstanding, looks at each in turn, so
    /// that the trace shows which rank was late.
    fn watch_markers(&mut self, point: Point<'_>, aborted: &AtomicBool) -> Result<()> {
        let mut markers: SmallVec<[Point<'a>; 8]> = (self.bound.plan.steps.iter())
            .take_while(|step| matches!(step.action, Action::Marker { .. }))
            .zip(&self.tickets)
            .filter(|(step, _)| step.lane != point.lane)
            .filter_map(|(step, &ticket)| Some(self.point(step.lane, ticket?)))
            .collect();
        let start = Instant::now();
        while let Some(&marker) = markers.last() {
            if marker.is_reached()? {
                if let Some((recorder, log)) = &mut self.log {
                    log.reached(marker.lane, marker.ticket, |_| recorder.now_ns());
                }
                markers.pop();
                continue;
            }
            if start.elapsed() > WATCH_TIME.min(point.timeout()) || point.is_reached()? {
                break;
            }
            check(aborted)?;
            markers.rotate_right(1);
            match start.elapsed() / 32 {
                pause if pause < SHORTEST_SLEEP => std::thread::yield_now(),
                pause => std::thread::sleep(pause),
            }
        }
        Ok(())
    }

    fn step(&self, id: u32) -> &'a Step {
        &self.bound.plan.steps[id as usize]
    }

    fn member(&self, lane: Lane) -> &'a Member {
        &self.bound.members[lane.rank().expect("the host has no tickets") as usize]
    }

    fn point(&self, lane: Lane, ticket: Ticket) -> Point<'a> {
        let timeline = match self.bound.processes.filter(|_| lane.rank().is_none()) {
            Some(processes) => Timeline::Line(processes, self.bound.members[0].timeout),
            None => Timeline::Device(self.member(lane)),
        };
        Point {
            timeline,
            lane,
            ticket,
        }
    }

    /// The steps that `lane` has not been given yet.
    fn left(&self, lane: Lane) -> &'a [u32] {
        &self.pass.lanes[lane.index()][self.issued[lane.index()]..]
    }

    fn last_ticket(&self, lane: Lane) -> Option<Ticket> {
        let given = &self.pass.lanes[lane.index()][..self.issued[lane.index()]];
        self.tickets[*given.last()? as usize]
    }

    fn now_ns(&self) -> u64 {
        self.log
            .as_ref()
            .map_or(0, |(recorder, _)| recorder.now_ns())
    }

    /// Submits the ready steps of a device lane's next beat, and says whether there were any.
    fn submit_ready(&mut self, lane: Lane) -> Result<bool> {
        let (bound, member, left) = (self.bound, self.member(lane), self.left(lane));
        let (mut count, mut gates) = (0, Gates::new());
        while count < left.len()
            && self.step(left[count]).beat == self.step(left[0]).beat
            && self.obstacle(left[count], &mut gates)?.is_none()
        {
            count += 1;
        }
        if count == 0 {
            return Ok(false);
        }
        if let Some(ticket) = self.ticket_without_submit(lane)? {
            self.tickets[left[0] as usize] = Some(ticket);
            let (position, now_ns) = (self.issued[lane.index()], self.now_ns());
            if let Some((_, log)) = &mut self.log {
                log.submitted(lane, position..position + 1, ticket, now_ns, None);
            }
            self.issued[lane.index()] += 1;
            return Ok(true);
        }
        let steps = || (left[..count].iter()).map(|&id| &bound.plan.steps[id as usize]);
        // A marker takes no time of its own, so the host's view of it is enough.
        let works = steps().any(|step| !matches!(step.action, Action::Marker { .. }));
        let stamps = (self.log.as_ref().filter(|_| works))
            .and_then(|(recorder, _)| recorder.stamps(member.rank, count + 1));
        let mut slots = stamps
            .iter()
            .flat_map(|stamps| &stamps.slots)
            .map(|&slot| Command::Stamp(slot));
        let mut commands = Commands::from_iter(slots.next());
        for step in steps() {
            bound.encode(member.rank, step, &mut commands);
            commands.extend(slots.next());
        }
        let submit_ns = self.now_ns();
        let ticket = match lane {
            Lane::Copy(_, direction) => member.copy_queues().submit(direction, &gates, &commands),
            _ if self.issued[lane.index()] == 0 => bound.submit_first(member, &commands),
            _ => member.gpu().submit(&commands),
        };
        let ticket = ticket.map_err(|error| member.blame(error))?;
        if gates.iter().any(|gate| matches!(gate, Gate::Main(_))) {
            // The backend may have waited for a later point than the gate's own.
            let last = member.gpu().last_ticket();
            self.main_gates[member.rank as usize] = last.map_err(|error| member.blame(error))?;
        }
        for (&id, step) in left.iter().zip(steps()) {
            self.tickets[id as usize] = Some(ticket);
            for access in bound.accesses(step) {
                if let Place::Slot(slot) = access.place {
                    bound.slots[slot as usize].record_use(lane, ticket);
                }
            }
        }
        let first = self.issued[lane.index()];
        self.issued[lane.index()] += count;
        if let Some((_, log)) = &mut self.log {
            log.submitted(lane, first..first + count, ticket, submit_ns, stamps);
        }
        Ok(true)
    }

    /// Issues the lane's next step if that takes no submit: a marker that its call submitted when
    /// it started, or a deferred write, which no step waits for.
    fn ticket_without_submit(&self, lane: Lane) -> Result<Option<Ticket>> {
        let (member, id) = (self.member(lane), self.left(lane)[0]);
        if let Action::Marker { .. } = self.step(id).action {
            return Ok(self.bound.job.early_marker(member.rank));
        }
        let is_deferred = self.pass.deferred_writes.contains(&id)
            && self.bound.write_with_next(member, self.step(id))?;
        Ok(is_deferred.then_some(Ticket::MAX))
    }

    /// Starts the ready messages of `lane`, and says whether there were any.
    fn post_ready(&mut self, lane: Lane) -> Result<bool> {
        let first = self.issued[lane.index()];
        while let (Some(&id), Some(processes)) = (self.left(lane).first(), self.bound.processes)
            && self.obstacle(id, &mut Gates::new())?.is_none()
        {
            let (position, now_ns) = (self.issued[lane.index()], self.now_ns());
            let ticket = processes.line().post(self.bound.packet(self.step(id)));
            if let Some((_, log)) = &mut self.log {
                log.submitted(lane, position..position + 1, ticket, now_ns, None);
            }
            self.tickets[id as usize] = Some(ticket);
            self.issued[lane.index()] += 1;
        }
        Ok(self.issued[lane.index()] > first)
    }

    /// Runs the host's next ready steps, and says whether there were any. Small ones of one beat go
    /// together, or each would be followed by a submit on every device for the slot that it frees.
    fn run_host_steps(&mut self) -> Result<bool> {
        let (lane, left, mut bytes) = (Lane::Host.index(), self.left(Lane::Host), 0);
        let first = self.issued[lane];
        for &id in left {
            let step = self.step(id);
            if bytes >= HOST_RUN_BYTES
                || step.beat != self.step(left[0]).beat
                || self.obstacle(id, &mut Gates::new())?.is_some()
            {
                break;
            }
            let start_ns = self.now_ns();
            bytes += self.bound.run_on_host(step)?;
            if let Some((recorder, log)) = &mut self.log {
                log.ran_on_host(self.issued[lane], start_ns..recorder.now_ns());
            }
            self.tickets[id as usize] = Some(0);
            self.issued[lane] += 1;
        }
        Ok(self.issued[lane] > first)
    }

    /// The first thing that keeps step `id` from being issued. If there is none, `gates` gets what
    /// its lane must still wait for.
    fn obstacle(&mut self, id: u32, gates: &mut Gates) -> Result<Option<Obstacle<'a>>> {
        let step = self.step(id);
        let mut waits = SmallVec::<[(Lane, Ticket); 8]>::new();
        for &earlier in &step.after {
            match (self.step(earlier).lane, self.tickets[earlier as usize]) {
                (_, None) => return Ok(Some(Obstacle::Unissued)),
                (Lane::Host, _) => {}
                (lane, Some(ticket)) => waits.push((lane, ticket)),
            }
        }
        for access in self.bound.accesses(step) {
            if let (Place::Slot(slot), true) = (access.place, access.writes) {
                let uses = self.bound.slots[slot as usize].last_uses.borrow();
                waits.extend(uses.iter().copied().filter(|&(lane, _)| lane != step.lane));
            }
        }
        if let (Lane::Copy(..), Some(last)) = (step.lane, self.last_ticket(step.lane)) {
            waits.push((step.lane, (last + 1).saturating_sub(COPY_QUEUE_DEPTH)));
        }
        let known = gates.len();
        for (lane, ticket) in waits {
            let point = self.point(lane, ticket);
            if point.is_reached()? {
                if let Some((recorder, log)) = &mut self.log {
                    log.reached(lane, ticket, |ticket| {
                        message_end_ns(recorder, point, ticket).unwrap_or_else(|| recorder.now_ns())
                    });
                }
            } else if let Some(gate) = self.gate(step.lane, point)? {
                gates.push(gate);
            } else {
                gates.truncate(known);
                return Ok(Some(Obstacle::Running(point)));
            }
        }
        Ok(None)
    }

    /// How `waiter` can wait for `point` on the device, if it can.
    fn gate(&self, waiter: Lane, point: Point<'_>) -> Result<Option<Gate>> {
        let Lane::Copy(rank, _) = waiter else {
            return Ok(None);
        };
        Ok(match point.lane {
            lane if lane == waiter => None,
            Lane::Device(other) if other == rank => Some(Gate::Main(point.ticket)),
            Lane::Copy(other, way) if other == rank => Some(Gate::Own(way, point.ticket)),
            Lane::Copy(other, way) if self.member(waiter).copy_queues().sees(other) => {
                // After a failure this rank's work waits for its copies, which therefore must not
                // wait for a kernel of the peer's.
                let main = self.point(Lane::Device(other), self.main_gates[other as usize]);
                (main.is_reached()?).then_some(Gate::Peer(other, way, point.ticket))
            }
            _ => None,
        })
    }
}
