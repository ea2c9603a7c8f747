//! What each reduction of an array must give, one element at a time.

use allfold::{Op, Result, Sharded};

use crate::harness::reference::{Scalar, in_tree_order, tree, unbounded};
use crate::harness::unbounded::Unbounded;
use crate::harness::values::assert_same;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Measure {
    Sum,
    Prod,
    Min,
    Max,
    Mean,
    ArgMin,
    ArgMax,
    Dot,
    Norm,
}

use Measure::*;

pub(super) const MEASURES: &[Measure] = &[Sum, Prod, Min, Max, Mean, ArgMin, ArgMax, Dot, Norm];

fn sum_of_products<T: Scalar>(x: &[T], y: &[T]) -> T::Accumulator {
    if let ([x], [y]) = (x, y) {
        // Through `T`, a product of integers wraps before it can overflow the sum.
        let product = T::combine(Op::Prod, x.widen(), y.widen());
        return match T::EXPONENT_BITS {
            0 => T::finish(Op::Prod, product, 1).widen(),
            _ => product,
        };
    }
    let half = x.len().next_power_of_two() / 2;
    let left = sum_of_products(&x[..half], &y[..half]);
    T::combine(Op::Sum, left, sum_of_products(&x[half..], &y[half..]))
}

pub(super) fn norm<T: Scalar>(x: &[T]) -> T {
    if x.iter().any(|value| !value.to_f64().is_finite()) {
        return T::finish(Op::Sum, sum_of_products(x, x), 1);
    }
    let squares = |has_subnormals| {
        let square = |value| unbounded(value).squared(has_subnormals);
        in_tree_order(x, &square, &Unbounded::plus)
    };
    let (least_normal, epsilon) = match size_of::<T::Accumulator>() {
        8 => (f64::MIN_POSITIVE, f64::EPSILON),
        _ => (f32::MIN_POSITIVE.into(), f32::EPSILON.into()),
    };
    let total = squares(true);
    if total.divided(1) < x.len() as f64 * least_normal {
        let better = squares(false).root();
        if (total.root() - better).abs() > 2.0 * epsilon * better {
            return T::of(better);
        }
    }
    T::of(total.root())
}

/// The first index whose element, alone, has the same `op` as the whole array.
pub(super) fn first_index<T: Scalar>(op: Op, x: &[T]) -> u64 {
    let best = tree(op, x);
    let is_best = |&x: &T| bytemuck::bytes_of(&tree(op, &[x])) == bytemuck::bytes_of(&best);
    x.iter().position(is_best).unwrap() as u64
}

/// Checks `measures` of an array that holds `x`. `dot` takes a second, which holds `y`.
pub(super) fn check<T: Scalar>(
    measures: &[Measure],
    [(array, x), (other, y)]: [(&Sharded<T>, &[T]); 2],
) -> Result<()> {
    for measure in measures {
        let what = format!("{measure:?} of {array:?}");
        let (found, expected) = match measure {
            Sum => (array.sum()?, tree(Op::Sum, x)),
            Prod => (array.prod()?, tree(Op::Prod, x)),
            Min => (array.min()?, tree(Op::Min, x)),
            Max => (array.max()?, tree(Op::Max, x)),
            Mean => (array.mean()?, tree(Op::Avg, x)),
            Dot => (
                array.dot(other)?,
                T::finish(Op::Sum, sum_of_products(x, y), 1),
            ),
            Norm if T::EXPONENT_BITS == 0 => continue,
            Norm => (array.norm()?, norm(x)),
            ArgMin => {
                assert_eq!(array.argmin()?, first_index(Op::Min, x), "{what}");
                continue;
            }
            ArgMax => {
                assert_eq!(array.argmax()?, first_index(Op::Max, x), "{what}");
                continue;
            }
        };
        assert_same(&[found], &[expected], what);
    }
    Ok(())
}
