//! The reductions of a sharded array or of a map, with NumPy's keywords.

use std::sync::Arc;

use allfold_plan::{DType, Measure};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::Sharded;
use super::query::{AnyValues, Job, Query};
use crate::dtype::{self, with_type};
use crate::error::InvalidError;
use crate::fork::Owned;
use crate::lifetime::Root;
use crate::wait::released;

/// Values to reduce: the elements of a `Sharded`, or what `Kernel.map` gives for them.
///
/// A result has the same bits on every device, however the array is sharded. With no `axis` it is a
/// NumPy scalar, or an `int` for an index. With `axis=0` it is a NumPy array with a result for each
/// column. With `axis=1` it is a `Sharded` with a result for each row, which may be given as `out`.
///
/// `dtype` widens the values first. Without it a result has their own type, so integers wrap. The
/// exceptions are `var`, `std`, `logsumexp` and `summary`, which take integers as float64.
#[pyclass(frozen, subclass, module = "allfold")]
pub(crate) struct Values {
    values: Owned<AnyValues>,
    root: Arc<Root>,
}

impl Values {
    pub(super) fn new(values: AnyValues, root: &Arc<Root>) -> Self {
        Self {
            values: Owned::new(values),
            root: root.clone(),
        }
    }

    fn ask<'py>(
        &self,
        py: Python<'py>,
        job: Job,
        query: Query<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.values.get()?.ask(py, &self.root, &job, &query)
    }
}

macro_rules! methods {
    (
        $($(#[doc = $doc:tt])* fn $name:ident = $measure:ident;)*
        with ddof { $($(#[doc = $spread_doc:tt])* fn $spread:ident = $job:expr;)* }
        $($others:tt)*
    ) => {
        #[pymethods]
        impl Values {
            $(
                $(#[doc = $doc])*
                #[pyo3(signature = (axis=None, dtype=None, out=None))]
                fn $name<'py>(
                    &self,
                    py: Python<'py>,
                    axis: Option<i64>,
                    dtype: Option<&Bound<'py, PyAny>>,
                    out: Option<&Bound<'py, Sharded>>,
                ) -> PyResult<Bound<'py, PyAny>> {
                    self.ask(py, Job::Measure(Measure::$measure), Query { axis, dtype, out, ddof: 0 })
                }
            )*
            $(
                $(#[doc = $spread_doc])*
                #[pyo3(signature = (axis=None, dtype=None, out=None, ddof=0))]
                fn $spread<'py>(
                    &self,
                    py: Python<'py>,
                    axis: Option<i64>,
                    dtype: Option<&Bound<'py, PyAny>>,
                    out: Option<&Bound<'py, Sharded>>,
                    ddof: u64,
                ) -> PyResult<Bound<'py, PyAny>> {
                    self.ask(py, $job, Query { axis, dtype, out, ddof })
                }
            )*
            $($others)*
        }
    };
}

methods! {
    /// The sum, or 0 if there are no elements.
    fn sum = Sum;
    /// The product, or 1 if there are no elements.
    fn prod = Prod;
    /// The least element. NaN propagates.
    fn min = Min;
    /// The greatest element. NaN propagates.
    fn max = Max;
    /// The sum divided by the length. For integers it is truncated toward zero, unless `dtype` is a float.
    fn mean = Mean;
    /// The first index that holds the minimum.
    fn argmin = ArgMin;
    /// The first index that holds the maximum.
    fn argmax = ArgMax;
    /// The square root of the sum of the squares, for floats.
    fn norm = Norm;
    /// The logarithm of the sum of the exponentials, with no overflow on the way.
    fn logsumexp = LogSumExp;

    with ddof {
        /// The variance, which divides by the count less `ddof`. A large offset costs it no accuracy.
        fn var = Job::Measure(Measure::Var);
        /// The square root of the variance.
        fn std = Job::Measure(Measure::Std);
        /// The `sum`, `mean`, `var`, `std`, `min` and `max` from one pass, as a named tuple.
        fn summary = Job::Summary;
    }

    /// The prefix sums, as a `Sharded` of the same shape. With no `axis` they run through all rows.
    ///
    /// If they are `exclusive`, each leaves its own element out, and the first is 0.
    #[pyo3(signature = (axis=None, dtype=None, out=None, *, exclusive=false))]
    fn cumsum<'py>(
        &self,
        py: Python<'py>,
        axis: Option<i64>,
        dtype: Option<&Bound<'py, PyAny>>,
        out: Option<&Bound<'py, Sharded>>,
        exclusive: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.ask(py, Job::Cumsum { is_exclusive: exclusive }, Query { axis, dtype, out, ddof: 0 })
    }

    /// The `values` and `indices` of the `k` largest elements, or the smallest, the best first.
    ///
    /// A tie goes to the lower index, and NaNs come before all numbers.
    #[pyo3(signature = (k, axis=None, *, largest=true))]
    fn top_k<'py>(&self, py: Python<'py>, k: i64, axis: Option<i64>, largest: bool) -> PyResult<Bound<'py, PyAny>> {
        let k = usize::try_from(k).map_err(|_| InvalidError::new_err(format!("k is {k}, but it must be at least 1")))?;
        self.ask(py, Job::Top { k, is_largest: largest }, Query { axis, ..Query::default() })
    }

    /// The counts and the edges of a histogram, as `numpy.histogram` gives them.
    ///
    /// `bins` is a number of equal bins that cover `range`, 10 by default, or else the edges. The range is from the
    /// least value to the greatest by default. NaNs, and values outside it, are in no bin.
    #[pyo3(signature = (bins=None, range=None))]
    fn histogram<'py>(
        &self,
        py: Python<'py>,
        bins: Option<Bound<'py, PyAny>>,
        range: Option<[f64; 2]>,
    ) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
        let own = self.values.get()?;
        let bins = bins.map_or_else(|| 10.into_bound_py_any(py), Ok)?;
        if bins.is_instance_of::<PyString>() {
            return Err(InvalidError::new_err("`bins` is a number of bins, or their edges"));
        }
        // NumPy compares integers with the edges as float64, and gives a float32 array edges of its type.
        let is_single = own.dtype.is_float() && own.dtype != DType::F64;
        let values = own.widened(if is_single { DType::F32 } else { DType::F64 });
        with_type!(values.dtype, T => {
            let values = values.typed::<T>();
            let extremes = match range.is_none() && bins.extract::<i64>().is_ok() {
                true => released(py, || Ok(vec![values.min()?, values.max()?]))?,
                false => Vec::new(),
            };
            let arguments = (dtype::array(py, &extremes)?, bins, range);
            let edges = py.import("numpy")?.call_method1("histogram_bin_edges", arguments)?;
            let wide: Vec<f64> = edges.call_method0("tolist")?.extract()?;
            let counts = released(py, || values.histogram_with_edges(&wide))?.counts;
            Ok((dtype::array::<i64>(py, bytemuck::cast_slice(&counts))?, edges))
        })
    }
}
