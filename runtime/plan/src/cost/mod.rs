//! The cost model: times a plan on a described machine, and chooses the plan that it likes best.

mod chunks;
mod hardware;
mod peers;
mod prediction;
mod sharing;
mod simulation;
mod work;

pub use self::hardware::{Card, Fabric, Hardware, Host, Resource, Uplink};
pub use self::prediction::{Prediction, simulate};
use crate::{Algorithm, Engine, Machine, Plan, Request, plan};

/// The most arena that a plan may take from one rank.
pub const ARENA_BYTES: u64 = 40 << 20;

/// From this size a transfer takes longer than the extra submits that let it overlap with the
/// user's kernels: 20 µs on PCIe 4.0.
pub const OVERLAP_BYTES: u64 = 256 << 10;

/// What the user has decided.
#[derive(Clone, Copy, Debug, Default)]
pub struct Preferences {
    /// The algorithm to use.
    pub algorithm: Option<Algorithm>,
    /// The engine to use.
    pub engine: Option<Engine>,
    /// The length of a chunk, as far as the arena allows it.
    pub chunk_bytes: Option<u64>,
}

/// The first pass of the plan for `request` that is cheapest on the machine's hardware.
pub fn choose(machine: &Machine, request: &Request, preferences: Preferences) -> Plan {
    use Algorithm::{Hub, OneShot, TwoShot};
    if let Some(network) = machine.network_for(request) {
        let choice = network.choice(machine, request, preferences);
        return plan(machine, request, choice, 0);
    }
    let engines: &[Engine] = match preferences.engine {
        _ if machine.devices().next().is_none() => &[Engine::Host],
        Some(ref engine) => std::slice::from_ref(engine),
        None if machine.exported_only => &[Engine::Device],
        // The engines copy alike, unless the host can reach a buffer.
        None if request.reduction.is_none() && !request.buffers.iter().any(|it| it.host) => {
            &[Engine::Host]
        }
        None => &[Engine::Host, Engine::Device],
    };
    let mut plans = Vec::new();
    for &engine in engines {
        // Ring is never a candidate: for floats it would change the result.
        let algorithms: &[Algorithm] = match (&preferences.algorithm, engine) {
            _ if request.reduction.is_none() => &[Hub],
            (Some(algorithm), _) => std::slice::from_ref(algorithm),
            (None, Engine::Host) => &[Hub],
            // One rank can fold for all where that sends no more over any link.
            (None, Engine::Device) if chunks::stays_on_card(machine, request, engine) => {
                &[OneShot, TwoShot, Hub]
            }
            (None, Engine::Device) => &[OneShot, TwoShot],
        };
        for &algorithm in algorithms {
            let bytes = preferences.chunk_bytes;
            plans.push(chunks::tuned(machine, request, algorithm, engine, bytes));
        }
    }
    if plans.len() == 1 {
        return plans.remove(0);
    }
    let cost_ns = |plan: &Plan| simulate(&machine.hardware, request, plan).cost_ns();
    let priced = plans.into_iter().map(|plan| (cost_ns(&plan), plan));
    let cheapest = priced.min_by(|a, b| a.0.total_cmp(&b.0));
    cheapest.expect("there is always a candidate").1
}
