//! How soon each card answers a submit, and how fast it copies.

use std::time::{Duration, Instant};

use allfold_plan::{BIND_ALIGNMENT, Card, Hardware, Host, SlotKind};

use crate::Result;
use crate::device::backend::{Block, Command, Device, Role, Span, queue_timeout};

/// A queue that takes longer for one round has the user's work on it.
const DEADLINE: Duration = Duration::from_millis(100);

/// Likewise one that never answers sooner than this.
const LONGEST_ROUND_TRIP: Duration = Duration::from_millis(2);

/// Rounds of one kind go on while they get faster, as a card that was idle raises its clocks and
/// widens its link. None starts after this time.
const PATIENCE: Duration = Duration::from_millis(20);

/// How long a round of copies should take: many round trips.
const ROUND_NS: f64 = 500_000.0;

const BLOCK_BYTES: u64 = 4 << 20;

/// The bounds of a round's bytes. It copies a block several times if it must.
const LEAST_BYTES: u64 = 256 << 10;
const MOST_BYTES: u64 = 32 * BLOCK_BYTES;

/// One lane of PCIe 1.0.
const SLOWEST_BUS_BYTES_PER_NS: f64 = 0.2;

/// A card's own memory is at least this many times as fast as its bus, unless its clock is down.
const LEAST_COPY_OVER_BUS: f64 = 4.0;

/// A copy that a card repeats.
struct Route<'a> {
    device: &'a dyn Device,
    from: Block,
    to: Block,
    block_bytes: u64,
}

impl<'a> Route<'a> {
    /// From the device's memory into memory of `kind`.
    fn new(device: &'a dyn Device, kind: SlotKind, bytes: u64) -> Result<Self> {
        let block_bytes = bytes.min(device.traits().limits.max_slot_bytes);
        Ok(Self {
            from: device.allocate(block_bytes, Role::Slot(SlotKind::Scratch))?,
            to: device.allocate(block_bytes, Role::Slot(kind))?,
            device,
            block_bytes,
        })
    }

    fn copies(&self, bytes: u64) -> Vec<Command<'_>> {
        let copy = |start: u64| Command::Copy {
            from: Span::start(&self.from),
            to: Span::start(&self.to),
            bytes: self.block_bytes.min(bytes - start),
        };
        let starts = (0..bytes).step_by(self.block_bytes as usize);
        starts.map(copy).collect()
    }
}

/// `host` with the cards of `devices`, which are all different.
pub(super) fn measure(host: Host, devices: &[&dyn Device]) -> Result<Hardware> {
    let (mut cards, mut real) = (Vec::new(), Vec::new());
    for &device in devices {
        let mut card = latencies(device)?;
        if device.traits().on_host_cores {
            card = card.in_software(&host);
        } else {
            let alone = [(device, card.round_trip_ns)];
            let bus = rates(&alone, SlotKind::Download)?[0].max(SLOWEST_BUS_BYTES_PER_NS);
            let least_copy = match device.traits().unified {
                true => bus,
                false => LEAST_COPY_OVER_BUS * bus,
            };
            card = card.copying(rates(&alone, SlotKind::Scratch)?[0].max(least_copy));
            card.bus_bytes_per_ns = bus;
            real.extend(alone);
        }
        cards.push(Some(card));
    }
    let hardware = Hardware::new(host, cards);
    // A software driver among them would set the pace of any collective.
    match real.len() > 1 && real.len() == devices.len() {
        true => Ok(hardware.crowded(&rates(&real, SlotKind::Download)?)),
        false => Ok(hardware),
    }
}

fn latencies(device: &dyn Device) -> Result<Card> {
    let routes = [Route::new(device, SlotKind::Download, BIND_ALIGNMENT)?];
    let (submit_ns, round_trip_ns) = fastest(|| {
        let times = race(&routes, &[BIND_ALIGNMENT])?[0];
        Ok((times, 1.0 / times.1))
    })?;
    if round_trip_ns > LONGEST_ROUND_TRIP.as_nanos() as f64 {
        return Err(queue_timeout(LONGEST_ROUND_TRIP));
    }
    Ok(Card {
        submit_ns,
        round_trip_ns,
        ..Card::TYPICAL
    })
}

/// The bytes that each device copies into memory of `kind` in a nanosecond, while all do. Each comes
/// with the nanoseconds of its round trip.
fn rates(devices: &[(&dyn Device, f64)], kind: SlotKind) -> Result<Vec<f64>> {
    let routes = devices.iter().map(|it| Route::new(it.0, kind, BLOCK_BYTES));
    let routes = routes.collect::<Result<Vec<_>>>()?;
    let mut sizes = vec![LEAST_BYTES; routes.len()];
    fastest(|| {
        let (times, mut rates) = (race(&routes, &sizes)?, Vec::new());
        for (at, (_, total_ns)) in times.into_iter().enumerate() {
            // A round that is mostly latency says only that the next must be longer.
            let copying_ns = (total_ns - devices[at].1).max(total_ns / 2.0);
            rates.push(sizes[at] as f64 / copying_ns);
            let bytes = ((rates[at] * ROUND_NS) as u64).clamp(LEAST_BYTES, MOST_BYTES);
            sizes[at] = bytes.next_multiple_of(BIND_ALIGNMENT);
        }
        let together = rates.iter().sum();
        Ok((rates, together))
    })
}

/// Repeats `round`, which gives figures and a speed, until four in a row have gained little. The
/// first one does not count, since drivers set things up in it.
fn fastest<T>(mut round: impl FnMut() -> Result<(T, f64)>) -> Result<T> {
    round()?;
    let (start, mut best, mut idle_rounds) = (Instant::now(), round()?, 0);
    while idle_rounds < 4 && start.elapsed() < PATIENCE {
        let next = round()?;
        idle_rounds = if next.1 > 1.1 * best.1 {
            0
        } else {
            idle_rounds + 1
        };
        if next.1 > best.1 {
            best = next;
        }
    }
    Ok(best.0)
}

/// Copies `sizes` over `routes` at once. For each it gives the nanoseconds of its submit, and those
/// from the start of that until its end was seen.
fn race(routes: &[Route<'_>], sizes: &[u64]) -> Result<Vec<(f64, f64)>> {
    let since = |start: Instant| start.elapsed().as_nanos().max(1) as f64;
    let (mut times, mut running) = (Vec::new(), Vec::new());
    for (at, (route, &bytes)) in routes.iter().zip(sizes).enumerate() {
        let (commands, start) = (route.copies(bytes), Instant::now());
        running.push((at, start, route.device.submit(&commands)?));
        times.push((since(start), 0.0));
    }
    // The queues take turns, since sleeping on one would hide the end of another.
    while let Some((at, start, ticket)) = running.pop() {
        if routes[at].device.reached(ticket)? {
            times[at].1 = since(start);
        } else if start.elapsed() > DEADLINE {
            return Err(queue_timeout(DEADLINE));
        } else {
            running.insert(0, (at, start, ticket));
            std::thread::yield_now();
        }
    }
    Ok(times)
}
