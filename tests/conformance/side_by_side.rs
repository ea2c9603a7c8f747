//! Calls on different ranks run at once, and calls that share a rank keep their order.

use std::sync::mpsc;
use std::time::Duration;

use allfold::ErrorKind::{Aborted, Mismatch, Timeout};
use allfold::{Group, Memory, Op, Pending, Result};

use crate::callbacks::in_next_submit;
use crate::harness::Driver::*;
use crate::harness::buffers::{expect_all, upload};
use crate::harness::job::parts;
use crate::harness::values::Random;
use crate::harness::{expect_error, on, on_every_path};

const PATIENCE: Duration = Duration::from_secs(60);
const PAIRS: [Option<usize>; 4] = [Some(0), Some(0), Some(1), Some(1)];

/// Checks a blocking call on `pair`, and one that no thread runs but the group's own.
fn sum_both_ways(pair: &Group) -> Result<()> {
    let buffers = upload(pair, |_| vec![1u32; 4])?;
    pair.all_reduce(&buffers, Op::Sum)?;
    pollster::block_on(pair.start().all_reduce(&buffers, Op::Sum)?)?;
    expect_all(&buffers, &[4; 4])
}

/// A callback that blocks stands for a long kernel: both keep a batch in a submit.
#[test]
fn h9_a_batch_that_is_held_up_holds_up_no_other_ranks() {
    for is_awaited in [false, true] {
        on(&[Lavapipe; 4], |builder| {
            let group = builder.memory(Memory::Discrete).build()?;
            let pairs = group.split(&PAIRS)?;
            let slow = upload(&pairs[0], |_| vec![1u32; 4])?;
            let ((enter, entered), (release, released)) = (mpsc::channel(), mpsc::channel());
            let was_released = in_next_submit(&group.ranks()[0], move || {
                enter.send(()).unwrap();
                released.recv_timeout(PATIENCE).is_ok()
            })?;
            std::thread::scope(|scope| {
                let held = scope.spawn(|| match is_awaited {
                    true => pairs[0].all_reduce(&slow, Op::Sum),
                    false => pollster::block_on(pairs[0].start().all_reduce(&slow, Op::Sum)?),
                });
                entered.recv_timeout(PATIENCE).unwrap();
                let behind = pairs[0].start().barrier()?;
                sum_both_ways(&pairs[1])?;
                assert!(!behind.is_done());
                release.send(()).unwrap();
                held.join().unwrap().and(behind.wait())
            })?;
            assert!(was_released());
            expect_all(&slow, &[2; 4])
        });
    }
}

#[test]
fn h8_a_guard_that_blocks_or_calls_allfold_holds_up_nothing_else() {
    struct Guard(Group, mpsc::Sender<()>, mpsc::Receiver<()>);
    impl Drop for Guard {
        fn drop(&mut self) {
            let _ = self.0.synchronize();
            self.1.send(()).unwrap();
            self.2.recv_timeout(PATIENCE).unwrap();
        }
    }
    on(&[Cpu; 2], |builder| {
        let group = builder.build()?;
        for (fails, is_aborted) in [(false, false), (true, false), (true, true)] {
            let buffers = upload(&group, |rank| vec![1u32; 4 + rank * usize::from(fails)])?;
            let ((enter, entered), (release, released)) = (mpsc::channel(), mpsc::channel());
            let guard = Guard(group.clone(), enter, released);
            let held = (group.ranks()[0].start().hold(guard)).all_reduce(&buffers[0], Op::Sum)?;
            std::thread::scope(|scope| {
                scope.spawn(|| match is_aborted {
                    true => group.abort(),
                    false => drop(group.ranks()[1].all_reduce(&buffers[1], Op::Sum)),
                });
                entered.recv_timeout(PATIENCE).unwrap();
                let others = sum_both_ways(&group);
                release.send(()).unwrap();
                match (fails, is_aborted) {
                    (false, _) => return others.and(held.wait().map(drop)),
                    (_, false) => drop(expect_error(others.and(held.wait()), Mismatch, &[])),
                    (_, true) => drop(expect_error(others.or(held.wait().map(drop)), Aborted, &[])),
                }
                Ok(())
            })?;
        }
        Ok(())
    });
}

/// Every set of ranks shares slots with some others, so a wrong grant shows as a wrong sum, and a
/// call that starves or waits in a circle as a hang.
#[test]
fn overlapping_sub_groups_make_calls_from_many_threads() {
    on_every_path(4, |builder| {
        let group = builder.chunk_bytes(1024).build()?;
        let mut teams = vec![(0, group.clone())];
        for colors in [[1, 1, 2, 2], [3, 4, 4, 3], [5, 5, 5, 6]] {
            teams.extend(parts(&group, &colors.map(Some))?);
        }
        let work = |(seed, team): (u32, &Group)| -> Result<()> {
            let (mut random, mut calls) = (Random(seed.into()), Vec::new());
            for round in 0..30 {
                let (value, len) = (1000 * seed + round, random.pick(&[1, 300, 1500]));
                let buffers = upload(team, |_| vec![value; len])?;
                let pending = team.start().all_reduce(&buffers, Op::Sum)?;
                calls.push((pending, buffers, vec![value * team.size() as u32; len]));
                let due = if round == 29 || random.below(3) == 0 {
                    calls.len()
                } else {
                    0
                };
                for (pending, buffers, expected) in calls.drain(..due) {
                    random.pick(&[Pending::wait, pollster::block_on::<Pending>])(pending)?;
                    expect_all(&buffers, &expected)?;
                }
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let threads = (teams.iter())
                .map(|(color, team)| scope.spawn(move || work((*color as u32, team))));
            Vec::from_iter(threads)
                .into_iter()
                .try_for_each(|it| it.join().unwrap())
        })
    });
}

#[test]
fn an_awaited_call_keeps_its_deadline_while_a_background_thread_is_held_up() {
    struct Guard(mpsc::Sender<()>, mpsc::Receiver<()>);
    impl Drop for Guard {
        fn drop(&mut self) {
            self.0.send(()).unwrap();
            let _ = self.1.recv_timeout(PATIENCE);
        }
    }
    on(&[Cpu; 2], |builder| {
        let group = builder.timeout(Duration::from_millis(100)).build()?;
        let ((enter, entered), (release, released)) = (mpsc::channel(), mpsc::channel());
        let held = group.start().hold(Guard(enter, released)).barrier()?;
        entered.recv_timeout(PATIENCE).unwrap();
        let lonely = pollster::block_on(group.ranks()[0].start().barrier()?);
        expect_error(lonely, Timeout, &["rank 1 never"]);
        release.send(()).expect("the guard is still waiting");
        held.wait().map(drop)
    });
}
