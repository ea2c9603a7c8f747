//! Which calls belong to a `run`, and so end when a rank leaves it.

use std::panic::resume_unwind;
use std::sync::Barrier;
use std::thread::sleep;
use std::time::Duration;

use allfold::ErrorKind::{Invalid, Other, RankLost};
use allfold::{Error, Op, Rank, Result};

use crate::harness::Driver::*;
use crate::harness::buffers::expect_all;
use crate::harness::job::{by_rank, finish};
use crate::harness::{expect_error, on};

const A_MOMENT: Duration = Duration::from_millis(100);

#[test]
fn h4_a_panic_on_a_thread_that_holds_a_rank_leaves_the_group_alone() {
    on(&[Cpu; 2], |builder| {
        let group = builder.build()?;
        let pending = by_rank(&group, 0, |rank| rank.start().barrier())?;
        by_rank(&group, 1, |rank| {
            let held = rank.clone();
            // `panic!` would end a job.
            let panic = move || resume_unwind(Box::new(format!("{held:?} is out of cheese")));
            assert!(std::thread::spawn::<_, ()>(panic).join().is_err());
            rank.barrier()
        })?;
        finish([pending])
    });
}

#[test]
fn h5_a_run_spares_the_calls_of_another_that_goes_on_beside_it() {
    for fails in [false, true] {
        on(&[Cpu; 2], |builder| {
            let group = builder.build()?;
            let both_in = Barrier::new(2 * group.ranks().len());
            // Rank 1 leaves the first run while rank 0 waits for it in the second.
            let first = |rank: &Rank| {
                both_in.wait();
                sleep(A_MOMENT * [3, 1][rank.index()]);
                fails
                    .then(|| Error::other("no such file"))
                    .map_or(Ok(()), Err)
            };
            let second = |rank: &Rank| {
                both_in.wait();
                sleep(A_MOMENT * [0, 2][rank.index()]);
                rank.start().key("second").barrier()?.wait()
            };
            std::thread::scope(|scope| {
                let first = scope.spawn(|| group.run(first));
                group.run(second)?;
                match first.join().unwrap() {
                    outcome if fails => drop(expect_error(outcome, Other, &["no such file"])),
                    outcome => drop(outcome?),
                }
                Result::Ok(())
            })
        });
    }
}

#[test]
fn h5_a_receive_may_start_before_a_run_and_be_sent_after_it() {
    on(&[Cpu; 2], |builder| {
        let group = builder.build()?;
        let receive = by_rank(&group, 1, |rank| {
            let y = rank.zeros::<u8>(3)?;
            Ok((rank.start().receive(&y, 0)?, y))
        })?;
        group.run(Rank::barrier)?;
        by_rank(&group, 0, |rank| rank.send(&rank.upload(&[7u8; 3])?, 1))?;
        receive.map_or(Ok(()), |(pending, y)| {
            pending.wait().and_then(|_| expect_all(&[y], &[7; 3]))
        })
    });
}

#[test]
fn d11_a_kernel_that_each_rank_would_run_on_all_is_invalid() {
    on(&[Lavapipe; 3], |builder| {
        let group = builder.build()?;
        let x = group.shard(&[0u32; 6])?;
        let add = group.kernel("fn each(x: u32) -> u32 { return x + 1u; }")?;
        // In a process with one rank it would run only once.
        if group.ranks().len() > 1 {
            group.run(|_| Ok(expect_error(add.run(&x), Invalid, &["Group::run"])))?;
        }
        add.run(&x)?;
        group.all_reduce(x.shards(), Op::Max)?;
        assert_eq!(x.to_vec()?, [1; 6][..2 * group.ranks().len()]);
        Ok(())
    });
}

#[test]
fn a_call_through_a_runs_rank_belongs_to_it_on_any_thread() {
    on(&[Cpu; 2], |builder| {
        let run = builder.build()?.run(|rank| {
            let call = || (rank.index() == 0).then(|| rank.barrier()).transpose();
            std::thread::scope(|scope| scope.spawn(call).join().unwrap())
        });
        expect_error(run, RankLost, &["rank 1", "returned"]);
        Ok(())
    });
}
