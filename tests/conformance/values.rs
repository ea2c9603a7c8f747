//! Values that other libraries have got wrong. The right results are written out, so these also
//! hold the reference to account.

use allfold::{Algorithm, Builder, Engine, Group, Op, Result, bf16, f16};

use crate::harness::buffers::{expect_all, upload};
use crate::harness::job::assert_engines;
use crate::harness::on_every_driver;
use crate::harness::reference::{Scalar, reduced};
use crate::harness::values::{Random, assert_same};

struct Checker(Group, Engine);

impl Checker {
    fn new(builder: Builder, engine: Engine) -> Result<Self> {
        Ok(Self(builder.algorithm(Algorithm::Hub).build()?, engine))
    }

    #[track_caller]
    fn gives<T: Scalar>(&self, op: Op, of: impl Fn(usize) -> Vec<T>, right: &[T]) -> Result<()> {
        let Self(group, engine) = self;
        let inputs: Vec<_> = (0..group.size()).map(of).collect();
        let buffers = upload(group, |rank| inputs[rank].clone())?;
        assert_engines(group.all_reduce(&buffers, op)?, &[*engine], op);
        assert_same(&reduced(op, &inputs), right, "the reference");
        expect_all(&buffers, right)
    }
}

fn everywhere(size: usize, test: impl Fn(&Checker) -> Result<()>) {
    on_every_driver(size, |builder, engine| {
        test(&Checker::new(builder, engine)?)
    });
}

#[test]
fn v1_an_f16_average_neither_overflows_nor_underflows() {
    let values = [f16::from_f32(60000.0), f16::from_bits(1)];
    everywhere(4, |all| all.gives(Op::Avg, |_| values.to_vec(), &values));
}

#[test]
fn v2_min_and_max_propagate_nan_from_any_rank() {
    let values = [1.0, f32::from_bits(0xffc0_1234), 3.0, 4.0];
    let rotated = |rank: usize| (0..4).map(|i| values[(rank + i) % 4]).collect();
    everywhere(4, |all| {
        all.gives(Op::Min, rotated, &[f32::from_bits(0x7fc0_0000); 4])?;
        all.gives(Op::Max, rotated, &[f32::from_bits(0x7fc0_0000); 4])?;
        let zeros = |rank| {
            (0..4)
                .map(|i| [0.0, -0.0][usize::from(i == rank)])
                .collect()
        };
        all.gives(Op::Min, zeros, &[-0.0f32; 4])?;
        all.gives(Op::Max, zeros, &[0.0f32; 4])
    });
}

#[test]
fn v3_an_integer_average_is_exact_and_truncates_toward_zero() {
    let input = |rank: usize| vec![1 << rank, -(1i32 << rank), i32::MAX];
    everywhere(3, |all| all.gives(Op::Avg, input, &[2, -2, i32::MAX]));
}

#[test]
fn v4_unsigned_values_compare_as_unsigned() {
    fn extremes<T: Scalar>(all: &Checker, zero: T, max: T) -> Result<()> {
        let input = |rank: usize| [[zero, max], [max, zero]][rank].to_vec();
        all.gives(Op::Min, input, &[zero; 2])?;
        all.gives(Op::Max, input, &[max; 2])
    }
    everywhere(2, |all| {
        extremes(all, 0, u32::MAX)?;
        extremes(all, 0, u64::MAX)
    });
}

#[test]
fn v5_short_sums_wrap_in_the_tail_too() {
    let input = |_| vec![16384i16; 33];
    everywhere(2, |all| all.gives(Op::Sum, input, &[-32768; 33]));
}

#[test]
fn v6_the_order_of_a_sum_does_not_depend_on_its_length() {
    everywhere(4, |all| {
        [4, 1 << 20].into_iter().try_for_each(|len| {
            let input = |rank: usize| vec![[1.0f32, 1e8, -1e8, 1.0][rank]; len];
            all.gives(Op::Sum, input, &vec![0.0; len])
        })
    });
}

#[test]
fn v7_subnormals_are_not_flushed() {
    let least = f32::MIN_POSITIVE;
    let input = |rank: usize| [[1e-40, 1.5 * least], [2e-40, -least]][rank].to_vec();
    everywhere(2, |all| all.gives(Op::Sum, input, &[3e-40, least / 2.0]));
}

#[test]
fn v8_a_float_average_is_the_cpus_quotient() {
    let mut random = Random(8);
    let mut value = |_| random.below(1 << 24) as f32 / 4099.0 - 2000.0;
    let x = [(); 7].map(|()| (0..4099).map(&mut value).collect::<Vec<_>>());
    let of_three = |i: usize| ((x[0][i] + x[1][i]) + x[2][i]) / 3.0;
    let of_seven = |i: usize| {
        let left = (x[0][i] + x[1][i]) + (x[2][i] + x[3][i]);
        (left + ((x[4][i] + x[5][i]) + x[6][i])) / 7.0
    };
    let thirds: Vec<_> = (0..4099).map(of_three).collect();
    let sevenths: Vec<_> = (0..4099).map(of_seven).collect();
    everywhere(3, |all| all.gives(Op::Avg, |r| x[r].clone(), &thirds));
    everywhere(7, |all| all.gives(Op::Avg, |r| x[r].clone(), &sevenths));
}

#[test]
fn d3_an_average_is_finite_though_its_sum_is_not() {
    everywhere(2, |all| {
        let masks = [f32::MIN, 0.0, f32::MAX, f32::NEG_INFINITY];
        all.gives(Op::Avg, |_| masks.to_vec(), &masks)?;
        all.gives(Op::Avg, |_| vec![bf16::MIN; 3], &[bf16::MIN; 3])?;
        all.gives(Op::Avg, |_| vec![f64::MIN], &[f64::MIN])?;
        all.gives(Op::Sum, |_| vec![f32::MIN], &[f32::NEG_INFINITY])
    });
}

#[test]
fn d3_huge_values_that_cancel_leave_a_tiny_one_whole() {
    let (max, infinity, nan) = (f32::MAX, f32::INFINITY, f32::from_bits(0x7fc0_0000));
    let columns = [
        [max, max, -max, -max, f32::from_bits(15)],
        [max, max, -max, -max, -0.0],
        [-max, -max, -max, -max, infinity],
        [max, max, -infinity, 1.0, infinity],
        [max, max, -nan, 1.0, 1.0],
    ];
    let right = [f32::from_bits(3), 0.0, infinity, nan, nan];
    let input = |rank: usize| columns.map(|column| column[rank]).to_vec();
    everywhere(5, |all| all.gives(Op::Avg, input, &right));
}
