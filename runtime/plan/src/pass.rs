//! A plan, with what the executor would otherwise work out each time that it runs it.

use std::sync::Arc;

use crate::{Action, Algorithm, Lane, Machine, Place, Plan, Reduce, Request, SlotKind};

/// Up to this size, wgpu's `write_buffer` beats a submit of our own.
const DEFERRED_BYTES: u64 = 64 << 10;

/// A plan that is ready to run. A large request takes several, one after another.
#[derive(Debug)]
pub struct Pass {
    /// The links that it was planned for.
    pub machine: Arc<Machine>,
    /// The request as it was planned, with the ranks that must not fold.
    pub request: Request,
    /// Its steps and slots.
    pub plan: Plan,
    /// The steps of each lane.
    pub lanes: Vec<Vec<u32>>,
    /// The lanes of devices that have steps, in the order of their numbers.
    pub device_lanes: Vec<Lane>,
    /// The steps that may be left to their queue's next submit.
    pub deferred_writes: Vec<u32>,
}

impl Pass {
    /// `may_defer` says whether any write may be left to a later submit.
    pub fn new(machine: Arc<Machine>, request: Request, plan: Plan, may_defer: bool) -> Self {
        let mut lanes = vec![Vec::new(); machine.lanes()];
        for (id, step) in (0..).zip(&plan.steps) {
            lanes[step.lane.index()].push(id);
        }
        let firsts = lanes.iter().filter_map(|steps| steps.first());
        let used = firsts.map(|&id| plan.steps[id as usize].lane);
        // In a hub plan of one chunk, no slot is used twice.
        let may_defer =
            may_defer && plan.chunks.len() == 1 && plan.choice.algorithm == Algorithm::Hub;
        let lasts = lanes.iter().filter_map(|steps| steps.last().copied());
        Self {
            device_lanes: used.filter(|lane| lane.rank().is_some()).collect(),
            deferred_writes: lasts
                .filter(|&id| may_defer && can_wait(&plan, id))
                .collect(),
            machine,
            request,
            plan,
            lanes,
        }
    }
}

/// Whether step `id` is a small upload of a result of the host's, which no step waits for.
///
/// Such a copy costs less than the submit that would carry it, and the user's next kernel needs a
/// submit anyway.
fn can_wait(plan: &Plan, id: u32) -> bool {
    let step = &plan.steps[id as usize];
    let Action::Copy {
        from: from @ Place::Slot(slot),
        to: Place::User(_),
        bytes,
    } = step.action
    else {
        return false;
    };
    let folds_it =
        |(lane, fold): (Lane, &Reduce)| lane == Lane::Host && fold.outputs.contains(&from);
    bytes <= DEFERRED_BYTES
        && matches!(step.lane, Lane::Device(_))
        && plan.slots[slot as usize].pool.kind == SlotKind::Pages
        && plan.folds().any(folds_it)
        && plan.steps.iter().all(|step| !step.after.contains(&id))
}
