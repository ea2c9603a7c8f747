//! Building groups in a job: errors in one process, several groups, and the application's own MPI.

use std::time::Duration;

use allfold::ErrorKind::Config;
use allfold::{Algorithm, Builder, Group, Link, Memory, Op};
use mpi::Threading;
use mpi::topology::Color;
use mpi::traits::{AsRaw, Communicator, Destination, Source};

use super::launch::in_jobs;
use super::sum;
use crate::harness::Driver::*;
use crate::harness::buffers::{expect_all, upload};
use crate::harness::job::Transport::*;
use crate::harness::job::here;
use crate::harness::{expect_error, on};

#[test]
fn what_fails_to_build_in_one_process_is_an_error_in_all() {
    type Mistake = fn(Builder) -> Builder;
    let mistakes: [(Mistake, &str); 7] = [
        (|b| b.devices("no such card"), "no such card"),
        (|b| b.ranks(0), "not 0"),
        (|b| b.timeout(Duration::ZERO), "longer than zero"),
        (|b| b.link(Link::Mpi), "can't be asked for"),
        (|b| b.algorithm(Algorithm::Ring), "the algorithm ring"),
        (|b| b.chunk_bytes(512), "chunks of 512 bytes"),
        (|b| b.trace("/dev/null/trace.json"), "/dev/null/trace"),
    ];
    in_jobs(&[(3, SharedMemory), (3, Pairs)], |place| {
        on(&[Cpu; 3], |builder| {
            for ((mistake, words), culprit) in mistakes.iter().flat_map(|m| [(m, 0), (m, 2)]) {
                if place.process == culprit {
                    expect_error(mistake(builder.clone()).build(), Config, &[words]);
                } else {
                    let name = format!("process {culprit}");
                    expect_error(builder.build(), Config, &[words, &name]);
                }
            }
            builder.build()?.run(sum).map(drop)
        });
    });
}

#[test]
fn o5_several_groups_take_their_calls_in_any_order() {
    in_jobs(&[(2, Tcp), (3, SharedMemory)], |place| {
        on(&[Lavapipe, Cpu, Lavapipe], |builder| {
            let builder = builder.memory(Memory::Discrete).chunk_bytes(4096);
            let alone = builder.clone().one_process();
            let groups = [builder.build()?, alone.build()?, builder.build()?];
            assert_eq!(here(&groups[1]), 0..groups[1].size());
            for round in 0..10 {
                let mut calls = Vec::new();
                for turn in 0..3 {
                    let number = (turn + round * place.process) % 3;
                    let (group, value) = (&groups[number], (10 * round + number) as u32);
                    let buffers = upload(group, |_| vec![value; 9000])?;
                    let call = group.start().all_reduce(&buffers, Op::Sum)?;
                    calls.push((call, buffers, value * group.size() as u32));
                }
                for (call, buffers, total) in calls {
                    call.wait()?;
                    expect_all(&buffers, &[total; 9000])?;
                }
            }
            std::thread::scope(|scope| {
                for group in &groups {
                    scope.spawn(|| (0..20).for_each(|_| drop(group.run(sum).unwrap())));
                }
            });
            Ok(())
        });
    });
}

#[test]
fn of_two_groups_that_are_built_at_once_one_is_refused() {
    in_jobs(&[(2, SharedMemory), (2, Mpi)], |place| {
        on(&[Cpu; 2], |builder| {
            let first = builder.build()?;
            if place.process == 1 {
                first.barrier()?;
                return builder.build()?.run(sum).map(drop);
            }
            let build = || match builder.build() {
                Ok(group) => group.run(sum).map(|_| true),
                refused => {
                    expect_error(refused, Config, &["one at a time"]);
                    first.barrier().map(|_| false)
                }
            };
            std::thread::scope(|scope| {
                let other = scope.spawn(build);
                assert_ne!(build()?, other.join().unwrap()?);
                Ok(())
            })
        });
    });
}

#[expect(unsafe_code, reason = "calls MPI")]
fn handle(communicator: &impl AsRaw<Raw = mpi::ffi::MPI_Comm>) -> i32 {
    // SAFETY: the communicator is alive.
    unsafe { mpi::ffi::RSMPI_Comm_c2f(communicator.as_raw()) }
}

#[test]
fn a_group_joins_the_applications_communicator_and_leaves_when_that_finalises() {
    in_jobs(&[(3, Mpi), (3, Tcp)], |place| {
        on(&[Lavapipe], |builder| {
            let over = |handle| builder.clone().communicator(handle).ranks(2).build();
            expect_error(over(0), Config, &["MPI is not initialised"]);
            let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
            let world = universe.world();
            expect_error(over(12_345), Config, &["12345", "no communicator"]);

            // Processes 2 and 0, in that order, and process 1 alone.
            let color = Color::with_value(world.rank() % 2);
            let part = world.split_by_color_with_key(color, -world.rank()).unwrap();
            let some = over(handle(&part))?;
            let expected = [(4, 2..4), (2, 0..2), (4, 0..2)];
            assert_eq!((some.size(), here(&some)), expected[place.process]);

            // The application's messages, with the tags of allfold's, wait while those pass.
            let (next, last) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
            let all: Group = builder.build()?;
            mpi::request::scope(|scope| {
                let to = world.process_at_rank(next);
                let sends = [0, 1].map(|tag| to.immediate_send_with_tag(scope, &7u8, tag));
                some.run(sum).and(all.run(sum)).unwrap();
                for (tag, send) in (0..).zip(sends) {
                    let from = world.process_at_rank(last);
                    assert_eq!(from.receive_with_tag::<u8>(tag).0, 7);
                    send.wait();
                }
            });
            drop(part);
            some.run(sum)?;

            drop((some, universe));
            expect_error(all.barrier(), Config, &["finalised"]);
            expect_error(builder.build(), Config, &["finalised"]);
            Ok(())
        });
    });
}

#[test]
fn a_thread_level_that_is_too_low_is_an_error() {
    in_jobs(&[(2, Mpi); 2], |place| {
        let levels = [
            (Threading::Single, "SINGLE"),
            (Threading::Serialized, "SERIALIZED"),
        ];
        let (level, name) = levels[place.job];
        on(&[Cpu], |builder| {
            let (universe, _) = mpi::initialize_with_threading(level).unwrap();
            let words = [name, "pass MPI_THREAD_MULTIPLE"];
            expect_error(builder.build(), Config, &words);
            let over_world = builder.clone().communicator(handle(&universe.world()));
            expect_error(over_world.build(), Config, &words);
            builder.one_process().ranks(2).build()?.run(sum).map(drop)
        });
    });
}
