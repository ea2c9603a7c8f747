//! One group's messages, over a communicator of its own.
//!
//! The communicator outlasts its group, until every process has closed it. Meanwhile a process that
//! exits after a failure uses it to tell a stopped peer from one that is still working: the thread in
//! [`super`] answers whatever the rest of its process does, such as saving a checkpoint.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::calls::{Communicator, Request, TURN, finalised};
use crate::transport::{Arrival, Transport};
use crate::{Error, Result};

/// The pause between an answer and the next question.
const PING_PERIOD: Duration = Duration::from_millis(100);
/// A process is silent after the group's timeout, within these bounds.
const SHORTEST_SILENCE: Duration = Duration::from_secs(5);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

/// The last byte of a message says what it is.
const DATA: u8 = 0;
const CLOSED: u8 = 1;
const PING: u8 = 2;
const WORKING: u8 = 3;
const EXITING: u8 = 4;
const LAST: u8 = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Condition {
    /// Its program goes on, or may.
    Working,
    /// It only waits for the others.
    Exiting,
    Silent,
}

#[derive(Clone, Default)]
struct Peer {
    has_closed: bool,
    /// It has seen all close, and sends nothing more, not even an answer.
    has_finished: bool,
    /// When it was last asked whether it runs.
    asked: Option<Instant>,
    is_answered: bool,
    is_exiting: bool,
}

/// Each method but those of [`Handle`] needs the [`TURN`].
pub(super) struct Connection {
    communicator: Communicator,
    here: usize,
    peers: Vec<Peer>,
    /// How long a process gets to answer.
    pub(super) silence: Duration,
    sending: Vec<Request<Vec<u8>>>,
    /// Messages in the order in which they came, with their senders.
    receiving: Vec<(usize, Request<Vec<u8>>)>,
    arrivals: VecDeque<Arrival>,
    /// Whether the last poll found a message, and whether the group has yet to ask once more for
    /// what it has found. A probe that finds nothing is a system call.
    is_busy: bool,
    is_fresh: bool,
    /// Why the group failed.
    pub(super) failure: Option<Error>,
    /// Why MPI did, after which nothing is known of what it will do.
    pub(super) breakage: Option<Error>,
}

impl Connection {
    pub(super) fn new(communicator: Communicator, timeout: Duration) -> Result<Self> {
        communicator.return_errors()?;
        let (here, processes) = communicator.place()?;
        Ok(Self {
            communicator,
            here: here as usize,
            peers: vec![Peer::default(); processes as usize],
            silence: timeout.clamp(SHORTEST_SILENCE, LONGEST_SILENCE),
            sending: Vec::new(),
            receiving: Vec::new(),
            arrivals: VecDeque::new(),
            is_busy: false,
            is_fresh: false,
            failure: None,
            breakage: None,
        })
    }

    fn send(&mut self, to: usize, parts: &[&[u8]], kind: u8) {
        if self.breakage.is_none() && !self.peers[self.here].has_finished {
            let mut bytes =
                Vec::with_capacity(parts.iter().map(|part| part.len()).sum::<usize>() + 1);
            parts
                .iter()
                .chain([&&[kind][..]])
                .for_each(|part| bytes.extend_from_slice(part));
            match self.communicator.send(to, bytes) {
                Ok(request) => self.sending.push(request),
                Err(error) => self.break_off(error),
            }
        }
    }

    fn break_off(&mut self, error: Error) {
        self.failure.get_or_insert(error.clone());
        self.breakage = Some(error);
    }

    /// Does all that can be done without waiting.
    pub(super) fn poll(&mut self) {
        if self.breakage.is_none() {
            self.try_poll()
                .unwrap_or_else(|error| self.break_off(error));
        }
    }

    fn try_poll(&mut self) -> Result<()> {
        for mut request in std::mem::take(&mut self.sending) {
            if request.test()?.is_none() {
                self.sending.push(request);
            }
        }
        let was_busy = std::mem::take(&mut self.is_busy);
        while let Some(message) = self.communicator.receive()? {
            self.receiving.push(message);
            self.is_busy = true;
            // A message that was waited for mostly comes alone.
            if !was_busy {
                break;
            }
        }
        // A long message holds up the later ones of its sender, and no one else's.
        for (from, mut request) in std::mem::take(&mut self.receiving) {
            let is_next = self.receiving.iter().all(|(other, _)| *other != from);
            match if is_next { request.test()? } else { None } {
                Some(bytes) => self.sort(from, bytes),
                None => self.receiving.push((from, request)),
            }
        }
        Ok(())
    }

    fn sort(&mut self, from: usize, mut bytes: Vec<u8>) {
        let Peer {
            has_closed,
            is_exiting,
            ..
        } = self.peers[self.here];
        let peer = &mut self.peers[from];
        match bytes.pop() {
            Some(PING) => self.send(from, &[], if is_exiting { EXITING } else { WORKING }),
            Some(kind @ (WORKING | EXITING)) => {
                (peer.is_answered, peer.is_exiting) = (true, kind == EXITING)
            }
            Some(CLOSED) => {
                peer.has_closed = true;
                self.arrivals.push_back(Arrival::Departure(from));
            }
            Some(LAST) => peer.has_finished = true,
            _ if has_closed => {}
            _ => self.arrivals.push_back(Arrival::Message(from, bytes)),
        }
    }

    /// Tells the others that this process sends no more data.
    pub(super) fn close(&mut self, is_exiting: bool) {
        let own = &mut self.peers[self.here];
        own.is_exiting |= is_exiting;
        if !std::mem::replace(&mut own.has_closed, true) {
            self.tell_others(CLOSED);
        }
    }

    fn tell_others(&mut self, kind: u8) {
        let here = self.here;
        (0..self.peers.len())
            .filter(|&to| to != here)
            .for_each(|to| self.send(to, &[], kind));
    }

    /// Frees the communicator once every process has closed it, and says whether that is so.
    ///
    /// Each waits for the others' last message first. Otherwise a question or an answer could go to a
    /// process that has finalised, and MPICH would try to reach that for ever.
    pub(super) fn retire(&mut self) -> bool {
        if self.peers.iter().all(|peer| peer.has_closed) {
            self.tell_others(LAST);
            self.peers[self.here].has_finished = true;
        }
        let is_over = self.peers.iter().all(|peer| peer.has_finished) && self.sending.is_empty();
        if is_over {
            // After MPI has failed, it may still use the communicator.
            if self.breakage.is_none() {
                self.communicator.free();
            }
            // A group that still exists has been taken out of the job.
            self.breakage.get_or_insert_with(finalised);
        }
        is_over
    }

    /// The condition of each process, as far as it is known, and new questions where they are due.
    /// The group must have failed.
    pub(super) fn survey(&mut self) -> Vec<Condition> {
        let processes = 0..self.peers.len();
        let examine = |process: usize| {
            let peer = &mut self.peers[process];
            let (waited, is_exiting) = (peer.asked.map(|at| at.elapsed()), peer.is_exiting);
            if process == self.here || peer.has_finished {
                return Condition::Exiting;
            } else if waited.is_none_or(|waited| peer.is_answered && waited > PING_PERIOD) {
                (peer.asked, peer.is_answered) = (Some(Instant::now()), false);
                self.send(process, &[], PING);
            } else if !peer.is_answered && waited > Some(self.silence) {
                return Condition::Silent;
            }
            if is_exiting {
                Condition::Exiting
            } else {
                Condition::Working
            }
        };
        processes.map(examine).collect()
    }
}

/// The group's end of a connection.
pub(super) struct Handle(pub(super) Arc<Mutex<Connection>>);

impl Handle {
    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> T) -> Result<T> {
        let (is_usable, mut connection) = (TURN.lock(), self.0.lock());
        if !*is_usable || connection.peers[connection.here].has_closed {
            return Err(finalised());
        }
        let value = work(&mut connection);
        connection.breakage.clone().map_or(Ok(value), Err)
    }
}

impl Transport for Handle {
    fn process(&self) -> usize {
        self.0.lock().here
    }

    fn processes(&self) -> usize {
        self.0.lock().peers.len()
    }

    fn send(&mut self, to: usize, parts: &[&[u8]]) -> Result<()> {
        self.with(|connection| connection.send(to, parts, DATA))
    }

    fn receive(&mut self) -> Result<Option<Arrival>> {
        self.with(|connection| {
            if connection.arrivals.is_empty() && !std::mem::take(&mut connection.is_fresh) {
                connection.poll();
                connection.is_fresh = !connection.arrivals.is_empty();
            }
            connection.arrivals.pop_front()
        })
    }

    fn note_failure(&mut self, error: &Error) {
        self.0.lock().failure.get_or_insert_with(|| error.clone());
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let _ = self.with(|connection| connection.close(false));
    }
}
