//! Makes a group of the opened devices, and of the other processes' ranks.

use std::sync::Arc;

use allfold_plan::{Preferences, Team};

use super::opening::Opened;
use super::{Builder, LISTING};
use crate::api::handle::{Handle, Recording};
use crate::base::delays::Delays;
use crate::device::backend::{Device, probe_timeout};
use crate::device::links::{Topology, across, prove_all_alive};
use crate::device::rates;
use crate::memory::member::Member;
use crate::progress::Runtime;
use crate::record::{Destination, Recorder};
use crate::transport::{Heap, Meeting, Offer, Processes, Reach};
use crate::{DeviceInfo, Engine, Error, Group, Link, Memory, Result, Transport};

impl Builder {
    /// Opens the devices and proves the links between them. The first group of a process on a set of
    /// GPUs also measures their speed and the host's, which takes tens of milliseconds.
    ///
    /// In a job of several processes, each must build its groups in the same order, one at a time, with the
    /// same algorithm and chunk size. What fails in one process is an error in all.
    pub fn build(&self) -> Result<Group> {
        let trace = self.trace.clone().or_else(Destination::from_environment);
        let Some(meeting) = self.meet()? else {
            return self.assemble(self.open_devices(trace.is_some(), None)?, trace, None);
        };
        let own = self.open_devices(trace.is_some(), Some(&meeting));
        self.join(meeting, own, trace)
    }

    /// As [`build`](Self::build), for a group of the processes that `transport` joins. Every one of
    /// them must make this call.
    pub fn build_over(&self, transport: impl Transport) -> Result<Group> {
        let transport: Box<dyn Transport> = Box::new(transport);
        let mut builder = self.clone();
        builder.reach = Reach::Transport(Arc::new(Some(transport).into()));
        builder.build()
    }

    /// A group with one CPU rank for each process and no trace, if there are several processes.
    pub(crate) fn build_bare(&self) -> Result<Option<Group>> {
        let join = |meeting| self.join(meeting, Ok(vec![(DeviceInfo::cpu(), None)]), None);
        self.meet()?.map(join).transpose()
    }

    fn meet(&self) -> Result<Option<Meeting>> {
        // MPI's plug-ins bring in the system's C++ library. After that, a driver or a layer
        // that comes with a newer one fails to load.
        let load_drivers = || {
            let listing = LISTING.lock();
            drop((self.candidates(|_| false), listing));
        };
        self.reach.meet(self.timeout, load_drivers)
    }

    fn offer<'a>(
        &self,
        opened: &'a [Opened],
        heap: Option<&Arc<Heap>>,
        is_traced: bool,
    ) -> Offer<'a> {
        let devices = Vec::from_iter(opened.iter().map(|(_, device)| device.as_deref()));
        let prove = |device: &dyn Device, heap: &Arc<Heap>| {
            let (pages, region) = heap.allocate(across::SHARED_PROBE_BYTES)?;
            across::prove_shared(
                device,
                [pages, region.map_again()?],
                probe_timeout(self.timeout),
            )
        };
        let no_shared = |device: &Option<&dyn Device>| match (*device, heap) {
            _ if self.link == Link::Staged => Some("staged was asked for".to_owned()),
            (Some(device), Some(heap)) => {
                (device.traits().host_import.clone().err()).or_else(|| {
                    Some(format!(
                        "shared pages are refused ({})",
                        prove(device, heap).err()?
                    ))
                })
            }
            _ => None,
        };
        // A software driver's kernels are slower than the host engine on shared pages.
        let card = |device: &Option<&dyn Device>| {
            let traits = (*device)?.traits();
            let folds = match self.engine {
                Engine::Auto => !traits.on_host_cores,
                engine => engine == Engine::Device,
            };
            let is_wanted = self.link == Link::OpaqueFd
                || (self.link, self.memory, folds) == (Link::Auto, Memory::Auto, true);
            traits.export_domain.clone().ok().filter(|_| is_wanted)
        };
        Offer {
            no_shared: devices.iter().map(no_shared).collect(),
            card: card(&devices[0])
                .filter(|first| devices.iter().all(|it| card(it) == Some(*first))),
            algorithm: self.algorithm,
            chunk_bytes: self.chunk_bytes,
            devices,
            is_traced,
        }
    }

    pub(crate) fn preferences(&self) -> Preferences {
        Preferences {
            algorithm: self.algorithm.planned(),
            engine: self.engine.planned(),
            chunk_bytes: self.chunk_bytes.map(|bytes| bytes as u64),
        }
    }

    fn join(
        &self,
        meeting: Meeting,
        own: Result<Vec<Opened>>,
        trace: Option<Arc<Destination>>,
    ) -> Result<Group> {
        let offer = own
            .as_ref()
            .map(|opened| self.offer(opened, meeting.heap(), trace.is_some()));
        let processes = Arc::new(meeting.conclude(offer.map_err(Error::clone))?);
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
        let network = processes.map(|it| (it.network.clone(), it.no_shared.clone()));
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
                heap: processes.and_then(|it| it.heap()).cloned(),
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
        let recording = recorder.map(|recorder| Arc::new(Recording(recorder)));
        let handle = Handle {
            runtime: Runtime::start(
                members,
                topology,
                processes,
                self.preferences(),
                self.timeout,
                self.seed,
                0,
            )?,
            builder: self.clone(),
            recording: recording.into(),
        };
        Ok(Group::new(&Arc::new(handle), &team))
    }
}
