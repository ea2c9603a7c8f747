//! Deadlines and aborts behind the user's own work. On lavapipe a submit itself waits for the one
//! before, so only the rig's queues can be busy while the host goes on.

use std::time::Duration;

use allfold::ErrorKind::{Aborted, Timeout};
use allfold::wgpu30::{BufferExt, RankExt, wgpu};
use allfold::{Engine, Link, Op, Rank, Result};

use crate::harness::buffers::{expect_all, upload};
use crate::harness::rig::on_rig;
use crate::harness::{expect_error, gpu};

/// Runs `test` while the rank's queue has long work, and checks that it did not outlast that work.
fn behind_long_work(rank: &Rank, test: impl FnOnce() -> Result<()>) -> Result<()> {
    let (device, x) = (rank.device()?, rank.zeros::<u32>(gpu::SLOW_WORDS)?);
    let (fill, bindings) = (gpu::slow_fill(device, 1), [x.binding()?]);
    let fill = |_| gpu::dispatch(device, &fill, &bindings, gpu::SLOW_WORKGROUPS);
    let busy = rank.queue()?.submit([(); 100].map(fill));
    test()?;
    let until_done = |timeout| wgpu::PollType::Wait {
        submission_index: Some(busy.clone()),
        timeout,
    };
    let is_busy = device.poll(until_done(Some(Duration::ZERO))).is_err();
    device.poll(until_done(None)).unwrap();
    assert!(is_busy, "the call outlasted the user's work");
    Ok(())
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_queue_that_is_stuck_gives_a_timeout_and_no_wait_outlasts_an_abort() {
    let cases = [
        (1, Timeout, "did not finish"),
        (120_000, Aborted, "aborted"),
    ];
    for (timeout_ms, kind, word) in cases {
        on_rig("nvidia,radv", |_, builder| {
            let group = builder.timeout(Duration::from_millis(timeout_ms)).build()?;
            behind_long_work(&group.ranks()[1], || {
                let pending = group.start().barrier()?;
                if kind == Aborted {
                    std::thread::sleep(Duration::from_millis(20));
                    group.abort();
                }
                expect_error(pending.wait(), kind, &[word]);
                expect_error(group.barrier(), kind, &[word]);
                Ok(())
            })
        });
    }
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_first_reduction_keeps_its_deadline() {
    on_rig("nvidia", |_, builder| {
        let builder = builder.engine(Engine::Device);
        let group = builder.timeout(Duration::from_millis(1)).build()?;
        let rank = &group.ranks()[0];
        let array = group.join(&[rank.zeros::<u32>(4096)?])?;
        behind_long_work(rank, || {
            expect_error(array.sum(), Timeout, &["sum: rank 0", "1ms"]);
            Ok(())
        })
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn after_an_abort_no_rank_waits_for_the_kernel_of_a_peer_on_its_card() {
    on_rig("nvidia", |_, builder| {
        let group = builder.ranks(2).link(Link::OpaqueFd).build()?;
        let buffers = upload(&group, |rank| vec![rank as u8; 1 << 20])?;
        group.broadcast(&buffers, 1)?;
        behind_long_work(&group.ranks()[1], || {
            let pending = group.start().broadcast(&buffers, 1)?;
            std::thread::sleep(Duration::from_millis(20));
            group.abort();
            expect_error(pending.wait(), Aborted, &[]);
            expect_all(&buffers[..1], &vec![1; 1 << 20])
        })
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn h9_ranks_do_not_wait_for_the_kernel_of_one_that_has_no_part_in_their_call() {
    on_rig("nvidia,radv,intel", |_, builder| {
        let group = builder.build()?;
        let x = upload(&group, |rank| vec![rank as u32; 4])?;
        let pairs = group.split(&[None, Some(0), Some(0)])?;
        let y = upload(&pairs[0], |_| vec![1u32; 4])?;
        let busy = &group.ranks()[0];
        behind_long_work(busy, || {
            // The last copy of this call stands behind the kernel, in a slot that the next wants.
            group.send(1, &x[1], 0, &x[0])?;
            x[1].write(&[7; 4])?;
            group.send(1, &x[1], 2, &x[2])?;
            pairs[0].all_reduce(&y, Op::Sum)?;
            expect_all(&y, &[2; 4])
        })?;
        expect_all(&x[..1], &[1; 4]).and(expect_all(&x[1..], &[7; 4]))
    });
}
