//! Recordings of queues that are late, or have no timestamps.

use allfold::wgpu30::{BufferExt, BuilderExt, GroupExt, RankExt, wgpu};
use allfold::{Engine, Group, Memory, Op, Rank, Result};
use allfold_trace::{Analysis, FindingKind, Timing};

use super::{comes_true, load, record, spans};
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
