//! What the processes settle while they build a group. Whatever fails in one is an error in all.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_plan::{self as plan, MAX_RANKS, Network, even_split};
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::line::{Line, Membership};
use super::local::{Heap, Neighbours, machine_id};
use super::messages::{build, other_build};
use super::{Processes, Transport, cards};
use crate::device::backend::Device;
use crate::{Algorithm, Error, Link, Result};

/// Processes that have found each other, and have yet to open their devices.
pub(crate) struct Meeting {
    membership: Membership,
    /// For each process, the first on its machine.
    machines: Vec<u32>,
    distant_link: plan::Link,
}

/// What one process brings to the group.
pub(crate) struct Offer<'a> {
    /// That of each rank, or `None` for the CPU.
    pub(crate) devices: Vec<Option<&'a dyn Device>>,
    /// For each rank, why it can't reach shared pages.
    pub(crate) no_shared: Vec<Option<String>>,
    /// The UUIDs of the card that all its ranks are on, if it would trade device memory there.
    pub(crate) card: Option<[[u8; 16]; 2]>,
    pub(crate) algorithm: Algorithm,
    pub(crate) chunk_bytes: Option<usize>,
    pub(crate) is_traced: bool,
}

/// An offer on its way.
#[derive(Serialize, Deserialize)]
struct Terms {
    no_shared: Vec<Option<String>>,
    card: Option<[[u8; 16]; 2]>,
    /// The least of its devices, if it has any.
    max_slot_bytes: Option<u64>,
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

fn random() -> u64 {
    RandomState::new().hash_one((Instant::now(), std::process::id()))
}

/// Equal in the processes that can share memory.
pub(crate) fn machine_name() -> Option<String> {
    // Containers of one host can be told apart like this, and tests can make several machines.
    let label = std::env::var_os("ALLFOLD_MACHINE").unwrap_or_default();
    machine_id().map(|id| format!("{id} {}", label.display()))
}

impl Meeting {
    pub(super) fn on_this_machine(job: &Job, timeout: Duration) -> Result<Self> {
        let neighbours = Neighbours::meet(job, timeout)?;
        let mut membership = Membership::new(job.process, job.processes, None, timeout);
        membership.start(Some((neighbours, Vec::from_iter(0..job.processes))))?;
        Ok(Self {
            membership,
            machines: vec![0; job.processes as usize],
            distant_link: plan::Link::Transport,
        })
    }

    /// The processes of `transport`, of which those on one machine also meet there.
    pub(super) fn over(
        transport: Box<dyn Transport>,
        link: Link,
        timeout: Duration,
    ) -> Result<Self> {
        let (here, processes) = (transport.process() as u32, transport.processes() as u32);
        let mut membership = Membership::new(here, processes, Some(transport), timeout);
        let line = membership.line.clone();
        let all = line.exchange(Ok((build(), machine_name(), random())))?;
        if let Some((theirs, ..)) = all.iter().find(|it| it.0 != build()) {
            return Err(other_build(theirs));
        }
        let first_beside = |(process, own): (u32, &(_, Option<String>, _))| {
            let first = all.iter().position(|it| it.1.is_some() && it.1 == own.1);
            first.map_or(process, |first| first as u32)
        };
        let machines = Vec::from_iter((0..).zip(&all).map(first_beside));
        let first = machines[here as usize];
        let near = Vec::from_iter((0..processes).filter(|&it| machines[it as usize] == first));
        let job = Job {
            name: format!("{:016x}", all[first as usize].2),
            process: near.partition_point(|&other| other < here) as u32,
            processes: near.len() as u32,
        };
        let neighbours = (near.len() > 1).then(|| Neighbours::meet(&job, timeout));
        let neighbours = neighbours.transpose();
        // This is the last that neighbours hear from each other by the transport.
        line.exchange(neighbours.as_ref().map(drop).map_err(Error::clone))?;
        membership.start(neighbours?.map(|neighbours| (neighbours, near)))?;
        Ok(Self {
            membership,
            machines,
            distant_link: match link {
                Link::Mpi => plan::Link::Mpi,
                _ => plan::Link::Transport,
            },
        })
    }

    fn line(&self) -> &Line {
        &self.membership.line
    }

    /// This process's share of the machine's `cards`.
    pub(crate) fn share_of(&self, cards: &[usize]) -> Vec<usize> {
        let here = self.line().here as usize;
        let count = |some: &[u32]| some.iter().filter(|&&it| it == self.machines[here]).count();
        share(cards, count(&self.machines[..here]), count(&self.machines)).to_vec()
    }

    /// The memory that this process can lend, if it has neighbours.
    pub(crate) fn heap(&self) -> Option<&Arc<Heap>> {
        self.line().neighbours.get().map(|it| &it.heap)
    }

    /// Numbers the ranks, process by process.
    pub(crate) fn conclude(self, offer: Result<Offer<'_>>) -> Result<Processes> {
        let line = self.line();
        let all = line.exchange(offer.as_ref().map(Terms::new).map_err(Error::clone))?;
        for option in 0..all[0].options.len() {
            alike(all.iter().map(|terms| terms.options[option].clone()))?;
        }
        let mut starts = vec![0];
        for terms in &all {
            starts.push(starts[starts.len() - 1] + terms.no_shared.len() as u32);
        }
        if starts[all.len()] > MAX_RANKS {
            return Err(Error::config(format_args!(
                "a group has 1 to {MAX_RANKS} ranks, but the {} processes have {}",
                all.len(),
                starts[all.len()]
            )));
        }
        let card = |(terms, &machine): (&Terms, _)| Some((machine, terms.card?));
        let offered = Vec::from_iter(all.iter().zip(&self.machines).map(card));
        let (cards, has_timelines) = cards::prove(line, &offered, &starts, &offer?.devices)?;
        let peer = |process: usize| plan::Process {
            machine: self.machines[process],
            has_devices: all[process].max_slot_bytes.is_some(),
            card: cards[process],
        };
        let network = Network {
            starts: starts.into(),
            peers: (0..all.len()).map(peer).collect(),
            distant_link: self.distant_link,
            here: line.here,
            max_slot_bytes: (all.iter().filter_map(|it| it.max_slot_bytes))
                .fold(u64::MAX, u64::min),
        };
        let timebase = match all.iter().find_map(|terms| terms.trace) {
            None => Timebase::default(),
            Some(group) => Timebase {
                group,
                // A machine has one clock, so all its processes go by what its first has measured.
                lag_ns: line.exchange(Ok(line.clock_lag_ns()?))?
                    [self.machines[line.here as usize] as usize],
            },
        };
        Ok(Processes {
            generation: 0,
            has_timelines,
            own_ranks: network.ranks_of(network.here).collect(),
            others: (0..line.processes).filter(|&it| it != line.here).collect(),
            no_shared: all.into_iter().flat_map(|terms| terms.no_shared).collect(),
            membership: Arc::new(self.membership),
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
    fn new(offer: &Offer<'_>) -> Self {
        let chunks = match offer.chunk_bytes {
            Some(bytes) => format!("chunks of {bytes} bytes"),
            None => "the default chunks".to_owned(),
        };
        let devices = offer.devices.iter().flatten();
        Self {
            no_shared: offer.no_shared.clone(),
            card: offer.card,
            max_slot_bytes: devices.map(|it| it.traits().limits.max_slot_bytes).min(),
            options: [format!("the algorithm {}", offer.algorithm), chunks],
            trace: offer.is_traced.then(random),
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
