//! The collectives that the commands take by name.

use std::fmt;

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Collective {
    #[value(aliases = ["all_reduce", "allreduce"])]
    AllReduce,
    Reduce,
    Broadcast,
    #[value(aliases = ["all_gather", "allgather"])]
    AllGather,
    #[value(aliases = ["reduce_scatter", "reducescatter"])]
    ReduceScatter,
    #[value(aliases = ["all_to_all", "alltoall"])]
    AllToAll,
    Gather,
    Scatter,
}

impl Collective {
    pub(crate) fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    pub(crate) fn has_root(self) -> bool {
        matches!(
            self,
            Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter
        )
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.to_possible_value().expect("none is skipped");
        f.pad(value.get_name())
    }
}

/// Defines an argument that is a [`Collective`] or one of a command's own further names.
macro_rules! collective_or {
    ($(#[$meta:meta])* $name:ident { $($variant:ident = $text:literal: $help:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        enum $name {
            Collective($crate::base::collective::Collective),
            $($variant,)*
        }

        impl clap::ValueEnum for $name {
            fn value_variants<'a>() -> &'a [Self] {
                static ALL: std::sync::LazyLock<Vec<$name>> = std::sync::LazyLock::new(|| {
                    let collectives = $crate::base::collective::Collective::value_variants().iter();
                    let collectives = collectives.copied().map($name::Collective);
                    collectives.chain([$($name::$variant),*]).collect()
                });
                &ALL
            }

            fn to_possible_value(&self) -> Option<clap::builder::PossibleValue> {
                match self {
                    Self::Collective(collective) => collective.to_possible_value(),
                    $(Self::$variant => Some(clap::builder::PossibleValue::new($text).help($help)),)*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let value = clap::ValueEnum::to_possible_value(self).expect("none is skipped");
                f.pad(value.get_name())
            }
        }
    };
}

pub(crate) use collective_or;
