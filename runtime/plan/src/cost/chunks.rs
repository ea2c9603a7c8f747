//! How long a plan's chunks are, and how many are under way at once.

use super::{ARENA_BYTES, Card, OVERLAP_BYTES};
use crate::{Algorithm, BIND_ALIGNMENT, Choice, Engine, Machine, Plan, Request, plan};

/// Work that needs no slot is cut only so that deadlines and aborts are noticed.
const DIRECT_CHUNK_BYTES: u64 = 256 << 20;

/// The largest slot that an arena holds. One dispatch covers as much, whatever the kernel.
const SLOT_BYTES: u64 = 1 << ARENA_BYTES.ilog2();

/// On a software driver, a chunk of this size stays in the host's caches through its stages.
const CACHED_CHUNK_BYTES: u64 = 1 << 20;

/// The plans with `algorithm` and `engine` that are worth a simulation: one, or two where the arena
/// holds longer chunks only if fewer are under way.
pub(super) fn plans(
    machine: &Machine,
    request: &Request,
    algorithm: Algorithm,
    engine: Engine,
    forced_bytes: Option<u64>,
) -> impl Iterator<Item = Plan> {
    let longest = request.flows.iter().map(|flow| flow.bytes).max();
    let all_bytes: u64 = request.flows.iter().map(|flow| flow.bytes).sum();
    let slotless = engine == Engine::Host
        && algorithm == Algorithm::Hub
        && request.buffers.iter().all(|buffer| buffer.host);
    let wanted_bytes = match forced_bytes {
        Some(bytes) => bytes,
        None if slotless => DIRECT_CHUNK_BYTES,
        None => best_bytes(machine, request, engine, longest.unwrap_or(0)),
    };
    let chunk_bytes = 1 << wanted_bytes.max(BIND_ALIGNMENT).ilog2();
    // A real queue idles during the relay unless it already holds the next chunk. A software one
    // gives its cores to the others, unless all wait for one kernel.
    let is_real = cards(machine, request).any(|card| !card.on_host_cores);
    let has_kernels = engine == Engine::Device && request.reduction.is_some();
    let choice = Choice {
        algorithm,
        engine,
        chunk_bytes,
        copy_queues: all_bytes >= OVERLAP_BYTES || longest > Some(chunk_bytes),
        lead: if is_real || has_kernels { 2 } else { 1 },
    };
    let deep = fit_arena(machine, request, choice);
    let is_cramped = is_real && forced_bytes.is_none() && deep.choice.chunk_bytes < chunk_bytes;
    let shallow = is_cramped.then(|| fit_arena(machine, request, Choice { lead: 1, ..choice }));
    [deep].into_iter().chain(shallow)
}

/// The card of each rank of `request` that has one. A rank's buffers are neighbours.
fn cards<'a>(machine: &'a Machine, request: &'a Request) -> impl Iterator<Item = &'a Card> {
    let ranks = request.buffers.chunk_by(|a, b| a.rank == b.rank);
    ranks.filter_map(|buffers| machine.hardware.cards[buffers[0].rank as usize].as_ref())
}

/// Each chunk costs a round trip, and filling the pipeline costs a chunk's transfer, so the best
/// size is the geometric mean of the message and a round trip's worth of the link that it crosses.
fn best_bytes(machine: &Machine, request: &Request, engine: Engine, message_bytes: u64) -> u64 {
    let stays_on_card = stays_on_card(machine, request, engine);
    let best_for = |card: &Card| {
        let bytes_per_ns = match stays_on_card {
            true => card.copy_bytes_per_ns,
            false => card.bus_bytes_per_ns,
        };
        let bytes = (message_bytes as f64 * card.round_trip_ns * bytes_per_ns).sqrt() as u64;
        // A plain copy has fewer stages, and a software kernel is too slow to notice the caches.
        let most_bytes = match (card.on_host_cores, request.reduction, engine) {
            (false, ..) => SLOT_BYTES,
            (true, None, _) => 2 * CACHED_CHUNK_BYTES,
            (true, _, Engine::Device) => 4 * CACHED_CHUNK_BYTES,
            (true, _, Engine::Host) => CACHED_CHUNK_BYTES,
        };
        bytes.clamp(OVERLAP_BYTES, most_bytes).next_power_of_two()
    };
    (cards(machine, request).map(best_for).min()).unwrap_or(CACHED_CHUNK_BYTES)
}

/// Whether all ranks of `request` share one card's memory, and the host has no part in the data.
fn stays_on_card(machine: &Machine, request: &Request, engine: Engine) -> bool {
    let card_of = |rank: u32| machine.hardware.cards[rank as usize].map(|card| card.first_rank);
    let is_near = |a: u32, b: u32| a == b || (machine.same_clique(a, b) && card_of(a) == card_of(b));
    let has_host = engine == Engine::Host
        && (request.reduction.is_some() || request.buffers.iter().any(|buffer| buffer.host));
    !has_host && (request.buffers.windows(2)).all(|pair| is_near(pair[0].rank, pair[1].rank))
}

/// Plans with `choice`, halving its chunks until the slots fit the arena and every device.
fn fit_arena(machine: &Machine, request: &Request, mut choice: Choice) -> Plan {
    let max_slot_bytes = machine.devices().map(|device| device.max_slot_bytes).min();
    if let (Engine::Device, Some(bytes)) = (choice.engine, max_slot_bytes) {
        // A kernel may bind the user's buffer itself, where no slot limits the chunk.
        choice.chunk_bytes = choice.chunk_bytes.min(bytes).min(SLOT_BYTES);
    }
    loop {
        let plan = plan(machine, request, choice, 0);
        let fits = plan.arena_bytes() <= ARENA_BYTES
            && (plan.slots.iter()).all(|slot| max_slot_bytes.is_none_or(|max| slot.bytes <= max));
        if fits || choice.chunk_bytes == BIND_ALIGNMENT {
            return plan;
        }
        choice.chunk_bytes /= 2;
    }
}
