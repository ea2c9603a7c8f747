//! Every plan is proved, stays within the arena, and uses the links and lanes that it should.

use std::collections::BTreeSet;

use super::*;

/// Every collective over `n` ranks, with uneven and empty parts, in place on odd ranks.
pub(super) fn collectives(n: usize) -> Vec<Vec<Call>> {
    use Collective::*;
    let root = n / 2;
    let part = |rank: usize| [300, 0, 129, 1][rank % 4];
    let before = |rank: usize| (0..rank).map(part).sum::<u64>();
    let count = |from: usize, to: usize| part(from + 3 * to);
    let each = |make: &dyn Fn(usize) -> Call| (0..n).map(make).collect::<Vec<_>>();
    let shaped = |collective, rank: usize, input: Option<u64>, output: Option<u64>, after: i64| {
        let shares = input.min(output).is_some_and(|elements| elements > 0);
        Call {
            root: matches!(collective, Reduce | Broadcast | Gather | Scatter)
                .then_some(root as u32),
            overlap_bytes: (rank % 2 == 1 && shares).then_some(2 * after),
            ..call(collective, input, output)
        }
    };
    let at_root = |rank, elements| (rank == root).then_some(elements);
    let (whole, start) = (before(n), |rank| before(rank) as i64);
    vec![
        each(&|r| shaped(Reduce, r, Some(700), at_root(r, 700), 0)),
        each(&|r| shaped(Broadcast, r, at_root(r, 700), (r != root).then_some(700), 0)),
        each(&|r| shaped(AllGather, r, Some(part(r)), Some(whole), start(r))),
        each(&|r| shaped(Gather, r, Some(part(r)), at_root(r, whole), start(r))),
        each(&|r| shaped(ReduceScatter, r, Some(whole), Some(part(r)), -start(r))),
        each(&|r| shaped(Scatter, r, at_root(r, whole), Some(part(r)), -start(r))),
        each(&|r| all_to_all(n, r, count)),
    ]
}

fn all_to_all(n: usize, rank: usize, count: impl Fn(usize, usize) -> u64) -> Call {
    let send: Vec<u64> = (0..n).map(|peer| count(rank, peer)).collect();
    let receive: Vec<u64> = (0..n).map(|peer| count(peer, rank)).collect();
    let (input, output) = (send.iter().sum(), receive.iter().sum());
    Call {
        detail: Detail::Counts { send, receive },
        ..call(Collective::AllToAll, Some(input), Some(output))
    }
}

#[test]
fn all_reduce_verifies_for_1_to_17_ranks() {
    for machine in (1..=17).flat_map(machines) {
        for (elements, in_place) in [(0, true), (3, false), (2501, true), (2501, false)] {
            let request = all_reduce(&machine, elements, in_place);
            for choice in choices(256) {
                let verdict = verify_passes(&machine, &request, choice);
                assert_eq!(verdict, Ok(()), "{choice:?} on {machine:?}");
            }
        }
    }
}

#[test]
fn every_other_collective_verifies_for_1_to_17_ranks() {
    for machine in (1..=17).flat_map(machines) {
        for calls in collectives(machine.nodes.len()) {
            let request = request(&machine, &calls);
            for choice in choices(256) {
                let verdict = verify_passes(&machine, &request, choice);
                assert_eq!(verdict, Ok(()), "{:?} {choice:?} on {machine:?}", calls[0]);
            }
        }
    }
}

#[test]
fn every_collective_verifies_with_a_wire_and_weights() {
    for machine in [1, 2, 3, 5, 9].into_iter().flat_map(machines) {
        let ranks = machine.nodes.len();
        let all_reduce = |overlap_bytes| Call {
            overlap_bytes,
            ..call(Collective::AllReduce, Some(2501), Some(2501))
        };
        let all_reduces = [None, Some(0)].map(|overlap| vec![all_reduce(overlap); ranks]);
        for calls in collectives(ranks).into_iter().chain(all_reduces) {
            let mut request = request(&machine, &narrowed(&calls));
            request.inexact_ranks = vec![2];
            for choice in choices(256) {
                let verdict = verify_passes(&machine, &request, choice);
                assert_eq!(verdict, Ok(()), "{:?} {choice:?} on {machine:?}", calls[0]);
            }
        }
    }
}

#[test]
fn a_wire_halves_the_bytes_over_the_bus_and_leaves_them_to_the_copy_queues() {
    let (machine, elements) = (machine(2, &[gpu(true, None, 8)]), 1 << 24);
    let calls = vec![call(Collective::AllReduce, Some(elements), Some(elements)); 2];
    let mut request = request(&machine, &narrowed(&calls));
    request.buffers.iter_mut().for_each(|b| b.host = false);
    let plan = choose(&machine, &request, Preferences::default());
    let mut bus_bytes = 0;
    for step in plan.steps.iter().filter(|step| step.lane.rank() == Some(0)) {
        for access in step.action.accesses(request.reduction) {
            if matches!(access.place, Place::Slot(it) if plan.slots[it as usize].pool.kind != SlotKind::Transit)
            {
                assert!(matches!(step.lane, Lane::Copy(..)), "{step:?}");
                bus_bytes += access.bytes;
            }
        }
    }
    assert_eq!(bus_bytes, 2 * elements * DType::F16.bytes());
    assert!(plan.arena_bytes() <= ARENA_BYTES);
}

#[test]
fn send_and_receive_verify_for_1_to_17_ranks() {
    let pairs = |n: u32| (0..n).flat_map(move |from| (0..n).map(move |to| [from, to]));
    for machine in (1..=17).flat_map(machines) {
        for pair in pairs(machine.nodes.len() as u32) {
            let elements = [700, 1, 129, 0][(pair[0] + 3 * pair[1]) as usize % 4];
            let send = call(Collective::Transfer, Some(elements), None);
            let receive = call(Collective::Transfer, None, Some(elements));
            let request = request_of(&machine, &[send, receive], &pair);
            let bytes: u64 = request.flows.iter().map(|flow| flow.bytes).sum();
            assert_eq!(bytes, 2 * elements);
            for choice in choices(256) {
                let verdict = verify_passes(&machine, &request, choice);
                assert_eq!(verdict, Ok(()), "{pair:?} {choice:?} on {machine:?}");
            }
        }
    }
}

#[test]
fn s8_all_to_all_of_88_gb_over_16_ranks_verifies() {
    let machine = machine(16, &[gpu(true, None, 8)]);
    let calls: Vec<_> = (0..16)
        .map(|rank| Call {
            dtype: Some(DType::F32),
            ..all_to_all(16, rank, |_, _| 500_000 * 172)
        })
        .collect();
    let request = request(&machine, &calls);
    let past_4_gib = |flow: &Flow| flow.destinations[0].offset_bytes > 1 << 32;
    assert!(request.flows.iter().any(past_4_gib));
    let plan = choose(&machine, &request, Preferences::default());
    assert!(plan.next_round.is_some() && plan.arena_bytes() <= ARENA_BYTES);
    assert_eq!(verify_passes(&machine, &request, plan.choice), Ok(()));
}

#[test]
fn arena_and_steps_are_bounded_at_any_size() {
    for machine in [2, 8].into_iter().flat_map(machines) {
        let request = all_reduce(&machine, 1 << 39, true);
        for choice in choices(256) {
            let preferences = Preferences {
                algorithm: Some(choice.algorithm),
                engine: Some(choice.engine),
                chunk_bytes: None,
            };
            let plan = choose(&machine, &request, preferences);
            assert!(plan.arena_bytes() <= ARENA_BYTES, "{choice:?}");
            assert!(plan.steps.len() < 10_000, "{choice:?}");
            assert!(plan.choice.chunk_bytes >= 64 << 10, "{:?}", plan.choice);
        }
    }
}

#[test]
fn a_plan_uses_only_the_memory_of_its_link() {
    use SlotKind::*;
    let expected: [(Link, &[SlotKind]); 3] = [
        (Link::HostImport, &[Scratch, Pages, SharedPages]),
        (Link::Staged, &[Scratch, Download, Upload]),
        (Link::OpaqueFd, &[Scratch, Exported]),
    ];
    for (machine, (link, kinds)) in machines(5).iter().zip(expected) {
        let request = all_reduce(machine, 5000, true);
        for choice in choices(1024) {
            let plan = plan(machine, &request, choice, 0);
            assert_eq!(plan.links.iter().collect::<Vec<_>>(), [link], "{choice:?}");
            let uses_link = |slot: &Slot| kinds[1..].contains(&slot.pool.kind);
            assert!(plan.slots.iter().any(uses_link), "{choice:?}");
            if choice.engine == Engine::Device {
                assert!(
                    plan.slots
                        .iter()
                        .all(|slot| kinds.contains(&slot.pool.kind))
                );
            }
        }
    }
}

#[test]
fn a_rank_that_stages_leaves_the_others_their_link() {
    let (fast, slow) = (gpu(true, None, 8), gpu(false, None, 8));
    let machine = machine(3, &[slow, fast.clone(), fast]);
    let request = all_reduce(&machine, 5000, true);
    for choice in choices(1024) {
        let plan = plan(&machine, &request, choice, 0);
        let stages = |slot: &&Slot| matches!(slot.pool.kind, SlotKind::Download | SlotKind::Upload);
        let owners = plan.slots.iter().filter(stages).map(|slot| slot.pool.owner);
        assert_eq!(BTreeSet::from_iter(owners), [0].into(), "{choice:?}");
    }
}

#[test]
fn inexact_ranks_fold_on_the_host() {
    let machine = machine(2, &[gpu(true, None, 8)]);
    let mut request = all_reduce(&machine, 5000, true);
    request.inexact_ranks = vec![0, 1];
    for choice in choices(1024) {
        let plan = plan(&machine, &request, choice, 0);
        assert!(plan.folds().all(|(lane, _)| lane == Lane::Host));
        assert_eq!(verify(&machine, &request, &plan), Ok(()));
    }
}

#[test]
fn auto_folds_where_the_data_is() {
    let chosen = |machine: &Machine, host, elements| {
        let mut request = all_reduce(machine, elements, true);
        request.buffers.iter_mut().for_each(|b| b.host = host);
        let choice = choose(machine, &request, Preferences::default()).choice;
        (choice.engine, choice.algorithm)
    };
    let one_card = machine(4, &[gpu(true, Some(0), 8)]);
    assert_eq!(chosen(&one_card, false, 1 << 25).0, Engine::Device);
    let software = in_software(&one_card);
    for (host, elements) in [(true, 1), (true, 1 << 25), (false, 1), (false, 1 << 25)] {
        assert_eq!(
            chosen(&software, host, elements),
            (Engine::Host, Algorithm::Hub)
        );
    }
}

#[test]
fn a_large_message_crosses_the_bus_on_copy_queues_and_a_small_one_does_not() {
    let machine = machine(2, &[gpu(true, None, 8)]);
    let lanes = |elements| {
        let mut request = all_reduce(&machine, elements, true);
        request.buffers.iter_mut().for_each(|b| b.host = false);
        let mut steps = choose(&machine, &request, Preferences::default()).steps;
        steps.retain(|step| matches!(step.action, Action::Copy { .. }));
        Vec::from_iter(steps.iter().map(|step| step.lane))
    };
    let large = lanes(1 << 25);
    assert!(large.iter().all(|lane| matches!(lane, Lane::Copy(..))));
    for (rank, direction) in (0..2).flat_map(|rank| Direction::ALL.map(|way| (rank, way))) {
        assert!(large.contains(&Lane::Copy(rank, direction)));
    }
    let small = lanes(1 << 10);
    assert!(!small.is_empty() && small.iter().all(|lane| matches!(lane, Lane::Device(_))));
}
