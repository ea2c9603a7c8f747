//! `allfold run fold`: a reduction of an array whose shards are files.

mod array;
mod delivery;
mod integers;
mod lines;

use std::ops::Range;
use std::path::PathBuf;

use allfold::{Element, Group, Scalar, Sharded, bf16, f16};
use allfold_plan::DType;
use bytemuck::Pod;
use indicatif::ProgressBar;
use serde::Serialize;

use self::array::{Array, Scratch};
use self::delivery::{Files, MAX_PRINTED, NAMES};
use super::rank_counts::RankCounts;
use super::{Options, order, trace};
use crate::base::element::with_element;
use crate::base::error::{Result, usage};
use crate::base::fold::{Fold, Query, Results, texts};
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
    /// For files of two axes: 0 gives a result for each column, and 1 for each row
    #[arg(long, value_name = "0|1", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u8).range(..=1))]
    axis: Option<u8>,
    /// How many elements top-k gives
    #[arg(short, value_name = "N", allow_negative_numbers = true)]
    k: Option<usize>,
}

impl FoldOptions {
    pub(super) fn check_unused(&self) -> Result<()> {
        if self.with.is_empty() && self.tensor.is_none() {
            return match (self.axis, self.k) {
                (None, None) => Ok(()),
                _ => Err(usage!("--axis and -k are for fold")),
            };
        }
        Err(usage!("--with and --tensor are for fold"))
    }

    fn query(&self, fold: Fold) -> Result<Query> {
        match (fold, self.with.is_empty()) {
            (Fold::Dot, true) => return Err(usage!("dot needs --with FILE..., its second array")),
            (Fold::Dot, false) if self.axis.is_some() => return Err(usage!("dot takes no --axis")),
            (Fold::Dot, false) | (_, true) => {}
            (_, false) => return Err(usage!("--with is for dot, not for {fold}")),
        }
        match (fold, self.k) {
            (Fold::TopK, None) => Err(usage!("top-k needs -k N, the number of elements to give")),
            (Fold::TopK, _) | (_, None) => Ok(Query {
                fold,
                axis: self.axis,
                k: self.k.unwrap_or(0),
            }),
            _ => Err(usage!("-k is for top-k, not for {fold}")),
        }
    }
}

#[derive(Serialize)]
struct Summary {
    #[serde(flatten)]
    ran: Reports,
    /// The one `value`, or the `shape` of the results with their `values`, `indices` and `outputs`.
    #[serde(flatten)]
    results: serde_json::Map<String, serde_json::Value>,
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
    let (FoldOptions { with, tensor, .. }, mut query) = (&options.fold, options.fold.query(fold)?);
    if options.root.is_some() || options.splits.is_some() {
        log::warn!("--root and --splits have no effect on fold");
    }
    // Elsewhere the order changes no more than the rounding.
    if matches!(fold, Fold::Argmin | Fold::Argmax | Fold::Dot)
        || fold.gives_arrays()
        || query.axis == Some(1)
    {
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
    // The one axis of a flat array is all of it.
    query.axis = query
        .axis
        .filter(|&axis| (axis, arrays[0].shape.len()) != (0, 1));
    check_type(query, &element_type)?;
    let shape = lines::result_shape(query, &arrays[0].shape)?;
    let inputs = arrays.iter().flat_map(|array| &array.inputs.contents);
    let inputs = Vec::from_iter(inputs.flat_map(Contents::paths));
    let out = destination(options, query, &shape, &inputs)?;
    if let Some(path) = &options.group.trace {
        let outputs = out.iter().flat_map(|out| out.paths.clone());
        trace::check(path, &options.files, inputs.into_iter(), outputs)?;
    }

    let group = options.group.open(Some(rank_counts.own().len()))?;
    let ranks = group.size() as u64;
    let row_len = query.axis.map(|_| arrays[0].shape[1]);
    let (unit, units) = row_len.map_or((1, len), |row_len| (row_len, len / row_len));
    let offsets = match group.size() == files.len() {
        true => arrays[0].offsets.clone(),
        false => Vec::from_iter(
            (0..=ranks).map(|rank| unit * (units / ranks * rank + rank.min(units % ranks))),
        ),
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
    let (mut results, mut text) = (serde_json::Map::new(), Vec::new());
    if query.gives_arrays() {
        let arrays = folding.ask(query, row_len)?.into_iter();
        let typed = |it| (lines::stored_type(fold, &element_type, &it), it);
        let arrays = Vec::from_iter(arrays.map(typed).map(|(stored, it)| (it, stored)));
        results.insert("shape".to_owned(), shape.clone().into());
        if out.is_none() || (fold == Fold::TopK && shape.iter().product::<u64>() <= MAX_PRINTED) {
            for (number, ((array, _), name)) in arrays.iter().zip(NAMES).enumerate() {
                let texts = delivery::printed(&group, array)?;
                results.insert(name.to_owned(), delivery::json(&texts, &shape, number == 1));
                text.extend((arrays.len() > 1).then(|| format!("{name}:")));
                let row_len = shape[shape.len() - 1].max(1) as usize;
                text.extend(texts.chunks(row_len).map(|row| row.join(" ")));
            }
        }
        if let Some(out) = out {
            let paths = out.write(&group, &arrays, &shape)?;
            text.extend(paths.iter().map(|path| format!("wrote {path}")));
            results.insert("outputs".to_owned(), paths.into());
        }
    } else {
        text.push(folding.evaluate(query, &element_type)?);
        results.insert("value".to_owned(), text[0].clone().into());
    }
    progress.finish_and_clear();

    let ran = folding.ran.everywhere()?;
    if options.json {
        let json = serde_json::to_string(&Summary { ran, results });
        return say!("{}", json.expect("it is only text"));
    }
    let plural = if ranks == 1 { "" } else { "s" };
    let engine = ran.engine().map(|engine| format!(": {engine} engine"));
    let engine = engine.unwrap_or_default();
    let along = query
        .axis
        .map(|axis| format!(" along axis {axis}"))
        .unwrap_or_default();
    say!("{fold}{along} of {len} {element_type} on {ranks} rank{plural}{engine}")?;
    text.iter().try_for_each(|line| say!("{line}"))
}

/// The files for results of `shape`, unless they are to be printed.
fn destination(
    options: &Options,
    query: Query,
    shape: &[u64],
    inputs: &[PathBuf],
) -> Result<Option<Files>> {
    match (&options.out, shape.iter().product::<u64>()) {
        (Some(out), _) if query.gives_arrays() => {
            return Files::new(out, query.fold, &options.files, inputs).map(Some);
        }
        (Some(_), _) => log::warn!("this fold only prints its one value, so --out has no effect"),
        (None, count) if count > MAX_PRINTED => {
            return Err(usage!(
                "the result has {count} values, which is too many to print; give --out FILE.npy"
            ));
        }
        (None, _) => {}
    }
    Ok(None)
}

fn check_type(query: Query, element_type: &ElementType) -> Result<()> {
    let fold = query.fold;
    match element_type {
        ElementType::Complex(_) if query.axis.is_some() => {
            Err(usage!("complex numbers take no --axis"))
        }
        ElementType::Opaque { .. } => Err(usage!("allfold has no arithmetic for {element_type}")),
        ElementType::Complex(_) if !matches!(fold, Fold::Sum | Fold::Mean) => {
            Err(usage!("complex numbers have sum and mean, but no {fold}"))
        }
        ElementType::Bool if fold == Fold::Mean => {
            Err(usage!("bools have no mean; sum counts those that are true"))
        }
        _ if fold != Fold::Norm || element_type.word().is_float() => Ok(()),
        _ => Err(usage!("{fold} is for floats, not for {element_type}")),
    }
}

fn only_text(value: &Results) -> Result<String> {
    Ok(texts(value.element_type, &value.own_bytes()?).concat())
}

impl Folding<'_> {
    /// The value as text. The elements' type may be too narrow for a sum, a product or a norm.
    fn evaluate(&mut self, query: Query, element_type: &ElementType) -> Result<String> {
        let word = element_type.word();
        if matches!(self.fold, Fold::Var | Fold::Std | Fold::Logsumexp) {
            return only_text(&self.ask(query, None)?[0]);
        }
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
        let (value, report) = self.fold.evaluate(x, y)?;
        self.ran.add(report);
        only_text(&value)
    }

    fn value<T: Element>(&mut self, scalar: Scalar<T>) -> Result<T> {
        self.ran.add(scalar.report());
        Ok(scalar.buffers()[0].to_vec()?[0])
    }
}
