//! Calls that return at once: their handles, guards and conflicts.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use allfold::ErrorKind::{Invalid, Timeout};
use allfold::wgpu30::{BufferExt, RankExt};
use allfold::{Builder, Op, Pending, Rank, Result};

use crate::harness::Driver::*;
use crate::harness::buffers::{Kind, Placed, expect_all, upload};
use crate::harness::gpu::{self, SLOW_WORDS, SLOW_WORKGROUPS};
use crate::harness::job::{PLACE, by_rank, entry, finish, in_step};
use crate::harness::{expect_error, on, on_cpus_and_gpus, on_every_path};

const PATIENCE: Duration = Duration::from_secs(60);

/// Sends when it is woken or dropped.
struct Bell(mpsc::Sender<()>);

impl Bell {
    fn new() -> (Self, mpsc::Receiver<()>) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender), receiver)
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

impl Drop for Bell {
    fn drop(&mut self) {
        let _ = self.0.send(());
    }
}

fn poll_until_done(pending: &Pending) {
    let start = std::time::Instant::now();
    while !pending.is_done() {
        assert!(start.elapsed() < PATIENCE, "the call never ended");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_handle_can_be_polled_awaited_or_waited_for_on_another_thread() {
    on_every_path(3, |builder| {
        let group = builder.build()?;
        let buffers = upload(&group, |rank| vec![rank as f32 + 1.0; 1000])?;
        let start = |r| {
            by_rank(&group, r, |rank| {
                rank.start()
                    .all_reduce(entry(&group, &buffers, rank), Op::Sum)
            })
        };
        let (polled, mut awaited) = (start(0)?, start(1)?);
        let (bell, woken) = Bell::new();
        let waker = Waker::from(Arc::new(bell));
        if let Some(awaited) = &mut awaited {
            // Only the waker of the latest poll counts.
            for waker in [Waker::noop(), &waker] {
                let context = &mut Context::from_waker(waker);
                assert!(pin!(&mut *awaited).poll(context).is_pending());
            }
        }
        assert!(!polled.iter().any(Pending::is_done));
        in_step(&group)?;

        // No thread waits, so the call must make progress by itself.
        let (sent, mut reports) = (start(2)?, Vec::new());
        if let Some(awaited) = awaited {
            woken.recv_timeout(PATIENCE).unwrap();
            let Poll::Ready(report) = pin!(awaited).poll(&mut Context::from_waker(&waker)) else {
                panic!("it was woken for nothing");
            };
            reports.push(report?);
        }
        if let Some(polled) = polled {
            poll_until_done(&polled);
            reports.push(polled.wait()?);
        }
        if let Some(sent) = sent {
            reports.push(std::thread::spawn(|| sent.wait()).join().unwrap()?);
        }
        assert_eq!(reports, vec![reports[0]; buffers.len()]);
        expect_all(&buffers, &[6.0; 1000])
    });
}

#[test]
fn many_different_calls_are_in_flight_and_waited_for_in_any_order() {
    on_every_path(3, |builder| {
        builder.chunk_bytes(1024).build()?.run(|rank| {
            let (r, mut calls) = (rank.index(), Vec::new());
            for turn in 0..60 {
                let (root, len) = (turn % 3, 1 + 29 * turn);
                let value = |rank: usize| (10 * turn + rank) as u32;
                let x = Placed::new(rank, Kind::ALL[turn / 5 % 3], r, &vec![value(r); len])?;
                let (y, start) = (rank.zeros(len)?, rank.start());
                let (pending, result) = match turn % 5 {
                    0 | 1 => (start.all_reduce(&x.buffer, Op::Sum)?, 3 * value(1)),
                    2 => (start.broadcast(&x.buffer, root)?, value(root)),
                    3 => {
                        y.write(&vec![value(r); len])?;
                        let (to, from) = ((r + 1) % 3, (r + 2) % 3);
                        (start.send_receive(&y, to, &x.buffer, from)?, value(from))
                    }
                    _ => (start.barrier()?, value(r)),
                };
                calls.push((pending, x, vec![result; len]));
            }
            calls.rotate_left(20 * r);
            for (pending, x, expected) in calls.into_iter().rev() {
                pollster::block_on(pending)?;
                x.expect(&expected, format_args!("the call of {}", expected.len()))?;
            }
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn a_guard_lives_exactly_as_long_as_its_call() {
    on_cpus_and_gpus(2, |builder| {
        let group = builder.build()?;
        let buffers = upload(&group, |_| vec![1u32; 4])?;
        let start = |rank: &Rank, op| {
            let (guard, dropped) = Bell::new();
            let start = rank.start().hold(guard);
            Ok((
                start.all_reduce(entry(&group, &buffers, rank), op)?,
                dropped,
            ))
        };
        let first_dropped = by_rank(&group, 0, |rank| {
            let (detached, dropped) = start(rank, Op::Sum)?;
            drop(detached);
            assert!(dropped.try_recv().is_err());
            Ok(dropped)
        })?;
        by_rank(&group, 1, |rank| {
            let (waited, dropped) = start(rank, Op::Sum)?;
            waited.wait()?;
            assert_eq!(dropped.try_recv(), Ok(()));
            Ok(())
        })?;
        if let Some(dropped) = first_dropped {
            dropped.recv_timeout(PATIENCE).unwrap();
        }

        // A call that fails lets go too, with its handle still there.
        let differing = |rank: &Rank| start(rank, [Op::Min, Op::Max][rank.index()]);
        let calls = group.ranks().iter().map(differing);
        for (pending, dropped) in calls.collect::<Result<Vec<_>>>()? {
            dropped.recv_timeout(PATIENCE).unwrap();
            assert!(pending.wait().is_err());
        }
        expect_all(&buffers, &[2; 4])
    });
}

#[test]
fn a_guard_may_panic_or_hold_the_last_handle_of_its_group() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            // `panic!` would end a job.
            std::panic::resume_unwind(Box::new("a guard panics on purpose"));
        }
    }
    on_cpus_and_gpus(2, |builder| {
        let group = builder.build()?;
        let buffers = upload(&group, |_| vec![1u32; 4])?;
        (group.start().hold(Bomb).all_reduce(&buffers, Op::Sum)?).wait()?;
        let start = group.start().hold(group.clone());
        let pending = start.all_reduce(&buffers, Op::Sum)?;
        drop(group);
        poll_until_done(&pending);
        pending.wait()?;
        expect_all(&buffers, &[4; 4])
    });
}

#[test]
fn the_bytes_of_a_pending_call_are_its_own() {
    on_cpus_and_gpus(2, |builder| {
        let group = builder.build()?;
        let [x, y] = [0, 1].map(|_| upload(&group, |_| vec![1u8; 12]));
        let (x, y) = (x?, y?);
        let sum = |rank: &Rank, input: usize, output: usize| {
            let input = entry(&group, &x, rank).slice(input..input + 4)?;
            let output = entry(&group, &y, rank).slice(output..output + 4)?;
            rank.start().all_reduce_into(&input, &output, Op::Sum)
        };
        let early = by_rank(&group, 0, |rank| {
            let first = sum(rank, 0, 0)?;
            expect_error(y[0].to_vec(), Invalid, &["pending"]);
            expect_error(x[0].write(&[0; 12]), Invalid, &["pending"]);
            expect_error(sum(rank, 4, 3), Invalid, &["0..4", "3..7", "pending"]);
            expect_error(
                rank.start().all_reduce(&x[0], Op::Sum),
                Invalid,
                &["pending"],
            );
            // Reading what another call reads is no conflict.
            let second = sum(rank, 2, 4)?;
            expect_all(&x, &[1; 12])?;
            Ok([first, second].map(Some))
        })?;
        by_rank(&group, 1, |rank| {
            let words = ["rank 0", "pending"];
            sum(rank, 0, 0)?.wait()?;
            expect_error(sum(rank, 4, 3)?.wait(), Invalid, &words);
            expect_error(
                rank.all_reduce(entry(&group, &x, rank), Op::Sum),
                Invalid,
                &words,
            );
            sum(rank, 2, 4)?.wait()
        })?;
        early.map_or(Ok(()), finish)?;
        expect_all(&y, &[2, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1])
    });
}

#[test]
fn the_users_kernel_completes_while_a_peer_is_absent() {
    fn test(builder: Builder) -> Result<()> {
        let group = builder.build()?;
        for kind in Kind::ALL {
            let started = by_rank(&group, 0, |early| {
                let x = Placed::new(early, kind, 0, &[1u32; 3000])?;
                let pending = early.start().all_reduce(&x.buffer, Op::Sum)?;
                let y = Placed::new(early, Kind::Storage, 0, &[0u32; SLOW_WORDS])?;
                let (device, bindings) = (early.device()?, [y.buffer.binding()?]);
                let fill = gpu::dispatch(
                    device,
                    &gpu::slow_fill(device, 5),
                    &bindings,
                    SLOW_WORKGROUPS,
                );
                early.queue()?.submit([fill]);
                expect_all(std::slice::from_ref(&y.buffer), &[5; SLOW_WORDS])?;
                assert!(!pending.is_done());
                Ok((pending, x))
            })?;
            by_rank(&group, 1, |late| {
                late.all_reduce(&late.upload(&[2u32; 3000])?, Op::Sum)
            })?;
            if let Some((pending, x)) = started {
                pending.wait()?;
                x.expect(&[3; 3000], format_args!("{kind:?}"))?;
            }
        }
        Ok(())
    }
    on_every_path(2, test);
    on(&[Gl, Cpu], test);
}

#[test]
fn a_call_that_is_awaited_or_polled_has_a_deadline_too() {
    on(&[Cpu; 2], |builder| {
        let builder = builder.timeout(Duration::from_millis(200));
        for awaits in [true, false] {
            let group = builder.build()?;
            by_rank(&group, 0, |rank| {
                let mut pending = rank.start().barrier()?;
                // The deadline runs only from the first look.
                std::thread::sleep(Duration::from_millis(300));
                if awaits {
                    let (bell, woken) = Bell::new();
                    let waker = Waker::from(Arc::new(bell));
                    if pin!(&mut pending)
                        .poll(&mut Context::from_waker(&waker))
                        .is_pending()
                    {
                        woken.recv_timeout(PATIENCE).unwrap();
                    }
                } else {
                    poll_until_done(&pending);
                }
                let result = pollster::block_on(pending);
                Ok(expect_error(result, Timeout, &["barrier", "rank 1 never"]))
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_started_call_that_no_one_waits_for_may_outlast_the_timeout() {
    on(&[Cpu; 2], |builder| {
        // In a job, the call that succeeds needs another process within this time.
        let timeout = Duration::from_millis(if PLACE.is_some() { 2000 } else { 100 });
        let group = builder.timeout(timeout).build()?;
        let early = by_rank(&group, 0, |rank| rank.start().barrier())?;
        std::thread::sleep(timeout + Duration::from_millis(200));
        by_rank(&group, 1, Rank::barrier)?;
        finish([early])
    });
}

#[test]
fn sends_pair_up_in_order_and_apart_from_collectives() {
    on_cpus_and_gpus(2, |builder| {
        builder.build()?.run(|rank| {
            let parts = (0..3).map(|turn| rank.upload(&[10 * rank.index() as u16 + turn; 5]));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            if rank.index() == 0 {
                let sends = [0, 1, 2].map(|turn| rank.start().send(&parts[turn], 1));
                rank.barrier()?;
                return sends
                    .into_iter()
                    .try_for_each(|send| send?.wait().map(drop));
            }
            rank.barrier()?;
            for (turn, part) in (0..).zip(&parts) {
                rank.receive(part, 0)?;
                assert_eq!(part.to_vec()?, [turn; 5]);
            }
            Ok(())
        })?;
        Ok(())
    });
}
