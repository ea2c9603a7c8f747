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
    /// Whether the slot was device memory, and not host pages.
    is_of_clique: bool,
    pub(crate) why: String,
}

impl Loss {
    pub(crate) fn new(rank: u32, kind: SlotKind, error: &Error) -> Self {
        Self {
            rank,
            is_of_clique: kind == SlotKind::Exported,
            why: format!("sharing memory failed after its probe had passed ({error})"),
        }
    }

    /// Takes the link from the rank, and says whether it had it.
    pub(crate) fn apply(&self, machine: &mut Machine) -> bool {
        let node = &mut machine.nodes[self.rank as usize];
        match self.is_of_clique {
            true => node.clique.take().is_some(),
            false => std::mem::take(&mut node.reaches_pages),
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
            let reasons = match loss.is_of_clique {
                true if now.machine.nodes[loss.rank as usize].peer => &mut now.no_peer,
                true => &mut now.no_clique,
                false => &mut now.no_pages,
            };
            reasons[loss.rank as usize] = Some(loss.why.clone());
        }
        Some(now)
    }
}
