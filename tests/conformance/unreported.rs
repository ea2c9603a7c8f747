//! The error of a started call comes out somewhere, also if no one waits for the call.

use allfold::ErrorKind::{Aborted, Mismatch};
use allfold::wgpu30::RankExt;
use allfold::{Buffer, Group, Op, Result};

use crate::harness::Driver::*;
use crate::harness::buffers::{expect_all, upload};
use crate::harness::job::{by_rank, here};
use crate::harness::{expect_error, gpu, on, on_cpus_and_gpus};

const WORDS: [&str; 3] = ["started call", "rank 0 passed 4 u32", "rank 1 passed 5 u32"];

/// Buffers of ones, of which the first elements were in a call that failed and was dropped.
fn after_a_dropped_mismatch(group: &Group) -> Result<Vec<Buffer<u32>>> {
    let buffers = upload(group, |_| vec![1u32; 8])?;
    for (rank, x) in group.ranks().iter().zip(&buffers) {
        drop((rank.start()).all_reduce(&x.slice(..4 + rank.index())?, Op::Sum)?);
    }
    group.barrier()?;
    Ok(buffers)
}

#[test]
fn d12_a_read_of_the_output_returns_the_error_of_a_dropped_call_once() {
    on_cpus_and_gpus(2, |builder| {
        let group = builder.build()?;
        let buffers = after_a_dropped_mismatch(&group)?;
        let end = 4 + here(&group).start;
        assert_eq!(buffers[0].slice(end..)?.to_vec()?, [1; 8][end..]);
        assert_eq!(group.ranks()[0].upload(&[7u32; 8])?.to_vec()?, [7; 8]);
        for x in &buffers {
            expect_error(x.to_vec(), Mismatch, &WORDS);
        }
        expect_all(&buffers, &[1; 8])?;
        group.synchronize()?;

        let x = group.join(&after_a_dropped_mismatch(&group)?)?;
        expect_error(x.sum(), Mismatch, &WORDS);
        assert_eq!(x.sum()?, 16);
        let x = after_a_dropped_mismatch(&group)?.remove(0);
        expect_error(x.into_vec(), Mismatch, &WORDS);
        Ok(())
    });
}

#[test]
fn d12_synchronize_returns_the_error_of_a_dropped_call_once() {
    on_cpus_and_gpus(2, |builder| {
        let group = builder.build()?;
        let buffers = after_a_dropped_mismatch(&group)?;
        for rank in group.ranks() {
            expect_error(rank.synchronize(), Mismatch, &WORDS);
            rank.synchronize()?;
        }
        expect_all(&buffers, &[1; 8])?;
        // One answer covers many calls, whose buffers are gone.
        for _ in 0..300 {
            after_a_dropped_mismatch(&group)?;
        }
        expect_error(group.synchronize(), Mismatch, &WORDS);
        group.synchronize()
    });
}

#[test]
fn an_error_that_a_handle_returns_does_not_come_again() {
    on(&[Cpu; 2], |builder| {
        let group = builder.build()?;
        let buffers = upload(&group, |rank| vec![1u32; 4 + rank])?;
        let start = |_| group.start().all_reduce(&buffers, Op::Sum);
        let calls = (0..300).map(start).collect::<Result<Vec<_>>>()?;
        group.synchronize()?;
        for pending in calls {
            expect_error(pending.wait(), Mismatch, &WORDS[1..]);
        }
        group.synchronize()?;
        assert_eq!(buffers[0].to_vec()?, [1; 4]);
        Ok(())
    });
}

#[test]
fn d12_the_end_of_a_group_stops_a_read_only_if_nothing_has_told_of_it() {
    on(&[Cpu; 2], |builder| {
        for is_told in [true, false] {
            let group = builder.build()?;
            let x = group.ranks()[0].upload(&[1u32; 4])?;
            let y = group.ranks()[0].upload(&[1u32; 4])?;
            for buffer in [&x, &y] {
                drop(group.ranks()[0].start().all_reduce(buffer, Op::Sum)?);
            }
            if is_told {
                group.abort();
                // Another thread knows nothing of that.
                let read = std::thread::scope(|scope| scope.spawn(|| x.to_vec()).join());
                expect_error(read.unwrap(), Aborted, &["started call"]);
            } else {
                drop(group);
                for buffer in [&x, &y] {
                    expect_error(buffer.to_vec(), Aborted, &["started call", "dropped"]);
                }
            }
            expect_all(&[x, y], &[1; 4])?;
        }
        Ok(())
    });
}

#[test]
fn d12_the_error_stays_with_a_plain_buffer_that_is_wrapped_again() {
    on(&[Lavapipe, Cpu], |builder| {
        let group = builder.build()?;
        let plain = by_rank(&group, 0, |rank| {
            let plain = gpu::buffer(rank.device()?, 16, gpu::COPYABLE);
            drop((rank.start()).all_reduce(&rank.wrap::<u32>(&plain, ..)?, Op::Sum)?);
            Ok((rank, plain))
        })?;
        by_rank(&group, 1, |rank| {
            let peer = rank.all_reduce(&rank.zeros::<u32>(5)?, Op::Sum);
            Ok(expect_error(peer, Mismatch, &WORDS[1..]))
        })?;
        // In a job, the dropped call has failed for certain only once a later one is done.
        group.barrier()?;
        if let Some((rank, plain)) = plain {
            expect_error(rank.wrap::<u32>(&plain, 1..2)?.to_vec(), Mismatch, &WORDS);
        }
        Ok(())
    });
}
