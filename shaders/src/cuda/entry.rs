//! Chooses among the entry points of `cuda/entries.cuh`, and cuts a module for each from the PTX.

use std::ffi::CString;
use std::sync::LazyLock;

use allfold_plan::{
    Combine, Factors, Job, Kernel, Leaf, LineKernel, Op, Reduction, Statistic, TreeKernel,
};

const PTX: &str = include_str!("../../cuda/kernels.ptx");
const ENTRY_START: &str = ".visible .entry ";

/// Each entry's name and its text from there on, by name. None calls a function.
static ENTRIES: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    let texts = PTX.split(ENTRY_START).skip(1);
    let named = texts.filter_map(|text| Some((text.split_once('(')?.0, text)));
    let mut entries: Vec<_> = named.collect();
    entries.sort_unstable();
    entries
});

/// An entry point. Many kernels share each one, and differ in their parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Entry(usize);

impl Entry {
    /// The one that runs `kernel`, given its [`FoldParameters`](super::FoldParameters).
    pub fn fold(kernel: &Kernel) -> Self {
        let Reduction { dtype, op, .. } = kernel.reduction;
        Self::named(&match op {
            _ if kernel.reduction.is_weighted => format!("fold_weighted_{op}_{dtype}"),
            Op::And | Op::Or | Op::Xor => format!("fold_{op}_bits"),
            Op::Sum | Op::Prod if !dtype.is_float() => format!("fold_{op}_u{}", 8 * dtype.bytes()),
            _ => format!("fold_{op}_{dtype}"),
        })
    }

    /// The one that runs `kernel`, given its [`TreeParameters`](super::TreeParameters).
    pub fn tree(kernel: &TreeKernel) -> Self {
        let combine = kernel.accumulator.combine;
        let job = match (kernel.leaf, combine) {
            (Leaf::Key, _) => "key",
            (Leaf::IndexedKey, _) => "indexed_key",
            (Leaf::Biased, _) => "biased",
            (_, Combine::Least) => "least",
            (_, Combine::FloatMultiply | Combine::Multiply) => "prod",
            _ if kernel.factors == Factors::One => "sum",
            _ if kernel.factors == Factors::Square => "norm",
            _ => "dot",
        };
        let kind = match (kernel.leaf, combine) {
            (Leaf::Bf16, _) => "bf",
            (_, Combine::FloatAdd | Combine::FloatMultiply) => "f",
            _ => "u",
        };
        Self::named(&format!("tree_{job}_{kind}{}", 8 * kernel.element_bytes))
    }

    /// The one that runs `kernel`, whatever its block, given its [`LineParameters`](super::LineParameters).
    pub fn lines(kernel: &LineKernel) -> Self {
        let value = kernel.fold.value;
        let number = if value.is_float() { "f" } else { "u" };
        let job = match (kernel.job, kernel.fold.statistic) {
            (Job::Count, _) => "count_u".to_owned(),
            (Job::Scan | Job::ExclusiveScan, _) => format!("scan_{number}"),
            (_, Statistic::Min | Statistic::Max) => "key_u".to_owned(),
            (_, Statistic::ArgMin | Statistic::ArgMax) => "first_key_u".to_owned(),
            (_, Statistic::ExactSum) => "key_sum_u".to_owned(),
            (_, statistic) => format!("{statistic:?}_{number}").to_lowercase(),
        };
        Self::named(&format!("lines_{job}{}", 8 * value.bytes()))
    }

    fn named(name: &str) -> Self {
        let index = ENTRIES.binary_search_by_key(&name, |&(name, _)| name);
        Self(index.unwrap_or_else(|_| panic!("the PTX has no entry {name}")))
    }

    /// Every entry point.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..ENTRIES.len()).map(Self)
    }

    /// Its name in its module.
    pub fn name(self) -> &'static str {
        ENTRIES[self.0].0
    }

    /// A module with this entry alone, so that the driver compiles no more than is used.
    pub fn ptx(self) -> CString {
        let (header, _) = PTX.split_once(ENTRY_START).expect("this entry is there");
        CString::new([header, ENTRY_START, ENTRIES[self.0].1].concat()).expect("PTX is text")
    }
}
