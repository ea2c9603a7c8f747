//! Calls from wgpu's callbacks, which allfold's own submits and polls run too.

use std::sync::mpsc;
use std::time::Duration;

use allfold::ErrorKind::{Aborted, Invalid, Timeout};
use allfold::wgpu30::{RankExt, wgpu};
use allfold::{Engine, Group, Memory, Op, Pending, Rank, Result};

use crate::harness::Driver::*;
use crate::harness::buffers::{expect_all, upload};
use crate::harness::{expect_error, on};

/// Has the next submit on `rank`'s queue run `callback`. What is returned waits for its value.
pub(crate) fn in_next_submit<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
    rank: &Rank,
    callback: F,
) -> Result<impl FnOnce() -> T + use<T, F>> {
    rank.synchronize()?;
    rank.device()?
        .poll(wgpu::PollType::wait_indefinitely())
        .unwrap();
    let (sender, value) = mpsc::channel();
    rank.queue()?
        .on_submitted_work_done(move || drop(sender.send(callback())));
    Ok(move || value.recv_timeout(Duration::from_secs(60)).unwrap())
}

#[test]
fn a_blocking_call_within_a_collective_fails_on_every_rank_and_takes_its_turn() {
    on(&[Lavapipe, Cpu], |builder| {
        let group = builder.build()?;
        let buffers = upload(&group, |_| vec![1u32; 4])?;
        let (rank, x) = (group.ranks()[0].clone(), buffers[0].clone());
        let refused = in_next_submit(&group.ranks()[0], move || rank.all_reduce(&x, Op::Sum))?;
        group.barrier()?;
        let words = ["all_reduce", "rank 0", "callback"];
        expect_error(refused(), Invalid, &words);
        expect_error(
            group.ranks()[1].all_reduce(&buffers[1], Op::Sum),
            Invalid,
            &words,
        );
        expect_all(&buffers, &[1; 4])?;
        group.all_reduce(&buffers, Op::Sum)?;
        expect_all(&buffers, &[2; 4])
    });
}

#[test]
fn h2_a_wait_or_an_await_within_a_collective_fails_and_its_call_goes_on() {
    for wait in [Pending::wait, pollster::block_on::<Pending>] {
        on(&[Lavapipe, Cpu], |builder| {
            let group = builder.build()?;
            let buffers = upload(&group, |_| vec![1u32; 4])?;
            let (same, xs) = (group.clone(), buffers.clone());
            let refused = in_next_submit(&group.ranks()[0], move || {
                same.start().all_reduce(&xs, Op::Sum).map(wait)
            })?;
            group.barrier()?;
            expect_error(refused()?, Invalid, &["wait", "callback"]);
            group.barrier()?;
            expect_all(&buffers, &[2; 4])
        });
    }
}

#[test]
fn h2_a_loop_that_polls_within_a_collective_ends_at_the_deadline() {
    on(&[Lavapipe, Cpu], |builder| {
        let group = builder.timeout(Duration::from_secs(2)).build()?;
        let same = group.clone();
        let polled = in_next_submit(&group.ranks()[0], move || {
            let pending = same.start().barrier()?;
            while !pending.is_done() {
                std::thread::sleep(Duration::from_millis(1));
            }
            pending.wait()
        })?;
        let _ = group.barrier();
        expect_error(polled(), Timeout, &["polling", "callback"]);
        Ok(())
    });
}

#[test]
fn h2_a_guard_that_waits_for_a_call_of_its_own_batch_gets_an_error() {
    struct Waiter(mpsc::Receiver<Pending>, mpsc::Sender<Result<()>>);
    impl Drop for Waiter {
        fn drop(&mut self) {
            let _ = self.1.send(self.0.recv().unwrap().wait().map(drop));
        }
    }
    on(&[Cpu; 2], |builder| {
        let group = builder.build()?;
        // On a busy machine the first call may run before the second is started. Then they are
        // two batches, and the wait succeeds.
        for _ in 0..100 {
            let [x, y] = [0, 1].map(|_| upload(&group, |_| vec![1u32; 4]));
            let (x, y) = (x?, y?);
            let ((give, taken), (tell, told)) = (mpsc::channel(), mpsc::channel());
            let first = (group.start().hold(Waiter(taken, tell))).all_reduce(&x, Op::Sum)?;
            give.send(group.start().all_reduce(&y, Op::Sum)?).unwrap();
            let waited = told.recv_timeout(Duration::from_secs(60)).unwrap();
            first.wait().and(group.barrier())?;
            expect_all(&y, &[2; 4])?;
            if waited.is_err() {
                expect_error(waited, Invalid, &["wait", "guard"]);
                return Ok(());
            }
        }
        panic!("two calls that were started in a row never shared a batch");
    });
}

#[test]
fn a_callback_within_a_collective_may_start_a_call_and_drop_the_group() {
    on(&[Lavapipe, Cpu], |builder| {
        // This thread or the group's own may be the one that runs the callback.
        for _ in 0..8 {
            let group = builder.build()?;
            let buffers = upload(&group, |_| vec![1u32; 4])?;
            let (xs, (give, last_handle)) = (buffers.clone(), mpsc::channel::<Group>());
            let started = in_next_submit(&group.ranks()[0], move || {
                last_handle.recv().unwrap().start().all_reduce(&xs, Op::Sum)
            })?;
            let barrier = group.start().barrier()?;
            give.send(group).unwrap();
            barrier.wait()?;
            started()?.wait()?;
            expect_all(&buffers, &[2; 4])?;
        }
        Ok(())
    });
}

#[test]
fn an_abort_stops_a_reduction_that_downloads_its_shard() {
    on(&[Lavapipe], |builder| {
        let group = builder
            .engine(Engine::Host)
            .memory(Memory::Discrete)
            .build()?;
        // Several downloads, of which the last is short.
        let len = (9u32 << 20) + 3;
        let x = group.shard(&Vec::from_iter(0..len))?;
        assert_eq!(x.sum()?, (0..len).fold(0, u32::wrapping_add));
        let same = group.clone();
        let aborted = in_next_submit(&group.ranks()[0], move || same.abort())?;
        expect_error(x.sum(), Aborted, &["sum", "aborted"]);
        aborted();
        Ok(())
    });
}
