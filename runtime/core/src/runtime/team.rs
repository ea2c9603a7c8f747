//! The members of a group or sub-group, and which sub-group came from which.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Weak};

use allfold_plan::{Channel, Detail, Sequencer, Turn};

use super::Work;

pub(crate) struct Team {
    pub(crate) id: u64,
    /// Each member's rank in the whole group.
    pub(crate) ranks: Arc<[u32]>,
}

impl Team {
    /// The id of the whole group.
    pub(crate) const WHOLE: u64 = 0;

    /// The channel of collectives, or with `pair` that of one sender and receiver.
    pub(crate) fn channel(&self, pair: Option<[usize; 2]>, key: Option<String>) -> Channel {
        Channel {
            team: self.id,
            ranks: match pair {
                Some(pair) => pair.map(|member| self.ranks[member]).into(),
                None => self.ranks.clone(),
            },
            point_to_point: pair.is_some(),
            key,
        }
    }
}

/// The team of each color.
pub(crate) type Split = Arc<BTreeMap<u64, Arc<Team>>>;

/// The sub-groups that still have a handle or a channel.
#[derive(Default)]
pub(super) struct Teams {
    last_id: u64,
    records: BTreeMap<u64, Record>,
    /// How many records there must be before it pays to look for dropped teams again.
    sweep_len: usize,
}

struct Record {
    team: Weak<Team>,
    /// The sub-groups that it was split from, directly or not.
    ancestors: Vec<u64>,
}

impl Teams {
    /// Makes the teams of a split, and gives them to its parties.
    pub(super) fn split(&mut self, turn: &Turn<Work>) {
        let mut members = BTreeMap::<u64, Vec<u32>>::new();
        for (post, &rank) in turn.posts.iter().zip(turn.ranks.iter()) {
            if let Detail::Color(Some(color)) = post.call.detail {
                members.entry(color).or_default().push(rank);
            }
        }
        let mut ancestors = [self.ancestors(turn.team), &[turn.team]].concat();
        ancestors.retain(|id| self.records.contains_key(id));
        let make = |(color, ranks): (u64, Vec<u32>)| {
            self.last_id += 1;
            let team = Arc::new(Team {
                id: self.last_id,
                ranks: ranks.into(),
            });
            let record = Record {
                team: Arc::downgrade(&team),
                ancestors: ancestors.clone(),
            };
            self.records.insert(team.id, record);
            (color, team)
        };
        let split: Split = Arc::new(members.into_iter().map(make).collect());
        for post in &turn.posts {
            post.token.completion.split.get_or_init(|| split.clone());
        }
    }

    /// Whether `team` is `outer`, or was split from it.
    pub(super) fn is_within(&self, team: u64, outer: u64) -> bool {
        outer == Team::WHOLE || outer == team || self.ancestors(team).contains(&outer)
    }

    /// Now and then, forgets the teams on which no call waits and none can be made.
    pub(super) fn forget_dropped(&mut self, sequencer: &mut Sequencer<Work>) {
        if self.records.len() < self.sweep_len {
            return;
        }
        let is_dropped = |record: &Record| record.team.strong_count() == 0;
        sequencer.forget(|team| self.records.get(&team).is_some_and(is_dropped));
        let in_use: HashSet<u64> = sequencer.teams().collect();
        self.records
            .retain(|id, record| !is_dropped(record) || in_use.contains(id));
        self.sweep_len = 2 * self.records.len() + 16;
    }

    fn ancestors(&self, team: u64) -> &[u64] {
        self.records
            .get(&team)
            .map_or(&[], |record| &record.ancestors)
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.records.len()
    }
}
