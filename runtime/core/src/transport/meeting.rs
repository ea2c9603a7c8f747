//! What the processes settle while they build a group. Whatever fails in one is an error in all.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant, SystemTime};

use allfold_plan::{MAX_RANKS, Network, even_split};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::leader::Leader;
use super::line::Line;
use super::messages::{Fault, Message, encode};
use super::{LEADER, Membership, Processes, Reach};
use crate::device::backend::probe_timeout;
use crate::{Algorithm, Error, ErrorKind, Result};

/// How often a process asks process 0 for the time. The quickest answer counts.
const CLOCK_ROUNDS: usize = 16;

/// Processes that have found each other, and have yet to open their devices.
pub(crate) struct Meeting {
    membership: Membership,
    /// How many of them are on this machine, and how many of those come before this one.
    neighbours: usize,
    position: usize,
}

/// What one process brings to the group.
pub(crate) struct Offer {
    pub(crate) ranks: usize,
    pub(crate) max_slot_bytes: u64,
    pub(crate) algorithm: Algorithm,
    pub(crate) chunk_bytes: Option<usize>,
    pub(crate) is_traced: bool,
}

/// An offer on its way.
#[derive(Serialize, Deserialize)]
struct Terms {
    ranks: u32,
    max_slot_bytes: u64,
    /// The options that shape messages, in words.
    options: [String; 2],
    /// An id for its trace, if it records one.
    trace: Option<u64>,
}

/// What makes the processes' traces one run.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timebase {
    pub(crate) group: u64,
    /// How far process 0's wall clock is ahead of this one's.
    pub(crate) lag_ns: i64,
}

impl Meeting {
    /// Waits for the other processes, if there are any.
    pub(crate) fn open(reach: Reach, timeout: Duration) -> Result<Option<Self>> {
        let Some(membership) = reach.join(timeout)? else {
            return Ok(None);
        };
        let line = &membership.0;
        let hello = [env!("CARGO_PKG_VERSION"), &line.host].map(str::to_owned);
        let all = line.exchange(Ok(hello))?;
        alike(all.iter().map(|[version, _]| format!("allfold {version}")))?;
        let count = |some: &[[String; 2]]| some.iter().filter(|it| it[1] == line.host).count();
        Ok(Some(Self {
            neighbours: count(&all),
            position: count(&all[..line.here as usize]),
            membership,
        }))
    }

    /// This process's share of the machine's `cards`.
    pub(crate) fn share_of(&self, cards: &[usize]) -> Vec<usize> {
        share(cards, self.position, self.neighbours).to_vec()
    }

    /// Numbers the ranks, process by process.
    pub(crate) fn conclude(self, offer: Result<Offer>) -> Result<Processes> {
        let line = &self.membership.0;
        let fuses = offer
            .as_ref()
            .is_ok_and(|it| it.algorithm != Algorithm::Ring);
        let all = line.exchange(offer.map(Terms::new))?;
        for option in 0..all[0].options.len() {
            alike(all.iter().map(|terms| terms.options[option].clone()))?;
        }
        let mut starts = vec![0];
        for terms in &all {
            starts.push(starts[starts.len() - 1] + terms.ranks);
        }
        if starts[all.len()] > MAX_RANKS {
            return Err(Error::config(format_args!(
                "a group has 1 to {MAX_RANKS} ranks, but the {} processes have {}",
                all.len(),
                starts[all.len()]
            )));
        }
        let network = Network {
            starts: starts.into(),
            here: line.here,
            max_slot_bytes: (all.iter().map(|terms| terms.max_slot_bytes)).fold(u64::MAX, u64::min),
        };
        if line.here == LEADER {
            line.lead(Leader::new(network.clone(), fuses));
        }
        let timebase = match all.iter().find_map(|terms| terms.trace) {
            None => Timebase::default(),
            Some(group) => Timebase {
                group,
                lag_ns: line.clock_lag_ns()?,
            },
        };
        Ok(Processes {
            membership: self.membership,
            network,
            timebase,
        })
    }
}

impl Processes {
    /// Succeeds once every process has a group that is ready for calls.
    pub(crate) fn confirm(&self, outcome: Result<()>) -> Result<()> {
        self.line().exchange(outcome).map(drop)
    }
}

impl Terms {
    fn new(offer: Offer) -> Self {
        let chunks = match offer.chunk_bytes {
            Some(bytes) => format!("chunks of {bytes} bytes"),
            None => "the default chunks".to_owned(),
        };
        Self {
            ranks: offer.ranks as u32,
            max_slot_bytes: offer.max_slot_bytes,
            options: [format!("the algorithm {}", offer.algorithm), chunks],
            trace: (offer.is_traced).then(|| RandomState::new().hash_one(Instant::now())),
        }
    }
}

/// Requires what each process has to be the same.
fn alike(mut values: impl Iterator<Item = String>) -> Result<()> {
    let first = values.next().unwrap_or_default();
    match (1..).zip(values).find(|(_, value)| *value != first) {
        None => Ok(()),
        Some((process, value)) => Err(Error::config(format_args!(
            "the processes must agree, but process 0 has {first}, and process {process} has {value}"
        ))),
    }
}

/// Neighbouring cards for number `position` of `processes`, or one in turn if there are too few.
fn share(cards: &[usize], position: usize, processes: usize) -> &[usize] {
    if cards.len() < processes {
        return &cards[position % cards.len()..][..1];
    }
    let counts = even_split(cards.len(), processes);
    &cards[counts[..position].iter().sum()..][..counts[position]]
}

type Outcome<T> = std::result::Result<T, Fault>;

impl Line {
    /// Every process's value, or the first error of any.
    fn exchange<T: Serialize + DeserializeOwned>(&self, own: Result<T>) -> Result<Vec<T>> {
        let blame = |error: &Error| error.clone().context(format_args!("process {}", self.here));
        let told: Outcome<&T> = own.as_ref().map_err(|error| Fault::new(&blame(error)));
        self.say([LEADER], &told);
        if self.here == LEADER {
            let until = Instant::now() + probe_timeout(self.timeout);
            let hear = |process| {
                let heard = self.hear_from::<Outcome<T>>(process, until);
                heard.unwrap_or_else(|error| Err(Fault::new(&error)))
            };
            // Every note is read, even after an error, so that the next one is the answer.
            let all = Vec::from_iter((0..self.processes).map(hear));
            self.say(0..self.processes, &Outcome::<Vec<T>>::from_iter(all));
        }
        // Process 0 knows who is missing, so it gets the time to say so.
        let until = Instant::now() + 2 * probe_timeout(self.timeout);
        let all = self.hear_from::<Outcome<Vec<T>>>(LEADER, until);
        let all = all.and_then(|all| all.map_err(|fault| fault.error()));
        if let Some(error) = (all.as_ref().err()).filter(|it| it.kind() == ErrorKind::Timeout) {
            self.note_failure(error);
        }
        own.and(all)
    }

    /// How far process 0's wall clock is ahead. Clocks that the messages can't tell apart are equal,
    /// as those of one machine are.
    fn clock_lag_ns(&self) -> Result<i64> {
        let now_ns = || {
            SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_nanos() as i64
        };
        let until = || Instant::now() + probe_timeout(self.timeout);
        if self.here == LEADER {
            for process in (1..self.processes).flat_map(|process| [process; CLOCK_ROUNDS]) {
                self.hear_from::<bool>(process, until())?;
                self.say([process], &now_ns());
            }
            return Ok(0);
        }
        // Process 0 read its clock after the question and before the answer.
        let (mut least, mut most) = (i64::MIN, i64::MAX);
        for _ in 0..CLOCK_ROUNDS {
            let asked_ns = now_ns();
            self.say([LEADER], &true);
            let theirs_ns = self.hear_from::<i64>(LEADER, until())?;
            least = least.max(theirs_ns - now_ns());
            most = most.min(theirs_ns - asked_ns);
        }
        Ok(match (least..=most).contains(&0) {
            true => 0,
            false => least.midpoint(most),
        })
    }

    fn say(&self, processes: impl IntoIterator<Item = u32>, value: &impl Serialize) {
        self.tell(processes, &Message::Note(encode(value)));
    }

    fn hear_from<T: DeserializeOwned>(&self, process: u32, until: Instant) -> Result<T> {
        let Some(note) = self.hear(process, until)? else {
            let timeout = probe_timeout(self.timeout);
            let why = format_args!("process {process} did not build the group within {timeout:?}");
            let error = Error::new(ErrorKind::Timeout, why);
            self.note_failure(&error);
            return Err(error);
        };
        postcard::from_bytes(&note).map_err(|_| {
            let why = format_args!("process {process} left while the group was being built");
            Error::new(ErrorKind::RankLost, why)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::share;

    #[test]
    fn processes_on_one_machine_take_different_cards_while_there_are_enough() {
        let shares = |cards, processes| {
            Vec::from_iter((0..processes).map(|position| share(cards, position, processes)))
        };
        assert_eq!(shares(&[0, 1, 4, 5], 2), [[0, 1], [4, 5]]);
        assert_eq!(shares(&[0, 1, 4], 2), [&[0, 1][..], &[4]]);
        assert_eq!(shares(&[2, 3], 3), [[2], [3], [2]]);
    }
}
