//! A [`Transport`] whose bytes Python's threads carry, in pieces.
//!
//! The messages for each peer form a stream, in which each has its length in front. A thread takes as
//! much of that as there is, so small messages share a piece and a large one may span several. The
//! library's side of this touches only queues, and so never waits for the GIL.

use std::collections::VecDeque;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::Arc;

use allfold::{Arrival, Result, Transport};
use parking_lot::{Condvar, Mutex};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;

/// A length on the wire is a little-endian `u64`.
const LENGTH_BYTES: usize = size_of::<u64>();

/// Joins a group to the threads that carry its messages.
#[pyclass(frozen, module = "allfold.torch._backend")]
pub(super) struct Relay {
    queues: Arc<Queues>,
    transport: Mutex<Option<Endpoint>>,
}

struct Queues {
    process: usize,
    peers: Vec<Peer>,
    arrivals: Mutex<VecDeque<Arrival>>,
}

#[derive(Default)]
struct Peer {
    outbox: Mutex<Outbox>,
    is_ready: Condvar,
    inbox: Mutex<Inbox>,
}

#[derive(Default)]
struct Outbox {
    messages: VecDeque<Vec<u8>>,
    /// How much of the first has been taken.
    taken_bytes: usize,
    is_closed: bool,
}

/// The message that is arriving, or its length while that is incomplete.
#[derive(Default)]
struct Inbox {
    bytes: Vec<u8>,
    len: Option<usize>,
}

#[pymethods]
impl Relay {
    #[new]
    fn new(process: usize, processes: usize) -> Self {
        let queues = Arc::new(Queues {
            process,
            peers: (0..processes).map(|_| Peer::default()).collect(),
            arrivals: Mutex::default(),
        });
        Self {
            transport: Mutex::new(Some(Endpoint(queues.clone()))),
            queues,
        }
    }

    /// Waits for bytes to `peer`, and copies up to `capacity` to `address`. It gives their number,
    /// which is 0 once no more will come.
    fn take(
        &self,
        py: Python<'_>,
        peer: usize,
        address: usize,
        capacity: usize,
    ) -> PyResult<usize> {
        let peer = self.peer(peer)?;
        Ok(py.detach(|| {
            let mut outbox = peer.outbox.lock();
            (peer.is_ready).wait_while(&mut outbox, |it| it.messages.is_empty() && !it.is_closed);
            let piece = with_exposed_provenance_mut(address);
            // SAFETY: the calling thread has the piece to itself.
            outbox.take(unsafe { std::slice::from_raw_parts_mut(piece, capacity) })
        }))
    }

    /// Passes on what the `take` of `peer` gave.
    fn give(&self, py: Python<'_>, peer: usize, address: usize, len: usize) -> PyResult<()> {
        let inbox = &self.peer(peer)?.inbox;
        let deliver = |it| (self.queues.arrivals.lock()).push_back(Arrival::Message(peer, it));
        // SAFETY: the calling thread has the piece to itself.
        let piece = || unsafe { std::slice::from_raw_parts(with_exposed_provenance(address), len) };
        py.detach(|| inbox.lock().give(piece(), deliver));
        Ok(())
    }

    /// Says that nothing more comes from `peer`, and drops what is still to go there.
    fn hang_up(&self, peer: usize) -> PyResult<()> {
        self.peer(peer)?.close().messages.clear();
        (self.queues.arrivals.lock()).push_back(Arrival::Departure(peer));
        Ok(())
    }
}

impl Relay {
    /// The library's end, for one group.
    pub(super) fn transport(&self) -> PyResult<impl Transport + use<>> {
        (self.transport.lock().take()).ok_or_else(|| PyValueError::new_err("the relay is in use"))
    }

    fn peer(&self, peer: usize) -> PyResult<&Peer> {
        (self.queues.peers.get(peer)).ok_or_else(|| PyIndexError::new_err(peer))
    }
}

impl Peer {
    fn close(&self) -> parking_lot::MutexGuard<'_, Outbox> {
        let mut outbox = self.outbox.lock();
        outbox.is_closed = true;
        self.is_ready.notify_all();
        outbox
    }
}

impl Outbox {
    fn take(&mut self, piece: &mut [u8]) -> usize {
        let mut filled = 0;
        while let Some(message) = self.messages.front().filter(|_| filled < piece.len()) {
            let rest = &message[self.taken_bytes..];
            let len = rest.len().min(piece.len() - filled);
            piece[filled..][..len].copy_from_slice(&rest[..len]);
            filled += len;
            self.taken_bytes += len;
            if self.taken_bytes == message.len() {
                self.messages.pop_front();
                self.taken_bytes = 0;
            }
        }
        filled
    }
}

impl Inbox {
    fn give(&mut self, mut piece: &[u8], mut deliver: impl FnMut(Vec<u8>)) {
        loop {
            let missing = self.len.unwrap_or(LENGTH_BYTES) - self.bytes.len();
            let (own, rest) = piece.split_at(missing.min(piece.len()));
            self.bytes.extend_from_slice(own);
            if own.len() < missing {
                return;
            }
            let bytes = std::mem::take(&mut self.bytes);
            match self.len.take() {
                Some(_) => deliver(bytes),
                None => {
                    self.len = Some(u64::from_le(bytemuck::pod_read_unaligned(&bytes)) as usize)
                }
            }
            piece = rest;
        }
    }
}

struct Endpoint(Arc<Queues>);

impl Transport for Endpoint {
    fn process(&self) -> usize {
        self.0.process
    }

    fn processes(&self) -> usize {
        self.0.peers.len()
    }

    fn send(&mut self, to: usize, parts: &[&[u8]]) -> Result<()> {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        let mut message = Vec::with_capacity(LENGTH_BYTES + len);
        message.extend((len as u64).to_le_bytes());
        parts
            .iter()
            .for_each(|part| message.extend_from_slice(part));
        let peer = &self.0.peers[to];
        let mut outbox = peer.outbox.lock();
        if !outbox.is_closed {
            outbox.messages.push_back(message);
            peer.is_ready.notify_one();
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<Arrival>> {
        Ok(self.0.arrivals.lock().pop_front())
    }
}

impl Drop for Endpoint {
    /// What has been sent is still taken.
    fn drop(&mut self) {
        self.0.peers.iter().for_each(|peer| drop(peer.close()));
    }
}
