//! Cards that fail, stall or run out of memory: an error that names the rank, and never a hang.

use std::time::Duration;

use allfold::ErrorKind::{Aborted, Config, Device, Invalid, OutOfMemory, Timeout};
use allfold::cuda::{BuilderExt, RankExt};
use allfold::{Buffer, Builder, Engine, Group, Link, Op, Pending, Result};

use super::stand_in::{LARGE, PATHS, Stall, add, count, excuse, on_stand_in, set};
use crate::harness::buffers::{expect_all, upload};
use crate::harness::expect_error;

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn f2_a_card_that_fails_in_mid_collective_is_named() {
    on_stand_in(&["2 delay-us=100"], |_, builder| {
        for (link, engine) in PATHS {
            for operation in [1, 2, 9] {
                let builder = builder.clone().chunk_bytes(64 << 10);
                let group = builder.link(link).engine(engine).build()?;
                let x = upload(&group, |_| vec![0u32; LARGE])?;
                group.all_reduce(&x, Op::Sum)?;
                group.synchronize()?;
                set(&format!("1.lose-at-operation={operation}"));
                // A call may return before its last copy fails, and then the next one notices.
                let failed = (0..3).try_for_each(|_| group.all_reduce(&x, Op::Sum).map(drop));
                let words = ["rank 1", "ILLEGAL_ADDRESS"];
                expect_error(failed, Device, &words);
                expect_error(group.barrier(), Device, &words);
                expect_error(x[1].to_vec(), Device, &words);
                assert_eq!(x[0].to_vec()?.len(), LARGE);
                drop((group, x));
                set("lost=no");
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn f2_a_stream_that_never_gets_there_is_named_at_the_deadline_and_an_abort_is_prompt() {
    on_stand_in(&["2"], |_, builder| {
        for ((link, engine), len) in PATHS.into_iter().zip([1000, LARGE, LARGE].repeat(2)) {
            for (timeout_ms, kind, word) in [(300, Timeout, "rank 1"), (120_000, Aborted, "abort")]
            {
                let builder = builder.clone().timeout(Duration::from_millis(timeout_ms));
                let group = builder.link(link).engine(engine).build()?;
                let x = upload(&group, |_| vec![1u32; len])?;
                let stall = Stall::new(&group.ranks()[1])?;
                let pending = group.start().all_reduce(&x, Op::Sum)?;
                if kind == Aborted {
                    std::thread::sleep(Duration::from_millis(20));
                    group.abort();
                }
                expect_error(pending.wait(), kind, &[word]);
                // The user's next kernels must follow whatever the call left on the streams.
                for (rank, x) in group.ranks().iter().zip(&x) {
                    add(rank, x, 1)?;
                }
                drop(stall);
                x.iter().try_for_each(|x| x.to_vec().map(drop))?;
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn a_long_list_never_fills_a_stream_which_would_block_with_no_deadline() {
    on_stand_in(&["1"], |_, builder| {
        let builder = builder.timeout(Duration::from_secs(1)).ranks(2);
        let group = builder
            .link(Link::HostImport)
            .engine(Engine::Host)
            .build()?;
        let whole = upload(&group, |_| vec![1u32; 3000])?;
        let pieces = |x: &Buffer<u32>| (0..3000).map(|at| x.slice(at..=at)).collect();
        let lists: Vec<Vec<_>> = whole.iter().map(pieces).collect::<Result<_>>()?;
        let sum = || group.run(|rank| rank.all_reduce_list(&lists[rank.index()], Op::Sum));
        sum()?;
        expect_all(&whole, &[2; 3000])?;
        let (stall, copies) = (Stall::new(&group.ranks()[0])?, count(0, "copies"));
        expect_error(sum(), Timeout, &["rank 0"]);
        assert!(count(0, "copies") - copies < 1000);
        drop(stall);
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn a_call_during_the_capture_of_a_graph_is_refused_and_the_group_goes_on() {
    on_stand_in(&["2"], |_, builder| {
        let (group, words) = (builder.build()?, ["rank 1", "graph"]);
        for len in [LARGE, 8] {
            let x = upload(&group, |_| vec![1u32; len])?;
            set("1.capturing=yes");
            let started = group.start().all_reduce(&x, Op::Sum);
            expect_error(started.and_then(Pending::wait), Invalid, &words);
            expect_error(group.all_reduce(&x, Op::Sum), Invalid, &words);
            expect_error(x[1].to_vec(), Invalid, &words);
            expect_error(group.ranks()[1].zeros::<u32>(len), Invalid, &words);
            for outcome in group.run(|rank| Ok(rank.all_reduce(&x[rank.index()], Op::Sum)))? {
                assert!(outcome.unwrap_err().to_string().contains("graph"));
            }
            set("capturing=no");
            group.all_reduce(&x, Op::Sum)?;
            expect_all(&x, &vec![2; len])?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn no_group_is_built_on_a_stream_that_is_capturing() {
    on_stand_in(&["1"], |_, _| {
        // SAFETY: the legacy stream is always valid.
        let builder = unsafe { Group::builder().adopt_stream(0, std::ptr::null_mut(), ()) };
        set("capturing=yes");
        expect_error(builder.build(), Config, &["cuda:0", "capturing a graph"]);
        set("capturing=no");
        builder.build()?.barrier().map(drop)
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn a_capture_may_begin_while_a_call_is_pending() {
    on_stand_in(&["2 delay-us=200"], |_, builder| {
        let group = builder.engine(Engine::Device).build()?;
        for len in [100, LARGE] {
            let x = upload(&group, |_| vec![1u32; len])?;
            let first = group.ranks()[0].start().all_reduce(&x[0], Op::Sum)?;
            set("0.capturing=yes");
            group.ranks()[1].all_reduce(&x[1], Op::Sum)?;
            first.wait()?;
            set("capturing=no");
            add(&group.ranks()[0], &x[0], 1)?;
            expect_all(&x[..1], &vec![3; len])?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn a_capture_may_begin_in_the_middle_of_a_submit() {
    on_stand_in(&["2"], |_, builder| {
        let group = builder.engine(Engine::Device).build()?;
        let x = upload(&group, |_| vec![1u32; 100])?;
        // The first call also probes its kernel.
        group.all_reduce(&x, Op::Sum)?;
        set("capture-at-operation=1");
        group.all_reduce(&x, Op::Sum)?;
        expect_error(x[0].to_vec(), Invalid, &["graph"]);
        set("capturing=no capture-at-operation=0");
        expect_all(&x, &[4; 100])
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn a_scope_leaves_a_graph_alone_and_is_not_recorded() {
    on_stand_in(&["1"], |_, builder| {
        let (events, _) = crate::recording::record(builder, |group| {
            let rank = &group.ranks()[0];
            rank.stream_scope("into", || set("capturing=yes"))?;
            assert_eq!(rank.stream_scope("within", || 7)?, 7);
            rank.stream_scope("out of", || set("capturing=no"))?;
            rank.stream_scope("after", || ())
        })?;
        let is_recorded = |name| events.iter().any(|event| event["name"] == name);
        let recorded = ["into", "within", "out of", "after"].map(is_recorded);
        assert_eq!(recorded, [false, false, false, true]);
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn a_buffer_that_is_dropped_during_a_capture_stays_for_the_graph() {
    on_stand_in(&["1", "1 pools=off"], |_, builder| {
        let group = builder.build()?;
        let x = group.ranks()[0].zeros::<u32>(1000)?;
        group.synchronize()?;
        set("capturing=yes");
        drop(x);
        set("capturing=no");
        drop(group);
        assert_eq!(count(0, "live memory"), 1);
        excuse("live");
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn an_error_that_has_passed_does_not_fail_new_buffers() {
    on_stand_in(&["1"], |_, builder| {
        let group = builder.build()?;
        let rank = &group.ranks()[0];
        let x = rank.zeros::<u32>(8)?;
        expect_all(std::slice::from_ref(&x), &[0; 8])?;
        set("lost=yes");
        expect_error(x.to_vec(), Device, &["rank 0"]);
        set("lost=no");
        // The failed read's event could not be destroyed meanwhile.
        excuse("live objects");
        expect_all(&[rank.zeros::<u32>(8)?], &[0; 8])
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn f3_a_group_whose_stream_is_stuck_can_be_dropped() {
    on_stand_in(&["2 implicit-syncs=on"], |_, builder| {
        let builder = builder.timeout(Duration::from_millis(300));
        let group = builder.link(Link::Staged).engine(Engine::Host).build()?;
        let x = upload(&group, |_| vec![1u32; 1000])?;
        let stall = Stall::new(&group.ranks()[1])?;
        expect_error(group.all_reduce(&x, Op::Sum), Timeout, &["rank 1"]);
        drop((group, x));
        assert_eq!(count(0, "live contexts"), 0);
        // The copy that was left behind runs now, on memory that must still be there.
        drop(stall);
        std::thread::sleep(Duration::from_millis(100));
        assert!(count(1, "live memory") > 0);
        excuse("live");
        Ok(())
    });
}

/// Starts `groups` groups at once and reduces in each, with one allocation or operation of `card`
/// failing: the first, then the second, and so on.
fn fail_each(what: &str, builder: &Builder, card: usize, groups: usize) {
    let work = || -> Result<()> {
        let group = builder.clone().engine(Engine::Device).build()?;
        let x = upload(&group, |_| vec![1u32; LARGE])?;
        if let Err(error) = group.all_reduce(&x, Op::Sum) {
            if error.kind() != OutOfMemory {
                // The stand-in objects if these kernels race with copies that were left behind.
                (group.ranks().iter().zip(&x)).try_for_each(|(rank, x)| add(rank, x, 1))?;
                return Err(error);
            }
            // That kind promises untouched buffers and a usable group.
            group.all_reduce(&x, Op::Sum).unwrap();
        }
        expect_all(&x, &vec![2; LARGE])
    };
    let failures = || count(card, &format!("failed {what}s"));
    for nth in 1.. {
        let before = failures();
        set(&format!("{card}.fail-{what}={nth}"));
        let check = || {
            if let Err(error) = work() {
                let text = error.to_string();
                assert!(
                    text.contains("OUT_OF_MEMORY"),
                    "{what} {nth} of card {card}: {error:?}"
                );
            }
        };
        std::thread::scope(|scope| (0..groups).for_each(|_| drop(scope.spawn(check))));
        if failures() == before {
            assert!(nth > 20, "only {nth} {what}s were tried");
            return set(&format!("fail-{what}=0"));
        }
    }
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn each_allocation_may_fail() {
    on_stand_in(&["2", "2 pools=off peer=refused"], |_, builder| {
        (0..2).for_each(|card| fail_each("allocation", &builder, card, 1));
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn each_copy_and_kernel_may_be_refused_with_earlier_ones_in_flight() {
    let machines = ["2 delay-us=200", "2 pools=off peer=refused"];
    on_stand_in(&machines, |_, builder| {
        (0..2).for_each(|card| fail_each("operation", &builder, card, 1));
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn a_failed_probe_leaves_peer_access_to_a_group_that_starts_beside_it() {
    on_stand_in(&["2 delay-us=100"], |_, builder| {
        fail_each("operation", &builder, 1, 2);
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn a_full_card_says_so_and_gets_its_memory_back() {
    on_stand_in(
        &["1 memory-mb=16", "1 memory-mb=16 pools=off"],
        |_, builder| {
            let group = builder.build()?;
            let rank = &group.ranks()[0];
            let words = ["rank 0", "could not allocate 33554432 bytes"];
            expect_error(rank.zeros::<u8>(32 << 20), OutOfMemory, &words);
            (0..5).try_for_each(|_| rank.zeros::<u8>(10 << 20).map(drop))
        },
    );
}
