//! Sub-groups that only their members make. Like those of a split, they share their parent's
//! devices, buffers and arena, and its fate.

use std::sync::Arc;

use allfold_plan::Team;

use crate::{Error, Group, Rank, Result};

/// The team of `members`, for those of `callers` that are among them.
fn make(callers: &[Rank], members: &[usize]) -> Result<Arc<Team>> {
    let (parent, size) = (&callers[0].team, callers[0].size());
    let invalid = |why: String| Error::invalid(format_args!("subgroup is invalid: {why}"));
    let mut sorted = members.to_vec();
    sorted.sort_unstable();
    if let Some(last) = sorted.last().filter(|&&last| last >= size) {
        let why = format!("a member is {last}, but there are {size} ranks");
        return Err(invalid(why));
    }
    if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(invalid(format!("{members:?} has {} twice", pair[0])));
    }
    let is_member = |rank: &&Rank| sorted.binary_search(&rank.index).is_ok();
    let makers = callers.iter().filter(is_member);
    let makers = Vec::from_iter(makers.map(|rank| rank.member().rank));
    if makers.is_empty() {
        let callers = Vec::from_iter(callers.iter().map(Rank::index));
        return Err(invalid(format!(
            "only its members make it, and {members:?} has none of the callers {callers:?}"
        )));
    }
    let ranks = sorted.iter().map(|&member| parent.ranks[member]).collect();
    callers[0].handle.runtime.subgroup(parent, ranks, &makers)
}

impl Rank {
    /// Joins the sub-group of `members`, which are indices in this group and include this rank's.
    /// Unlike [`split`](Self::split), it is called by the members alone, and waits for no one.
    ///
    /// The members are numbered from 0 in their old order, whatever the order of the list. Each
    /// call makes a new sub-group: a rank's first call with these members joins the others' first,
    /// its second their second, and so on. Nothing compares the ranks' lists, so if they differ,
    /// the sub-group's first call waits until its deadline.
    ///
    /// ```
    /// # let group = allfold::Group::builder().ranks(3).build()?;
    /// let sums = group.run(|rank| {
    ///     let x = rank.upload(&[1u32 << rank.index()])?;
    ///     if rank.index() != 1 {
    ///         rank.subgroup(&[0, 2])?.all_reduce(&x, allfold::Op::Sum)?;
    ///     }
    ///     x.to_vec()
    /// })?;
    /// assert_eq!(sums, [[5], [2], [5]]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn subgroup(&self, members: &[usize]) -> Result<Self> {
        make(std::slice::from_ref(self), members).map(|team| self.within(team))
    }

    /// This rank as a member of `team`.
    pub(super) fn within(&self, team: Arc<Team>) -> Self {
        let rank = self.member().rank;
        Self {
            handle: self.handle.clone(),
            index: team.ranks.partition_point(|&other| other < rank),
            team,
            run: self.run,
        }
    }
}

impl Group {
    /// [`Rank::subgroup`] on each rank of this process that is among `members`, from one thread.
    /// There must be at least one.
    pub fn subgroup(&self, members: &[usize]) -> Result<Self> {
        let team = make(self.ranks(), members)?;
        Ok(Self::new(&self.ranks()[0].handle, &team))
    }
}
