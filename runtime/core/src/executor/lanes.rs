//! How far each lane of a pass has got, and what keeps its next step from starting.

use allfold_plan::{Lane, Pass, Place};
use smallvec::SmallVec;

use super::Point;
use super::log::Log;
use super::steps::Bound;
use crate::Result;
use crate::device::backend::{Gate, Ticket};

/// The most submits that a copy queue holds, which bounds its command buffers and what an abort
/// leaves running.
const COPY_QUEUE_DEPTH: Ticket = 8;

/// What a copy queue is to wait for on the device.
pub(super) type Gates = SmallVec<[Gate; 4]>;

/// What keeps a step from starting.
pub(super) enum Obstacle {
    Unissued,
    Running(Point),
}

pub(super) struct Lanes<'a> {
    /// How many steps each lane has been given.
    issued: SmallVec<[u32; 27]>,
    /// The ticket of each issued step. The host's are complete once issued.
    tickets: SmallVec<[Ticket; 16]>,
    /// For each rank, a ticket of its main queue that covers all that its copy queues wait for.
    main_gates: Vec<Ticket>,
    pub(super) log: Log<'a>,
}

/// The ticket of a step that its lane has not been given.
const UNISSUED: Ticket = Ticket::MAX;

impl<'a> Lanes<'a> {
    pub(super) fn new(pass: &Pass, log: Log<'a>) -> Self {
        Self {
            issued: smallvec::smallvec![0; pass.lanes.len()],
            tickets: smallvec::smallvec![UNISSUED; pass.plan.steps.len()],
            main_gates: Vec::new(),
            log,
        }
    }

    /// How many steps `lane` has been given.
    pub(super) fn issued(&self, lane: Lane) -> usize {
        self.issued[lane.index()] as usize
    }

    /// The steps that `lane` has not been given yet.
    pub(super) fn left<'p>(&self, pass: &'p Pass, lane: Lane) -> &'p [u32] {
        &pass.lanes[lane.index()][self.issued(lane)..]
    }

    /// Where step `id` is complete, once it is issued.
    pub(super) fn end_of(&self, pass: &Pass, id: u32) -> Option<Point> {
        let (lane, ticket) = (pass.plan.steps[id as usize].lane, self.tickets[id as usize]);
        (ticket != UNISSUED).then_some(Point { lane, ticket })
    }

    /// Where all that `lane` has been given is complete.
    pub(super) fn end(&self, pass: &Pass, lane: Lane) -> Option<Point> {
        self.end_of(pass, *pass.lanes[lane.index()][..self.issued(lane)].last()?)
    }

    /// Notes that the next `steps` of the point's lane have been issued, and end there.
    pub(super) fn issue(&mut self, point: Point, steps: &[u32]) {
        (steps.iter()).for_each(|&id| self.tickets[id as usize] = point.ticket);
        self.issued[point.lane.index()] += steps.len() as u32;
    }

    /// Notes that the copy queues of `rank` may wait for its main queue up to `ticket`.
    pub(super) fn set_main_gate(&mut self, rank: u32, ticket: Ticket) {
        let len = self.main_gates.len().max(rank as usize + 1);
        self.main_gates.resize(len, 0);
        self.main_gates[rank as usize] = ticket;
    }

    pub(super) fn is_reached(&mut self, bound: &Bound<'_>, point: Point) -> Result<bool> {
        let is_reached = bound.executor.is_reached(point)?;
        if is_reached {
            self.log.reached(point);
        }
        Ok(is_reached)
    }

    /// The first thing that keeps step `id` from being issued. If there is none, `gates` gets what
    /// its lane must still wait for.
    pub(super) fn obstacle(
        &mut self,
        bound: &Bound<'_>,
        id: u32,
        gates: &mut Gates,
    ) -> Result<Option<Obstacle>> {
        let step = bound.step(id);
        let mut waits = SmallVec::<[Point; 8]>::new();
        for &earlier in &step.after {
            match self.end_of(bound.pass, earlier) {
                None => return Ok(Some(Obstacle::Unissued)),
                Some(point) => waits.extend((point.lane != Lane::Host).then_some(point)),
            }
        }
        for access in bound.pass.accesses(id) {
            if let (Place::Slot(slot), true) = (access.place, access.writes) {
                let uses = bound.slots[slot as usize].last_uses.lock();
                waits.extend(uses.iter().copied().filter(|it| it.lane != step.lane));
            }
        }
        if let (lane @ Lane::Copy(..), Some(last)) = (step.lane, self.end(bound.pass, step.lane)) {
            let ticket = (last.ticket + 1).saturating_sub(COPY_QUEUE_DEPTH);
            waits.push(Point { lane, ticket });
        }
        let known = gates.len();
        let mut running = self.first_running(bound, id, &waits, gates)?;
        if running.is_none() && !bound.borrowings.is_empty() {
            waits.clear();
            bound.borrow_for(id, &mut waits)?;
            running = self.first_running(bound, id, &waits, gates)?;
        }
        if running.is_some() {
            gates.truncate(known);
        }
        Ok(running.map(Obstacle::Running))
    }

    /// The first of `waits` that the host must see reached before step `id`. `gates` gets the others.
    fn first_running(
        &mut self,
        bound: &Bound<'_>,
        id: u32,
        waits: &[Point],
        gates: &mut Gates,
    ) -> Result<Option<Point>> {
        for &point in waits {
            if self.is_reached(bound, point)?
                || bound.may_lend_before(id, point) && self.is_past_kernels(bound, point)?
            {
                continue;
            }
            match self.gate(bound, bound.step(id).lane, point)? {
                Some(gate) => gates.push(gate),
                None => return Ok(Some(point)),
            }
        }
        Ok(None)
    }

    /// Whether a copy waits for no kernel any more. After a failure a rank's work waits for its copies,
    /// which therefore must not wait for a kernel of a peer's. Another process has seen to that.
    fn is_past_kernels(&self, bound: &Bound<'_>, copy: Point) -> Result<bool> {
        let rank = copy.lane.rank().expect("it is on a copy queue");
        if bound.executor.member(rank).device.is_none() {
            return Ok(true);
        }
        let ticket = self.main_gates.get(rank as usize).copied().unwrap_or(0);
        (bound.executor).is_reached(Point {
            lane: Lane::Device(rank),
            ticket,
        })
    }

    /// How `waiter` can wait for `point` on the device, if it can.
    fn gate(&self, bound: &Bound<'_>, waiter: Lane, point: Point) -> Result<Option<Gate>> {
        let Lane::Copy(rank, _) = waiter else {
            return Ok(None);
        };
        Ok(match point.lane {
            lane if lane == waiter => None,
            Lane::Device(other) if other == rank => Some(Gate::Main(point.ticket)),
            Lane::Copy(other, way) if other == rank => Some(Gate::Own(way, point.ticket)),
            Lane::Copy(other, way) if bound.executor.member(rank).copy_queues().sees(other) => {
                (self.is_past_kernels(bound, point)?).then_some(Gate::Peer(
                    other,
                    way,
                    point.ticket,
                ))
            }
            _ => None,
        })
    }
}
