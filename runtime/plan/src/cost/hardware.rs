//! What a plan is timed on: how fast each part of a machine is, and which parts the ranks share.

use crate::Direction;

/// The parts of one host. A byte per nanosecond is a GB/s.
#[derive(Clone, Debug)]
pub struct Hardware {
    /// Its processor and memory.
    pub host: Host,
    /// The card of each rank, or `None` for a CPU rank or one of another host.
    pub cards: Vec<Option<Card>>,
    /// The links that several cards may share.
    pub uplinks: Vec<Uplink>,
    /// Its way to other hosts. A plan with messages needs one.
    pub fabric: Option<Fabric>,
}

/// A processor and its memory.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    /// The threads of the host engine, each with a core.
    pub threads: u32,
    /// Bytes that one of them reads and writes.
    pub thread_bytes_per_ns: f64,
    /// The same, where those bytes are in its caches.
    pub cached_bytes_per_ns: f64,
    /// The size of a call's memory at which half of it comes from the caches.
    pub cache_bytes: f64,
    /// Bytes that all threads and cards together read and write.
    pub memory_bytes_per_ns: f64,
    /// The time to match a call and find its plan.
    pub call_ns: f64,
}

/// A rank's GPU.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    /// The first rank on this card. All of its ranks share its memory and its slot.
    pub first_rank: u32,
    /// Whether it is a software driver, whose work takes the host's cores.
    pub on_host_cores: bool,
    /// The host's time to record and submit one batch of steps.
    pub submit_ns: f64,
    /// From a submit until the host sees that an empty batch is done.
    pub round_trip_ns: f64,
    /// Bytes that its slot carries to or from host memory, in each direction.
    pub bus_bytes_per_ns: f64,
    /// Bytes copied within its memory.
    pub copy_bytes_per_ns: f64,
    /// Bytes that a kernel reads and writes there.
    pub kernel_bytes_per_ns: f64,
    /// The share of the bus's speed at which a kernel reaches host memory.
    pub kernel_bus_share: f64,
    /// How many of the host's cores one kernel of a software driver can keep busy.
    pub kernel_threads: f64,
    /// What a kernel takes beyond its bytes.
    pub dispatch_ns: f64,
    /// The first of [`Hardware::uplinks`] on its way to host memory.
    pub behind: Option<u32>,
}

/// A link between cards and host memory: a switch's, a root complex's, or one between sockets.
#[derive(Clone, Copy, Debug)]
pub struct Uplink {
    /// What it carries in each direction.
    pub bytes_per_ns: f64,
    /// The next one on the way to host memory. That way has no loop.
    pub behind: Option<u32>,
}

/// A host's port on a network whose switches never block.
#[derive(Clone, Copy, Debug)]
pub struct Fabric {
    /// What it carries in each direction.
    pub bytes_per_ns: f64,
    /// How long an empty message is under way.
    pub latency_ns: f64,
    /// The host's time to start a send or a receive.
    pub message_ns: f64,
}

/// Something that steps take turns on, or share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// The executor's thread, while it submits.
    Submits,
    /// The executor's thread, while it folds and copies.
    HostEngine,
    /// The host's cores, which software drivers need too.
    Cores,
    /// The host's memory.
    HostMemory,
    /// The way out to the network.
    Sending,
    /// The way in.
    Receiving,
    /// The queue that this rank shares with the user's work.
    Queue(u32),
    /// The memory of the card whose first rank this is.
    CardMemory(u32),
    /// One direction of that card's own link.
    Slot(u32, Direction),
    /// One direction of one of [`Hardware::uplinks`].
    Uplink(u32, Direction),
}

impl Host {
    /// For what is neither measured nor described: a workstation with eight channels of DDR4. An
    /// estimate.
    pub const TYPICAL: Self = Self {
        threads: 8,
        thread_bytes_per_ns: 24.0,
        cached_bytes_per_ns: 24.0,
        cache_bytes: 16e6,
        memory_bytes_per_ns: 160.0,
        call_ns: 2_000.0,
    };
}

impl Card {
    /// For what is neither measured nor described: clpeak's published figures for an RTX 5060, on
    /// PCIe 4.0.
    pub const TYPICAL: Self = Self {
        first_rank: 0,
        on_host_cores: false,
        submit_ns: 15_000.0,
        round_trip_ns: 42_000.0,
        bus_bytes_per_ns: 13.0,
        copy_bytes_per_ns: 200.0,
        kernel_bytes_per_ns: 400.0,
        kernel_bus_share: 1.0,
        // An estimate, for a chunk of a few MiB.
        kernel_threads: 4.0,
        dispatch_ns: 2_000.0,
        behind: None,
    };

    /// This card with a memory that copies at this speed. A fold does too little arithmetic to be
    /// any slower.
    pub fn copying(self, copy_bytes_per_ns: f64) -> Self {
        Self {
            copy_bytes_per_ns,
            kernel_bytes_per_ns: 2.0 * copy_bytes_per_ns,
            ..self
        }
    }

    /// A software driver with this card's latencies. Its copies are the host's own.
    pub fn in_software(self, host: &Host) -> Self {
        Self {
            on_host_cores: true,
            bus_bytes_per_ns: host.thread_bytes_per_ns / 2.0,
            copy_bytes_per_ns: host.cached_bytes_per_ns / 2.0,
            // As on lavapipe, whose kernels load a word at a time.
            kernel_bytes_per_ns: host.thread_bytes_per_ns / 6.0,
            // It hands each dispatch to its other threads, and waits for them.
            dispatch_ns: self.round_trip_ns,
            ..self
        }
    }
}

impl Hardware {
    /// A host with `cards`, which share no link.
    pub fn new(host: Host, cards: Vec<Option<Card>>) -> Self {
        Self {
            host,
            cards,
            uplinks: Vec::new(),
            fabric: None,
        }
    }

    /// Adds what the cards' buses carry when all copy at once, in the order of the cards. Those
    /// that are then clearly slower than alone are taken to share one uplink.
    pub fn crowded(mut self, together_bytes_per_ns: &[f64]) -> Self {
        let behind = Some(self.uplinks.len() as u32);
        let (mut bytes_per_ns, mut fastest) = (0.0_f64, 0.0_f64);
        for (card, &together) in self.cards.iter_mut().flatten().zip(together_bytes_per_ns) {
            if together < 0.8 * card.bus_bytes_per_ns {
                card.behind = behind;
                bytes_per_ns += together;
                fastest = fastest.max(card.bus_bytes_per_ns);
            }
        }
        if fastest > 0.0 {
            self.uplinks.push(Uplink {
                // Whatever disturbed the copies, it has carried each card's alone.
                bytes_per_ns: bytes_per_ns.max(fastest),
                behind: None,
            });
        }
        self
    }

    pub(super) fn card(&self, rank: u32) -> &Card {
        let card = self.cards[rank as usize].as_ref();
        card.expect("a rank with a device has a card")
    }

    pub(super) fn fabric(&self) -> &Fabric {
        let fabric = self.fabric.as_ref();
        fabric.expect("a plan with messages is timed on a network")
    }

    /// Every resource, in the order of their numbers.
    pub(super) fn resources(&self) -> impl Iterator<Item = Resource> {
        use Direction::{Download, Upload};
        use Resource::*;
        let of_card = |r| [Queue(r), CardMemory(r), Slot(r, Download), Slot(r, Upload)];
        let of_uplink = |index| Direction::ALL.map(|way| Uplink(index, way));
        ([Submits, HostEngine, Cores, HostMemory, Sending, Receiving].into_iter())
            .chain((0..self.cards.len() as u32).flat_map(of_card))
            .chain((0..self.uplinks.len() as u32).flat_map(of_uplink))
    }

    /// The position of `resource` in [`resources`](Self::resources).
    pub(super) fn number(&self, resource: Resource) -> usize {
        let of_card = |rank: u32| 6 + 4 * rank as usize;
        match resource {
            Resource::Submits => 0,
            Resource::HostEngine => 1,
            Resource::Cores => 2,
            Resource::HostMemory => 3,
            Resource::Sending => 4,
            Resource::Receiving => 5,
            Resource::Queue(rank) => of_card(rank),
            Resource::CardMemory(rank) => of_card(rank) + 1,
            Resource::Slot(rank, way) => of_card(rank) + 2 + way as usize,
            Resource::Uplink(index, way) => {
                of_card(self.cards.len() as u32) + 2 * index as usize + way as usize
            }
        }
    }
}
