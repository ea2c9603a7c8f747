//! A plan, with what the executor would otherwise work out each time that it runs it.

use std::sync::Arc;

use crate::{Access, Lane, Machine, Plan, Request};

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
    /// The lanes that have steps, but for the host's own: those of devices, then those of messages.
    pub queues: Vec<Lane>,
    accesses: Vec<Box<[Access]>>,
}

impl Pass {
    /// Indexes `plan`.
    pub fn new(machine: Arc<Machine>, request: Request, plan: Plan) -> Self {
        let mut lanes = vec![Vec::new(); machine.lanes()];
        for (id, step) in (0..).zip(&plan.steps) {
            lanes[step.lane.index()].push(id);
        }
        let firsts = lanes.iter().filter_map(|steps| steps.first());
        let used = firsts.map(|&id| plan.steps[id as usize].lane);
        let mut queues = Vec::from_iter(used.filter(|&lane| lane != Lane::Host));
        // A receive that is posted before the peer's send needs no buffer of the network's.
        queues.sort_by_key(|&lane| (lane.rank().is_none(), lane == Lane::Send));
        let accesses = (plan.steps.iter()).map(|step| step.action.accesses(request.reduction));
        Self {
            accesses: accesses.map(|all| all[..].into()).collect(),
            machine,
            request,
            plan,
            lanes,
            queues,
        }
    }

    /// Every range that step `id` touches, reads first.
    pub fn accesses(&self, id: u32) -> &[Access] {
        &self.accesses[id as usize]
    }
}
