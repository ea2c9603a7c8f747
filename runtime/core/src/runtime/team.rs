//! The members of a group or sub-group.

use std::sync::Arc;

use allfold_plan::{Channel, Detail, Turn};

use super::Work;

pub(crate) struct Team {
    pub(crate) id: u64,
    /// Each member's rank in the whole group.
    pub(crate) ranks: Arc<[u32]>,
}

impl Team {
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

    /// Gives each party of a split the team of its color. `last_id` numbers the teams.
    pub(super) fn split(turn: &Turn<Work>, last_id: &mut u64) {
        for post in &turn.posts {
            let joined = post.token.completion.team.get().is_some();
            if joined || !matches!(post.call.detail, Detail::Color(Some(_))) {
                continue;
            }
            let members = || {
                let all = turn.posts.iter().zip(turn.ranks.iter());
                all.filter(|(other, _)| other.call.detail == post.call.detail)
            };
            *last_id += 1;
            let team = Arc::new(Self {
                id: *last_id,
                ranks: members().map(|(_, &rank)| rank).collect(),
            });
            for (member, _) in members() {
                member.token.completion.team.get_or_init(|| team.clone());
            }
        }
    }
}
