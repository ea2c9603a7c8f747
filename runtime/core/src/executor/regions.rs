//! The regions of other processes that this one has mapped or imported, until they end there.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::Executor;
use super::arena::Slot;
use crate::Result;
use crate::transport::{Extent, Loan};

/// Beyond so many, the mappings that no device has are dropped, since a process can have few.
const MAX_MAPPINGS: usize = 8192;

#[derive(Default)]
pub(super) struct Mapped(Mutex<HashMap<(u32, u64), Arc<Slot>>>);

impl Mapped {
    pub(super) fn keep(&self, from: u32, loan: Loan, slot: &Arc<Slot>) {
        let mut all = self.0.lock();
        if all.len() >= MAX_MAPPINGS {
            all.retain(|_, slot| !slot.blocks.is_empty());
        }
        all.insert((from, loan.region), slot.clone());
    }
}

impl Executor {
    /// The memory of a neighbour's `loan`. Its length may be another than the loan says, if that is
    /// damaged.
    pub(super) fn region_of(&self, from: u32, loan: Loan) -> Result<Arc<Slot>> {
        let (processes, mut all) = (self.processes(), self.mapped.0.lock());
        (processes.take_forgotten().iter()).for_each(|ended| drop(all.remove(ended)));
        if let Some(slot) = all.get(&(from, loan.region)) {
            return Ok(slot.clone());
        }
        drop(all);
        let slot = Arc::new(match loan.extent {
            Extent::Host { offset, bytes } => Slot {
                pages: Some(processes.map(from, offset, bytes)?.into()),
                ..Slot::empty(bytes)
            },
            // The handle comes only once, so every rank on the card imports it now.
            Extent::Device(shape, _) => {
                let (export, mut slot) = (
                    processes.take_export(from, loan.region, shape)?,
                    Slot::empty(shape.bytes),
                );
                let members = processes.own_ranks.iter().map(|&rank| self.member(rank));
                for member in members.filter(|it| it.device.is_some()) {
                    let block = export.try_clone().and_then(|it| member.gpu().import(it));
                    (slot.blocks).push((member.rank, block.map_err(|error| member.blame(error))?));
                }
                slot
            }
        });
        self.mapped.keep(from, loan, &slot);
        Ok(slot)
    }
}
