//! The simulation ends for every plan, and never beats its busiest resource. Choices follow the rates.

use super::network::{LAYOUTS, job};
use super::planner::collectives;
use super::*;

fn assert_sound(machine: &Machine) {
    let hardware = Hardware {
        fabric: Some(Fabric {
            bytes_per_ns: 0.001,
            latency_ns: 5_000.0,
            message_ns: 1_000.0,
        }),
        ..machine.hardware.clone()
    };
    let others = collectives(machine.nodes.len()).into_iter();
    let others = others.map(|calls| request(machine, &calls));
    for request in others.chain([0, 2501].map(|count| all_reduce(machine, count, true))) {
        for choice in choices(256) {
            let plan = plan(machine, &request, choice, 0);
            let prediction = simulate(&hardware, &request, &plan);
            let sent = plan.steps.iter().filter(|step| step.lane == Lane::Send);
            let sent: u64 = sent
                .flat_map(|step| step.action.message())
                .map(|m| m.bytes)
                .sum();
            assert!(
                prediction.time_ns >= 1e3 * sent as f64 && prediction.busy_share <= 1.02,
                "{prediction:?} for {choice:?} of {request:?} on {machine:?}"
            );
        }
    }
}

#[test]
fn no_plan_of_one_process_beats_its_busiest_resource() {
    for machine in (1..=6).flat_map(machines) {
        assert_sound(&machine);
        assert_sound(&in_software(&machine));
    }
}

#[test]
fn no_part_of_a_job_beats_its_network() {
    for (kind, layout) in LAYOUTS.into_iter().enumerate() {
        for machine in job(layout, kind) {
            assert_sound(&machine);
        }
    }
}

/// A sum of `bytes` in place, on buffers that each card has in its own memory.
fn sum_on_cards(machine: &Machine, bytes: u64) -> Request {
    let mut request = all_reduce(machine, bytes / 2, true);
    for buffer in &mut request.buffers {
        (buffer.host, buffer.bind, buffer.concurrent) = (false, true, true);
    }
    request
}

fn auto(machine: &Machine, request: &Request) -> Plan {
    choose(machine, request, Preferences::default())
}

#[test]
fn ranks_on_one_card_get_chunks_for_its_memory_and_not_for_its_bus() {
    let like_h100 = |card: Card| card.copying(1400.0);
    let [one, two] = [Some(0), None].map(|clique| machine(2, &[gpu(true, clique, 8)]));
    let [one, two] = [one, two].map(|machine| with_cards(&machine, like_h100));
    let (bytes, request) = (1 << 30, sum_on_cards(&one, 1 << 30));
    let plan = auto(&one, &request);
    assert!(plan.choice.chunk_bytes > 4 << 20 && plan.arena_bytes() <= ARENA_BYTES);
    assert_eq!(verify_passes(&one, &request, plan.choice), Ok(()));
    let bytes_per_ns = bytes as f64 / simulate(&one.hardware, &request, &plan).time_ns;
    assert!(
        bytes_per_ns > 250.0,
        "{bytes_per_ns} with {:?}",
        plan.choice
    );

    let request = sum_on_cards(&one, 8 << 20);
    let [near, far] = [&one, &two].map(|machine| auto(machine, &request).choice.chunk_bytes);
    assert!(near >= 4 * far, "{near} and {far}");
}

#[test]
fn chunks_follow_the_slowest_bus_among_the_ranks_of_a_call() {
    let mut machine = machine(3, &[gpu(true, None, 8)]);
    let send = call(Collective::Transfer, Some(32 << 20), None);
    let calls = [send, call(Collective::Transfer, None, Some(32 << 20))];
    let chunk_bytes = |machine: &Machine, pair: [u32; 2]| {
        let plan = auto(machine, &request_of(machine, &calls, &pair));
        plan.choice.chunk_bytes
    };
    let before = chunk_bytes(&machine, [0, 2]);
    machine.hardware.cards[1].as_mut().unwrap().bus_bytes_per_ns /= 16.0;
    assert_eq!(chunk_bytes(&machine, [0, 2]), before);
    assert_eq!(chunk_bytes(&machine, [0, 1]), before / 4);
}

#[test]
fn the_host_folds_only_where_its_memory_keeps_up() {
    let mut machine = machine(2, &[gpu(true, None, 8)]);
    let request = sum_on_cards(&machine, 64 << 20);
    assert_eq!(auto(&machine, &request).choice.engine, Engine::Host);
    machine.hardware.host.memory_bytes_per_ns = 40.0;
    assert_eq!(auto(&machine, &request).choice.engine, Engine::Device);
}

#[test]
fn cards_that_were_measured_half_asleep_still_get_a_fair_plan() {
    for (ranks, clique) in [(2, None), (4, None), (2, Some(0)), (4, Some(0))] {
        let truth = machine(ranks, &[gpu(true, clique, 8)]);
        // As on a link that has trained down to PCIe 1.0, and on a host that is busy.
        let slow_card = with_cards(&truth, |card| Card {
            bus_bytes_per_ns: card.bus_bytes_per_ns / 8.0,
            ..card.copying(card.copy_bytes_per_ns / 8.0)
        });
        let mut slow_host = with_cards(&truth, |card| Card {
            submit_ns: 8.0 * card.submit_ns,
            round_trip_ns: 8.0 * card.round_trip_ns,
            ..card
        });
        slow_host.hardware.host.memory_bytes_per_ns /= 8.0;
        for bytes in (12..=28).map(|power| 1 << power) {
            let request = sum_on_cards(&truth, bytes);
            let time_ns = |seen| simulate(&truth.hardware, &request, &auto(seen, &request)).time_ns;
            let losses = [&slow_card, &slow_host].map(|seen| time_ns(seen) / time_ns(&truth));
            assert!(
                losses.iter().all(|&loss| loss < 2.0),
                "{losses:?} at {bytes} bytes on {ranks} ranks in {clique:?}"
            );
        }
    }
}
