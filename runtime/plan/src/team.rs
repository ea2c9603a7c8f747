//! The members of a group or sub-group, and which sub-group came from which.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Weak};

use crate::{Channel, Detail, MAX_RANKS, Sequencer, Turn};

/// The ranks of a group or sub-group.
#[derive(Debug)]
pub struct Team {
    /// It is the same in every process.
    pub id: u64,
    /// Each member's rank in the whole group.
    pub ranks: Arc<[u32]>,
}

impl Team {
    /// The id of the whole group.
    pub const WHOLE: u64 = 0;

    /// The channel of collectives, or with `pair` that of one sender and receiver.
    pub fn channel(&self, pair: Option<[usize; 2]>, key: Option<String>) -> Channel {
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
pub type Split = Arc<BTreeMap<u64, Arc<Team>>>;

/// The sub-groups that still have a handle or a channel.
#[derive(Debug, Default)]
pub struct Teams {
    records: BTreeMap<u64, Record>,
    /// How many records there must be before it pays to look for dropped teams again.
    sweep_len: usize,
}

#[derive(Debug)]
struct Record {
    team: Weak<Team>,
    /// The sub-groups that it was split from, directly or not.
    ancestors: Vec<u64>,
}

impl Teams {
    /// Makes the teams of a split. Their ids follow from the turn, so every process has the same.
    pub fn split<T>(&mut self, turn: &Turn<T>) -> Split {
        let mut members = BTreeMap::<u64, Vec<u32>>::new();
        for (post, &rank) in turn.posts.iter().zip(turn.ranks.iter()) {
            if let Detail::Color(Some(color)) = post.call.detail {
                members.entry(color).or_default().push(rank);
            }
        }
        let mut ancestors = [self.ancestors(turn.team), &[turn.team]].concat();
        ancestors.retain(|id| self.records.contains_key(id));
        let make = |(number, (color, ranks)): (u64, (u64, Vec<u32>))| {
            let team = Arc::new(Team {
                id: turn.serial * u64::from(MAX_RANKS) + number,
                ranks: ranks.into(),
            });
            let record = Record {
                team: Arc::downgrade(&team),
                ancestors: ancestors.clone(),
            };
            self.records.insert(team.id, record);
            (color, team)
        };
        Arc::new((0..).zip(members).map(make).collect())
    }

    /// Whether `team` is `outer`, or was split from it.
    pub fn is_within(&self, team: u64, outer: u64) -> bool {
        outer == Team::WHOLE || outer == team || self.ancestors(team).contains(&outer)
    }

    /// Now and then, forgets the teams on which no call waits and none can be made, and says which.
    pub fn forget_dropped<T>(&mut self, sequencer: &mut Sequencer<T>) -> Vec<u64> {
        if self.records.len() < self.sweep_len {
            return Vec::new();
        }
        let is_dropped = |record: &Record| record.team.strong_count() == 0;
        sequencer.forget(|team| self.records.get(&team).is_some_and(is_dropped));
        let in_use: HashSet<u64> = sequencer.teams().collect();
        let is_over = |id: &u64, record: &mut Record| is_dropped(record) && !in_use.contains(id);
        let forgotten = Vec::from_iter(self.records.extract_if(.., is_over).map(|(id, _)| id));
        self.sweep_len = 2 * self.records.len() + 16;
        forgotten
    }

    fn ancestors(&self, team: u64) -> &[u64] {
        self.records
            .get(&team)
            .map_or(&[], |record| &record.ancestors)
    }

    /// How many sub-groups it keeps.
    pub fn count(&self) -> usize {
        self.records.len()
    }
}
