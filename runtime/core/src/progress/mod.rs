//! Who runs the executor, and how calls end.
//!
//! Matched calls wait in a schedule, which lets batches on different ranks run side by side. A
//! thread that waits for a call runs the batches of its own ranks, so a blocking call costs no
//! hand-off. The group's [background] threads run the rest, and keep the deadlines of calls that no
//! thread blocks on.
//!
//! One lock guards all of this. No batch and no code of the user's runs under it.

mod absences;
mod background;
mod batch;
mod deadlines;
mod ending;
mod faults;
mod idle;
mod letters;
mod life;
mod remote;
mod runs;
mod spans;
mod tally;
mod teams;
#[cfg(test)]
mod tests;
mod timelines;
mod twins;
mod wait;

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use allfold_plan::{Channel, Post, Schedule, Sequencer, Teams};

use self::background::Background;
use self::deadlines::Alarm;
use self::ending::Endings;
use self::remote::Remote;
pub(crate) use self::runs::Exit;
use self::runs::RunLog;
use self::tally::Tally;
use crate::base::completion::Completion;
use crate::base::delays::Delays;
use crate::base::sync::{AtomicBool, Condvar, Mutex, MutexGuard};
use crate::device::links::Topology;
use crate::executor::Executor;
use crate::memory::member::Member;
use crate::memory::work::Work;
use crate::record::Recorder;
use crate::transport::Processes;
use crate::{Error, Result};

/// One rank's call on its way to the sequencer.
pub(crate) struct Entry {
    pub(crate) channel: Channel,
    pub(crate) party: usize,
    pub(crate) post: Post<Box<Work>>,
}

pub(crate) struct Runtime {
    /// Those of other processes look like CPU ranks.
    pub(crate) members: Vec<Arc<Member>>,
    pub(crate) topology: Topology,
    pub(crate) executor: Executor,
    pub(crate) timeout: Duration,
    pub(crate) processes: Option<Arc<Processes>>,
    /// How often the group had been shrunk when this began.
    generation: u32,
    state: Mutex<State>,
    /// Wakes the threads that wait for calls.
    progress: Condvar,
    /// Wakes the background threads.
    chores: Condvar,
    aborted: AtomicBool,
    /// How often letters have been read, which tells a thread that polls to look again.
    readings: AtomicU64,
    tally: Tally,
    /// Pauses before each batch, in a group for tests.
    delays: Option<Delays>,
    /// For new background threads.
    this: Weak<Self>,
}

struct State {
    /// Matches the calls whose ranks are all in this process.
    sequencer: Sequencer<Box<Work>>,
    schedule: Schedule<Box<Work>>,
    remote: Option<Remote>,
    /// Calls that have ended under the lock, for the next thread that may run the user's code.
    endings: Endings,
    background: Background,
    /// What ended the group.
    failure: Option<Error>,
    runs: RunLog,
    /// Calls that are polled or awaited, with their next alarms in order.
    watched: VecDeque<(Instant, Alarm, Weak<Completion>)>,
    /// The last call that was said to be stalled.
    warned_of: Weak<Completion>,
    teams: Teams,
    /// When a background thread is to look for idle slots.
    trim_at: Option<Instant>,
    closing: bool,
}

type Locked<'a> = MutexGuard<'a, State>;

impl Runtime {
    /// Hands calls to the sequencer. `will_wait` promises that this thread waits for them next.
    pub(crate) fn post(
        &self,
        entries: impl IntoIterator<Item = Entry>,
        will_wait: bool,
    ) -> Result<()> {
        self.check_owner()?;
        let mut state = self.state.lock();
        if let Some(failure) = state.failure.clone() {
            drop(state);
            return Err(self.report_end(failure));
        }
        let (mut places, mut spans) = (Vec::new(), false);
        for mut entry in entries {
            self.record_beginning(&state, &mut entry);
            if self.spanned(&entry.channel.ranks).is_some() {
                if let Some((work, report)) = self.post_remote(&mut state, entry, will_wait) {
                    // The process has one rank, so this was the only entry.
                    drop(state);
                    work.finish(&Ok(report));
                    return Ok(());
                }
                spans = true;
                continue;
            }
            let (channel, party, run) = (entry.channel, entry.party, entry.post.token.runs);
            if let Some(cause) = state.failure.clone() {
                let name = state
                    .sequencer
                    .next_name(&channel, party, entry.post.call.collective);
                self.give_up(&name, entry.post, &cause, &mut state.endings);
                continue;
            }
            match state.sequencer.post(&channel, party, entry.post) {
                Some((turn, Ok(()))) => state.schedule.add(turn),
                Some((turn, Err(refusal))) => self.refuse(turn, refusal, &mut state.endings),
                None => places.extend(state.runs.has_departures().then_some((channel, party, run))),
            }
        }
        if spans {
            self.read_mail(&mut state, will_wait);
        }
        let lost = |(channel, party, run): (Channel, _, _)| {
            state.lost(&state.sequencer.newest(&channel, party)?, run)
        };
        if let Some(error) = places.into_iter().find_map(lost) {
            self.end_group(&mut state, error, false);
        }
        self.announce(&mut state);
        if !will_wait {
            self.hand_over(&mut state);
        }
        Ok(())
    }

    /// Whether the sender on `channel`, which is in another process, has a send that waits for its
    /// receive. It is `None` if there is none and that process has ended.
    pub(crate) fn has_sent(&self, channel: &Channel) -> Result<Option<bool>> {
        self.check_owner()?;
        self.hear();
        self.check()?;
        let state = self.state.lock();
        let answer = |remote: &Remote| {
            let has_sent = remote.sequencer.partners(channel, 1).next().is_some();
            let process = remote.processes.network.process_of(channel.ranks[0]);
            (has_sent || !remote.gone.contains(&process)).then_some(has_sent)
        };
        Ok(state.remote.as_ref().and_then(answer))
    }

    /// Whether this is a child of `fork`, which has none of the group's threads and shares its line.
    pub(crate) fn is_inherited(&self) -> bool {
        self.processes.as_ref().is_some_and(|it| it.is_inherited())
    }

    /// Fails in such a child. It comes before any lock, whose holder the child may lack.
    pub(crate) fn check_owner(&self) -> Result<()> {
        let why = "this process was forked from the one that built the group, and can't use it";
        match self.is_inherited() {
            true => Err(Error::invalid(why)),
            false => Ok(()),
        }
    }

    /// Whether a call among `ranks` ranks would run as soon as all have made it.
    #[cfg(feature = "wgpu-30")]
    pub(crate) fn is_free_for(&self, ranks: usize) -> bool {
        let has_rivals = ranks < self.members.len() || self.processes.is_some();
        !has_rivals && self.state.lock().schedule.is_idle()
    }

    pub(crate) fn is_here(&self, rank: u32) -> bool {
        self.spanned(&[rank]).is_none()
    }

    /// The processes, if any of `ranks` is another's.
    fn spanned(&self, ranks: &[u32]) -> Option<&Processes> {
        (self.processes.as_deref()).filter(|processes| processes.spans(ranks))
    }

    fn recorder(&self) -> Option<&Recorder> {
        self.members[0].recorder.as_deref()
    }
}
