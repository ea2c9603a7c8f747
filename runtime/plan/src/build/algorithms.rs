//! Who folds which chunk, and who hands the result to whom.
//!
//! Costs are for an all-reduce of `M` bytes over `n` ranks, in bytes that each rank receives.

use std::ops::Range;

use smallvec::SmallVec;

use super::router::{Router, Site, Value};
use crate::{Algorithm, Endpoint, Flow, Request};

/// A range of a flow that is folded the same way throughout.
pub(super) struct Share {
    pub(super) flow: u32,
    pub(super) bytes: Range<u64>,
    /// The source whose rank finishes the fold, where one rank does.
    pub(super) owner: usize,
}

impl Share {
    /// Cuts flow number `index` into a share for each of `owners`, as far as it reaches.
    pub(super) fn dealt(index: u32, flow: &Flow, owners: Vec<usize>) -> impl Iterator<Item = Self> {
        let share_bytes = Request::share_bytes(flow, owners.len());
        let starts = (0..).map(move |i| i * share_bytes);
        (starts.take_while(|&start| start < flow.bytes).zip(owners)).map(move |(start, owner)| {
            Self {
                flow: index,
                bytes: start..flow.bytes.min(start + share_bytes),
                owner,
            }
        })
    }
}

/// Cuts the request's flows into shares.
pub(super) fn shares(router: &Router<'_>, algorithm: Algorithm) -> Vec<Share> {
    let request = router.request;
    let mut shares = Vec::new();
    for (index, flow) in request.flows.iter().enumerate() {
        let everyone = || (0..flow.sources.len()).collect::<Vec<_>>();
        let mut folders = everyone();
        folders.retain(|&i| !router.site(request.rank_of(flow.sources[i])).on_host);
        if folders.is_empty() {
            folders = everyone();
        }
        let receiver = request.ring_end(flow, 0);
        let owners = match algorithm {
            Algorithm::Ring if flow.destinations.len() > 1 => everyone(),
            Algorithm::Ring => vec![receiver],
            Algorithm::TwoShot if request.flows.len() == 1 => folders,
            _ if folders.contains(&receiver) => vec![receiver],
            _ => vec![folders[0]],
        };
        shares.extend(Share::dealt(index as u32, flow, owners));
    }
    shares
}

/// Emits the steps for the range `bytes` of `share`.
pub(super) fn route(
    router: &mut Router<'_>,
    algorithm: Algorithm,
    share: &Share,
    bytes: Range<u64>,
) {
    let flow: &Flow = &router.request.flows[share.flow as usize];
    let advance = |ends: &[Endpoint]| ends.iter().map(|end| end.advanced(bytes.start)).collect();
    let mut chunk = Chunk {
        sources: advance(&flow.sources),
        destinations: advance(&flow.destinations),
        values: SmallVec::new(),
        bytes: bytes.end - bytes.start,
        router,
    };
    for (position, &source) in chunk.sources.iter().enumerate() {
        let value = chunk.router.source(source, position, chunk.bytes);
        chunk.values.push(value);
    }
    match algorithm {
        _ if chunk.router.request.reduction.is_none() => chunk.spread(chunk.values[0], 0),
        Algorithm::OneShot => chunk.fold_everywhere(),
        Algorithm::TwoShot | Algorithm::Hub => chunk.fold_once(share.owner),
        Algorithm::Ring => chunk.fold_round(share.owner),
    }
}

struct Chunk<'r, 'a> {
    router: &'r mut Router<'a>,
    sources: SmallVec<[Endpoint; 8]>,
    destinations: SmallVec<[Endpoint; 8]>,
    values: SmallVec<[Value; 8]>,
    bytes: u64,
}

impl Chunk<'_, '_> {
    /// `one-shot`: `(n-1) M` in one hop. Every rank folds all, so it suits small messages.
    fn fold_everywhere(&mut self) {
        let sites: Vec<_> = self.destinations.iter().map(|&to| self.site(to)).collect();
        // Every input is read before the first result overwrites one.
        for (&source, &value) in self.sources.iter().zip(&self.values) {
            let overwritten = sites.len() > 1 && self.destinations.contains(&source);
            if overwritten && self.router.is_direct(source) {
                self.router.snapshot(value);
            }
            for &site in &sites {
                self.router.operand(value, site);
            }
        }
        for (&site, &to) in sites.iter().zip(&self.destinations) {
            let result = self.router.fold(site, &self.values, true);
            self.router.deliver(result, to);
        }
    }

    /// `two-shot`, where every rank owns a share: `2 (n-1)/n M` in two hops.
    ///
    /// `hub`, where one share is the whole message: `M` in two hops when the host folds.
    fn fold_once(&mut self, owner: usize) {
        let site = self.site(self.sources[owner]);
        let result = self.router.fold(site, &self.values, true);
        self.spread(result, owner);
    }

    /// `ring`: `2 (n-1)/n M` in `2 (n-1)` hops, each between neighbours.
    fn fold_round(&mut self, last: usize) {
        let count = self.values.len();
        let position = |hop: usize| (last + 1 + hop) % count;
        let mut value = self.values[position(0)];
        if count == 1 {
            return self.fold_once(0);
        }
        for hop in 1..count {
            let site = self.site(self.sources[position(hop)]);
            let operands = [value, self.values[position(hop)]];
            value = self.router.fold(site, &operands, hop == count - 1);
        }
        for to in self.destinations_from(last) {
            self.router.deliver(value, to);
            // What has been widened would have to be narrowed again.
            if self.router.request.wire.is_none() {
                value = self.router.source(to, 0, self.bytes);
            }
        }
    }

    /// Delivers `value`, which lives on the rank of source `home`, to every destination.
    fn spread(&mut self, value: Value, home: usize) {
        for to in self.destinations_from(home) {
            self.router.deliver(value, to);
        }
    }

    /// The destinations, starting on the rank of source `home`. That spreads the load, and lets a
    /// kernel write its result where its own rank wants it.
    fn destinations_from(&self, home: usize) -> SmallVec<[Endpoint; 8]> {
        let rank_of = |end| self.router.request.rank_of(end);
        let mut destinations = self.destinations.clone();
        let is_home = |&to: &Endpoint| rank_of(to) == rank_of(self.sources[home]);
        let first = destinations.iter().position(is_home).unwrap_or(0);
        destinations.rotate_left(first);
        destinations
    }

    fn site(&self, endpoint: Endpoint) -> Site {
        self.router.site(self.router.request.rank_of(endpoint))
    }
}
