//! `allfold bench fold`: a sharded array's reduction, beside the fastest kernel that only reads it,
//! and its prefix sums beside a copy.

use std::time::Duration;

use allfold::wgpu30::{BufferExt, RankExt};
use allfold::{Element, Group, Kernel, Report, Sharded};
use allfold_plan::DType;
use clap::ValueEnum;
use serde::Serialize;

use super::options::Options;
use super::outcome::{check_writable, finish};
use super::read_only::{Memory, ReadOnly, Shape, VECTOR_BYTES};
use crate::base::element::{type_name, with_element};
use crate::base::error::{Result, failed, usage};
use crate::base::fold::{Fold, Query, Results};
use crate::group::{Reports, show_ranks};
use crate::job;
use crate::measure::gpu::Gpu;
use crate::measure::operands::{Buffers, allocate};
use crate::measure::timing::{Average, warn_of_debug_build};
use crate::terminal::say;

/// How many shapes go on from the trial to be timed beside the reduction.
const FINALISTS: usize = 3;

const SQUARE: &str = "fn each(x: f32) -> f32 { return x * x; }";

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Fold")]
pub(super) struct FoldOptions {
    /// 0 gives a result for each column, and 1 for each row
    #[arg(long, value_name = "0|1", requires = "row_len")]
    #[arg(value_parser = clap::value_parser!(u8).range(..=1))]
    axis: Option<u8>,
    /// The elements in a row
    #[arg(long, value_name = "N", requires = "axis")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 31))]
    row_len: Option<u32>,
    /// How many elements top-k gives [default: 100, or all of a shorter line]
    #[arg(short, value_name = "N")]
    k: Option<usize>,
    /// Reduce the squares of floats, which a WGSL function gives within the same pass
    #[arg(long)]
    fused: bool,
}

impl FoldOptions {
    pub(super) fn is_given(&self) -> bool {
        self.axis.is_some() || self.k.is_some() || self.fused
    }
}

/// A query on arrays that are on the ranks.
struct Subject<T: Element> {
    query: Query,
    /// The array, and then the second one of a dot.
    arrays: Vec<Sharded<T>>,
    square: Option<Kernel>,
    /// Where results that stay on the ranks go, so that no call allocates them.
    output: Option<Sharded<T>>,
}

impl<T: Element> Subject<T> {
    fn new(query: Query, arrays: Vec<Sharded<T>>, square: Option<Kernel>) -> Result<Self> {
        let output = match (query.fold, query.axis) {
            (Fold::Cumsum, _) => Some(arrays[0].zeros_like()?),
            (Fold::Argmin | Fold::Argmax | Fold::TopK, _) | (_, None | Some(0)) => None,
            _ => Some(arrays[0].each_row().max()?),
        };
        Ok(Self {
            query,
            arrays,
            square,
            output,
        })
    }

    fn evaluate(&self) -> Result<(Vec<Results>, Report)> {
        let (x, y) = (&self.arrays[0], &self.arrays[self.arrays.len() - 1]);
        let values = match &self.square {
            Some(square) => square.map::<T>(x)?,
            None if self.query.gives_arrays() => x.values(),
            None => return (self.query.fold.evaluate(x, y)).map(|(value, ran)| (vec![value], ran)),
        };
        self.query
            .ask(self.output.iter().fold(values, allfold::Values::output))
    }

    /// Until the results are on the host, or else complete on the ranks.
    fn call(&self, group: &Group) -> Result<()> {
        if self.square.is_none() && !self.query.gives_arrays() {
            return Ok(
                (self.query.fold).call(&self.arrays[0], &self.arrays[self.arrays.len() - 1])?
            );
        }
        self.evaluate()?;
        Ok(group
            .ranks()
            .iter()
            .try_for_each(allfold::Rank::synchronize)?)
    }
}

#[derive(Debug, Serialize)]
struct Row {
    bytes: u64,
    count: u64,
    #[serde(rename = "type")]
    element_type: &'static str,
    op: String,
    iterations: u32,
    time_us: f64,
    algbw: f64,
    /// `None` if nothing was checked.
    wrong: Option<u64>,
    #[serde(flatten)]
    ran: Reports,
    /// `None` with a CPU rank, which has no kernels.
    read_us: Option<f64>,
    read_shape: Option<String>,
    /// The baseline of a prefix sum.
    copy_us: Option<f64>,
    axis: Option<u8>,
    row_len: Option<u32>,
    fused: bool,
}

pub(super) fn run(options: &Options) -> Result<()> {
    if options.against.is_some() || options.calls.is_some() {
        return Err(usage!(
            "fold takes no --against or --calls; its baseline is always a kernel that only reads"
        ));
    }
    let (sizes, arithmetic) = (options.sizes()?, arithmetic(options)?);
    check_writable(options)?;
    let group = options.group.open(options.group.ranks)?;
    // Each rank gets whole vectors and whole rows.
    let least = (VECTOR_BYTES * group.size()) as u64 * u64::from(options.fold.row_len.unwrap_or(1));
    if sizes[0] < least {
        return Err(usage!(
            "fold needs sizes of at least {least} bytes, not {}",
            sizes[0]
        ));
    }
    if options.buffers == Buffers::Plain && !has_kernels(&group)? {
        return Err(usage!("--buffers plain needs a wgpu device on every rank"));
    }
    options.buffers.check_wrappable(&group)?;
    warn_of_debug_build();

    let (engine, memory) = (options.group.engine, options.group.memory);
    say!("# allfold bench fold: engine {engine}, memory {memory}; median times\n#")?;
    show_ranks(&group)?;
    let names = "size count type op time algbw #wrong baseline ratio shape ran";
    let units = "(B) (elements) - - (us) (GB/s) - (us) - - -";
    let [names, units] = [names, units].map(|words| columns(words.split(' ')));
    say!("#\n#{names}\n#{}", units.replace('-', " ").trim_end())?;
    let mut rows = Vec::new();
    for (element_type, fold) in arithmetic {
        for &bytes in &sizes {
            let row = with_element!(element_type, T => {
                measure::<T>(&group, options, (element_type, fold), bytes - bytes % least)
            })?;
            say!(" {}", row.line(element_type))?;
            rows.push(row);
        }
    }
    finish(options, &group, &rows, |row| row.wrong)
}

/// Each type with each reduction that it has.
fn arithmetic(options: &Options) -> Result<Vec<(DType, Fold)>> {
    let folds = match &options.op[..] {
        "all" => Fold::value_variants().to_vec(),
        name => vec![name.parse()?],
    };
    let types = options.types();
    let pairs = (types.iter()).flat_map(|&t| folds.iter().map(move |&fold| (t, fold)));
    let FoldOptions { axis, fused, .. } = options.fold;
    let lack = |(element_type, fold): (DType, Fold)| match fold {
        Fold::Dot if fused || axis.is_some() => Some(usage!("dot takes no --axis and no --fused")),
        _ if fused && element_type != DType::F32 => {
            Some(usage!("--fused is for f32, not for {element_type}"))
        }
        _ if fold.accepts(element_type) => None,
        Fold::Dot => Some(usage!("{element_type} has no dot")),
        _ => Some(usage!("{fold} is for floats, not for {element_type}")),
    };
    let pairs: Vec<_> = pairs.filter(|&pair| lack(pair).is_none()).collect();
    match lack((types[0], folds[0])) {
        Some(lack) if pairs.is_empty() => Err(lack),
        _ => Ok(pairs),
    }
}

fn has_kernels(group: &Group) -> Result<bool> {
    Ok(!job::any(
        group.ranks().iter().any(|rank| rank.device().is_err()),
    )?)
}

fn measure<T: Element>(
    group: &Group,
    options: &Options,
    (element_type, fold): (DType, Fold),
    bytes: u64,
) -> Result<Row> {
    let seeds = 0..if fold == Fold::Dot { 2 } else { 1 };
    let data = seeds.map(|seed| values::<T>(element_type, bytes, seed));
    let data = data.collect::<Result<Vec<_>>>()?;
    let FoldOptions {
        axis,
        row_len,
        k,
        fused,
    } = options.fold;
    let (len, width) = (data[0].len(), row_len.unwrap_or(1) as usize);
    let k = k.unwrap_or(if axis == Some(1) { width } else { len / width }.min(100));
    let arrays = data
        .iter()
        .map(|data| Ok(upload(group, options.buffers, data)?.with_rows(width)?));
    let square = fused.then(|| group.kernel(SQUARE)).transpose()?;
    let subject = Subject::new(
        Query { fold, axis, k },
        arrays.collect::<Result<_>>()?,
        square,
    )?;
    let (arrays, mut ran) = (&subject.arrays, Reports::default());
    ran.add(subject.evaluate()?.1);

    let (memory, timeout) = (memory(group, arrays)?, options.group.timeout);
    let copies = match &subject.output {
        Some(output) if fold == Fold::Cumsum => self::memory(group, std::slice::from_ref(output))?,
        _ => Vec::new(),
    };
    let readers = if copies.is_empty() {
        finalists(&memory, options)?
    } else {
        Vec::new()
    };
    let (warm_up, iterations) = options.iterations(bytes, 1);
    let times_us = options.average.medians_us(
        1 + readers.len() + usize::from(!copies.is_empty()),
        (warm_up, iterations),
        |index| match index {
            0 => subject.call(group),
            _ if !copies.is_empty() => copy(&memory, &copies, timeout),
            _ => readers[index - 1].run(),
        },
    )?;
    let fastest = (readers.iter().zip(&times_us[1..])).min_by(|a, b| a.1.total_cmp(b.1));

    let mut wrong = None;
    if options.check > 0 {
        let expected = on_the_cpu(&subject, &data)?;
        for _ in 0..options.check {
            for (found, expected) in subject.evaluate()?.0.iter().zip(&expected) {
                let expected = found.own_part(expected, group.ranks()[0].index());
                *wrong.get_or_insert(0) += u64::from(found.own_bytes()? != expected);
            }
        }
        let words = (data.iter()).flat_map(|x| bytemuck::cast_slice(x).as_chunks().0);
        let checksum = words.fold(0, |sum, &word| sum ^ u32::from_le_bytes(word));
        if let Some((&ReadOnly { shape, .. }, _)) = fastest
            && (job::all_gather(ReadOnly::checksum(&memory, shape, timeout)?)?.iter())
                .fold(0, |a, b| a ^ b)
                != checksum
        {
            return Err(failed!(
                "the read-only kernel {shape} missed some of {bytes} bytes"
            ));
        }
    }
    Ok(Row {
        bytes,
        count: len as u64,
        element_type: element_type.name(),
        op: fold.to_string(),
        iterations,
        time_us: times_us[0],
        algbw: (bytes * arrays.len() as u64) as f64 / times_us[0] / 1e3,
        wrong: wrong.map(job::sum).transpose()?,
        ran: ran.everywhere()?,
        read_us: fastest.map(|(_, &us)| us),
        read_shape: fastest.map(|(reader, _)| reader.shape.to_string()),
        copy_us: (!copies.is_empty()).then(|| times_us[1]),
        axis,
        row_len,
        fused,
    })
}

/// Random odd integers, or floats of either sign between one half and two.
fn values<T: Element>(element_type: DType, bytes: u64, seed: u64) -> Result<Vec<T>> {
    let (free, set): (u64, u64) = match element_type {
        DType::F16 => (0x87ff, 0x3800),
        DType::Bf16 => (0x80ff, 0x3f00),
        DType::F32 => (0x80ff_ffff, 0x3f00_0000),
        DType::F64 => (0x801f_ffff_ffff_ffff, 0x3fe0 << 48),
        _ => (!0, 1),
    };
    let value = |index: u64| {
        let mixed = (2 * index + seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bits = (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
        let bits = bits.swap_bytes() & free | set;
        bytemuck::pod_read_unaligned::<T>(&bits.to_le_bytes()[..size_of::<T>()])
    };
    let (mut values, len) = (Vec::new(), bytes / size_of::<T>() as u64);
    (values.try_reserve_exact(len as usize))
        .map_err(|_| failed!("the host has no memory for {bytes} bytes more"))?;
    values.extend((0..len).map(value));
    Ok(values)
}

fn upload<T: Element>(group: &Group, buffers: Buffers, data: &[T]) -> Result<Sharded<T>> {
    if buffers == Buffers::Own {
        return Ok(group.shard(data)?);
    }
    let mut shards = Vec::new();
    let parts = data.chunks(data.len() / group.size());
    for (rank, data) in (group.ranks().iter()).zip(parts.skip(group.ranks()[0].index())) {
        let shard = allocate(rank, data.len(), buffers)?;
        shard.write(data)?;
        shards.push(shard);
    }
    Ok(group.join(&shards)?)
}

/// The memory of all arrays on each rank, or none if a rank has no kernels.
fn memory<'a, T: Element>(group: &'a Group, arrays: &'a [Sharded<T>]) -> Result<Vec<Memory<'a>>> {
    let has_kernels = has_kernels(group)?;
    let of_rank = |(local, rank): (usize, _)| {
        let parts = arrays.iter().map(|array| array.shards()[local].parts());
        Ok((rank, parts.collect::<allfold::Result<Vec<_>>>()?.concat()))
    };
    let ranks = group.ranks().iter().filter(|_| has_kernels);
    ranks.enumerate().map(of_rank).collect::<Result<_>>()
}

/// The shapes that are fastest in a short trial.
fn finalists(memory: &[Memory<'_>], options: &Options) -> Result<Vec<ReadOnly>> {
    let shapes = Shape::all().filter(|_| !memory.is_empty());
    let readers = shapes.map(|shape| ReadOnly::new(memory, shape, false, options.group.timeout));
    let readers = readers.collect::<Result<Vec<_>>>()?;
    let times_us =
        Average::Slowest.medians_us(readers.len(), (1, 3), |index| readers[index].run())?;
    let mut timed: Vec<_> = readers.into_iter().zip(times_us).collect();
    timed.sort_by(|a, b| a.1.total_cmp(&b.1));
    for (reader, us) in &timed {
        log::info!("read-only kernel {}: {us:.1} us", reader.shape);
    }
    Ok((timed.into_iter().take(FINALISTS).map(|(reader, _)| reader)).collect())
}

/// Copies an array to one that is sharded alike, on all ranks at once, and waits.
fn copy(from: &[Memory<'_>], to: &[Memory<'_>], timeout: Duration) -> Result<()> {
    let gpus = from
        .iter()
        .map(|(rank, _)| Gpu::of(rank))
        .collect::<Result<Vec<_>>>()?;
    for ((gpu, (_, from)), (_, to)) in gpus.iter().zip(from).zip(to) {
        gpu.submit(|encoder| {
            for ((from, source), (to, target)) in from.iter().zip(to) {
                let bytes = (source.end - source.start).min(target.end - target.start);
                encoder.copy_buffer_to_buffer(from, source.start, to, target.start, bytes);
            }
        });
    }
    gpus.iter().try_for_each(|gpu| gpu.wait(timeout))
}

/// The results from CPU ranks with another sharding, which must have the same bits.
fn on_the_cpu<T: Element>(subject: &Subject<T>, data: &[Vec<T>]) -> Result<Vec<Vec<u8>>> {
    let group = Group::builder().one_process().devices("cpu,cpu").build()?;
    let shard = |x: &[T]| {
        group.shard_rows_weighted(x, subject.arrays[0].row_len().unwrap_or(1), &[3.0, 4.0])
    };
    let array = |x: &Vec<T>| match subject.square {
        None => shard(x),
        Some(_) => {
            let squares = bytemuck::cast_slice::<_, f32>(x).iter().map(|x| x * x);
            shard(bytemuck::cast_slice(&Vec::from_iter(squares)))
        }
    };
    let arrays = data.iter().map(array).collect::<allfold::Result<_>>()?;
    let results = Subject::new(subject.query, arrays, None)?.evaluate()?.0;
    results.iter().map(Results::own_bytes).collect()
}

impl Row {
    fn line(&self, element_type: DType) -> String {
        let or_none = |text: Option<String>| text.unwrap_or_else(|| "N/A".to_owned());
        let baseline_us = self.read_us.or(self.copy_us);
        let cells = [
            self.bytes.to_string(),
            self.count.to_string(),
            type_name(element_type).to_owned(),
            self.op.clone(),
            format!("{:.1}", self.time_us),
            format!("{:.2}", self.algbw),
            or_none(self.wrong.map(|wrong| wrong.to_string())),
            or_none(baseline_us.map(|us| format!("{us:.1}"))),
            or_none(baseline_us.map(|us| format!("{:.2}x", self.time_us / us))),
            or_none(
                self.copy_us
                    .map(|_| "copy".to_owned())
                    .or(self.read_shape.clone()),
            ),
            or_none(self.ran.engine()),
        ];
        columns(cells.iter().map(String::as_str))
    }
}

fn columns<'a>(cells: impl Iterator<Item = &'a str>) -> String {
    const WIDTHS: [usize; 11] = [11, 11, 9, 9, 10, 7, 6, 10, 7, 11, 6];
    let cells = cells
        .zip(WIDTHS)
        .map(|(cell, width)| format!("{cell:>width$}"));
    cells.collect::<Vec<_>>().join(" ")
}
