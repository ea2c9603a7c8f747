//! How the processes of a group that has ended agree on who is left.
//!
//! Each first tells all others which of its ranks survive, and hears from those that are still there.
//! Then they trade what they have heard, and keep only the processes that everyone has heard. One
//! that dies after its first word may stay in the group, whose first call then finds it lost. A death
//! beside a latecomer can still leave two with different lists, so last they compare those, and fail
//! if they differ.

use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::messages::Letter;
use super::packets::Packets;
use super::{Processes, damaged};
use crate::base::interrupt;
use crate::device::backend::probe_timeout;
use crate::{Error, ErrorKind, Result};

/// What is left of a group, in one process or in all.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Survival {
    /// By their numbers in the group as it was built, in order.
    pub(crate) ranks: Vec<u32>,
    /// How many of its collectives without a key have completed on all of them.
    pub(crate) completed: u64,
}

impl Processes {
    /// Gives the line to the next generation of the group. No call may be using it.
    pub(crate) fn shrink(&self, own: Survival, timeout: Duration) -> Result<(Self, Survival)> {
        let (generation, here) = (self.generation + 1, self.network.here);
        {
            let mut mail = self.line().lock();
            (mail.generation, mail.packets) = (generation, Packets::default());
            mail.letters.clear();
        }
        // The others may be at work until their next call tells them of the end.
        let mut heard = self.trade(&self.others, [generation, 0], &own, timeout)?;
        heard.retain(|(_, theirs): &(u32, Survival)| !theirs.ranks.is_empty());
        if own.ranks.is_empty() {
            return Err(Error::new(
                ErrorKind::RankLost,
                "no rank of this process has survived",
            ));
        }
        let view = Vec::from_iter(heard.iter().map(|it| it.0));
        let mut everyone = self.others.clone();
        self.line().say(
            everyone.extract_if(.., |it| !view.contains(it)),
            &([generation, 1], &view),
        );
        let views = self.trade(
            &everyone,
            [generation, 1],
            &view,
            timeout + probe_timeout(timeout),
        )?;
        let is_heard = |process: u32| {
            views
                .iter()
                .all(|(from, view)| *from == process || view.contains(&process))
        };
        if !is_heard(here) {
            let why =
                format_args!("the others have gone on without process {here}, which came too late");
            return Err(Error::new(ErrorKind::Timeout, why));
        }
        heard.retain(|(process, _)| is_heard(*process));
        (self.line().neighbours.get()).inspect(|it| it.free_the_dead());
        let mut all = own;
        for (process, theirs) in &heard {
            if !theirs
                .ranks
                .iter()
                .all(|rank| self.network.ranks_of(*process).contains(rank))
            {
                return Err(damaged(*process, "ranks that are not its own"));
            }
            all.ranks.extend(&theirs.ranks);
            all.completed = all.completed.min(theirs.completed);
        }
        all.ranks.sort_unstable();
        all.ranks.dedup();
        let others = Vec::from_iter(heard.iter().map(|it| it.0));
        // One that has fallen silent is not waited for again, but can see whether it agrees.
        let (answering, silent): (Vec<u32>, Vec<u32>) = (self.others.iter())
            .partition(|it| others.contains(it) && views.iter().any(|(from, _)| from == *it));
        (self.line()).say(silent, &([generation, 2], &all));
        let patience = 2 * timeout + probe_timeout(timeout);
        let theirs = self.trade(&answering, [generation, 2], &all, patience)?;
        if let Some((process, _)) = theirs.iter().find(|(_, theirs)| *theirs != all) {
            let why = format_args!("process {process} has found other survivors than this one");
            return Err(Error::new(ErrorKind::RankLost, why));
        }
        self.line().with_mail(|mail| {
            // The last generation may have been told of an end that this one has to learn.
            for &process in others.iter().filter(|&&it| mail.peers[it as usize].is_gone) {
                mail.letters.push_back((process, Letter::Gone, Vec::new()));
            }
        });
        let next = Self {
            membership: self.membership.clone(),
            network: self.network.clone(),
            no_shared: self.no_shared.clone(),
            has_timelines: self.has_timelines,
            timebase: self.timebase,
            own_ranks: Vec::from_iter(
                all.ranks
                    .iter()
                    .copied()
                    .filter(|&it| self.network.is_here(it)),
            ),
            generation,
            others,
        };
        Ok((next, all))
    }

    /// Tells `processes` a value, and gives those of theirs that come in time.
    fn trade<T: Serialize + DeserializeOwned>(
        &self,
        processes: &[u32],
        round: [u32; 2],
        own: &T,
        timeout: Duration,
    ) -> Result<Vec<(u32, T)>> {
        let (line, until, mut heard) = (self.line(), Instant::now() + timeout, Vec::new());
        line.say(processes.iter().copied(), &(round, own));
        for &process in processes {
            while let Ok(Some(note)) = line.hear(process, until) {
                // A process that was late for an earlier round has left its note behind.
                match postcard::take_from_bytes::<[u32; 2]>(&note) {
                    Ok((theirs, _)) if theirs < round => continue,
                    Ok((theirs, value))
                        if theirs == round
                            && let Ok(value) = postcard::from_bytes(value) =>
                    {
                        heard.push((process, value));
                        break;
                    }
                    _ => return Err(damaged(process, "a note that is out of turn")),
                }
            }
        }
        interrupt::check()?;
        line.lock().breakage.clone().map_or(Ok(heard), Err)
    }
}
