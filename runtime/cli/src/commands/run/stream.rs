//! Moves routes from the input files, through the ranks, to the output files, a piece at a time.

use allfold::{Buffer, Element, Group, Op, Pending, Start};
use allfold_plan::DType;
use indicatif::ProgressBar;

use super::arithmetic::Arithmetic;
use super::inputs::Inputs;
use super::results::Results;
use super::routes::{Route, Segment};
use super::type_rules;
use crate::base::collective::Collective::{self, *};
use crate::base::error::Result;
use crate::group::{Reports, of_root};

/// The most that a rank passes to one call, or gets from it. The ring's order depends on the length
/// of each call, so this must not depend on the machine.
const PIECE_BYTES: u64 = 16 << 20;

pub(super) struct Stream<'a> {
    pub(super) group: &'a Group,
    pub(super) collective: Collective,
    pub(super) arithmetic: Arithmetic<'a>,
    pub(super) root: usize,
    pub(super) inputs: &'a mut Inputs,
    pub(super) results: &'a mut Results,
    pub(super) progress: &'a ProgressBar,
}

/// A rank's memory for one side of the calls.
struct Side<T: Element>(Vec<Buffer<T>>);

impl<T: Element> Side<T> {
    /// A buffer of each length. The first piece is the longest, so its memory serves the rest.
    fn buffers(&mut self, group: &Group, lens: &[usize]) -> allfold::Result<Vec<Buffer<T>>> {
        if self.0.is_empty() {
            let ranks = group.ranks().iter().zip(lens);
            self.0 = ranks
                .map(|(rank, &len)| rank.zeros(len))
                .collect::<Result<_, _>>()?;
        }
        self.0
            .iter()
            .zip(lens)
            .map(|(buffer, &len)| buffer.slice(..len))
            .collect()
    }
}

impl Stream<'_> {
    /// Runs `routes`, whose tensors all have words of the type `T`. Tensors that are
    /// [kept](type_rules::is_kept) must be equal on all ranks.
    pub(super) fn run<T: Element>(
        &mut self,
        mut routes: Vec<Route>,
        word: DType,
        are_kept: bool,
    ) -> Result<Reports> {
        let (first, size) = (self.group.ranks()[0].index(), self.group.size());
        let ranks = first..first + self.group.ranks().len();
        let routes_of_a_rank = routes.len().min(size);
        let stretch = PIECE_BYTES / (size_of::<T>() * routes_of_a_rank) as u64;
        let (mut input_side, mut output_side) = (Side::<T>(Vec::new()), Side(Vec::new()));
        let mut copy_side = Side(Vec::new());
        let (mut host, mut ran) = (Vec::<T>::new(), Reports::default());
        while routes.iter().any(|route| !route.segments.is_empty()) {
            let piece: Vec<_> = routes.iter_mut().map(|route| route.take(stretch)).collect();
            let input_lens: Vec<_> = ranks
                .clone()
                .map(|rank| total(read_by(&piece, rank)))
                .collect();
            let output_lens: Vec<_> = ranks
                .clone()
                .map(|rank| total(written_by(&piece, rank)))
                .collect();
            // A broadcast has one buffer on each rank.
            let outputs = output_side.buffers(self.group, &output_lens)?;
            let inputs = match self.collective {
                Broadcast => outputs.clone(),
                _ => input_side.buffers(self.group, &input_lens)?,
            };
            for (local, rank) in ranks.clone().enumerate().filter(|it| input_lens[it.0] > 0) {
                host.resize(input_lens[local], T::zeroed());
                self.read(
                    rank,
                    &piece,
                    bytemuck::cast_slice_mut(&mut host),
                    size_of::<T>(),
                )?;
                inputs[local].write(&host)?;
            }
            if are_kept {
                let copies = copy_side.buffers(self.group, &input_lens)?;
                self.compare(&piece, &inputs, &copies)?;
            }
            let (start, op) = match are_kept {
                // The greatest of equal values is that value.
                true => (self.group.start(), Op::Max),
                false => (self.arithmetic.start(self.group, word), self.arithmetic.op),
            };
            ran.add(self.call(start, &piece, &inputs, &outputs, op)?.wait()?);
            for (local, rank) in ranks.clone().enumerate().filter(|it| output_lens[it.0] > 0) {
                host.resize(output_lens[local], T::zeroed());
                outputs[local].read(&mut host)?;
                self.write(rank, &piece, bytemuck::cast_slice(&host), size_of::<T>())?;
            }
            let written = piece
                .iter()
                .map(|route| route.len() * route.writers.len() as u64);
            self.progress
                .inc(written.sum::<u64>() * size_of::<T>() as u64);
        }
        Ok(ran)
    }

    /// Requires every rank's input to be that of rank 0, which `copies` get.
    fn compare<T: Element>(
        &self,
        piece: &[Route],
        inputs: &[Buffer<T>],
        copies: &[Buffer<T>],
    ) -> Result<()> {
        let mut firsts = copies.to_vec();
        if self.group.ranks()[0].index() == 0 {
            firsts[0] = inputs[0].clone();
        }
        self.group.broadcast(&firsts, 0)?;
        let first = firsts[0].to_vec()?;
        for (rank, input) in self.group.ranks().iter().zip(inputs) {
            let differing = input.to_vec()?.iter().zip(&first).position(|(a, b)| a != b);
            let Some(mut at) = differing.map(|at| at as u64) else {
                continue;
            };
            for segment in piece.iter().flat_map(|route| &route.segments) {
                if at < segment.len {
                    let both = [0, rank.index()].map(|rank| &self.inputs.contents[rank]);
                    let offset_bytes = (segment.from + at) * size_of::<T>() as u64;
                    return Err(type_rules::differs(
                        both,
                        segment.tensor,
                        offset_bytes,
                        self.arithmetic.op,
                    ));
                }
                at -= segment.len;
            }
        }
        Ok(())
    }

    fn read(
        &mut self,
        rank: usize,
        piece: &[Route],
        mut data: &mut [u8],
        element_bytes: usize,
    ) -> Result<()> {
        for &Segment {
            tensor, from, len, ..
        } in read_by(piece, rank).flat_map(|route| &route.segments)
        {
            let part = data.split_off_mut(..len as usize * element_bytes);
            self.inputs.read(
                rank,
                tensor,
                from,
                part.expect("the data is as long as the routes"),
            )?;
        }
        Ok(())
    }

    fn write(
        &mut self,
        rank: usize,
        piece: &[Route],
        mut data: &[u8],
        element_bytes: usize,
    ) -> Result<()> {
        for &Segment {
            tensor, to, len, ..
        } in written_by(piece, rank).flat_map(|route| &route.segments)
        {
            let part = data.split_off(..len as usize * element_bytes);
            self.results.write(
                rank,
                tensor,
                to,
                part.expect("the data is as long as the routes"),
            )?;
        }
        Ok(())
    }

    fn call<T: Element>(
        &self,
        start: Start<'_, Group>,
        piece: &[Route],
        inputs: &[Buffer<T>],
        outputs: &[Buffer<T>],
        op: Op,
    ) -> allfold::Result<Pending> {
        let Self { group, root, .. } = *self;
        match self.collective {
            AllReduce => start.all_reduce_into(inputs, outputs, op),
            Reduce => start.reduce_into(inputs, of_root(group, outputs, root), op, root),
            Broadcast => start.broadcast(outputs, root),
            AllGather => start.all_gather(inputs, outputs),
            Gather => start.gather(inputs, of_root(group, outputs, root), root),
            ReduceScatter => start.reduce_scatter(inputs, outputs, op),
            Scatter => start.scatter(of_root(group, inputs, root), outputs, root),
            AllToAll => {
                let len = |route: &Route| route.len() as usize;
                let (send, receive): (Vec<Vec<_>>, Vec<Vec<_>>) =
                    (group.ranks().iter().map(allfold::Rank::index))
                        .map(|rank| {
                            (
                                read_by(piece, rank).map(len).collect(),
                                written_by(piece, rank).map(len).collect(),
                            )
                        })
                        .unzip();
                start.all_to_all_uneven(inputs, &send, outputs, &receive)
            }
        }
    }
}

fn read_by(piece: &[Route], rank: usize) -> impl Iterator<Item = &Route> {
    piece
        .iter()
        .filter(move |route| route.readers.contains(&rank))
}

fn written_by(piece: &[Route], rank: usize) -> impl Iterator<Item = &Route> {
    piece
        .iter()
        .filter(move |route| route.writers.contains(&rank))
}

fn total<'a>(routes: impl Iterator<Item = &'a Route>) -> usize {
    routes.map(Route::len).sum::<u64>() as usize
}
