//! The times of one pass of a plan. The executor notes only numbers; the writer's thread joins
//! them with the plan to make events.

use std::ops::Range;
use std::sync::Arc;

use allfold_plan::{self as plan, Action, Direction, Lane, Pass, SlotKind};
use allfold_trace::write::{self as trace, Event, Place, Timing};
use smallvec::SmallVec;

use super::stamps::{Readings, Stamps};
use crate::device::backend::Ticket;

pub(crate) struct PassLog {
    pass: Arc<Pass>,
    batch: u64,
    first_id: u64,
    issues: Vec<Issue>,
    /// For each lane, the first of `issues` that may be its own and not known to be complete.
    unconfirmed: SmallVec<[usize; 27]>,
    /// For each lane, the last of `issues` that is its own.
    latest: SmallVec<[Option<usize>; 27]>,
    relays: Vec<trace::Relay>,
}

/// The timestamps of one submit.
pub(crate) struct Stamping {
    /// One after each step, and one before the first unless it `follows`.
    pub(crate) stamps: Stamps,
    /// Whether the first step starts at the last timestamp of the lane's previous submit.
    pub(crate) follows: bool,
    /// The device's [count of submits](crate::device::backend::Device::submits) with this one, if
    /// no other was made meanwhile. Always 0 on a copy queue, which no one shares.
    pub(crate) ordinal: Option<u64>,
}

/// Consecutive steps of a lane that were handed to it together.
struct Issue {
    lane: Lane,
    /// Positions among the lane's steps.
    steps: Range<usize>,
    ticket: Ticket,
    submit_ns: u64,
    /// When the host saw them complete, if it waited for them.
    end_ns: Option<u64>,
    stamping: Option<Stamping>,
    /// The lane's previous one.
    previous: Option<usize>,
}

impl PassLog {
    /// The steps take the ids from `first_id` on.
    pub(crate) fn new(pass: Arc<Pass>, batch: u64, first_id: u64) -> Self {
        Self {
            issues: Vec::with_capacity(pass.plan.steps.len()),
            unconfirmed: smallvec::smallvec![0; pass.lanes.len()],
            latest: smallvec::smallvec![None; pass.lanes.len()],
            relays: Vec::new(),
            pass,
            batch,
            first_id,
        }
    }

    pub(crate) fn ran_on_host(&mut self, position: usize, time_ns: Range<u64>) {
        self.issues.push(Issue {
            lane: Lane::Host,
            steps: position..position + 1,
            ticket: 0,
            submit_ns: time_ns.start,
            end_ns: Some(time_ns.end),
            stamping: None,
            previous: None,
        });
    }

    pub(crate) fn submitted(
        &mut self,
        lane: Lane,
        steps: Range<usize>,
        ticket: Ticket,
        submit_ns: u64,
        stamping: Option<Stamping>,
    ) {
        let previous = self.latest[lane.index()].replace(self.issues.len());
        self.issues.push(Issue {
            lane,
            steps,
            ticket,
            submit_ns,
            end_ns: None,
            stamping,
            previous,
        });
    }

    /// The ticket and the [ordinal](Stamping::ordinal) of the lane's last submit, if that ends with
    /// a timestamp.
    pub(crate) fn last_stamped(&self, lane: Lane) -> Option<(Ticket, u64)> {
        let issue = &self.issues[self.latest[lane.index()]?];
        Some((issue.ticket, issue.stamping.as_ref()?.ordinal?))
    }

    pub(crate) fn reached(&mut self, lane: Lane, ticket: Ticket, end_ns: impl Fn(Ticket) -> u64) {
        let next = &mut self.unconfirmed[lane.index()];
        while let Some(issue) = self.issues.get_mut(*next) {
            if issue.lane == lane {
                if issue.ticket > ticket {
                    break;
                }
                issue.end_ns = Some(end_ns(issue.ticket));
            }
            *next += 1;
        }
    }

    /// Notes a sleep on the timeline of `lane`, for the sake of step `released`, if it is a device's.
    pub(crate) fn slept(&mut self, lane: Lane, released: u32, time_ns: Range<u64>) {
        let Some(rank) = lane.rank() else { return };
        let steps = &self.pass.plan.steps;
        let on_lane = |&&id: &&u32| steps[id as usize].lane == lane;
        let awaited = steps[released as usize].after.iter().find(on_lane);
        self.relays.push(trace::Relay {
            batch: self.batch,
            rank,
            awaited: awaited.map(|&id| self.first_id + u64::from(id)),
            released: Some(self.first_id + u64::from(released)),
            time_ns,
        });
    }

    pub(super) fn events(&self) -> usize {
        self.pass.plan.steps.len() + self.relays.len()
    }

    pub(super) fn stamps(&self) -> impl Iterator<Item = &Stamps> {
        (self.issues.iter()).filter_map(|issue| Some(&issue.stamping.as_ref()?.stamps))
    }

    pub(super) fn expand<'a>(
        &'a self,
        readings: &'a [Option<Readings>],
    ) -> impl Iterator<Item = Event> {
        let steps = self.issues.iter().flat_map(move |issue| {
            let ids = &self.pass.lanes[issue.lane.index()][issue.steps.clone()];
            (ids.iter().enumerate()).map(move |(index, &id)| self.step(id, issue, index, readings))
        });
        steps
            .map(Event::Step)
            .chain(self.relays.iter().cloned().map(Event::Relay))
    }

    /// The times of the issue's step number `index`, by the device's clock.
    fn stamped(
        &self,
        issue: &Issue,
        index: usize,
        readings: &[Option<Readings>],
    ) -> Option<Range<u64>> {
        let stamping = issue.stamping.as_ref()?;
        let (stamps, last) = (&stamping.stamps, index + usize::from(!stamping.follows));
        if last > 0 {
            return stamps.interval(last - 1..last, readings, issue.submit_ns);
        }
        // Without an ordinal, someone else's work may lie between the two submits.
        let previous = &self.issues[stamping.ordinal.and(issue.previous)?];
        let earlier = &previous.stamping.as_ref()?.stamps;
        let shared = earlier.slots.len() - 1;
        let start_ns = earlier
            .interval(shared..shared, readings, previous.submit_ns)?
            .end;
        let end_ns = stamps.interval(0..0, readings, issue.submit_ns)?.end;
        Some(start_ns.max(issue.submit_ns).min(end_ns)..end_ns)
    }

    fn step(
        &self,
        id: u32,
        issue: &Issue,
        index: usize,
        readings: &[Option<Readings>],
    ) -> trace::Step {
        let (step, submit_ns) = (&self.pass.plan.steps[id as usize], issue.submit_ns);
        let stamped = self.stamped(issue, index, readings);
        let (timing, time_ns) = match (stamped, issue.end_ns) {
            (Some(time_ns), _) => (Timing::Device, time_ns),
            (None, Some(end_ns)) => (Timing::Host, submit_ns..end_ns),
            (None, None) => (Timing::Unmeasured, submit_ns..submit_ns),
        };
        trace::Step {
            id: self.first_id + u64::from(id),
            batch: self.batch,
            lane: match step.lane {
                Lane::Host => trace::Lane::Host,
                Lane::Send => trace::Lane::Send,
                Lane::Receive => trace::Lane::Receive,
                Lane::Device(rank) => trace::Lane::Queue(rank),
                Lane::Copy(rank, Direction::Download) => trace::Lane::Download(rank),
                Lane::Copy(rank, Direction::Upload) => trace::Lane::Upload(rank),
            },
            action: self.action(&step.action),
            chunk: step.chunk,
            after: step
                .after
                .iter()
                .map(|&id| self.first_id + u64::from(id))
                .collect(),
            submit_ns,
            time_ns,
            timing,
        }
    }

    fn action(&self, action: &Action) -> trace::Action {
        let request = &self.pass.request;
        match *action {
            Action::Marker { .. } => trace::Action::Marker,
            Action::Release(_) => unreachable!("a release takes no time, and is not noted"),
            Action::Send(message) | Action::Receive(message) => trace::Action::Message {
                process: message.process,
                bytes: message.bytes,
                link: self.link_of(&message),
            },
            Action::Reduce(_) => trace::Action::Reduce {
                bytes: action
                    .accesses(request.reduction)
                    .last()
                    .map_or(0, |result| result.bytes),
            },
            Action::Copy { bytes, .. } | Action::Write { bytes, .. } => {
                let ends = action.accesses(request.reduction);
                let [(from, from_link), (to, to_link)] = [0, 1].map(|n| self.place(ends[n].place));
                // Two ranks' own buffers meet only where both are host pages.
                let link = from_link.or(to_link).unwrap_or("host-import");
                let link = (from != to).then_some(link);
                trace::Action::Copy {
                    from,
                    to,
                    bytes,
                    link,
                }
            }
        }
    }

    /// What carries a message. Both of its ends say the same.
    fn link_of(&self, message: &plan::Message) -> &'static str {
        let Pass {
            machine, request, ..
        } = &*self.pass;
        let network = machine.network.as_ref().expect("it has messages");
        let ends = [network.here, message.process];
        if !network.are_neighbours(ends[0], ends[1]) {
            return match network.distant_link {
                plan::Link::Mpi => "mpi",
                _ => "transport",
            };
        }
        if self.place(message.place).1 == Some("opaque-fd") {
            return "opaque-fd";
        }
        let ranks = request.buffers.iter().map(|buffer| buffer.rank);
        let mut ranks = ranks.filter(|&rank| ends.contains(&network.process_of(rank)));
        match ranks.all(|rank| machine.nodes[rank as usize].reaches_shared) {
            true => "host-import",
            false => "staged",
        }
    }

    /// Whose memory a place is, and the link that it belongs to.
    fn place(&self, place: plan::Place) -> (Place, Option<&'static str>) {
        let pool = match place {
            plan::Place::Slot(slot) => self.pass.plan.slots[slot as usize].pool,
            plan::Place::User(at) => {
                return (
                    Place::Rank(self.pass.request.buffers[at.buffer as usize].rank),
                    None,
                );
            }
        };
        match pool.kind {
            SlotKind::Scratch | SlotKind::Transit => (Place::Rank(pool.owner), None),
            SlotKind::Exported if self.pass.machine.nodes[pool.owner as usize].peer => {
                (Place::Rank(pool.owner), Some("peer"))
            }
            SlotKind::Exported | SlotKind::BorrowedExport => {
                (Place::Rank(pool.owner), Some("opaque-fd"))
            }
            SlotKind::Pages | SlotKind::SharedPages | SlotKind::Lent | SlotKind::Borrowed => {
                (Place::Host, Some("host-import"))
            }
            SlotKind::Download | SlotKind::Upload => (Place::Host, Some("staged")),
        }
    }
}
