//! The marker: the point on a rank's queue that a call's other lanes start after.

use allfold_plan::OVERLAP_BYTES;

use crate::device::backend::{Command, Ticket};
use crate::memory::storage::View;
use crate::memory::work::Work;

/// The commands of a marker for `views`. A copy queue needs none, only the marker's signal.
pub(super) fn commands<'a>(
    views: impl Iterator<Item = &'a View>,
) -> impl Iterator<Item = Command<'a>> {
    let mapped = views.filter(|view| view.host_data().is_some());
    mapped.filter_map(|view| view.storage.block.as_ref().map(Command::Publish))
}

/// Submits a started call's marker at once, if its data can move beside the user's kernels. By the
/// time that the peers arrive, a marker would stand behind those kernels.
pub(crate) fn submit_early(work: &Work) -> Option<Ticket> {
    let views = || work.inputs.iter().chain(&work.outputs);
    let device = views().next()?.storage.member.device.as_ref()?;
    // An earlier call that has yet to run may rewrite the edge word of a ragged range.
    let suits =
        |view: &View| !view.is_ragged() && (view.host_data().is_some() || view.is_concurrent());
    let bytes = |views: &[View]| views.iter().map(|view| view.bytes).sum::<u64>();
    let is_large = bytes(&work.inputs).max(bytes(&work.outputs)) >= OVERLAP_BYTES;
    // If this fails, the executor submits a marker of its own, and reports a failure that lasts.
    (is_large && views().all(suits))
        .then(|| device.submit(&Vec::from_iter(commands(views()))).ok())?
}
