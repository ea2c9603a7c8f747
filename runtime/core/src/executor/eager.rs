//! Small calls of CPU ranks between processes, which take one hop and no plan.
//!
//! Each rank's input travels with the description of its call. So a process that has matched the call
//! has all that it needs, and waits for no one. It takes no slot and no place in any order.
#![expect(unsafe_code, reason = "reads the user's memory")]

use allfold_plan::{Call, Collective, Links, Reduction, Turn};
use smallvec::SmallVec;

use super::Executor;
use super::unplanned::Unplanned;
use crate::memory::storage::View;
use crate::memory::work::Work;
use crate::transport::Twin;
use crate::{Algorithm, Report, host};

/// The most that all of a call's inputs may come to, since every process gets and folds them all.
const ALL_INPUT_BYTES: u64 = 128 << 10;

/// The most that one process sends. It must fit a ring, or it would be lost if the process ended next.
const OWN_INPUT_BYTES: u64 = 64 << 10;

/// Beyond this, a buffer that the others can read [directly](super::direct) is not worth copying.
const SHARED_INPUT_BYTES: u64 = 16 << 10;

impl Executor {
    /// What to send with a call among so many `ranks`, if this rank can do its part eagerly.
    pub(crate) fn eager_input<'a>(
        &self,
        call: &Call,
        work: &'a Work,
        ranks: usize,
    ) -> Option<&'a [u8]> {
        if matches!(call.collective, Collective::Split | Collective::Sharded) {
            return Some(&[]);
        }
        // Only a plan converts for a wire.
        let is_allowed = self.shortcuts.allows_eager && call.wire.is_none();
        if !is_allowed || self.member(work.rank).device.is_some() {
            return None;
        }
        let [input] = &work.inputs[..] else {
            return work.inputs.is_empty().then_some(&[]);
        };
        let network = &self.processes().network;
        let own_ranks = network.ranks_of(network.here).len().min(ranks) as u64;
        let is_small = input.bytes * own_ranks <= OWN_INPUT_BYTES
            && input.bytes * ranks as u64 <= ALL_INPUT_BYTES;
        let is_direct = input.bytes > SHARED_INPUT_BYTES && input.region().is_some();
        // A call that will be refused for its overlap may have claimed only its output.
        let is_claimed = call.overlap_bytes.is_none()
            || call.input > call.output
            || (work.outputs.iter()).all(|output| output.holds(input));
        let data = (input.host_data()).filter(|_| is_small && !is_direct && is_claimed)?;
        // SAFETY: the call's claims keep every writer off its input.
        Some(unsafe { std::slice::from_raw_parts(data, input.bytes as usize) })
    }

    /// Completes the all-reduce or the barrier `call`, which each of `twins` has made, for the one
    /// that has `work`.
    pub(crate) fn fold_twins(&self, call: &Call, work: &Work, twins: &[Twin]) -> Report {
        let (Some(dtype), Some(op), Some(elements)) = (call.dtype, call.op, call.input) else {
            return Report::default();
        };
        let data = |view: &View| view.host_data().expect("an eager call is on the host");
        let operand = |twin: &Twin| match twin.id.rank == work.rank {
            true => host::Operand::new(data(&work.inputs[0]), false),
            false => host::Operand::new(twin.input, false),
        };
        let inputs = SmallVec::<[_; 8]>::from_iter(twins.iter().map(operand));
        let (outputs, ranks) = ([data(&work.outputs[0])], twins.len() as u32);
        let reduction = Reduction::new(dtype, op, ranks);
        // SAFETY: equal calls have inputs of one length. The call's claims keep the program off its
        // own memory, whose two sides are apart or the same.
        unsafe {
            host::reduce(
                reduction,
                &inputs,
                &outputs,
                elements as usize,
                true,
                0,
                false,
            )
        };
        let parties = twins.iter().map(|twin| twin.id.rank);
        match elements {
            0 => Report::of_host(Links::default(), None),
            _ => Report::of_host(self.shortcuts.links_to(parties), Some(Algorithm::OneShot)),
        }
    }

    /// Writes this process's outputs of `turn`. `memory` gives that of a rank in this process, or else
    /// the input that came with its call.
    pub(crate) fn complete_eagerly<T>(
        &self,
        turn: &Turn<T>,
        memory: impl Fn(&T) -> Result<&Work, &[u8]>,
    ) -> Report {
        if turn.posts[0].call.dtype.is_none() {
            return Report::default();
        }
        let (mut call, mut copies) = (Unplanned::new(turn), Vec::<Vec<u64>>::new());
        let of = |views: &[View]| Some((views.first()?.host_data()?, views[0].bytes));
        for post in &turn.posts {
            call.memories.push(match memory(&post.token) {
                Ok(work) => [of(&work.inputs), of(&work.outputs)],
                Err(input) => {
                    let mut data = input.as_ptr();
                    // An allocator need not align a vector of bytes, though all common ones do.
                    if !input.is_empty() && !data.cast::<u64>().is_aligned() {
                        copies.push(bytemuck::pod_collect_to_vec(input));
                        data = copies[copies.len() - 1].as_ptr().cast();
                    }
                    [Some((data.cast_mut(), input.len() as u64)), None]
                }
            });
        }
        for flow in &call.flows {
            // SAFETY: the calls' claims keep the program off its memory, and the rest is only read.
            unsafe { call.run(flow, 0..flow.bytes) };
        }
        call.report(&self.shortcuts, &turn.ranks, Algorithm::OneShot)
    }
}
