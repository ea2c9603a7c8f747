//! Checks that a plan can finish, and that no two conflicting accesses are unordered.

use super::Flaw;
use super::ranges::RangeMap;
use crate::{Action, Lane, Machine, Place, Plan, Request};

#[derive(Clone, Default)]
struct History {
    writer: Option<u32>,
    readers: Vec<u32>,
}

/// Returns an order in which the steps can run. Any other gives the same result.
pub(super) fn check(machine: &Machine, request: &Request, plan: &Plan) -> Result<Vec<u32>, Flaw> {
    let (order, clocks) = simulate(machine, plan)?;
    let precedes = |earlier: u32, later: u32| {
        let lane = plan.steps[earlier as usize].lane.index();
        earlier == later || clocks[later as usize][lane] > earlier
    };
    let mut buffers = vec![RangeMap::new(History::default()); request.buffers.len()];
    // A staging buffer is mapped as a whole, so a slot is one unit.
    let mut slots = vec![History::default(); plan.slots.len()];
    let mut markers = vec![None; request.buffers.len()];
    let mut is_entered = vec![false; machine.nodes.len()];
    for &id in &order {
        let step = &plan.steps[id as usize];
        if let Lane::Device(rank) = step.lane
            && !std::mem::replace(&mut is_entered[rank as usize], true)
            && request.ranks_with_commands.contains(&rank)
            && !(matches!(step.action, Action::Marker { .. }) && step.after.is_empty())
        {
            return Err(Flaw::Step(id, "overtakes or holds up the user's commands"));
        }
        if let Action::Write { slot, .. } = step.action {
            // The host reads the slot at once, while earlier steps of the lane may still run.
            let writer = slots[slot as usize].writer;
            if writer.is_none_or(|writer| plan.steps[writer as usize].lane.rank().is_some()) {
                return Err(Flaw::Step(id, "hands over what the host did not write"));
            }
        }
        if let Action::Marker { buffers } = &step.action {
            for &buffer in buffers {
                let owns = step.lane == Lane::Device(request.buffers[buffer as usize].rank);
                markers[buffer as usize] = owns.then_some(id);
            }
        }
        for access in step.action.accesses(request.reduction) {
            let touch = |history: &mut History| {
                let readers = history.readers.iter().filter(|_| access.writes);
                if let Some(&other) = history
                    .writer
                    .iter()
                    .chain(readers)
                    .find(|&&o| !precedes(o, id))
                {
                    return Err(Flaw::Race(other, id));
                }
                if access.writes {
                    history.writer = Some(id);
                    history.readers.clear();
                } else {
                    history.readers.push(id);
                }
                Ok(())
            };
            let at = match access.place {
                Place::User(at) => at,
                Place::Slot(slot) => {
                    touch(&mut slots[slot as usize])?;
                    continue;
                }
            };
            let has_queue = machine.node(request.rank_of(at)).device.is_some();
            let marked = markers[at.buffer as usize].is_some_and(|marker| precedes(marker, id));
            if !matches!(step.lane, Lane::Device(_)) && has_queue && !marked {
                return Err(Flaw::Step(
                    id,
                    "may run before the user's work on its buffer",
                ));
            }
            buffers[at.buffer as usize]
                .cut(at.offset_bytes..at.offset_bytes + access.bytes)
                .try_for_each(|(_, history)| touch(history))?;
        }
    }
    Ok(order)
}

/// Runs the lanes until all finish or none can move. A step's clock holds, for each lane, one more
/// than the last step of that lane that is certainly complete when the step starts.
fn simulate(machine: &Machine, plan: &Plan) -> Result<(Vec<u32>, Vec<Vec<u32>>), Flaw> {
    let mut queues = vec![Vec::new(); machine.lanes()];
    for (id, step) in plan.steps.iter().enumerate().rev() {
        queues[step.lane.index()].push(id as u32);
    }
    let mut lane_clocks = vec![vec![0; queues.len()]; queues.len()];
    let mut clocks: Vec<Vec<u32>> = vec![Vec::new(); plan.steps.len()];
    let mut order = Vec::with_capacity(plan.steps.len());
    while let Some(&waiting) = queues.iter().find_map(|queue| queue.last()) {
        let done = order.len();
        for (lane, (queue, clock)) in queues.iter_mut().zip(&mut lane_clocks).enumerate() {
            while let Some(&id) = queue.last() {
                let after = &plan.steps[id as usize].after;
                if after.iter().any(|&other| clocks[other as usize].is_empty()) {
                    break;
                }
                for &other in after {
                    for (known, &more) in clock.iter_mut().zip(&clocks[other as usize]) {
                        *known = more.max(*known);
                    }
                    let known = &mut clock[plan.steps[other as usize].lane.index()];
                    *known = (other + 1).max(*known);
                }
                clocks[id as usize] = clock.clone();
                // A message does not wait for the one before it.
                if plan.steps[id as usize].action.message().is_none() {
                    clock[lane] = id + 1;
                }
                order.extend(queue.pop());
            }
        }
        if order.len() == done {
            return Err(Flaw::Cycle(waiting));
        }
    }
    Ok((order, clocks))
}
