//! Cuts shards into pieces that one launch can take, and binds them.

use std::ops::Range;

use allfold_plan::{BIND_ALIGNMENT, TreeKernel};

use crate::Result;
use crate::device::backend::program::Binding;
use crate::device::backend::{Command, Device, Span, Spare};
use crate::memory::storage::View;

/// Copies and bindings come in whole words.
pub(super) const WORD: u64 = 4;

/// The most that is bound at once. It keeps an index within a piece in 32 bits, a launch with no
/// loop far below any watchdog's limit, and scratch small.
const BOUND_BYTES: u64 = 256 << 20;

/// The most of an array that is copied at once, where a kernel can't bind it. The scratch for two
/// arrays is kept between calls.
pub(super) const STAGED_BYTES: u64 = 8 << 20;

/// A view on a GPU, as kernels see it.
pub(super) struct Operand<'a> {
    view: &'a View,
    element_bytes: u64,
    /// No piece crosses a multiple of this in the view's block. The block's parts end only at
    /// such multiples, since they are a power of two and no shorter than a binding.
    window_bytes: u64,
    /// What is bound in place of the view, a piece at a time.
    staging: Option<Spare<'a>>,
}

impl<'a> Operand<'a> {
    /// A view that is not empty, to be bound in pieces.
    pub(super) fn new(device: &'a dyn Device, view: &'a View, element_bytes: u64) -> Result<Self> {
        let mut operand = Self {
            view,
            element_bytes,
            window_bytes: BOUND_BYTES.min(device.traits().limits.max_slot_bytes),
            staging: None,
        };
        if !operand.at(0).block.can_bind(view.offset_bytes, 1) {
            operand.window_bytes = operand.window_bytes.min(STAGED_BYTES);
            let bytes = operand.window_bytes.min(view.bytes + 2 * WORD);
            operand.staging = Some(Spare::scratch(device, bytes)?);
        }
        Ok(operand)
    }

    /// A view that fits a binding, to be bound with nothing around it. A kernel gets a copy if it
    /// is to be `apart` from the view's block.
    pub(super) fn whole(device: &'a dyn Device, view: &'a View, apart: bool) -> Result<Self> {
        let is_staged = apart || !view.can_bind() || view.is_ragged();
        Ok(Self {
            view,
            element_bytes: 1,
            window_bytes: view.bytes,
            staging: (is_staged.then(|| Spare::scratch(device, view.bytes))).transpose()?,
        })
    }

    /// How many elements from `start` on one piece can have.
    pub(super) fn room(&self, start: u64) -> u64 {
        let used_bytes = self.at(start).offset_bytes % self.window_bytes;
        (self.window_bytes - used_bytes) / self.element_bytes
    }

    /// Makes it able to bind a short piece that has more than that.
    pub(super) fn hold(&mut self, device: &'a dyn Device, piece: &Range<u64>) -> Result<()> {
        if piece.end - piece.start > self.room(piece.start) {
            self.staging = Some(Spare::scratch(device, self.bytes(piece) + 2 * WORD)?);
        }
        Ok(())
    }

    /// How many elements make whole vectors, if the one at `index` in the piece starts a vector of
    /// the piece's binding.
    pub(super) fn granule(&self, piece: &Range<u64>, index: u64) -> Option<u32> {
        const VECTOR: u64 = TreeKernel::VECTOR_BYTES;
        let at_bytes = self.lead_bytes(piece) + index * self.element_bytes;
        at_bytes
            .is_multiple_of(VECTOR)
            .then_some((VECTOR / self.element_bytes) as u32)
    }

    fn lead_bytes(&self, piece: &Range<u64>) -> u64 {
        self.at(piece.start).offset_bytes % self.staging.as_ref().map_or(BIND_ALIGNMENT, |_| WORD)
    }

    /// The binding of one that is [`whole`](Self::whole).
    pub(super) fn bind_whole<'b>(&'b self, commands: &mut Vec<Command<'b>>) -> Binding<'b> {
        let (mut start, bytes) = (self.at(0), self.view.bytes);
        if let Some(staging) = &self.staging {
            let (from, to) = (start, Span::start(staging));
            commands.push(Command::Copy { from, to, bytes });
            start = to;
        }
        let bytes = bytes.next_multiple_of(WORD);
        Binding { start, bytes }
    }

    /// Makes what a kernel wrote to that binding the view's.
    pub(super) fn write_back_whole<'b>(&'b self, commands: &mut Vec<Command<'b>>) {
        if let Some(staging) = &self.staging {
            let (from, to, bytes) = (Span::start(staging), self.at(0), self.view.bytes);
            commands.push(Command::Copy { from, to, bytes });
        }
    }

    /// The binding that holds a piece, and how many bytes in it come before the piece.
    pub(super) fn bind<'b>(
        &'b self,
        piece: &Range<u64>,
        commands: &mut Vec<Command<'b>>,
    ) -> (Binding<'b>, u64) {
        let (mut start, bytes) = (self.at(piece.start), self.bytes(piece));
        let lead_bytes = self.lead_bytes(piece);
        start.offset_bytes -= lead_bytes;
        let bytes = (lead_bytes + bytes).next_multiple_of(WORD);
        if let Some(staging) = &self.staging {
            let (from, to) = (start, Span::start(staging));
            commands.push(Command::Copy { from, to, bytes });
            start = to;
        }
        (Binding { start, bytes }, lead_bytes)
    }

    /// Makes what a kernel wrote to the piece's binding the view's.
    pub(super) fn write_back<'b>(&'b self, piece: &Range<u64>, commands: &mut Vec<Command<'b>>) {
        if let Some(staging) = &self.staging {
            let (to, bytes) = (self.at(piece.start), self.bytes(piece));
            let from = Span::start(staging).advanced(to.offset_bytes % WORD);
            commands.push(Command::Copy { from, to, bytes });
        }
    }

    fn at(&self, element: u64) -> Span<'a> {
        let span = self.view.span().expect("a GPU rank's buffer has a block");
        span.advanced(element * self.element_bytes)
    }

    fn bytes(&self, piece: &Range<u64>) -> u64 {
        (piece.end - piece.start) * self.element_bytes
    }
}

/// Cuts `0..len` into pieces of at most `longest` elements, which every operand can bind.
pub(super) fn cut<'a>(
    operands: impl Iterator<Item = &'a Operand<'a>> + Clone,
    len: u64,
    longest: u64,
) -> Vec<Range<u64>> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    while start < len {
        let room = |operand: &Operand<'_>| operand.room(start);
        let length = (operands.clone().map(room)).fold(longest.min(len - start), u64::min);
        pieces.push(start..start + length);
        start += length;
    }
    pieces
}
