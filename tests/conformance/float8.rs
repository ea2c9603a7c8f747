//! The two 8-bit floats: all their values, every operation, and saturation.

use allfold::{Algorithm, Engine, Group, Op, Result, f8e4m3, f8e5m2};

use crate::harness::Driver::*;
use crate::harness::buffers::{Kind, expect_all, upload};
use crate::harness::case::{Case, Collective};
use crate::harness::job::{Spread, assert_engines};
use crate::harness::reference::{Scalar, reduced};
use crate::harness::values::assert_same;
use crate::harness::{on, on_every_driver};

fn all_values<T: Scalar>() -> Vec<T> {
    bytemuck::pod_collect_to_vec(&Vec::from_iter(0..=u8::MAX))
}

#[test]
fn the_types_convert_all_values_and_round_at_every_tie() {
    fn check<T: Scalar + Into<f32>>(from_f32: fn(f32) -> T) {
        for value in all_values::<T>() {
            let (found, expected) = (f64::from(value.into()), value.to_f64());
            assert!(found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan());
        }
        let ties = (0..1u32 << 13).map(|top| top << 19);
        for bits in ties.flat_map(|tie| [tie.wrapping_sub(1), tie, tie + 1]) {
            let value = f32::from_bits(bits);
            assert_same(&[from_f32(value)], &[T::of(value.into())], value);
        }
    }
    check(f8e4m3::from_f32);
    check(f8e5m2::from_f32);
    assert_eq!(
        [f8e4m3::MAX.to_f32(), f8e5m2::MIN.to_f32()],
        [448.0, -57344.0]
    );
}

#[test]
fn every_pair_of_values_folds_exactly() {
    fn check<T: Scalar>(group: &Group, engine: Engine) -> Result<()> {
        let rows = all_values::<T>().into_iter().flat_map(|value| [value; 256]);
        let inputs = [all_values::<T>().repeat(256), rows.collect()];
        for &op in T::ops() {
            let buffers = upload(group, |rank| inputs[rank].clone())?;
            assert_engines(group.all_reduce(&buffers, op)?, &[engine], op);
            expect_all(&buffers, &reduced(op, &inputs))?;
        }
        Ok(())
    }
    for engine in [Engine::Host, Engine::Device] {
        on(&[Lavapipe], |builder| {
            let builder = builder.engine(engine).algorithm(Algorithm::Hub);
            let group = builder.spread(2).build()?;
            each_type!(check(&group, engine) for f8e4m3, f8e5m2);
            Ok(())
        });
    }
}

#[test]
fn a_finite_result_saturates_and_a_sum_on_the_way_does_not() {
    on_every_driver(3, |builder, _| {
        let group = builder.algorithm(Algorithm::Hub).build()?;
        let columns = [[448.0, 448.0, 1.0], [-448.0; 3], [448.0, 448.0, -448.0]];
        let x = upload(&group, |rank| columns.map(|it| f8e4m3::of(it[rank])).into())?;
        group.all_reduce(&x, Op::Sum)?;
        expect_all(&x, &[0x7e, 0xfe, 0x7e].map(f8e4m3::from_bits))?;

        let (max, infinity) = (57344.0, f64::INFINITY);
        let columns = [[max; 3], [1.0, -infinity, max], [infinity, -infinity, 0.0]];
        let x = upload(&group, |rank| columns.map(|it| f8e5m2::of(it[rank])).into())?;
        group.all_reduce(&x, Op::Sum)?;
        expect_all(&x, &[0x7b, 0xfc, 0x7e].map(f8e5m2::from_bits))
    });
}

#[test]
fn partial_results_stay_in_f32_round_a_ring_of_both_engines() {
    on(&[Lavapipe, Cpu, Cpu], |builder| {
        let builder = builder.engine(Engine::Device).algorithm(Algorithm::Ring);
        let group = builder.chunk_bytes(1024).build()?;
        for collective in Collective::FOLDING {
            let case = Case {
                op: Op::Avg,
                kinds: Kind::ALL.into(),
                offsets: vec![0, 1, 3],
                ..Case::new(collective, &[1501, 3, 1100])
            };
            case.check::<f8e4m3>(&group)?;
            case.check::<f8e5m2>(&group)?;
        }
        Ok(())
    });
}
