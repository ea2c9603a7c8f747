//! Which lines a call works on, as a type that decides the types of its results.

use super::call::{Along, Outcome};
use crate::{Buffer, Element, Sharded};

/// The lines of [`Values`](crate::Values): [`Whole`], [`Columns`] or [`Rows`].
pub trait Axis: Sealed {
    /// What holds one result for each line.
    type Each<T: Element>: Send;
    /// What holds several for each line.
    type List<T: Element>: Send;

    #[doc(hidden)]
    fn each<T: Element>(outcome: Outcome) -> Self::Each<T>;
    #[doc(hidden)]
    fn list<T: Element>(outcome: Outcome) -> Self::List<T>;
}

/// Keeps the set of axes closed.
pub trait Sealed {
    #[doc(hidden)]
    const ALONG: Along;
}

/// All elements, as one line. A result is a value on the host.
#[derive(Clone, Copy, Debug)]
pub enum Whole {}

/// Each column, which is NumPy's axis 0. The results are a `Vec` on the host, in every process.
#[derive(Clone, Copy, Debug)]
pub enum Columns {}

/// Each row, which is NumPy's axis 1. The results are sharded as the rows are, and stay on the ranks.
#[derive(Clone, Copy, Debug)]
pub enum Rows {}

macro_rules! axes {
    ($($axis:ident: $each:ty = $make_each:expr, $list:ty = $make_list:expr;)*) => {$(
        impl Sealed for $axis {
            const ALONG: Along = Along::$axis;
        }

        impl Axis for $axis {
            type Each<T: Element> = $each;
            type List<T: Element> = $list;

            fn each<T: Element>(outcome: Outcome) -> $each {
                $make_each(outcome)
            }

            fn list<T: Element>(outcome: Outcome) -> $list {
                $make_list(outcome)
            }
        }
    )*};
}

axes! {
    Whole: T = |outcome| on_host(outcome)[0], Vec<T> = on_host;
    Columns: Vec<T> = on_host, Vec<T> = on_host;
    Rows: Sharded<T> = on_ranks, Sharded<T> = on_ranks;
}

fn on_host<T: Element>(outcome: Outcome) -> Vec<T> {
    bytemuck::pod_collect_to_vec(&outcome.bytes)
}

pub(super) fn on_ranks<T: Element>(outcome: Outcome) -> Sharded<T> {
    let array = outcome.array.expect("these results stay on the ranks");
    Sharded {
        layout: array.layout,
        shards: array.views.into_iter().map(Buffer::new).collect(),
    }
}
