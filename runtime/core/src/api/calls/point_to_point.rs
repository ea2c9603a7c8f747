//! Sends and receives. Each ordered pair of ranks matches them in order, or by key.

use std::borrow::Borrow;

use allfold_plan::Collective::Transfer;
use smallvec::smallvec;

use super::part::Part;
use super::{Parts, Start, wrong_length};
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
    /// This blocks until the peer has called `receive`. So two ranks that both `send` first would
    /// wait for each other until the deadline. They must use [`send_receive`](Self::send_receive)
    /// or [`start`](Self::start) instead.
    pub fn send<T: Element>(&self, buffer: &Buffer<T>, to: usize) -> Result<Report> {
        Start::blocking(self).send(buffer, to)?.wait()
    }

    /// Fills `buffer` with what rank `from` [`send`](Self::send)s.
    pub fn receive<T: Element>(&self, buffer: &Buffer<T>, from: usize) -> Result<Report> {
        Start::blocking(self).receive(buffer, from)?.wait()
    }

    /// Sends `input` to rank `to` and receives `output` from rank `from`, both at once, so that a
    /// ring of such calls can't deadlock. The two buffers must not overlap.
    ///
    /// ```
    /// # let group = allfold::Group::builder().ranks(3).build()?;
    /// let received = group.run(|rank| {
    ///     let (me, n) = (rank.index(), rank.size());
    ///     let (own, theirs) = (rank.upload(&[me as u32])?, rank.zeros(1)?);
    ///     rank.send_receive(&own, (me + 1) % n, &theirs, (me + n - 1) % n)?;
    ///     theirs.to_vec()
    /// })?;
    /// assert_eq!(received, [[2], [0], [1]]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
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
    /// from one thread. The buffer for a rank of another process is ignored.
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
        input: &[impl Borrow<Buffer<T>>],
        to: &[usize],
        output: &[impl Borrow<Buffer<T>>],
        from: &[usize],
    ) -> Result<Report> {
        Start::blocking(self)
            .send_receive(input, to, output, from)?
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
        let (group, size) = (self.on, self.on.size());
        if from.max(to) >= size {
            return Err(invalid(format!(
                "it goes from rank {from} to rank {to}, but there are {size} ranks"
            )));
        }
        let own = |index| group.ranks().iter().find(|rank| rank.index == index);
        let mut parts = Parts::from_iter(own(from).map(|sender| send(sender, input, to)));
        parts.extend(own(to).map(|receiver| receive(receiver, output, from)));
        match parts.is_empty() {
            true => self.nothing(&group.ranks()[0]),
            false => self.launch(parts),
        }
    }

    /// Starts [`Group::send_receive`].
    pub fn send_receive<T: Element>(
        self,
        input: &[impl Borrow<Buffer<T>>],
        to: &[usize],
        output: &[impl Borrow<Buffer<T>>],
        from: &[usize],
    ) -> Result<Pending> {
        let lengths = [
            ("input", input.len()),
            ("to", to.len()),
            ("output", output.len()),
            ("from", from.len()),
        ];
        if let Some(why) = wrong_length(self.on, &lengths) {
            return Err(invalid(why));
        }
        // No other call will come to match a stray half, so it must not wait for one.
        let (first, size) = (self.on.ranks()[0].index, self.on.size());
        let sides = [
            (to, from, "sends to", "receive from"),
            (from, to, "receives from", "send to"),
        ];
        for (peers, theirs, does, does_not) in sides {
            for (rank, &peer) in (first..).zip(peers) {
                let answer = peer.checked_sub(first).and_then(|local| theirs.get(local));
                if peer >= size || answer.is_some_and(|&answer| answer != rank) {
                    return Err(invalid(format!(
                        "rank {rank} {does} rank {peer}, which does not {does_not} it"
                    )));
                }
            }
        }
        let halves = |(local, rank): (usize, _)| {
            [
                send(rank, input[local].borrow(), to[local]),
                receive(rank, output[local].borrow(), from[local]),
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
