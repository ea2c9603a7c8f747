//! `allfold bench bus`: how fast each card copies to and from host memory, and how near each
//! collective comes to that.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use allfold::Group;
use allfold::wgpu30::wgpu::{self, BufferUsages as Usage};
use allfold::wgpu30::{BuilderExt, RankExt};
use clap::ValueEnum;
use serde::Serialize;

use super::callers::Callers;
use super::contender;
use super::options::Options;
use super::outcome::{check_writable, finish};
use crate::base::collective::Collective;
use crate::base::element::with_element;
use crate::base::error::{Result, usage};
use crate::group::{Reports, show_ranks};
use crate::measure::case::Case;
use crate::measure::gpu::{self, Gpu};
use crate::measure::timing::{medians_us, warn_of_debug_build};
use crate::terminal::say;

/// The two directions index pairs of figures.
const DOWN: usize = 0;
const UP: usize = 1;

#[derive(Debug, Serialize)]
struct Row {
    collective: String,
    bytes: u64,
    time_us: f64,
    busbw: f64,
    /// What the busiest direction of the busiest card carried, in GB/s.
    card_bandwidth: f64,
    /// What plain copies reach there.
    copy_bandwidth: f64,
    /// Each rank's plain copies down and up, while all ranks copy.
    copies: Vec<[f64; 2]>,
    /// `None` if nothing was checked.
    wrong: Option<u64>,
    #[serde(flatten)]
    ran: Reports,
}

pub(super) fn run(options: &Options) -> Result<()> {
    if options.against.is_some() || options.calls.is_some() {
        return Err(usage!(
            "bus takes no --against or --calls; its baseline is always the copies over the bus"
        ));
    }
    let (sizes, arithmetic) = (options.sizes()?, options.arithmetic(true)?);
    let [(element_type, op)] = arithmetic[..] else {
        return Err(usage!("bus takes one type and one operation"));
    };
    check_writable(options)?;
    let group = options.group.open_several()?;
    let (ranks, root) = (group.size(), options.roots(group.size())?.start);
    let least = 8 * ranks as u64;
    if ranks < 2 || group.ranks().iter().any(|rank| rank.device().is_err()) {
        return Err(usage!("bus needs two or more ranks, all on wgpu devices"));
    } else if sizes[0] < least {
        return Err(usage!("bus needs sizes of at least {least} bytes"));
    }
    warn_of_debug_build();

    let (link, memory) = (options.group.link, options.group.memory);
    let wire = options.wire_in_title();
    say!(
        "# allfold bench bus: {op} of {element_type}, link {link}, memory {memory}{wire}; GB/s\n#"
    )?;
    show_ranks(&group)?;
    let mut rows = Vec::new();
    for bytes in sizes.into_iter().map(|bytes| bytes - bytes % least) {
        let copies = copy_rates(&group, options, bytes)?;
        say!(
            "#\n#     collective        size   time (us)    busbw     card     copy  of copy  #wrong  ran"
        )?;
        for &collective in Collective::value_variants() {
            let case = Case {
                in_place: collective != Collective::AllToAll,
                count: 0,
                wire: options.wire,
                collective,
                element_type,
                op,
                root,
                ranks,
            };
            let row = measure(&group, options, case.sized(bytes), &copies)?;
            row.show()?;
            rows.push(row);
        }
    }
    finish(options, &group, &rows, |row| row.wrong)
}

fn measure(group: &Group, options: &Options, case: Case, copies: &[[f64; 2]]) -> Result<Row> {
    let callers = Rc::new(Callers::new(group, 1, options.waiting)?);
    let mut library = with_element!(case.element_type, T => {
        contender::collectives::<T>(group, &callers, case, 1, None, options)
    })?;
    let library = &mut library[0];
    group.synchronize()?;
    let iterations = options.iterations(case.bytes(), 1);
    let time_us = (options.average).of_turns(1, iterations, |_, length| library.time(length))?[0];
    let mut wrong = None;
    for _ in 0..options.check {
        wrong = library.check()?.map(|more| more + wrong.unwrap_or(0));
    }
    let rate = |parts: usize| parts as f64 * case.part_bytes() as f64 / time_us / 1e3;
    let carried = if case.wire.is_some() { 0.5 } else { 1.0 };
    let loads = (0..case.ranks).flat_map(|rank| {
        let parts = parts_over_the_bus(case, rank);
        [DOWN, UP].map(|way| (carried * rate(parts[way]), copies[rank][way]))
    });
    let busiest = loads.max_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
    let (card_bandwidth, copy_bandwidth) = busiest.expect("there is a rank");
    Ok(Row {
        collective: case.collective.to_string(),
        bytes: case.bytes(),
        time_us,
        busbw: rate(case.parts()) * case.bus_factor(),
        card_bandwidth,
        copy_bandwidth,
        copies: copies.to_vec(),
        wrong,
        ran: library.ran(),
    })
}

/// The least that `rank` must download and upload if data passes through host memory: once each
/// part that another rank needs, and once each part that it does not have.
fn parts_over_the_bus(case: Case, rank: usize) -> [usize; 2] {
    let others = (0..case.ranks).filter(|&other| other != rank);
    let needed = others.flat_map(|other| case.output(other));
    let given = needed.filter(|part| part.rank.is_none_or(|source| source == rank));
    let taken = (case.output(rank).into_iter()).filter(|part| part.rank != Some(rank));
    let given: BTreeSet<_> = given.map(|part| part.first).collect();
    [given.len(), taken.count()]
}

/// A device, with a buffer in its own memory and one in the host's for each direction.
struct Card {
    gpu: Gpu,
    local: wgpu::Buffer,
    host: [wgpu::Buffer; 2],
}

impl Card {
    fn new(rank: &allfold::Rank, bytes: u64) -> Result<Self> {
        let both_ways = Usage::COPY_SRC | Usage::COPY_DST;
        // With resizable BAR, wgpu puts what the host only writes on the card, and a copy from
        // there would not cross the bus. What the host reads is always in its own memory.
        let source = match (rank.device()?.features()).contains(MAPS_ANY) {
            true => Usage::MAP_READ | Usage::COPY_SRC,
            false => Usage::MAP_WRITE | Usage::COPY_SRC,
        };
        Ok(Self {
            gpu: Gpu::of(rank)?,
            local: gpu::buffer(rank, "on the card", bytes, both_ways)?,
            host: [
                gpu::buffer(rank, "download", bytes, Usage::MAP_READ | Usage::COPY_DST)?,
                gpu::buffer(rank, "upload", bytes, source)?,
            ],
        })
    }
}

const MAPS_ANY: wgpu::Features = wgpu::Features::MAPPABLE_PRIMARY_BUFFERS;

/// Copies in one direction on all of `cards` at once.
fn copy(cards: &[Card], way: usize, timeout: Duration) -> Result<()> {
    for Card { gpu, local, host } in cards {
        gpu.submit(|encoder| {
            if way == UP {
                return encoder.copy_buffer_to_buffer(&host[UP], 0, local, 0, None);
            }
            let (buffer, state) = (&host[DOWN], wgpu::BufferUses::MAP_READ);
            encoder.copy_buffer_to_buffer(local, 0, buffer, 0, None);
            let to_host = wgpu::BufferTransition { buffer, state };
            encoder.transition_resources([to_host].into_iter(), std::iter::empty());
        });
    }
    cards.iter().try_for_each(|card| card.gpu.wait(timeout))
}

/// Each rank's GB/s down and up: its own rate, or its share of what all cards reach at once where
/// they slow each other.
fn copy_rates(group: &Group, options: &Options, bytes: u64) -> Result<Vec<[f64; 2]>> {
    let indices = group.ranks().iter().flat_map(|rank| rank.info().index());
    let list: Vec<_> = indices.map(|index| index.to_string()).collect();
    let builder = Group::builder().descriptor(|adapter| wgpu::DeviceDescriptor {
        label: Some("copies over the bus"),
        required_features: adapter.features() & MAPS_ANY,
        required_limits: adapter.limits(),
        ..Default::default()
    });
    let twins = builder.devices(list.join(",")).build()?;
    let cards = twins.ranks().iter().map(|rank| Card::new(rank, bytes));
    let cards = cards.collect::<Result<Vec<_>>>()?;
    let times_us = |cards| {
        let iterations = options.iterations(bytes, 1);
        medians_us(2, iterations, |way| copy(cards, way, options.group.timeout))
    };
    let alone = cards.chunks(1).map(times_us).collect::<Result<Vec<_>>>()?;
    let together = times_us(&cards)?;
    // The slowest card ends a round of all, and the rest of its delay is put down to crowding.
    let crowding = [DOWN, UP].map(|way| {
        let slowest = alone.iter().map(|us| us[way]).fold(0.0, f64::max);
        (together[way] / slowest).max(1.0)
    });
    say!("#\n# Copies of {bytes} bytes   alone: down       up   all at once: down       up")?;
    let mut rates = Vec::new();
    for (rank, us) in alone.iter().enumerate() {
        let [down, up] = [DOWN, UP].map(|way| bytes as f64 / us[way] / 1e3);
        let shared = [down / crowding[DOWN], up / crowding[UP]];
        let width = bytes.to_string().len() + 21;
        say!(
            "#  Rank {rank:>2} {down:>width$.2} {up:>8.2} {:>19.2} {:>8.2}",
            shared[DOWN],
            shared[UP]
        )?;
        rates.push(shared);
    }
    Ok(rates)
}

impl Row {
    fn show(&self) -> Result<()> {
        say!(
            "{:>16} {:>11} {:>11.1} {:>8.2} {:>8.2} {:>8.2} {:>7.0}% {:>7}  {}",
            self.collective,
            self.bytes,
            self.time_us,
            self.busbw,
            self.card_bandwidth,
            self.copy_bandwidth,
            100.0 * self.card_bandwidth / self.copy_bandwidth,
            self.wrong.map_or("N/A".to_owned(), |n| n.to_string()),
            self.ran,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_leaves_its_card_once_and_enters_each_other_once() {
        use Collective::*;
        for (collective, of_root, of_other) in [
            (AllReduce, [1, 1], [1, 1]),
            (Reduce, [0, 1], [1, 0]),
            (Broadcast, [1, 0], [0, 1]),
            (AllGather, [1, 3], [1, 3]),
            (ReduceScatter, [3, 1], [3, 1]),
            (AllToAll, [3, 3], [3, 3]),
            (Gather, [0, 3], [1, 0]),
            (Scatter, [3, 0], [0, 1]),
        ] {
            let case = Case {
                collective,
                element_type: allfold_plan::DType::F32,
                op: allfold::Op::Sum,
                root: 0,
                ranks: 4,
                count: 2,
                in_place: true,
                wire: None,
            };
            let parts = [0, 2].map(|rank| parts_over_the_bus(case, rank));
            assert_eq!(parts, [of_root, of_other], "{collective}");
        }
    }
}
