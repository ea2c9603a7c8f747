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
    /// Joins the sub-group of all ranks that pass the same `color`, or none. Every rank must call.
    ///
    /// The result is this rank as a member of the sub-group, where ranks keep their order. It works
    /// on the same buffers, and its calls are matched apart from the parent's.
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
        let rank = self.member().rank;
        let teams = split(
            self,
            smallvec::smallvec![Part::new(self, Collective::Split).color(color)],
        )?;
        let team = color.map(|color| teams[&(color as u64)].clone());
        Ok(team.map(|team| Self {
            handle: self.handle.clone(),
            index: team.ranks.partition_point(|&other| other < rank),
            team,
            run: self.run,
        }))
    }
}

impl Group {
    /// [`Rank::split`] on every rank, from one thread: a sub-group for each of these colors, in
    /// their order.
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
