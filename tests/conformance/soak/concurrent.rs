//! Batches that run at once: sub-groups and pairs of one group, each driven by threads of its own.
//!
//! A deadlock ends in a `Timeout` or in the soak's own deadline, and either fails it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{Scope, ScopedJoinHandle, scope};

use allfold::{Buffer, Group, Rank, Result};

use super::life::{Life, pieces};
use super::round::Round;
use super::step::{Sizes, Style};
use super::tally::{Row, Traffic};
use crate::harness::reference::Scalar;
use crate::harness::values::{Random, assert_same};

/// Short, so that the threads change their styles and sizes while the others are at work.
const ROUND_CALLS: usize = 10;
/// How many rounds a sub-group that never pauses has in flight, and the calls of each.
const ROUNDS_IN_FLIGHT: usize = 2;
const BUSY_CALLS: usize = 4;

/// The ranks `0..size` in a random order.
fn shuffled(size: usize, random: &mut Random) -> Vec<usize> {
    let mut ranks = Vec::from_iter(0..size);
    ranks.sort_by_cached_key(|_| random.bits());
    ranks
}

/// Two sub-groups that cover `group`, each with one of its ranks in the parent. They are disjoint
/// if there are four ranks or more, since a sub-group of one would have nothing to exchange.
fn halves(group: &Group, random: &mut Random) -> Result<[(Group, usize); 2]> {
    let ranks = shuffled(group.size(), random);
    let half = |members: &[usize]| {
        let colors = (0..ranks.len()).map(|rank| members.contains(&rank).then_some(0));
        Result::<_>::Ok((group.split(&Vec::from_iter(colors))?.remove(0), members[0]))
    };
    let cut = ranks.len() / 2;
    Ok([
        half(&ranks[..cut.max(2)])?,
        half(&ranks[cut.min(ranks.len() - 2)..])?,
    ])
}

/// Runs `work` on a new thread, with a seed of its own.
fn spawn<'scope>(
    scope: &'scope Scope<'scope, '_>,
    random: &mut Random,
    work: impl FnOnce(&mut Random) -> Result<()> + Send + 'scope,
) -> ScopedJoinHandle<'scope, Result<()>> {
    let mut random = Random(random.bits());
    scope.spawn(move || work(&mut random))
}

fn join<'scope>(
    threads: impl IntoIterator<Item = ScopedJoinHandle<'scope, Result<()>>>,
) -> Result<()> {
    threads
        .into_iter()
        .try_for_each(|thread| thread.join().unwrap())
}

impl Life<'_> {
    /// Makes about `calls` collectives, shared between the whole group, two ways of halving it, and
    /// two pairs. One of these begins with a large call.
    pub(super) fn side_by_side<T: Scalar>(&self, calls: usize, random: &mut Random) -> Result<()> {
        let mut teams = vec![self.group.clone()];
        for _ in 0..2 {
            teams.extend(halves(&self.group, random)?.map(|(half, _)| half));
        }
        let drivers = teams.len() + 2;
        let (share, large) = (calls.div_ceil(drivers), random.below(drivers));
        let teams = &teams;
        scope(|scope| {
            let threads = (0..drivers).map(|index| {
                spawn(scope, random, move |random| match teams.get(index) {
                    Some(team) => self.drive_team::<T>(team, share, index == large, random),
                    None => self.drive_pair::<T>(index, share, index == large, random),
                })
            });
            join(Vec::from_iter(threads))
        })
    }

    fn drive_team<T: Scalar>(
        &self,
        team: &Group,
        calls: usize,
        has_large: bool,
        random: &mut Random,
    ) -> Result<()> {
        use Style::*;
        let small = pieces(calls, ROUND_CALLS).map(|calls| (false, calls));
        for (is_large, calls) in has_large.then_some((true, 1)).into_iter().chain(small) {
            let style = random.pick(&[Threads, One, Keyed, Started]);
            let sizes = match style {
                _ if is_large => Sizes::Large,
                Keyed | Started => random.pick(&[Sizes::Mixed, Sizes::Burst]),
                Threads | One => Sizes::Mixed,
            };
            self.play::<T>(team, (style, sizes, calls), Traffic::SideBySide, random)?;
        }
        Ok(())
    }

    /// Sends messages between two ranks of the whole group, with a thread for each end. The key
    /// keeps them apart from the other threads' messages between the same ranks.
    fn drive_pair<T: Scalar>(
        &self,
        number: usize,
        calls: usize,
        has_large: bool,
        random: &mut Random,
    ) -> Result<()> {
        let order = shuffled(self.group.size(), random);
        let pair = [0, 1].map(|end| self.group.ranks()[order[end]].clone());
        let ([from, to], key) = (&pair, format!("pair {number}"));
        let mut ends = vec![0];
        for call in 0..calls {
            let sizes = if has_large && call == 0 {
                Sizes::Large
            } else {
                Sizes::Mixed
            };
            ends.push(ends[call] + sizes.counts::<T>(1, random)[0]);
        }
        let [sent, old] = [(); 2].map(|()| random.values::<T>(ends[calls]));
        let (input, output) = (from.upload(&sent)?, to.upload(&old)?);
        let exchange = |rank: &Rank, buffer: &Buffer<T>| {
            ends.windows(2).try_for_each(|ends| {
                let (start, message) = (rank.start().key(&key), buffer.slice(ends[0]..ends[1])?);
                let pending = match rank.index() == from.index() {
                    true => start.send(&message, to.index()),
                    false => start.receive(&message, from.index()),
                };
                pending?.wait().map(drop)
            })
        };
        scope(|scope| {
            let sender = scope.spawn(|| exchange(from, &input));
            exchange(to, &output).and(join([sender]))
        })?;
        for buffer in [input, output] {
            assert_same(&buffer.to_vec()?, &sent, format_args!("{key}, {buffer:?}"));
        }
        self.tally
            .add(Row::Collectives(Traffic::SideBySide), &pair, calls);
        Ok(())
    }

    /// Makes calls of the whole group while its halves always have calls in flight. The halves stop
    /// only once those have returned, so their ranks are never all free by chance.
    pub(super) fn crowd<T: Scalar>(&self, random: &mut Random) -> Result<()> {
        let shape = (Style::Started, Sizes::Burst, 1 + random.below(2));
        let whole = Round::<T>::new(&self.group, shape, &self.ops, random)?;
        let halves = halves(&self.group, random)?;
        let (is_matched, has_returned) = (AtomicBool::new(false), AtomicBool::new(false));
        let (busy, all_busy) = std::sync::mpsc::channel::<()>();
        let keep_busy = |(half, rank): &(Group, usize), busy, random: &mut Random| {
            let (mut rounds, mut busy) = (VecDeque::new(), Some(busy));
            let mut stops = false;
            loop {
                while !stops && rounds.len() < ROUNDS_IN_FLIGHT {
                    let shape = (Style::Started, Sizes::Burst, BUSY_CALLS);
                    let round = Round::<T>::new(half, shape, &self.ops, random)?;
                    let is_later = is_matched.load(Ordering::SeqCst);
                    stops = has_returned.load(Ordering::SeqCst);
                    rounds.push_back((round.start(half), round, is_later));
                }
                drop(busy.take());
                let Some((started, round, is_later)) = rounds.pop_front() else {
                    return Ok(());
                };
                let outcomes = round.wait(started);
                // Calls that share a rank run in the order in which they were matched.
                assert!(
                    !(is_later && whole.is_pending_on(*rank)),
                    "a call of the whole group starves: a later one on rank {rank} has overtaken it"
                );
                self.check(half, round, &outcomes, Traffic::Crowded)?;
            }
        };
        let outcomes = scope(|scope| {
            let threads = halves.each_ref().map(|half| {
                let busy = busy.clone();
                spawn(scope, random, move |random| keep_busy(half, busy, random))
            });
            drop(busy);
            // This ends when both have dropped their senders, as a thread that fails does too.
            let _ = all_busy.recv();
            let started = whole.start(&self.group);
            is_matched.store(true, Ordering::SeqCst);
            let outcomes = whole.wait(started);
            has_returned.store(true, Ordering::SeqCst);
            join(threads).map(|()| outcomes)
        })?;
        self.check(&self.group, whole, &outcomes, Traffic::Crowded)
    }
}
