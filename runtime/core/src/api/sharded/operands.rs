//! The arguments of a user's function on one rank, as its launches bind them.

use std::ops::Range;

use smallvec::SmallVec;

use super::Layout;
use super::arguments::Argument;
use super::pieces::{Operand, WORD};
use crate::device::backend::lines::Inputs;
use crate::device::backend::program::{Binding, Shape};
use crate::device::backend::{Command, Device};
use crate::memory::claims::Claim;
use crate::memory::storage::View;
use crate::{Error, Result};

/// The arguments of one call, and what it does with them.
#[derive(Clone, Copy)]
pub(super) struct Signed<'a> {
    pub(super) arguments: &'a [Argument],
    /// That of the arrays among the parameters.
    pub(super) layout: &'a Layout,
    /// Whether it writes each. It may be short, and writes none of the rest.
    pub(super) writes: &'a [bool],
    /// The size of an entry of each table. Those are the last arguments.
    pub(super) table_strides: &'a [u64],
}

impl<'a> Signed<'a> {
    fn parameters(&self) -> usize {
        self.arguments.len() - self.table_strides.len()
    }

    fn writes(&self, number: usize) -> bool {
        self.writes.get(number) == Some(&true)
    }

    /// The memory of each argument that has any, on this process's rank `local`.
    pub(super) fn views(&self, local: usize) -> impl Iterator<Item = (usize, &'a View)> + use<'a> {
        let view = move |(number, it): (_, &'a Argument)| Some((number, it.views.get(local)?));
        self.arguments.iter().enumerate().filter_map(view)
    }

    pub(super) fn claim(&self, local: usize) -> Result<Vec<Claim>> {
        let claim = |(number, view): (_, &View)| {
            let claim = view.claim(self.writes(number));
            claim.map_err(|error| self.about(number, error)).transpose()
        };
        self.views(local).filter_map(claim).collect()
    }

    fn about(&self, number: usize, error: Error) -> Error {
        match self.arguments.len() {
            1 => error,
            _ => error.context(format_args!("argument {number}")),
        }
    }
}

/// A call's arguments on a GPU whose shard is not empty.
pub(super) struct Operands<'a> {
    call: Signed<'a>,
    /// For each argument that is in memory.
    operands: Vec<Option<Operand<'a>>>,
    /// The global index of the shard's first element.
    first: u64,
}

impl<'a> Operands<'a> {
    /// On this process's rank `local`. Its launches may also write an `output`.
    pub(super) fn new(
        device: &'a dyn Device,
        call: Signed<'a>,
        (local, first): (usize, u64),
        output: Option<&View>,
    ) -> Result<Self> {
        let mut operands = Vec::from_iter(call.arguments.iter().map(|_| None));
        for (number, view) in call.views(local) {
            let dtype = call.arguments[number].shape.dtype();
            let operand = match number.checked_sub(call.parameters()) {
                None => Operand::new(device, view, dtype.bytes()),
                Some(table) => {
                    // A table of words has two 16-bit floats in each, and may end with one.
                    let stride = call.table_strides[table];
                    let is_packed = dtype.bytes() < WORD && stride == WORD;
                    // No launch may bind one buffer both to read and to write.
                    let sharers = (call.views(local).map(|it| it.1).chain(output))
                        .filter(|other| other.same_memory(view));
                    let is_apart = !call.writes(number) && sharers.count() > 1;
                    check_table(device, view, if is_packed { dtype.bytes() } else { stride })
                        .and_then(|()| Operand::whole(device, view, is_apart))
                }
            };
            operands[number] = Some(operand.map_err(|error| call.about(number, error))?);
        }
        Ok(Self {
            call,
            operands,
            first,
        })
    }

    fn numbered(&self) -> impl Iterator<Item = (usize, &Operand<'a>)> + Clone {
        (self.operands.iter().enumerate()).filter_map(|(number, it)| Some((number, it.as_ref()?)))
    }

    fn is_array(&self, number: usize) -> bool {
        number < self.call.parameters()
            && matches!(self.call.arguments[number].shape, Shape::Elements(_))
    }

    /// Those of which a launch takes a piece.
    pub(super) fn arrays(&self) -> impl Iterator<Item = &Operand<'a>> + Clone {
        self.numbered()
            .filter(|(number, _)| self.is_array(*number))
            .map(|(_, array)| array)
    }

    /// Makes them able to bind `piece`, wherever it lies.
    pub(super) fn hold(&mut self, device: &'a dyn Device, piece: &Range<u64>) -> Result<()> {
        for number in 0..self.operands.len() {
            if self.is_array(number) {
                (self.operands[number].as_mut().expect("it is in memory")).hold(device, piece)?;
            }
        }
        Ok(())
    }

    fn tables(&self) -> impl Iterator<Item = (usize, &Operand<'a>)> {
        self.numbered()
            .filter(|(number, _)| *number >= self.call.parameters())
    }

    pub(super) fn bind_tables<'b>(
        &'b self,
        commands: &mut Vec<Command<'b>>,
    ) -> SmallVec<[Binding<'b>; 3]> {
        self.tables()
            .map(|(_, table)| table.bind_whole(commands))
            .collect()
    }

    /// What a launch on `piece` takes, given the bindings of the tables.
    pub(super) fn bind<'b>(
        &'b self,
        mut bindings: SmallVec<[Binding<'b>; 3]>,
        piece: &Range<u64>,
        commands: &mut Vec<Command<'b>>,
    ) -> Inputs<'b> {
        let row_len = self.call.layout.row_len.unwrap_or(1);
        let (first, row) = (self.first + piece.start, self.first / row_len);
        let places = [
            [first, first >> 32, piece.end - piece.start, piece.start],
            [row, row >> 32, row_len, 0],
        ];
        let mut constants = SmallVec::from_iter(places.map(|slot| slot.map(|word| word as u32)));
        for (number, argument) in self.call.arguments[..self.call.parameters()]
            .iter()
            .enumerate()
        {
            let mut slot = argument.value;
            if let Some(operand) = &self.operands[number] {
                let elements = if self.is_array(number) {
                    piece.clone()
                } else {
                    0..1
                };
                let (binding, lead_bytes) = operand.bind(&elements, commands);
                bindings.push(binding);
                slot[0] = (lead_bytes / argument.shape.dtype().bytes()) as u32;
            }
            constants.push(slot);
        }
        Inputs {
            bindings,
            constants,
        }
    }

    /// Makes what a launch wrote to `piece` the arrays', and after the last the tables' too.
    pub(super) fn write_back<'b>(
        &'b self,
        piece: &Range<u64>,
        is_last: bool,
        commands: &mut Vec<Command<'b>>,
    ) {
        for (number, operand) in self
            .numbered()
            .filter(|(number, _)| self.call.writes(*number))
        {
            if self.is_array(number) {
                operand.write_back(piece, commands);
            } else if is_last {
                operand.write_back_whole(commands);
            }
        }
    }
}

fn check_table(device: &dyn Device, view: &View, stride: u64) -> Result<()> {
    let (limit, bytes) = (device.traits().limits.max_slot_bytes, view.bytes);
    if !(1..=limit).contains(&bytes) {
        return Err(Error::invalid(format_args!(
            "a table has 1 to {limit} bytes on this device, but this one has {bytes}"
        )));
    }
    if !bytes.is_multiple_of(stride) {
        return Err(Error::invalid(format_args!(
            "the table is declared with entries of {stride} bytes, but its buffer has {bytes}"
        )));
    }
    Ok(())
}
