//! Groups that span the processes of an MPI job.
//!
//! Each group has a [`line`] to the other processes, and one thread, in `mpi`, moves what is on
//! all lines. While the group is built, the processes [meet](meeting). After that they send their
//! calls to the [`leader`] in process 0, which answers with one order of batches. Each process
//! plans and runs its own part of a batch, and the chunks travel straight between them.

mod absences;
#[expect(dead_code, reason = "not wired yet")]
mod job;
mod launcher;
mod leader;
mod line;
mod liveness;
mod mailbox;
mod meeting;
mod messages;
#[cfg(feature = "mpi")]
mod mpi;

use std::sync::Arc;
use std::time::Duration;

use allfold_plan::{Network, name_ranks};

pub(crate) use self::launcher::Reach;
use self::line::Line;
pub(crate) use self::line::{Packet, Way};
pub(crate) use self::mailbox::Listener;
pub(crate) use self::meeting::{Meeting, Offer, Timebase};
use self::messages::Message;
pub(crate) use self::messages::{Absence, Ask, CallId, Ending, Order, Place};
use crate::{Error, ErrorKind};

/// The process that matches the calls of all.
pub(crate) const LEADER: u32 = 0;

/// Closes a line when it is dropped, so that no peer waits for this process in vain.
struct Membership(Arc<Line>);

impl Drop for Membership {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// This process's place in a group of several.
pub(crate) struct Processes {
    membership: Membership,
    pub(crate) network: Network,
    pub(crate) timebase: Timebase,
}

impl Processes {
    pub(crate) fn line(&self) -> &Line {
        &self.membership.0
    }

    /// Whether any of `ranks` is another process's.
    pub(crate) fn spans(&self, ranks: &[u32]) -> bool {
        ranks.iter().any(|&rank| !self.network.is_here(rank))
    }

    pub(crate) fn ask(&self, ask: Ask) {
        self.line().tell([LEADER], &Message::Ask(ask));
    }

    /// Ends the group in every process.
    pub(crate) fn end(&self, error: &Error, cancels: bool) {
        self.line().note_failure(error);
        self.ask(Ask::End(Ending::new(error, cancels)));
    }

    /// `ranks 2, 3 (process 1)`.
    pub(crate) fn name(&self, process: u32) -> String {
        let ranks = name_ranks(self.network.ranks_of(process));
        format!("{ranks} (process {process})")
    }

    /// The error for chunks that neither arrive nor are taken. The peer that they wait for may
    /// itself be waiting, so the processes that do not even answer a call are blamed first.
    pub(crate) fn stall(&self, timeout: Duration) -> Error {
        match self.line().roll_call() {
            silent if silent.is_empty() => self.held_up(timeout),
            silent => self.blame(silent, timeout),
        }
    }

    /// As [`stall`](Self::stall), but it asks no one, and so the group can go on.
    pub(crate) fn held_up(&self, timeout: Duration) -> Error {
        self.blame(self.line().awaited(), timeout)
    }

    fn blame(&self, peers: Vec<u32>, timeout: Duration) -> Error {
        let peers = Vec::from_iter(peers.into_iter().map(|process| self.name(process)));
        let peers = peers.join(" and ");
        let message = format_args!("timed out after {timeout:?}: no data moved to or from {peers}");
        Error::new(ErrorKind::Timeout, message)
    }
}
