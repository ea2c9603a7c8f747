//! What a CUDA device offers in place of exported memory.

use std::sync::Arc;
use std::time::Instant;

use super::Device;
use crate::Result;

pub(crate) trait Peering {
    /// The UUID of its card, which is Vulkan's device UUID too.
    fn card(&self) -> [u8; 16];

    /// Lets it reach the exported slots of `peer`, which has peering too.
    fn open_peer(&self, peer: &dyn Device) -> Result<()>;

    /// Undoes that, since a way that damages data would damage the user's own copies too. The
    /// way stays open if anyone else in the process has asked for it, or if work that may take it
    /// is still in flight at `until`.
    fn close_peer(&self, peer: &dyn Device, until: Instant);

    /// From now on its exported slots are allocated by `lender`, a Vulkan device on its card.
    fn borrow_slots_from(&self, lender: Option<Arc<dyn Device>>);
}
