//! The plans of several processes: each is right by itself, and together they fit.

use std::collections::{HashMap, VecDeque};

use super::planner::collectives;
use super::*;

pub(super) const LAYOUTS: [&[u32]; 9] = [
    &[1, 1],
    &[2, 2],
    &[1, 2],
    &[3, 2],
    &[1, 1, 1],
    &[3, 1, 2],
    &[1, 3, 3],
    &[5, 1, 4, 3],
    &[1; 7],
];

/// Where the processes of a job are.
#[derive(Clone, Copy, Debug)]
enum Spread {
    /// So many on each machine, in order.
    Machines(u32),
    /// On two machines in turn.
    Alternating,
    /// On one machine, with the same kind of ranks.
    Alike,
}

const SPREADS: [Spread; 5] = {
    use Spread::*;
    [Machines(1), Machines(2), Machines(8), Alternating, Alike]
};

/// What each process knows, when each has a machine to itself.
pub(super) fn job(layout: &[u32], kind: usize) -> Vec<Machine> {
    spread_job(layout, kind, Spread::Machines(1))
}

/// The processes take the kinds of machine in turn, from number `kind` on.
fn spread_job(layout: &[u32], kind: usize, spread: Spread) -> Vec<Machine> {
    let ends = (0..=layout.len()).map(|process| layout[..process].iter().sum());
    let starts: std::sync::Arc<[u32]> = ends.collect();
    let own = |process: u32| {
        let mut kinds = machines(starts[layout.len()] as usize);
        let step = usize::from(!matches!(spread, Spread::Alike));
        kinds.swap_remove((kind + step * process as usize) % kinds.len())
    };
    let peer = |process: u32| crate::Process {
        machine: match spread {
            Spread::Machines(each) => process / each,
            Spread::Alternating => process % 2,
            Spread::Alike => 0,
        },
        has_devices: own(process).devices().next().is_some(),
        card: own(process).exported_only.then_some(0),
    };
    let process = |here: u32| {
        let mut machine = own(here);
        let network = Network {
            starts: starts.clone(),
            peers: (0..layout.len() as u32).map(peer).collect(),
            distant_link: Link::Mpi,
            here,
            max_slot_bytes: 128 << 20,
        };
        for (rank, node) in (0..).zip(&mut machine.nodes) {
            if !network.is_here(rank) {
                *node = cpu();
            }
        }
        machine.network = Some(network);
        machine
    };
    (0..layout.len() as u32).map(process).collect()
}

/// Each process's passes, proven one by one.
fn plans(job: &[Machine], calls: &[Call], preferences: Preferences) -> Vec<Vec<Plan>> {
    let passes = |machine: &Machine| {
        let request = request(machine, calls);
        let first = choose(machine, &request, preferences);
        let verdict = verify_passes(machine, &request, first.choice);
        assert_eq!(verdict, Ok(()), "{calls:?} {preferences:?} on {machine:?}");
        let next = |last: &Plan| Some(plan(machine, &request, last.choice, last.next_round?));
        std::iter::successors(Some(first), next).collect()
    };
    job.iter().map(passes).collect()
}

/// A process that issues its steps strictly in order, and drains each pass before the next.
struct Process<'a> {
    passes: &'a [Plan],
    /// For each step that is issued, whether it is complete.
    done: Vec<bool>,
}

impl Process<'_> {
    fn next_step(&mut self) -> Option<(&Plan, usize)> {
        let pass = self.passes.first()?;
        let Some(step) = pass.steps.get(self.done.len()) else {
            self.done.iter().all(|&done| done).then_some(())?;
            (self.passes, self.done) = (&self.passes[1..], Vec::new());
            return self.next_step();
        };
        // A lane's tickets are reached in order.
        let is_reached = |&id: &u32| {
            let lane = pass.steps[id as usize].lane;
            (0..=id as usize).all(|id| self.done[id] || pass.steps[id].lane != lane)
        };
        step.after.iter().all(is_reached).then_some(())?;
        self.done.push(step.action.message().is_none());
        Some((pass, self.done.len() - 1))
    }
}

/// Runs the job on a network that buffers nothing, and returns the bytes that each process sent.
/// A loan's send completes only with its release.
fn run(plans: &[Vec<Plan>]) -> Result<Vec<u64>, String> {
    let mut processes = Vec::from_iter(plans.iter().map(|passes| Process {
        passes,
        done: Vec::new(),
    }));
    let mut sent = vec![0; plans.len()];
    let mut posted = HashMap::<[usize; 2], [VecDeque<_>; 2]>::new();
    // For each receiver's slot, the send that lent it.
    let mut loans = HashMap::new();
    let mut has_moved = true;
    while std::mem::take(&mut has_moved) {
        for here in 0..processes.len() {
            while let Some((pass, id)) = processes[here].next_step() {
                has_moved = true;
                let step = &pass.steps[id];
                let (message, pair, side) = match &step.action {
                    Action::Send(message) => (message, [here, message.process as usize], 0),
                    Action::Receive(message) => (message, [message.process as usize, here], 1),
                    Action::Release(message) => {
                        let lent = loans.remove(&(here, message.place));
                        let send: usize = lent.ok_or("a release has no loan")?;
                        let lender = message.process as usize;
                        processes[lender].done[send] = true;
                        continue;
                    }
                    _ => continue,
                };
                let chunk = pass.chunks[step.chunk as usize].clone();
                let sides = posted.entry(pair).or_default();
                sides[side].push_back((
                    id,
                    (chunk, message.subtree, message.bytes, message.is_lent),
                    message.place,
                ));
                if sides.iter().all(|side| !side.is_empty()) {
                    let [send, receive] = sides.each_mut().map(|side| side.pop_front().unwrap());
                    if send.1 != receive.1 {
                        return Err(format!("{pair:?}: {send:?} meets {receive:?}"));
                    }
                    sent[pair[0]] += send.1.2;
                    match send.1.3 {
                        true => drop(loans.insert((pair[1], receive.2), send.0)),
                        false => processes[pair[0]].done[send.0] = true,
                    }
                    processes[pair[1]].done[receive.0] = true;
                }
            }
        }
    }
    match processes.iter().position(|p| !p.passes.is_empty()) {
        Some(stuck) => Err(format!("process {stuck} never ends")),
        None => Ok(sent),
    }
}

fn all_reduces(ranks: usize, elements: u64) -> Vec<Call> {
    let call = |rank| Call {
        overlap_bytes: (rank % 3 != 1).then_some(0),
        ..call(Collective::AllReduce, Some(elements), Some(elements))
    };
    (0..ranks).map(call).collect()
}

fn forced(choice: Choice) -> Preferences {
    Preferences {
        algorithm: Some(choice.algorithm),
        engine: Some(choice.engine),
        chunk_bytes: Some(choice.chunk_bytes),
    }
}

/// Every layout with every spread, and the kinds of machine in turn.
fn jobs() -> impl Iterator<Item = (Vec<Machine>, String)> {
    let cases = (0..).zip(LAYOUTS).flat_map(|(number, layout)| {
        (0..10).map(move |case| match SPREADS[case % 5] {
            Spread::Alike => (layout, 2 + case / 5, Spread::Alike),
            spread => (layout, number + case + case / 5, spread),
        })
    });
    cases.map(|case| (spread_job(case.0, case.1, case.2), format!("{case:?}")))
}

#[test]
fn every_collective_verifies_and_ends_across_unlike_processes() {
    for (job, what) in jobs() {
        let ranks = job[0].nodes.len();
        let all_reduces = [3, 9001].map(|elements| all_reduces(ranks, elements));
        // The same calls, with flows that are long enough to be lent.
        let longer = collectives(ranks)
            .into_iter()
            .map(|calls| Vec::from_iter(calls.into_iter().map(lengthened)));
        let short = collectives(ranks).into_iter().chain(all_reduces);
        let cases = (short.map(|calls| (calls, 256))).chain(longer.map(|calls| (calls, 16 << 10)));
        for (calls, chunk_bytes) in cases {
            for choice in choices(chunk_bytes) {
                let outcome = run(&plans(&job, &calls, forced(choice)));
                assert!(outcome.is_ok(), "{outcome:?} {what} {choice:?} {calls:?}");
            }
        }
    }
}

#[test]
fn every_collective_verifies_and_ends_with_a_wire_and_weights() {
    for (job, what) in jobs().step_by(3) {
        let ranks = job[0].nodes.len();
        for calls in collectives(ranks)
            .into_iter()
            .chain([all_reduces(ranks, 701)])
        {
            let longer = Vec::from_iter(calls.iter().cloned().map(lengthened));
            for (calls, chunk_bytes) in [(calls, 256), (longer, 16 << 10)] {
                for choice in choices(chunk_bytes) {
                    let outcome = run(&plans(&job, &narrowed(&calls), forced(choice)));
                    assert!(outcome.is_ok(), "{outcome:?} {what} {choice:?} {calls:?}");
                }
            }
        }
    }
}

#[test]
fn a_wire_halves_what_processes_of_one_rank_send() {
    let narrow = narrowed(&all_reduces(4, 1 << 20));
    let wide = Vec::from_iter(narrow.iter().map(|call| Call {
        wire: None,
        ..call.clone()
    }));
    for kind in 0..5 {
        let sent = |calls| run(&plans(&job(&[1; 4], kind), calls, Preferences::default()));
        assert_eq!(sent(&narrow), Ok(vec![3 << 20; 4]));
        assert_eq!(sent(&wide), Ok(vec![6 << 20; 4]));
    }
}

fn lengthened(mut call: Call) -> Call {
    const FACTOR: u64 = 37;
    let mut lengths = Vec::from_iter(call.input.iter_mut().chain(&mut call.output));
    if let Detail::Counts { send, receive } = &mut call.detail {
        lengths.extend(send.iter_mut().chain(receive));
    }
    lengths.into_iter().for_each(|length| *length *= FACTOR);
    call.overlap_bytes = call.overlap_bytes.map(|bytes| bytes * FACTOR as i64);
    call
}

#[test]
fn a_partial_result_and_the_result_cross_the_network_once_for_each_machine() {
    let job = spread_job(&[1; 8], 3, Spread::Machines(4));
    for elements in [1000, 1 << 20] {
        let mut crossed_bytes = 0;
        for (here, passes) in (0..).zip(plans(
            &job,
            &all_reduces(8, elements),
            Preferences::default(),
        )) {
            for step in passes.iter().flat_map(|pass| &pass.steps) {
                if let Action::Send(message) = step.action {
                    crossed_bytes += message.bytes * u64::from(message.process / 4 != here / 4);
                }
            }
        }
        assert_eq!(crossed_bytes, elements * (4 + 2));
    }
}

#[test]
fn passes_end_at_the_same_round_in_every_process() {
    let job = job(&[3, 1], 0);
    for choice in choices(256).step_by(2) {
        let plans = plans(&job, &all_reduces(4, 120_000), forced(choice));
        assert!(plans.iter().all(|passes| passes.len() > 1), "{choice:?}");
        assert_eq!(run(&plans).err(), None, "{choice:?}");
    }
}

#[test]
fn the_check_notices_messages_out_of_order_and_a_deadlock() {
    let (job, calls) = (job(&[1, 1], 3), all_reduces(2, 5000));
    let right = plans(&job, &calls, forced(choices(256).next().unwrap()));
    let on = |lane, plan: &Plan| {
        Vec::from_iter((0..plan.steps.len()).filter(|&id| plan.steps[id].lane == lane))
    };

    let mut swapped = right.clone();
    let sends = on(Lane::Send, &swapped[0][0]);
    swapped[0][0].steps[sends[0]].chunk = 1;
    assert!(run(&swapped).unwrap_err().contains("meets"));

    let mut waiting = right;
    for passes in &mut waiting {
        let [send, receive] = [Lane::Send, Lane::Receive].map(|lane| on(lane, &passes[0])[0]);
        let steps = &mut passes[0].steps;
        if send < receive {
            steps.swap(send, receive);
        }
        steps[send.max(receive)]
            .after
            .push(send.min(receive) as u32);
    }
    assert!(run(&waiting).unwrap_err().contains("never ends"));
}

#[test]
fn a_process_sends_one_partial_result_for_each_whole_subtree() {
    let one_shot = forced(choices(256).next().unwrap());
    let sent = |layout: &[u32]| {
        let calls = all_reduces(layout.iter().sum::<u32>() as usize, 1000);
        run(&plans(&job(layout, 0), &calls, one_shot)).unwrap()
    };
    // An f16 takes two bytes, and its partial result four.
    assert_eq!(sent(&[4, 4]), [4000, 4000]);
    assert_eq!(sent(&[3, 2]), [4000 + 2000, 2000 + 2000]);
}

#[test]
fn the_root_of_a_large_broadcast_sends_it_once() {
    let part = |rank: usize| Call {
        root: Some(0),
        ..match rank {
            0 => call(Collective::Broadcast, Some(3 << 20), None),
            _ => call(Collective::Broadcast, None, Some(3 << 20)),
        }
    };
    let calls = Vec::from_iter((0..4).map(part));
    let sent = run(&plans(&job(&[1; 4], 0), &calls, Preferences::default()));
    assert_eq!(sent, Ok(vec![6 << 20, 4 << 20, 4 << 20, 4 << 20]));
}

#[test]
fn the_arena_is_bounded_across_processes() {
    // In the last layout every message but the result is a partial result.
    let layouts = LAYOUTS.into_iter().chain([&[2; 3][..]]);
    for (layout, kind) in layouts.flat_map(|l| (0..5).map(move |kind| (l, kind))) {
        for machine in spread_job(layout, kind, SPREADS[(kind + layout.len()) % 5]) {
            let mut request = request(&machine, &all_reduces(machine.nodes.len(), 1 << 33));
            // The partial results of bf16 have a second plane.
            let types = [DType::F16, DType::Bf16, DType::F32].map(|dtype| (dtype, None));
            for (dtype, wire) in types.into_iter().chain([(DType::Bf16, Some(DType::Bf16))]) {
                (request.reduction.as_mut().unwrap().dtype, request.wire) = (dtype, wire);
                for choice in choices(1 << 30) {
                    let plan = choose(&machine, &request, forced(choice));
                    let what = format!("{layout:?} {dtype} {choice:?}");
                    assert!(plan.arena_bytes() <= ARENA_BYTES, "{what}");
                    assert!(plan.steps.len() < 40_000, "{what}");
                }
            }
        }
    }
}
