//! Makes a group of the seated devices, and of the other processes' ranks.

use std::sync::Arc;

use allfold_plan::Preferences;

use super::seats::Seat;
use super::{Builder, LISTING};
use crate::delays::Delays;
use crate::links::Topology;
use crate::member::Member;
use crate::processes::{Meeting, Offer, Processes};
use crate::record::{Destination, Recorder};
use crate::runtime::{Handle, Team};
use crate::{DeviceInfo, Error, Group, Link, Memory, Result};

impl Builder {
    /// Opens the devices and proves the links between them.
    ///
    /// Under MPI every process must build its groups in the same order, one at a time, with the
    /// same algorithm and chunk size. What fails in one process is an error in all.
    pub fn build(&self) -> Result<Group> {
        let trace = self.trace.clone().or_else(Destination::from_environment);
        let Some(meeting) = self.meet()? else {
            return self.assemble(self.seats(trace.is_some(), None)?, trace, None);
        };
        let own = self.seats(trace.is_some(), Some(&meeting));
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
        own: Result<Vec<Seat>>,
        trace: Option<Arc<Destination>>,
    ) -> Result<Group> {
        let offer = |seats: &Vec<Seat>| Offer {
            ranks: seats.len(),
            max_slot_bytes: (seats.iter().flat_map(|(_, device)| device))
                .map(|device| device.traits().limits.max_slot_bytes)
                .fold(u64::MAX, u64::min),
            algorithm: self.algorithm,
            chunk_bytes: self.chunk_bytes,
            is_traced: trace.is_some(),
        };
        let processes = Arc::new(meeting.conclude(own.as_ref().map(offer).map_err(Error::clone))?);
        // The ranks of the other processes have seats too, so that a rank's number is its index.
        let network = &processes.network;
        let (ranks, size) = (network.ranks_of(network.here), network.size());
        let mut seats = vec![(DeviceInfo::cpu(), None); size as usize];
        seats.splice(ranks.start as usize..ranks.end as usize, own?);
        let group = self.assemble(seats, trace, Some(&processes));
        processes.confirm(group.as_ref().map(drop).map_err(Error::clone))?;
        group
    }

    fn assemble(
        &self,
        seats: Vec<Seat>,
        trace: Option<Arc<Destination>>,
        processes: Option<&Arc<Processes>>,
    ) -> Result<Group> {
        let devices: Vec<_> = seats.iter().map(|(_, device)| device.clone()).collect();
        let network = processes.map(|processes| processes.network.clone());
        let topology = Topology::prove(&devices, network, self.link, self.memory, self.timeout)?;
        let recorder = trace
            .map(|trace| Recorder::start(&trace, &seats, processes.map(Arc::as_ref)))
            .transpose()?;
        let may_map = self.memory == Memory::Auto && self.link != Link::OpaqueFd;
        let member = |(rank, (info, device)): (u32, Seat)| {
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
        let members: Vec<_> = (0..).zip(seats).map(member).collect();
        let team = Arc::new(Team {
            id: Team::WHOLE,
            ranks: (0..members.len() as u32).collect(),
        });
        let preferences = Preferences {
            algorithm: self.algorithm.planned(),
            engine: self.engine.planned(),
            chunk_bytes: self.chunk_bytes.map(|bytes| bytes as u64),
        };
        let handle = Handle::start(members, topology, processes, preferences, self.clone());
        let handle =
            handle.inspect_err(|_| recorder.iter().for_each(|recorder| recorder.finish()))?;
        Ok(Group::new(&Arc::new(handle), &team))
    }
}
