//! Runs one plan from one thread.
//!
//! No timeline crosses two GPUs, so the host relays: it submits every step whose dependencies are
//! complete, does its own steps, and otherwise sleeps on the timeline that holds up the earliest
//! step. A plan lists its steps in the order in which they should become ready, so that one
//! timeline is the right one to sleep on. Nothing on a queue ever waits for a peer.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use allfold_plan::{Lane, Place};
use smallvec::SmallVec;

use super::steps::{Bound, Commands};
use crate::backend::{Ticket, queue_timeout};
use crate::member::Member;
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
    /// The steps that each lane has left.
    lanes: Vec<&'a [u32]>,
    /// The ticket of each issued step. The host's are complete once issued.
    tickets: SmallVec<[Option<Ticket>; 16]>,
}

/// Returns when every step is issued. The last ones may still be running.
pub(super) fn run(bound: &Bound<'_>, lanes: &[Vec<u32>], aborted: &AtomicBool) -> Result<()> {
    let mut relay = Relay {
        bound,
        lanes: lanes.iter().map(Vec::as_slice).collect(),
        tickets: smallvec::smallvec![None; bound.plan.steps.len()],
    };
    loop {
        check(aborted)?;
        for rank in 0..bound.members.len() as u32 {
            relay.submit_ready(rank)?;
        }
        if relay.run_host_step()? {
            continue;
        }
        let Some(&earliest) = relay.lanes.iter().filter_map(|lane| lane.first()).min() else {
            return Ok(());
        };
        if let Some(Obstacle::Queue(rank, ticket)) = relay.obstacle(earliest)? {
            wait(&bound.members[rank as usize], ticket, aborted)?;
        }
    }
}

/// Waits for `member`'s queue, until its deadline or an abort.
pub(super) fn wait(member: &Member, ticket: Ticket, aborted: &AtomicBool) -> Result<()> {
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

impl Relay<'_> {
    /// Submits, as one batch, the steps at the head of a device's lane that are ready.
    fn submit_ready(&mut self, rank: u32) -> Result<()> {
        let (bound, lane) = (self.bound, Lane::Device(rank).index());
        let (mut commands, mut count) = (Commands::new(), 0);
        for &id in self.lanes[lane] {
            if self.obstacle(id)?.is_some() {
                break;
            }
            bound.encode(rank, &bound.plan.steps[id as usize], &mut commands);
            count += 1;
        }
        if count == 0 {
            return Ok(());
        }
        let member = &bound.members[rank as usize];
        let ticket = member
            .gpu()
            .submit(&commands)
            .map_err(|error| member.blame(error))?;
        let (issued, rest) = self.lanes[lane].split_at(count);
        self.lanes[lane] = rest;
        for &id in issued {
            self.tickets[id as usize] = Some(ticket);
            for access in bound.accesses(&bound.plan.steps[id as usize]) {
                if let Place::Slot(slot) = access.place {
                    bound.slots[slot as usize].record_use(rank, ticket);
                }
            }
        }
        Ok(())
    }

    fn run_host_step(&mut self) -> Result<bool> {
        let lane = Lane::Host.index();
        let Some((&id, rest)) = self.lanes[lane].split_first() else {
            return Ok(false);
        };
        if self.obstacle(id)?.is_some() {
            return Ok(false);
        }
        self.bound
            .run_on_host(&self.bound.plan.steps[id as usize])?;
        self.tickets[id as usize] = Some(0);
        self.lanes[lane] = rest;
        Ok(true)
    }

    /// The first thing that keeps step `id` from starting.
    fn obstacle(&self, id: u32) -> Result<Option<Obstacle>> {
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
        }
        Ok(None)
    }
}
