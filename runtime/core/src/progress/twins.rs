//! The short path of a small all-reduce or a barrier, where each process has made the very same call.
//!
//! Such *twins* need no checks, and their letters need not be read: it is enough that they have the
//! bytes of this process's own. Their inputs are folded where they lie in the rings. A process with
//! one rank and no other call waits a moment for them, under its locks. If anything else comes, or
//! nothing, all is as it was, and the call is matched as usual.

use allfold_plan::{Call, Collective, Detail};
use smallvec::SmallVec;

use super::remote::Remote;
use super::{Runtime, Work};
use crate::Report;
use crate::transport::{Likeness, Posting, Twin};

/// Whether any number of calls like `call` agree, and all get the same result.
fn agrees_with_itself(call: &Call) -> bool {
    matches!(call.collective, Collective::AllReduce | Collective::Barrier)
        && matches!(call.detail, Detail::None)
        && call.invalid.is_none()
        && call.weight_bits.is_none()
        && call.overlap_bytes.unwrap_or(0) == 0
}

impl Runtime {
    /// Completes `own`, which the others have been told of, if they all make the same call now.
    pub(super) fn meet_twins(
        &self,
        remote: &mut Remote,
        own: &Posting,
        likeness: &Likeness,
        work: &Work,
    ) -> Option<Report> {
        let (channel, processes) = (&own.channel, &remote.processes);
        let may_wait = remote.unmatched == 0
            && processes.own_ranks.len() == 1
            && remote.absences.is_empty()
            && channel.key.is_none();
        if !(may_wait && own.is_eager && agrees_with_itself(&own.call)) {
            return None;
        }
        let turn = remote.sequencer.next_turn(channel)?;
        let mut twins = SmallVec::<[_; 8]>::from_elem(Twin::new(own.id, &[]), channel.ranks.len());
        let mut missing = SmallVec::<[_; 8]>::new();
        for party in (0..twins.len()).filter(|&party| party != own.party) {
            // The letter of a peer that was early may have been read with those of the last call.
            let Some(post) = turn.call_of(party) else {
                missing.push((party, channel.ranks[party]));
                continue;
            };
            let input = post.token.memory.as_ref().err()?;
            let is_aligned = input.is_empty() || input.as_ptr().cast::<u64>().is_aligned();
            if !(post.token.is_eager && post.call == own.call && is_aligned) {
                return None;
            }
            twins[party] = Twin::new(post.token.id, input);
        }
        let fold = |twins: &[Twin]| self.executor.fold_twins(&own.call, work, twins);
        let report = processes.take_twins(likeness, &missing, &mut twins, fold)?;
        turn.pass();
        twins.iter().for_each(|twin| remote.absences.post(twin.id));
        (remote.absences).meet(channel.team, twins.iter().map(|twin| twin.id));
        Some(report)
    }
}
