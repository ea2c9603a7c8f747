//! Sends and receives. Each ordered pair of ranks matches them in order, or by key.

use std::borrow::Borrow;

use allfold_plan::Collective::Transfer;
use smallvec::smallvec;

use super::part::Part;
use super::{Start, wrong_length};
use crate::{Buffer, Element, Error, Group, Pending, Rank, Report, Result};

fn send<'a, T: Element>(rank: &'a Rank, buffer: &Buffer<T>, to: usize) -> Part<'a> {
    Part::new(rank, Transfer)
        .data(Some(buffer), None)
        .between(rank.index, to)
}

fn receive<'a, T: Element>(rank: &'a Rank, buffer: &Buffer<T>, from: usize) -> Part<'a> {
    Part::new(rank, Transfer)
        .data(None, Some(buffer))
        .between(from, rank.index)
}

impl Rank {
    /// Copies `buffer` to rank `to`, which must [`receive`](Self::receive) as many elements.
    ///
    /// This returns once the peer has made its call. Ranks that both send first must use
    /// [`send_receive`](Self::send_receive) or [`start`](Self::start).
    pub fn send<T: Element>(&self, buffer: &Buffer<T>, to: usize) -> Result<Report> {
        Start::blocking(self).send(buffer, to)?.wait()
    }

    /// Fills `buffer` with what rank `from` [`send`](Self::send)s.
    pub fn receive<T: Element>(&self, buffer: &Buffer<T>, from: usize) -> Result<Report> {
        Start::blocking(self).receive(buffer, from)?.wait()
    }

    /// Sends `input` to rank `to` and receives `output` from rank `from`, both at once, so that a
    /// ring of such calls can't deadlock. The two buffers must lie apart.
    pub fn send_receive<T: Element>(
        &self,
        input: &Buffer<T>,
        to: usize,
        output: &Buffer<T>,
        from: usize,
    ) -> Result<Report> {
        Start::blocking(self)
            .send_receive(input, to, output, from)?
            .wait()
    }
}

impl Start<'_, Rank> {
    /// Starts [`Rank::send`].
    pub fn send<T: Element>(self, buffer: &Buffer<T>, to: usize) -> Result<Pending> {
        let parts = smallvec![send(self.on, buffer, to)];
        self.launch(parts)
    }

    /// Starts [`Rank::receive`].
    pub fn receive<T: Element>(self, buffer: &Buffer<T>, from: usize) -> Result<Pending> {
        let parts = smallvec![receive(self.on, buffer, from)];
        self.launch(parts)
    }

    /// Starts [`Rank::send_receive`].
    pub fn send_receive<T: Element>(
        self,
        input: &Buffer<T>,
        to: usize,
        output: &Buffer<T>,
        from: usize,
    ) -> Result<Pending> {
        let parts = smallvec![send(self.on, input, to), receive(self.on, output, from)];
        self.launch(parts)
    }
}

impl Group {
    /// [`Rank::send`] of `input` on rank `from` and [`Rank::receive`] of `output` on rank `to`,
    /// from one thread.
    pub fn send<T: Element>(
        &self,
        from: usize,
        input: &Buffer<T>,
        to: usize,
        output: &Buffer<T>,
    ) -> Result<Report> {
        Start::blocking(self).send(from, input, to, output)?.wait()
    }

    /// [`Rank::send_receive`] on every rank, from one thread.
    pub fn send_receive<T: Element>(
        &self,
        inputs: &[impl Borrow<Buffer<T>>],
        to: &[usize],
        outputs: &[impl Borrow<Buffer<T>>],
        from: &[usize],
    ) -> Result<Report> {
        Start::blocking(self)
            .send_receive(inputs, to, outputs, from)?
            .wait()
    }
}

impl Start<'_, Group> {
    /// Starts [`Group::send`].
    pub fn send<T: Element>(
        self,
        from: usize,
        input: &Buffer<T>,
        to: usize,
        output: &Buffer<T>,
    ) -> Result<Pending> {
        let ranks = self.on.ranks();
        let (Some(sender), Some(receiver)) = (ranks.get(from), ranks.get(to)) else {
            let size = ranks.len();
            return Err(invalid(format!(
                "it goes from rank {from} to rank {to}, but there are {size} ranks"
            )));
        };
        self.launch(smallvec![
            send(sender, input, to),
            receive(receiver, output, from)
        ])
    }

    /// Starts [`Group::send_receive`].
    pub fn send_receive<T: Element>(
        self,
        inputs: &[impl Borrow<Buffer<T>>],
        to: &[usize],
        outputs: &[impl Borrow<Buffer<T>>],
        from: &[usize],
    ) -> Result<Pending> {
        let lengths = [
            ("inputs", inputs.len()),
            ("to", to.len()),
            ("outputs", outputs.len()),
            ("from", from.len()),
        ];
        if let Some(why) = wrong_length(self.on, &lengths) {
            return Err(invalid(why));
        }
        // No other call will come to match a stray half, so it must not wait for one.
        if let Some(rank) = (0..to.len()).find(|&rank| from.get(to[rank]) != Some(&rank)) {
            let peer = to[rank];
            return Err(invalid(format!(
                "rank {rank} sends to rank {peer}, which does not receive from it"
            )));
        }
        let halves = |(local, rank): (usize, _)| {
            [
                send(rank, inputs[local].borrow(), to[local]),
                receive(rank, outputs[local].borrow(), from[local]),
            ]
        };
        let parts = self
            .on
            .ranks()
            .iter()
            .enumerate()
            .flat_map(halves)
            .collect();
        self.launch(parts)
    }
}

fn invalid(why: String) -> Error {
    Error::invalid(format_args!("{Transfer} is invalid: {why}"))
}
