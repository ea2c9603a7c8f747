//! One call on the values of an array or a map, whose types and axis are known only at run time.

use std::any::Any;
use std::sync::Arc;

use allfold::{Axis, Columns, Element, Rows, Values, Whole};
use allfold_plan::{DType, Measure};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::Sharded;
use crate::dtype::{self, scalar, with_type};
use crate::error::InvalidError;
use crate::lifetime::Root;
use crate::wait::released;

type Object<'py> = PyResult<Bound<'py, PyAny>>;

/// `allfold::Values` of any type.
pub(super) struct AnyValues {
    values: Box<dyn Any + Send + Sync>,
    pub(super) dtype: DType,
    /// The length of a row, if they have rows.
    row_len: Option<usize>,
}

pub(super) enum Job {
    Measure(Measure),
    Summary,
    Cumsum { is_exclusive: bool },
    Top { k: usize, is_largest: bool },
}

/// The keywords that all calls share.
#[derive(Default)]
pub(super) struct Query<'a, 'py> {
    pub(super) axis: Option<i64>,
    pub(super) dtype: Option<&'a Bound<'py, PyAny>>,
    pub(super) out: Option<&'a Bound<'py, Sharded>>,
    pub(super) ddof: u64,
}

impl AnyValues {
    pub(super) fn new<T: Element>(values: Values<T>) -> Self {
        Self {
            row_len: values.row_len(),
            values: Box::new(values),
            dtype: T::DTYPE,
        }
    }

    pub(super) fn typed<T: Element>(&self) -> Values<T> {
        (self.values.downcast_ref::<Values<T>>())
            .expect("that is its type")
            .clone()
    }

    pub(super) fn widened(&self, dtype: DType) -> Self {
        fn to<T: Element>(values: &AnyValues, dtype: DType) -> AnyValues {
            with_type!(dtype, U => AnyValues::new(values.typed::<T>().widened::<U>()))
        }
        with_type!(self.dtype, T => to::<T>(self, dtype))
    }

    pub(super) fn ask<'py>(
        &self,
        py: Python<'py>,
        root: &Arc<Root>,
        job: &Job,
        query: &Query<'_, 'py>,
    ) -> Object<'py> {
        use Measure::{LogSumExp, Std, Var};
        // As in NumPy.
        let needs_floats = matches!(job, Job::Summary | Job::Measure(Var | Std | LogSumExp));
        let own = if needs_floats && !self.dtype.is_float() {
            DType::F64
        } else {
            self.dtype
        };
        let values = self.widened(query.dtype.map_or(Ok(own), dtype::from_numpy)?);
        let call = Call {
            py,
            root,
            job,
            row_len: self.row_len.unwrap_or(1),
        };
        with_type!(values.dtype, T => {
            let mut typed = values.typed::<T>().ddof(query.ddof);
            if let Some(out) = query.out {
                typed = with_type!(out.get().0.dtype, U => typed.output(out.get().0.typed::<U>()?));
            }
            let result = match (query.axis, self.row_len) {
                (None, _) | (Some(0 | -1), None) => call.along(&typed),
                (Some(0 | -2), Some(_)) => call.along(&typed.each_column()),
                (Some(1 | -1), Some(_)) => call.along(&typed.each_row()),
                (Some(axis), rows) => Err(InvalidError::new_err(format!(
                    "axis {axis} is out of bounds for an array of {}",
                    if rows.is_some() { "two axes" } else { "one axis" }
                ))),
            }?;
            Ok(query.out.map_or(result, |out| out.clone().into_any()))
        })
    }
}

struct Call<'a, 'py> {
    py: Python<'py>,
    root: &'a Arc<Root>,
    job: &'a Job,
    row_len: usize,
}

/// An axis, with its results as Python's objects.
trait Results: Axis {
    fn one_each<'py, T: Element>(call: &Call<'_, 'py>, results: Self::Each<T>) -> Object<'py>;
    fn several_each<'py, T: Element>(call: &Call<'_, 'py>, results: Self::List<T>) -> Object<'py>;
}

impl Results for Whole {
    fn one_each<'py, T: Element>(call: &Call<'_, 'py>, result: T) -> Object<'py> {
        match call.job {
            Job::Measure(Measure::ArgMin | Measure::ArgMax) => {
                bytemuck::cast::<_, u64>(result).into_bound_py_any(call.py)
            }
            _ => scalar(call.py, result),
        }
    }

    fn several_each<'py, T: Element>(call: &Call<'_, 'py>, results: Vec<T>) -> Object<'py> {
        dtype::array(call.py, &results)
    }
}

impl Results for Columns {
    fn one_each<'py, T: Element>(call: &Call<'_, 'py>, results: Vec<T>) -> Object<'py> {
        dtype::array(call.py, &results)
    }

    fn several_each<'py, T: Element>(call: &Call<'_, 'py>, results: Vec<T>) -> Object<'py> {
        dtype::array(call.py, &results)?.call_method1("reshape", (-1, call.row_len))
    }
}

impl Results for Rows {
    fn one_each<'py, T: Element>(
        call: &Call<'_, 'py>,
        results: allfold::Sharded<T>,
    ) -> Object<'py> {
        Sharded::new(call.py, results, call.root)?.into_bound_py_any(call.py)
    }

    fn several_each<'py, T: Element>(
        call: &Call<'_, 'py>,
        results: allfold::Sharded<T>,
    ) -> Object<'py> {
        Self::one_each(call, results)
    }
}

impl<'py> Call<'_, 'py> {
    fn along<T: Element, A: Results>(&self, x: &Values<T, A>) -> Object<'py> {
        let py = self.py;
        let named = |name: &str, fields: Vec<Object<'py>>| {
            let fields = PyTuple::new(py, fields.into_iter().collect::<PyResult<Vec<_>>>()?)?;
            py.import("allfold._results")?.call_method1(name, fields)
        };
        let measure = match *self.job {
            Job::Measure(Measure::ArgMin) => {
                return A::one_each(self, released(py, || x.argmin())?);
            }
            Job::Measure(Measure::ArgMax) => {
                return A::one_each(self, released(py, || x.argmax())?);
            }
            Job::Measure(measure) => measure,
            Job::Summary => {
                let all = released(py, || x.summary())?;
                let fields = [all.sum, all.mean, all.var, all.std, all.min, all.max];
                return named("Summary", fields.map(|it| A::one_each(self, it)).into());
            }
            Job::Cumsum { is_exclusive } => {
                let sums = released(py, || {
                    if is_exclusive {
                        x.exclusive_cumsum()
                    } else {
                        x.cumsum()
                    }
                })?;
                return Rows::one_each(self, sums);
            }
            Job::Top { k, is_largest } => {
                let top = released(py, || {
                    if is_largest {
                        x.top_k(k)
                    } else {
                        x.bottom_k(k)
                    }
                })?;
                return named(
                    "Top",
                    vec![
                        A::several_each(self, top.values),
                        A::several_each(self, top.indices),
                    ],
                );
            }
        };
        let reduce = match measure {
            Measure::Sum => Values::sum,
            Measure::Prod => Values::prod,
            Measure::Min => Values::min,
            Measure::Max => Values::max,
            Measure::Mean => Values::mean,
            Measure::Norm => Values::norm,
            Measure::Var => Values::var,
            Measure::Std => Values::std,
            Measure::LogSumExp => Values::logsumexp,
            Measure::ArgMin | Measure::ArgMax | Measure::Dot => {
                unreachable!("its result is no value of one array")
            }
        };
        A::one_each(self, released(py, || reduce(x))?)
    }
}
