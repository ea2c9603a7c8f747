//! The algorithms between processes. Each process walks the same route for a chunk, and emits the
//! steps that are its own.
//!
//! A process first folds each whole subtree that it holds, so what it sends does not grow with its
//! ranks. Under `two-shot` and `hub`, so does a machine: one of its processes folds each subtree
//! that lies there, and one passes the result on to the rest.
//!
//! Costs are for an all-reduce of `M` bytes over `p` processes, in bytes that each receives.

use std::ops::Range;

use smallvec::SmallVec;

use super::algorithms::Share;
use super::router::{Router, Site, Value};
use crate::network::subtrees;
use crate::{Algorithm, Endpoint, Flow, Network, Request, Subtree, tree_split};

/// Cuts the flows that this process has a part in into shares. Their owners are processes, except
/// that a ring's are sources, as in one process.
pub(super) fn shares(router: &Router<'_>, network: &Network, algorithm: Algorithm) -> Vec<Share> {
    let (request, mut shares) = (router.request, Vec::new());
    let processes = |ends: &[Endpoint]| {
        let processes = network.processes_of(ends.iter().map(|&end| request.rank_of(end)));
        Vec::from_iter(processes.into_iter().map(|process| process as usize))
    };
    for (index, flow) in (0..).zip(&request.flows) {
        if !network.carries(request, flow) {
            continue;
        }
        let (holders, mut receivers) = (processes(&flow.sources), processes(&flow.destinations));
        let is_spread = algorithm == Algorithm::TwoShot && request.flows.len() == 1;
        let owners = match (request.reduction, algorithm) {
            // Each receiver of a broadcast passes a share on, so that the root sends only `M`.
            (None, _) => {
                receivers.retain(|receiver| !holders.contains(receiver));
                match is_spread && receivers.len() > 1 {
                    true => receivers,
                    false => holders,
                }
            }
            (_, Algorithm::Ring) if flow.destinations.len() > 1 => {
                (0..flow.sources.len()).collect()
            }
            (_, Algorithm::Ring) => vec![request.ring_end(flow, 0)],
            _ if is_spread => holders,
            _ => vec![receivers[0]],
        };
        shares.extend(Share::dealt(index, flow, owners));
    }
    shares
}

/// Emits this process's steps for the range `bytes` of `share`.
pub(super) fn route(
    router: &mut Router<'_>,
    network: &Network,
    algorithm: Algorithm,
    share: &Share,
    bytes: Range<u64>,
) {
    let request = router.request;
    let flow = &request.flows[share.flow as usize];
    let ranks = |ends: &[Endpoint]| Vec::from_iter(ends.iter().map(|&end| request.rank_of(end)));
    let receivers = network.processes_of(ranks(&flow.destinations));
    let mut local = ranks(&flow.destinations);
    local.extend(ranks(&flow.sources));
    local.retain(|&rank| network.is_here(rank));
    let parties = network.processes_of(
        ranks(&flow.sources)
            .into_iter()
            .chain(ranks(&flow.destinations)),
    );
    let mut chunk = Chunk {
        relays: (2..parties.len()).contains(&network.machines(&parties)),
        turn: share.owner + share.flow as usize,
        // Shares and flows take this process's ranks in turn.
        rank: local[(share.owner + share.flow as usize) % local.len()],
        request,
        network,
        flow,
        bytes,
        router,
    };
    let owner = share.owner as u32;
    match (request.reduction, algorithm) {
        (Some(_), Algorithm::Ring) => chunk.fold_round(share.owner, &receivers),
        // `one-shot`: `(p-1) M` in one hop.
        (Some(_), Algorithm::OneShot) => {
            let result = chunk.collect(0..flow.sources.len(), &receivers, 0);
            chunk.deliver(result);
        }
        // `two-shot`: `2 (p-1)/p M` in two hops. `hub`: `(p-1) M` at its owner, and `M` elsewhere.
        (Some(_), _) if chunk.relays => {
            let result = chunk.collect_by_machine(owner);
            chunk.spread(result, owner, &receivers, 2);
        }
        (Some(_), _) => {
            let result = chunk.collect(0..flow.sources.len(), &[owner], 0);
            chunk.spread(result, owner, &receivers, 1);
        }
        (None, _) => chunk.copy(owner, receivers),
    }
    chunk.router.release_loans();
}

struct Chunk<'r, 'a> {
    router: &'r mut Router<'a>,
    request: &'a Request,
    network: &'r Network,
    flow: &'a Flow,
    bytes: Range<u64>,
    /// The rank of this process that receives the chunk's messages, and folds them.
    rank: u32,
    /// Whether there are several machines, and one has several processes.
    relays: bool,
    /// Spreads the relaying over a machine's processes.
    turn: usize,
}

impl Chunk<'_, '_> {
    /// Sends each process's whole subtrees of `tree` to every one of `folders`. Those get its fold.
    fn collect(&mut self, tree: Range<usize>, folders: &[u32], hop: u32) -> Option<Value> {
        let pieces = self.gather(tree.clone(), folders, hop);
        let finish = tree.len() == self.flow.sources.len();
        (folders.contains(&self.network.here)).then(|| self.join(&pieces, finish))
    }

    /// The same, but the folders get the subtrees, with their sizes.
    fn gather(&mut self, tree: Range<usize>, folders: &[u32], hop: u32) -> Vec<(usize, Value)> {
        let here = self.network.here;
        let mut pieces = Vec::new();
        for sources in subtrees(tree, |all| {
            self.holder(all.start) == self.holder(all.end - 1)
        }) {
            let holder = self.holder(sources.start);
            if holder == here {
                let value = self.fold_own(sources.clone());
                for &folder in folders.iter().filter(|&&folder| folder != here) {
                    self.router.send(value, folder, hop);
                }
                pieces.push((sources.len(), value));
            } else if folders.contains(&here) {
                let value = self.receive(holder, sources.start, sources.len(), hop);
                pieces.push((sources.len(), value));
            }
        }
        pieces
    }

    /// Gives `owner` the result, in two hops, of which only the second may leave a machine.
    fn collect_by_machine(&mut self, owner: u32) -> Option<Value> {
        let (network, mut pieces) = (self.network, Vec::new());
        let is_on_one_machine = |mut all: Range<usize>| {
            let first = self.holder(all.start);
            all.all(|position| network.are_neighbours(first, self.holder(position)))
        };
        for tree in subtrees(0..self.flow.sources.len(), is_on_one_machine) {
            let relay = self.holder(tree.start + self.turn % tree.len());
            if network.are_neighbours(relay, owner) {
                pieces.extend(self.gather(tree, &[owner], 1));
                continue;
            }
            let partial = self.collect(tree.clone(), &[relay], 0);
            let passed = self.pass(partial, [relay, owner], tree.clone(), 1);
            pieces.extend(passed.map(|value| (tree.len(), value)));
        }
        (owner == network.here).then(|| self.join(&pieces, true))
    }

    fn fold_own(&mut self, sources: Range<usize>) -> Value {
        let site = self.site(sources.start + self.rank as usize % sources.len());
        let values: SmallVec<[_; 8]> = sources.map(|source| self.source(source)).collect();
        match values[..] {
            [only] => only,
            _ => self.router.fold(site, &values, false),
        }
    }

    /// Folds neighbouring subtrees of the given sizes, which together are one.
    fn join(&mut self, pieces: &[(usize, Value)], finish: bool) -> Value {
        let ((last_size, last), rest) = pieces.split_last().expect("a tree has a leaf");
        let Some(&(size, _)) = rest.first() else {
            return *last;
        };
        let values: SmallVec<[_; 8]> = if *last_size <= size && rest.iter().all(|p| p.0 == size) {
            // The tree above equal subtrees has the shape of the whole.
            pieces.iter().map(|piece| piece.1).collect()
        } else {
            let mut left_over = tree_split(pieces.iter().map(|piece| piece.0).sum());
            let ends_left = |piece: &(usize, Value)| {
                left_over -= piece.0;
                left_over == 0
            };
            let middle = pieces
                .iter()
                .position(ends_left)
                .expect("they are subtrees");
            let (left, right) = pieces.split_at(middle + 1);
            [left, right]
                .map(|side| self.join(side, false))
                .into_iter()
                .collect()
        };
        (self.router).fold(self.router.site(self.rank), &values, finish)
    }

    /// Copies the one source to every destination, by way of `owner`.
    fn copy(&mut self, owner: u32, mut receivers: Vec<u32>) {
        let (here, holder) = (self.network.here, self.holder(0));
        let own = (holder == here).then(|| self.source(0));
        if owner == holder {
            return self.spread(own, owner, &receivers, 0);
        }
        let passed = self.pass(own, [holder, owner], 0..1, 0);
        receivers.retain(|&receiver| receiver != holder);
        self.spread(passed, owner, &receivers, 1);
        self.deliver(own);
    }

    /// `ring`: the chain of one process, with a message wherever it leaves one.
    fn fold_round(&mut self, last: usize, receivers: &[u32]) {
        let (here, count) = (self.network.here, self.flow.sources.len());
        let first = (last + 1) % count;
        let (mut holder, mut hop) = (self.holder(first), 0);
        let mut value = (holder == here).then(|| self.source(first));
        for folded in 1..count {
            let position = (first + folded) % count;
            let next = self.holder(position);
            if next != holder {
                value = self.pass(value, [holder, next], first..first + folded, hop);
                (holder, hop) = (next, hop + 1);
            }
            if let Some(so_far) = value {
                let (site, operands) = (self.site(position), [so_far, self.source(position)]);
                value = Some(self.router.fold(site, &operands, folded == count - 1));
            }
        }
        self.deliver(value);
        let (before, after) = receivers.split_at(receivers.partition_point(|&p| p < holder));
        for &next in after.iter().chain(before).skip(1) {
            value = self.pass(value, [holder, next], first..first + count, hop);
            (holder, hop) = (next, hop + 1);
            self.deliver(value);
        }
    }

    /// Sends the result from `owner` to the other `receivers`, and delivers it in each.
    fn spread(&mut self, mut result: Option<Value>, owner: u32, receivers: &[u32], hop: u32) {
        // Each owner starts with its own neighbour, so that not all send to one process at once.
        let (before, after) = receivers.split_at(receivers.partition_point(|&p| p < owner));
        let (network, sources) = (self.network, 0..self.flow.sources.len());
        let others = Vec::from_iter(after.iter().chain(before).copied().filter(|&p| p != owner));
        let sender_of =
            |receiver: u32| match self.relays && !network.are_neighbours(owner, receiver) {
                true => {
                    let mut there = others.clone();
                    there.retain(|&other| network.are_neighbours(other, receiver));
                    Some(there[self.turn % there.len()]).filter(|&relay| relay != receiver)
                }
                false => None,
            };
        let relays = Vec::from_iter(others.iter().map(|&receiver| sender_of(receiver)));
        for (is_relayed, hop) in [(false, hop), (true, hop + 1)] {
            for (&receiver, relay) in others.iter().zip(&relays) {
                if relay.is_some() == is_relayed {
                    let ends = [relay.unwrap_or(owner), receiver];
                    result = self.pass(result, ends, sources.clone(), hop).or(result);
                }
            }
        }
        self.deliver(result);
    }

    /// One message, of the fold of `sources`. Its sender has `value`, and its receiver gets one.
    fn pass(
        &mut self,
        value: Option<Value>,
        [sender, receiver]: [u32; 2],
        sources: Range<usize>,
        hop: u32,
    ) -> Option<Value> {
        let here = self.network.here;
        if let Some(value) = value.filter(|_| sender == here) {
            self.router.send(value, receiver, hop);
        }
        (receiver == here).then(|| self.receive(sender, sources.start, sources.len(), hop))
    }

    fn receive(&mut self, sender: u32, first: usize, count: usize, hop: u32) -> Value {
        let subtree = Subtree {
            first: first as u32,
            count: count as u32,
        };
        let partial = 1 < count && count < self.flow.sources.len();
        let bytes = self.bytes.end - self.bytes.start;
        let bytes = (self.request.reduction)
            .map_or(bytes, |r| bytes / r.dtype.bytes() * r.value_bytes(partial));
        (self.router).receive(self.rank, subtree, partial, bytes, sender, hop)
    }

    /// Puts the result, if this process has it, into its destinations.
    fn deliver(&mut self, result: Option<Value>) {
        let Some(result) = result else { return };
        let rank_of = |to: &Endpoint| self.request.rank_of(*to);
        let mut destinations = self.flow.destinations.clone();
        destinations.retain(|to| self.network.is_here(rank_of(to)));
        // A kernel then writes its result where its own rank wants it.
        destinations.sort_by_key(|to| rank_of(to) != self.rank);
        for to in destinations {
            self.router.deliver(result, to.advanced(self.bytes.start));
        }
    }

    fn source(&mut self, position: usize) -> Value {
        let at = self.flow.sources[position].advanced(self.bytes.start);
        (self.router).source(at, position, self.bytes.end - self.bytes.start)
    }

    fn holder(&self, position: usize) -> u32 {
        (self.network).process_of(self.request.rank_of(self.flow.sources[position]))
    }

    fn site(&self, position: usize) -> Site {
        (self.router).site(self.request.rank_of(self.flow.sources[position]))
    }
}
