//! The simulation ends for every plan, and never beats its busiest resource.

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
