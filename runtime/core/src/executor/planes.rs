//! Moves the [scaled plane](Reduction::has_scaled_plane) of partial results only where it may be
//! needed.
//!
//! A plan gives partial results room for that plane, but its copies and messages are as long as the
//! first plane. A fold reads and writes both in place, so most never move. For the others the host
//! keeps what it knows of each slot, and so ordinary data travels as it does in a sum. Only a
//! device's copy of what a kernel has just written must take both planes unseen.

use std::cell::Cell;

use allfold_plan::{Message, Place, Reduction};

pub(super) struct Planes {
    /// Set if the reduction has scaled planes.
    reduction: Option<Reduction>,
    /// For each slot, whether its last writer may have used the scaled plane.
    in_use: Vec<Cell<bool>>,
}

impl Planes {
    pub(super) fn new(reduction: Option<Reduction>, slots: usize) -> Self {
        let reduction = reduction.filter(|reduction| reduction.has_scaled_plane());
        Self {
            reduction,
            in_use: vec![Cell::new(false); reduction.map_or(0, |_| slots)],
        }
    }

    /// Notes a step that writes `place`. Steps are issued after all that they depend on.
    pub(super) fn write(&self, place: Place, may_use: bool) {
        if let Some(slot) = self.slot(place) {
            slot.set(may_use);
        }
    }

    /// Notes a copy of `bytes`, and returns how many bytes it must take.
    pub(super) fn copy(&self, from: Place, to: Place, bytes: u64) -> u64 {
        self.write(to, self.is_in_use(from));
        self.bytes(from, bytes)
    }

    /// Notes a receive. The sender decides whether the scaled plane comes too.
    pub(super) fn receive(&self, message: &Message) {
        let ranks = self.reduction.map_or(0, |reduction| reduction.ranks);
        self.write(message.place, (2..ranks).contains(&message.subtree.count));
    }

    /// How much of `place` matters, if its first plane has `bytes`.
    pub(super) fn bytes(&self, place: Place, bytes: u64) -> u64 {
        match self.reduction {
            Some(reduction) if self.is_in_use(place) => reduction.room_bytes(bytes),
            _ => bytes,
        }
    }

    /// Finds out whether the scaled plane of `place` is really in use, from its first.
    pub(super) fn inspect<'a>(&self, place: Place, first_plane: impl FnOnce() -> &'a [u8]) {
        /// With no early exit, this is vectorised.
        fn any<T: bytemuck::Pod>(bytes: &[u8], test: impl Fn(T) -> bool) -> bool {
            (bytemuck::cast_slice(bytes).iter()).fold(false, |any, &value| any | test(value))
        }
        if let Some(reduction) = self.reduction.filter(|_| self.is_in_use(place)) {
            let is_in_use = match reduction.partial_bytes() {
                8 => any(first_plane(), |sum: f64| !sum.is_finite()),
                _ => any(first_plane(), |sum: f32| !sum.is_finite()),
            };
            self.write(place, is_in_use);
        }
    }

    pub(super) fn is_in_use(&self, place: Place) -> bool {
        self.slot(place).is_some_and(Cell::get)
    }

    fn slot(&self, place: Place) -> Option<&Cell<bool>> {
        match place {
            Place::Slot(slot) => self.in_use.get(slot as usize),
            Place::User(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use allfold_plan::{DType, Op};

    use super::*;

    #[test]
    fn the_host_passes_a_scaled_plane_on_only_for_a_sum_that_is_not_finite() {
        let (dtype, op, ranks) = (DType::F32, Op::Avg, 4);
        let planes = Planes::new(Some(Reduction::new(dtype, op, ranks)), 2);
        let [from, to] = [0, 1].map(Place::Slot);
        for (last, bytes) in [(f32::MAX, 20), (f32::NEG_INFINITY, 64), (f32::NAN, 64)] {
            let sums = [0.0, 1.0, 2.0, 3.0, last];
            planes.write(from, true);
            planes.inspect(from, || bytemuck::cast_slice(&sums));
            assert_eq!(planes.copy(from, to, 20), bytes);
            assert_eq!(planes.bytes(to, 20), bytes);
        }
    }
}
