//! Runs batches of matched calls, one at a time, on whichever thread holds it.

mod arena;
mod fallback;
mod job;
mod marker;
mod messages;
mod planes;
mod progress;
mod relay;
mod steps;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use allfold_plan::{
    self as plan, Action, Collective, Lane, Machine, Place, Plan, Preferences, Request, SlotKind,
    Turn,
};
use allfold_trace::write::{Batch, Event, Step};
use foldhash::HashMap;

use self::arena::Arena;
use self::job::Job;
pub(crate) use self::marker::submit_early as submit_early_marker;
pub(crate) use self::progress::wait_for_queue;
use self::steps::Bound;
use crate::links::{Losses, Topology};
use crate::member::Member;
use crate::processes::Processes;
use crate::record::{PassLog, Recorder};
use crate::runtime::Work;
use crate::{Algorithm, Error, ErrorKind, Link, Report, Result};

/// The cache is emptied when it holds more steps than this, a few MiB of them.
const CACHED_STEPS: usize = 16 << 10;

/// Up to this size, wgpu's `write_buffer` beats a submit of our own.
const RIDER_BYTES: u64 = 64 << 10;

pub(crate) struct Executor {
    members: Vec<Arc<Member>>,
    machine: Machine,
    processes: Option<Arc<Processes>>,
    preferences: Preferences,
    /// Whether every byte must cross the link that the user named.
    link_is_forced: bool,
    losses: Losses,
    pub(crate) arena: Arena,
    /// The first pass of each recent request.
    plans: HashMap<Request, Arc<Pass>>,
    cached_steps: usize,
    /// The id that the next step has in a trace.
    next_step: u64,
}

/// A plan whose kernels are all compiled and proven.
pub(crate) struct Pass {
    pub(crate) plan: Plan,
    /// The request as it was planned, with the ranks that must not fold.
    pub(crate) request: Request,
    /// The steps of each lane.
    pub(crate) lanes: Vec<Vec<u32>>,
    /// The ranks whose exported slots belong to the link `peer`.
    pub(crate) peer_ranks: Vec<u32>,
    /// The lanes of devices that have steps, by their numbers.
    device_lanes: Vec<Lane>,
    /// The steps that may ride on their queue's next submit.
    riders: Vec<u32>,
    report: Report,
}

/// Why a batch did not complete.
pub(crate) struct Failure {
    pub(crate) error: Error,
    /// Whether the group must end, because data may have moved or a device is in doubt.
    pub(crate) fatal: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        // `OutOfMemory` promises untouched buffers and a usable group.
        let error = match error.kind() {
            ErrorKind::OutOfMemory => Error::device(error).context("after data may have moved"),
            _ => error,
        };
        Self { error, fatal: true }
    }
}

impl Failure {
    fn before_data_moved(error: Error) -> Self {
        let fatal = error.kind() != ErrorKind::OutOfMemory;
        Self { error, fatal }
    }
}

impl Executor {
    pub(crate) fn new(
        members: Vec<Arc<Member>>,
        topology: &Topology,
        processes: Option<&Arc<Processes>>,
        preferences: Preferences,
    ) -> Self {
        Self {
            members,
            machine: topology.machine.clone(),
            link_is_forced: topology.forced != Link::Auto,
            losses: topology.losses.clone(),
            preferences,
            arena: Arena::default(),
            plans: HashMap::default(),
            cached_steps: 0,
            next_step: Step::first_id(processes.map_or(0, |processes| processes.network.here)),
            processes: processes.cloned(),
        }
    }

    /// Runs `batch`. If that takes a plan, `id` gets the number under which it is recorded.
    /// `is_awaited` says that this thread is one of the user's, which waits for a call.
    pub(crate) fn execute(
        &mut self,
        batch: &[Turn<Work>],
        id: &mut Option<u64>,
        is_awaited: bool,
        aborted: &AtomicBool,
    ) -> Result<Report, Failure> {
        let ranks = &batch[0].ranks;
        let processes = self.processes.as_ref().filter(|all| all.spans(ranks));
        if batch[0].name.collective == Collective::Barrier {
            self.drain_queues(ranks, aborted)?;
            if let Some(processes) = processes {
                messages::meet(processes, ranks, self.members[0].timeout, aborted)?;
            }
        }
        let is_shared = processes.is_some();
        let outcome = self.run_batch(batch, id, is_awaited, aborted);
        // The other processes can't know that this one never began.
        outcome.map_err(|failure| match is_shared {
            true => failure.error.into(),
            false => failure,
        })
    }

    fn run_batch(
        &mut self,
        batch: &[Turn<Work>],
        id: &mut Option<u64>,
        is_awaited: bool,
        aborted: &AtomicBool,
    ) -> Result<Report, Failure> {
        let start_ns = self.recorder().map(Recorder::now_ns);
        let job = Job::new(batch);
        if job.request.flows.is_empty() {
            return Ok(Report::default());
        }
        let pass = self.provided(|this| this.first_pass(&job.request, aborted));
        let pass = pass.map_err(Failure::before_data_moved)?;
        *id = Some(job.id());
        let (choice, first_report) = (pass.plan.choice, pass.report);
        let outcome = self.run_passes(&job, pass, is_awaited, aborted);
        if let Some((recorder, start_ns)) = self.recorder().zip(start_ns) {
            recorder.event(Event::Batch(Batch {
                id: job.id(),
                algorithm: first_report.algorithm().map_or("copy", Algorithm::name),
                engine: first_report.engine().name(),
                chunk_bytes: choice.chunk_bytes,
                time_ns: start_ns..recorder.now_ns(),
            }));
        }
        outcome
    }

    fn run_passes(
        &mut self,
        job: &Job<'_>,
        mut pass: Arc<Pass>,
        is_awaited: bool,
        aborted: &AtomicBool,
    ) -> Result<Report, Failure> {
        let mut report = pass.report;
        loop {
            let slots = self.arena.slots(&pass.plan);
            let bound = Bound {
                members: &self.members,
                processes: self.processes.as_deref(),
                job,
                plan: &pass.plan,
                slots: &slots,
                planes: planes::Planes::new(job.request.reduction, slots.len()),
            };
            let log = (self.members[0].recorder.as_deref()).map(|recorder| {
                (
                    recorder,
                    PassLog::new(pass.clone(), job.id(), self.next_step),
                )
            });
            self.next_step += pass.plan.steps.len() as u64;
            // A pipeline hides the cost of sleeping, and has better uses for the core. So has a
            // program that goes on working.
            let spins = is_awaited && pass.plan.rounds == 1;
            relay::run(&bound, &pass, log, spins, aborted)?;
            let Some(round) = pass.plan.next_round else {
                return Ok(report);
            };
            pass = self.provided(|this| this.next_pass(&pass, round, aborted).map(Arc::new))?;
            report = report.merged(pass.report);
        }
    }

    pub(crate) fn prefer(&mut self, preferences: Preferences) {
        self.preferences = preferences;
        self.forget_plans();
    }

    fn recorder(&self) -> Option<&Recorder> {
        self.members[0].recorder.as_deref()
    }

    /// Waits for all that has been submitted to the queues of `ranks`.
    fn drain_queues(&self, ranks: &[u32], aborted: &AtomicBool) -> Result<()> {
        let mut tickets = Vec::new();
        for member in ranks.iter().map(|&rank| &self.members[rank as usize]) {
            if let Some(device) = &member.device {
                tickets.push((
                    member,
                    device.submit(&[]).map_err(|error| member.blame(error))?,
                ));
            }
        }
        (tickets.into_iter())
            .try_for_each(|(member, ticket)| wait_for_queue(member, ticket, aborted))
    }

    fn first_pass(&mut self, request: &Request, aborted: &AtomicBool) -> Result<Arc<Pass>> {
        if let Some(pass) = self.plans.get(request) {
            return Ok(pass.clone());
        }
        let mut adjusted = request.clone();
        let pass = loop {
            let plan = plan::choose(&self.machine, &adjusted, self.preferences);
            match self.inexact_rank(&adjusted, &plan, aborted)? {
                Some(rank) => adjusted.inexact_ranks.push(rank),
                None => break Arc::new(self.pass(adjusted, plan)),
            }
        };
        // A small plan's key and slots weigh about as much as 16 steps.
        let weight = pass.plan.steps.len() + 16;
        if self.cached_steps + weight > CACHED_STEPS {
            self.forget_plans();
        }
        self.cached_steps += weight;
        self.plans.insert(request.clone(), pass.clone());
        Ok(pass)
    }

    fn next_pass(&self, last: &Pass, round: u64, aborted: &AtomicBool) -> Result<Pass> {
        let adjusted = last.request.clone();
        let plan = plan::plan(&self.machine, &adjusted, last.plan.choice, round);
        match self.inexact_rank(&adjusted, &plan, aborted)? {
            None => Ok(self.pass(adjusted, plan)),
            Some(rank) => Err(self.members[rank as usize].blame(Error::device(
                "the kernel for a ragged end failed its probe, though the others passed; \
                 use the host engine",
            ))),
        }
    }

    /// Prepares the plan's kernels, up to the first that its rank can't compute exactly.
    fn inexact_rank(
        &self,
        request: &Request,
        plan: &Plan,
        aborted: &AtomicBool,
    ) -> Result<Option<u32>> {
        for (lane, fold) in plan.folds() {
            if let (Lane::Device(rank), Some(reduction)) = (lane, request.reduction) {
                let member = &self.members[rank as usize];
                let kernel = fold.kernel(reduction);
                if !member.gpu().is_prepared(kernel) {
                    // A probe has a long deadline and no abort, so it must not queue behind the user.
                    self.drain_queues(&[rank], aborted)?;
                }
                let exact = member.gpu().prepare(kernel, member.timeout);
                if !exact.map_err(|error| member.blame(error))? {
                    return Ok(Some(rank));
                }
            }
        }
        Ok(None)
    }

    fn pass(&self, request: Request, plan: Plan) -> Pass {
        debug_assert_eq!(plan::verify(&self.machine, &request, &plan), Ok(()));
        let mut lanes = vec![Vec::new(); self.machine.lanes()];
        for (id, step) in (0..).zip(&plan.steps) {
            lanes[step.lane.index()].push(id);
        }
        let firsts = lanes.iter().filter_map(|steps| steps.first());
        let used = firsts.map(|&id| plan.steps[id as usize].lane);
        Pass {
            device_lanes: used.filter(|lane| lane.rank().is_some()).collect(),
            peer_ranks: ((0..).zip(&self.machine.nodes))
                .filter_map(|(rank, node)| node.peer.then_some(rank))
                .collect(),
            report: Report::of(&request, &plan),
            riders: if self.link_is_forced {
                Vec::new()
            } else {
                riders(&plan, &lanes)
            },
            request,
            lanes,
            plan,
        }
    }
}

/// The small uploads of host results that end their lanes, and that no step waits for.
///
/// Such a copy costs less than the submit that would carry it, and the user's next kernel needs a
/// submit anyway.
fn riders(plan: &Plan, lanes: &[Vec<u32>]) -> Vec<u32> {
    let rides = |&id: &u32| {
        let Action::Copy {
            from: from @ Place::Slot(slot),
            to: Place::User(_),
            bytes,
        } = plan.steps[id as usize].action
        else {
            return false;
        };
        let folds_it = |(lane, fold): (Lane, &plan::Reduce)| {
            lane == Lane::Host && fold.outputs.contains(&from)
        };
        bytes <= RIDER_BYTES
            && matches!(plan.steps[id as usize].lane, Lane::Device(_))
            && plan.slots[slot as usize].pool.kind == SlotKind::Pages
            && plan.folds().any(folds_it)
            && plan.steps.iter().all(|step| !step.after.contains(&id))
    };
    // In a hub plan of one chunk, each slot has one tenant.
    let device_lanes = lanes
        .iter()
        .skip(1)
        .filter(|_| plan.chunks.len() == 1 && plan.choice.algorithm == plan::Algorithm::Hub);
    device_lanes
        .filter_map(|lane| lane.last().copied())
        .filter(rides)
        .collect()
}
