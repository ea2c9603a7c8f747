//! The reductions of a sharded array that the commands take by name, and their results in any type.

use std::fmt;
use std::str::FromStr;

use allfold::{Axis, Buffer, Element, Report, Sharded, Values};
use allfold_plan::DType;
use clap::ValueEnum;

use super::element::with_element;
use super::error::{Error, Result, usage};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Fold {
    Sum,
    #[value(alias = "product")]
    Prod,
    Min,
    Max,
    #[value(aliases = ["avg", "average"])]
    Mean,
    Argmin,
    Argmax,
    Dot,
    Norm,
    #[value(alias = "variance")]
    Var,
    Std,
    Logsumexp,
    Cumsum,
    #[value(aliases = ["topk", "top_k"])]
    TopK,
}

/// A fold, and what it is taken along.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Query {
    pub(crate) fold: Fold,
    /// NumPy's: 0 gives a result for each column, and 1 for each row.
    pub(crate) axis: Option<u8>,
    /// For top-k.
    pub(crate) k: usize,
}

/// One array of a query's results.
pub(crate) struct Results {
    pub(crate) element_type: DType,
    pub(crate) place: Place,
}

pub(crate) enum Place {
    /// All of it, in every process.
    Host(Vec<u8>),
    /// This process's shards, and the byte at which each rank's starts and the last ends.
    Ranks(Vec<Buffer<u8>>, Vec<u64>),
}

impl Fold {
    /// Whether the library has it for the type.
    pub(crate) fn accepts(self, element_type: DType) -> bool {
        match self {
            Self::Norm | Self::Var | Self::Std | Self::Logsumexp => element_type.is_float(),
            Self::Dot => element_type.float8().is_none(),
            _ => true,
        }
    }

    /// Whether it gives several results even for a whole array.
    pub(crate) fn gives_arrays(self) -> bool {
        matches!(self, Self::Cumsum | Self::TopK)
    }

    /// The one value of a whole array, and what ran. Only `dot` uses `y`.
    pub(crate) fn evaluate<T: Element>(
        self,
        x: &Sharded<T>,
        y: &Sharded<T>,
    ) -> Result<(Results, Report)> {
        fn read<R: Element>(scalar: &allfold::Scalar<R>) -> Result<(Results, Report)> {
            Ok((scalar.buffers()[0].to_vec()?.into(), scalar.report()))
        }
        let x = x.on_devices();
        match self {
            Self::Sum => read(&x.sum()?),
            Self::Prod => read(&x.prod()?),
            Self::Min => read(&x.min()?),
            Self::Max => read(&x.max()?),
            Self::Mean => read(&x.mean()?),
            Self::Argmin => read(&x.argmin()?),
            Self::Argmax => read(&x.argmax()?),
            Self::Dot => read(&x.dot(y)?),
            Self::Norm => read(&x.norm()?),
            Self::Var => read(&x.var()?),
            Self::Std => read(&x.std()?),
            Self::Logsumexp => read(&x.logsumexp()?),
            Self::Cumsum | Self::TopK => unreachable!("{self} gives arrays"),
        }
    }

    /// Brings that value to the host, and no further.
    pub(crate) fn call<T: Element>(self, x: &Sharded<T>, y: &Sharded<T>) -> allfold::Result<()> {
        match self {
            Self::Sum => x.sum().map(drop),
            Self::Prod => x.prod().map(drop),
            Self::Min => x.min().map(drop),
            Self::Max => x.max().map(drop),
            Self::Mean => x.mean().map(drop),
            Self::Argmin => x.argmin().map(drop),
            Self::Argmax => x.argmax().map(drop),
            Self::Dot => x.dot(y).map(drop),
            Self::Norm => x.norm().map(drop),
            Self::Var => x.var().map(drop),
            Self::Std => x.std().map(drop),
            Self::Logsumexp => x.logsumexp().map(drop),
            Self::Cumsum | Self::TopK => unreachable!("{self} gives arrays"),
        }
    }
}

/// What makes results of values, and of indices.
type Erasers<V, I> = (fn(V) -> Results, fn(I) -> Results);

impl Query {
    /// Whether it has more than one value.
    pub(crate) fn gives_arrays(self) -> bool {
        self.axis.is_some() || self.fold.gives_arrays()
    }

    /// Its results, which for top-k are the values and then the indices, and what ran. It is no `dot`.
    pub(crate) fn ask<T: Element>(self, values: Values<T>) -> Result<(Vec<Results>, Report)> {
        fn along<T: Element, A: Axis>(
            query: Query,
            x: &Values<T, A>,
            each: Erasers<A::Each<T>, A::Each<u64>>,
            list: Erasers<A::List<T>, A::List<u64>>,
        ) -> Result<(Vec<Results>, Report)> {
            let results = match query.fold {
                Fold::Sum => each.0(x.sum()?),
                Fold::Prod => each.0(x.prod()?),
                Fold::Min => each.0(x.min()?),
                Fold::Max => each.0(x.max()?),
                Fold::Mean => each.0(x.mean()?),
                Fold::Argmin => each.1(x.argmin()?),
                Fold::Argmax => each.1(x.argmax()?),
                Fold::Norm => each.0(x.norm()?),
                Fold::Var => each.0(x.var()?),
                Fold::Std => each.0(x.std()?),
                Fold::Logsumexp => each.0(x.logsumexp()?),
                Fold::Cumsum => x.cumsum()?.into(),
                Fold::TopK => {
                    let top = x.top_k(query.k)?;
                    return Ok((vec![list.0(top.values), list.1(top.indices)], x.report()));
                }
                Fold::Dot => unreachable!("it has two arrays"),
            };
            Ok((vec![results], x.report()))
        }
        let on_host = (Vec::into as fn(_) -> _, Vec::into as fn(_) -> _);
        let on_ranks = (Sharded::into as fn(_) -> _, Sharded::into as fn(_) -> _);
        match self.axis {
            None => along(
                self,
                &values,
                (|x| vec![x].into(), |x| vec![x].into()),
                on_host,
            ),
            Some(0) => along(self, &values.each_column(), on_host, on_host),
            Some(_) => along(self, &values.each_row(), on_ranks, on_ranks),
        }
    }
}

impl<T: Element> From<Vec<T>> for Results {
    fn from(values: Vec<T>) -> Self {
        Self {
            element_type: T::DTYPE,
            place: Place::Host(bytemuck::cast_slice(&values).to_vec()),
        }
    }
}

impl<T: Element> From<Sharded<T>> for Results {
    fn from(array: Sharded<T>) -> Self {
        let shards = (array.shards().iter()).map(|shard| shard.cast().expect("anything is bytes"));
        let offsets = array
            .offsets()
            .iter()
            .map(|offset| offset * T::DTYPE.bytes());
        Self {
            element_type: T::DTYPE,
            place: Place::Ranks(shards.collect(), offsets.collect()),
        }
    }
}

impl Results {
    /// The bytes that this process has.
    pub(crate) fn own_bytes(&self) -> Result<Vec<u8>> {
        Ok(match &self.place {
            Place::Host(bytes) => bytes.clone(),
            Place::Ranks(shards, _) => shards
                .iter()
                .map(Buffer::to_vec)
                .collect::<Result<Vec<_>, _>>()?
                .concat(),
        })
    }

    /// Those of `bytes`, which are all of such results, that this process has, given its first rank.
    pub(crate) fn own_part<'a>(&self, bytes: &'a [u8], first_rank: usize) -> &'a [u8] {
        match &self.place {
            Place::Host(_) => bytes,
            Place::Ranks(shards, offsets) => {
                &bytes[offsets[first_rank] as usize..offsets[first_rank + shards.len()] as usize]
            }
        }
    }
}

/// Each element as the shortest text that reads back to it.
pub(crate) fn texts(element_type: DType, bytes: &[u8]) -> Vec<String> {
    let elements = bytes.chunks(element_type.bytes() as usize);
    with_element!(element_type, T => {
        elements.map(|element| format!("{:?}", bytemuck::pod_read_unaligned::<T>(element))).collect()
    })
}

impl FromStr for Fold {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        <Self as ValueEnum>::from_str(text, true).map_err(|_| {
            let names: Vec<_> = Self::value_variants().iter().map(Self::to_string).collect();
            usage!(
                "{text:?} is no operation of fold; choose from {}",
                names.join(", ")
            )
        })
    }
}

impl fmt::Display for Fold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.to_possible_value().expect("none is skipped");
        f.pad(value.get_name())
    }
}
