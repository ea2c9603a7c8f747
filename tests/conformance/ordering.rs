//! Collectives take their place among the user's own work, with no call to synchronise.

mod shared_submit;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use allfold::wgpu30::{BufferExt, BuilderExt, GroupExt, RankExt, wgpu};
use allfold::{Builder, Engine, Error, ErrorKind, Group, Memory, Op, Pending, Rank, Result};

use crate::harness::Driver::*;
use crate::harness::buffers::{Kind, Placed, expect_all, upload};
use crate::harness::gpu::{self, COPYABLE, SLOW_WORDS, SLOW_WORKGROUPS};
use crate::harness::job::{by_rank, entry, finish, here, in_step, position};
use crate::harness::values::{Random, assert_same};
use crate::harness::{on, on_every_path};

const COPY: &str = "
    @group(0) @binding(0) var<storage, read> source: array<u32>;
    @group(0) @binding(1) var<storage, read_write> copy: array<u32>;
    @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
        copy[id.x] = source[id.x];
    }";

fn between_two_kernels(builder: Builder) -> Result<()> {
    let group = builder.build()?;
    for (kind, factor) in [Kind::Own, Kind::Storage]
        .map(|k| [(k, 1), (k, 2)])
        .concat()
    {
        let mut work = Vec::new();
        for rank in group.ranks() {
            let (device, value) = (rank.device()?, (rank.index() as u32 + 1) * factor);
            let x = Placed::new(rank, kind, 0, &[0u32; SLOW_WORDS])?;
            let y = Placed::new(rank, Kind::Storage, 0, &[0u32; SLOW_WORDS])?;
            let bindings = [x.buffer.binding()?, y.buffer.binding()?];
            let (fill, copy) = (gpu::slow_fill(device, value), gpu::compile(device, COPY));
            let fill = gpu::dispatch(device, &fill, &bindings[..1], SLOW_WORKGROUPS);
            let copy = gpu::dispatch(device, &copy, &bindings, SLOW_WORKGROUPS);
            work.push((Mutex::new(vec![copy, fill]), x, y));
        }
        // The second time round allfold has nothing left to compile, and so is at its quickest.
        group.run(|rank| {
            let (commands, x, _) = entry(&group, &work, rank);
            rank.queue()?.submit(commands.lock().unwrap().pop());
            rank.all_reduce(&x.buffer, Op::Sum)?;
            rank.queue()?.submit(commands.lock().unwrap().pop());
            Ok(())
        })?;
        for (_, _, y) in &work {
            y.expect(&[3 * factor; SLOW_WORDS], format_args!("{kind:?}"))?;
        }
    }
    Ok(())
}

#[test]
fn o1_a_collective_runs_between_the_kernels_around_it() {
    on_every_path(2, between_two_kernels);
    on(&[SwiftShader, Gl], between_two_kernels);
}

#[test]
fn the_next_kernel_may_overwrite_an_input_at_once() {
    on_every_path(2, |builder| {
        let group = builder.chunk_bytes(4096).build()?;
        let outputs = group.run(|rank| {
            let (x, y) = (rank.upload(&[1u32; 9000])?, rank.zeros(9000)?);
            rank.all_reduce_into(&x, &y, Op::Sum)?;
            let (part, _) = x.parts()?[0];
            rank.queue()?.write_buffer(part, 0, &[9; 36_000]);
            rank.queue()?.submit([]);
            Ok(y)
        })?;
        expect_all(&outputs, &[2; 9000])
    });
}

#[test]
fn o2_an_unsubmitted_write_is_seen_and_a_fresh_output_is_not_zeroed_later() {
    on_every_path(2, |builder| {
        builder.build()?.run(|rank| {
            for usage in [COPYABLE, COPYABLE | wgpu::BufferUsages::STORAGE] {
                let plain = gpu::buffer(rank.device()?, 1024, usage);
                for input in [rank.zeros::<u32>(256)?, rank.wrap(&plain, ..)?] {
                    let fresh = gpu::buffer(rank.device()?, 2048, usage);
                    let (data, part) = ([rank.index() as u32 + 1; 256], input.parts()?[0].0);
                    (rank.queue()?).write_buffer(part, 0, bytemuck::cast_slice(&data));
                    rank.all_reduce_into(&input, &rank.wrap(&fresh, 64..320)?, Op::Sum)?;
                    let expected = [&[0u32; 64][..], &[3; 256], &[0; 192]].concat();
                    assert_same(&gpu::read(rank, &fresh)?, &expected, "the fresh buffer");
                }
            }
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn o3_a_dropped_buffer_is_not_reused_while_its_call_is_pending() {
    fn test(builder: Builder) -> Result<()> {
        let group = builder.build()?;
        let new = by_rank(&group, 0, |early| {
            let dropped = early.upload(&[1.0f32; 4096])?;
            drop(early.start().all_reduce(&dropped, Op::Sum)?);
            drop(dropped);
            early.upload(&[7.0f32; 4096])
        })?;
        let x = by_rank(&group, 1, |late| {
            let x = late.upload(&[2.0f32; 4096])?;
            late.all_reduce(&x, Op::Sum).map(|_| x)
        })?;
        group.barrier()?;
        expect_all(x.as_slice(), &[3.0; 4096])?;
        expect_all(new.as_slice(), &[7.0; 4096])
    }
    on_every_path(2, test);
    on(&[Cpu, Cpu], test);
}

#[test]
fn o4_a_thousand_calls_at_uneven_paces_stay_paired() {
    fn test(builder: Builder) -> Result<()> {
        builder.build()?.run(|rank| {
            let mut random = Random(rank.index() as u64);
            let each_call = |k: usize, value: usize| vec![value as f32; [3, 5][k % 2]];
            // Nothing is read until the end, so that no wait of the test's hides a missing one.
            let inputs: Vec<_> = (0..1000)
                .flat_map(|k| each_call(k, k + rank.index()))
                .collect();
            let (all, mut start) = (rank.upload(&inputs)?, 0);
            for len in [3, 5].repeat(500) {
                if random.below(8) == 0 {
                    std::thread::sleep(Duration::from_micros(random.bits() % 500));
                }
                rank.all_reduce(&all.slice(start..start + len)?, Op::Sum)?;
                start += len;
            }
            let sums: Vec<_> = (0..1000).flat_map(|k| each_call(k, 3 * k + 3)).collect();
            expect_all(&[all], &sums)
        })?;
        Ok(())
    }
    on(&[Lavapipe; 3], |builder| {
        test(builder.clone())?;
        test(builder.engine(Engine::Device).memory(Memory::Discrete))
    });
    on(&[Lavapipe, Cpu, SwiftShader], test);
}

/// A builder that adopts the devices of `group`.
fn on_the_devices_of(group: &Group) -> Result<Builder> {
    let builder = Group::builder().instance(group.instance().clone());
    group.ranks().iter().try_fold(builder, |builder, rank| {
        Ok(builder.adopt(rank.device()?.clone(), rank.queue()?.clone()))
    })
}

#[test]
fn o5_two_groups_on_the_same_devices_can_start_in_opposite_orders() {
    on_every_path(2, |builder| {
        let first = builder.chunk_bytes(4096).build()?;
        let second = on_the_devices_of(&first)?.memory(Memory::Discrete);
        let groups = [first, second.chunk_bytes(4096).build()?];
        for round in 0..10 {
            let value = |group: usize, rank: usize| (100 * round + 10 * group + rank) as u32;
            let buffers = [0, 1].map(|g| upload(&groups[g], |rank| vec![value(g, rank); 9000]));
            let mut calls = Vec::new();
            for (g, rank) in [(0, 0), (1, 1), (1, 0), (0, 1)] {
                let (group, buffers) = (&groups[g], buffers[g].clone()?);
                let start = |at: usize| group.ranks()[at].start().all_reduce(&buffers[at], Op::Sum);
                calls.push(position(group, rank).map(start).transpose()?);
            }
            finish(calls)?;
            for (g, buffers) in buffers.into_iter().enumerate() {
                expect_all(&buffers?, &[value(g, 0) + value(g, 1); 9000])?;
            }
        }
        Ok(())
    });
}

#[test]
fn o6_another_thread_keeps_using_the_queue_while_a_peer_is_late() {
    if crate::harness::needs_wgpu() {
        return;
    }
    on_every_path(2, |builder| {
        let group = builder.chunk_bytes(4096).build()?;
        let (busy, stop) = (&group.ranks()[0], AtomicBool::new(false));
        let (sender, round_trips) = mpsc::sync_channel(0);
        let round_trips = Mutex::new(round_trips);
        let submit_all_the_while = || -> Result<()> {
            let own = gpu::buffer(busy.device()?, 4, COPYABLE);
            for turn in (0u32..).take_while(|_| !stop.load(Ordering::Relaxed)) {
                busy.queue()?.write_buffer(&own, 0, &turn.to_ne_bytes());
                assert_eq!(gpu::read::<u32>(busy, &own)?, [turn]);
                let _ = sender.try_send(());
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let other = scope.spawn(submit_all_the_while);
            let calls = scope.spawn(|| {
                group.run(|rank| {
                    for (turn, kind) in (0..).zip(Kind::ALL.repeat(4)) {
                        let x = Placed::new(rank, kind, 0, &[turn; 5000])?;
                        // The late rank comes only once the other thread has got somewhere.
                        for _ in 0..3 * rank.index() {
                            let limit = Duration::from_secs(60);
                            round_trips.lock().unwrap().recv_timeout(limit).unwrap();
                        }
                        rank.all_reduce(&x.buffer, Op::Sum)?;
                        x.expect(&[2 * turn; 5000], format_args!("call {turn}"))?;
                    }
                    Ok(())
                })
            });
            let calls = calls.join();
            stop.store(true, Ordering::Relaxed);
            calls.unwrap().and(other.join().unwrap())
        })
    });
}

#[test]
fn o7_work_that_a_framework_holds_back_is_flushed_first() {
    on(&[Lavapipe; 2], |builder| {
        let owner = builder.build()?;
        for memory in [Memory::Auto, Memory::Discrete] {
            let held: [Arc<Mutex<Vec<wgpu::CommandBuffer>>>; 2] = Default::default();
            let mut builder = Group::builder().instance(owner.instance().clone());
            for (rank, held) in owner.ranks().iter().zip(held.clone()) {
                let (device, queue) = (rank.device()?.clone(), rank.queue()?.clone());
                builder = builder.adopt_with_flush(device, queue.clone(), move || {
                    queue.submit(held.lock().unwrap().drain(..));
                    Ok(())
                });
            }
            builder.memory(memory).build()?.run(|rank| {
                for kind in [Kind::Own, Kind::Storage] {
                    let x = Placed::new(rank, kind, 0, &[0u32; SLOW_WORDS])?;
                    let hold_back = |value| {
                        let (device, bindings) = (rank.device()?, [x.buffer.binding()?]);
                        let fill = gpu::slow_fill(device, value);
                        let fill = gpu::dispatch(device, &fill, &bindings, SLOW_WORKGROUPS);
                        entry(&owner, &held, rank).lock().unwrap().push(fill);
                        Ok(())
                    };
                    hold_back(rank.index() as u32 + 1)?;
                    rank.all_reduce(&x.buffer, Op::Sum)?;
                    x.expect(&[3; SLOW_WORDS], format_args!("{kind:?}"))?;
                    hold_back(2)?;
                    assert_same(&x.buffer.to_vec()?, &[2; SLOW_WORDS], "a read");
                }
                Ok(())
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_failed_flush_fails_the_call_on_every_rank_and_leaves_the_group_usable() {
    on(&[Lavapipe; 2], |builder| {
        let owner = builder.build()?;
        let is_broken = Arc::new(AtomicBool::new(false));
        let mut builder = Group::builder().instance(owner.instance().clone());
        for rank in owner.ranks() {
            let (is_broken, is_last) = (is_broken.clone(), rank.index() == 1);
            let flush = move || match is_last && is_broken.load(Ordering::Relaxed) {
                true => Err(Error::other(std::fmt::Error)),
                false => Ok(()),
            };
            builder =
                builder.adopt_with_flush(rank.device()?.clone(), rank.queue()?.clone(), flush);
        }
        let group = builder.build()?;
        let x = group.shard(&[1u32, 2])?;
        is_broken.store(true, Ordering::Relaxed);
        let call = |rank: &Rank| Ok(rank.all_reduce(entry(&group, x.shards(), rank), Op::Sum));
        let mut errors = Vec::from_iter(group.run(call)?.into_iter().map(Result::unwrap_err));
        errors.push(x.sum().unwrap_err());
        if let Some(at) = position(&group, 1) {
            assert!(errors[at].downcast_ref::<std::fmt::Error>().is_some());
            errors.push(x.to_vec().unwrap_err());
        }
        for error in errors {
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Invalid, "{text}");
            assert!(
                text.contains("rank 1") && text.contains("its flush hook failed"),
                "{text}"
            );
        }
        is_broken.store(false, Ordering::Relaxed);
        assert_eq!(x.to_vec()?, [1, 2][here(&group)]);
        group.all_reduce(x.shards(), Op::Sum)?;
        assert_eq!(x.to_vec()?, [3, 3][here(&group)]);
        Ok(())
    });
}

#[test]
fn a_barrier_waits_for_every_rank_and_its_queue() {
    on(&[Lavapipe, Lavapipe], |builder| {
        let group = builder.build()?;
        let barrier = by_rank(&group, 0, |first| first.start().barrier())?;
        let (sender, finished) = mpsc::channel();
        let device = by_rank(&group, 1, |last| {
            let (device, x) = (last.device()?, last.zeros::<u32>(SLOW_WORDS)?);
            let fill = gpu::slow_fill(device, 1);
            let fill = gpu::dispatch(device, &fill, &[x.binding()?], SLOW_WORKGROUPS);
            last.queue()?.submit([fill]);
            (last.queue()?).on_submitted_work_done(move || sender.send(()).unwrap());
            Ok((device, x))
        })?;
        assert!(!barrier.iter().any(Pending::is_done));
        in_step(&group)?;
        by_rank(&group, 1, |last| last.start().barrier().map(drop))?;
        finish([barrier]).and(in_step(&group))?;
        if let Some((device, _)) = device {
            device.poll(wgpu::PollType::Poll).unwrap();
            assert_eq!(finished.try_recv(), Ok(()));
        }
        Ok(())
    });
}
