//! Which ranks will never make the calls that others wait for.
//!
//! Processes do not enter and leave `Group::run` together, so a rank's return counts only against
//! the calls of that same run in the others. A run is known by its place in the program, and by
//! how often a process has been there. A run that only some processes make thus disturbs no other.
//!
//! A process that has left a run may make its next call before a slower one makes the call that it
//! skipped. Those two must not meet, so each departure remembers the rank's last call before it.

use allfold_plan::{Teams, Unmatched};
use foldhash::HashMap;

use super::messages::{CallId, Place};
use crate::{Error, ErrorKind};

#[derive(Default)]
pub(super) struct Absences {
    /// The ranks that have left for good.
    gone: HashMap<u32, Departure>,
    runs: HashMap<Place, HashMap<u32, Visits>>,
    /// The number of each rank's last call.
    last_ids: HashMap<u32, u64>,
}

/// One rank's runs at one place.
#[derive(Default)]
struct Visits {
    entered: u64,
    left: u64,
    /// Its last call before the newest run.
    id_before: u64,
    last: Option<Departure>,
}

struct Departure {
    /// What became of the rank.
    fate: String,
    last_id: u64,
}

impl Absences {
    pub(super) fn enter(&mut self, place: Place, ranks: &[u32]) {
        let visits = self.runs.entry(place).or_default();
        for &rank in ranks {
            let visits = visits.entry(rank).or_default();
            visits.entered += 1;
            visits.id_before = self.last_ids.get(&rank).copied().unwrap_or(0);
        }
    }

    pub(super) fn post(&mut self, id: CallId) {
        self.last_ids.insert(id.rank, id.number);
    }

    /// Notes that `rank` has left its run at `place`, or else the group.
    pub(super) fn leave(&mut self, rank: u32, place: Option<Place>, fate: String) {
        let last_id = self.last_ids.get(&rank).copied().unwrap_or(0);
        let departure = Departure { fate, last_id };
        let Some(place) = place else {
            self.gone.entry(rank).or_insert(departure);
            return;
        };
        let visits = self.runs.get_mut(&place);
        if let Some(visits) = visits.and_then(|visits| visits.get_mut(&rank)) {
            (visits.left, visits.last) = (visits.left + 1, Some(departure));
        }
    }

    pub(super) fn forget(&mut self, teams: &[u64]) {
        self.runs.retain(|place, _| !teams.contains(&place.team));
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

    /// Whether the call `id` comes from a later part of the program than `caller`,
    /// on `team`.
    pub(super) fn is_ahead(&self, id: CallId, caller: CallId, team: u64, teams: &Teams) -> bool {
        let departure = self.departure(id.rank, caller, team, teams);
        departure.is_some_and(|departure| id.number > departure.last_id)
    }

    /// How `rank` left the group, or a run that covers `team`, in which `caller` was made and
    /// its rank still is.
    fn departure(&self, rank: u32, caller: CallId, team: u64, teams: &Teams) -> Option<&Departure> {
        let mut runs = (self.runs.iter()).filter(|(at, _)| teams.is_within(team, at.team));
        let from_run = runs.find_map(|(_, visits)| {
            let (own, other) = (visits.get(&caller.rank)?, visits.get(&rank)?);
            let is_within =
                !caller.is_outside_runs && own.left < own.entered && own.id_before < caller.number;
            (other.last.as_ref()).filter(|_| is_within && own.entered <= other.left)
        });
        from_run.or(self.gone.get(&rank))
    }
}
