//! Sub-groups. They share their parent's devices, buffers and arena, and its fate.

use allfold_plan::{Collective, Split};

use super::part::Part;
use super::{Parts, Start, each_rank};
use crate::{Group, Rank, Result};

/// The parts are one call, so that no other thread's split can come between them.
fn split(on: &impl Sized, parts: Parts<'_>) -> Result<Split> {
    let pending = Start::blocking(on).launch(parts)?;
    let completion = pending.completion.clone();
    pending.wait()?;
    Ok((completion.split.get().cloned()).expect("a split that has run has its teams"))
}

impl Rank {
    /// Joins the sub-group of all ranks that pass the same `color`. A rank that passes `None` joins
    /// none, and gets `None`. Every rank of the group must make this call.
    ///
    /// The result is this rank as a member of the sub-group, whose ranks are numbered from 0 in
    /// their old order. It can use the same buffers. A sub-group's calls are matched only with each
    /// other, so they need no fixed order relative to the parent's calls.
    ///
    /// ```
    /// # let group = allfold::Group::builder().ranks(4).build()?;
    /// let sums = group.run(|rank| {
    ///     let pair = rank.split(Some(rank.index() / 2))?.expect("it gave a color");
    ///     let x = rank.upload(&[rank.index() as u32])?;
    ///     pair.all_reduce(&x, allfold::Op::Sum)?;
    ///     x.to_vec()
    /// })?;
    /// assert_eq!(sums, [[1], [1], [5], [5]]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn split(&self, color: Option<usize>) -> Result<Option<Self>> {
        let teams = split(
            self,
            smallvec::smallvec![Part::new(self, Collective::Split).color(color)],
        )?;
        Ok(color.map(|color| self.within(teams[&(color as u64)].clone())))
    }
}

impl Group {
    /// [`Rank::split`] on every rank, from one thread. `colors` has an entry for each rank of this
    /// process. The result has a sub-group for each different color in it, from the lowest color to
    /// the highest.
    pub fn split(&self, colors: &[Option<usize>]) -> Result<Vec<Self>> {
        let lengths = [("colors", colors.len())];
        let teams = split(
            self,
            each_rank(self, Collective::Split, &lengths, |local, part| {
                part.color(colors[local])
            }),
        )?;
        let handle = &self.ranks()[0].handle;
        let own = (teams.iter()).filter(|&(&color, _)| colors.contains(&Some(color as usize)));
        Ok(own.map(|(_, team)| Self::new(handle, team)).collect())
    }
}
