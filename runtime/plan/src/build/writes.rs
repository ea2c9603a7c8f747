//! Spares a small result the submit that would carry it to its device.

use crate::{Action, Lane, Place, Plan, Reduction, SlotKind};

/// Up to this size, wgpu's `write_buffer` beats a submit of our own.
const WRITE_BYTES: u64 = 64 << 10;

impl Plan {
    /// Turns each small upload of what the host has made or received into a [`Write`](Action::Write), if no
    /// step follows it. The user's next kernel needs a submit anyway.
    pub fn defer_writes(&mut self, reduction: Option<Reduction>) {
        if self.chunks.len() != 1 {
            return;
        }
        for id in 0..self.steps.len() {
            if let Some(write) = self.as_write(id, reduction) {
                self.steps[id].action = write;
            }
        }
    }

    fn as_write(&self, id: usize, reduction: Option<Reduction>) -> Option<Action> {
        let step = &self.steps[id];
        let Action::Copy {
            from: from @ Place::Slot(slot),
            to: Place::User(to),
            bytes,
        } = step.action
        else {
            return None;
        };
        let writer = self.steps[..id].iter().rfind(|step| {
            let mut accesses = step.action.accesses(reduction).into_iter();
            accesses.any(|access| access.writes && access.place == from)
        });
        let mut later = self.steps[id + 1..].iter();
        let suits = bytes <= WRITE_BYTES
            && matches!(step.lane, Lane::Device(_))
            && self.slots[slot as usize].pool.kind == SlotKind::Pages
            && writer.is_some_and(|step| step.lane.rank().is_none())
            && later.all(|it| it.lane != step.lane && !it.after.contains(&(id as u32)));
        suits.then_some(Action::Write { slot, to, bytes })
    }
}
