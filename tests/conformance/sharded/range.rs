//! Means and norms whose sums leave the range of their accumulator, though the result does not.

use allfold::{Engine, Group, Memory, Result, bf16};

use super::reference::Measure::*;
use super::reference::check;
use super::{place, random_offsets};
use crate::harness::Driver::*;
use crate::harness::buffers::{Kind, expect_all};
use crate::harness::job::assert_engines;
use crate::harness::on;
use crate::harness::reference::Scalar;
use crate::harness::values::{Random, assert_same};

fn on_both_engines(test: impl Fn(&Group) -> Result<()>) {
    for engine in [Engine::Host, Engine::Device] {
        on(&[Lavapipe, Cpu, Lavapipe], |builder| {
            test(&builder.engine(engine).memory(Memory::Discrete).build()?)
        });
    }
}

#[test]
fn d3_a_mean_is_finite_though_its_sum_is_not() {
    on_both_engines(|group| {
        let x = group.shard(&vec![1e33f32; 1 << 20])?;
        assert_eq!((x.mean()?, x.sum()?), (1e33, f32::INFINITY));
        expect_all(x.on_devices().mean()?.buffers(), &[1e33])?;

        // The huge values cancel, and leave all of the tiny one.
        let mut x = vec![0.0; 1 << 13];
        x[..2048].fill(f32::MAX);
        x[2048..4096].fill(f32::MIN);
        x[5000] = f32::from_bits(3 << 13);
        assert_eq!(group.shard(&x)?.mean()?.to_bits(), 3);
        // A real infinity decides, whichever way the others overflow.
        x[..4096].fill(f32::MIN);
        x[7000] = f32::INFINITY;
        assert_eq!(group.shard(&x)?.mean()?, f32::INFINITY);
        x[7001] = f32::NEG_INFINITY;
        assert_eq!(group.shard(&x)?.mean()?.to_bits(), 0x7fc0_0000);
        Ok(())
    });
}

#[test]
fn d4_a_norm_is_right_though_its_squares_overflow_or_underflow() {
    fn five<T: Scalar>(group: &Group, powers: &[i32]) -> Result<()> {
        for &power in powers {
            let of = |x: f64| T::of(x * 2f64.powi(power / 2) * 2f64.powi(power - power / 2));
            for len in [2, 5000] {
                let mut x = vec![T::of(0.0); len];
                (x[len / 8], x[len - 1]) = (of(3.0), of(-4.0));
                let x = group.shard(&x)?;
                assert_same(&[x.norm()?], &[of(5.0)], format_args!("2^{power}"));
                expect_all(x.on_devices().norm()?.buffers(), &[of(5.0)])?;
            }
        }
        Ok(())
    }
    on_both_engines(|group| {
        five::<f32>(group, &[70, 125, -80, -149])?;
        five::<bf16>(group, &[70, -80, -133])?;
        five::<f64>(group, &[600, 1021, -600, -1074])?;
        let x = group.shard(&[f32::MAX; 2])?;
        assert_eq!((x.norm()?, x.dot(&x)?), (f32::INFINITY, f32::INFINITY));
        Ok(())
    });
}

#[test]
fn d4_a_subnormal_norm_is_rounded_once() {
    on(&[Cpu, Cpu], |builder| {
        // These norms have one or two bits fewer than a normal f64, so many first round to a tie.
        let (group, mut random) = (builder.build()?, Random(4));
        for _ in 0..200 {
            let x = [(); 2].map(|()| f64::from_bits(random.bits() >> 13));
            check(&[Norm], [(&group.shard(&x)?, &x); 2])?;
        }
        Ok(())
    });
}

#[test]
fn d3_d4_no_sharding_changes_a_result_at_either_end_of_the_range() {
    fn ends<T: Scalar>(group: &Group) -> Result<()> {
        let (mut random, bias) = (Random(34), (1 << (T::EXPONENT_BITS - 1)) - 1);
        for round in 0..12 {
            let len = 200 + random.below(9000);
            let mut x = random.huge_values::<T>(len);
            for value in &mut x {
                let unit = (random.bits() >> 11) as f64 / (1u64 << 52) as f64 - 1.0;
                *value = match round % 6 {
                    0 => *value,
                    1 | 2 if value.to_f64().is_finite() => *value,
                    3 => T::of(unit * 2f64.powi(bias / 2 - 5 + random.below(12) as i32)),
                    4 => T::of(unit * 2f64.powi(-bias / 2 - round)),
                    _ => T::of(unit * 2f64.powi(-bias + random.below(20) as i32)),
                };
            }
            let offsets = random_offsets(&mut random, group.size(), len);
            let (array, _) = place(group, &mut random, &Kind::ALL, &offsets, &x)?;
            check(&[Mean, Norm], [(&array, &x); 2])?;
        }
        Ok(())
    }
    on_both_engines(|group| {
        each_type!(ends(group) for bf16, f32, f64);
        Ok(())
    });
}

#[test]
fn only_finite_elements_beyond_the_range_come_to_the_host() {
    fn engines<T: Scalar>(group: &Group, huge: f64) -> Result<()> {
        let (device, both) = (&[Engine::Device][..], &[Engine::Device, Engine::Host][..]);
        for (value, engines) in [
            (0.0, device),
            (-0.0, device),
            (f64::NEG_INFINITY, device),
            (f64::NAN, device),
            (huge, both),
        ] {
            let x = vec![T::of(value); 4096];
            let array = group.shard(&x)?;
            check(&[Mean, Norm], [(&array, &x); 2])?;
            assert_engines(array.on_devices().mean()?.report(), engines, value);
            assert_engines(array.on_devices().norm()?.report(), engines, value);
        }
        Ok(())
    }
    on(&[Lavapipe], |builder| {
        let group = builder.engine(Engine::Device).build()?;
        engines::<f32>(&group, 1e36)?;
        engines::<f64>(&group, 1e306)
    });
}
