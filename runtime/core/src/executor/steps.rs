//! Turns a plan's steps into device commands and calls of the host engine.

use std::sync::Arc;
use std::time::Instant;

use allfold_plan::{Access, Action, DType, Endpoint, Kernel, Pass, Place, Reduce, SlotKind, Step};
use smallvec::SmallVec;

use super::arena::Slot;
use super::job::{Job, Piece};
use super::messages::Borrowing;
use super::planes::Planes;
use super::stores::TIMED_BYTES;
use super::{Executor, marker};
use crate::device::backend::{Command, Mapping, Span, Ticket};
use crate::memory::member::Member;
use crate::{Result, host};

/// The ticket of a write, which nothing waits for.
const WRITTEN: Ticket = Ticket::MAX - 1;

/// A pass with its memory.
pub(super) struct Bound<'a> {
    pub(super) executor: &'a Executor,
    pub(super) job: &'a Job<'a>,
    pub(super) pass: &'a Pass,
    pub(super) slots: &'a [Arc<Slot>],
    pub(super) borrowings: &'a [Borrowing],
    pub(super) planes: &'a Planes,
}

pub(super) type Commands<'a> = SmallVec<[Command<'a>; 4]>;

/// Whether it writes partial results, which widened elements only look like.
fn is_partial(fold: &Reduce) -> bool {
    !fold.finish && fold.conversion.is_none()
}

impl<'a> Bound<'a> {
    pub(super) fn step(&self, id: u32) -> &'a Step {
        &self.pass.plan.steps[id as usize]
    }

    pub(super) fn encode(&self, rank: u32, id: u32, commands: &mut Commands<'a>) {
        let span = |place, piece: Piece| match place {
            Place::Slot(slot) => {
                Span::start(self.slot(slot).block(rank)).advanced(piece.skipped_bytes)
            }
            Place::User(at) => {
                let (view, offset_bytes) = self.job.locate(at, piece);
                view.span()
                    .expect("a GPU rank's buffer has a block")
                    .advanced(offset_bytes)
            }
        };
        match &self.step(id).action {
            Action::Marker { buffers } => {
                let views = buffers.iter().flat_map(|&buffer| self.job.views(buffer));
                commands.extend(marker::commands(views));
            }
            Action::Copy { .. } | Action::Write { .. } => {
                let [from, to] = [0, 1].map(|side| self.pass.accesses(id)[side].place);
                commands.extend(self.pieces(id).map(|piece| Command::Copy {
                    from: span(from, piece),
                    to: span(to, piece),
                    bytes: self.planes.copy(from, to, piece.bytes),
                }));
            }
            Action::Reduce(fold) => {
                // Kernels bind no buffer of several segments.
                let whole = self.pieces(id).next().expect("a fold is not empty");
                self.planes.write(fold.outputs[0], is_partial(fold));
                let kernel = fold.kernel(self.pass.request.reduction);
                let weighted = fold.inputs.iter().filter(|_| kernel.reduction.is_weighted);
                commands.push(Command::Reduce {
                    kernel,
                    weights: weighted.map(|input| self.job.weight(input)).collect(),
                    inputs: fold
                        .inputs
                        .iter()
                        .map(|input| span(input.place, whole))
                        .collect(),
                    output: span(fold.outputs[0], whole),
                    units: (fold.elements * kernel.reduction.dtype.bytes())
                        .div_ceil(Kernel::UNIT_BYTES),
                });
            }
            Action::Send(_) | Action::Receive(_) | Action::Release(_) => {
                unreachable!("no device sends messages")
            }
        }
    }

    /// Submits `commands`, which begin with a marker, behind those that the user gave to the call.
    pub(super) fn submit_marker(
        &self,
        member: &Member,
        commands: &[Command<'_>],
    ) -> Result<Ticket> {
        let mut user_commands = self.job.user_commands(member.rank);
        let Some(last) = user_commands.next() else {
            return member.gpu().submit(commands);
        };
        // Several are from calls of different threads, which have no order.
        user_commands.try_for_each(|other| other.submit_with(member.gpu(), &[]).map(drop))?;
        last.submit_with(member.gpu(), commands)
    }

    /// Issues a marker that its call submitted when it started, or a write. Where the device can't
    /// take that range without a submit, the write is a copy like any other.
    pub(super) fn issue_without_submit(&self, member: &Member, id: u32) -> Result<Option<Ticket>> {
        Ok(match self.step(id).action {
            Action::Marker { .. } => self.job.early_marker(member.rank),
            Action::Write { .. } => self.write(member, id)?.then_some(WRITTEN),
            _ => None,
        })
    }

    #[expect(unsafe_code, reason = "reads a slot")]
    fn write(&self, member: &Member, id: u32) -> Result<bool> {
        let mut commands = Commands::new();
        self.encode(member.rank, id, &mut commands);
        let [Command::Copy { from, to, bytes }] = commands[..] else {
            return Ok(false);
        };
        let slot = self.slot_data(&self.pass.accesses(id)[0], &mut SmallVec::new())?;
        // SAFETY: the range is within the slot's pages. The step that wrote them is complete,
        // and only this execution could start another write.
        let data = unsafe {
            std::slice::from_raw_parts(slot.add(from.offset_bytes as usize), bytes as usize)
        };
        (member.gpu().write_with_next(to, data)).map_err(|error| member.blame(error))
    }

    /// Runs a step of the host lane, whose dependencies are complete. Returns its length in bytes.
    pub(super) fn run_on_host(&self, id: u32) -> Result<u64> {
        let accesses = self.pass.accesses(id);
        let is_lent = |access: &Access| {
            let is_lent = |slot| self.pass.plan.slots[slot as usize].pool.kind == SlotKind::Lent;
            access.writes && matches!(access.place, Place::Slot(slot) if is_lent(slot))
        };
        let lent = accesses.iter().position(is_lent);
        let Some(lent) = lent.filter(|&it| accesses[it].bytes >= TIMED_BYTES) else {
            return self.compute(id, None);
        };
        let (streams, start) = (self.executor.stores.lock().streams(), Instant::now());
        let bytes = self.compute(id, streams.then_some(lent))?;
        let traffic_bytes = accesses.iter().map(|access| access.bytes).sum();
        (self.executor.stores.lock()).note(traffic_bytes, start.elapsed());
        Ok(bytes)
    }

    /// The same, with the access whose stores are to go past the caches.
    #[expect(unsafe_code, reason = "the host engine takes pointers")]
    fn compute(&self, id: u32, streamed: Option<usize>) -> Result<u64> {
        let (step, accesses) = (self.step(id), self.pass.accesses(id));
        // Until the step has run, its outputs need room for all that it may write.
        let may_scale = match step.action {
            Action::Copy { from, .. } => self.planes.is_in_use(from),
            _ => matches!(&step.action, Action::Reduce(fold) if is_partial(fold)),
        };
        let outputs = || accesses.iter().filter(|access| access.writes);
        outputs().for_each(|output| self.planes.write(output.place, may_scale));
        let (mut mappings, mut has_scaled) = (SmallVec::<[_; 4]>::new(), false);
        let slot_starts = (accesses
            .iter()
            .map(|access| self.slot_data(access, &mut mappings)))
        .collect::<Result<SmallVec<[_; 8]>>>()?;
        let element_bytes = self.element_bytes(id);
        for piece in self.pieces(id) {
            // Partial results are wider than the elements that pieces are measured in, and those of
            // a wire are narrower.
            let skipped_bytes =
                |access: &Access| piece.skipped_bytes * access.bytes / element_bytes;
            let data = |(access, slot_start): (&Access, &*mut u8)| match access.place {
                Place::Slot(_) => slot_start.wrapping_add(skipped_bytes(access) as usize),
                Place::User(at) => {
                    let (view, offset_bytes) = self.job.locate(at, piece);
                    let start = view
                        .host_data()
                        .expect("the host reaches what its steps name");
                    start.wrapping_add(offset_bytes as usize)
                }
            };
            let mut data: SmallVec<[*mut u8; 8]> =
                accesses.iter().zip(&slot_starts).map(data).collect();
            let Action::Reduce(fold) = &step.action else {
                // SAFETY: both ranges are in bounds and apart. The call's claims keep the program
                // off the user's, and the plan's dependencies keep other lanes off both.
                unsafe {
                    let first_plane = || std::slice::from_raw_parts(data[0], piece.bytes as usize);
                    self.planes.inspect(accesses[0].place, first_plane);
                    let bytes = self.planes.bytes(accesses[0].place, piece.bytes);
                    has_scaled |= bytes > piece.bytes;
                    match streamed {
                        Some(_) => host::copy_with(data[0], data[1], bytes as usize, true),
                        None => host::copy(data[0], data[1], bytes as usize),
                    }
                }
                continue;
            };
            let inputs: SmallVec<[_; 8]> = (fold.inputs.iter().zip(&data))
                .map(|(input, &data)| host::Operand {
                    data,
                    partial: input.partial,
                    weight: self.job.weight(input),
                })
                .collect();
            streamed.inspect(|&output| data.swap(inputs.len(), output));
            let reduction = fold.reduction(self.pass.request.reduction);
            let elements = (piece.bytes / (element_bytes / fold.elements)) as usize;
            let plane_bytes = fold.elements * reduction.partial_bytes();
            // SAFETY: as for a copy. Every range starts on an element of its kind, and an output
            // is apart from each input or the very same range.
            has_scaled |= unsafe {
                host::reduce(
                    reduction,
                    &inputs,
                    &data[inputs.len()..],
                    elements,
                    fold.finish,
                    reduction.scaled_offset_bytes(plane_bytes) as usize,
                    streamed.is_some(),
                )
            };
        }
        outputs().for_each(|output| self.planes.write(output.place, has_scaled));
        Ok(element_bytes)
    }

    /// The host's pointer to the slot of `access`, or null if it is not in a slot.
    fn slot_data(
        &self,
        access: &Access,
        mappings: &mut SmallVec<[Box<dyn Mapping>; 4]>,
    ) -> Result<*mut u8> {
        let Place::Slot(index) = access.place else {
            return Ok(std::ptr::null_mut());
        };
        let slot = self.slot(index);
        let planned = &self.pass.plan.slots[index as usize];
        let bytes = self.planes.bytes(access.place, access.bytes);
        assert!(bytes <= planned.bytes, "a step leaves its slot");
        if let Some(pages) = &slot.pages {
            return Ok(pages.data());
        }
        let owner = self.executor.member(planned.pool.owner);
        let mapping = owner
            .gpu()
            .map(slot.block(owner.rank), bytes, owner.timeout);
        let mut mapping = mapping.map_err(|error| owner.blame(error))?;
        let data = mapping.data();
        mappings.push(mapping);
        Ok(data)
    }

    /// The length of a step's elements, as they are in the user's memory if it can touch that.
    fn element_bytes(&self, id: u32) -> u64 {
        match (&self.step(id).action, self.pass.request.reduction) {
            (Action::Reduce(fold), _) if fold.conversion.is_some() => {
                fold.elements * DType::F32.bytes()
            }
            (Action::Reduce(fold), Some(reduction)) => fold.elements * reduction.dtype.bytes(),
            _ => self.pass.accesses(id)[0].bytes,
        }
    }

    fn pieces(&self, id: u32) -> impl Iterator<Item = Piece> {
        let user = |access: &Access| -> Option<Endpoint> {
            match access.place {
                Place::User(at) => Some(at),
                Place::Slot(_) => None,
            }
        };
        let user = self.pass.accesses(id).iter().rev().find_map(user);
        self.job.pieces(user, self.element_bytes(id))
    }
}
