//! What the planner knows about the ranks: which memory each can reach, and how fast.

use std::fmt;

use crate::{Hardware, Network};

/// How two ranks share memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Link {
    /// One CUDA device's memory, which the other reaches by its address.
    Peer,
    /// Device memory exported by one rank and imported by the other.
    OpaqueFd,
    /// Host pages that both can reach.
    HostImport,
    /// Mapped staging buffers and the host between them.
    Staged,
    /// MPI's messages between two machines.
    Mpi,
    /// Those of the program's own transport.
    Transport,
}

impl Link {
    /// Every link, best first.
    const ALL: [Self; 6] = [
        Self::Peer,
        Self::OpaqueFd,
        Self::HostImport,
        Self::Staged,
        Self::Mpi,
        Self::Transport,
    ];
}

/// A set of links.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Links(u8);

impl Links {
    /// Adds `link`.
    pub fn insert(&mut self, link: Link) {
        self.0 |= 1 << link as u8;
    }

    /// The links in either set.
    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The members, best first.
    pub fn iter(self) -> impl Iterator<Item = Link> {
        let contains = move |link: &Link| self.0 & (1 << *link as u8) != 0;
        Link::ALL.into_iter().filter(contains)
    }
}

impl fmt::Debug for Links {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

/// One rank.
#[derive(Clone, Debug)]
pub struct Node {
    /// `None` for a CPU rank.
    pub device: Option<Device>,
    /// Whether the rank reaches host pages without staging.
    pub reaches_pages: bool,
    /// Whether it also reaches those that processes share.
    pub reaches_shared: bool,
    /// Ranks with the same value can import each other's device memory.
    pub clique: Option<u32>,
    /// Whether its clique is one of CUDA devices with peer access, which may be several cards.
    pub peer: bool,
}

/// The limits of a rank's GPU.
#[derive(Clone, Copy, Debug)]
pub struct Device {
    /// The most operands that one kernel can bind. Below 2 the device folds nothing.
    pub fan_in: u8,
    /// The largest buffer that it can both allocate and bind.
    pub max_slot_bytes: u64,
    /// Whether it has copy queues, and so can have [transit](crate::SlotKind::Transit) slots.
    pub has_copy_queues: bool,
}

/// All ranks, and the host between them.
#[derive(Clone, Debug)]
pub struct Machine {
    /// The ranks, in order.
    pub nodes: Vec<Node>,
    /// Whether data may pass between ranks only in exported device memory.
    pub exported_only: bool,
    /// How fast its parts are. That decides which plan is chosen, and never a result.
    pub hardware: Hardware,
    /// The processes, if there are several. Here the others' ranks look like CPU ranks.
    pub network: Option<Network>,
}

impl Machine {
    /// The best link between two ranks.
    pub fn link(&self, a: u32, b: u32) -> Link {
        if let Some(network) = &self.network
            && let [p, q] = [a, b].map(|rank| network.process_of(rank))
            && p != q
        {
            let [first, second] = [p, q].map(|process| network.peers[process as usize]);
            match first.machine == second.machine {
                false => network.distant_link,
                true if first.card.is_some() && first.card == second.card => Link::OpaqueFd,
                true => self.shared_link(a, b),
            }
        } else if self.same_clique(a, b) {
            self.clique_link(a)
        } else {
            self.host_link(a, b)
        }
    }

    /// The link between two ranks for data that passes through host memory.
    pub(crate) fn host_link(&self, a: u32, b: u32) -> Link {
        if self.node(a).reaches_pages && self.node(b).reaches_pages {
            Link::HostImport
        } else {
            Link::Staged
        }
    }

    /// The same, for ranks of two processes on one machine.
    pub(crate) fn shared_link(&self, a: u32, b: u32) -> Link {
        match self.node(a).reaches_shared && self.node(b).reaches_shared {
            true => Link::HostImport,
            false => Link::Staged,
        }
    }

    /// The link between the ranks in `rank`'s clique.
    pub(crate) fn clique_link(&self, rank: u32) -> Link {
        match self.node(rank).peer {
            true => Link::Peer,
            false => Link::OpaqueFd,
        }
    }

    pub(crate) fn node(&self, rank: u32) -> &Node {
        &self.nodes[rank as usize]
    }

    pub(crate) fn same_clique(&self, a: u32, b: u32) -> bool {
        self.node(a).clique.is_some() && self.node(a).clique == self.node(b).clique
    }

    pub(crate) fn devices(&self) -> impl Iterator<Item = &Device> {
        self.nodes.iter().filter_map(|node| node.device.as_ref())
    }

    /// Three lanes for the host, and three for each rank.
    pub fn lanes(&self) -> usize {
        3 * self.nodes.len() + 3
    }
}
