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

    /// Set in the id of a team that its members made alone. No split's id reaches this bit.
    const BY_MEMBERS: u64 = 1 << 63;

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
    /// For each parent, how often a rank has made a sub-group with some members, by their digest.
    made: BTreeMap<u64, BTreeMap<(u32, u64), u64>>,
    /// How many records there must be before it pays to look for dropped teams again.
    sweep_len: usize,
}

#[derive(Debug)]
struct Record {
    team: Weak<Team>,
    /// The sub-groups that it was made from, directly or not.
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
        let ancestors = self.lineage(turn.team);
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

    /// The next team of `ranks` within `parent`, for those of them that are `makers`. Its id follows
    /// from what each member knows by itself, so every process has the same.
    pub fn subgroup(
        &mut self,
        parent: u64,
        ranks: Arc<[u32]>,
        makers: &[u32],
    ) -> Result<Arc<Team>, String> {
        let digest = (ranks.iter()).fold(mix(0, parent), |all, &rank| mix(all, rank.into()));
        let made = self.made.entry(parent).or_default();
        let count_of = |rank: u32| made.get(&(rank, digest)).copied().unwrap_or(0);
        let count = count_of(makers[0]);
        if let Some(&other) = makers.iter().find(|&&rank| count_of(rank) != count) {
            return Err(format!(
                "subgroup is invalid: rank {} has made {count} with these members, but rank {other} \
                 has made {}, so they would join different ones",
                makers[0],
                count_of(other)
            ));
        }
        made.extend(makers.iter().map(|&rank| ((rank, digest), count + 1)));
        let id = Team::BY_MEMBERS | mix(digest, count);
        // The members in one process share it, so that it lasts until the last has dropped it.
        let known = self.records.get(&id).and_then(|it| it.team.upgrade());
        let team = known.unwrap_or_else(|| Arc::new(Team { id, ranks }));
        let record = Record {
            team: Arc::downgrade(&team),
            ancestors: self.lineage(parent),
        };
        self.records.insert(id, record);
        Ok(team)
    }

    /// Whether `team` is `outer`, or was made from it.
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
        forgotten.iter().for_each(|id| _ = self.made.remove(id));
        self.sweep_len = 2 * self.records.len() + 16;
        forgotten
    }

    /// The ancestors of a new child of `parent`.
    fn lineage(&self, parent: u64) -> Vec<u64> {
        let mut ancestors = [self.ancestors(parent), &[parent]].concat();
        ancestors.retain(|id| self.records.contains_key(id));
        ancestors
    }

    fn ancestors(&self, team: u64) -> &[u64] {
        self.records
            .get(&team)
            .map_or(&[], |record| &record.ancestors)
    }

    /// How many sub-groups it keeps, and counts of them.
    pub fn count(&self) -> usize {
        self.records.len() + self.made.values().map(BTreeMap::len).sum::<usize>()
    }
}

/// Adds `word` to a digest. Unlike the hashers of libraries, it is the same in every build.
fn mix(digest: u64, word: u64) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let round = |bits: u64, _| (bits ^ (bits >> 32)).wrapping_mul(ODD);
    (0..4).fold((digest ^ word).wrapping_add(ODD), round)
}
