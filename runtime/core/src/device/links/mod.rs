//! Finds the links between ranks, and says why each pair has the one that it has.

pub(crate) mod across;
mod cliques;
mod losses;
mod probe;

use std::sync::Arc;
use std::time::Duration;

use allfold_plan::{self as plan, Hardware, Machine, Network, Node};

use self::cliques::Cliques;
pub(crate) use self::losses::{Loss, Losses};
pub(crate) use self::probe::{prove_alive, prove_all_alive};
use self::probe::{prove_pages, prove_staging, share_timelines};
use crate::device::backend::{Device, probe_timeout};
use crate::{Error, Link, Memory, Result};

/// The best link between two ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkInfo {
    link: Link,
    reason: String,
}

impl LinkInfo {
    /// The link. Data that the host engine folds passes through host memory even where this is
    /// [`Link::Peer`] or [`Link::OpaqueFd`]; a call's [`Report`](crate::Report) says what it used.
    pub fn link(&self) -> Link {
        self.link
    }

    /// Why the pair has this link and no better one.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

/// The proven links of a group.
#[derive(Clone)]
pub(crate) struct Topology {
    pub(crate) machine: Machine,
    pub(crate) forced: Link,
    /// For each rank, why it reaches no host pages or no shared ones, and why it is in no clique of each kind.
    no_pages: Vec<Option<String>>,
    no_shared: Vec<Option<String>>,
    no_clique: Vec<Option<String>>,
    no_peer: Vec<Option<String>>,
    is_cuda: Vec<bool>,
    pub(crate) losses: Losses,
}

type Devices = [Option<Arc<dyn Device>>];

impl Topology {
    /// The ranks of other processes have no device in `devices`. With the `network` comes why
    /// each rank can't reach shared pages.
    pub(crate) fn prove(
        devices: &Devices,
        hardware: Hardware,
        network: Option<(Network, Vec<Option<String>>)>,
        link: Link,
        memory: Memory,
        timeout: Duration,
    ) -> Result<Self> {
        let peers = |device: &Option<Arc<dyn Device>>| device.iter().any(|d| d.peering().is_some());
        let is_cuda: Vec<_> = devices.iter().map(peers).collect();
        if link == Link::Peer && !is_cuda.contains(&true) {
            return Err(Error::config(
                "the link peer needs CUDA devices, and this group has none",
            ));
        }
        let timeout = probe_timeout(timeout);
        let no_pages = match link {
            Link::Staged => vec![Some("staged was asked for".to_owned()); devices.len()],
            _ => prove_pages(devices, timeout)?,
        };
        let cliques = Cliques::prove(devices, link, memory, timeout);
        share_timelines(devices, &cliques.opaque, timeout);
        // A probe may have failed for want of its device, and no other link cures that.
        prove_all_alive(devices, timeout)?;
        let (network, no_shared) = network.unzip();
        let mut no_shared = no_shared.unwrap_or_else(|| no_pages.clone());
        let mut nodes = Vec::new();
        for (rank, device) in devices.iter().map(Option::as_deref).enumerate() {
            if let (Some(device), Some(_)) = (device, &no_pages[rank]) {
                let blame =
                    |error: Error| error.context(format_args!("rank {rank} can't stage data"));
                prove_staging(device, timeout).map_err(blame)?;
            }
            let (clique, peer) = cliques.of(rank);
            no_shared[rank] = no_shared[rank].take().or(no_pages[rank].clone());
            nodes.push(Node {
                device: device.map(|device| device.traits().limits),
                reaches_pages: no_pages[rank].is_none(),
                reaches_shared: no_shared[rank].is_none(),
                clique,
                peer,
            });
        }
        let topology = Self {
            machine: Machine {
                nodes,
                exported_only: matches!(link, Link::Peer | Link::OpaqueFd),
                hardware,
                network,
            },
            forced: link,
            no_pages,
            no_shared,
            no_clique: cliques.opaque.into_iter().map(Result::err).collect(),
            no_peer: cliques.peer.into_iter().map(Result::err).collect(),
            is_cuda,
            losses: Losses::default(),
        };
        topology.check_forced()?;
        Ok(topology)
    }

    /// The link of a pair, unless only another process knows it.
    pub(crate) fn link(&self, a: u32, b: u32) -> Option<LinkInfo> {
        match self.after_losses() {
            Some(now) => now.describe(a, b),
            None => self.describe(a, b),
        }
    }

    fn describe(&self, a: u32, b: u32) -> Option<LinkInfo> {
        let link = self.machine.link(a, b);
        let are_apart = |it: &Network| it.process_of(a) != it.process_of(b);
        let reason = match link {
            plan::Link::Mpi | plan::Link::Transport => "they are on different machines".to_owned(),
            _ if self.machine.network.as_ref().is_some_and(are_apart) => {
                let lack = |rank: u32| Some((rank, self.no_shared[rank as usize].as_ref()?));
                match (link, lack(a).or(lack(b))) {
                    (plan::Link::OpaqueFd, _) => {
                        "two processes on the same device and driver".to_owned()
                    }
                    (_, None) => "both reach the pages that their processes share".to_owned(),
                    (_, Some((rank, why))) => {
                        format!("no host-import between their processes, as on rank {rank} {why}")
                    }
                }
            }
            _ if !self.own_ranks().contains(&a) => return None,
            _ if self.forced != Link::Auto => "asked for".to_owned(),
            plan::Link::Peer => "each reaches the other's memory".to_owned(),
            plan::Link::OpaqueFd => "same device and driver".to_owned(),
            plan::Link::HostImport => {
                let better = match self.is_cuda[a as usize] && self.is_cuda[b as usize] {
                    true => Link::Peer,
                    false => Link::OpaqueFd,
                };
                let lack = self.lack(better, a, b);
                format!("both reach host pages; no {better}, as {lack}")
            }
            plan::Link::Staged => {
                format!("no host-import, as {}", self.lack(Link::HostImport, a, b))
            }
        };
        let link = Link::from_plan(link);
        Some(LinkInfo { link, reason })
    }

    pub(crate) fn own_ranks(&self) -> std::ops::Range<u32> {
        match &self.machine.network {
            Some(network) => network.ranks_of(network.here),
            None => 0..self.machine.nodes.len() as u32,
        }
    }

    /// Why a pair does not have `link`.
    fn lack(&self, link: Link, a: u32, b: u32) -> String {
        let (reasons, otherwise) = match link {
            Link::HostImport => (&self.no_pages, ""),
            Link::Peer => (&self.no_peer, "each has other peers, which the other lacks"),
            _ => (&self.no_clique, "their devices or drivers differ"),
        };
        let of = |rank: u32| {
            Some(format!(
                "on rank {rank} {}",
                reasons[rank as usize].as_ref()?
            ))
        };
        of(a)
            .or_else(|| of(b))
            .unwrap_or_else(|| otherwise.to_owned())
    }

    /// Links are equivalences, so every pair of this process has one when its first rank has it
    /// with the others.
    fn check_forced(&self) -> Result<()> {
        let (link, ranks) = (self.forced, self.own_ranks());
        let first = ranks.start;
        let lacks = |&rank: &u32| Link::from_plan(self.machine.link(first, rank)) != link;
        match ranks.skip(1).find(lacks).filter(|_| link != Link::Auto) {
            None => Ok(()),
            Some(rank) => Err(Error::config(format_args!(
                "ranks {first} and {rank} have no {link} link: {}",
                self.lack(link, first, rank)
            ))),
        }
    }
}
