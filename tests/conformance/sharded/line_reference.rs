//! What the variance, `logsumexp`, the prefix sums and top-k of a line must be, as the manual
//! defines them. The arithmetic is f64's, rounded to the accumulator after each operation, which for
//! a sum or a product of f32 is the same as f32's own.

use allfold::Op;

use crate::harness::reference::{Scalar, in_tree_order, tree};

fn round<T: Scalar>(value: f64) -> f64 {
    match size_of::<T>() {
        8 => value,
        _ => (value as f32).into(),
    }
}

fn result<T: Scalar>(value: f64) -> T {
    tree(Op::Sum, &[T::of(value)])
}

/// The variance, and its root.
pub(super) fn spread<T: Scalar>(x: &[T], ddof: usize) -> [T; 2] {
    let r = round::<T>;
    let leaf = |x: T| (x.to_f64(), 0.0, 0.0, 1.0);
    let join = |(p, m, v, n): (f64, f64, f64, f64), (q, l, t, k): (f64, f64, f64, f64)| {
        let (u, w) = (r(n / (n + k)), r(k / (n + k)));
        let d = r(r(q - p) + r(l - m));
        let variance = r(r(r(v * u) + r(t * w)) + r(r(d * u) * r(d * w)));
        (p, r(m + r(d * w)), variance, n + k)
    };
    let variance = match in_tree_order(x, &leaf, &join).2 {
        _ if x.iter().any(|x| !x.to_f64().is_finite()) => f64::NAN,
        overflowed if overflowed.is_nan() => f64::INFINITY,
        variance => variance * (x.len() as f64 / (x.len() - ddof) as f64),
    };
    [variance, variance.sqrt()].map(result)
}

fn exponential<T: Scalar>(d: f64) -> f64 {
    let r = round::<T>;
    let (limit, degree, high_bits) = if size_of::<T>() == 8 {
        (707.0, 13, 32)
    } else {
        (86.0, 7, 15)
    };
    if d.is_nan() || d <= -limit {
        return 0.0;
    }
    let high = (std::f64::consts::LN_2 * 2f64.powi(high_bits)).floor() / 2f64.powi(high_bits);
    // What f64 leaves out of ln 2.
    let low = r(std::f64::consts::LN_2 - high + 2.319_046_813_846_299_6e-17);
    let k = r(d * r(std::f64::consts::LOG2_E)).round_ties_even();
    let rest = r(r(d - r(k * high)) - r(k * low));
    let coefficient = |power: u64| r(1.0 / (1..=power).product::<u64>() as f64);
    let series = (0..degree).rev().fold(coefficient(degree), |sum, power| {
        r(r(sum * rest) + coefficient(power))
    });
    series * 2f64.powi(k as i32)
}

pub(super) fn logsumexp<T: Scalar>(x: &[T]) -> T {
    let r = round::<T>;
    let join = |a: (f64, f64), b: (f64, f64)| {
        let swaps = !a.0.is_nan() && (b.0.is_nan() || b.0.total_cmp(&a.0).is_gt());
        let (high, low) = if swaps { (b, a) } else { (a, b) };
        (
            high.0,
            r(high.1 + r(r(low.1 + 1.0) * exponential::<T>(r(low.0 - high.0)))),
        )
    };
    let (greatest, others) = in_tree_order(x, &|x: T| (x.to_f64(), 0.0), &join);
    result(greatest + libm::log1p(others))
}

/// The sums of the first 0, 1, 2 and so on of `x`.
pub(super) fn prefix_sums<T: Scalar>(x: &[T]) -> Vec<T> {
    let add = |a, b| T::combine(Op::Sum, a, b);
    let mut sums = vec![T::of(0.0).widen()];
    for end in 1..=x.len() {
        let start = end & (end - 1);
        sums.push(add(
            sums[start],
            in_tree_order(&x[start..end], &T::widen, &add),
        ));
    }
    sums.into_iter()
        .map(|sum| T::finish(Op::Sum, sum, 1))
        .collect()
}

/// The `k` first by `op`, which is `Max` or `Min`, and their indices.
pub(super) fn top<T: Scalar>(op: Op, x: &[T], k: usize) -> (Vec<T>, Vec<u64>) {
    let alone = Vec::from_iter(x.iter().map(|&x| tree(op, &[x])));
    let is_same = |a: &T, b: &T| bytemuck::bytes_of(a) == bytemuck::bytes_of(b);
    let mut order = Vec::from_iter(0..x.len());
    order.sort_by(|&a, &b| {
        let best = tree(op, &[x[a], x[b]]);
        is_same(&best, &alone[b]).cmp(&is_same(&best, &alone[a]))
    });
    order[..k].iter().map(|&at| (alone[at], at as u64)).unzip()
}
