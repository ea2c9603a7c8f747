//! `allfold bench fold`: a sharded array's reduction, beside the fastest kernel that only reads it.

use allfold::wgpu30::{BufferExt, RankExt};
use allfold::{Element, Group, Sharded};
use allfold_plan::DType;
use clap::ValueEnum;
use serde::Serialize;

use super::options::Options;
use super::outcome::{check_writable, finish};
use super::read_only::{Memory, ReadOnly, Shape, VECTOR_BYTES};
use crate::base::element::{type_name, with_element};
use crate::base::error::{Result, failed, usage};
use crate::base::fold::Fold;
use crate::group::{Reports, show_ranks};
use crate::job;
use crate::measure::operands::{Buffers, allocate};
use crate::measure::timing::{Average, warn_of_debug_build};
use crate::terminal::say;

/// How many shapes go on from the trial to be timed beside the reduction.
const FINALISTS: usize = 3;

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
    let least = (VECTOR_BYTES * group.size()) as u64;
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
    let names = "size count type op time algbw #wrong read-only ratio shape ran";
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
    let pairs: Vec<_> = pairs.filter(|&(t, fold)| fold.accepts(t)).collect();
    if pairs.is_empty() {
        return Err(usage!("{} is for floats, not for {}", folds[0], types[0]));
    }
    Ok(pairs)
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
    let arrays = data.iter().map(|data| upload(group, options.buffers, data));
    let arrays = arrays.collect::<Result<Vec<_>>>()?;
    let (x, y) = (&arrays[0], &arrays[arrays.len() - 1]);
    let mut ran = Reports::default();
    ran.add(fold.evaluate(x, y)?.1);

    let (memory, timeout) = (memory(group, &arrays)?, options.group.timeout);
    let readers = finalists(&memory, options)?;
    let (warm_up, iterations) = options.iterations(bytes, 1);
    let times_us = options.average.medians_us(
        1 + readers.len(),
        (warm_up, iterations),
        |index| match index {
            0 => Ok(fold.call(x, y)?),
            _ => readers[index - 1].run(),
        },
    )?;
    let fastest = (readers.iter().zip(&times_us[1..])).min_by(|a, b| a.1.total_cmp(b.1));

    let mut wrong = None;
    if options.check > 0 {
        let expected = on_the_cpu(fold, &data)?;
        for _ in 0..options.check {
            *wrong.get_or_insert(0) += u64::from(fold.evaluate(x, y)?.0 != expected);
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
        count: x.len(),
        element_type: element_type.name(),
        op: fold.to_string(),
        iterations,
        time_us: times_us[0],
        algbw: (bytes * arrays.len() as u64) as f64 / times_us[0] / 1e3,
        wrong: wrong.map(job::sum).transpose()?,
        ran: ran.everywhere()?,
        read_us: fastest.map(|(_, &us)| us),
        read_shape: fastest.map(|(reader, _)| reader.shape.to_string()),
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

/// The result from CPU ranks with another sharding, which must have the same bits.
fn on_the_cpu<T: Element>(fold: Fold, data: &[Vec<T>]) -> Result<String> {
    let group = Group::builder().one_process().devices("cpu,cpu").build()?;
    let arrays = data.iter().map(|x| group.shard_weighted(x, &[3.0, 4.0]));
    let arrays = arrays.collect::<allfold::Result<Vec<_>>>()?;
    Ok(fold.evaluate(&arrays[0], &arrays[arrays.len() - 1])?.0)
}

impl Row {
    fn line(&self, element_type: DType) -> String {
        let or_none = |text: Option<String>| text.unwrap_or_else(|| "N/A".to_owned());
        let cells = [
            self.bytes.to_string(),
            self.count.to_string(),
            type_name(element_type).to_owned(),
            self.op.clone(),
            format!("{:.1}", self.time_us),
            format!("{:.2}", self.algbw),
            or_none(self.wrong.map(|wrong| wrong.to_string())),
            or_none(self.read_us.map(|us| format!("{us:.1}"))),
            or_none(self.read_us.map(|us| format!("{:.2}x", self.time_us / us))),
            or_none(self.read_shape.clone()),
            or_none(self.ran.engine()),
        ];
        columns(cells.iter().map(String::as_str))
    }
}

fn columns<'a>(cells: impl Iterator<Item = &'a str>) -> String {
    const WIDTHS: [usize; 11] = [11, 11, 9, 6, 10, 7, 6, 10, 7, 11, 6];
    let cells = cells
        .zip(WIDTHS)
        .map(|(cell, width)| format!("{cell:>width$}"));
    cells.collect::<Vec<_>>().join(" ")
}
