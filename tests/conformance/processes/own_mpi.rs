//! Groups in an application that uses MPI itself.

use allfold::ErrorKind::Config;
use allfold::Group;
use mpi::Threading;
use mpi::topology::Color;
use mpi::traits::{AsRaw, Communicator, Destination, Source};

use super::launch::in_jobs;
use super::sum;
use crate::harness::Driver::*;
use crate::harness::job::Transport::*;
use crate::harness::job::{hear_of_end, here};
use crate::harness::{expect_error, on};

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
            // Until it does, the group may blame a process that finalised first.
            hear_of_end(&all);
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
