//! Runs that are easy to misjudge.

use std::ops::Range;

use serde_json::{Value, json};

use super::run::{self, Hub, MS, RANKS, record, scope};
use super::{event, kinds, of_ranks};
use crate::write::{Action, Event, Timing};
use crate::{Analysis, FindingKind, Kind, Part};

fn kernel(name: &str, time_us: Range<u64>) -> Value {
    event("kernel", name, time_us, json!({}))
}

/// A kernel, and its launch just before.
fn launched(time_us: Range<u64>) -> [Value; 2] {
    let (args, launch_us) = (
        json!({"correlation": time_us.start}),
        time_us.start - 10..time_us.start - 5,
    );
    [
        event("cuda_runtime", "cudaLaunchKernel", launch_us, args.clone()),
        event("kernel", "gemm", time_us, args),
    ]
}

fn annotation(name: &str, time_us: Range<u64>) -> Value {
    event("user_annotation", name, time_us, json!({}))
}

#[test]
fn p5_a_busy_gpu_whose_host_polls_is_bound_by_the_gpu() {
    let mut events = Vec::new();
    for start_us in (1..50).map(|step| step * 2000) {
        events.extend(launched(start_us..start_us + 1980));
        let polls = (start_us..start_us + 1985).step_by(99);
        events
            .extend(polls.map(|at| event("cuda_runtime", "cudaEventQuery", at..at + 2, json!({}))));
    }
    let analysis = Analysis::new(&of_ranks([events]));
    assert_eq!(kinds(&analysis), []);
    assert!(
        analysis
            .verdict()
            .starts_with("bound by the GPU: compute is 99%")
    );
    let path = &analysis.critical_path;
    assert!(path.total_ns(Part::Host) <= analysis.activities[0].summary.idle_ns);
}

#[test]
fn p6_one_long_gap_is_found_with_what_filled_it() {
    let host = [
        annotation("checkpoint", 1200..98_900),
        event("cpu_op", "aten::copy_", 2000..90_000, json!({})),
    ];
    let analysis = Analysis::new(&of_ranks([[
        launched(100..1100),
        host,
        launched(99_100..100_100),
    ]
    .concat()]));
    assert_eq!(kinds(&analysis), [FindingKind::Gap]);
    assert_eq!(
        analysis.findings[0].text,
        "rank 0 had no work in one gap of 98.0 ms, 98% of the run: the host was in \"checkpoint\", mostly in \"aten::copy_\""
    );
}

#[test]
fn p6_one_slow_step_in_a_hundred_is_found() {
    let (mut events, mut now_us) = (Vec::new(), 0);
    for step in 0..100 {
        let length_us = if step == 57 { 8000 } else { 1000 + step % 7 };
        events.push(annotation(
            &format!("ProfilerStep#{step}"),
            now_us..now_us + length_us,
        ));
        events.extend(launched(now_us + 20..now_us + length_us));
        now_us += length_us;
    }
    let analysis = Analysis::new(&of_ranks([events]));
    assert_eq!(kinds(&analysis), [FindingKind::SlowStep]);
    assert_eq!(
        analysis.findings[0].text,
        "ProfilerStep#57 took 8.00 ms, 8.0 times the usual 1.00 ms: most of the extra time went to \"gemm\""
    );
}

#[test]
fn p6_host_scopes_that_fill_the_run_are_found() {
    let turn = |turn| {
        let start_ns = turn * 70 * MS;
        let scopes = (0..RANKS).map(|rank| scope(rank, "prepare", start_ns..start_ns + 65 * MS));
        [scopes.collect(), Hub::at(turn, start_ns + 65 * MS).events()].concat()
    };
    let analysis = Analysis::new(&record(&Vec::from_iter((0..6).flat_map(turn))));
    assert_eq!(kinds(&analysis), [FindingKind::HostBound]);
    assert!(
        analysis.findings[0]
            .text
            .ends_with("325 ms of that was in \"prepare\"")
    );
}

#[test]
fn p7_kernels_are_communication_by_their_names() {
    for (name, kind) in [
        ("void ep::internode::dispatch<false, 8>(int4*)", Kind::Comm),
        (
            "void deep_ep::intranode::combine<__nv_bfloat16>()",
            Kind::Comm,
        ),
        ("void flashinfer::allreduce_fusion_kernel<8>()", Kind::Comm),
        (
            "void deep_ep::internode::get_dispatch_layout<256>()",
            Kind::Compute,
        ),
        ("triton_poi_fused_all_reduce_add_0", Kind::Compute),
        ("void softmax<WarpAllReduce<float>>()", Kind::Compute),
        ("flash_fwd_splitkv_combine_kernel", Kind::Compute),
    ] {
        assert_eq!(
            of_ranks([vec![kernel(name, 0..1)]]).spans()[0].kind,
            kind,
            "{name}"
        );
    }
}

#[test]
fn p7_a_few_microseconds_of_copies_make_no_headline() {
    let hidden_share = |copy_us: u64| {
        let copy = event(
            "gpu_memcpy",
            "Memcpy HtoD",
            10_000 - copy_us..10_000 + copy_us,
            json!({}),
        );
        Analysis::new(&of_ranks([vec![kernel("gemm", 0..10_000), copy]])).hidden_share()
    };
    assert_eq!([10, 1000].map(hidden_share), [None, Some(0.5)]);
}

#[test]
fn p8_a_call_behind_the_users_kernel_waits() {
    let mut events = Hub::at(0, 170 * MS).events();
    events.retain(|it| !matches!(it, Event::Step(step) if matches!(step.action, Action::Marker)));
    for event in &mut events {
        match event {
            Event::Call(call) => call.time_ns.start = MS,
            Event::Step(step) => step.timing = Timing::Device,
            _ => {}
        }
    }
    events.extend((0..RANKS).map(|rank| run::kernel(rank, 0..170 * MS)));
    let analysis = Analysis::new(&record(&events));
    let split = analysis.collectives[0].split;
    assert!(
        split.waiting_ns >= 169_000_000 && split.queued_ns + split.relay_ns < 100_000,
        "{split:?}"
    );
    assert_eq!(analysis.critical_path.total_ns(Part::Compute), 170_000_000);
}

/// Four stages, whose clocks may differ, of which rank 2 may be late.
fn pipeline(late_us: u64, skew_us: u64, has_sequence: bool) -> Analysis {
    let rank = |rank: u64| {
        let (mut events, clock_us) = (Vec::new(), if rank == 2 { skew_us } else { 0 });
        // Rank 3 began recording a step later.
        for step in u64::from(rank == 3)..8 {
            let at = |from: u64, to: u64| {
                clock_us + step * (late_us + 13_000) + from
                    ..clock_us + step * (late_us + 13_000) + to
            };
            let (ready_us, args) = (
                10_000 + if rank == 2 { late_us } else { 0 },
                json!({"Seq": step}),
            );
            events.push(kernel("gemm", at(0, ready_us)));
            events.extend(
                (0..=rank).map(|it| kernel("ncclDevKernel_SendRecv", at(it * 100, it * 100 + 50))),
            );
            let args = if has_sequence { args } else { json!({}) };
            events.push(event(
                "kernel",
                "ncclDevKernel_AllReduce_Sum",
                at(ready_us, late_us + 11_000),
                args,
            ));
        }
        events
    };
    Analysis::new(&of_ranks((0..4).map(rank)))
}

#[test]
fn p9_a_late_stage_is_found_among_uneven_sends() {
    for has_sequence in [false, true] {
        let analysis = pipeline(5000, 0, has_sequence);
        assert_eq!(analysis.findings[0].kind, FindingKind::LateRank(2));
        let sums = analysis
            .collectives
            .iter()
            .filter(|it| &*it.operation == "AllReduce");
        assert_eq!(
            Vec::from_iter(sums.map(|it| it.spans.len())),
            [3, 4, 4, 4, 4, 4, 4, 4]
        );
        assert!(
            analysis.notes[0].starts_with("76 of 84 collectives found no match"),
            "{:?}",
            analysis.notes
        );
    }
}

#[test]
fn a_clock_that_is_ahead_makes_no_late_rank() {
    let analysis = pipeline(0, 5000, true);
    assert!(
        analysis
            .collectives
            .iter()
            .any(|it| it.late_ns == 5_000_000)
    );
    assert!(!kinds(&analysis).contains(&FindingKind::LateRank(2)));
}

#[test]
fn p10_only_lateness_that_the_start_of_recording_explains_is_excused() {
    let findings = |recording_us: u64| {
        let rank = |start_us: u64, arrival_us: u64| {
            let recording = event("Trace", "PyTorch Profiler (0)", start_us..20_000, json!({}));
            vec![
                recording,
                kernel("ncclKernel_AllReduce", arrival_us..8000),
                kernel("gemm", 8000..20_000),
            ]
        };
        kinds(&Analysis::new(&of_ranks([
            rank(0, 100),
            rank(recording_us, 7700),
        ])))
    };
    assert_eq!(
        [findings(7490), findings(50)],
        [vec![], vec![FindingKind::LateRank(1)]]
    );
}

#[test]
fn ranks_that_take_turns_at_being_last_are_uneven() {
    let rank = |rank: u64| {
        let step = |step: u64| {
            let (start_us, ready_us) =
                (step * 10_100, if step % 3 == rank { 10_000 } else { 4000 });
            [
                kernel("gemm", start_us..start_us + ready_us),
                kernel(
                    "ncclKernel_AllReduce",
                    start_us + ready_us..start_us + 10_100,
                ),
            ]
        };
        (0..12).flat_map(step).collect()
    };
    assert_eq!(
        kinds(&Analysis::new(&of_ranks((0..3).map(rank)))),
        [FindingKind::UnevenRanks]
    );
}

#[test]
fn p11_a_gather_is_as_large_as_its_output_and_has_a_bus_bandwidth() {
    let args = |name, out: u64| json!({"Collective name": name, "In msg nelems": 1 << 20, "Out msg nelems": out << 20, "Group size": 3, "dtype": "Float"});
    let rank = |wait_us: u64| {
        vec![
            event(
                "kernel",
                "ncclDevKernel_AllGather",
                wait_us..3000,
                args("_allgather_base", 3),
            ),
            event(
                "kernel",
                "ncclDevKernel_AllReduce",
                4000..5000,
                args("allreduce", 1),
            ),
        ]
    };
    let collectives = Analysis::new(&of_ranks([0, 1000, 2000].map(rank))).collectives;
    let figures = collectives
        .iter()
        .map(|it| (it.bytes.unwrap() >> 20, it.bus_bandwidth().unwrap().round()));
    // In 1 ms each: 12 MiB times 2/3, and 4 MiB times 4/3.
    assert_eq!(
        Vec::from_iter(figures),
        [(12, 8_388_608_000.0), (4, 5_592_405_333.0)]
    );
}

#[test]
fn a_rank_that_is_always_a_little_late_is_named_if_that_costs_much() {
    let rank = |compute_us: u64| {
        let step = move |at_us: u64| {
            let done_us = at_us + compute_us;
            [
                kernel("gemm", at_us..done_us),
                kernel("ncclKernel_AllReduce", done_us..at_us + 190),
            ]
        };
        Vec::from_iter((0..1000).map(|it| it * 190).flat_map(step))
    };
    let analysis = Analysis::new(&of_ranks([rank(100), rank(180)]));
    assert_eq!(kinds(&analysis), [FindingKind::LateRank(1)]);
    assert_eq!(analysis.findings[0].cost_ns, 80_000_000);
    assert_eq!(kinds(&Analysis::new(&of_ranks([rank(175), rank(180)]))), []);
}
