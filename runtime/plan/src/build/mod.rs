//! The planner: algorithms route each chunk, and the scheduler makes a pipeline of the chunks.

mod algorithms;
mod router;
mod schedule;

use self::router::Router;
use crate::{Choice, Chunk, Machine, Plan, Request};

/// A pass ends with the round that reaches this many steps, which bounds a plan's own memory.
const PASS_STEPS: usize = 8192;

/// Plans the pass of `request` that starts at `first_round`. Round `k` holds the `k`-th chunk of
/// every share of every flow.
pub fn plan(machine: &Machine, request: &Request, choice: Choice, first_round: u64) -> Plan {
    let mut router = Router::new(machine, request, choice);
    let mut shares = algorithms::shares(&router, choice.algorithm);
    let (mut chunks, mut rounds) = (Vec::new(), Vec::new());
    let mut round = first_round;
    let next_round = loop {
        let skipped_bytes = round * choice.chunk_bytes;
        shares.retain(|share| share.bytes.start + skipped_bytes < share.bytes.end);
        if shares.is_empty() {
            break None;
        }
        if router.steps.len().max(chunks.len()) >= PASS_STEPS {
            break Some(round);
        }
        for share in &shares {
            let start = share.bytes.start + skipped_bytes;
            let bytes = start..share.bytes.end.min(start + choice.chunk_bytes);
            router.begin_chunk(chunks.len() as u32);
            algorithms::route(&mut router, choice.algorithm, share, bytes.clone());
            rounds.push((round - first_round) as u32);
            chunks.push(Chunk {
                flow: share.flow,
                bytes,
            });
        }
        round += 1;
    };
    let links = router.links;
    let (steps, slots) = schedule::pipeline(router, &rounds, choice.lead);
    Plan {
        choice,
        steps,
        slots,
        chunks,
        links,
        rounds: round - first_round,
        next_round,
    }
}
