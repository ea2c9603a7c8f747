//! How long a plan's chunks are, and how many are under way at once.

use super::{ARENA_BYTES, Card, OVERLAP_BYTES};
use crate::{Algorithm, BIND_ALIGNMENT, Choice, Engine, Machine, Plan, Request, UserBuffer, plan};

/// Work that needs no slot is cut only so that deadlines and aborts are noticed.
const DIRECT_CHUNK_BYTES: u64 = 256 << 20;

/// The largest slot that an arena holds. One dispatch covers as much, whatever the kernel.
const SLOT_BYTES: u64 = 1 << ARENA_BYTES.ilog2();

/// The longest chunk for kernels on a rank that stages. Its slots are of three memory types, and
/// wgpu's allocator keeps the most that each has ever held.
const STAGED_KERNEL_BYTES: u64 = 4 << 20;

/// On a software driver, a chunk of this size stays in the host's caches through its stages.
const CACHED_CHUNK_BYTES: u64 = 1 << 20;

/// The plan with `algorithm` and `engine`, in chunks that suit the link which its data crosses.
pub(super) fn tuned(
    machine: &Machine,
    request: &Request,
    algorithm: Algorithm,
    engine: Engine,
    forced_bytes: Option<u64>,
) -> Plan {
    let longest = request.flows.iter().map(|flow| flow.bytes).max();
    let all_bytes: u64 = request.flows.iter().map(|flow| flow.bytes).sum();
    let slotless = engine == Engine::Host
        && algorithm == Algorithm::Hub
        && request.wire.is_none()
        && request.buffers.iter().all(|buffer| buffer.host);
    let is_on_card = stays_on_card(machine, request, engine);
    // Two-shot has a chunk of each rank's share in every round.
    let shares = match (algorithm, &request.flows[..]) {
        (Algorithm::TwoShot | Algorithm::Ring, [flow]) => flow.sources.len() as u64,
        _ => 1,
    };
    // Every round takes submits on each rank, however slow a link was found to be.
    let ranks = cards(machine, request).count().max(2) as u64;
    let least_bytes = (ranks * OVERLAP_BYTES / 2).min(SLOT_BYTES);
    let best_for = |card: &Card| {
        let bytes_per_ns = match is_on_card {
            true => card.copy_bytes_per_ns,
            false => card.bus_bytes_per_ns,
        };
        // Each round costs a round trip, and filling the pipeline costs a chunk's transfer. So the
        // best length is the geometric mean of a share and a round trip's worth of the link.
        let mean = |bytes: u64| (bytes as f64 * card.round_trip_ns * bytes_per_ns).sqrt() as u64;
        let bytes = longest.unwrap_or(0);
        match card.on_host_cores {
            // Its stages share the cores, so they gain less by overlapping.
            true => (2 * mean(bytes)).clamp(OVERLAP_BYTES, cached_bytes(request, engine)),
            false => mean(bytes / shares).clamp(least_bytes, SLOT_BYTES),
        }
    };
    let wanted_bytes = match forced_bytes {
        Some(bytes) => bytes,
        None if slotless => DIRECT_CHUNK_BYTES,
        None => (cards(machine, request).map(best_for).min()).unwrap_or(CACHED_CHUNK_BYTES),
    };
    let stages = |buffer: &UserBuffer| !machine.node(buffer.rank).reaches_pages;
    let most_bytes = match engine {
        Engine::Device if !is_on_card && request.buffers.iter().any(stages) => STAGED_KERNEL_BYTES,
        _ => u64::MAX,
    };
    let most_bytes = most_bytes.min(request.most_chunk_bytes());
    let chunk_bytes = 1 << wanted_bytes.clamp(BIND_ALIGNMENT, most_bytes).ilog2();
    let runs_ahead = match cards(machine, request).any(|card| !card.on_host_cores) {
        // A real queue idles during the relay unless it already holds the next chunk. But within a
        // card, the arena is better spent on chunks of twice the length.
        true => !is_on_card,
        // A software queue gives its cores to the others, unless all wait for one kernel.
        false => engine == Engine::Device && request.reduction.is_some(),
    };
    let choice = Choice {
        algorithm,
        engine,
        chunk_bytes,
        copy_queues: all_bytes >= OVERLAP_BYTES || longest > Some(chunk_bytes),
        lead: 1 + u32::from(runs_ahead),
    };
    fit_arena(machine, request, choice)
}

/// The card of each rank of `request` that has one. A rank's buffers are neighbours.
fn cards<'a>(machine: &'a Machine, request: &'a Request) -> impl Iterator<Item = &'a Card> {
    let ranks = request.buffers.chunk_by(|a, b| a.rank == b.rank);
    ranks.filter_map(|buffers| machine.hardware.cards[buffers[0].rank as usize].as_ref())
}

/// The longest chunk for a software driver. A plain copy has fewer stages than a fold, and a kernel
/// is too slow to notice the caches.
fn cached_bytes(request: &Request, engine: Engine) -> u64 {
    match (request.reduction, engine) {
        (None, _) => 2 * CACHED_CHUNK_BYTES,
        (_, Engine::Device) => 4 * CACHED_CHUNK_BYTES,
        (_, Engine::Host) => CACHED_CHUNK_BYTES,
    }
}

/// Whether all ranks of `request` share the memory of one real card, and the host has no part in
/// the data.
pub(super) fn stays_on_card(machine: &Machine, request: &Request, engine: Engine) -> bool {
    let card_of = |rank: u32| {
        let card = machine.hardware.cards[rank as usize].filter(|card| !card.on_host_cores);
        card.map(|card| card.first_rank)
    };
    let first = request.buffers.first().map_or(0, |buffer| buffer.rank);
    let stays = |&UserBuffer { rank, host, .. }: &UserBuffer| {
        card_of(rank).is_some_and(|card| Some(card) == card_of(first))
            && (rank == first || machine.same_clique(rank, first))
            && (engine == Engine::Device || (request.reduction.is_none() && !host))
    };
    request.buffers.iter().all(stays)
}

/// Plans with `choice`, halving its chunks until the slots fit the arena and every device.
fn fit_arena(machine: &Machine, request: &Request, mut choice: Choice) -> Plan {
    let max_slot_bytes = machine.devices().map(|device| device.max_slot_bytes).min();
    let has_kernels = choice.engine == Engine::Device || request.wire.is_some();
    if let Some(bytes) = max_slot_bytes.filter(|_| has_kernels) {
        // A kernel may bind the user's buffer itself, where no slot limits the chunk.
        choice.chunk_bytes =
            (choice.chunk_bytes).min(bytes.min(SLOT_BYTES) / Request::widening(request.wire));
    }
    loop {
        let plan = plan(machine, request, choice, 0);
        let fits = plan.arena_bytes() <= ARENA_BYTES
            && (plan.slots.iter()).all(|slot| max_slot_bytes.is_none_or(|max| slot.bytes <= max));
        if fits || choice.chunk_bytes == BIND_ALIGNMENT {
            return plan;
        }
        // Half the chunk takes at least half the arena, so no length in between would fit.
        let excess = plan.arena_bytes().div_ceil(ARENA_BYTES).next_power_of_two();
        choice.chunk_bytes = (choice.chunk_bytes / excess.max(2)).max(BIND_ALIGNMENT);
    }
}
