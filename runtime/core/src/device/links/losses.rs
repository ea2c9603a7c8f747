//! Links that passed their probe, and failed later.

use std::sync::Arc;

use allfold_plan::{Machine, SlotKind};
use parking_lot::Mutex;

use super::Topology;
use crate::Error;

/// The losses of a group so far. The executor adds to them.
pub(crate) type Losses = Arc<Mutex<Vec<Loss>>>;

/// A rank that could not share a slot.
pub(crate) struct Loss {
    pub(crate) rank: u32,
    kind: SlotKind,
    pub(crate) why: String,
}

impl Loss {
    pub(crate) fn new(rank: u32, kind: SlotKind, error: &Error) -> Self {
        Self {
            rank,
            kind,
            why: format!("sharing memory failed after its probe had passed ({error})"),
        }
    }

    /// Takes the link from the rank, and says whether it had it.
    pub(crate) fn apply(&self, machine: &mut Machine) -> bool {
        let node = &mut machine.nodes[self.rank as usize];
        match self.kind {
            SlotKind::Exported => node.clique.take().is_some(),
            SlotKind::Lent => std::mem::take(&mut node.reaches_shared),
            _ => {
                node.reaches_shared = false;
                std::mem::take(&mut node.reaches_pages)
            }
        }
    }
}

impl Topology {
    /// The links as they are now, if any has been lost.
    pub(super) fn after_losses(&self) -> Option<Self> {
        let losses = self.losses.lock();
        let mut now = (!losses.is_empty()).then(|| self.clone())?;
        for loss in &*losses {
            loss.apply(&mut now.machine);
            let (rank, why) = (loss.rank as usize, Some(loss.why.clone()));
            match loss.kind {
                SlotKind::Exported if now.machine.nodes[rank].peer => now.no_peer[rank] = why,
                SlotKind::Exported => now.no_clique[rank] = why,
                SlotKind::Lent => now.no_shared[rank] = why,
                _ => (now.no_shared[rank], now.no_pages[rank]) = (why.clone(), why),
            }
        }
        Some(now)
    }
}
