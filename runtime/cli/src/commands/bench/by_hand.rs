//! The reduction that a careful wgpu user writes without allfold.
//!
//! One thread copies every rank's input to a reused mappable buffer, waits for all, folds on the
//! CPU, uploads and waits. Nothing is allocated but what wgpu allocates itself. Between dependent
//! rounds there is one submit and one wait: an upload goes out with the next round's kernel.
//!
//! Across processes, `MPI_Allreduce` comes before the upload. It reads a lone rank's mapping
//! directly, or else the fold of the process's ranks.

use std::ops::Range;
use std::time::Duration;

use allfold::wgpu30::wgpu::{self, BufferUsages as Usage, MapMode};
use allfold::{Group, Op};
use allfold_plan::DType;

use super::network::Network;
use crate::base::error::{Error, Result, failed};
use crate::base::process;
use crate::measure::case::Case;
use crate::measure::gpu::{self, Gpu, Location};
use crate::measure::operands::Operands;
use crate::measure::pattern::Sample;
use crate::measure::timing::Average;

/// This much is folded at a time, so that it is copied to each rank from the cache.
const BLOCK_BYTES: usize = 16 << 10;

/// Folds the bytes from an offset on of every input into the output.
type Fold = fn(Op, &mut [u8], &[&[u8]], usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Upload {
    WriteBuffer,
    Mapped,
}

pub(super) struct ByHand {
    sides: Vec<Side>,
    op: Op,
    fold: Fold,
    /// The result on the host, aligned for any type. In one process, a mapped upload uses only the
    /// first block.
    result: Vec<u64>,
    bytes: usize,
    network: Option<Network>,
    upload: Upload,
    /// Whether the upload buffers hold a result that no submit has copied yet.
    is_staged: bool,
    timeout: Duration,
}

/// One rank's buffers.
struct Side {
    gpu: Gpu,
    input: Location,
    download: wgpu::Buffer,
    output: Option<Output>,
}

struct Output {
    location: Location,
    /// The bytes of the result that go there.
    share: Range<usize>,
    upload: wgpu::Buffer,
}

impl ByHand {
    /// `operands` are plain buffers, and [`fold_for`] serves the case.
    pub(super) fn new<T: Sample>(
        group: &Group,
        case: Case,
        operands: &Operands<T>,
        timeout: Duration,
    ) -> Result<Self> {
        let locations = gpu::locations(&operands.inputs)?.into_iter();
        let locations = locations.zip(gpu::locations(&operands.outputs)?);
        let mut sides = Vec::new();
        for (rank, (input, output)) in group.ranks().iter().zip(locations) {
            let output = output.map(|location| {
                let usage = Usage::MAP_WRITE | Usage::COPY_SRC;
                let upload = gpu::buffer(rank, "by-hand upload", case.part_bytes(), usage)?;
                upload.map_async(MapMode::Write, .., drop);
                let start = case.output(rank.index())[0].first * size_of::<T>();
                Ok::<_, Error>(Output {
                    location,
                    share: start..start + case.part_bytes() as usize,
                    upload,
                })
            });
            let usage = Usage::MAP_READ | Usage::COPY_DST;
            sides.push(Side {
                gpu: Gpu::of(rank)?,
                input: input.expect("every rank of a reduction has an input"),
                download: gpu::buffer(rank, "by-hand download", case.bytes(), usage)?,
                output: output.transpose()?,
            });
        }
        let bytes = case.bytes() as usize;
        let host = |bytes: usize| {
            bytemuck::try_zeroed_vec(bytes.div_ceil(8))
                .map_err(|()| failed!("the host has no memory for {bytes} bytes more"))
        };
        let network = match process::count() {
            1 => None,
            _ => Some(Network::new(case.element_type, timeout)?),
        };
        Ok(Self {
            sides,
            op: case.op,
            fold: fold_for(case.element_type, case.op).expect("checked with the options"),
            result: host(bytes)?,
            bytes,
            network,
            upload: Upload::Mapped,
            is_staged: false,
            timeout,
        })
    }

    /// Times `work` with each way to upload, and keeps the faster.
    pub(super) fn choose_upload(
        &mut self,
        iterations: u32,
        mut work: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let ways = [Upload::WriteBuffer, Upload::Mapped];
        let times_us =
            Average::Slowest.medians_us(ways.len(), (1, (iterations / 4).max(3)), |way| {
                self.upload = ways[way];
                work(self)
            })?;
        self.upload = ways[usize::from(times_us[1] < times_us[0])];
        Ok(())
    }

    pub(super) fn upload_name(&self) -> &'static str {
        match self.upload {
            Upload::WriteBuffer => "write_buffer",
            Upload::Mapped => "mapped",
        }
    }

    /// Reduces what each rank holds after the commands that `before` records for it. The result
    /// reaches the devices with the next round, or with [`finish`](Self::finish).
    pub(super) fn round(
        &mut self,
        before: impl Fn(usize, &mut wgpu::CommandEncoder),
    ) -> Result<()> {
        self.submit_and_wait(|rank, side, encoder| {
            before(rank, encoder);
            let (from, to) = (&side.input, &side.download);
            encoder.copy_buffer_to_buffer(&from.buffer, from.offset_bytes, to, 0, to.size());
            encoder.map_buffer_on_submit(to, MapMode::Read, .., drop);
        })?;
        let views = (self.sides.iter()).map(|side| side.download.get_mapped_range(..));
        let views: Vec<_> = views.collect::<Result<_, _>>().map_err(unmapped)?;
        let inputs: Vec<&[u8]> = views.iter().map(|view| &**view).collect();
        match self.upload {
            Upload::WriteBuffer => {
                self.reduce(&inputs);
                self.write();
            }
            Upload::Mapped if self.network.is_some() => {
                self.reduce(&inputs);
                self.copy_into_mappings()?;
            }
            Upload::Mapped => self.fold_into_mappings(&inputs)?,
        }
        drop(views);
        self.sides.iter().for_each(|side| side.download.unmap());
        Ok(())
    }

    /// Returns when the last round's result is on every device.
    pub(super) fn finish(&mut self) -> Result<()> {
        if self.is_staged {
            return self.submit_and_wait(|_, _, _| {});
        }
        for side in self.sides.iter().filter(|side| side.output.is_some()) {
            side.gpu.queue.submit([]);
        }
        self.wait()
    }

    fn submit_and_wait(
        &mut self,
        record: impl Fn(usize, &Side, &mut wgpu::CommandEncoder),
    ) -> Result<()> {
        for (rank, side) in self.sides.iter().enumerate() {
            side.gpu.submit(|encoder| {
                if let Some(output) = side.output.as_ref().filter(|_| self.is_staged) {
                    let (from, to) = (&output.upload, &output.location);
                    encoder.copy_buffer_to_buffer(
                        from,
                        0,
                        &to.buffer,
                        to.offset_bytes,
                        from.size(),
                    );
                    encoder.map_buffer_on_submit(from, MapMode::Write, .., drop);
                }
                record(rank, side, encoder);
            });
        }
        self.is_staged = false;
        self.wait()
    }

    fn wait(&self) -> Result<()> {
        (self.sides.iter()).try_for_each(|side| side.gpu.wait(self.timeout))
    }

    /// Leaves the whole result on the host.
    fn reduce(&mut self, inputs: &[&[u8]]) {
        let result = &mut bytemuck::cast_slice_mut(&mut self.result)[..self.bytes];
        let fold_into = |all: &mut [u8]| {
            for (index, block) in all.chunks_mut(BLOCK_BYTES).enumerate() {
                (self.fold)(self.op, block, inputs, index * BLOCK_BYTES);
            }
        };
        match (&self.network, inputs) {
            (None, _) => fold_into(result),
            (Some(network), [own]) => network.all_reduce(self.op, Some(own), result),
            (Some(network), _) => {
                fold_into(result);
                network.all_reduce(self.op, None, result);
            }
        }
    }

    fn write(&self) {
        let result: &[u8] = bytemuck::cast_slice(&self.result);
        for side in &self.sides {
            if let Some(Output {
                location, share, ..
            }) = &side.output
            {
                let data = &result[share.clone()];
                (side.gpu.queue).write_buffer(&location.buffer, location.offset_bytes, data);
            }
        }
    }

    /// MPI reads its output as it works, so it can't be given a mapping that is only for writing.
    fn copy_into_mappings(&mut self) -> Result<()> {
        let result: &[u8] = bytemuck::cast_slice(&self.result);
        for Output { share, upload, .. } in self.sides.iter().flat_map(|side| &side.output) {
            (upload.get_mapped_range_mut(..).map_err(unmapped)?)
                .copy_from_slice(&result[share.clone()]);
            upload.unmap();
        }
        self.is_staged = true;
        Ok(())
    }

    fn fold_into_mappings(&mut self, inputs: &[&[u8]]) -> Result<()> {
        let outputs = || self.sides.iter().filter_map(|side| side.output.as_ref());
        let views = outputs().map(|output| output.upload.get_mapped_range_mut(..));
        let mut views: Vec<_> = views.collect::<Result<_, _>>().map_err(unmapped)?;
        let scratch: &mut [u8] = bytemuck::cast_slice_mut(&mut self.result);
        for start in (0..self.bytes).step_by(BLOCK_BYTES) {
            let block = &mut scratch[..BLOCK_BYTES.min(self.bytes - start)];
            (self.fold)(self.op, block, inputs, start);
            for (Output { share, .. }, view) in outputs().zip(&mut views) {
                let (from, to) = (start.max(share.start), (start + block.len()).min(share.end));
                if from < to {
                    (view.slice(from - share.start..to - share.start))
                        .copy_from_slice(&block[from - start..to - start]);
                }
            }
        }
        drop(views);
        outputs().for_each(|output| output.upload.unmap());
        self.is_staged = true;
        Ok(())
    }
}

fn unmapped(error: wgpu::MapRangeError) -> Error {
    failed!("the by-hand baseline could not map a buffer: {error}")
}

/// The loop that a user would write, for the arithmetic that Rust has built in.
pub(super) fn fold_for(element_type: DType, op: Op) -> Option<Fold> {
    macro_rules! float {
        ($type:ty) => {
            Some(|op, out, inputs, start| match op {
                Op::Prod => combine(out, inputs, start, |a: $type, b| a * b),
                Op::Min => combine(out, inputs, start, <$type>::min),
                Op::Max => combine(out, inputs, start, <$type>::max),
                _ => {
                    combine(out, inputs, start, |a: $type, b| a + b);
                    if op == Op::Avg {
                        let sums: &mut [$type] = bytemuck::cast_slice_mut(out);
                        sums.iter_mut()
                            .for_each(|sum| *sum /= inputs.len() as $type);
                    }
                }
            })
        };
    }
    macro_rules! integer {
        ($type:ty) => {
            Some(|op, out, inputs, start| match op {
                Op::Prod => combine(out, inputs, start, <$type>::wrapping_mul),
                Op::Min => combine(out, inputs, start, <$type>::min),
                Op::Max => combine(out, inputs, start, <$type>::max),
                Op::And => combine(out, inputs, start, |a: $type, b| a & b),
                Op::Or => combine(out, inputs, start, |a: $type, b| a | b),
                Op::Xor => combine(out, inputs, start, |a: $type, b| a ^ b),
                _ => combine(out, inputs, start, <$type>::wrapping_add),
            })
        };
    }
    match element_type {
        DType::F8E4M3 | DType::F8E5M2 | DType::F16 | DType::Bf16 => None,
        DType::F32 => float!(f32),
        DType::F64 => float!(f64),
        _ if op == Op::Avg => None,
        DType::I8 => integer!(i8),
        DType::I16 => integer!(i16),
        DType::I32 => integer!(i32),
        DType::I64 => integer!(i64),
        DType::U8 => integer!(u8),
        DType::U16 => integer!(u16),
        DType::U32 => integer!(u32),
        DType::U64 => integer!(u64),
    }
}

fn combine<T: bytemuck::Pod>(
    out: &mut [u8],
    inputs: &[&[u8]],
    start: usize,
    op: impl Fn(T, T) -> T,
) {
    let range = start..start + out.len();
    let out: &mut [T] = bytemuck::cast_slice_mut(out);
    let input = |rank: usize| bytemuck::cast_slice::<u8, T>(&inputs[rank][range.clone()]);
    if inputs.len() == 1 {
        return out.copy_from_slice(input(0));
    }
    for ((out, &a), &b) in out.iter_mut().zip(input(0)).zip(input(1)) {
        *out = op(a, b);
    }
    for rank in 2..inputs.len() {
        for (out, &next) in out.iter_mut().zip(input(rank)) {
            *out = op(*out, next);
        }
    }
}
