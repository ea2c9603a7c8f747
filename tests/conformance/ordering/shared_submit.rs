//! The user's commands and an all-reduce in one submit.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use allfold::wgpu30::{BufferExt, GroupExt, RankExt, wgpu};
use allfold::{Buffer, Builder, ErrorKind, Memory, Op, Rank, Result};

use crate::harness::Driver::*;
use crate::harness::buffers::{Kind, Placed, expect_all, upload};
use crate::harness::gpu::{self, COPYABLE, SLOW_WORDS, SLOW_WORKGROUPS};
use crate::harness::job::entry;
use crate::harness::{expect_error, needs_wgpu, on, on_every_path};

/// Adds 1 to each of the first 64 words of `x`.
fn increment(rank: &Rank, x: &Buffer<u32>) -> Result<wgpu::CommandBuffer> {
    const INCREMENT: &str = "
        @group(0) @binding(0) var<storage, read_write> x: array<u32>;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
            x[id.x] += 1u;
        }";
    let device = rank.device()?;
    let kernel = gpu::compile(device, INCREMENT);
    Ok(gpu::dispatch(device, &kernel, &[x.binding()?], 1))
}

#[test]
fn the_commands_run_once_and_in_order_before_their_call() {
    fn test(builder: Builder) -> Result<()> {
        let group = builder.build()?;
        for kind in [Kind::Own, Kind::Storage] {
            let mut work = Vec::new();
            for rank in group.ranks() {
                let (device, x) = (
                    rank.device()?,
                    Placed::new(rank, kind, 0, &[0; SLOW_WORDS])?,
                );
                let fill = gpu::slow_fill(device, rank.index() as u32 + 1);
                let fill = gpu::dispatch(device, &fill, &[x.buffer.binding()?], SLOW_WORKGROUPS);
                let [first, second] = [(); 2].map(|()| increment(rank, &x.buffer));
                work.push((Mutex::new(vec![vec![second?], vec![fill, first?]]), x));
            }
            let next = |rank| entry(&group, &work, rank).0.lock().unwrap().pop().unwrap();
            let buffers = Vec::from_iter(work.iter().map(|(_, x)| &x.buffer));
            group.submit_and_all_reduce(group.ranks().iter().map(next), &buffers, Op::Sum)?;
            group.run(|rank| {
                let (commands, x) = entry(&group, &work, rank);
                let commands = commands.lock().unwrap().pop().unwrap();
                rank.submit_and_all_reduce(commands, &x.buffer, Op::Sum)
            })?;
            let expected = [&[12u32; 64][..], &[6; SLOW_WORDS - 64]].concat();
            (work.iter()).try_for_each(|(_, x)| x.expect(&expected, format_args!("{kind:?}")))?;
        }
        Ok(())
    }
    on_every_path(2, test);
    on(&[SwiftShader, Gl], test);
}

#[test]
fn a_round_of_a_kernel_and_a_small_call_saves_a_submit() {
    on(&[Lavapipe; 2], |builder| {
        for memory in [Memory::Auto, Memory::Discrete] {
            let group = builder.clone().memory(memory).build()?;
            let (xs, queue) = (upload(&group, |_| vec![0; 64])?, group.ranks()[0].queue()?);
            // A long wait may take an empty submit, so the fewest count.
            let mut fewest = [u64::MAX; 2];
            for is_shared in [false, true].repeat(10) {
                let commands = (group.ranks().iter().zip(&xs)).map(|(rank, x)| increment(rank, x));
                let commands = commands.collect::<Result<Vec<_>>>()?;
                let before = gpu::count_submits(queue);
                if is_shared {
                    group.submit_and_all_reduce(commands.into_iter().map(Some), &xs, Op::Sum)?;
                } else {
                    for (rank, commands) in group.ranks().iter().zip(commands) {
                        rank.queue()?.submit([commands]);
                    }
                    group.all_reduce(&xs, Op::Sum)?;
                }
                let fewest = &mut fewest[usize::from(is_shared)];
                *fewest = (gpu::count_submits(queue) - before).min(*fewest);
            }
            assert!(fewest[1] < fewest[0], "{memory}: {fewest:?}");
            expect_all(&xs, &[(2 << 20) - 2; 64])?;
        }
        Ok(())
    });
}

#[test]
fn a_peer_needs_no_commands_and_no_wgpu() {
    on(&[Lavapipe, Lavapipe, Cpu], |builder| {
        let group = builder.build()?;
        let (xs, first) = (upload(&group, |_| vec![1; 64])?, &group.ranks()[0]);
        group.submit_and_all_reduce([Some(increment(first, &xs[0])?), None, None], &xs, Op::Sum)?;
        group.run(|rank| match (rank.index(), &xs[rank.index()]) {
            (0, x) => rank.submit_and_all_reduce([increment(rank, x)?], x, Op::Sum),
            (_, x) => rank.all_reduce(x, Op::Sum),
        })?;
        expect_all(&xs, &[13; 64])?;

        let misplaced = [None, None, Some(increment(first, &xs[0])?)];
        let call = group.submit_and_all_reduce(misplaced, &xs, Op::Sum);
        expect_error(call, ErrorKind::Invalid, &["rank 2", "not a wgpu device"]);
        let call = group.submit_and_all_reduce([[increment(first, &xs[0])?]], &xs, Op::Sum);
        expect_error(call, ErrorKind::Invalid, &["`commands` has 1 entries"]);
        group.all_reduce(&xs, Op::Sum)?;
        expect_all(&xs, &[39; 64])
    });
}

#[test]
fn the_commands_run_even_if_their_call_moves_nothing_or_fails() {
    on(&[Lavapipe; 2], |builder| {
        let group = builder.timeout(Duration::from_secs(2)).build()?;
        let first = &group.ranks()[0];
        let plain = gpu::buffer(first.device()?, 256, COPYABLE | wgpu::BufferUsages::STORAGE);
        let (counter, xs) = (first.wrap(&plain, ..)?, upload(&group, |_| vec![1u32; 2])?);
        let call = |lens: [usize; 2]| {
            let buffers = [xs[0].slice(..lens[0])?, xs[1].slice(..lens[1])?];
            let commands = [Some(increment(first, &counter)?), None];
            group.submit_and_all_reduce(commands, &buffers, Op::Sum)
        };
        call([0, 0])?;
        assert_eq!(gpu::read::<u32>(first, &plain)?, [1; 64]);
        expect_error(call([1, 2]), ErrorKind::Mismatch, &[]);
        assert_eq!(gpu::read::<u32>(first, &plain)?, [2; 64]);
        let alone = first.submit_and_all_reduce([increment(first, &counter)?], &xs[0], Op::Sum);
        expect_error(alone, ErrorKind::Timeout, &["rank 1"]);
        assert_eq!(gpu::read::<u32>(first, &plain)?, [3; 64]);
        expect_error(call([2, 2]), ErrorKind::Timeout, &["rank 1"]);
        assert_eq!(gpu::read::<u32>(first, &plain)?, [4; 64]);
        Ok(())
    });
}

#[test]
fn in_a_sub_group_the_commands_wait_for_no_peer() {
    on(&[Lavapipe; 3], |builder| {
        let group = builder.build()?;
        let first = &group.ranks()[0];
        let plain = gpu::buffer(first.device()?, 256, COPYABLE | wgpu::BufferUsages::STORAGE);
        let (counter, xs) = (first.wrap(&plain, ..)?, upload(&group, |_| vec![1u32; 2])?);
        let pair = group.split(&[Some(0), Some(0), None])?.remove(0);
        pair.run(|rank| {
            let x = &xs[rank.index()];
            if rank.index() == 0 {
                return rank.submit_and_all_reduce([increment(rank, &counter)?], x, Op::Sum);
            }
            let deadline = Instant::now() + Duration::from_secs(60);
            while gpu::read::<u32>(first, &plain)? != [1; 64] {
                assert!(Instant::now() < deadline, "the commands were held back");
            }
            rank.all_reduce(x, Op::Sum)
        })?;
        expect_all(&xs[..2], &[2; 2])
    });
}

#[test]
fn a_peer_may_wait_for_the_commands_before_it_makes_the_call() {
    on(&[Lavapipe; 2], |builder| {
        let group = builder.timeout(Duration::from_secs(20)).build()?;
        let first = &group.ranks()[0];
        let plain = gpu::buffer(first.device()?, 256, COPYABLE | wgpu::BufferUsages::STORAGE);
        let (counter, xs) = (first.wrap(&plain, ..)?, upload(&group, |_| vec![1u32; 2])?);
        group.run(|rank| {
            let x = &xs[rank.index()];
            if rank.index() == 0 {
                return rank.submit_and_all_reduce([increment(rank, &counter)?], x, Op::Sum);
            }
            while gpu::read::<u32>(first, &plain)? != [1; 64] {}
            rank.all_reduce(x, Op::Sum)
        })?;
        expect_all(&xs, &[2; 2])
    });
}

#[test]
fn commands_that_wgpu_refuses_end_the_group_with_its_reason() {
    if needs_wgpu() {
        return;
    }
    on(&[Lavapipe; 2], |builder| {
        // The call moves data, moves none, or is a mismatch; or the commands are rank 0's.
        for (lens, owner, reason) in [
            ([4, 4], 1, "destroyed"),
            ([0, 0], 1, "destroyed"),
            ([4, 2], 1, "destroyed"),
            ([4, 4], 0, "Device"),
        ] {
            let group = builder.clone().build()?;
            let (xs, device) = (
                upload(&group, |rank| vec![1u32; lens[rank]])?,
                group.ranks()[owner].device()?,
            );
            let plain = gpu::buffer(device, 4, COPYABLE);
            let mut encoder = device.create_command_encoder(&Default::default());
            encoder.clear_buffer(&plain, 0, None);
            let commands = [None, Some(encoder.finish())];
            if reason == "destroyed" {
                plain.destroy();
            }
            let call = group.submit_and_all_reduce(commands, &xs, Op::Sum);
            expect_error(call, ErrorKind::Device, &["rank 1", reason]);
            expect_error(group.barrier(), ErrorKind::Device, &[reason]);
        }
        Ok(())
    });
}
