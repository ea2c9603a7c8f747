//! Puts the launches for one piece of a shard on its device, and brings back what the host is to have.

use std::cell::OnceCell;
use std::ops::Range;

use allfold_plan::{DType, Grid, Job, LineFold, LineKernel, SlotKind, Statistic, Strides};

use super::super::arguments::shapes;
use super::super::operands::Operands;
use super::super::pieces::{Operand, STAGED_BYTES, WORD};
use super::super::submit::submit_kernel;
use super::shard::Shard;
use crate::device::backend::lines::Sweep;
use crate::device::backend::program::{Binding, Program, Script};
use crate::device::backend::{Block, Command, Device, Span, Spare, Ticket, transfer};
use crate::host::lines::Room;
use crate::{Error, Result};

/// A device that binds less has no room for the probes.
const LEAST_BINDING_BYTES: u64 = 16 << 10;

/// One launch. Its kernel is unrolled once it is known how the memory lies.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub(super) kernel: LineKernel,
    pub(super) grid: Grid,
}

/// What one submit does.
#[derive(Default)]
pub(super) struct Work<'w> {
    pub(super) name: &'w str,
    /// The elements that it reads. Its grids count from the first.
    pub(super) piece: Range<u64>,
    /// The elements of the first output that it writes.
    pub(super) output: Option<Range<u64>>,
    /// What goes to the scratch first, and at which byte.
    pub(super) uploads: Vec<(u64, &'w [u8])>,
    pub(super) steps: &'w [Step],
    /// The bytes of the scratch that come back.
    pub(super) downloads: Vec<Range<u64>>,
}

/// Device memory for partial results.
pub(super) struct Scratch<'a> {
    block: Spare<'a>,
    bytes: u64,
}

/// Bytes on their way to the host.
pub(super) struct Download<'a> {
    ticket: Ticket,
    /// With its size, unless nothing comes back.
    staging: Option<(Spare<'a>, u64)>,
    /// Where each part is in it.
    parts: Vec<Range<usize>>,
}

impl<'a> Shard<'a> {
    fn device(&self) -> &'a dyn Device {
        self.rank.member().gpu()
    }

    fn script(&self) -> Option<&'a dyn Script> {
        (self.source.scripts.as_ref()).map(|scripts| &*scripts[self.local])
    }

    /// The partial results that a piece should make at most, in bytes.
    pub(super) fn scratch_budget(&self) -> u64 {
        let device = self.rank.member().device.as_ref();
        device
            .map_or(u64::MAX, |it| it.traits().limits.max_slot_bytes)
            .min(STAGED_BYTES)
            / 2
    }

    /// The most elements that a submit may have.
    pub(super) fn max_elements(&self) -> u64 {
        self.script()
            .map_or(u64::MAX, |script| script.outline().max_elements)
    }

    /// Says how many elements from an index on a launch can bind: of the inputs, and of the first output.
    pub(super) fn rooms(&self) -> Result<impl Fn(u64, u64) -> [u64; 2] + use<'a>> {
        let (operands, output) = self
            .operands()
            .map_err(|error| self.rank.member().blame(error))?;
        Ok(move |input_start, output_start| {
            let input = operands.arrays().map(|array| array.room(input_start)).min();
            let output = output.as_ref().map(|output| output.room(output_start));
            [input, output].map(|room| room.unwrap_or(u64::MAX))
        })
    }

    fn operands(&self) -> Result<(Operands<'a>, Option<Operand<'a>>)> {
        let (device, call) = (self.device(), self.source.signed());
        let first = self
            .outputs
            .first()
            .map(|it| (&it.views[self.local], it.dtype.bytes()));
        let output = first.map(|(view, size)| Operand::new(device, view, size));
        Ok((
            Operands::new(
                device,
                call,
                (self.local, self.indices.start),
                first.map(|it| it.0),
            )?,
            output.transpose()?,
        ))
    }

    /// Room for `bytes` of partial results, unless the device can't bind that many.
    pub(super) fn scratch(&self, bytes: u64) -> Result<Option<Scratch<'a>>> {
        let bytes = bytes.max(16);
        if bytes.max(LEAST_BINDING_BYTES) > self.device().traits().limits.max_slot_bytes {
            return Ok(None);
        }
        let block = Spare::scratch(self.device(), bytes)
            .map_err(|error| self.rank.member().blame(error))?;
        Ok(Some(Scratch { block, bytes }))
    }

    /// The program of `kernel`, unless the device can't compute it exactly.
    fn prepare(&self, kernel: LineKernel) -> Result<Option<Program>> {
        let (member, device) = (self.rank.member(), self.device());
        let blame = |error| member.blame(error);
        let compiling = || {
            member.compiling(format_args!(
                "{:?} of {:?}",
                kernel.job, kernel.fold.statistic
            ))
        };
        let mut _span = None;
        if !device.are_lines_prepared(kernel) {
            // A probe has a long deadline and no abort, so it must not queue behind the user.
            let ticket = device.submit(&[]).map_err(blame)?;
            self.rank.handle.runtime.wait_for_queue(member, ticket)?;
            _span = Some(compiling());
        }
        // No one knows the answers of a user's function, so the same kernel is proved without it.
        let proven = device
            .prepare_lines(kernel, member.timeout)
            .map_err(blame)?;
        let Some(script) = self
            .script()
            .filter(|_| kernel.input.is_some() && proven.is_some())
        else {
            return Ok(proven);
        };
        let shapes = shapes(&self.source.arguments);
        let _span = (_span.is_none() && !script.is_linked(&shapes, Some(kernel))).then(compiling);
        script.link_map(&shapes, kernel).map(Some).map_err(blame)
    }

    /// The kernel of `step`, in the form that suits the memory of `work`.
    fn unrolled(
        &self,
        step: &Step,
        work: &Work<'_>,
        operands: &Operands<'_>,
        output: Option<&Operand<'_>>,
    ) -> LineKernel {
        let (Step { kernel, grid }, script) = (step, self.script());
        if kernel.input.is_none() {
            return kernel.unrolled(grid, None, None);
        } else if script.is_some_and(|script| !script.outline().can_unroll) {
            return *kernel;
        }
        let start = grid.input.start.into();
        // A user's function takes 64-bit elements by their own type, and was proved with 32 bits.
        let granules = operands
            .arrays()
            .map(|array| array.granule(&work.piece, start));
        let granule = granules.reduce(|a, b| a.filter(|_| a == b)).flatten();
        let granule = granule.filter(|&granule| script.is_none() || granule == 4);
        let output = output.zip(work.output.as_ref());
        let output_granule = output.and_then(|(output, elements)| output.granule(elements, start));
        kernel.unrolled(
            grid,
            granule,
            output_granule.filter(|&granule| granule <= 4),
        )
    }

    /// Submits `work`, unless the device can't compute one of its steps exactly.
    pub(super) fn submit(
        &self,
        work: &Work<'_>,
        scratch: &Scratch<'_>,
    ) -> Result<Option<Download<'a>>> {
        let (member, device) = (self.rank.member(), self.device());
        let blame = |error| member.blame(error);
        self.rank.handle.runtime.check()?;
        let target = OnceCell::new();
        let (mut operands, output) = self.operands().map_err(blame)?;
        let mut output = output.filter(|_| work.output.is_some());
        operands.hold(device, &work.piece).map_err(blame)?;
        if let Some((output, elements)) = output.as_mut().zip(work.output.as_ref()) {
            output.hold(device, elements).map_err(blame)?;
        }
        let mut programs = Vec::new();
        for step in work.steps {
            let kernel = self.unrolled(step, work, &operands, output.as_ref());
            let Some(program) = self.prepare(kernel)? else {
                return Ok(None);
            };
            programs.push((kernel, program));
        }

        // One transfer carries all uploads.
        let uploaded = Vec::from_iter(work.uploads.iter().map(|upload| upload.1)).concat();
        let inbox = (!uploaded.is_empty()).then(|| Spare::scratch(device, uploaded.len() as u64));
        let (inbox, mut commands) = (inbox.transpose().map_err(blame)?, Vec::new());
        let start = Span::start(&scratch.block);
        if let Some(inbox) = &inbox {
            let mut from = Span::start(inbox);
            transfer::write(device, from, &uploaded, member.timeout).map_err(blame)?;
            for &(at_bytes, data) in &work.uploads {
                let (to, bytes) = (start.advanced(at_bytes), data.len() as u64);
                commands.push(Command::Copy { from, to, bytes });
                from = from.advanced(bytes);
            }
        }
        let tables = operands.bind_tables(&mut commands);
        let inputs = operands.bind(tables, &work.piece, &mut commands);
        let output = output.as_ref().zip(work.output.as_ref());
        let bound = output.map(|(output, elements)| output.bind(elements, &mut commands));
        for (step, (kernel, program)) in work.steps.iter().zip(programs) {
            let lead = bound
                .zip(kernel.output)
                .map(|((_, lead_bytes), it)| lead_bytes / it.bytes());
            let sweep = Sweep {
                kernel,
                grid: Grid {
                    output_lead: lead.unwrap_or(0) as u32,
                    ..step.grid
                },
                inputs: &inputs,
                scratch: Binding {
                    start,
                    bytes: scratch.bytes,
                },
                output: bound.map(|(binding, _)| binding),
            };
            commands.push(Command::Launch(sweep.launch(program, device.traits())));
        }
        if let Some((output, elements)) = output {
            output.write_back(elements, &mut commands);
        }
        let parts = work
            .downloads
            .iter()
            .map(|bytes| (start.advanced(bytes.start), bytes.end - bytes.start));
        let download = self.submit_and_fetch(work.name, (commands, &target), parts.collect())?;
        self.notes
            .has_written
            .update(|has| has || work.output.is_some());
        Ok(Some(download))
    }

    /// Submits `commands`, and then the copies of `parts` to the host. Their `target` must outlive them.
    fn submit_and_fetch<'c>(
        &self,
        name: &str,
        (mut commands, target): (Vec<Command<'c>>, &'c OnceCell<Block>),
        parts: Vec<(Span<'c>, u64)>,
    ) -> Result<Download<'a>> {
        let (member, mut end_bytes) = (self.rank.member(), 0);
        // Whole words need no kernel to copy them.
        let words = |(from, bytes): &(Span<'_>, u64)| {
            (from.offset_bytes % WORD + bytes).next_multiple_of(WORD)
        };
        let total_bytes = parts.iter().map(words).sum();
        let staging = (total_bytes > 0)
            .then(|| Spare::staging(self.device(), SlotKind::Download, total_bytes));
        let staging = staging.transpose().map_err(|error| member.blame(error))?;
        let target = staging
            .as_deref()
            .map(|block| target.get_or_init(|| block.clone()));
        let mut places = Vec::new();
        for (part, target) in parts.iter().zip(target.into_iter().cycle()) {
            let (mut from, bytes) = (part.0, words(part));
            let phase = from.offset_bytes % WORD;
            from.offset_bytes -= phase;
            let to = Span::start(target).advanced(end_bytes);
            commands.push(Command::Copy { from, to, bytes });
            places.push((end_bytes + phase) as usize..(end_bytes + phase + part.1) as usize);
            end_bytes += bytes;
        }
        Ok(Download {
            ticket: submit_kernel(member, name, commands).map_err(|error| member.blame(error))?,
            staging: staging.map(|staging| (staging, total_bytes)),
            parts: places,
        })
    }

    /// Waits for a download, if anything comes back, and gives its parts one after another.
    #[expect(unsafe_code, reason = "reads mapped memory")]
    pub(super) fn collect(&self, download: Download<'_>) -> Result<Room> {
        let (member, mut room) = (self.rank.member(), Room::default());
        let Some((staging, bytes)) = download.staging else {
            return Ok(room);
        };
        self.rank
            .handle
            .runtime
            .wait_for_queue(member, download.ticket)?;
        let mapping = self.device().map(&staging, bytes, member.timeout);
        let mut mapping = mapping.map_err(|error| member.blame(error))?;
        // SAFETY: the mapping is that long, outlives the slice, and no one else has this block.
        let mapped = unsafe { std::slice::from_raw_parts(mapping.data(), bytes as usize) };
        let mut rest = room.resized(download.parts.iter().map(Range::len).sum());
        for part in download.parts {
            (rest.split_off_mut(..part.len()).expect("it has room")).copy_from_slice(&mapped[part]);
        }
        drop(mapping);
        staging.give_back(0);
        Ok(room)
    }

    /// Brings the elements in `ranges` to the host. Those are in order.
    pub(super) fn download(&self, ranges: &[Range<u64>]) -> Result<Room> {
        let (rooms, size) = (self.rooms()?, self.source.dtype.bytes());
        let mut ranges = Vec::from_iter(ranges.iter().rev().cloned());
        let (mut all, mut earlier) = (Room::default(), None);
        loop {
            let next = ranges.last().map(|first| first.start).map(|start| {
                let end = start + rooms(start, 0)[0].min(self.max_elements());
                let (mut taken, mut left) = (Vec::new(), self.scratch_budget() / size);
                while let Some(range) = ranges.pop_if(|range| range.start < end && left > 0) {
                    let cut = range.end.min(end).min(range.start + left);
                    ranges.extend((cut < range.end).then_some(cut..range.end));
                    // Each may take two words more.
                    left = left.saturating_sub(cut - range.start + 2 * WORD);
                    taken.push(range.start..cut);
                }
                self.start_download(&taken)
            });
            if let Some(download) = std::mem::replace(&mut earlier, next.transpose()?) {
                let (part, len) = (self.collect(download)?, all.len());
                all.resized(len + part.len())[len..].copy_from_slice(&part);
            } else if earlier.is_none() {
                return Ok(all);
            }
        }
    }

    /// For ranges that one launch can bind.
    fn start_download(&self, ranges: &[Range<u64>]) -> Result<Download<'a>> {
        let (dtype, size) = (self.source.dtype, self.source.dtype.bytes());
        if self.script().is_none() {
            let array = self.source.arguments[0].views[self.local]
                .span()
                .expect("the rank is a GPU");
            let parts = (ranges.iter())
                .map(|it| (array.advanced(it.start * size), (it.end - it.start) * size));
            return self.submit_and_fetch(
                "download",
                (Vec::new(), &OnceCell::new()),
                parts.collect(),
            );
        }
        let (piece, mut count) = (ranges[0].start..ranges[ranges.len() - 1].end, 0);
        let step = |range: &Range<u64>| {
            let (start, len) = (
                (range.start - piece.start) as u32,
                (range.end - range.start) as u32,
            );
            count += len;
            copy_step(dtype, start, len, count - len)
        };
        let steps = Vec::from_iter(ranges.iter().map(step));
        let work = Work {
            name: "map",
            piece,
            steps: &steps,
            downloads: Vec::from_iter(Some(0..u64::from(count) * size)),
            ..Work::default()
        };
        let scratch = self.scratch(u64::from(count) * size)?;
        let download = scratch
            .map(|scratch| self.submit(&work, &scratch))
            .transpose()?
            .flatten();
        download.ok_or_else(|| {
            self.rank
                .member()
                .blame(Error::invalid("the device can't run a map"))
        })
    }
}

/// Writes `len` values from `start` on to the scratch at `to`, as sums of one.
fn copy_step(dtype: DType, start: u32, len: u32, to: u32) -> Step {
    let from = |start| Strides {
        start,
        line_step: 0,
        position_step: 1,
    };
    Step {
        kernel: LineKernel {
            fold: LineFold::new(Statistic::Sum, dtype),
            job: Job::Fold,
            input: Some(dtype),
            output: None,
            block: None,
        },
        grid: Grid {
            lines: 1,
            positions: len,
            run: 1,
            input: from(start),
            upper: from(to),
            ..Grid::default()
        },
    }
}
