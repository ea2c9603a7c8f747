//! Process 0's matching of the calls that span processes.
//!
//! Every process gets the batches that it has a part in, all in one order. So none waits in one
//! batch for a peer that waits in another.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_plan::{
    Channel, Collective, Network, Post, Schedule, Sequencer, Team, Teams, Turn, Unmatched,
};
use foldhash::HashMap;

use super::absences::Absences;
use super::line::Line;
use super::messages::{Absence, Ask, CallId, Ending, Message, Order};
use crate::base::stall;
use crate::{Error, ErrorKind};

pub(super) struct Leader {
    network: Network,
    sequencer: Sequencer<CallId>,
    schedule: Schedule<CallId>,
    absences: Absences,
    teams: Teams,
    /// Each sub-group, and how many processes are yet to forget it.
    held: HashMap<u64, (Arc<Team>, usize)>,
    ending: Option<Ending>,
    /// Whether a thread blocks on one of the calls that have just come.
    is_urgent: bool,
    /// The last call that was said to be stalled.
    warned_of: Option<CallId>,
}

impl Leader {
    pub(super) fn new(network: Network, fuses: bool) -> Self {
        Self {
            sequencer: Sequencer::default(),
            schedule: Schedule::new(network.size() as usize, fuses),
            absences: Absences::new(network.clone()),
            network,
            teams: Teams::default(),
            held: HashMap::default(),
            ending: None,
            is_urgent: false,
            warned_of: None,
        }
    }

    pub(super) fn hear(&mut self, line: &Line, from: u32, ask: Ask) {
        let error = match ask {
            Ask::End(ending) => return self.end(line, ending),
            _ if self.ending.is_some() => None,
            Ask::Post(posts, will_wait) => {
                self.is_urgent |= will_wait;
                self.post(line, posts)
            }
            Ask::Warn(id, timeout) => {
                self.warn(id, timeout);
                None
            }
            Ask::Expire(id, timeout) => (self.sequencer.overdue(|it| *it == id, timeout))
                .map(|message| Error::new(ErrorKind::Timeout, message)),
            Ask::Leave(rank, absence, fate) => {
                self.absences.leave(rank, absence, fate);
                self.lost()
            }
            Ask::Quit => {
                let fate = format!("left when process {from} dropped the group or ended");
                for rank in self.network.ranks_of(from) {
                    self.absences.leave(rank, Absence::Group, fate.clone());
                }
                self.lost()
            }
            Ask::Forget(teams) => {
                self.forget(&teams);
                None
            }
        };
        if let Some(error) = error {
            self.end(line, Ending::new(&error, false));
        }
    }

    /// One stall gets one warning, however many processes wait in it.
    fn warn(&mut self, id: CallId, timeout: Duration) {
        let overdue = |id: CallId| self.sequencer.overdue(|it| *it == id, timeout);
        if self.warned_of.and_then(overdue).is_none()
            && let Some(message) = overdue(id)
        {
            stall::warn(&message);
            self.warned_of = Some(id);
        }
    }

    /// Matches calls, and gives the error for the first that never can be.
    fn post(&mut self, line: &Line, posts: Vec<(Channel, usize, Post<CallId>)>) -> Option<Error> {
        let mut ids = Vec::new();
        for (channel, party, post) in posts {
            let (caller, team) = (post.token, channel.team);
            let is_ahead = |id| self.absences.is_ahead(id, caller, team, &self.teams);
            let partners = self.sequencer.partners(&channel, party);
            let missing = Vec::from_iter(partners.filter_map(|(r, &s)| is_ahead(s).then_some(r)));
            if !missing.is_empty() {
                let name = (self.sequencer).next_name(&channel, party, post.call.collective);
                let call = Unmatched::new(name, &channel, missing);
                return self.absences.lost(&call, caller, &self.teams);
            }
            self.absences.post(caller);
            let outcome = self.sequencer.post(&channel, party, post);
            if let Some((turn, _)) = outcome.as_ref().filter(|_| !channel.point_to_point) {
                self.absences.meet(turn);
            }
            match outcome {
                Some((turn, Ok(()))) => self.schedule.add(turn),
                Some((turn, Err(refusal))) => {
                    let processes = self.processes_of(&turn);
                    line.tell(processes, &Message::Order(Order::Refuse(turn, refusal)));
                }
                None => {}
            }
            ids.push((channel, party, caller));
        }
        ids.iter().find_map(|(channel, party, caller)| {
            let call = self.sequencer.newest(channel, *party)?;
            (self.absences).lost(&call, *caller, &self.teams)
        })
    }

    /// Sends the matched batches, unless they are a burst that is still growing.
    pub(super) fn dispatch(&mut self, line: &Line) {
        let is_urgent = std::mem::take(&mut self.is_urgent);
        if is_urgent || self.schedule.hold_until(Instant::now(), 1).is_none() {
            self.flush(line);
        }
    }

    fn flush(&mut self, line: &Line) {
        while let Some((batch, grant)) = self.schedule.take() {
            // Each process keeps this order by a schedule of its own.
            self.schedule.release(grant);
            let processes = self.processes_of(&batch[0]);
            if batch[0].name.collective == Collective::Split {
                let split = self.teams.split(&batch[0]);
                let hold = |team: &Arc<Team>| (team.id, (team.clone(), processes.len()));
                self.held.extend(split.values().map(hold));
            }
            line.tell(processes, &Message::Order(Order::Run(batch)));
        }
    }

    /// Ends the group with its first cause. A later one can still stop the matched calls.
    fn end(&mut self, line: &Line, ending: Ending) {
        let ending = match &self.ending {
            None => ending,
            Some(first) if first.cancels || !ending.cancels => return,
            Some(first) => Ending::new(&first.fault.error(), true),
        };
        self.flush(line);
        let mut waiting = vec![Vec::new(); self.network.processes() as usize];
        for (name, post) in self.sequencer.take_unmatched() {
            waiting[self.network.process_of(post.token.rank) as usize].push((name, post.token));
        }
        for (process, calls) in (0..).zip(waiting) {
            line.tell(
                [process],
                &Message::Order(Order::End(ending.clone(), calls)),
            );
        }
        self.ending = Some(ending);
    }

    fn lost(&self) -> Option<Error> {
        let mut calls = self.sequencer.unmatched();
        calls.find_map(|(call, id)| self.absences.lost(&call, *id, &self.teams))
    }

    fn forget(&mut self, teams: &[u64]) {
        for team in teams {
            if let Some((_, holders)) = self.held.get_mut(team) {
                *holders -= 1;
            }
        }
        self.held.retain(|_, (_, holders)| *holders > 0);
        let forgotten = self.teams.forget_dropped(&mut self.sequencer);
        self.absences.forget(&forgotten);
    }

    fn processes_of(&self, turn: &Turn<CallId>) -> Vec<u32> {
        self.network.processes_of(turn.ranks.iter().copied())
    }
}
