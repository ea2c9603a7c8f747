//! Calls that disagree or are wrong on one rank: an error on every rank, and no other effect.

use allfold::ErrorKind::{self, Invalid, Mismatch};
use allfold::{Buffer, Group, Memory, Op, Rank, Report, Result};

use crate::harness::Driver::*;
use crate::harness::buffers::{expect_all, upload};
use crate::harness::job::by_rank;
use crate::harness::{expect_error, on};

/// Has each of three ranks make `call` with two buffers of 384 elements. Its last argument says
/// whether it is rank 2, the odd one out.
fn refused(
    kind: ErrorKind,
    words: &[&str],
    call: impl Fn(&Rank, &Buffer<f32>, &Buffer<f32>, bool) -> Result<Report> + Sync,
) {
    for drivers in [[Cpu; 3], [Lavapipe, Cpu, Lavapipe]] {
        on(&drivers, |builder| {
            let group = builder.memory(Memory::Discrete).build()?;
            group.run(|rank| {
                let value = rank.index() as f32 + 1.0;
                let buffers = [rank.upload(&[value; 384])?, rank.upload(&[value; 384])?];
                let result = call(rank, &buffers[0], &buffers[1], rank.index() == 2);
                expect_error(result, kind, words);
                expect_all(&buffers, &[value; 384])?;
                rank.all_reduce(&buffers[0], Op::Sum)?;
                expect_all(&buffers[..1], &[6.0; 384])
            })?;
            Ok(())
        });
    }
}

#[test]
fn f1_lengths_that_differ() {
    let words = [
        "all_reduce",
        "rank 0 passed 256 f32",
        "rank 2 passed 384 f32",
    ];
    refused(Mismatch, &words, |rank, x, _, odd| {
        rank.all_reduce(&x.slice(..if odd { 384 } else { 256 })?, Op::Sum)
    });
    let words = ["rank 0 passed 384 f32", "rank 2 passed 0 f32"];
    refused(Mismatch, &words, |rank, x, _, odd| {
        rank.broadcast(&x.slice(..if odd { 0 } else { 384 })?, 0)
    });
}

#[test]
fn f1_types_that_differ() {
    let words = ["rank 0 passed 384 f32", "rank 2 passed 384 i32"];
    refused(Mismatch, &words, |rank, x, _, odd| match odd {
        true => rank.all_reduce(&rank.zeros::<i32>(384)?, Op::Sum),
        false => rank.all_reduce(x, Op::Sum),
    });
}

#[test]
fn f1_operations_that_differ() {
    let words = ["rank 0", "sum", "rank 2", "max"];
    refused(Mismatch, &words, |rank, x, _, odd| {
        rank.all_reduce(x, if odd { Op::Max } else { Op::Sum })
    });
}

#[test]
fn f1_collectives_that_differ() {
    let words = ["rank 0 called all_reduce", "rank 2 called broadcast"];
    refused(Mismatch, &words, |rank, x, _, odd| match odd {
        true => rank.broadcast(x, 2),
        false => rank.all_reduce(x, Op::Sum),
    });
    let words = ["rank 0 called barrier", "rank 2 called split"];
    refused(Mismatch, &words, |rank, _, _, odd| match odd {
        true => rank.split(Some(0)).map(|_| Report::default()),
        false => rank.barrier(),
    });
}

#[test]
fn f1_roots_that_differ() {
    let words = ["rank 0 named root 0", "rank 2 named root 2"];
    refused(Mismatch, &words, |rank, x, _, odd| {
        rank.broadcast(x, if odd { 2 } else { 0 })
    });
}

#[test]
fn f1_splits_that_disagree() {
    let words = ["rank 2 sends 100", "to rank 0", "expects 128"];
    refused(Mismatch, &words, |rank, x, y, odd| {
        let send = if odd { [100, 128, 156] } else { [128; 3] };
        rank.all_to_all_uneven(x, &send, y, &[128; 3])
    });
}

#[test]
fn f1_parts_that_do_not_add_up_to_the_whole() {
    let part = |x: &Buffer<f32>, odd| x.slice(..if odd { 127 } else { 128 });
    let words = ["384", "383", "[128, 128, 127]"];
    refused(Mismatch, &words, |r, x, y, odd| {
        r.all_gather(&part(x, odd)?, y)
    });
    refused(Mismatch, &words, |rank, x, y, odd| {
        rank.gather(&part(x, odd)?, Some(y), 1)
    });
    refused(Mismatch, &words, |rank, x, y, odd| {
        rank.reduce_scatter(x, &part(y, odd)?, Op::Sum)
    });
    refused(Mismatch, &words, |rank, x, y, odd| {
        rank.scatter(Some(x), &part(y, odd)?, 1)
    });
}

#[test]
fn f1_lists_that_differ_only_in_their_cuts() {
    let words = ["rank 0 passed 100", "rank 2 passed 101", "tensor 0"];
    refused(Mismatch, &words, |rank, x, _, odd| {
        let cut = 100 + usize::from(odd);
        rank.all_reduce_list(&[x.slice(..cut)?, x.slice(cut..)?], Op::Sum)
    });
}

#[test]
fn f1_a_send_and_a_receive_that_differ() {
    on(&[Cpu, Cpu], |builder| {
        builder.build()?.run(|rank| {
            let x = rank.upload(&[rank.index() as u16; 384])?;
            let transfer = |len: usize| match rank.index() {
                0 => rank.send(&x.slice(..len)?, 1),
                _ => rank.receive(&x, 0),
            };
            expect_error(transfer(256), Mismatch, &["256 u16", "384 u16"]);
            assert_eq!(x.to_vec()?, [rank.index() as u16; 384]);
            transfer(384)?;
            expect_all(&[x], &[0; 384])
        })?;
        Ok(())
    });
}

#[test]
fn a_call_that_is_invalid_on_one_rank_fails_on_all() {
    refused(Invalid, &["rank 2", "root is 3"], |rank, x, _, odd| {
        rank.broadcast(x, if odd { 3 } else { 0 })
    });
    refused(Invalid, &["rank 2", "384", "383"], |rank, x, y, odd| {
        rank.all_reduce_into(x, &y.slice(usize::from(odd)..)?, Op::Sum)
    });
    refused(Invalid, &["rank 2", "no output"], |rank, x, _, _| {
        rank.reduce_into(x, None, Op::Sum, 2)
    });
    refused(Invalid, &["rank 2", "2 counts"], |rank, x, y, odd| {
        let send: &[_] = if odd { &[192; 2] } else { &[128; 3] };
        rank.all_to_all_uneven(x, send, y, &[128; 3])
    });
    refused(Invalid, &["rank 2", "sends"], |rank, x, y, odd| {
        let send = if odd { [usize::MAX, 385, 0] } else { [128; 3] };
        rank.all_to_all_uneven(x, &send, y, &[128; 3])
    });
}

#[test]
fn ranges_may_overlap_only_where_the_collective_works_in_place() {
    let words = ["rank 2", "overlap"];
    refused(Invalid, &words, |rank, x, y, odd| {
        rank.all_to_all(x, if odd { x } else { y })
    });
    refused(Invalid, &words, |rank, x, y, odd| {
        rank.all_gather(&x.slice(..128)?, if odd { x } else { y })
    });
    refused(Invalid, &words, |rank, x, y, odd| {
        rank.reduce_scatter(if odd { x } else { y }, &x.slice(..128)?, Op::Sum)
    });
    refused(Invalid, &words, |rank, x, y, odd| {
        rank.all_reduce_list(&[x.clone(), if odd { x } else { y }.clone()], Op::Sum)
    });
}

#[test]
fn one_thread_must_bring_each_ranks_own_buffer() {
    on(&[Cpu, Cpu], |builder| {
        let (group, other) = (builder.build()?, builder.build()?);
        let ones = |group: &Group| upload(group, |_| vec![1i64; 3]);
        let (x, foreign) = (ones(&group)?, ones(&other)?);
        let sum = |buffers: &[&Buffer<i64>]| group.all_reduce(buffers, Op::Sum);
        expect_error(sum(&[&x[0]]), Invalid, &["1 entries", "2 ranks"]);
        expect_error(sum(&[&x[1], &x[0]]), Invalid, &["belongs to rank 1"]);
        expect_error(sum(&[&x[0], &foreign[1]]), Invalid, &["another group"]);
        expect_error(group.send(0, &x[0], 2, &x[1]), Invalid, &["rank 2"]);
        expect_error(group.ranks()[0].send(&x[0], 2), Invalid, &["2 ranks"]);
        expect_error(group.split(&[None]), Invalid, &["1 entries", "2 ranks"]);
        let stray = group.send_receive(&x, &[1, 1], &ones(&group)?, &[1, 0]);
        expect_error(stray, Invalid, &["does not receive"]);
        sum(&[&x[0], &x[1]])?;
        expect_all(&x, &[2; 3])
    });
}

#[test]
fn i10_a_message_names_the_argument_or_the_key_at_fault() {
    on(&[Cpu; 2], |builder| {
        let group = builder.build()?;
        let (parts, wholes) = (
            upload(&group, |_| vec![0u8; 3])?,
            upload(&group, |r| vec![0u8; 6 + r])?,
        );
        let words = [
            "rank 0 passed an output of 6 u8",
            "rank 1 passed an output of 7 u8",
        ];
        expect_error(group.all_gather(&parts, &wholes), Mismatch, &words);
        let words = [
            "rank 0 passed an input of 6 u8",
            "rank 1 passed an input of 7 u8",
        ];
        expect_error(
            group.reduce_scatter(&wholes, &parts, Op::Sum),
            Mismatch,
            &words,
        );

        let _pending = by_rank(&group, 0, |rank| {
            let start = |key: &str| rank.start().key(key).all_reduce(&parts[0], Op::Sum);
            let pending = start("first")?;
            expect_error(
                start("first"),
                Invalid,
                &["the key \"first\" is still pending"],
            );
            let words = ["the pending call with the key \"first\""];
            expect_error(start("second"), Invalid, &words);
            expect_error(parts[0].to_vec(), Invalid, &words);
            Ok(pending)
        })?;
        group.abort();
        Ok(())
    });
}
