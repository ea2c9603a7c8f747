//! Small calls of CPU ranks between processes, which take one hop and no plan.
//!
//! Each rank's input travels with the description of its call. So a process that has matched the call
//! has all that it needs, and waits for no one. It takes no slot and no place in any order.
#![expect(unsafe_code, reason = "the host engine takes pointers")]

use std::sync::Arc;

use allfold_plan::{
    self as plan, Algorithm, COPIED_BYTES, Call, Collective, Endpoint, Links, Machine, Ports,
    Preferences, Reduction, flows,
};
use smallvec::SmallVec;

use super::Executor;
use crate::memory::member::Member;
use crate::memory::work::Work;
use crate::{Report, host};

/// The most that all of a call's inputs may come to, since every process gets and folds them all.
const ALL_INPUT_BYTES: u64 = 128 << 10;

/// One rank's part in a call.
pub(crate) struct Part<'a> {
    pub(crate) call: &'a Call,
    /// The memory of a rank in this process, or else the input that came with its call. That is as
    /// long as the call says.
    pub(crate) memory: Result<&'a Work, &'a [u8]>,
}

/// A trace is to show every step, and the user's options are to be followed.
pub(super) fn links(
    members: &[Arc<Member>],
    machine: &Machine,
    preferences: Preferences,
) -> Option<Vec<plan::Link>> {
    let network = machine.network.as_ref()?;
    let own = (network.ranks_of(network.here)).find(|&it| members[it as usize].device.is_none())?;
    let is_free = members[0].recorder.is_none()
        && preferences.chunk_bytes.is_none()
        && preferences
            .algorithm
            .is_none_or(|it| it == Algorithm::OneShot);
    is_free.then(|| {
        (0..network.size())
            .map(|rank| machine.link(own, rank))
            .collect()
    })
}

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
        if self.eager_links.is_none() || self.member(work.rank).device.is_some() {
            return None;
        }
        let [input] = &work.inputs[..] else {
            return work.inputs.is_empty().then_some(&[]);
        };
        // What a process sends must fit its rings, or it would be lost if the process ended next.
        let network = &self.processes().network;
        let own_ranks = network.ranks_of(network.here).len().min(ranks) as u64;
        let is_small =
            input.bytes <= (COPIED_BYTES / own_ranks).min(ALL_INPUT_BYTES / ranks as u64);
        let data = input.host_data().filter(|_| is_small)?;
        // SAFETY: the call's claims keep every writer off its input.
        Some(unsafe { std::slice::from_raw_parts(data, input.bytes as usize) })
    }

    /// Writes this process's outputs of the calls of `ranks`, which agree.
    pub(crate) fn complete_eagerly(&self, ranks: &[u32], parts: &[Part<'_>]) -> Report {
        let port = |(party, part): (u32, &Part<'_>)| {
            let at = |buffer| Endpoint {
                buffer,
                offset_bytes: 0,
            };
            Ports {
                input: part.call.input.map(|_| at(party)),
                output: part.call.output.map(|_| at(party)),
            }
        };
        let calls = SmallVec::<[_; 8]>::from_iter(parts.iter().map(|part| part.call));
        let ports = SmallVec::<[_; 8]>::from_iter((0..).zip(parts).map(port));
        let reduction = (calls[0].dtype.zip(calls[0].op)).map(|(dtype, op)| Reduction {
            dtype,
            op,
            ranks: parts.len() as u32,
        });
        // An allocator need not align a vector of bytes, though all common ones do.
        let aligned = |part: &Part<'_>| match part.memory {
            Err(input) if !input.as_ptr().cast::<u64>().is_aligned() => {
                bytemuck::pod_collect_to_vec(input)
            }
            _ => Vec::<u64>::new(),
        };
        let copies = SmallVec::<[_; 8]>::from_iter(parts.iter().map(aligned));
        let (mut links, mut folds) = (Links::default(), false);
        for flow in flows(&calls, &ports) {
            let locate = |at: &Endpoint, is_output| {
                let (data, bytes) = match parts[at.buffer as usize].memory {
                    Ok(work) => work
                        .side(is_output)
                        .first()
                        .and_then(|it| Some((it.host_data()?, it.bytes)))?,
                    Err(_) if is_output => return None,
                    Err(input) => match &copies[at.buffer as usize][..] {
                        [] => (input.as_ptr().cast_mut(), input.len() as u64),
                        copy => (copy.as_ptr().cast_mut().cast(), input.len() as u64),
                    },
                };
                assert!(
                    at.offset_bytes + flow.bytes <= bytes,
                    "a flow leaves its buffer"
                );
                Some(data.wrapping_add(at.offset_bytes as usize))
            };
            let outputs = SmallVec::<[_; 4]>::from_iter(
                flow.destinations.iter().filter_map(|at| locate(at, true)),
            );
            let operand = |at| host::Operand {
                data: locate(at, false).expect("each source has its input"),
                partial: false,
            };
            let inputs = SmallVec::<[_; 8]>::from_iter(flow.sources.iter().map(operand));
            // SAFETY: every range is in bounds and starts on an element. The calls' claims keep the
            // program off them, and an output is apart from each input or the very same range.
            unsafe {
                match reduction {
                    Some(reduction) => {
                        let elements = (flow.bytes / reduction.dtype.bytes()) as usize;
                        host::reduce(reduction, &inputs, &outputs, elements, true, 0);
                        folds |= !outputs.is_empty();
                    }
                    None => (outputs
                        .iter()
                        .filter(|&&to| to.cast_const() != inputs[0].data))
                    .for_each(|&to| host::copy(inputs[0].data, to, flow.bytes as usize)),
                }
            }
            let ends = || {
                flow.sources
                    .iter()
                    .chain(&flow.destinations)
                    .map(|at| at.buffer as usize)
            };
            if let Some(all) = &self.eager_links
                && ends().any(|party| parts[party].memory.is_ok())
            {
                let distant = ends().filter(|&party| parts[party].memory.is_err());
                distant.for_each(|party| links.insert(all[ranks[party] as usize]));
            }
        }
        Report::of_eager(links, folds)
    }
}
