//! `allfold run fold`: the one value of an array whose shards are files.

mod array;
mod integers;

use std::ops::Range;
use std::path::PathBuf;

use allfold::{Element, Group, Scalar, Sharded, bf16, f16};
use allfold_plan::DType;
use bytemuck::Pod;
use indicatif::ProgressBar;
use serde::Serialize;

use self::array::{Array, Scratch};
use super::rank_counts::RankCounts;
use super::{Options, order, trace};
use crate::base::element::with_element;
use crate::base::error::{Result, usage};
use crate::base::fold::Fold;
use crate::files::{Contents, ElementType};
use crate::group::Reports;
use crate::terminal::{progress, say};

/// More files than this share ranks, unless more are asked for. Each rank opens a device.
const USUAL_MAX_RANKS: usize = 16;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Fold")]
pub(super) struct FoldOptions {
    /// The shards of the second array of a dot
    #[arg(long, value_name = "FILE", num_args = 1..)]
    with: Vec<PathBuf>,
    /// The tensor to fold, where the files have several
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,
}

impl FoldOptions {
    pub(super) fn check_unused(&self) -> Result<()> {
        if self.with.is_empty() && self.tensor.is_none() {
            return Ok(());
        }
        Err(usage!("--with and --tensor are for fold"))
    }
}

#[derive(Serialize)]
struct Summary {
    #[serde(flatten)]
    ran: Reports,
    /// Text, since JSON has no NaN and its readers round 64-bit integers.
    value: String,
}

/// A fold in progress.
struct Folding<'a> {
    fold: Fold,
    /// The array, and then the second one of a dot.
    arrays: Vec<Array>,
    ranks: (&'a Group, &'a ProgressBar),
    /// The elements of each rank of all processes.
    shares: Vec<Range<u64>>,
    ran: Reports,
}

pub(super) fn run(options: &Options) -> Result<()> {
    let fold = options.op.as_deref().map_or(Ok(Fold::Sum), str::parse)?;
    let FoldOptions { with, tensor } = &options.fold;
    if options.out.is_some() || options.root.is_some() || options.splits.is_some() {
        log::warn!("fold only prints its value, so --out, --root and --splits have no effect");
    }
    match (fold, with.is_empty()) {
        (Fold::Dot, true) => return Err(usage!("dot needs --with FILE..., its second array")),
        (Fold::Dot, false) | (_, true) => {}
        (_, false) => return Err(usage!("--with is for dot, not for {fold}")),
    }
    // Elsewhere the order changes no more than the rounding.
    if matches!(fold, Fold::Argmin | Fold::Argmax | Fold::Dot) {
        order::check(&options.files).and(order::check(with))?;
    }
    let (files, with) = (order::expand(&options.files)?, order::expand(with)?);
    let rank_counts = RankCounts::deal(&options.group, files.len().min(USUAL_MAX_RANKS))?;
    let lists = [&files, &with].into_iter().filter(|list| !list.is_empty());
    let arrays = lists.map(|paths| Array::open(paths, &rank_counts, tensor.as_deref()));
    let arrays = arrays.collect::<Result<Vec<_>>>()?;
    let (len, element_type) = (arrays[0].len(), arrays[0].element_type.clone());
    if let Some(other) = arrays.get(1)
        && (other.len(), &other.element_type) != (len, &element_type)
    {
        return Err(usage!(
            "the first array is {len} {element_type}, but that of --with is {} {}",
            other.len(),
            other.element_type
        ));
    }
    check_type(fold, &element_type)?;
    if let Some(path) = &options.group.trace {
        let inputs = arrays.iter().flat_map(|array| &array.inputs.contents);
        trace::check(
            path,
            &options.files,
            inputs.flat_map(Contents::paths),
            std::iter::empty(),
        )?;
    }

    let group = options.group.open(Some(rank_counts.own().len()))?;
    let ranks = group.size() as u64;
    let offsets = match group.size() == files.len() {
        true => arrays[0].offsets.clone(),
        false => Vec::from_iter((0..=ranks).map(|rank| len / ranks * rank + rank.min(len % ranks))),
    };
    let bytes = len * (element_type.bits() / 8) * arrays.len() as u64;
    let progress = progress("fold".to_owned(), bytes);
    let mut folding = Folding {
        fold,
        arrays,
        ranks: (&group, &progress),
        shares: Vec::from_iter(offsets.array_windows().map(|&[start, end]| start..end)),
        ran: Reports::default(),
    };
    let value = folding.evaluate(&element_type)?;
    progress.finish_and_clear();

    let ran = folding.ran.everywhere()?;
    if options.json {
        let json = serde_json::to_string(&Summary { ran, value });
        return say!("{}", json.expect("it is only text"));
    }
    let plural = if ranks == 1 { "" } else { "s" };
    let engine = ran.engine().map(|engine| format!(": {engine} engine"));
    let engine = engine.unwrap_or_default();
    say!("{fold} of {len} {element_type} on {ranks} rank{plural}{engine}\n{value}")
}

fn check_type(fold: Fold, element_type: &ElementType) -> Result<()> {
    match element_type {
        ElementType::Opaque { .. } => Err(usage!("allfold has no arithmetic for {element_type}")),
        ElementType::Complex(_) if !matches!(fold, Fold::Sum | Fold::Mean) => {
            Err(usage!("complex numbers have sum and mean, but no {fold}"))
        }
        ElementType::Bool if fold == Fold::Mean => {
            Err(usage!("bools have no mean; sum counts those that are true"))
        }
        _ if fold.accepts(element_type.word()) => Ok(()),
        _ => Err(usage!("{fold} is for floats, not for {element_type}")),
    }
}

impl Folding<'_> {
    /// The value as text. The elements' type may be too narrow for a sum, a product or a norm.
    fn evaluate(&mut self, element_type: &ElementType) -> Result<String> {
        let word = element_type.word();
        if matches!(element_type, ElementType::Complex(_)) {
            return match word {
                DType::F32 => self.complex::<f32>(),
                _ => self.complex::<f64>(),
            };
        }
        if matches!(
            self.fold,
            Fold::Min | Fold::Max | Fold::Mean | Fold::Argmin | Fold::Argmax
        ) {
            return with_element!(word, T => self.whole(|x: T| x));
        }
        match word {
            DType::F8E4M3 => self.whole(allfold::f8e4m3::to_f32),
            DType::F8E5M2 => self.whole(allfold::f8e5m2::to_f32),
            DType::F16 => self.whole(f16::to_f32),
            DType::Bf16 => self.whole(bf16::to_f32),
            DType::F32 => self.whole(|x: f32| x),
            DType::F64 => self.whole(|x: f64| x),
            DType::I8 => self.exact::<i8>(),
            DType::I16 => self.exact::<i16>(),
            DType::I32 => self.exact::<i32>(),
            DType::I64 => self.exact::<i64>(),
            DType::U8 => self.exact::<u8>(),
            DType::U16 => self.exact::<u16>(),
            DType::U32 => self.exact::<u32>(),
            DType::U64 => self.exact::<u64>(),
        }
    }

    /// Folds all elements at once, as `U`s.
    fn whole<T: Pod, U: Element>(&mut self, convert: impl Fn(T) -> U) -> Result<String> {
        let mut loaded = Vec::new();
        for array in &mut self.arrays {
            let scratch = (&mut Scratch::new(), 1);
            loaded.extend(array.load(self.ranks, &self.shares, scratch, |x, _| convert(x))?);
        }
        self.text(&loaded[0], &loaded[loaded.len() - 1])
    }

    /// The text is Python's, such as `1.5-2.0j`.
    fn complex<T: Element>(&mut self) -> Result<String> {
        let scratch = (&mut Scratch::new(), 2);
        let parts =
            self.arrays[0].load(self.ranks, &self.shares, scratch, |x: [T; 2], part| x[part])?;
        let [real, imaginary] = [&parts[0], &parts[1]].map(|x| self.text(x, x));
        let (real, imaginary) = (real?, imaginary?);
        let sign = if imaginary.starts_with('-') { "" } else { "+" };
        Ok(format!("{real}{sign}{imaginary}j"))
    }

    fn text<T: Element>(&mut self, x: &Sharded<T>, y: &Sharded<T>) -> Result<String> {
        let (text, report) = self.fold.evaluate(x, y)?;
        self.ran.add(report);
        Ok(text)
    }

    fn value<T: Element>(&mut self, scalar: Scalar<T>) -> Result<T> {
        self.ran.add(scalar.report());
        Ok(scalar.buffers()[0].to_vec()?[0])
    }
}
