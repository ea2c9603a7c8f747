//! Reads what the other processes say. Nothing in a letter is taken on trust.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use allfold_plan::{Collective, Network, Post};

use super::remote::{Party, own_part};
use super::{Runtime, State};
use crate::transport::{Absence, Letter, Listener, Posting, damaged};

/// When one process ends the group, the last calls of the others may still be on their way here. The
/// calls that wait for those get this long to be matched.
const LAST_LETTERS_TIME: Duration = Duration::from_millis(50);

impl Listener for Arc<Runtime> {
    fn hear(&self) {
        // This thread is the one that learns of a neighbour's end.
        self.executor.release_dead_peers();
        Runtime::hear(self);
    }
}

impl Runtime {
    /// Reads the mail for a thread that will neither run a batch nor end a call.
    pub(super) fn hear(&self) {
        let mut state = self.state.lock();
        if self.read_mail(&mut state, false) {
            // Each thread that waits looks for work, and hands over what is not its own.
            let is_polled = state.remote.as_ref().is_some_and(|it| it.pollers > 0);
            if self.progress.notify_all() == 0 && !is_polled {
                self.hand_over(&mut state);
            }
            state.remote.iter_mut().for_each(|it| it.delegate());
        }
    }

    /// Acts on the letters that have come, and says whether there were any. `waits` is as for
    /// [`vote`](Self::vote).
    pub(super) fn read_mail(&self, state: &mut State, waits: bool) -> bool {
        let Some(remote) = &mut state.remote else {
            return false;
        };
        let mut letters = std::mem::take(&mut remote.letters);
        remote.processes.collect(&mut letters);
        let has_letters = !letters.is_empty() || remote.heard_end.is_some();
        for (from, letter, data) in letters.drain(..) {
            self.read(state, from, letter, data);
        }
        let remote = state.remote.as_mut().expect("it stays");
        remote.letters = letters;
        let is_due = |(_, until): &&(_, Instant)| remote.unmatched == 0 || *until <= Instant::now();
        if let Some((cause, _)) = remote.heard_end.as_ref().filter(is_due).cloned() {
            self.end_group(state, cause, false);
        }
        self.drop_hopeless(state);
        self.vote(state, waits);
        if has_letters {
            self.readings.fetch_add(1, Ordering::Relaxed);
        }
        has_letters
    }

    fn read(&self, state: &mut State, from: u32, letter: Letter, data: Vec<u8>) {
        let remote = state.remote.as_mut().expect("only it has letters");
        let network = &remote.processes.network;
        match letter {
            // It was left out when the group was shrunk.
            _ if from != network.here && !remote.processes.others.contains(&from) => {}
            Letter::Post(posting) if is_sound(&posting, &data, from, network) => {
                self.match_remote(state, posting, Err(data));
            }
            Letter::Vote(vote) => remote.order.hear(from, vote),
            Letter::Leave(rank, absence, fate) if network.ranks_of(from).contains(&rank) => {
                self.note_absence(state, rank..rank + 1, absence, &fate);
            }
            Letter::Quit | Letter::Gone => {
                remote
                    .gone
                    .extend(matches!(letter, Letter::Gone).then_some(from));
                let (ranks, fate) = (
                    network.ranks_of(from),
                    format!("left when process {from} dropped the group or ended"),
                );
                let is_missed = matches!(letter, Letter::Gone) && remote.processes.awaits(from);
                if let Some(error) = is_missed.then(|| remote.processes.lost(from)) {
                    self.end_group(state, error, true);
                }
                self.note_absence(state, ranks, Absence::Group, &fate);
            }
            Letter::End(ending) if ending.cancels => {
                self.end_group(state, ending.fault.error().ending(), true)
            }
            Letter::End(ending) => {
                let (cause, until) = (
                    ending.fault.error().ending(),
                    Instant::now() + LAST_LETTERS_TIME,
                );
                (remote.withdrawn).extend(ending.withdrawn.iter().map(|&number| (from, number)));
                remote.heard_end.get_or_insert((cause.clone(), until));
                self.fail_here(state, cause);
                self.set_alarm(&mut state.background);
            }
            Letter::Post(_) | Letter::Leave(..) => {
                self.end_group(
                    state,
                    damaged(from, "a call that no rank of its could have made"),
                    true,
                );
            }
        }
    }

    /// Fails the calls that wait for `ranks`, now or later.
    pub(super) fn note_absence(
        &self,
        state: &mut State,
        ranks: std::ops::Range<u32>,
        absence: Absence,
        fate: &str,
    ) {
        let remote = state.remote.as_mut().expect("the others are told");
        ranks.for_each(|rank| remote.absences.leave(rank, absence, fate.to_owned()));
        let mut calls = remote.sequencer.unmatched();
        let error = calls.find_map(|(call, it)| remote.absences.lost(&call, it.id, &state.teams));
        drop(calls);
        error
            .into_iter()
            .for_each(|error| self.end_group(state, error, false));
    }

    /// Once the group has ended, fails the turns that some process will never vote for.
    pub(super) fn drop_hopeless(&self, state: &mut State) {
        if let Some(remote) = &mut state.remote
            && let Some((cause, cancels)) = &remote.ending
        {
            let network = &remote.processes.network;
            let is_withdrawn = |post: &Post<Party>| {
                let process = network.process_of(post.token.id.rank);
                remote.withdrawn.contains(&(process, post.token.id.number))
            };
            for turn in
                (remote.order).remove(|turn| *cancels || turn.posts.iter().any(is_withdrawn))
            {
                self.end(own_part(turn), None, Err(cause.clone()), &mut state.endings);
            }
        }
    }
}

fn is_sound(posting: &Posting, data: &[u8], from: u32, network: &Network) -> bool {
    let (
        Posting {
            channel, call, id, ..
        },
        ranks,
    ) = (posting, &posting.channel.ranks);
    let input_bytes = call
        .input
        .zip(call.dtype)
        .map_or(0, |(len, dtype)| len.saturating_mul(dtype.bytes()));
    let is_a_team = match channel.point_to_point {
        true => ranks.len() == 2,
        false => ranks.is_sorted_by(|a, b| a < b),
    };
    is_a_team
        && ranks.iter().all(|&rank| rank < network.size())
        && ranks.iter().any(|&rank| network.is_here(rank))
        && ranks.get(posting.party) == Some(&id.rank)
        && network.ranks_of(from).contains(&id.rank)
        && call.is_well_formed(posting.party, ranks.len())
        && (call.collective == Collective::Transfer) == channel.point_to_point
        && data.len() as u64 == input_bytes * u64::from(posting.is_eager)
}
