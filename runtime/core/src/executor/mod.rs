//! Runs batches of matched calls. Any number of threads may, as long as no two have a rank in common.

mod arena;
mod cache;
mod fallback;
mod job;
mod marker;
mod messages;
mod planes;
mod relay;
mod steps;
mod timeline;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use allfold_plan::{
    self as plan, Collective, Lane, Machine, Pass, Plan, Preferences, Request, Turn,
};
use allfold_trace::write::{Batch, Event, Step};
use parking_lot::Mutex;

use self::arena::{Arenas, Reserved};
use self::cache::Cache;
use self::job::Job;
pub(crate) use self::marker::submit_early as submit_early_marker;
use self::steps::Bound;
pub(crate) use self::timeline::wait_for_queue;
use crate::device::links::{Losses, Topology};
use crate::memory::member::Member;
use crate::memory::work::Work;
use crate::record::{PassLog, Recorder};
use crate::transport::Processes;
use crate::{Algorithm, Error, ErrorKind, Link, Report, Result};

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
        let (choice, first_report) = (pass.plan.choice, Report::of(&pass));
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
        let mut report = Report::of(&pass);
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
            report = report.merged(Report::of(&pass));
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

    /// The kernels of `plan` must all be compiled and proven.
    fn pass(&self, machine: Arc<Machine>, request: Request, plan: Plan) -> Arc<Pass> {
        debug_assert_eq!(plan::verify(&machine, &request, &plan), Ok(()));
        // A forced link must carry every byte.
        Arc::new(Pass::new(machine, request, plan, !self.link_is_forced))
    }
}
