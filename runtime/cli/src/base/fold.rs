//! The reductions of a sharded array that the commands take by name.

use std::fmt;
use std::str::FromStr;

use allfold::{Element, Report, Scalar, Sharded};
use allfold_plan::DType;
use clap::ValueEnum;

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
}

impl Fold {
    pub(crate) fn accepts(self, element_type: DType) -> bool {
        self != Self::Norm || element_type.is_float()
    }

    /// The result as the shortest text that reads back to it, and what ran. Only `dot` uses `y`.
    pub(crate) fn evaluate<T: Element>(
        self,
        x: &Sharded<T>,
        y: &Sharded<T>,
    ) -> Result<(String, Report)> {
        fn show<R: Element>(scalar: &Scalar<R>) -> Result<(String, Report)> {
            let value = scalar.buffers()[0].to_vec()?[0];
            Ok((format!("{value:?}"), scalar.report()))
        }
        let x = x.on_devices();
        match self {
            Self::Sum => show(&x.sum()?),
            Self::Prod => show(&x.prod()?),
            Self::Min => show(&x.min()?),
            Self::Max => show(&x.max()?),
            Self::Mean => show(&x.mean()?),
            Self::Argmin => show(&x.argmin()?),
            Self::Argmax => show(&x.argmax()?),
            Self::Dot => show(&x.dot(y)?),
            Self::Norm => show(&x.norm()?),
        }
    }

    /// Brings the result to the host, and no further.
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
        }
    }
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
