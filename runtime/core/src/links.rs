//! Finds the links between ranks, and proves each with a data pattern before it is used.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_plan::{self as plan, Direction, Machine, Node, SlotKind};

use crate::backend::{
    Block, Command, Device, Gate, Pages, Role, Span, probe_timeout, queue_timeout, transfer,
};
use crate::{Error, Link, Memory, Result, host};

const PROBE_BYTES: u64 = 4096;

/// The best link between two ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkInfo {
    link: Link,
    reason: String,
}

impl LinkInfo {
    /// The link. Data that the host engine folds passes through host memory even where this is
    /// [`Link::OpaqueFd`]; a call's [`Report`](crate::Report) says what it used.
    pub fn link(&self) -> Link {
        self.link
    }

    /// Why the pair has this link and no better one.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

/// The proven links of a group.
pub(crate) struct Topology {
    pub(crate) machine: Machine,
    pub(crate) forced: Link,
    /// For each rank, why it reaches no host pages, and why it is in no clique.
    no_pages: Vec<Option<String>>,
    no_clique: Vec<Option<String>>,
}

type Devices<'a> = [Option<&'a dyn Device>];

impl Topology {
    pub(crate) fn prove(
        devices: &Devices<'_>,
        link: Link,
        memory: Memory,
        timeout: Duration,
    ) -> Result<Self> {
        if link == Link::Peer {
            return Err(Error::config(
                "the link peer needs CUDA devices, and this group has none",
            ));
        }
        let timeout = probe_timeout(timeout);
        let no_pages = match link {
            Link::Staged => vec![Some("staged was asked for".to_owned()); devices.len()],
            _ => prove_pages(devices, timeout)?,
        };
        let cliques = match (link, memory) {
            (Link::OpaqueFd, _) | (Link::Auto, Memory::Auto) => prove_cliques(devices, timeout),
            _ => vec![Err("memory is treated as discrete".to_owned()); devices.len()],
        };
        share_timelines(devices, &cliques, timeout);
        let mut nodes = Vec::new();
        for (rank, device) in devices.iter().enumerate() {
            if let Some(device) = device {
                // A probe may have failed for want of its device, and no other link cures that.
                let alive = device
                    .submit(&[])
                    .and_then(|ticket| device.wait(ticket, timeout));
                alive.map_err(|error| error.context(format_args!("rank {rank}")))?;
            }
            if let (Some(device), Some(_)) = (device, &no_pages[rank]) {
                let blame =
                    |error: Error| error.context(format_args!("rank {rank} can't stage data"));
                prove_staging(*device, timeout).map_err(blame)?;
            }
            nodes.push(Node {
                device: device.map(|device| device.traits().limits),
                reaches_pages: no_pages[rank].is_none(),
                clique: cliques[rank].clone().ok(),
            });
        }
        let topology = Self {
            machine: Machine {
                nodes,
                exported_only: link == Link::OpaqueFd,
                host_threads: host::threads() as u32,
            },
            forced: link,
            no_pages,
            no_clique: cliques.into_iter().map(Result::err).collect(),
        };
        topology.check_forced()?;
        Ok(topology)
    }

    pub(crate) fn link(&self, a: u32, b: u32) -> LinkInfo {
        let link = self.machine.link(a, b);
        let reason = match link {
            _ if self.forced != Link::Auto => "asked for".to_owned(),
            plan::Link::OpaqueFd => "same device and driver".to_owned(),
            plan::Link::HostImport => {
                format!(
                    "both reach host pages; no opaque-fd, as {}",
                    self.lack(Link::OpaqueFd, a, b)
                )
            }
            plan::Link::Staged => {
                format!("no host-import, as {}", self.lack(Link::HostImport, a, b))
            }
        };
        let link = Link::from_plan(link);
        LinkInfo { link, reason }
    }

    /// Why a pair does not have `link`.
    fn lack(&self, link: Link, a: u32, b: u32) -> String {
        let reasons = if link == Link::HostImport {
            &self.no_pages
        } else {
            &self.no_clique
        };
        let of = |rank: u32| {
            Some(format!(
                "on rank {rank} {}",
                reasons[rank as usize].as_ref()?
            ))
        };
        of(a)
            .or_else(|| of(b))
            .unwrap_or_else(|| "their devices or drivers differ".to_owned())
    }

    /// Links are equivalences, so every pair has one when rank 0 has it with everyone.
    fn check_forced(&self) -> Result<()> {
        let (link, ranks) = (self.forced, self.machine.nodes.len() as u32);
        let lacks = |&rank: &u32| Link::from_plan(self.machine.link(0, rank)) != link;
        match (1..ranks).find(lacks).filter(|_| link != Link::Auto) {
            None => Ok(()),
            Some(rank) => Err(Error::config(format_args!(
                "ranks 0 and {rank} have no {link} link: {}",
                self.lack(link, 0, rank)
            ))),
        }
    }
}

/// Bytes that differ with their position and with `seed`, and are never all zero.
fn pattern(seed: usize) -> Vec<u8> {
    let word = |index: u32| {
        (index + 1)
            .wrapping_mul(0x9e37_79b9)
            .wrapping_add(seed as u32)
    };
    (0..PROBE_BYTES as u32 / 4)
        .flat_map(|index| word(index).to_le_bytes())
        .collect()
}

fn write(device: &dyn Device, block: &Block, seed: usize, timeout: Duration) -> Result<()> {
    transfer::write(device, Span::start(block), &pattern(seed), timeout)?;
    device.wait(device.last_ticket()?, timeout)
}

fn expect(device: &dyn Device, block: &Block, seed: usize, timeout: Duration) -> Result<()> {
    let mut found = vec![0; PROBE_BYTES as usize];
    transfer::read(device, Span::start(block), &mut found, timeout)?;
    arrived(found == pattern(seed))
}

fn arrived(intact: bool) -> Result<()> {
    let lost = || Error::device("a test pattern did not arrive intact");
    intact.then_some(()).ok_or_else(lost)
}

fn prove_staging(device: &dyn Device, timeout: Duration) -> Result<()> {
    let block = device.allocate(PROBE_BYTES, Role::Slot(SlotKind::Scratch))?;
    write(device, &block, 0, timeout)?;
    expect(device, &block, 0, timeout)
}

/// Takes the pattern in `slot` up on one copy queue, and another down on the other.
fn prove_copy_queues(
    device: &dyn Device,
    slot: &Block,
    seed: usize,
    timeout: Duration,
) -> Result<()> {
    let Some(queues) = device.copy_queues() else {
        return Ok(());
    };
    let buffer = device.allocate(PROBE_BYTES, Role::User)?;
    let copy = |direction, from, to| {
        let (from, to, bytes) = (Span::start(from), Span::start(to), PROBE_BYTES);
        let gates = [Gate::Main(device.submit(&[])?)];
        let ticket = queues.submit(direction, &gates, &[Command::Copy { from, to, bytes }])?;
        let is_done = queues.wait_until(direction, ticket, Instant::now() + timeout)?;
        is_done.then_some(()).ok_or_else(|| queue_timeout(timeout))
    };
    copy(Direction::Upload, slot, &buffer)?;
    expect(device, &buffer, seed, timeout)?;
    write(device, &buffer, !seed, timeout)?;
    copy(Direction::Download, &buffer, slot)?;
    expect(device, slot, !seed, timeout)
}

/// Imports the same pages into every device at once, as the arena will. A driver may refuse pages
/// that another rank on its card already has.
#[expect(unsafe_code, reason = "reads and writes the imported pages")]
fn prove_pages(devices: &Devices<'_>, timeout: Duration) -> Result<Vec<Option<String>>> {
    let pages = Arc::new(Pages::new(PROBE_BYTES)?);
    let mut imports = Vec::new();
    let mut prove = |rank: usize, device: &dyn Device| {
        let block = device.import_pages(&pages, PROBE_BYTES, Role::Slot(SlotKind::Pages))?;
        imports.push(block.clone());
        let (inward, outward) = (2 * rank, 2 * rank + 1);
        let mut data = pattern(inward);
        // SAFETY: the pages are this long and no one else's, and each device's work is waited for.
        unsafe { host::copy(data.as_ptr(), pages.data(), data.len()) };
        expect(device, &block, inward, timeout)?;
        write(device, &block, outward, timeout)?;
        device.wait(device.submit(&[Command::Publish(&block)])?, timeout)?;
        // SAFETY: as above.
        unsafe { host::copy(pages.data(), data.as_mut_ptr(), data.len()) };
        arrived(data == pattern(outward))?;
        prove_copy_queues(device, &block, outward, timeout)
    };
    let mut lack = |(rank, device): (usize, &Option<&dyn Device>)| {
        let proven = (*device)?.traits().host_import.clone().and_then(|()| {
            prove(rank, device.expect("checked above"))
                .map_err(|error| failure(rank, Link::HostImport, &error))
        });
        proven.err()
    };
    Ok(devices.iter().enumerate().map(&mut lack).collect())
}

/// Gives each rank the number of the first rank with its UUIDs, if memory passes both ways.
fn prove_cliques(devices: &Devices<'_>, timeout: Duration) -> Vec<Result<u32, String>> {
    let domain = |rank: usize| match devices[rank] {
        Some(device) => Ok((device, device.traits().export_domain.clone()?)),
        None => Err("there is no GPU".to_owned()),
    };
    let carry = |from: &dyn Device, to: &dyn Device, seed| {
        let exported = from.allocate(PROBE_BYTES, Role::Slot(SlotKind::Exported))?;
        let imported = to.import(from.export(&exported)?)?;
        write(from, &exported, seed, timeout)?;
        expect(to, &imported, seed, timeout)?;
        prove_copy_queues(to, &imported, seed, timeout)
    };
    let clique = |rank: usize| {
        let (device, ids) = domain(rank)?;
        let mut earlier = (0..rank).filter_map(|other| Some((other, domain(other).ok()?)));
        let Some((first, (leader, _))) = earlier.find(|(_, (_, other_ids))| *other_ids == ids)
        else {
            return Ok(rank as u32);
        };
        let proven =
            carry(leader, device, 2 * rank).and_then(|()| carry(device, leader, 2 * rank + 1));
        proven
            .map(|()| first as u32)
            .map_err(|error| failure(rank, Link::OpaqueFd, &error))
    };
    (0..devices.len()).map(clique).collect()
}

/// Lets the copy queues of each clique wait for each other on the device. Where that fails, the
/// host relays.
fn share_timelines(devices: &Devices<'_>, cliques: &[Result<u32, String>], timeout: Duration) {
    let members = || {
        (0..)
            .zip(devices.iter().zip(cliques))
            .filter_map(|(rank, (device, clique))| {
                Some((rank, (*device)?.copy_queues()?, clique.as_ref().ok()?))
            })
    };
    for (rank, from, clique) in members() {
        let mut peers = members().filter(|&(other, _, its)| other != rank && its == clique);
        let shared = peers.try_for_each(|(_, to, _)| match from.export_timelines(timeout)? {
            Some(export) => to.import_timelines(rank, export),
            None => Ok(()),
        });
        if let Err(error) = shared {
            tracing::warn!(
                "rank {rank} offers exported timelines, but their probe failed: {error}"
            );
        }
    }
}

fn failure(rank: usize, link: Link, error: &Error) -> String {
    tracing::warn!("rank {rank} offers {link}, but its probe failed: {error}");
    format!("its probe failed ({error})")
}
