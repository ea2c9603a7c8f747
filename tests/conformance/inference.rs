//! The all-gather along the last axis, and the all-to-all whose receivers learn their counts.

use allfold::ErrorKind::{Invalid, Mismatch};
use allfold::{Builder, Group, Op, Result, Wire, bf16};

use crate::harness::Driver::*;
use crate::harness::buffers::{Kind, Placed, expect_all, upload};
use crate::harness::case::{Case, Collective};
use crate::harness::job::{Spread, here};
use crate::harness::reference::Scalar;
use crate::harness::values::Random;
use crate::harness::{expect_error, on, on_cpus_and_gpus, on_every_path};

fn side_by_side<T: Copy>(inputs: &[Vec<T>], rows: usize) -> Vec<T> {
    let row = |row| {
        inputs
            .iter()
            .flat_map(move |it: &Vec<T>| &it[row * it.len() / rows..][..it.len() / rows])
    };
    (0..rows).flat_map(row).copied().collect()
}

fn join<T: Scalar>(group: &Group, rows: usize, widths: [usize; 3], offset: usize) -> Result<()> {
    let mut random = Random(rows as u64);
    let inputs = widths.map(|width| random.values::<T>(rows * width));
    let expected = side_by_side(&inputs, rows);
    let junk = random.values::<T>(expected.len());
    group.run(|rank| {
        let kind = Kind::ALL[offset * rank.index() % Kind::ALL.len()];
        let input = Placed::new(rank, kind, offset, &inputs[rank.index()])?;
        let output = Placed::new(rank, kind, 3 * offset, &junk)?;
        rank.all_gather_columns(&input.buffer, &output.buffer, rows)?;
        output.expect(&expected, format_args!("{rows} rows of {widths:?}"))
    })?;
    Ok(())
}

fn join_every_shape(builder: Builder) -> Result<()> {
    let group = builder.chunk_bytes(2048).build()?;
    join::<f32>(&group, 7, [256; 3], 0)?;
    join::<f32>(&group, 3, [1501, 0, 70], 1)?;
    join::<bf16>(&group, 40, [33, 1, 64], 1)?;
    join::<u8>(&group, 9, [1, 2, 3], 0)?;
    join::<f64>(&group, 1, [5, 300, 2], 1)?;
    join::<u32>(&group, 0, [1; 3], 0)
}

#[test]
fn columns_are_joined_on_every_path() {
    on_every_path(3, join_every_shape);
}

#[test]
fn columns_are_joined_on_cpus_and_beside_a_gpu() {
    on(&[Cpu], |builder| {
        join_every_shape(builder.clone().spread(3))?;
        let group = builder.spread(3).build()?;
        join::<f32>(&group, 2, [3, 1, 2], 0)?;
        join::<f32>(&group, 9001, [5, 64, 1], 0)
    });
    on(&[Cpu, Lavapipe, Cpu], join_every_shape);
}

#[test]
fn keyed_joins_in_flight_together_take_a_wire() {
    on_cpus_and_gpus(2, |builder| {
        let group = builder.build()?;
        let mut random = Random(1);
        let inputs = [12 * 64, 12 * 5].map(|len| random.values::<f32>(len));
        let x = upload(&group, |rank| inputs[rank].clone())?;
        let start = |rows: usize| {
            let y = upload(&group, |_| vec![0.0f32; 12 * 69])?;
            let start = group.start().key(rows.to_string()).wire(Wire::Bf16);
            Ok((rows, start.all_gather_columns(&x, &y, rows)?, y))
        };
        for call in [1, 3, 12].map(start) {
            let (rows, pending, y) = call?;
            pending.wait()?;
            let rounded = |value| bf16::finish(Op::Sum, value, 1).widen();
            expect_all(
                &y,
                &Vec::from_iter(side_by_side(&inputs, rows).into_iter().map(rounded)),
            )?;
        }
        Ok(())
    });
}

#[test]
fn rows_must_fit_and_agree() {
    on(&[Cpu], |builder| {
        builder.spread(2).build()?.run(|rank| {
            let (x, y) = (rank.zeros::<f32>(6)?, rank.zeros(12)?);
            let join = |x, rows: [usize; 2]| rank.all_gather_columns(x, &y, rows[rank.index()]);
            expect_error(join(&x, [2, 3]), Mismatch, &["2 rows", "3 rows"]);
            expect_error(join(&x, [4, 4]), Invalid, &["6", "4 equal rows"]);
            expect_error(join(&x, [0, 0]), Invalid, &["6", "0 equal rows"]);
            let own = y.slice(6 * rank.index()..6 * rank.index() + 6)?;
            expect_error(join(&own, [2, 2]), Invalid, &["apart"]);
            Ok(())
        })?;
        Ok(())
    });
}

fn route(builder: Builder) -> Result<()> {
    let group = builder.build()?;
    for counts in [[0, 0, 0], [1, 0, 6], [2500, 3, 700]] {
        let case = Case::new(Collective::AllToAllUneven, &counts);
        let mut random = Random(3);
        let inputs = [0, 1, 2].map(|rank| random.values::<bf16>(case.input_len(rank)));
        let room = random.values::<bf16>(case.output_len(0) + 9);
        let mut expected = Vec::from_iter(case.expected(&inputs, false).into_iter().flatten());
        expected
            .iter_mut()
            .for_each(|it| it.extend(&room[it.len()..]));
        group.run(|rank| {
            let (x, y) = (rank.upload(&inputs[rank.index()])?, rank.upload(&room)?);
            let received = rank.all_to_all_dynamic(&x, &case.sends(rank.index()), &y)?;
            assert_eq!(received, case.receives(rank.index()));
            expect_all(&[y], &expected[rank.index()])
        })?;
        let x = upload(&group, |rank| inputs[rank].clone())?;
        let y = upload(&group, |_| room.clone())?;
        let send = Vec::from_iter(here(&group).map(|rank| case.sends(rank)));
        let pending = group
            .start()
            .key("experts")
            .all_to_all_dynamic(&x, &send, &y)?;
        let counts = Vec::from_iter(here(&group).map(|rank| case.receives(rank)));
        assert_eq!(pending.received()?, counts);
        for (rank, y) in here(&group).zip(y) {
            expect_all(&[y], &expected[rank])?;
        }
    }
    Ok(())
}

#[test]
fn receivers_learn_their_counts_and_keep_the_rest_of_their_output() {
    on_every_path(3, route);
    on(&[Cpu], |builder| route(builder.spread(3)));
}

#[test]
fn too_small_an_output_fails_on_every_rank_and_nothing_moves() {
    on_cpus_and_gpus(3, |builder| {
        builder.build()?.run(|rank| {
            let (x, y) = (rank.upload(&[7u32; 4])?, rank.zeros(5)?);
            let outcome = rank.all_to_all_dynamic(&x, &[1, 2, 1], &y);
            expect_error(
                outcome,
                Mismatch,
                &["rank 1 has room for 5 elements", "sent 6"],
            );
            assert_eq!(y.to_vec()?, [0; 5]);
            expect_error(
                rank.start().barrier()?.received(),
                Invalid,
                &["all_to_all_dynamic"],
            );
            Ok(())
        })?;
        Ok(())
    });
}
