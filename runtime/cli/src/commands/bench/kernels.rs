//! `allfold bench kernels`: each kernel's bandwidth on each device, beside a copy within that device.
//!
//! A collective hides its kernels among its copies, so the folds are dispatched here in plain wgpu,
//! from the library's own sources. Both bandwidths count the bytes read and the bytes written.

use allfold::wgpu30::{RankExt, wgpu};
use allfold::{Buffer, Engine, Group, Op, Rank};
use allfold_plan::{DType, Kernel, Reduction};
use clap::ValueEnum;
use serde::Serialize;

use super::options::Options;
use super::outcome::{check_writable, finish};
use crate::base::element::with_element;
use crate::base::error::{Result, usage};
use crate::base::fold::Fold;
use crate::group::{other_than_wgpu, show_ranks};
use crate::measure::case::Part;
use crate::measure::gpu::{self, Gpu};
use crate::measure::pattern::{Pattern, Sample, spoil};
use crate::measure::timing::{medians_us, warn_of_debug_build};
use crate::terminal::say;

/// Any device can bind this much, and cover it with one dispatch.
const PIECE_BYTES: u64 = 64 << 20;

#[derive(Debug, Serialize)]
struct Row {
    rank: usize,
    kernel: &'static str,
    #[serde(rename = "type")]
    element_type: &'static str,
    op: Option<String>,
    bytes: u64,
    time_us: f64,
    bandwidth: f64,
    copy_bandwidth: f64,
    /// `None` if nothing was checked.
    wrong: Option<u64>,
}

pub(super) fn run(options: &Options) -> Result<()> {
    if options.against.is_some() || options.calls.is_some() {
        return Err(usage!(
            "kernels takes no --against or --calls; its baseline is always a copy"
        ));
    }
    let (sizes, arithmetic) = (options.sizes()?, options.arithmetic(true)?);
    if sizes[0] < Kernel::UNIT_BYTES {
        let least = Kernel::UNIT_BYTES;
        return Err(usage!("kernels needs sizes of at least {least} bytes"));
    }
    check_writable(options)?;
    let mut asked = options.group.clone();
    asked.engine = Engine::Device;
    let group = asked.open(asked.ranks)?;
    if let Some(rank) = group.ranks().iter().find(|rank| rank.device().is_err()) {
        let (index, what) = (rank.index(), other_than_wgpu(rank));
        return Err(usage!(
            "rank {index} is {what}, which has no kernels in WGSL to time"
        ));
    }
    warn_of_debug_build();

    say!("# allfold bench kernels: median times; GB/s of bytes read and written\n#")?;
    show_ranks(&group)?;
    say!(
        "#\n# rank   kernel  type      op        size   time (us)     GB/s     copy  of copy  #wrong"
    )?;
    let mut rows = Vec::new();
    let each_alone = group.split(&Vec::from_iter((0..group.size()).map(Some)))?;
    for (rank, alone) in each_alone.iter().enumerate() {
        for &bytes in &sizes {
            let bytes = bytes - bytes % Kernel::UNIT_BYTES;
            let bench = Bench::new(options, alone, rank, bytes)?;
            for &element_type in options.types() {
                let of_type = arithmetic.iter().filter(|pair| pair.0 == element_type);
                let ops: Vec<_> = of_type.map(|pair| pair.1).collect();
                with_element!(element_type, T => bench.of_type::<T>(element_type, &ops, &mut rows))?;
            }
            rows.push(bench.realign()?);
        }
    }
    finish(options, &group, &rows, |row| row.wrong)
}

/// One device, with two inputs and an output.
struct Bench<'a> {
    options: &'a Options,
    alone: &'a Group,
    rank: usize,
    gpu: Gpu,
    buffers: [wgpu::Buffer; 3],
    bytes: u64,
}

impl<'a> Bench<'a> {
    fn new(options: &'a Options, alone: &'a Group, rank: usize, bytes: u64) -> Result<Self> {
        let buffer = |label| gpu::buffer(&alone.ranks()[0], label, bytes, gpu::PLAIN);
        Ok(Self {
            gpu: Gpu::of(&alone.ranks()[0])?,
            buffers: [buffer("output")?, buffer("input 0")?, buffer("input 1")?],
            options,
            alone,
            rank,
            bytes,
        })
    }

    fn typed<T: Sample>(&self) -> Result<[Buffer<T>; 3]> {
        let rank: &Rank = &self.alone.ranks()[0];
        let [output, a, b] = self.buffers.each_ref().map(|buffer| rank.wrap(buffer, ..));
        Ok([output?, a?, b?])
    }

    fn of_type<T: Sample>(
        &self,
        element_type: DType,
        ops: &[Op],
        rows: &mut Vec<Row>,
    ) -> Result<()> {
        for &op in ops {
            rows.push(self.fold::<T>(element_type, op)?);
        }
        let named = self.options.op.parse::<Fold>().ok();
        for &fold in Fold::value_variants()
            .iter()
            .filter(|it| !it.gives_arrays())
        {
            if fold.accepts(element_type) && (self.options.op == "all" || named == Some(fold)) {
                rows.push(self.tree::<T>(element_type, fold)?);
            }
        }
        Ok(())
    }

    /// The kernel of a collective between two ranks.
    fn fold<T: Sample>(&self, element_type: DType, op: Op) -> Result<Row> {
        let (pattern, [output, a, b]) = (Pattern::<T>::new(2, op), self.typed()?);
        pattern.fill(&a, 0, 0)?;
        pattern.fill(&b, 1, 0)?;
        let kernel = fold_of_two(element_type, op);
        let (device, label) = (&self.gpu.device, Some("fold"));
        let source = allfold_shaders::fold_source(&kernel, self.gpu.words());
        let pipeline = self.gpu.pipeline(label, source);
        let piece = |offset: u64| {
            let bytes = PIECE_BYTES.min(self.bytes - offset);
            let entry = |(binding, buffer)| wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer,
                    offset,
                    size: wgpu::BufferSize::new(bytes),
                }),
            };
            let bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
                label,
                layout: &pipeline.get_bind_group_layout(0),
                entries: &Vec::from_iter((0..).zip(&self.buffers).map(entry)),
            });
            let units = (bytes / Kernel::UNIT_BYTES) as u32;
            (bindings, allfold_shaders::fold_workgroups(&kernel, units))
        };
        let pieces = Vec::from_iter((0..self.bytes).step_by(PIECE_BYTES as usize).map(piece));
        let run = || {
            self.gpu.submit(|encoder| {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                pass.set_pipeline(&pipeline);
                for (bindings, workgroups) in &pieces {
                    pass.set_bind_group(0, bindings, &[]);
                    pass.dispatch_workgroups(*workgroups, 1, 1);
                }
            });
            self.gpu.wait(self.options.group.timeout)
        };
        let check = || {
            spoil(&output)?;
            run()?;
            let (rank, first) = (None, 0);
            pattern.count_wrong(&output, Part { rank, first })
        };
        self.measure(("fold", element_type, Some(op.to_string())), 3, run, check)
    }

    /// The whole reduction of a sharded array, its way back to the host included.
    fn tree<T: Sample>(&self, element_type: DType, fold: Fold) -> Result<Row> {
        let (pattern, [_, a, b]) = (Pattern::<T>::new(2, Op::Sum), self.typed()?);
        let arrays = |group: &Group, buffers: [Buffer<T>; 2]| {
            pattern.fill(&buffers[0], 0, 0)?;
            pattern.fill(&buffers[1], 1, 0)?;
            Result::<_>::Ok([group.join(&buffers[..1])?, group.join(&buffers[1..])?])
        };
        let (len, [x, y]) = (a.len(), arrays(self.alone, [a, b])?);
        let check = || {
            let cpu = Group::builder().devices("cpu").build()?;
            let zeros = || cpu.ranks()[0].zeros(len);
            let [same_x, same_y] = arrays(&cpu, [zeros()?, zeros()?])?;
            let (found, report) = fold.evaluate(&x, &y)?;
            if !report.engines().contains(&Engine::Device) {
                log::warn!("the tree's {fold} of {element_type} ran on the host engine");
            }
            Ok(u64::from(
                found.own_bytes()? != fold.evaluate(&same_x, &same_y)?.0.own_bytes()?,
            ))
        };
        let (name, streams) = (Some(fold.to_string()), 1 + u64::from(fold == Fold::Dot));
        let run = || Ok(fold.call(&x, &y)?);
        self.measure(("tree", element_type, name), streams, run, check)
    }

    /// A copy that is one byte out of step, through the bounce buffers that it takes.
    fn realign(&self) -> Result<Row> {
        let (pattern, [output, input, _]) = (Pattern::<u8>::new(1, Op::Sum), self.typed()?);
        pattern.fill(&input, 0, 0)?;
        let (input, output) = ([input.slice(1..)?], [output.slice(..output.len() - 1)?]);
        let run = || {
            self.alone.all_gather(&input, &output)?;
            Ok(self.alone.synchronize()?)
        };
        let check = || {
            spoil(&output[0])?;
            run()?;
            let (rank, first) = (Some(0), 1);
            pattern.count_wrong(&output[0], Part { rank, first })
        };
        self.measure(("realign", DType::U8, None), 2, run, check)
    }

    /// Times `run`, which reads or writes `streams` whole buffers, in turns with the copy.
    fn measure(
        &self,
        (kernel, element_type, op): (&'static str, DType, Option<String>),
        streams: u64,
        run: impl Fn() -> Result<()>,
        check: impl Fn() -> Result<u64>,
    ) -> Result<Row> {
        let [output, input, _] = &self.buffers;
        let copy = || {
            (self.gpu).submit(|encoder| encoder.copy_buffer_to_buffer(input, 0, output, 0, None));
            self.gpu.wait(self.options.group.timeout)
        };
        let iterations = self.options.iterations(self.bytes, 1);
        let times_us = medians_us(2, iterations, |index| match index {
            0 => run(),
            _ => copy(),
        })?;
        let checks = (0..self.options.check).map(|_| check());
        let row = Row {
            rank: self.rank,
            kernel,
            element_type: element_type.name(),
            op,
            bytes: self.bytes,
            time_us: times_us[0],
            bandwidth: (streams * self.bytes) as f64 / times_us[0] / 1e3,
            copy_bandwidth: (2 * self.bytes) as f64 / times_us[1] / 1e3,
            wrong: Some(checks.sum::<Result<_>>()?).filter(|_| self.options.check > 0),
        };
        row.show().map(|()| row)
    }
}

fn fold_of_two(dtype: DType, op: Op) -> Kernel {
    let op = (allfold_plan::Op::ALL.into_iter()).find(|planned| planned.name() == op.to_string());
    let op = op.expect("the crates have the same names");
    Kernel {
        reduction: Reduction::new(dtype, op, 2),
        inputs: 2,
        partial_inputs: 0,
        finish: true,
        in_place: None,
    }
}

impl Row {
    fn show(&self) -> Result<()> {
        say!(
            "{:>6} {:>8} {:>5} {:>7} {:>11} {:>11.1} {:>8.2} {:>8.2} {:>7.0}% {:>7}",
            self.rank,
            self.kernel,
            self.element_type,
            self.op.as_deref().unwrap_or("none"),
            self.bytes,
            self.time_us,
            self.bandwidth,
            self.copy_bandwidth,
            100.0 * self.bandwidth / self.copy_bandwidth,
            self.wrong.map_or("N/A".to_owned(), |n| n.to_string()),
        )
    }
}
