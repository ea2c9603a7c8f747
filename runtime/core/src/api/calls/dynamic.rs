//! The all-to-all whose receivers learn their counts from the call.
//!
//! Every process has every rank's description of a call before data moves, so that takes no message
//! of its own.

use std::borrow::Borrow;

use allfold_plan::Collective::AllToAll;

use super::part::Part;
use super::{Start, each_rank};
use crate::{Buffer, Element, Error, Group, Pending, Rank, Result};

impl Rank {
    /// As [`all_to_all_uneven`](Self::all_to_all_uneven), for a rank that does not know what it will
    /// get. It returns how many elements came from each rank.
    ///
    /// They are joined at the start of `output`, whose other elements stay as they are. If they do
    /// not fit on some rank, the call is a [`Mismatch`](crate::ErrorKind::Mismatch) on all.
    ///
    /// ```
    /// # let group = allfold::Group::builder().ranks(2).build()?;
    /// let routed = group.run(|rank| {
    ///     let send = [[1, 2], [0, 3]][rank.index()];
    ///     let tokens = rank.upload(&[10 * rank.index() as u32 + 1; 3])?;
    ///     let room = rank.zeros(6)?;
    ///     let counts = rank.all_to_all_dynamic(&tokens, &send, &room)?;
    ///     room.slice(..counts.iter().sum::<usize>())?.to_vec()
    /// })?;
    /// assert_eq!(routed, [&[1][..], &[1, 1, 11, 11, 11]]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn all_to_all_dynamic<T: Element>(
        &self,
        input: &Buffer<T>,
        send: &[usize],
        output: &Buffer<T>,
    ) -> Result<Vec<usize>> {
        let call = Start::blocking(self).all_to_all_dynamic(input, send, output)?;
        Ok(call.received()?.remove(0))
    }
}

impl Start<'_, Rank> {
    /// Starts [`Rank::all_to_all_dynamic`]. [`Pending::received`] gives the counts.
    pub fn all_to_all_dynamic<T: Element>(
        self,
        input: &Buffer<T>,
        send: &[usize],
        output: &Buffer<T>,
    ) -> Result<Pending> {
        let part = Part::new(self.on, AllToAll).data(Some(input), Some(output));
        self.launch(smallvec::smallvec![part.counts(send, None)])
    }
}

impl Group {
    /// [`Rank::all_to_all_dynamic`] on every rank, from one thread.
    pub fn all_to_all_dynamic<T: Element>(
        &self,
        input: &[impl Borrow<Buffer<T>>],
        send: &[impl Borrow<[usize]>],
        output: &[impl Borrow<Buffer<T>>],
    ) -> Result<Vec<Vec<usize>>> {
        let call = Start::blocking(self).all_to_all_dynamic(input, send, output)?;
        call.received()
    }
}

impl Start<'_, Group> {
    /// Starts [`Group::all_to_all_dynamic`]. [`Pending::received`] gives the counts.
    pub fn all_to_all_dynamic<T: Element>(
        self,
        input: &[impl Borrow<Buffer<T>>],
        send: &[impl Borrow<[usize]>],
        output: &[impl Borrow<Buffer<T>>],
    ) -> Result<Pending> {
        let lengths = [
            ("input", input.len()),
            ("send", send.len()),
            ("output", output.len()),
        ];
        let parts = each_rank(self.on, AllToAll, &lengths, |local, part| {
            let part = part.data(Some(input[local].borrow()), Some(output[local].borrow()));
            part.counts(send[local].borrow(), None)
        });
        self.launch(parts)
    }
}

impl Pending {
    /// Waits for an [`all_to_all_dynamic`](Rank::all_to_all_dynamic), and says how many elements came
    /// from each rank. There is a list for each rank that the call was started on: one for a
    /// [`Rank`], and one for each of a group's [`ranks`](Group::ranks).
    pub fn received(&self) -> Result<Vec<Vec<usize>>> {
        self.outcome()?;
        (self.completion.received.get().cloned())
            .ok_or_else(|| Error::invalid("only all_to_all_dynamic says what it has received"))
    }
}
