//! How a CUDA rank shares device memory: with other CUDA ranks by its address, and with a Vulkan
//! rank on its card by importing what that one allocates.

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use allfold_plan::SlotKind;

use super::external::Imported;
use super::memory::Memory;
use super::{Cuda, peer_access};
use crate::device::backend::{Block, Device, Export, Peering, Role};
use crate::{Error, Result};

const EXPORTED: Role = Role::Slot(SlotKind::Exported);

impl Cuda {
    pub(crate) fn of(device: &dyn Device) -> Option<&Self> {
        (device as &dyn Any).downcast_ref()
    }

    /// A slot that the rank's clique can reach.
    pub(super) fn allocate_shared(&self, bytes: u64) -> Result<Block> {
        let lender = self.lender.lock().clone();
        match lender {
            Some(lender) => {
                let blame = |error: Error| error.context("the Vulkan rank on its card");
                self.import_from(&*lender, &lender.allocate(bytes, EXPORTED).map_err(blame)?)
            }
            // Peer access does not cover pools.
            None => (self.heap).allocate(&self.enter()?, bytes, EXPORTED, false),
        }
    }

    pub(super) fn export_shared(&self, block: &Block) -> Result<Export> {
        let lender = self.lender.lock().clone();
        match (lender, Memory::of(block).original()) {
            (Some(lender), Some(original)) => lender.export(original),
            _ => Err(Error::device("CUDA's own memory can't be exported")),
        }
    }

    pub(super) fn import_shared(&self, export: Export, original: Option<Block>) -> Result<Block> {
        let imported = Imported::new(&self.enter()?, export, original)?;
        Ok(self.heap.hold(imported, EXPORTED))
    }
}

impl Peering for Cuda {
    fn card(&self) -> [u8; 16] {
        self.card.uuid
    }

    fn open_peer(&self, peer: &dyn Device) -> Result<()> {
        let peer = Self::of(peer).expect("only CUDA devices peer");
        let (from, to) = (self.card.ordinal, peer.card.ordinal);
        if from == to {
            return Ok(());
        }
        let failed =
            |e: Error| e.context(format_args!("access from cuda:{from} to cuda:{to} fails"));
        peer_access::claim(&self.heap.context, &peer.heap.context).map_err(failed)
    }

    fn close_peer(&self, peer: &dyn Device, until: Instant) {
        let peer = Self::of(peer).expect("only CUDA devices peer");
        // The peer's copies may take this way too.
        if self.drain(until) && peer.drain(until) {
            peer_access::give_back(&self.heap.context, &peer.heap.context);
        }
    }

    fn borrow_slots_from(&self, lender: Option<Arc<dyn Device>>) {
        *self.lender.lock() = lender;
    }
}
