//! Gives messages the same time in every process, which is what keeps a job from deadlock.
//!
//! A send may not complete before its receive is posted, and each process has few slots and issues
//! its steps in order. So both ends of a message get a stage that depends on its hop alone, and all
//! that depends on a message comes strictly later. Then the messages before any time complete, by
//! induction, and two processes also post those between them in the same order.
//!
//! A loan is released at most [`HOP_STAGES`] after its message. So where a process lends, what
//! depends on one of its sends comes later by that much again.

use crate::{Action, Step};

/// A hop's stage, and one for the work on what arrives.
const HOP_STAGES: u32 = 2;

/// How many stages after its start a send of `steps` may still be open. They complete in order, so
/// one loan holds up all.
pub(super) fn held_stages(steps: &[Step]) -> u32 {
    let lends = |step: &Step| matches!(&step.action, Action::Send(message) if message.is_lent);
    HOP_STAGES * u32::from(steps.iter().any(lends))
}

/// Moves each message to the stage of its hop, and fits the other steps round them. `steps` are in
/// the router's order, and `stages` are the earliest that their dependencies allow.
pub(super) fn align(steps: &[Step], stages: &mut [u32]) {
    let hop = |id: usize| steps[id].action.message().map(|message| message.hop);
    let first_sends = (0..steps.len()).filter(|&id| hop(id) == Some(0));
    let first_stage = first_sends.map(|id| stages[id]).fold(1, u32::max);
    let crossing = |a: usize, b: usize| u32::from(steps[a].lane != steps[b].lane);

    // For each step, the first stage after all messages that lead to it.
    let held = held_stages(steps);
    let mut floors = vec![0; steps.len()];
    for id in 0..steps.len() {
        let earlier = || steps[id].after.iter().map(|&earlier| earlier as usize);
        (stages[id], floors[id]) = match hop(id).map(|hop| first_stage + hop * HOP_STAGES) {
            Some(stage) if matches!(steps[id].action, Action::Send(_)) => (stage, stage + held + 1),
            Some(stage) => (stage, stage + 1),
            None => (
                (earlier().map(|e| stages[e] + crossing(e, id))).fold(0, u32::max),
                earlier().map(|e| floors[e]).fold(0, u32::max),
            ),
        };
    }

    // A step runs as late as its consumers allow, so that it holds its slot only briefly. Where
    // there are more stages than two hops have between them, they share one.
    let mut limits: Vec<Option<u32>> = vec![None; steps.len()];
    for id in (0..steps.len()).rev() {
        if let (None, Some(limit)) = (hop(id), limits[id]) {
            stages[id] = limit.max(floors[id]);
        }
        for &earlier in &steps[id].after {
            let limit = match &steps[id].action {
                Action::Release(message) => first_stage + message.hop * HOP_STAGES + 1,
                _ => stages[id].saturating_sub(crossing(earlier as usize, id)),
            };
            let known = &mut limits[earlier as usize];
            *known = Some(known.map_or(limit, |known| known.min(limit)));
        }
    }
    for (id, step) in steps.iter().enumerate() {
        if let Action::Release(_) = step.action {
            let earlier = step.after.iter().map(|&earlier| earlier as usize);
            stages[id] = earlier
                .map(|e| stages[e] + crossing(e, id))
                .fold(0, u32::max);
        }
    }
}
