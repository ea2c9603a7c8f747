//! Sorts the ranks into cliques, whose members reach each other's device memory.
//!
//! A rank is in one at most. A CUDA rank takes the one that joins it to other cards; failing that,
//! the Vulkan ranks on its card; failing that, the other CUDA ranks there.

use std::time::{Duration, Instant};

use allfold_plan::SlotKind;

use super::Devices;
use super::probe::{PROBE_BYTES, carry, failure, prove_loads};
use crate::device::backend::{Device, Peering, Role};
use crate::{Error, Link, Memory, Result};

/// The first rank of a rank's clique, or why it is in none.
pub(super) type Membership = Result<u32, String>;

pub(super) struct Cliques {
    pub(super) peer: Vec<Membership>,
    pub(super) opaque: Vec<Membership>,
}

impl Cliques {
    pub(super) fn prove(devices: &Devices, link: Link, memory: Memory, timeout: Duration) -> Self {
        let none = |why: &str| vec![Err(why.to_owned()); devices.len()];
        let mut peer = match link {
            Link::Peer => prove_peers(devices, false, timeout),
            Link::Auto => prove_peers(devices, memory == Memory::Discrete, timeout),
            _ => none("another link was asked for"),
        };
        if link != Link::OpaqueFd && (link, memory) != (Link::Auto, Memory::Auto) {
            let opaque = none(AS_DISCRETE);
            return Self { peer, opaque };
        }
        let mut opaque = prove_exports(devices, timeout);
        let card = |rank: usize| Some(devices[rank].as_ref()?.peering()?.card());
        for rank in (0..devices.len()).filter(|&rank| card(rank).is_some()) {
            let is_far_peer = |other: usize| peer[other] == peer[rank] && card(other) != card(rank);
            if peer[rank].is_ok() && (0..devices.len()).any(is_far_peer) {
                let mut domains = devices
                    .iter()
                    .flatten()
                    .flat_map(|it| &it.traits().export_domain);
                if domains.any(|[its_card, _driver]| Some(*its_card) == card(rank)) {
                    opaque[rank] = Err("peer access to other cards takes its place".to_owned());
                }
            } else if let Some(joined) = join_vulkan(devices, &opaque, rank, timeout) {
                if joined.is_ok() {
                    peer[rank] = Err("opaque-fd takes its place".to_owned());
                }
                opaque[rank] = joined;
            }
        }
        Self { peer, opaque }
    }

    /// The number of the rank's clique, and whether it is one of peers.
    pub(super) fn of(&self, rank: usize) -> (Option<u32>, bool) {
        let (opaque, peer) = (self.opaque[rank].as_ref(), self.peer[rank].as_ref());
        (opaque.or(peer).ok().copied(), peer.is_ok())
    }
}

const AS_DISCRETE: &str = "memory is treated as discrete";

/// Sends a pattern each way, in a slot of the sender's.
fn exchange(a: &dyn Device, b: &dyn Device, rank: usize, timeout: Duration) -> Result<()> {
    let send = |from: &dyn Device, to: &dyn Device, seed| {
        let exported = from.allocate(PROBE_BYTES, Role::Slot(SlotKind::Exported))?;
        let imported = to.import_from(from, &exported)?;
        carry([(from, &exported), (to, &imported)], seed, timeout)
    };
    send(a, b, 2 * rank).and_then(|()| send(b, a, 2 * rank + 1))
}

/// Gives each rank the number of the first rank with its UUIDs, if memory passes both ways.
fn prove_exports(devices: &Devices, timeout: Duration) -> Vec<Membership> {
    let domain = |rank: usize| match devices[rank].as_deref() {
        Some(device) => Ok((device, device.traits().export_domain.clone()?)),
        None => Err("there is no GPU".to_owned()),
    };
    let clique = |rank: usize| {
        let (device, ids) = domain(rank)?;
        let mut earlier = (0..rank).filter_map(|other| Some((other, domain(other).ok()?)));
        let Some((first, (leader, _))) = earlier.find(|(_, (_, other_ids))| *other_ids == ids)
        else {
            return Ok(rank as u32);
        };
        (exchange(leader, device, rank, timeout).map(|()| first as u32))
            .map_err(|error| failure(rank, Link::OpaqueFd, &error))
    };
    (0..devices.len()).map(clique).collect()
}

/// Tries the clique of the first Vulkan rank on a CUDA rank's card, if there is one.
fn join_vulkan(
    devices: &Devices,
    opaque: &[Membership],
    rank: usize,
    timeout: Duration,
) -> Option<Membership> {
    let device = devices[rank].as_deref()?;
    let peering = device.peering()?;
    let (lender, clique) = devices.iter().zip(opaque).find_map(|(other, clique)| {
        let [card, _driver] = other.as_ref()?.traits().export_domain.clone().ok()?;
        (card == peering.card()).then_some((other.as_ref()?, *clique.as_ref().ok()?))
    })?;
    peering.borrow_slots_from(Some(lender.clone()));
    let proven = exchange(&**lender, device, rank, timeout).map_err(|error| {
        peering.borrow_slots_from(None);
        failure(rank, Link::OpaqueFd, &error)
    });
    Some(proven.map(|()| clique))
}

/// A CUDA rank.
#[derive(Clone, Copy)]
struct Peer<'a> {
    rank: usize,
    device: &'a dyn Device,
    peering: &'a dyn Peering,
}

/// Puts each CUDA rank into the first clique with whose every card memory passes both ways: peer
/// access is not transitive. With `is_discrete`, two ranks on one card are no peers.
fn prove_peers(devices: &Devices, is_discrete: bool, timeout: Duration) -> Vec<Membership> {
    let mut found = vec![Err("there is no CUDA device".to_owned()); devices.len()];
    // One rank for each card of a clique.
    let mut cliques: Vec<Vec<Peer<'_>>> = Vec::new();
    let peers = devices.iter().enumerate().filter_map(|(rank, device)| {
        let device = device.as_deref()?;
        let peering = device.peering()?;
        Some(Peer {
            rank,
            device,
            peering,
        })
    });
    'ranks: for peer in peers {
        let shares_card = |other: &Peer<'_>| other.peering.card() == peer.peering.card();
        let mut refusal = None;
        for clique in &mut cliques {
            let proven = match is_discrete && clique.iter().any(shares_card) {
                true => Err(AS_DISCRETE.to_owned()),
                false => (clique.iter()).try_for_each(|&other| prove_pair(other, peer, timeout)),
            };
            match proven {
                Ok(()) => {
                    let first = clique[0].rank;
                    (found[first], found[peer.rank]) = (Ok(first as u32), Ok(first as u32));
                    if !clique.iter().any(shares_card) {
                        clique.push(peer);
                    }
                    continue 'ranks;
                }
                Err(why) => refusal = refusal.or(Some(why)),
            }
        }
        found[peer.rank] = refusal.map_or(Ok(peer.rank as u32), Err);
        cliques.push(vec![peer]);
    }
    found
}

fn prove_pair<'a>(a: Peer<'a>, b: Peer<'a>, timeout: Duration) -> Result<(), String> {
    let mut opened = Vec::new();
    let mut open = |(from, to): (Peer<'a>, Peer<'a>)| {
        from.peering.open_peer(to.device)?;
        opened.push((from, to));
        Ok(())
    };
    let ways = [(a, b), (b, a)];
    let proven = (ways.into_iter().try_for_each(&mut open))
        .map_err(|error: Error| error.to_string())
        .and_then(|()| {
            // Within a card there is no bus to doubt.
            let is_apart = a.peering.card() != b.peering.card();
            let mut ways = ways.into_iter().filter(|_| is_apart);
            let load =
                |(from, to): (Peer<'_>, Peer<'_>)| prove_loads(from.device, to.device, timeout);
            exchange(a.device, b.device, b.rank, timeout)
                .and_then(|()| ways.try_for_each(load))
                .map_err(|error| failure(b.rank, Link::Peer, &error))
        });
    if proven.is_err() {
        let until = Instant::now() + timeout;
        for (from, to) in opened {
            from.peering.close_peer(to.device, until);
        }
    }
    proven
}
