//! What a group's threads leave for the thread that calls MPI, and what that leaves for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::Thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::mailbox::Mailbox;
use super::messages::{Message, encode};
use crate::device::backend::{Pages, Ticket};
use crate::{Error, Result};

/// How long the processes get to show that they are running.
const ROLL_CALL_TIME: Duration = Duration::from_secs(1);

/// How many of a lane's latest packets keep their times, for traces.
const TIMED_PACKETS: usize = 256;

/// A lane of packets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    Send,
    Receive,
}

/// One end of a chunk's journey. Two processes pair theirs up in order.
pub(crate) struct Packet {
    pub(crate) way: Way,
    pub(crate) process: u32,
    /// Pages that MPI may touch from their start for so many bytes, until the packet's ticket is
    /// reached, or for ever if it never is. An empty packet has none.
    pub(crate) contents: Option<(Arc<Pages>, u64)>,
}

/// What is yet to be given to MPI.
#[derive(Default)]
pub(super) struct Outgoing {
    pub(super) letters: Vec<(u32, Arc<[u8]>)>,
    pub(super) packets: Vec<Packet>,
}

pub(crate) struct Line {
    pub(super) here: u32,
    pub(super) processes: u32,
    /// The name of this machine.
    pub(super) host: String,
    pub(super) timeout: Duration,
    pub(super) mailbox: Mutex<Mailbox>,
    thread: Thread,
    mail: Mutex<Mail>,
    arrived: Condvar,
}

#[derive(Default)]
struct Mail {
    outgoing: Outgoing,
    lanes: [Lane; 2],
    /// The unread notes from each process.
    notes: Vec<VecDeque<Vec<u8>>>,
    /// Why the group failed.
    failure: Option<Error>,
    /// Why MPI moves nothing any more.
    breakage: Option<Error>,
}

#[derive(Default)]
struct Lane {
    reached: Ticket,
    /// The process at the other end of each later packet.
    peers: VecDeque<u32>,
    /// When `reached` and the tickets before it were reached, the latest first.
    times: VecDeque<Instant>,
}

impl Line {
    /// A line that the present thread serves.
    pub(super) fn new(here: u32, processes: u32, host: String, timeout: Duration) -> Self {
        Self {
            here,
            processes,
            host,
            timeout,
            mailbox: Mutex::default(),
            thread: std::thread::current(),
            mail: Mutex::new(Mail {
                notes: vec![VecDeque::new(); processes as usize],
                ..Mail::default()
            }),
            arrived: Condvar::new(),
        }
    }

    /// Sends `message` to each of `processes`, which may include this one. It never blocks, and
    /// each process gets its messages in order.
    pub(super) fn tell(&self, processes: impl IntoIterator<Item = u32>, message: &Message) {
        let bytes: Arc<[u8]> = encode(message).into();
        let letters = (processes.into_iter()).map(|process| (process, bytes.clone()));
        self.mail.lock().outgoing.letters.extend(letters);
        self.thread.unpark();
    }

    /// The next note from `process`, unless `until` comes first.
    pub(super) fn hear(&self, process: u32, until: Instant) -> Result<Option<Vec<u8>>> {
        self.wait_for(until, |mail| mail.notes[process as usize].pop_front())
    }

    /// Starts a packet. The tickets of one way are reached in order.
    pub(crate) fn post(&self, packet: Packet) -> Ticket {
        let mut mail = self.mail.lock();
        let lane = &mut mail.lanes[packet.way as usize];
        lane.peers.push_back(packet.process);
        let ticket = lane.reached + lane.peers.len() as Ticket;
        mail.outgoing.packets.push(packet);
        drop(mail);
        self.thread.unpark();
        ticket
    }

    /// Sleeps until `ticket` is reached or `until`, and says whether it was reached.
    pub(crate) fn wait_until(&self, way: Way, ticket: Ticket, until: Instant) -> Result<bool> {
        let reached = |mail: &mut Mail| (mail.lanes[way as usize].reached >= ticket).then_some(());
        Ok(self.wait_for(until, reached)?.is_some())
    }

    /// When `ticket` was reached, if that is still known.
    pub(crate) fn reached_at(&self, way: Way, ticket: Ticket) -> Option<Instant> {
        let lane = &self.mail.lock().lanes[way as usize];
        (lane.times.get(lane.reached.checked_sub(ticket)? as usize)).copied()
    }

    /// The processes that hold up the two lanes.
    pub(super) fn awaited(&self) -> Vec<u32> {
        let mail = self.mail.lock();
        let mut peers = Vec::from_iter(mail.lanes.iter().filter_map(|l| l.peers.front().copied()));
        peers.dedup();
        peers
    }

    /// The processes that do not answer. The group must end after this, so that its communicator
    /// is never reused while an answer is on its way.
    pub(super) fn roll_call(&self) -> Vec<u32> {
        self.tell(0..self.processes, &Message::RollCall);
        let until = Instant::now() + ROLL_CALL_TIME;
        let is_silent = |&process: &u32| matches!(self.hear(process, until), Ok(None));
        (0..self.processes).filter(is_silent).collect()
    }

    pub(super) fn note_failure(&self, error: &Error) {
        (self.mail.lock().failure).get_or_insert_with(|| error.clone());
    }

    fn wait_for<T>(
        &self,
        until: Instant,
        find: impl Fn(&mut Mail) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut mail = self.mail.lock();
        loop {
            match (find(&mut mail), &mail.breakage) {
                (Some(found), _) => return Ok(Some(found)),
                (None, Some(error)) => return Err(error.clone()),
                (None, None) if Instant::now() >= until => return Ok(None),
                (None, None) => self.arrived.wait_until(&mut mail, until),
            };
        }
    }
}

/// For the thread that calls MPI.
impl Line {
    pub(super) fn take_outgoing(&self) -> Outgoing {
        std::mem::take(&mut self.mail.lock().outgoing)
    }

    /// Says that the oldest `count` packets of `way` are complete.
    pub(super) fn advance(&self, way: Way, count: usize) {
        let mut mail = self.mail.lock();
        let lane = &mut mail.lanes[way as usize];
        lane.peers.drain(..count);
        lane.reached += count as Ticket;
        (0..count).for_each(|_| lane.times.push_front(Instant::now()));
        lane.times.truncate(TIMED_PACKETS);
        drop(mail);
        self.arrived.notify_all();
    }

    pub(super) fn add_note(&self, from: u32, note: Vec<u8>) {
        self.mail.lock().notes[from as usize].push_back(note);
        self.arrived.notify_all();
    }

    pub(super) fn failure(&self) -> Option<Error> {
        self.mail.lock().failure.clone()
    }

    /// Fails every wait, now and later.
    pub(super) fn cut(&self, error: &Error) {
        self.mail.lock().breakage.get_or_insert(error.clone());
        self.arrived.notify_all();
    }
}
