//! Routes each message by the right transport, and sorts those that arrive.

use std::collections::VecDeque;
use std::fmt::Display;

use super::local::Rings;
use super::messages::{Ending, Fault, Letter, Message};
use super::packets::{Packet, Packets, Way};
use super::{Arrival, Transport};
use crate::{Error, ErrorKind};

/// The most arrivals that one poll sorts, since it holds a lock and a peer may never pause.
const POLLED_ARRIVALS: usize = 256;

/// A letter, its sender, and its data.
pub(crate) type Delivery = (u32, Letter, Vec<u8>);

#[derive(Clone, Default)]
pub(super) struct Peer {
    /// Its number among the processes of this machine.
    pub(super) neighbour: Option<usize>,
    pub(super) notes: VecDeque<Vec<u8>>,
    pub(super) is_gone: bool,
    pub(super) has_answered: bool,
}

pub(super) struct Mail {
    here: u32,
    /// How often the group has been shrunk. Letters and packets of another generation are dropped.
    pub(super) generation: u32,
    pub(super) peers: Vec<Peer>,
    pub(super) near: Option<Rings>,
    pub(super) far: Option<Box<dyn Transport>>,
    pub(super) letters: VecDeque<Delivery>,
    pub(super) packets: Packets,
    /// The regions of other processes that have ended.
    pub(super) forgotten: Vec<(u32, u64)>,
    /// Why nothing is received any more.
    pub(super) breakage: Option<Error>,
    pub(super) arrivals: u64,
    /// How many reasons there are for the line's own thread to read the mail as it comes.
    pub(super) sleepers: usize,
}

impl Mail {
    pub(super) fn new(here: u32, processes: u32, far: Option<Box<dyn Transport>>) -> Self {
        Self {
            here,
            generation: 0,
            peers: vec![Peer::default(); processes as usize],
            near: None,
            far,
            letters: VecDeque::new(),
            packets: Packets::default(),
            forgotten: Vec::new(),
            breakage: None,
            arrivals: 0,
            sleepers: 0,
        }
    }

    /// It never blocks, and each process gets its messages in order.
    pub(super) fn send(&mut self, to: u32, data: &[u8], trailer: &[u8]) {
        let sent = match (&self.peers[to as usize], &mut self.near, &mut self.far) {
            (Peer { is_gone: true, .. }, ..) => return,
            _ if to == self.here => return self.sort(to, [data, trailer].concat()),
            (
                &Peer {
                    neighbour: Some(neighbour),
                    ..
                },
                Some(rings),
                _,
            ) => rings.send(neighbour, &[data, trailer]),
            (.., Some(far)) => far.send(to as usize, &[data, trailer]),
            _ => return,
        };
        sent.unwrap_or_else(|error| self.break_off(error));
    }

    /// Whether so many `bytes` would be on their way at once, even if this process ended next.
    pub(super) fn has_room(&mut self, to: u32, bytes: usize) -> bool {
        let ring = self.near.as_mut().zip(self.peers[to as usize].neighbour);
        ring.is_none_or(|(rings, neighbour)| rings.has_room(neighbour, bytes))
    }

    pub(super) fn say(&mut self, to: u32, message: &Message) {
        self.send(to, &[], &message.trailer(self.generation));
    }

    /// Sorts what has come from the neighbours, and from afar `with_far`. It says whether there may
    /// be more to do at once.
    pub(super) fn poll(&mut self, with_far: bool) -> bool {
        let is_backed_up = self.near.as_mut().is_some_and(Rings::flush);
        for _ in 0..POLLED_ARRIVALS {
            if self.breakage.is_some() {
                return is_backed_up;
            }
            match self.receive(with_far) {
                Ok(None) => return is_backed_up,
                Ok(Some(Arrival::Message(from, bytes))) => self.sort(from as u32, bytes),
                Ok(Some(Arrival::Departure(from))) => {
                    // A neighbour's last messages come by its ring, whoever tells of its end.
                    while self.breakage.is_none()
                        && let Some(arrival) = self.receive(false).transpose()
                    {
                        match arrival {
                            Ok(Arrival::Message(other, bytes)) => self.sort(other as u32, bytes),
                            Ok(Arrival::Departure(other)) => self.depart(other as u32),
                            Err(error) => self.break_off(error),
                        }
                    }
                    self.depart(from as u32);
                }
                Err(error) => {
                    // MPI has been finalised, so this process leaves. That is no failure of the group's.
                    if error.kind() == ErrorKind::Config {
                        let here = self.here;
                        let near = self
                            .near
                            .as_ref()
                            .map(|it| it.processes.clone())
                            .into_iter()
                            .flatten();
                        near.filter(|&it| it != here)
                            .for_each(|to| self.say(to, &Message::Closed));
                    }
                    self.break_off(error);
                }
            }
            self.arrivals += 1;
        }
        true
    }

    /// The next arrival, with the number of its process in the group.
    fn receive(&mut self, with_far: bool) -> crate::Result<Option<Arrival>> {
        if let Some(rings) = &mut self.near
            && let Some(mut arrival) = rings.receive()?
        {
            let (Arrival::Message(from, _) | Arrival::Departure(from)) = &mut arrival;
            *from = rings.processes[*from] as usize;
            return Ok(Some(arrival));
        }
        let Some(far) = self.far.as_mut().filter(|_| with_far) else {
            return Ok(None);
        };
        match far.receive()? {
            Some(Arrival::Message(from, _) | Arrival::Departure(from))
                if from >= self.peers.len() || from == self.here as usize =>
            {
                let why =
                    format_args!("the transport has heard from process {from}, which is no peer");
                Err(Error::new(ErrorKind::RankLost, why))
            }
            arrival => Ok(arrival),
        }
    }

    fn sort(&mut self, from: u32, mut data: Vec<u8>) {
        let Some((generation, message)) = Message::take(&mut data) else {
            return self.reject(from, "a message that this one can't read");
        };
        let peer = &mut self.peers[from as usize];
        match message {
            _ if peer.is_gone => {}
            Message::Note => peer.notes.push_back(data),
            Message::Forget(region) => self.forgotten.push((from, region)),
            Message::Ping => self.say(from, &Message::Pong),
            Message::Pong => peer.has_answered = true,
            Message::Closed => self.depart(from),
            _ if generation != self.generation => {}
            Message::Letter(letter) => self.letters.push_back((from, letter, data)),
            Message::Packet(loan, receipt) => {
                self.packets.arrive(
                    from,
                    Packet {
                        data,
                        loan,
                        receipt,
                    },
                );
                self.pair(from);
            }
            Message::Receipt(ticket) => {
                if !self.packets.complete(Way::Send, ticket, from) {
                    self.reject(from, "a receipt for a chunk that it was not given");
                }
            }
        }
    }

    pub(super) fn pair(&mut self, from: u32) {
        match self.packets.pair(from) {
            Ok(Some(receipt)) => self.say(from, &Message::Receipt(receipt)),
            Ok(None) => {}
            Err(what) => self.reject(from, what),
        }
    }

    fn depart(&mut self, process: u32) {
        if !std::mem::replace(&mut self.peers[process as usize].is_gone, true) {
            self.letters.push_back((process, Letter::Gone, Vec::new()));
        }
    }

    fn reject(&mut self, from: u32, what: impl Display) {
        self.break_off(super::damaged(from, what));
    }

    /// Ends the group here, because nothing that comes can be trusted any more.
    fn break_off(&mut self, error: Error) {
        if self.breakage.is_none() {
            let ending = Ending {
                fault: Fault::new(&error),
                cancels: true,
                withdrawn: Vec::new(),
            };
            (self.letters).push_back((self.here, Letter::End(ending), Vec::new()));
            self.breakage = Some(error);
        }
    }
}
