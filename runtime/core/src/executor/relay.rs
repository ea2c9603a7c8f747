//! Runs one plan from one thread.
//!
//! No timeline crosses two GPUs, so the host relays: it submits every step whose dependencies are
//! complete, does its own steps, and otherwise sleeps on the timeline that holds up the earliest
//! step. A plan lists its steps in the order in which they should become ready, so that one
//! timeline is the right one to sleep on. Nothing on a queue ever waits for a peer.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use allfold_plan::{Action, Lane, Place};
use smallvec::SmallVec;

use super::Pass;
use super::steps::{Bound, Commands};
use crate::backend::{Command, Ticket, queue_timeout};
use crate::member::Member;
use crate::record::{PassLog, Recorder};
use crate::{Error, ErrorKind, Result};

/// How long an abort may go unnoticed.
const SLICE: Duration = Duration::from_millis(50);

/// What keeps a step from starting.
enum Obstacle {
    Unissued,
    Queue(u32, Ticket),
}

struct Relay<'a> {
    bound: &'a Bound<'a>,
    pass: &'a Pass,
    /// How many steps each lane has been given.
    issued: SmallVec<[usize; 9]>,
    /// The ticket of each issued step. The host's are complete once issued.
    tickets: SmallVec<[Option<Ticket>; 16]>,
    log: Option<(&'a Recorder, PassLog)>,
}

/// Returns when every step is issued. The last ones may still be running.
pub(super) fn run<'a>(
    bound: &'a Bound<'a>,
    pass: &'a Pass,
    log: Option<(&'a Recorder, PassLog)>,
    aborted: &AtomicBool,
) -> Result<()> {
    let mut relay = Relay {
        bound,
        pass,
        issued: smallvec::smallvec![0; pass.lanes.len()],
        tickets: smallvec::smallvec![None; bound.plan.steps.len()],
        log,
    };
    let outcome = relay.issue_all(aborted);
    if let Some((recorder, log)) = relay.log {
        recorder.pass(log);
    }
    outcome
}

/// Waits for `member`'s queue, until its deadline or an abort.
pub(crate) fn wait(member: &Member, ticket: Ticket, aborted: &AtomicBool) -> Result<()> {
    let deadline = Instant::now() + member.timeout;
    loop {
        let reached = member
            .gpu()
            .wait_until(ticket, deadline.min(Instant::now() + SLICE));
        if reached.map_err(|error| member.blame(error))? {
            return Ok(());
        }
        check(aborted)?;
        if Instant::now() >= deadline {
            return Err(member.blame(queue_timeout(member.timeout)));
        }
    }
}

fn check(aborted: &AtomicBool) -> Result<()> {
    match aborted.load(Ordering::Relaxed) {
        true => Err(Error::new(ErrorKind::Aborted, "the group was aborted")),
        false => Ok(()),
    }
}

impl<'a> Relay<'a> {
    fn issue_all(&mut self, aborted: &AtomicBool) -> Result<()> {
        let Bound { members, plan, .. } = *self.bound;
        // A pipeline hides the cost of sleeping, and has better uses for the core.
        let is_latency_bound = plan.rounds == 1;
        loop {
            check(aborted)?;
            for member in members {
                while self.submit_ready(member)? {}
            }
            if self.run_host_step()? {
                continue;
            }
            let heads = (0..self.pass.lanes.len()).filter_map(|lane| self.left(lane).first());
            let Some(&earliest) = heads.min() else {
                return Ok(());
            };
            if let Some(Obstacle::Queue(rank, ticket)) = self.obstacle(earliest)? {
                let start_ns = self.now_ns();
                let member = &members[rank as usize];
                let spun = is_latency_bound
                    .then(|| member.gpu().spin(ticket))
                    .transpose();
                if spun.map_err(|error| member.blame(error))? != Some(true) {
                    wait(member, ticket, aborted)?;
                }
                if let Some((recorder, log)) = &mut self.log {
                    let end_ns = recorder.now_ns();
                    log.reached(rank, ticket, || end_ns);
                    log.slept(rank, earliest, start_ns..end_ns);
                }
            }
        }
    }

    /// The steps that `lane` has not been given yet.
    fn left(&self, lane: usize) -> &'a [u32] {
        &self.pass.lanes[lane][self.issued[lane]..]
    }

    fn now_ns(&self) -> u64 {
        self.log
            .as_ref()
            .map_or(0, |(recorder, _)| recorder.now_ns())
    }

    /// Submits the ready steps of a device lane's next beat, and says whether there were any.
    fn submit_ready(&mut self, member: &Member) -> Result<bool> {
        let (bound, rank) = (self.bound, member.rank);
        let lane = Lane::Device(rank).index();
        let (left, mut count) = (self.left(lane), 0);
        let beat = |position: usize| bound.plan.steps[left[position] as usize].beat;
        while count < left.len() && beat(count) == beat(0) && self.obstacle(left[count])?.is_none()
        {
            count += 1;
        }
        if count == 0 {
            return Ok(false);
        }
        let steps = || {
            left[..count]
                .iter()
                .map(|&id| &bound.plan.steps[id as usize])
        };
        if let [last] = *left
            && self.pass.riders.contains(&last)
            && bound.write_with_next(member, &bound.plan.steps[last as usize])?
        {
            let (position, now_ns) = (self.issued[lane], self.now_ns());
            if let Some((_, log)) = &mut self.log {
                log.submitted(rank, position..position + 1, Ticket::MAX, now_ns, None);
            }
            self.issued[lane] += 1;
            return Ok(true);
        }
        // A marker takes no time of its own, so the host's view of it is enough.
        let works = steps().any(|step| !matches!(step.action, Action::Marker { .. }));
        let stamps = (self.log.as_ref().filter(|_| works))
            .and_then(|(recorder, _)| recorder.stamps(rank, count + 1));
        let mut slots = stamps
            .iter()
            .flat_map(|stamps| &stamps.slots)
            .map(|&slot| Command::Stamp(slot));
        let mut commands = Commands::from_iter(slots.next());
        for step in steps() {
            bound.encode(rank, step, &mut commands);
            commands.extend(slots.next());
        }
        let submit_ns = self.now_ns();
        let ticket = (member.gpu().submit(&commands)).map_err(|error| member.blame(error))?;
        for (&id, step) in left.iter().zip(steps()) {
            self.tickets[id as usize] = Some(ticket);
            for access in bound.accesses(step) {
                if let Place::Slot(slot) = access.place {
                    bound.slots[slot as usize].record_use(rank, ticket);
                }
            }
        }
        let first = self.issued[lane];
        self.issued[lane] += count;
        if let Some((_, log)) = &mut self.log {
            log.submitted(rank, first..first + count, ticket, submit_ns, stamps);
        }
        Ok(true)
    }

    fn run_host_step(&mut self) -> Result<bool> {
        let lane = Lane::Host.index();
        let Some(&id) = self.left(lane).first() else {
            return Ok(false);
        };
        if self.obstacle(id)?.is_some() {
            return Ok(false);
        }
        let start_ns = self.now_ns();
        (self.bound).run_on_host(&self.bound.plan.steps[id as usize])?;
        if let Some((recorder, log)) = &mut self.log {
            log.ran_on_host(self.issued[lane], start_ns..recorder.now_ns());
        }
        self.tickets[id as usize] = Some(0);
        self.issued[lane] += 1;
        Ok(true)
    }

    /// The first thing that keeps step `id` from starting.
    fn obstacle(&mut self, id: u32) -> Result<Option<Obstacle>> {
        let Bound {
            plan,
            slots,
            members,
            ..
        } = self.bound;
        let step = &plan.steps[id as usize];
        let mut waits = SmallVec::<[(u32, Ticket); 8]>::new();
        for &earlier in &step.after {
            match (
                self.tickets[earlier as usize],
                plan.steps[earlier as usize].lane,
            ) {
                (None, _) => return Ok(Some(Obstacle::Unissued)),
                (Some(ticket), Lane::Device(rank)) => waits.push((rank, ticket)),
                (Some(_), Lane::Host) => {}
            }
        }
        for access in self.bound.accesses(step) {
            if let (Place::Slot(slot), true) = (access.place, access.writes) {
                let uses = slots[slot as usize].last_uses.borrow();
                waits.extend(
                    uses.iter()
                        .copied()
                        .filter(|&(r, _)| Lane::Device(r) != step.lane),
                );
            }
        }
        for (rank, ticket) in waits {
            let member = &members[rank as usize];
            if !member
                .gpu()
                .reached(ticket)
                .map_err(|error| member.blame(error))?
            {
                return Ok(Some(Obstacle::Queue(rank, ticket)));
            }
            if let Some((recorder, log)) = &mut self.log {
                log.reached(rank, ticket, || recorder.now_ns());
            }
        }
        Ok(None)
    }
}
