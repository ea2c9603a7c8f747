//! The verifier finds the flaws that are planted in sound plans.

use super::*;

fn plans() -> impl Iterator<Item = (Machine, Request, Plan)> {
    machines(3).into_iter().flat_map(|machine| {
        choices(256).map(move |choice| {
            let request = all_reduce(&machine, 1500, true);
            let plan = plan(&machine, &request, choice, 0);
            assert_eq!(verify(&machine, &request, &plan), Ok(()));
            (machine.clone(), request, plan)
        })
    })
}

fn hub() -> (Machine, Request, Plan) {
    let is_hub = |plan: &Plan| plan.choice.algorithm == Algorithm::Hub;
    plans().find(|(.., plan)| is_hub(plan)).unwrap()
}

fn first_fold(plan: &mut Plan) -> &mut Reduce {
    let mut folds = plan
        .steps
        .iter_mut()
        .filter_map(|step| match &mut step.action {
            Action::Reduce(fold) => Some(fold),
            _ => None,
        });
    folds.next().unwrap()
}

#[test]
fn rejects_a_plan_with_any_one_dependency_removed() {
    let mut tried = 0;
    for (machine, request, mut plan) in plans() {
        for id in 0..plan.steps.len() {
            for index in 0..plan.steps[id].after.len() {
                let removed = plan.steps[id].after.remove(index);
                let verdict = verify(&machine, &request, &plan);
                let unordered = match verdict {
                    Err(Flaw::Race(..)) => true,
                    Err(Flaw::Step(_, why)) => why.contains("before the user's work"),
                    _ => false,
                };
                assert!(unordered, "{:?}: step {id} without {removed}", plan.choice);
                plan.steps[id].after.insert(index, removed);
                tried += 1;
            }
        }
    }
    assert!(tried > 1000, "only {tried} dependencies");
}

#[test]
fn rejects_a_cycle() {
    let (machine, request, mut plan) = hub();
    let later = plan.steps.iter().position(|s| !s.after.is_empty()).unwrap();
    let earlier = plan.steps[later].after[0];
    plan.steps[earlier as usize].after.push(later as u32);
    assert!(matches!(
        verify(&machine, &request, &plan),
        Err(Flaw::Cycle(_))
    ));
}

#[test]
fn rejects_a_rank_folded_twice() {
    let (machine, request, mut plan) = hub();
    let fold = first_fold(&mut plan);
    fold.inputs[2] = fold.inputs[0];
    assert_eq!(
        verify(&machine, &request, &plan).unwrap_err().to_string(),
        "byte 0 of buffer 0 holds finish ((b0[0] . b1[0]) . b0[0]), \
         not finish ((b0[0] . b1[0]) . b2[0])"
    );
}

#[test]
fn rejects_another_order_and_an_unfinished_result() {
    let (machine, request, plan) = hub();
    let mut reordered = plan.clone();
    first_fold(&mut reordered).inputs.rotate_left(1);
    assert!(matches!(
        verify(&machine, &request, &reordered),
        Err(Flaw::Result { .. })
    ));
    let mut unfinished = plan;
    first_fold(&mut unfinished).finish = false;
    assert!(verify(&machine, &request, &unfinished).is_err());
}

#[test]
fn rejects_another_ranks_weight_and_a_conversion_gone_wrong() {
    let (machine, _, hub) = hub();
    let calls = vec![call(Collective::AllReduce, Some(1500), Some(1500)); 3];
    let request = request(&machine, &narrowed(&calls));
    let right = plan(&machine, &request, hub.choice, 0);
    assert_eq!(verify(&machine, &request, &right), Ok(()));
    let flaw = |spoil: fn(&mut Reduce)| {
        let mut plan = right.clone();
        for step in &mut plan.steps {
            if let Action::Reduce(fold) = &mut step.action {
                spoil(fold);
            }
        }
        verify(&machine, &request, &plan).unwrap_err().to_string()
    };
    let found = flaw(|fold| fold.inputs[0].source = 1);
    assert!(
        found.contains("holds widen finish ((w1 narrow b0[0] . w1 narrow b2[0])"),
        "{found}"
    );
    let found = flaw(|fold| fold.conversion = fold.conversion.and(Some(DType::Bf16)));
    assert!(found.contains("another type"), "{found}");
    let found = flaw(|fold| fold.conversion = None);
    assert!(found.contains("mistakes elements"), "{found}");
}

#[test]
fn rejects_a_write_outside_the_destinations() {
    let (machine, request, mut plan) = hub();
    plan.chunks.pop();
    assert!(matches!(
        verify(&machine, &request, &plan),
        Err(Flaw::Result { .. })
    ));
}

#[test]
fn rejects_memory_that_a_lane_cannot_reach() {
    let (mut machine, request, plan) = hub();
    machine.nodes[0].reaches_pages = false;
    assert!(matches!(
        verify(&machine, &request, &plan),
        Err(Flaw::Step(..))
    ));
}

#[test]
fn rejects_a_plain_buffer_on_a_copy_queue() {
    let (machine, mut request, plan) = hub();
    request.buffers[0].concurrent = false;
    assert!(matches!(
        verify(&machine, &request, &plan),
        Err(Flaw::Step(..))
    ));
}

#[test]
fn rejects_a_slot_with_no_room_for_a_scaled_plane() {
    let is_ring = |plan: &Plan| plan.choice.algorithm == Algorithm::Ring;
    let (machine, mut request, mut plan) = plans().find(|(.., plan)| is_ring(plan)).unwrap();
    // This is just enough for a chunk of f16's partial results, which have one plane.
    plan.slots.iter_mut().for_each(|slot| slot.bytes = 512);
    assert_eq!(verify(&machine, &request, &plan), Ok(()));
    request.reduction.as_mut().unwrap().dtype = DType::Bf16;
    let flaw = verify(&machine, &request, &plan).unwrap_err();
    assert!(flaw.to_string().contains("no room"), "{flaw}");
}

/// A plan of one chunk on plain buffers, whose result leaves by writes.
fn small_hub() -> (Machine, Request, Plan) {
    let machine = machine(2, &[gpu(true, None, 7)]);
    let mut request = all_reduce(&machine, 8, true);
    for buffer in &mut request.buffers {
        (buffer.host, buffer.concurrent) = (false, false);
    }
    let mut plan = plan(&machine, &request, hub().2.choice, 0);
    plan.defer_writes(request.reduction);
    assert_eq!(verify(&machine, &request, &plan), Ok(()));
    (machine, request, plan)
}

#[test]
fn rejects_a_step_in_front_of_the_users_commands() {
    let (machine, mut request, plan) = small_hub();
    assert_eq!(request.ranks_with_commands, [0]);
    request.ranks_with_commands.push(1);
    let flaw = verify(&machine, &request, &plan).unwrap_err();
    assert!(flaw.to_string().contains("user's commands"), "{flaw}");
}

#[test]
fn rejects_a_write_that_is_awaited_or_takes_a_devices_data() {
    let (machine, request, plan) = small_hub();
    let last = plan.steps.len() - 1;
    assert!(matches!(plan.steps[last - 1].action, Action::Write { .. }));
    let mut awaited = plan.clone();
    awaited.steps[last].after.push(last as u32 - 1);
    let flaw = verify(&machine, &request, &awaited).unwrap_err();
    assert!(flaw.to_string().contains("waits for a write"), "{flaw}");

    let mut unfolded = plan;
    let result = first_fold(&mut unfolded).outputs[0];
    let inputs = first_fold(&mut unfolded).inputs.clone();
    let input = inputs.iter().map(|it| it.place).find(|&it| it != result);
    let (Some(Place::Slot(input)), Action::Write { slot, .. }) =
        (input, &mut unfolded.steps[last].action)
    else {
        panic!("the inputs are in slots, and the last step is a write");
    };
    *slot = input;
    unfolded.slots[input as usize].devices = [0, 1].into_iter().collect();
    let flaw = verify(&machine, &request, &unfolded).unwrap_err();
    assert!(flaw.to_string().contains("did not write"), "{flaw}");
}
