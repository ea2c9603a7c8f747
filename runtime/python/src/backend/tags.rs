//! Turns PyTorch's tags into keys.
//!
//! Transfers with different tags pair up in any order, and those with one tag in the order in which
//! they were made. So each has a key of its own, from its tag and its number on that tag. Once it has
//! that, it can start at any time and on any thread.

use std::collections::HashMap;

use allfold::{ErrorKind, Rank, Result, internal};

#[derive(Default)]
pub(super) struct Tags {
    /// How many transfers there have been, by peer and tag.
    sends: HashMap<(usize, i64), u64>,
    receives: HashMap<(usize, i64), u64>,
    /// For each tag, how many receives from any rank have been made, and how many have a sender.
    open_receives: HashMap<i64, [u64; 2]>,
    /// Where the next search for a sender begins, so that no rank starves.
    next_sender: usize,
}

fn key(tag: i64, earlier: u64) -> String {
    format!("tag {tag} #{}", earlier + 1)
}

impl Tags {
    pub(super) fn next_key(&mut self, sends: bool, peer: usize, tag: i64) -> String {
        let counts = if sends {
            &mut self.sends
        } else {
            &mut self.receives
        };
        let count = counts.entry((peer, tag)).or_default();
        key(tag, std::mem::replace(count, *count + 1))
    }

    /// The place of a new receive from any rank, among those with `tag`.
    pub(super) fn next_place(&mut self, tag: i64) -> u64 {
        let [made, _] = self.open_receives.entry(tag).or_default();
        std::mem::replace(made, *made + 1)
    }

    /// The sender and the key for the receive at `place`, if it is next and a send waits.
    pub(super) fn take_sender(
        &mut self,
        rank: &Rank,
        tag: i64,
        place: u64,
    ) -> Result<Option<(usize, String)>> {
        let (is_next, mut is_deserted) =
            (self.open_receives.entry(tag).or_default()[1] == place, true);
        for peer in (0..rank.size()).map(|offset| (self.next_sender + offset) % rank.size()) {
            if peer == rank.index() {
                continue;
            }
            let earlier = self.receives.get(&(peer, tag)).copied().unwrap_or(0);
            let has_sent = internal::has_sent(rank, peer, key(tag, earlier))?;
            if is_next && has_sent == Some(true) {
                self.open_receives.entry(tag).or_default()[1] += 1;
                self.next_sender = peer + 1;
                return Ok(Some((peer, self.next_key(false, peer, tag))));
            }
            is_deserted &= has_sent.is_none();
        }
        let why = format_args!("recv with tag {tag} waits for any other rank, but none is left");
        match is_deserted {
            true => Err(internal::error(ErrorKind::RankLost, why)),
            false => Ok(None),
        }
    }
}
