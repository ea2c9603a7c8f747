//! What a simulation comes to: a time, and what limits it.

use super::sharing::Sharing;
use super::{Hardware, Resource, simulation};
use crate::{Flow, Plan, Request};

/// If nothing is busy for this share of the time, the time goes to waiting.
const BUSY_SHARE: f64 = 0.5;

/// A queue is busy whenever what it drives is, so it is blamed only by this margin.
const QUEUE_MARGIN: f64 = 1.15;

/// How a plan fares on some hardware.
#[derive(Clone, Copy, Debug)]
pub struct Prediction {
    /// From the call until the result is complete on every rank of the host.
    pub time_ns: f64,
    /// The busiest resource, or `None` if latency takes most of the time.
    pub bottleneck: Option<Resource>,
    /// The share of the time for which the busiest resource is fully used.
    pub busy_share: f64,
    /// How long it keeps the busiest of the queues that the user's work shares.
    pub main_queue_ns: f64,
}

/// Times the whole of `request`, if it goes on as `plan`, its first pass, does.
pub fn simulate(hardware: &Hardware, request: &Request, plan: &Plan) -> Prediction {
    let Sharing {
        now_ns, busy_ns, ..
    } = simulation::play(hardware, request, plan);
    let passes = plan.passes(request);
    let time_ns = hardware.host.call_ns + passes * now_ns;

    let busy = |resource| passes * busy_ns[hardware.number(resource)];
    let (submits_ns, engine_ns) = (busy(Resource::Submits), busy(Resource::HostEngine));
    let (mut busiest, mut main_queue_ns) = ((0.0, 0.0, Resource::Submits), 0.0_f64);
    for resource in hardware.resources() {
        let (ns, margin) = match resource {
            // They are one thread, which goes by the name of its larger part.
            Resource::Submits if submits_ns > engine_ns => (submits_ns + engine_ns, 1.0),
            Resource::HostEngine => (submits_ns + engine_ns, 1.0),
            Resource::Queue(_) => {
                main_queue_ns = main_queue_ns.max(busy(resource));
                (busy(resource), QUEUE_MARGIN)
            }
            _ => (busy(resource), 1.0),
        };
        // Among equals the first wins, whatever the rounding.
        if ns / margin > 1.001 * busiest.0 {
            busiest = (ns / margin, ns, resource);
        }
    }
    let busy_share = busiest.1 / time_ns;
    Prediction {
        time_ns,
        bottleneck: (busy_share >= BUSY_SHARE).then_some(busiest.2),
        busy_share,
        main_queue_ns,
    }
}

impl Prediction {
    /// What `auto` goes by. Time on a rank's main queue is also taken from the user's kernels, so it
    /// counts half as much again.
    pub fn cost_ns(&self) -> f64 {
        self.time_ns + 0.5 * self.main_queue_ns
    }
}

impl Plan {
    /// The flows that a first pass has a part in. Its first round has each, in order.
    pub(super) fn flows<'a>(&self, request: &'a Request) -> impl Iterator<Item = &'a Flow> {
        let mut last = None;
        (self.chunks.iter())
            .filter(move |chunk| {
                let is_new = last < Some(chunk.flow);
                last = last.max(Some(chunk.flow));
                is_new
            })
            .map(|chunk| &request.flows[chunk.flow as usize])
    }

    /// How many passes like this first one the request takes.
    fn passes(&self, request: &Request) -> f64 {
        let planned: u64 = self
            .chunks
            .iter()
            .map(|c| c.bytes.end - c.bytes.start)
            .sum();
        let wanted: f64 = self.flows(request).map(|flow| flow.bytes as f64).sum();
        self.next_round.map_or(1.0, |_| wanted / planned as f64)
    }
}
