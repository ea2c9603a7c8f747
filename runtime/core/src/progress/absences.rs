//! Which ranks will never make the calls that span processes, and that others wait for.
//!
//! A rank that has panicked, or whose process has left, makes no more calls. One that has left a
//! `Group::run` ends only the calls of that same run, and processes need not make the same runs:
//!
//! - After a plain return, its process may make the call in a later run. So only the calls of its
//!   own process end, whose run could not finish otherwise.
//! - After an error, the calls of the other processes end too. Their run is taken for the same if
//!   it is as many runs after the last collective of their team.
//!
//! A process that has left a run may make its next call before a slower one makes the call that it
//! skipped. Those two must not meet, so each departure remembers the rank's last call before it.

use std::collections::VecDeque;

use allfold_plan::{Network, Teams, Unmatched};
use foldhash::HashMap;

use crate::transport::{Absence, CallId, Place};
use crate::{Error, ErrorKind};

/// How many runs a rank's failures are remembered for, if it meets no one in between.
const KEPT_DEPARTURES: usize = 16;

pub(super) struct Absences {
    network: Network,
    departures: HashMap<u32, VecDeque<Departure>>,
    /// For a team and a rank, which of its runs it was at in their last collective.
    last_meetings: HashMap<(u64, u32), u64>,
    /// The number of each rank's last call.
    last_calls: Vec<u64>,
}

struct Departure {
    absence: Absence,
    /// What became of the rank.
    fate: String,
    last_call: u64,
}

impl Absences {
    pub(super) fn new(network: Network) -> Self {
        Self {
            last_calls: vec![0; network.size() as usize],
            network,
            departures: HashMap::default(),
            last_meetings: HashMap::default(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.departures.is_empty()
    }

    /// A call that was read early is noted again when it meets its twins.
    pub(super) fn post(&mut self, id: CallId) {
        let last = &mut self.last_calls[id.rank as usize];
        *last = id.number.max(*last);
    }

    /// Notes a collective of a whole team, which shows how the processes' runs line up.
    pub(super) fn meet(&mut self, team: u64, ids: impl Iterator<Item = CallId> + Clone) {
        if ids.clone().any(|id| id.place.team != team) {
            return;
        }
        for id in ids {
            (self.last_meetings).insert((team, id.rank), id.place.run);
            // The others have come past any run that this rank left before the call.
            let is_over = |it: &Departure| {
                matches!(it.absence, Absence::SameRuns(place) if place.team == team)
                    && it.last_call < id.number
            };
            if let Some(departures) = self.departures.get_mut(&id.rank) {
                departures.retain(|it| !is_over(it));
            }
        }
    }

    pub(super) fn leave(&mut self, rank: u32, absence: Absence, fate: String) {
        let departures = self.departures.entry(rank).or_default();
        if departures.iter().any(|it| it.absence == Absence::Group) {
            return;
        }
        // A run that only its own process could miss it in has ended by now.
        departures.retain(|it| match (it.absence, absence) {
            (Absence::OwnRun(old), Absence::OwnRun(new) | Absence::SameRuns(new)) => {
                old.team != new.team
            }
            _ => true,
        });
        if departures.len() == KEPT_DEPARTURES {
            departures.pop_front();
        }
        departures.push_back(Departure {
            absence,
            fate,
            last_call: self.last_calls[rank as usize],
        });
    }

    pub(super) fn forget(&mut self, teams: &[u64]) {
        (self.last_meetings).retain(|(team, _), _| !teams.contains(team));
    }

    /// The error for `call`, whose id is `caller`, if it can never be matched.
    pub(super) fn lost(&self, call: &Unmatched, caller: CallId, teams: &Teams) -> Option<Error> {
        let lost = |&rank: &u32| {
            let departure = self.departure(rank, caller, call.team, teams)?;
            Some(call.lost(rank, &departure.fate))
        };
        let message = call.missing.iter().find_map(lost)?;
        Some(Error::new(ErrorKind::RankLost, message))
    }

    /// Whether the call `id` comes from a later part of the program than `caller`, on `team`.
    pub(super) fn is_ahead(&self, id: CallId, caller: CallId, team: u64, teams: &Teams) -> bool {
        let departure = self.departure(id.rank, caller, team, teams);
        departure.is_some_and(|departure| id.number > departure.last_call)
    }

    /// How `rank` left the group, or the run of `caller` if that covers `team`.
    fn departure(&self, rank: u32, caller: CallId, team: u64, teams: &Teams) -> Option<&Departure> {
        let is_local = self.network.process_of(rank) == self.network.process_of(caller.rank);
        let since_meeting = |place: Place, rank| {
            let last = self.last_meetings.get(&(place.team, rank));
            (
                place.team,
                place.run.wrapping_sub(last.copied().unwrap_or(0)),
            )
        };
        let covers = || caller.is_in_run && teams.is_within(team, caller.place.team);
        let is_missed = |departure: &&Departure| match departure.absence {
            Absence::Group => true,
            Absence::OwnRun(place) | Absence::SameRuns(place) if is_local => {
                place == caller.place && covers()
            }
            Absence::OwnRun(_) => false,
            Absence::SameRuns(place) => {
                since_meeting(place, rank) == since_meeting(caller.place, caller.rank) && covers()
            }
        };
        self.departures.get(&rank)?.iter().find(is_missed)
    }
}
