//! Makes a group of the opened devices, and of the other processes' ranks.

use std::sync::Arc;

use allfold_plan::{Preferences, Team};

use super::opening::Opened;
use super::{Builder, LISTING};
use crate::api::handle::Handle;
use crate::base::delays::Delays;
use crate::device::backend::probe_timeout;
use crate::device::links::{Topology, prove_all_alive};
use crate::device::rates;
use crate::memory::member::Member;
use crate::progress::Runtime;
use crate::record::{Destination, Recorder};
use crate::transport::{Meeting, Offer, Processes};
use crate::{DeviceInfo, Error, Group, Link, Memory, Result};

impl Builder {
    /// Opens the devices and proves the links between them. The first group of a process on a set of
    /// GPUs also measures their speed and the host's, which takes tens of milliseconds.
    ///
    /// Under MPI every process must build its groups in the same order, one at a time, with the
    /// same algorithm and chunk size. What fails in one process is an error in all.
    pub fn build(&self) -> Result<Group> {
        let trace = self.trace.clone().or_else(Destination::from_environment);
        let Some(meeting) = self.meet()? else {
            return self.assemble(self.open_devices(trace.is_some(), None)?, trace, None);
        };
        let own = self.open_devices(trace.is_some(), Some(&meeting));
        self.join(meeting, own, trace)
    }

    /// A group with one CPU rank for each process and no trace, if there are several processes.
    pub(crate) fn build_bare(&self) -> Result<Option<Group>> {
        let join = |meeting| self.join(meeting, Ok(vec![(DeviceInfo::cpu(), None)]), None);
        self.meet()?.map(join).transpose()
    }

    fn meet(&self) -> Result<Option<Meeting>> {
        if !self.reach.may_span() {
            return Ok(None);
        }
        // MPI's plug-ins bring in the system's C++ library. After that, a driver or a layer
        // that comes with a newer one fails to load.
        let listing = LISTING.lock();
        drop((self.candidates(|_| false), listing));
        Meeting::open(self.reach, self.timeout)
    }

    fn join(
        &self,
        meeting: Meeting,
        own: Result<Vec<Opened>>,
        trace: Option<Arc<Destination>>,
    ) -> Result<Group> {
        let offer = |opened: &Vec<Opened>| Offer {
            ranks: opened.len(),
            max_slot_bytes: (opened.iter().flat_map(|(_, device)| device))
                .map(|device| device.traits().limits.max_slot_bytes)
                .fold(u64::MAX, u64::min),
            algorithm: self.algorithm,
            chunk_bytes: self.chunk_bytes,
            is_traced: trace.is_some(),
        };
        let processes = Arc::new(meeting.conclude(own.as_ref().map(offer).map_err(Error::clone))?);
        // The ranks of the other processes have entries too, so that a rank's number is its index.
        let network = &processes.network;
        let (ranks, size) = (network.ranks_of(network.here), network.size());
        let mut opened = vec![(DeviceInfo::cpu(), None); size as usize];
        opened.splice(ranks.start as usize..ranks.end as usize, own?);
        let group = self.assemble(opened, trace, Some(&processes));
        processes.confirm(group.as_ref().map(drop).map_err(Error::clone))?;
        group
    }

    fn assemble(
        &self,
        opened: Vec<Opened>,
        trace: Option<Arc<Destination>>,
        processes: Option<&Arc<Processes>>,
    ) -> Result<Group> {
        let devices: Vec<_> = opened.iter().map(|(_, device)| device.clone()).collect();
        let network = processes.map(|processes| processes.network.clone());
        let (hardware, timeout) = (rates::typical(&opened), self.timeout);
        let mut topology =
            Topology::prove(&devices, hardware, network, self.link, self.memory, timeout)?;
        // Only plans between the ranks of one process go by the rates.
        let measures = self.measures && topology.own_ranks().len() > 1;
        if measures && rates::measure(&mut topology.machine.hardware, &opened).is_err() {
            prove_all_alive(&devices, probe_timeout(timeout))?;
        }
        let recorder = trace
            .map(|trace| Recorder::start(&trace, &opened, processes.map(Arc::as_ref)))
            .transpose()?;
        let may_map = self.memory == Memory::Auto && self.link != Link::OpaqueFd;
        let member = |(rank, (info, device)): (u32, Opened)| {
            let traits = device.as_ref().map(|device| device.traits());
            let gains = traits.is_some_and(|traits| traits.unified && !traits.walks_imports);
            Arc::new(Member {
                maps_buffers: may_map
                    && gains
                    && topology.machine.nodes[rank as usize].reaches_pages,
                timeout: self.timeout,
                delays: self.seed.map(|seed| Delays::new(seed, rank)),
                recorder: recorder.clone(),
                claims: Default::default(),
                unreported: Default::default(),
                rank,
                info,
                device,
            })
        };
        let members: Vec<_> = (0..).zip(opened).map(member).collect();
        let team = Arc::new(Team {
            id: Team::WHOLE,
            ranks: (0..members.len() as u32).collect(),
        });
        let preferences = Preferences {
            algorithm: self.algorithm.planned(),
            engine: self.engine.planned(),
            chunk_bytes: self.chunk_bytes.map(|bytes| bytes as u64),
        };
        let runtime = Runtime::start(
            members,
            topology,
            processes,
            preferences,
            self.timeout,
            self.seed,
        );
        let handle = Handle {
            runtime: runtime.inspect_err(|_| recorder.iter().for_each(|it| it.finish()))?,
            builder: self.clone(),
        };
        Ok(Group::new(&Arc::new(handle), &team))
    }
}
