//! Recordings of queues that are late, or have no timestamps.

use std::collections::HashSet;
use std::time::Duration;

use allfold::wgpu30::{BufferExt, BuilderExt, GroupExt, RankExt, wgpu};
use allfold::{Engine, Group, Memory, Op, Rank, Result};
use allfold_trace::{Analysis, FindingKind, Timing};

use super::ongoing::events_in;
use super::{comes_true, end_us, load, number, record, spans, sum};
use crate::harness::Driver::Lavapipe;
use crate::harness::{gpu, on};

/// Enough for copy queues, where there are any.
const ELEMENTS: usize = 1 << 19;

/// Commands that keep the rank's queue busy for far longer than a collective takes.
fn long_work(rank: &Rank, scope: Option<&str>) -> Result<wgpu::CommandBuffer> {
    let (device, buffer) = (rank.device()?, rank.zeros::<u32>(gpu::SLOW_WORDS)?);
    let kernel = gpu::slow_fill(device, 1);
    let bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &kernel.get_bind_group_layout(0),
        entries: &[wgpu::BindGroupEntry {
            binding: 0,
            resource: buffer.binding()?,
        }],
    });
    let dispatch = |encoder: &mut wgpu::CommandEncoder| {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&kernel);
        pass.set_bind_group(0, &bindings, &[]);
        (0..20).for_each(|_| pass.dispatch_workgroups(gpu::SLOW_WORKGROUPS, 1, 1));
    };
    let mut encoder = device.create_command_encoder(&Default::default());
    match scope {
        Some(name) => rank.device_scope(name, &mut encoder, dispatch)?,
        None => dispatch(&mut encoder),
    }
    Ok(encoder.finish())
}

/// Two sums, of which the second stands behind long work on rank 1's queue.
fn sum_behind_work(group: &Group, scope: Option<&str>) -> Result<()> {
    let buffers = group.ranks().iter().map(|rank| rank.zeros::<f32>(ELEMENTS));
    let buffers = buffers.collect::<Result<Vec<_>>>()?;
    group.all_reduce(&buffers, Op::Sum)?;
    group.synchronize()?;
    let late = &group.ranks()[1];
    late.queue()?.submit([long_work(late, scope)?]);
    group.all_reduce(&buffers, Op::Sum).map(drop)
}

#[test]
fn a_late_queue_is_diagnosed_with_and_without_a_scope() {
    for scope in [Some("backward"), None] {
        on(&[Lavapipe, Lavapipe], |builder| {
            let builder = builder.memory(Memory::Discrete).engine(Engine::Host);
            let (_, trace) = record(builder, |group| sum_behind_work(group, scope))?;
            let analysis = Analysis::new(&trace);
            let sum = analysis.collectives.last().unwrap();
            assert_eq!(sum.late_rank, Some(1), "{sum:?}");
            assert!(sum.split.waiting_ns > sum.split.relay_ns, "{sum:?}");
            let mut findings = analysis.findings.iter();
            let late = findings.find(|finding| finding.kind == FindingKind::LateRank(1));
            let text = &late
                .unwrap_or_else(|| panic!("{:?}", analysis.findings))
                .text;
            assert!(text.contains("queue was busy"), "{text}");
            assert_eq!(text.contains("\"backward\""), scope.is_some(), "{text}");
            Ok(())
        });
    }
}

#[test]
fn p8_a_wait_for_the_users_work_and_a_kernels_compilation_have_spans_of_their_own() {
    on(&[Lavapipe, Lavapipe], |builder| {
        let (events, _) = record(
            builder.memory(Memory::Discrete).engine(Engine::Device),
            |group| {
                let buffers = group.ranks().iter().map(|rank| rank.zeros::<f32>(1 << 10));
                let (buffers, late) = (buffers.collect::<Result<Vec<_>>>()?, &group.ranks()[1]);
                late.queue()?.submit([long_work(late, Some("backward"))?]);
                (0..2).try_for_each(|_| group.all_reduce(&buffers, Op::Sum).map(drop))?;
                let x = group.shard(&vec![1u32; 1 << 16])?;
                let triple = group.kernel("fn each(x: u32) -> u32 { return 3 * x; }")?;
                (0..2).try_for_each(|_| triple.run(&x))?;
                x.sum().map(drop)
            },
        )?;
        let of_rank_1 = |cat: &'static str| {
            (events.iter()).filter(move |it| it["cat"] == cat && it["pid"] == 2)
        };
        let length_us = |it: &serde_json::Value| it["dur"].as_f64().unwrap();
        let first_turn = of_rank_1("call").map(|it| number(it, "turn")).min();
        let waits = of_rank_1("wait").filter(|it| Some(number(it, "turn")) == first_turn);
        let backward_us = length_us(of_rank_1("scope").next().unwrap());
        assert!(
            waits.map(length_us).sum::<f64>() > backward_us / 4.0,
            "{events:#?}"
        );
        let compiled = |name: &str| {
            let named = events
                .iter()
                .filter(|it| it["cat"] == "compile" && it["name"] == name);
            named.count()
        };
        assert!(
            (1..=2).contains(&compiled("compile sum of f32")),
            "{events:#?}"
        );
        assert_eq!(compiled("compile kernel"), 2);
        assert!(compiled("compile sum of a sharded u32 array") >= 2);
        Ok(())
    });
}

#[test]
fn adjacent_submits_share_a_timestamp_but_not_across_the_users_work() {
    const CHUNKS: usize = 16;
    on(&[Lavapipe, Lavapipe], |builder| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.json");
        let builder = builder.memory(Memory::Discrete).engine(Engine::Host);
        let builder = builder.chunk_bytes(4 * ELEMENTS);
        sum(&builder.clone().trace(&path).build()?, CHUNKS * ELEMENTS)?;
        let events = events_in(&path);
        let copies = Vec::from_iter(events.iter().filter(|it| it["cat"] == "copy"));
        assert!(copies.iter().all(|it| it["args"]["timing"] == "device"));
        let submits = HashSet::<_>::from_iter(copies.iter().map(|it| number(it, "submit_ns")));
        let overhead = events.iter().rfind(|it| it["cat"] == "overhead").unwrap();
        let before_steps = number(overhead, "software_timestamps") as usize - copies.len();
        assert!(
            (2..submits.len()).contains(&before_steps),
            "{before_steps} {submits:?}"
        );

        let (events, _) = record(builder, |group| {
            let [early, late] = group.ranks() else {
                unreachable!()
            };
            let start = |rank: &Rank| {
                rank.start()
                    .all_reduce(&rank.zeros::<f32>(ELEMENTS)?, Op::Sum)
            };
            // Rank 0 downloads, and then waits for rank 1, so its next work comes before its upload.
            let (first, second) = (long_work(late, None)?, long_work(early, Some("between"))?);
            late.queue()?.submit([first]);
            let calls = [start(early)?, start(late)?];
            std::thread::sleep(Duration::from_millis(20));
            early.queue()?.submit([second]);
            calls.into_iter().try_for_each(|call| call.wait().map(drop))
        })?;
        let time_us = |it: &serde_json::Value| it["ts"].as_f64().unwrap()..end_us(it);
        let between = time_us(events.iter().find(|it| it["name"] == "between").unwrap());
        let middle_us = between.start.midpoint(between.end);
        for copy in events
            .iter()
            .filter(|it| it["cat"] == "copy" && it["pid"] == 1)
        {
            assert!(!time_us(copy).contains(&middle_us), "{copy} {between:?}");
        }
        Ok(())
    });
}

#[test]
fn a_device_without_timestamps_is_timed_from_the_host_and_shows_no_overlap() {
    on(&[Lavapipe], |builder| {
        let folder = tempfile::tempdir().unwrap();
        let (path, adapter) = (folder.path().join("trace.json"), gpu::adapter(&builder)?);
        let mut adopting = Group::builder().instance(builder.build()?.instance().clone());
        for _ in 0..2 {
            let opened = pollster::block_on(adapter.request_device(&Default::default()));
            let (device, queue) = opened.unwrap();
            adopting = adopting.adopt(device, queue);
        }
        let group = adopting.memory(Memory::Discrete).trace(&path).build()?;
        sum_behind_work(&group, Some("backward"))?;
        // Nothing but the recorder polls for these two.
        let rank = &group.ranks()[0];
        rank.queue()?.submit([long_work(rank, Some("meanwhile"))?]);
        assert!(comes_true(|| !load(&path)
            .search("meanwhile")
            .spans
            .is_empty()));
        rank.queue()?.submit([long_work(rank, Some("last"))?]);
        drop(group);

        let trace = load(&path);
        assert_eq!(trace.search("last").spans.len(), 1);
        assert!(spans(&trace).all(|(_, span)| span.timing != Timing::Device));
        assert_eq!(trace.warnings().len(), 2, "{:?}", trace.warnings());
        assert!(trace.warnings()[1].starts_with("rank 1: work without timestamps"));
        let analysis = Analysis::new(&trace);
        let summary = &analysis.activities[1].summary;
        assert!(summary.compute_ns > 0 && summary.copy_ns > 0);
        assert_eq!((summary.hidden_ns, summary.copy_and_comm_ns), (0, 0));
        Ok(())
    });
}
