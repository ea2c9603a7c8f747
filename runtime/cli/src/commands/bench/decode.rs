//! Dependent rounds of a small kernel and an all-reduce, as in decoding a token.

use std::rc::Rc;
use std::sync::Arc;

use allfold::wgpu30::{BufferExt, GroupExt, RankExt, wgpu};
use allfold::{Buffer, Group, Op, Rank};

use super::by_hand::ByHand;
use super::callers::{Callers, Calls};
use super::contender::{Contender, Contenders};
use super::options::{Baseline, Options};
use crate::base::error::Result;
use crate::group::Reports;
use crate::measure::case::Case;
use crate::measure::gpu::Gpu;
use crate::measure::operands::{Buffers, Operands};
use crate::measure::timing::ThreadTimes;

const WORKGROUP_SIZE: u32 = 64;
/// What one dispatch covers on any device.
pub(super) const MAX_BYTES: u64 = 65_535 * WORKGROUP_SIZE as u64 * 4;

/// `case` is an f32 sum all-reduce in place, of 4 to [`MAX_BYTES`] bytes. Each of `callers` has one
/// rank, or all.
pub(super) fn contenders(
    group: &Group,
    callers: &Rc<Callers>,
    case: Case,
    rounds: usize,
    baseline: Option<Baseline>,
    options: &Options,
) -> Result<Contenders> {
    let contender = |buffers| {
        let operands = Operands::new(group, case, buffers)?;
        let ranks = group.ranks().iter().zip(&operands.inputs);
        let kernels = ranks.map(|(rank, x)| Kernel::new(rank, x));
        let kernels: Arc<[_]> = kernels.collect::<Result<_>>()?;
        Result::<_>::Ok(Decode {
            ranks: group.size(),
            callers: callers.clone(),
            calls: decode(kernels.clone(), operands.inputs.clone(), rounds),
            kernels,
            operands,
            rounds,
            by_hand: None,
            ran: Reports::default(),
        })
    };
    let mut contenders: Contenders = vec![Box::new(contender(options.buffers)?)];
    if baseline.is_some() {
        let (mut baseline, timeout) = (contender(Buffers::Plain)?, options.group.timeout);
        baseline.by_hand = Some(ByHand::new(group, case, &baseline.operands, timeout)?);
        contenders.push(Box::new(baseline));
    }
    Ok(contenders)
}

struct Decode {
    ranks: usize,
    callers: Rc<Callers>,
    calls: Calls,
    operands: Operands<f32>,
    kernels: Arc<[Kernel]>,
    rounds: usize,
    /// Takes the library's place in the baseline.
    by_hand: Option<ByHand>,
    ran: Reports,
}

fn decode(kernels: Arc<[Kernel]>, buffers: Vec<Buffer<f32>>, rounds: usize) -> Calls {
    let commands = |kernel: &Kernel| [kernel.gpu.record(|encoder| kernel.record(encoder))];
    Arc::new(move |caller, ran| {
        let (group, local) = (&caller.group, caller.locals.start);
        let (rank, kernel, buffer) = (&group.ranks()[local], &kernels[local], &buffers[local]);
        for _ in 0..rounds {
            ran.add(match caller.has_all() {
                true => {
                    group.submit_and_all_reduce(kernels.iter().map(commands), &buffers, Op::Sum)
                }
                false => rank.submit_and_all_reduce(commands(kernel), buffer, Op::Sum),
            }?);
        }
        Ok(())
    })
}

fn decode_by_hand(by_hand: &mut ByHand, kernels: &[Kernel], rounds: usize) -> Result<()> {
    for _ in 0..rounds {
        by_hand.round(|rank, encoder| kernels[rank].record(encoder))?;
    }
    by_hand.finish()
}

impl Contender for Decode {
    fn time(&mut self, iterations: u32) -> Result<ThreadTimes> {
        match &mut self.by_hand {
            Some(by_hand) => self.callers.time_here(iterations, || {
                decode_by_hand(by_hand, &self.kernels, self.rounds)
            }),
            None => self.callers.time(&self.calls, iterations, &mut self.ran),
        }
    }

    fn check(&mut self) -> Result<Option<u64>> {
        let len = self.operands.inputs[0].len();
        for x in &self.operands.inputs {
            x.write(&vec![0.0; len])?;
        }
        self.time(1)?;
        let ranks = 0..self.ranks as u32;
        let round = |x: u32, index| {
            ranks
                .clone()
                .map(|rank| (x * 5 + index + rank) % 1031)
                .sum()
        };
        let last = |index| (0..self.rounds).fold(0, |x, _| round(x, index)) as f32;
        let expected: Vec<_> = (0..len as u32).map(last).collect();
        let mut wrong = 0;
        for x in &self.operands.inputs {
            wrong += x
                .to_vec()?
                .iter()
                .zip(&expected)
                .filter(|(a, b)| a != b)
                .count() as u64;
        }
        Ok(Some(wrong))
    }

    fn prepare(&mut self, iterations: u32) -> Result<()> {
        let work = |by_hand: &mut ByHand| decode_by_hand(by_hand, &self.kernels, self.rounds);
        (self.by_hand.as_mut()).map_or(Ok(()), |by_hand| by_hand.choose_upload(iterations, work))
    }

    fn ran(&self) -> Reports {
        self.ran.clone()
    }

    fn upload(&self) -> Option<&'static str> {
        self.by_hand.as_ref().map(ByHand::upload_name)
    }
}

struct Kernel {
    gpu: Gpu,
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    workgroups: u32,
}

impl Kernel {
    fn new(rank: &Rank, x: &Buffer<f32>) -> Result<Self> {
        let gpu = Gpu::of(rank)?;
        let device = &gpu.device;
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some("decode"),
            layout: None,
            module: &device.create_shader_module(wgpu::include_wgsl!("decode.wgsl")),
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[("rank", rank.index() as f64)],
                ..Default::default()
            },
            cache: None,
        });
        let bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some("decode"),
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry {
                binding: 0,
                resource: x.binding()?,
            }],
        });
        Ok(Self {
            gpu,
            pipeline,
            bindings,
            workgroups: (x.len() as u32).div_ceil(WORKGROUP_SIZE),
        })
    }

    fn record(&self, encoder: &mut wgpu::CommandEncoder) {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.dispatch_workgroups(self.workgroups, 1, 1);
    }
}
