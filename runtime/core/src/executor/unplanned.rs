//! Runs flows on the host with no plan, where it can reach every buffer of a call between processes.
#![expect(unsafe_code, reason = "the host engine takes pointers")]

use std::ops::Range;
use std::sync::Arc;

use allfold_plan::{
    Algorithm, Columns, Endpoint, Flow, Link, Links, Machine, Ports, Preferences, Reduction, Turn,
    flows,
};
use smallvec::SmallVec;

use crate::memory::member::Member;
use crate::{Report, host};

/// Which calls may go without a plan. A trace is to show every step, and the user's options are to be
/// followed.
#[derive(Default)]
pub(super) struct Shortcuts {
    pub(super) allows_eager: bool,
    pub(super) allows_direct: bool,
    /// For each rank of another process, its link to this one's CPU ranks.
    links: Vec<Option<Link>>,
}

impl Shortcuts {
    pub(super) fn new(
        members: &[Arc<Member>],
        machine: &Machine,
        preferences: Preferences,
    ) -> Self {
        let Some(network) = &machine.network else {
            return Self::default();
        };
        let own =
            (network.ranks_of(network.here)).find(|&it| members[it as usize].device.is_none());
        let is_free = members[0].recorder.is_none() && preferences.chunk_bytes.is_none();
        let allows = |algorithm| is_free && preferences.algorithm.is_none_or(|it| it == algorithm);
        let link = |rank| Some(machine.link(own?, rank)).filter(|_| !network.is_here(rank));
        Self {
            allows_eager: allows(Algorithm::OneShot),
            allows_direct: allows(Algorithm::TwoShot),
            links: (0..network.size()).map(link).collect(),
        }
    }

    /// The links from this process to those of `ranks` that are elsewhere.
    pub(super) fn links_to(&self, ranks: impl Iterator<Item = u32>) -> Links {
        let mut links = Links::default();
        (ranks.filter_map(|rank| self.links[rank as usize])).for_each(|link| links.insert(link));
        links
    }
}

/// Where a party's input or output starts, and its length.
pub(super) type Memory = Option<(*mut u8, u64)>;

/// A turn as flows between its parties' memories.
pub(super) struct Unplanned {
    pub(super) flows: Vec<Flow>,
    reduction: Option<Reduction>,
    /// Each party's, if they have weights.
    factors: Vec<f64>,
    columns: Option<Columns>,
    /// The input and the output of each party. An output that is left out is not written.
    pub(super) memories: SmallVec<[[Memory; 2]; 4]>,
}

impl Unplanned {
    /// The turn's calls agree.
    pub(super) fn new<T>(turn: &Turn<T>) -> Self {
        let (mut calls, mut ports) = (SmallVec::<[_; 4]>::new(), SmallVec::<[_; 4]>::new());
        for (buffer, post) in (0..).zip(&turn.posts) {
            let start = Endpoint {
                buffer,
                offset_bytes: 0,
            };
            calls.push(&post.call);
            ports.push(Ports {
                input: post.call.input.map(|_| start),
                output: post.call.output.map(|_| start),
            });
        }
        Self {
            flows: flows(&calls, &ports),
            reduction: calls[0].reduction(calls.len()),
            factors: host::factors(calls.iter().copied()),
            columns: Columns::of(calls.iter().copied()),
            memories: SmallVec::new(),
        }
    }

    /// Runs the `bytes` of `flow`, which start on an element.
    ///
    /// # Safety
    /// The memories are as long as they say, aligned, and the calls' own until they end.
    pub(super) unsafe fn run(&self, flow: &Flow, bytes: Range<u64>) {
        let Some(columns) = &self.columns else {
            // SAFETY: the contract is this function's own.
            return unsafe { self.run_piece(flow, bytes) };
        };
        let start = flow.destinations[0].offset_bytes;
        for row in columns.cut(start + bytes.start..start + bytes.end) {
            // SAFETY: likewise.
            unsafe { self.run_piece(flow, row.start - start..row.end - start) };
        }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn run_piece(&self, flow: &Flow, bytes: Range<u64>) {
        let locate = |at: &Endpoint, side: usize| {
            let (data, len) = self.memories[at.buffer as usize][side]?;
            let start = at.offset_bytes + bytes.start;
            let columns = self.columns.as_ref().filter(|_| side == 1);
            let start = columns.map_or(start, |it| it.locate(start).start);
            assert!(
                start + (bytes.end - bytes.start) <= len,
                "a flow leaves its buffer"
            );
            Some(data.wrapping_add(start as usize))
        };
        let (mut inputs, mut outputs) = (SmallVec::<[_; 8]>::new(), SmallVec::<[_; 8]>::new());
        for at in &flow.sources {
            let data = locate(at, 0).expect("each source has its input");
            inputs.push(host::Operand {
                data,
                partial: false,
                weight: self.factors.get(at.buffer as usize).copied().unwrap_or(1.0),
            });
        }
        (flow.destinations.iter().filter_map(|at| locate(at, 1))).for_each(|to| outputs.push(to));
        let len = (bytes.end - bytes.start) as usize;
        // SAFETY: every range is in bounds, and an output is apart from each input or the very same.
        unsafe {
            match self.reduction {
                Some(it) => {
                    _ = host::reduce(
                        it,
                        &inputs,
                        &outputs,
                        len / it.dtype.bytes() as usize,
                        true,
                        0,
                        false,
                    )
                }
                None => (outputs
                    .iter()
                    .filter(|&&to| to.cast_const() != inputs[0].data))
                .for_each(|&to| host::copy(inputs[0].data, to, len)),
            }
        }
    }

    /// What it has been for this process, among the parties `ranks`.
    pub(super) fn report(
        &self,
        shortcuts: &Shortcuts,
        ranks: &[u32],
        algorithm: crate::Algorithm,
    ) -> Report {
        let mut links = Links::default();
        for flow in &self.flows {
            let ends = (flow.sources.iter().chain(&flow.destinations))
                .map(|at| shortcuts.links[ranks[at.buffer as usize] as usize]);
            if ends.clone().any(|link| link.is_none()) {
                ends.flatten().for_each(|link| links.insert(link));
            }
        }
        let folds = self.reduction.is_some() && !self.flows.is_empty();
        Report::of_host(links, folds.then_some(algorithm))
    }
}
