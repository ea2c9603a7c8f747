//! Runs batches of matched calls. Any number of threads may, as long as no two have a rank in common.

mod arena;
mod cache;
mod fallback;
mod job;
mod marker;
mod messages;
mod planes;
mod progress;
mod relay;
mod steps;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use allfold_plan::{
    self as plan, Action, Collective, Lane, Machine, Place, Plan, Preferences, Request, SlotKind,
    Turn,
};
use allfold_trace::write::{Batch, Event, Step};
use parking_lot::Mutex;

use self::arena::{Arenas, Reserved};
use self::cache::Cache;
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

/// Up to this size, wgpu's `write_buffer` beats a submit of our own.
const RIDER_BYTES: u64 = 64 << 10;

pub(crate) struct Executor {
    members: Vec<Arc<Member>>,
    processes: Option<Arc<Processes>>,
    /// Whether every byte must cross the link that the user named.
    link_is_forced: bool,
    losses: Losses,
    pub(crate) arenas: Arenas,
    cache: Mutex<Cache>,
    /// The id that the next step has in a trace.
    next_step: AtomicU64,
}

/// A plan whose kernels are all compiled and proven.
pub(crate) struct Pass {
    /// The links that it was planned for.
    machine: Arc<Machine>,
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
            arenas: Arenas::new(&members),
            members,
            link_is_forced: topology.forced != Link::Auto,
            losses: topology.losses.clone(),
            cache: Mutex::new(Cache::new(topology.machine.clone(), preferences)),
            next_step: Step::first_id(processes.map_or(0, |it| it.network.here)).into(),
            processes: processes.cloned(),
        }
    }

    /// Runs `batch`. If that takes a plan, `id` gets the number under which it is recorded.
    /// `is_awaited` says that this thread is one of the user's, which waits for a call.
    pub(crate) fn execute(
        &self,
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
        &self,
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
        let replan = |machine| self.plan_first(machine, &job.request, aborted);
        let first = self.first_pass(&job.request, aborted);
        let first = first.and_then(|pass| self.provide(pass, replan));
        let (pass, reserved) = first.map_err(Failure::before_data_moved)?;
        *id = Some(job.id());
        let (choice, first_report) = (pass.plan.choice, pass.report);
        let outcome = self.run_passes(&job, pass, reserved, is_awaited, aborted);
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

    fn run_passes<'a>(
        &'a self,
        job: &Job<'_>,
        mut pass: Arc<Pass>,
        mut reserved: Reserved<'a>,
        is_awaited: bool,
        aborted: &AtomicBool,
    ) -> Result<Report, Failure> {
        let mut report = pass.report;
        loop {
            let slots = reserved.slots(&pass.plan);
            let bound = Bound {
                members: &self.members,
                processes: self.processes.as_deref(),
                job,
                plan: &pass.plan,
                slots: &slots,
                planes: planes::Planes::new(job.request.reduction, slots.len()),
            };
            let log = (self.members[0].recorder.as_deref()).map(|recorder| {
                let steps = pass.plan.steps.len() as u64;
                let first_step = self.next_step.fetch_add(steps, Ordering::Relaxed);
                (recorder, PassLog::new(pass.clone(), job.id(), first_step))
            });
            // A pipeline hides the cost of sleeping, and has better uses for the core. So has a
            // program that goes on working.
            let spins = is_awaited && pass.plan.rounds == 1;
            relay::run(&bound, &pass, log, spins, aborted)?;
            let Some(round) = pass.plan.next_round else {
                return Ok(report);
            };
            drop(slots);
            drop(reserved);
            let plan = |machine| self.plan_next(machine, &pass, round, aborted);
            (pass, reserved) = self.provide(plan(pass.machine.clone())?, plan)?;
            report = report.merged(pass.report);
        }
    }

    /// Plans the later batches with `preferences`.
    pub(crate) fn prefer(&self, preferences: Preferences) {
        let mut cache = self.cache.lock();
        *cache = Cache::new(Machine::clone(&cache.machine), preferences);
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

    /// Planning and compiling take long, so no lock is held meanwhile.
    fn first_pass(&self, request: &Request, aborted: &AtomicBool) -> Result<Arc<Pass>> {
        let mut cache = self.cache.lock();
        if let Some(pass) = cache.get(request) {
            return Ok(pass);
        }
        let machine = cache.machine.clone();
        drop(cache);
        let pass = self.plan_first(machine, request, aborted)?;
        self.cache.lock().insert(request, &pass);
        Ok(pass)
    }

    fn plan_first(
        &self,
        machine: Arc<Machine>,
        request: &Request,
        aborted: &AtomicBool,
    ) -> Result<Arc<Pass>> {
        let (mut adjusted, preferences) = (request.clone(), self.cache.lock().preferences);
        loop {
            let plan = plan::choose(&machine, &adjusted, preferences);
            match self.inexact_rank(&adjusted, &plan, aborted)? {
                Some(rank) => adjusted.inexact_ranks.push(rank),
                None => return Ok(self.pass(machine, adjusted, plan)),
            }
        }
    }

    fn plan_next(
        &self,
        machine: Arc<Machine>,
        last: &Pass,
        round: u64,
        aborted: &AtomicBool,
    ) -> Result<Arc<Pass>> {
        let adjusted = last.request.clone();
        let plan = plan::plan(&machine, &adjusted, last.plan.choice, round);
        match self.inexact_rank(&adjusted, &plan, aborted)? {
            None => Ok(self.pass(machine, adjusted, plan)),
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

    fn pass(&self, machine: Arc<Machine>, request: Request, plan: Plan) -> Arc<Pass> {
        debug_assert_eq!(plan::verify(&machine, &request, &plan), Ok(()));
        let mut lanes = vec![Vec::new(); machine.lanes()];
        for (id, step) in (0..).zip(&plan.steps) {
            lanes[step.lane.index()].push(id);
        }
        let firsts = lanes.iter().filter_map(|steps| steps.first());
        let used = firsts.map(|&id| plan.steps[id as usize].lane);
        Arc::new(Pass {
            device_lanes: used.filter(|lane| lane.rank().is_some()).collect(),
            peer_ranks: ((0..).zip(&machine.nodes))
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
            machine,
        })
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
