//! Reductions of a sharded array to one value.

use std::sync::Arc;

use allfold_plan::{Aggregate, DType, Measure};

use super::shard_fold::ShardFold;
use super::{Sharded, across};
use crate::host::{SecondPass, Subtrees};
use crate::{Buffer, Element, Error, Report, Result};

/// The reductions of an array that leave their result on the devices. See [`Sharded::on_devices`].
#[derive(Debug)]
#[must_use = "this computes nothing until a reduction is called on it"]
pub struct OnDevices<'a, T: Element>(&'a Sharded<T>);

/// The result of a reduction, on every rank. Pass it to a [`Kernel`](crate::Kernel) as it is.
#[derive(Clone, Debug)]
pub struct Scalar<T: Element> {
    buffers: Arc<[Buffer<T>]>,
    report: Report,
}

impl<T: Element> Scalar<T> {
    /// A buffer of one element for each of the group's [`ranks`](crate::Group::ranks). Whatever
    /// is submitted to a rank's queue sees the value.
    pub fn buffers(&self) -> &[Buffer<T>] {
        &self.buffers
    }

    /// Which [engines](Report::engines) reduced the shards.
    pub fn report(&self) -> Report {
        self.report
    }
}

/// Defines both forms of each reduction.
macro_rules! reductions {
    ($($(#[$doc:meta])* fn $name:ident($($other:ident)?) -> $result:ty = $measure:ident;)*) => {
        /// Reductions see all work on the ranks' queues, and wait for it. Their order is the fixed
        /// tree over global indices, and f16 and bf16 accumulate in f32 and round once, at the end.
        /// A NaN result is the positive quiet one with no payload.
        impl<T: Element> Sharded<T> {$(
            $(#[$doc])*
            pub fn $name(&self $(, $other: &Self)?) -> Result<$result> {
                Ok(reduce(Measure::$measure, &[self $(, $other)?])?.0)
            }
        )*}

        impl<T: Element> OnDevices<'_, T> {$(
            #[doc = concat!("[`Sharded::", stringify!($name), "`], on every rank.")]
            pub fn $name(self $(, $other: &Sharded<T>)?) -> Result<Scalar<$result>> {
                self.spread(reduce(Measure::$measure, &[self.0 $(, $other)?])?)
            }
        )*}
    };
}

reductions! {
    /// The sum, or 0 if there are no elements. Integers wrap.
    fn sum() -> T = Sum;

    /// The product, or 1 if there are no elements. Integers wrap.
    fn prod() -> T = Prod;

    /// The least element. NaN propagates, and -0 is below +0. An empty array is an error.
    fn min() -> T = Min;

    /// The greatest element. NaN propagates, and +0 is above -0. An empty array is an error.
    fn max() -> T = Max;

    /// The sum divided by the length: correctly rounded for floats, and for integers exact and
    /// truncated toward zero. The sum may be too large for the type. An empty array is an error.
    fn mean() -> T = Mean;

    /// The first global index that holds the [`min`](Self::min): that of the first NaN, if there
    /// is one. An empty array is an error.
    fn argmin() -> u64 = ArgMin;

    /// The first global index that holds the [`max`](Self::max): that of the first NaN, if there
    /// is one. An empty array is an error.
    fn argmax() -> u64 = ArgMax;

    /// The sum of the products with an array that is sharded alike. Each product is rounded before
    /// it is added. Integers wrap. The 8-bit floats have none.
    fn dot(other) -> T = Dot;

    /// The correctly rounded square root of the [`dot`](Self::dot) with itself, for floats. The
    /// squares may be too large or too small for the type.
    fn norm() -> T = Norm;

    /// The [variance](crate::Values::var), for floats. An empty array is an error.
    fn var() -> T = Var;

    /// The square root of the [variance](crate::Values::var), for floats. An empty array is an error.
    fn std() -> T = Std;

    /// The [logarithm of the sum of the exponentials](crate::Values::logsumexp), for floats.
    fn logsumexp() -> T = LogSumExp;
}

impl<T: Element> Sharded<T> {
    /// Begins a reduction whose result is to be on every rank, for the next kernel.
    ///
    /// ```
    /// # let group = allfold::Group::builder().ranks(2).build()?;
    /// # if group.ranks()[0].info().kind() == allfold::DeviceKind::Cpu { return Ok(()); }
    /// let x = group.shard(&[1.0f32, 2.0, 6.0])?;
    /// let subtract = group.kernel("fn each(x: f32, mean: f32) -> f32 { return x - mean; }")?;
    /// subtract.run((&x, &x.on_devices().mean()?))?;
    /// assert_eq!(x.to_vec()?, [-2.0, -1.0, 3.0]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn on_devices(&self) -> OnDevices<'_, T> {
        OnDevices(self)
    }
}

impl<T: Element> OnDevices<'_, T> {
    fn spread<R: Element>(&self, (value, report): (R, Report)) -> Result<Scalar<R>> {
        let ranks = self.0.layout.group.ranks().iter();
        let buffers = ranks.map(|rank| rank.upload(&[value]));
        Ok(Scalar {
            buffers: buffers.collect::<Result<_>>()?,
            report,
        })
    }
}

/// Whether whole arrays have kernels of their own for it, which load and join as suits each device.
pub(super) fn has_tree_kernels(dtype: DType, measure: Measure) -> bool {
    dtype.float8().is_none() && !matches!(measure, Measure::Var | Measure::Std | Measure::LogSumExp)
}

pub(super) fn reduce<T: Element, R: Element>(
    measure: Measure,
    arrays: &[&Sharded<T>],
) -> Result<(R, Report)> {
    if !has_tree_kernels(T::DTYPE, measure) {
        let values = arrays[0].values();
        return Ok((values.measure(measure)?, values.report()));
    }
    let (bits, report) =
        fold(measure, arrays).map_err(|error| arrays[0].layout.failure(error, measure))?;
    let value = bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<R>()]);
    Ok((value, report))
}

fn fold<T: Element>(measure: Measure, arrays: &[&Sharded<T>]) -> Result<(u64, Report)> {
    let (dtype, mut report) = (T::DTYPE, Report::default());
    let start = |measure| Subtrees::new(Aggregate { dtype, measure });
    let result = |whole: &Subtrees| {
        (whole.finish()).ok_or_else(|| Error::invalid("the array is empty, so it has none"))
    };
    let mut pass = |empty: &Subtrees| fold_whole(empty, arrays, &mut report);
    let first = pass(&start(measure))?;
    // Every process has the same total, so all make the same passes.
    let Some(second) = first.second_pass() else {
        return Ok((result(&first)?, report));
    };
    if second.pass() == Some(SecondPass::Overflow) {
        // An infinite or NaN element decides the result by itself, and kernels find one much
        // sooner than the host could read the array.
        let mut extremes = second.emptied();
        for (index, measure) in (0..).zip([Measure::Min, Measure::Max]) {
            let extreme = result(&pass(&start(measure))?)?;
            extremes.fold(&[&bytemuck::bytes_of(&extreme)[..size_of::<T>()]], index);
        }
        if !extremes.is_finite() {
            return Ok((result(&extremes)?, report));
        }
    }
    Ok((result(&pass(&second)?)?, report))
}

/// One pass over the whole array, which starts from `empty`.
fn fold_whole<T: Element>(
    empty: &Subtrees,
    arrays: &[&Sharded<T>],
    report: &mut Report,
) -> Result<Subtrees> {
    let (layout, mut shards) = (&arrays[0].layout, fold_shards(empty, arrays, report));
    if layout.group.spans_processes() {
        shards = across::subtrees(layout, empty, shards);
    }
    let mut whole = empty.emptied();
    shards?.into_iter().for_each(|shard| whole.append(shard));
    Ok(whole)
}

/// The subtrees of each of this process's shards. `report` gains the engines that folded them.
fn fold_shards<T: Element>(
    empty: &Subtrees,
    arrays: &[&Sharded<T>],
    report: &mut Report,
) -> Result<Vec<Subtrees>> {
    let (layout, Aggregate { dtype, measure }) = (&arrays[0].layout, empty.aggregate());
    if measure == Measure::Norm && !dtype.is_float() {
        return Err(Error::invalid(format_args!(
            "it is for floats, not for {dtype}"
        )));
    }
    for other in &arrays[1..] {
        (layout.group).check_owns(other.shards.iter().map(|shard| &shard.view))?;
        layout.check_matches(&other.layout)?;
    }
    layout.group.begin_sharded()?;
    let shards = arrays.iter().flat_map(|array| array.shards.iter());
    (shards.map(|shard| shard.view.check_reported())).fold(Ok(()), Result::and)?;
    let mut folds = Vec::new();
    for (local, (rank, indices)) in layout.ranks().enumerate() {
        if !indices.is_empty() {
            let views = arrays.iter().map(|array| &array.shards[local].view);
            let fold = ShardFold::start(rank, empty, views.collect(), indices.start)?;
            folds.push((local, fold));
        }
    }

    // The host engine does its shards while the devices do theirs.
    folds.sort_by_key(|(_, fold)| fold.is_submitted());
    let mut shards = vec![empty.emptied(); arrays[0].shards.len()];
    let on_device = folds.iter().filter(|(_, fold)| fold.is_on_device()).count();
    *report = report.merged(Report::of_engines(on_device > 0, on_device < folds.len()));
    for (local, fold) in folds {
        shards[local] = fold.finish()?;
    }
    Ok(shards)
}
