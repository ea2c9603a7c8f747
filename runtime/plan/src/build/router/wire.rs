//! The narrower wire: conversions at both ends of a flow.
//!
//! A rank converts with its own kernels whichever engine folds, so that only narrow data crosses
//! its bus. A kernel that reached host memory itself would hold the rank's queue for the whole
//! transfer, and use the bus in one direction at a time. So it works on transit slots, which the
//! copy queues fill and empty.

use smallvec::{SmallVec, smallvec};

use super::{Data, Router, Site, Value};
use crate::{Action, DType, Endpoint, Operand, Place, Reduce, SlotKind};

impl Router<'_> {
    /// Narrows `value`, which lies at `end`, or widens it to go there.
    pub(super) fn convert(&mut self, value: Value, end: Endpoint, narrows: bool) -> Value {
        let Some(wire) = self.request.wire else {
            return value;
        };
        let rank = self.request.rank_of(end);
        let on_host = self.is_direct(end) || !self.has_kernels(rank);
        let site = Site { rank, on_host };
        let input = Operand {
            partial: narrows,
            ..self.operand(value, site)
        };
        let [from, to] = [narrows, !narrows].map(|is_wide| if is_wide { DType::F32 } else { wire });
        let Data { bytes, subtree, .. } = *self.data(value);
        let elements = bytes / from.bytes();
        let conversion = Reduce {
            inputs: smallvec![input],
            outputs: SmallVec::new(),
            elements,
            subtree,
            finish: narrows,
            conversion: Some(wire),
        };
        self.emit(site.lane(), Action::Reduce(conversion));
        self.add(Data {
            home: site,
            bytes: elements * to.bytes(),
            subtree,
            partial: false,
            producer: Some(self.steps.len() - 1),
            copies: SmallVec::new(),
        })
    }

    /// The kind of slot for what stays on `rank`'s device.
    pub(super) fn own_kind(&self, rank: u32) -> SlotKind {
        let has_queues = (self.machine.node(rank).device).is_some_and(|it| it.has_copy_queues);
        match self.request.wire.is_some() && self.choice.copy_queues && has_queues {
            true => SlotKind::Transit,
            false => SlotKind::Scratch,
        }
    }

    /// Whether `rank` leaves `place` to its copy queues, though its kernels could bind it.
    pub(super) fn is_for_copy_queues(&self, place: Place, rank: u32) -> bool {
        self.own_kind(rank) == SlotKind::Transit && self.is_host_pages(place)
    }

    pub(super) fn is_host_pages(&self, place: Place) -> bool {
        use SlotKind::{Borrowed, Lent, Pages};
        (self.pool(place)).is_some_and(|pool| matches!(pool.kind, Pages | Lent | Borrowed))
    }
}
