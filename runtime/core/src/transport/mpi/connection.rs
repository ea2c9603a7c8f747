//! Moves what is on one group's line, over a communicator of its own.

use std::collections::VecDeque;
use std::sync::Arc;

use super::calls::{Communicator, Request};
use crate::Result;
use crate::transport::line::{Line, Outgoing};
use crate::transport::{Packet, Way};

pub(super) struct Connection {
    pub(super) line: Arc<Line>,
    communicator: Communicator,
    sending: Vec<Request<Arc<[u8]>>>,
    /// Letters in the order in which they came, with their senders.
    receiving: Vec<(u32, Request<Vec<u8>>)>,
    packets: [VecDeque<Request<Packet>>; 2],
    /// Whether every process has closed the line.
    is_over: bool,
    /// Whether MPI has failed, after which nothing is known of what it will do.
    is_broken: bool,
}

impl Connection {
    pub(super) fn new(line: Arc<Line>, communicator: Communicator) -> Self {
        Self {
            line,
            communicator,
            sending: Vec::new(),
            receiving: Vec::new(),
            packets: Default::default(),
            is_over: false,
            is_broken: false,
        }
    }

    /// Does all that can be done without waiting, and says whether there was anything.
    pub(super) fn poll(&mut self) -> bool {
        !self.is_broken
            && self.try_poll().unwrap_or_else(|error| {
                self.is_broken = true;
                self.line.break_off(&error);
                true
            })
    }

    pub(super) fn has_packets(&self) -> bool {
        self.packets.iter().any(|lane| !lane.is_empty())
    }

    pub(super) fn is_broken(&self) -> bool {
        self.is_broken
    }

    pub(super) fn is_finished(&self) -> bool {
        self.is_over && self.sending.is_empty()
    }

    pub(super) fn retire(self) {
        // After a failure, chunks may be on their way that no one will receive.
        if self.line.failure().is_none() && !self.has_packets() {
            self.communicator.free();
        }
        // A group that still exists has been taken out of the job.
        self.line.break_off(&super::calls::finalised());
    }

    fn try_poll(&mut self) -> Result<bool> {
        let Outgoing { letters, packets } = self.line.take_outgoing();
        let mut has_moved = !letters.is_empty() || !packets.is_empty();
        for packet in packets {
            let lane = &mut self.packets[packet.way as usize];
            lane.push_back(self.communicator.start(packet)?);
        }
        for (to, bytes) in letters {
            match to == self.line.here {
                true => self.line.deliver(to, &bytes),
                false => (self.sending).push(self.communicator.send_letter(to, bytes)?),
            }
        }
        for way in [Way::Receive, Way::Send] {
            let lane = &mut self.packets[way as usize];
            while let Some(oldest) = lane.front_mut()
                && oldest.test()?.is_some()
            {
                lane.pop_front();
                self.line.advance(way, 1);
                has_moved = true;
            }
        }
        for mut request in std::mem::take(&mut self.sending) {
            if request.test()?.is_none() {
                self.sending.push(request);
            }
        }
        has_moved |= self.receive_letters()?;
        self.is_over = self.line.attend();
        Ok(has_moved)
    }

    /// A long letter holds up the later ones of its sender, and no one else's.
    fn receive_letters(&mut self) -> Result<bool> {
        while let Some(letter) = self.communicator.receive_letter()? {
            self.receiving.push(letter);
        }
        let mut has_moved = false;
        for (from, mut request) in std::mem::take(&mut self.receiving) {
            let is_next = self.receiving.iter().all(|(other, _)| *other != from);
            match if is_next { request.test()? } else { None } {
                Some(bytes) => {
                    self.line.deliver(from, &bytes);
                    has_moved = true;
                }
                None => self.receiving.push((from, request)),
            }
        }
        Ok(has_moved)
    }
}
