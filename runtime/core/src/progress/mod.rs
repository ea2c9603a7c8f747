//! Who runs the executor, and how calls end.
//!
//! Matched calls wait in a schedule, which lets batches on different ranks run side by side. A
//! thread that waits for a call runs the batches of its own ranks, so a blocking call costs no
//! hand-off. The group's [background] threads run the rest, and keep the deadlines of calls that no
//! thread blocks on.
//!
//! One lock guards all of this. No batch and no code of the user's runs under it.

mod background;
mod batch;
mod deadlines;
mod ending;
mod faults;
mod idle;
mod life;
mod remote;
mod runs;
mod spans;
mod teams;
#[cfg(test)]
mod tests;
mod timelines;
mod wait;

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use allfold_plan::{Channel, Post, Schedule, Sequencer, Teams};

use self::background::Background;
use self::deadlines::Alarm;
use self::ending::Endings;
use self::remote::Remote;
pub(crate) use self::runs::Exit;
use self::runs::RunLog;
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
    processes: Option<Arc<Processes>>,
    state: Mutex<State>,
    /// Wakes the threads that wait for calls.
    progress: Condvar,
    /// Wakes the background threads.
    chores: Condvar,
    aborted: AtomicBool,
    /// Pauses before each batch, in a group for tests.
    delays: Option<Delays>,
    /// For new background threads.
    this: Weak<Self>,
}

struct State {
    /// Matches the calls whose ranks are all in this process.
    sequencer: Sequencer<Box<Work>>,
    schedule: Schedule<Box<Work>>,
    remote: Remote,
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
        let mut state = self.state.lock();
        if let Some(failure) = state.failure.clone() {
            drop(state);
            return Err(self.report_end(failure));
        }
        let (mut endings, mut places, mut remote) = (Endings::new(), Vec::new(), Vec::new());
        for entry in entries {
            if self.spanned(&entry.channel.ranks).is_some() {
                remote.push(entry);
                continue;
            }
            let (channel, party, run) = (entry.channel, entry.party, entry.post.token.runs);
            match state.sequencer.post(&channel, party, entry.post) {
                Some((turn, Ok(()))) => state.schedule.add(turn),
                Some((turn, Err(refusal))) => self.refuse(turn, refusal, &mut endings),
                None => places.extend(state.runs.has_departures().then_some((channel, party, run))),
            }
        }
        if let Some(processes) = self.processes.as_ref().filter(|_| !remote.is_empty()) {
            let state = &mut *state;
            state.remote.post(processes, remote, &state.runs, will_wait);
        }
        let lost = |(channel, party, run): (Channel, _, _)| {
            state.lost(&state.sequencer.newest(&channel, party)?, run)
        };
        if let Some(error) = places.into_iter().find_map(lost) {
            self.fail(&mut state, error);
        }
        if !will_wait {
            self.hand_over(&mut state);
        }
        self.announce(&mut state, endings);
        Ok(())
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
