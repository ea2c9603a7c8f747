//! The marker: the point on a rank's queue that a call's other lanes start after.

use allfold_plan::OVERLAP_BYTES;
use smallvec::SmallVec;

use crate::base::callbacks::{self, Duty};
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

/// Submits a call's marker before its peers have come, where that gains something:
///
/// - The data of a large call can move beside the user's kernels, which a later marker would stand
///   behind.
/// - Threads that each block on one rank's call submit side by side, while the executor would do it
///   one rank after another. That is for memory which the host works on, since other small calls
///   need no marker.
///
/// If this fails, the executor submits a marker of its own, and reports a failure that lasts.
pub(crate) fn submit_early(
    work: &Work,
    will_wait: bool,
    group_has_ended: impl FnOnce() -> bool,
) -> Option<Ticket> {
    let views = || work.inputs.iter().chain(&work.outputs);
    let device = views().next()?.storage.member.device.as_deref()?;
    let bytes = |views: &[View]| views.iter().map(|view| view.bytes).sum::<u64>();
    let is_large = bytes(&work.inputs).max(bytes(&work.outputs)) >= OVERLAP_BYTES;
    let gains = |view: &View| match view.host_data() {
        Some(_) => is_large || will_wait,
        None => is_large && view.is_concurrent(),
    };
    // An earlier call that has yet to run may rewrite the edge word of a ragged range.
    if work.user_commands.is_some() || !views().all(|view| gains(view) && !view.is_ragged()) {
        return None;
    }
    // A submit can block behind the user's work, and the call's error should not wait for that.
    if group_has_ended() {
        return None;
    }
    let commands = SmallVec::<[_; 2]>::from_iter(commands(views()));
    callbacks::during(Duty::RunsBatch, || device.submit(&commands).ok())
}
