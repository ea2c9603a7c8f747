//! Checks that each lane can do what its steps ask.

use foldhash::HashSet;

use super::Flaw;
use crate::{
    Access, Action, BIND_ALIGNMENT, Lane, Machine, Place, Plan, Request, SlotKind, Step, WORD_BYTES,
};

pub(super) fn check(machine: &Machine, request: &Request, plan: &Plan) -> Result<(), Flaw> {
    let ranks = HashSet::from_iter(request.buffers.iter().map(|buffer| buffer.rank));
    for (id, step) in plan.steps.iter().enumerate() {
        let flaw = |what| Err(Flaw::Step(id as u32, what));
        if (step.after.iter()).any(|&earlier| earlier as usize >= plan.steps.len()) {
            return flaw("depends on a step that does not exist");
        }
        // Batches on other ranks run at the same time.
        let owner = |access: &Access| match access.place {
            Place::Slot(slot) => Some(plan.slots[slot as usize].pool.owner),
            Place::User(_) => None,
        };
        let accesses = step.action.accesses(request.reduction);
        let mut used = accesses.iter().filter_map(owner).chain(step.lane.rank());
        if !used.all(|rank| ranks.contains(&rank)) {
            return flaw("uses a queue or a slot of a rank that has no part in the call");
        }
        if let (Lane::Device(rank), Action::Reduce(fold)) = (step.lane, &step.action) {
            let fan_in = machine.node(rank).device.map_or(0, |device| device.fan_in);
            if fold.inputs.len() > usize::from(fan_in) || fold.outputs.len() != 1 {
                return flaw("has more operands than its device can bind");
            }
            if request.inexact_ranks.contains(&rank) {
                return flaw("runs a kernel that is known to be inexact");
            }
        }
        if matches!(step.lane, Lane::Copy(..)) && !matches!(step.action, Action::Copy { .. }) {
            return flaw("is no copy, but runs on a copy queue");
        }
        let is_on_its_lane = match step.action {
            Action::Send(_) => step.lane == Lane::Send,
            Action::Receive(_) => step.lane == Lane::Receive,
            Action::Release(_) => step.lane == Lane::Host,
            Action::Marker { .. } | Action::Write { .. } => matches!(step.lane, Lane::Device(_)),
            _ => !matches!(step.lane, Lane::Send | Lane::Receive),
        };
        if !is_on_its_lane {
            return flaw("is of a kind that its lane does not run");
        }
        let is_write = |&id: &u32| matches!(plan.steps[id as usize].action, Action::Write { .. });
        if step.after.iter().any(is_write) {
            return flaw("waits for a write, which nothing submits");
        }
        for access in accesses {
            if !reaches(machine, request, plan, step, access) {
                return flaw("touches memory in a way that its lane can't");
            }
        }
    }
    Ok(())
}

pub(super) fn is_here(machine: &Machine, rank: u32) -> bool {
    (machine.network.as_ref()).is_none_or(|network| network.is_here(rank))
}

fn reaches(machine: &Machine, request: &Request, plan: &Plan, step: &Step, access: Access) -> bool {
    let binds = matches!(step.action, Action::Reduce(_));
    if let Action::Send(message) | Action::Receive(message) | Action::Release(message) =
        &step.action
    {
        let is_send = step.lane == Lane::Send;
        let slot = match access.place {
            Place::Slot(slot) => &plan.slots[slot as usize],
            Place::User(_) => return false,
        };
        return access.bytes <= slot.bytes
            && match slot.pool.kind {
                SlotKind::Pages | SlotKind::SharedPages => !message.is_lent,
                SlotKind::Lent | SlotKind::Exported => message.is_lent && is_send,
                kind => message.is_lent && !is_send && kind.is_borrowed(),
            };
    }
    let slot = match (access.place, step.lane) {
        (Place::Slot(slot), _) => &plan.slots[slot as usize],
        (Place::User(_), Lane::Send | Lane::Receive) => return false,
        (Place::User(at), _) if !is_here(machine, request.rank_of(at)) => return false,
        (Place::User(at), Lane::Host) => return request.buffers[at.buffer as usize].host,
        (Place::User(at), Lane::Device(rank)) => {
            let bindable = request.buffers[at.buffer as usize].bind
                && at.offset_bytes.is_multiple_of(BIND_ALIGNMENT)
                && access.bytes.is_multiple_of(request.user_unit_bytes());
            return request.rank_of(at) == rank && (bindable || !binds);
        }
        (Place::User(at), Lane::Copy(rank, _)) => {
            return request.rank_of(at) == rank
                && request.buffers[at.buffer as usize].concurrent
                && (at.offset_bytes | access.bytes).is_multiple_of(WORD_BYTES);
        }
    };
    let Some(rank) = step.lane.rank() else {
        return access.bytes <= slot.bytes
            && match slot.pool.kind {
                SlotKind::Pages | SlotKind::SharedPages | SlotKind::Lent => true,
                SlotKind::Download | SlotKind::Borrowed => !access.writes,
                SlotKind::Upload => access.writes,
                SlotKind::Scratch
                | SlotKind::Transit
                | SlotKind::Exported
                | SlotKind::BorrowedExport => false,
            };
    };
    // The kinds that only their owner touches are wgpu's own buffers.
    let (owns, on_wgpu) = (slot.pool.owner == rank, step.lane == Lane::Device(rank));
    access.bytes <= slot.bytes
        && slot.devices.contains(&rank)
        && match slot.pool.kind {
            SlotKind::Scratch => owns && on_wgpu,
            SlotKind::Transit => {
                owns && (machine.node(rank).device).is_some_and(|device| device.has_copy_queues)
            }
            SlotKind::Exported => machine.same_clique(slot.pool.owner, rank),
            SlotKind::Pages | SlotKind::SharedPages => {
                machine.node(rank).reaches_pages && (owns || !machine.exported_only)
            }
            SlotKind::Lent => machine.node(rank).reaches_shared,
            SlotKind::Borrowed => machine.node(rank).reaches_shared && !access.writes,
            SlotKind::BorrowedExport => !access.writes,
            SlotKind::Download => owns && on_wgpu && access.writes && !binds,
            SlotKind::Upload => owns && on_wgpu && !access.writes && !binds,
        }
}
