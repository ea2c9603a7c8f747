//! Gets a batch its next pass: a plan, proof of that plan's kernels, and its slots.
//!
//! Planning and compiling take long, so no lock is held meanwhile.

use std::sync::Arc;

use allfold_plan::{self as plan, Kernel, Lane, Machine, Pass, Plan, Request};

use super::arena::Slots;
use super::cache::Cache;
use super::job::Job;
use super::{Executor, Point};
use crate::device::links::Loss;
use crate::{Error, Result};

/// How far the next pass has got.
pub(super) enum Preparation {
    /// The batch moves no data.
    Nothing,
    /// These ranks have a kernel to prove. That has a long deadline and no abort, so it must not
    /// queue behind the user's work.
    Drain(Vec<u32>),
    /// A rank outside the batch has yet to finish a copy from or to one of its slots.
    Held(Point),
    Ready(Arc<Pass>, Slots),
}

impl Executor {
    /// Prepares the pass that follows `last`. The queues of the ranks in `drained` have been waited
    /// for. Unless it `is_patient`, it takes a new slot in place of one that is held.
    ///
    /// A driver may refuse an import long after the probe's passed, as when it has pinned all the
    /// pages that it may. That link is given up for good, unless the user asked for it or the next
    /// one fails too.
    pub(super) fn prepare(
        &self,
        job: &Job<'_>,
        last: Option<&Pass>,
        drained: &[u32],
        is_patient: bool,
    ) -> Result<Preparation> {
        if job.is_empty() {
            return Ok(Preparation::Nothing);
        }
        let shape = job.shape();
        let mut known = match last {
            Some(last) => Err(last.machine.clone()),
            None => self.cache.lock().get(&shape),
        };
        let mut losses = Vec::new();
        loop {
            let pass = match known {
                Ok(pass) => {
                    debug_assert_eq!(
                        job.request(),
                        Request {
                            inexact_ranks: Vec::new(),
                            ..pass.request.clone()
                        }
                    );
                    pass
                }
                Err(machine) => {
                    let request = last.map_or_else(|| job.request(), |it| it.request.clone());
                    if request.flows.is_empty() {
                        return Ok(Preparation::Nothing);
                    }
                    let pass = match self.plan(machine, request, last, drained)? {
                        Ok(pass) => Arc::new(pass),
                        Err(ranks) => return Ok(Preparation::Drain(ranks)),
                    };
                    if last.is_none() {
                        self.cache.lock().insert(&shape, &pass);
                    }
                    pass
                }
            };
            if let Some(point) = self.arenas.release_held(&self.members, &pass, is_patient) {
                return Ok(Preparation::Held(point));
            }
            let shortfall = match self.arenas.reserve(&self.members, &pass.plan) {
                Ok(slots) => {
                    losses.into_iter().for_each(|loss| self.give_up(loss));
                    return Ok(Preparation::Ready(pass, slots));
                }
                Err(shortfall) => shortfall,
            };
            let mut machine = Machine::clone(&pass.machine);
            match shortfall.loss {
                Some(loss) if !self.link_is_forced && loss.apply(&mut machine) => losses.push(loss),
                _ => return Err(shortfall.error),
            }
            self.arenas.clear(&pass.plan);
            known = Err(Arc::new(machine));
        }
    }

    pub(super) fn give_up(&self, loss: Loss) {
        let mut cache = self.cache.lock();
        let mut machine = Machine::clone(&cache.machine);
        if !loss.apply(&mut machine) {
            return;
        }
        let (rank, why) = (loss.rank, &loss.why);
        tracing::warn!("on rank {rank} {why}; it takes a slower link from now on");
        *cache = Cache::new(machine, cache.preferences);
        self.losses.lock().push(loss);
    }

    /// A pass whose kernels are all proven, or else the ranks to drain first.
    fn plan(
        &self,
        machine: Arc<Machine>,
        mut request: Request,
        last: Option<&Pass>,
        drained: &[u32],
    ) -> Result<Result<Pass, Vec<u32>>> {
        let preferences = self.cache.lock().preferences;
        let mut plan = loop {
            let plan = match last.and_then(|it| Some((it.plan.choice, it.plan.next_round?))) {
                Some((choice, round)) => plan::plan(&machine, &request, choice, round),
                None => plan::choose(&machine, &request, preferences),
            };
            let mut busy = Vec::new();
            for (rank, kernel) in kernels(&request, &plan) {
                let is_listed = drained.contains(&rank) || busy.contains(&rank);
                if !is_listed && !self.member(rank).gpu().is_prepared(kernel) {
                    busy.push(rank);
                }
            }
            if !busy.is_empty() {
                return Ok(Err(busy));
            }
            match (self.inexact_rank(&request, &plan)?, last) {
                (None, _) => break plan,
                (Some(rank), None) => request.inexact_ranks.push(rank),
                (Some(rank), Some(_)) => {
                    return Err(self.member(rank).blame(Error::device(
                        "the kernel for a ragged end failed its probe, though the others passed; \
                         use the host engine",
                    )));
                }
            }
        };
        if !self.link_is_forced {
            plan.defer_writes(request.reduction);
        }
        debug_assert_eq!(plan::verify(&machine, &request, &plan), Ok(()));
        Ok(Ok(Pass::new(machine, request, plan)))
    }

    /// Prepares the plan's kernels, up to the first that its rank can't compute exactly.
    fn inexact_rank(&self, request: &Request, plan: &Plan) -> Result<Option<u32>> {
        for (rank, kernel) in kernels(request, plan) {
            let member = self.member(rank);
            let (op, dtype) = (kernel.reduction.op, kernel.reduction.dtype);
            let _span = (!member.gpu().is_prepared(kernel))
                .then(|| member.compiling(format_args!("{op} of {dtype}")));
            let is_exact = member.gpu().prepare(kernel, member.timeout);
            if !is_exact.map_err(|error| member.blame(error))? {
                return Ok(Some(rank));
            }
        }
        Ok(None)
    }
}

/// The kernel of each fold and conversion on a device, with its rank.
fn kernels(request: &Request, plan: &Plan) -> impl Iterator<Item = (u32, Kernel)> {
    plan.folds().filter_map(|(lane, fold)| match lane {
        Lane::Device(rank) => Some((rank, fold.kernel(request.reduction))),
        _ => None,
    })
}
