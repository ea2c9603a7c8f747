//! The two lanes on which chunks leave and enter a process.
//!
//! Two processes pair their sends and receives up in order. A send is complete when its receipt has
//! come, or at once if it asks for none. This only keeps the books: the line moves the messages.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use super::messages::Loan;
use crate::device::backend::{Pages, Ticket};

/// How many of a lane's latest packets keep their times, for traces.
const TIMED_PACKETS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    Send,
    Receive,
}

/// What a receive is for.
pub(crate) enum Target {
    Nothing,
    /// Pages that may be written from their start, and the lengths that the chunk may have.
    Pages(Arc<Pages>, RangeInclusive<u64>),
    Loan,
}

/// A chunk that has come.
pub(super) struct Packet {
    pub(super) data: Vec<u8>,
    pub(super) loan: Option<Loan>,
    pub(super) receipt: Option<Ticket>,
}

#[derive(Default)]
pub(super) struct Packets {
    lanes: [Lane; 2],
    peers: HashMap<u32, Peer>,
    /// By the tickets of their receives, with their receipts.
    pub(super) loans: HashMap<Ticket, (Loan, Ticket)>,
}

/// One of the two queues is always empty.
#[derive(Default)]
struct Peer {
    posted: VecDeque<(Ticket, Target)>,
    arrived: VecDeque<Packet>,
}

#[derive(Default)]
struct Lane {
    reached: Ticket,
    /// For each later packet, the process that it waits for, unless it is complete.
    open: VecDeque<Option<u32>>,
    /// When `reached` and the tickets before it were reached, the latest first.
    times: VecDeque<Instant>,
}

impl Packets {
    /// The ticket of a new packet to or from `process`.
    pub(super) fn open(&mut self, way: Way, process: u32) -> Ticket {
        let lane = &mut self.lanes[way as usize];
        lane.open.push_back(Some(process));
        lane.reached + lane.open.len() as Ticket
    }

    /// Completes a packet, and says whether it was one that waited for `process`.
    pub(super) fn complete(&mut self, way: Way, ticket: Ticket, process: u32) -> bool {
        let lane = &mut self.lanes[way as usize];
        let position = ticket.checked_sub(lane.reached + 1);
        let open = position.and_then(|it| lane.open.get_mut(usize::try_from(it).ok()?));
        let was_open = open.is_some_and(|open| open.take_if(|it| *it == process).is_some());
        while lane.open.pop_front_if(|it| it.is_none()).is_some() {
            lane.reached += 1;
            lane.times.truncate(TIMED_PACKETS - 1);
            lane.times.push_front(Instant::now());
        }
        was_open
    }

    pub(super) fn post(&mut self, from: u32, target: Target) -> Ticket {
        let ticket = self.open(Way::Receive, from);
        (self.peers.entry(from).or_default().posted).push_back((ticket, target));
        ticket
    }

    pub(super) fn arrive(&mut self, from: u32, packet: Packet) {
        self.peers
            .entry(from)
            .or_default()
            .arrived
            .push_back(packet);
    }

    /// Completes a receive that has met its packet, and gives the receipt that is due now, if any.
    #[expect(unsafe_code, reason = "writes a slot")]
    pub(super) fn pair(&mut self, from: u32) -> Result<Option<Ticket>, &'static str> {
        let peer = self.peers.entry(from).or_default();
        let Some(packet) = peer.arrived.pop_front_if(|_| !peer.posted.is_empty()) else {
            return Ok(None);
        };
        let (ticket, target) = peer.posted.pop_front().expect("it is not empty");
        let (data, bytes) = (packet.data.as_ptr(), packet.data.len());
        let receipt = match (target, packet.loan, packet.receipt) {
            (Target::Nothing, None, receipt) if bytes == 0 => receipt,
            (Target::Pages(pages, lengths), None, receipt) if lengths.contains(&(bytes as u64)) => {
                assert!(bytes as u64 <= pages.bytes(), "a packet leaves its pages");
                // SAFETY: it fits, and the plan keeps other lanes off the pages until the ticket.
                unsafe { pages.data().copy_from_nonoverlapping(data, bytes) };
                receipt
            }
            (Target::Loan, Some(loan), Some(receipt)) => {
                self.loans.insert(ticket, (loan, receipt));
                None
            }
            _ => return Err("a chunk of another kind or length than this process expects"),
        };
        self.complete(Way::Receive, ticket, from);
        Ok(receipt)
    }

    /// The process that keeps `ticket` from being reached, if any.
    pub(super) fn awaited(&self, way: Way, ticket: Ticket) -> Option<u32> {
        let lane = &self.lanes[way as usize];
        *lane.open.front().filter(|_| lane.reached < ticket)?
    }

    pub(super) fn awaits(&self, process: u32) -> bool {
        (self.lanes.iter()).any(|lane| lane.open.contains(&Some(process)))
    }

    /// When `ticket` was reached, if that is still known.
    pub(super) fn reached_at(&self, way: Way, ticket: Ticket) -> Option<Instant> {
        let lane = &self.lanes[way as usize];
        (lane.times.get(lane.reached.checked_sub(ticket)? as usize)).copied()
    }
}
