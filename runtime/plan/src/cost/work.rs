//! What each step asks of the hardware.

use smallvec::SmallVec;

use super::{Card, Hardware, Resource};
use crate::{Access, Action, Direction, Flow, Lane, Place, Plan, Request, SlotKind, Step};

/// The host engine takes a further thread for this many bytes read and written.
const THREAD_BYTES: f64 = (512 << 10) as f64;

/// Something that takes time, and slows down when others need the same resources.
#[derive(Clone, Debug, Default)]
pub(super) struct Work {
    /// How long it takes with the machine to itself.
    pub(super) alone_ns: f64,
    /// The number of each resource that it needs, and how long it would keep all of that busy.
    pub(super) loads: SmallVec<[(usize, f64); 6]>,
}

/// Prices the steps of one plan.
pub(super) struct Prices<'a> {
    hardware: &'a Hardware,
    request: &'a Request,
    plan: &'a Plan,
    /// The share of the user's bytes, and of the slots', that the host's caches do not hold.
    user_miss_share: f64,
    slot_miss_share: f64,
}

impl<'a> Prices<'a> {
    pub(super) fn new(hardware: &'a Hardware, request: &'a Request, plan: &'a Plan) -> Self {
        let touched_bytes = |flow: &Flow| {
            let others = (flow.destinations.iter()).filter(|to| !flow.sources.contains(to));
            (flow.sources.len() + others.count()) as f64 * flow.bytes as f64
        };
        let touched_bytes: f64 = plan.flows(request).map(touched_bytes).sum();
        let slot_bytes: f64 = plan.slots.iter().map(|slot| slot.bytes as f64).sum();
        let miss_share = |bytes: f64| {
            let pressure = (bytes / hardware.host.cache_bytes).powi(2);
            pressure / (1.0 + pressure)
        };
        // The user's bytes come round once a call, and slots every few chunks. A real card reads
        // and writes them in memory.
        let is_real = |card: &Card| !card.on_host_cores;
        Self {
            hardware,
            request,
            plan,
            user_miss_share: miss_share(touched_bytes + slot_bytes),
            slot_miss_share: match hardware.cards.iter().flatten().any(is_real) {
                true => 1.0,
                false => miss_share(slot_bytes),
            },
        }
    }

    /// The executor's part in giving `steps` steps to `lane` at once.
    pub(super) fn submit(&self, lane: Lane, steps: usize) -> Work {
        let ns = match lane.rank() {
            Some(rank) => self.hardware.card(rank).submit_ns,
            None => steps as f64 * self.hardware.fabric().message_ns,
        };
        let mut work = self.on_cores(ns, 1.0);
        self.load(&mut work, Resource::Submits, ns);
        work
    }

    /// Work that would take one core `core_ns`, on up to `threads` of them.
    pub(super) fn on_cores(&self, core_ns: f64, threads: f64) -> Work {
        let cores = f64::from(self.hardware.host.threads);
        let mut work = Work {
            alone_ns: core_ns / threads.clamp(1.0, cores),
            ..Work::default()
        };
        self.load(&mut work, Resource::Cores, core_ns / cores);
        work
    }

    pub(super) fn step(&self, step: &Step) -> Work {
        let accesses = step.action.accesses(self.request.reduction);
        let rank = match step.lane {
            _ if matches!(step.action, Action::Release(_)) => return Work::default(),
            Lane::Host => return self.on_host(&accesses),
            Lane::Send => return self.on_network(Resource::Sending, &accesses),
            Lane::Receive => return self.on_network(Resource::Receiving, &accesses),
            Lane::Device(rank) | Lane::Copy(rank, _) => rank,
        };
        let card = self.hardware.card(rank);
        let is_kernel = matches!(step.action, Action::Reduce(_));
        let mut work = match card.on_host_cores {
            true => self.in_software(card, is_kernel, &accesses),
            false => self.on_card(card, is_kernel, &accesses),
        };
        if is_kernel {
            work.alone_ns += card.dispatch_ns;
        }
        if let Lane::Device(_) = step.lane {
            let alone_ns = work.alone_ns;
            self.load(&mut work, Resource::Queue(rank), alone_ns);
        }
        work
    }

    fn on_host(&self, accesses: &[Access]) -> Work {
        let host = &self.hardware.host;
        let (bytes, uncached) = (total(accesses), self.uncached_bytes(accesses));
        let core_ns =
            uncached / host.thread_bytes_per_ns + (bytes - uncached) / host.cached_bytes_per_ns;
        let mut work = self.on_cores(core_ns, (bytes / THREAD_BYTES).floor());
        let threads_ns = work.alone_ns;
        self.load(&mut work, Resource::HostEngine, threads_ns);
        self.load_memory(&mut work, uncached);
        work
    }

    fn on_network(&self, way: Resource, accesses: &[Access]) -> Work {
        let (mut work, bytes) = (Work::default(), total(accesses));
        self.load(&mut work, way, bytes / self.hardware.fabric().bytes_per_ns);
        self.load_memory(&mut work, bytes);
        work
    }

    /// A software driver copies on its queue's thread, and hands a dispatch to all of its others.
    /// Its bus is the way to the host's memory, and its own memory is the caches.
    fn in_software(&self, card: &Card, is_kernel: bool, accesses: &[Access]) -> Work {
        let (bytes, uncached) = (total(accesses), self.uncached_bytes(accesses));
        let cached_ns = |bytes: f64| bytes / 2.0 / card.copy_bytes_per_ns;
        let stall_ns = (uncached / 2.0 / card.bus_bytes_per_ns - cached_ns(uncached)).max(0.0);
        let mut work = match is_kernel {
            true => self.on_cores(
                bytes / card.kernel_bytes_per_ns + stall_ns,
                card.kernel_threads,
            ),
            false => self.on_cores(cached_ns(bytes) + stall_ns, 1.0),
        };
        self.load_memory(&mut work, uncached);
        work
    }

    fn on_card(&self, card: &Card, is_kernel: bool, accesses: &[Access]) -> Work {
        let mut work = Work::default();
        let (mut local_bytes, mut bus_bytes) = (0.0, [0.0; 2]);
        for access in accesses {
            let bytes = access.bytes as f64;
            let (way, back) = match access.writes {
                true => (Direction::Download, Direction::Upload),
                false => (Direction::Upload, Direction::Download),
            };
            let pool = match access.place {
                Place::Slot(slot) => Some(self.plan.slots[slot as usize].pool),
                Place::User(_) => None,
            };
            match pool.map(|pool| (pool.kind, pool.owner)) {
                None | Some((SlotKind::Scratch | SlotKind::Transit, _)) => local_bytes += bytes,
                Some((SlotKind::Exported, owner)) => match self.hardware.card(owner) {
                    peer if peer.first_rank == card.first_rank => local_bytes += bytes,
                    peer => {
                        bus_bytes[way as usize] += bytes;
                        self.cross(&mut work, peer, back, bytes);
                    }
                },
                Some(_) => {
                    bus_bytes[way as usize] += bytes;
                    self.load_memory(&mut work, bytes);
                }
            }
        }
        for (way, bytes) in Direction::ALL.into_iter().zip(bus_bytes) {
            self.cross(&mut work, card, way, bytes);
        }
        let local_ns = match is_kernel {
            true => local_bytes / card.kernel_bytes_per_ns,
            false => local_bytes / 2.0 / card.copy_bytes_per_ns,
        };
        self.load(&mut work, Resource::CardMemory(card.first_rank), local_ns);
        if is_kernel {
            let bytes_per_ns = card.kernel_bus_share * card.bus_bytes_per_ns;
            work.alone_ns = (work.alone_ns).max(bus_bytes[0].max(bus_bytes[1]) / bytes_per_ns);
        }
        work
    }

    /// Takes `bytes` over every link between `card` and the host.
    fn cross(&self, work: &mut Work, card: &Card, way: Direction, bytes: f64) {
        let slot_ns = bytes / card.bus_bytes_per_ns;
        self.load(work, Resource::Slot(card.first_rank, way), slot_ns);
        let mut next = card.behind;
        while let Some(index) = next {
            let uplink = self.hardware.uplinks[index as usize];
            let uplink_ns = bytes / uplink.bytes_per_ns;
            self.load(work, Resource::Uplink(index, way), uplink_ns);
            next = uplink.behind;
        }
    }

    fn uncached_bytes(&self, accesses: &[Access]) -> f64 {
        let share = |place| match place {
            Place::User(_) => self.user_miss_share,
            Place::Slot(_) => self.slot_miss_share,
        };
        let uncached = |access: &Access| access.bytes as f64 * share(access.place);
        accesses.iter().map(uncached).sum()
    }

    fn load_memory(&self, work: &mut Work, bytes: f64) {
        let memory_ns = bytes / self.hardware.host.memory_bytes_per_ns;
        self.load(work, Resource::HostMemory, memory_ns);
    }

    fn load(&self, work: &mut Work, resource: Resource, mut ns: f64) {
        let number = self.hardware.number(resource);
        if let Some(load) = work.loads.iter_mut().find(|load| load.0 == number) {
            load.1 += ns;
            ns = load.1;
        } else if ns > 0.0 {
            work.loads.push((number, ns));
        }
        work.alone_ns = work.alone_ns.max(ns);
    }
}

fn total(accesses: &[Access]) -> f64 {
    accesses.iter().map(|access| access.bytes as f64).sum()
}
