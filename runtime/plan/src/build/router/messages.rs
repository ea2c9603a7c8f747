//! The ends of messages between processes.
//!
//! Within a machine a message is mostly a loan: the receiver folds or copies straight from the
//! sender's slot, and then releases it.

use smallvec::SmallVec;

use super::{Data, Router, Site, Value};
use crate::network::Delivery;
use crate::{Action, Lane, Link, Message, Network, Place, Pool, SlotKind, Subtree};

impl<'a> Router<'a> {
    /// Sends `value` to another process.
    pub(in crate::build) fn send(&mut self, value: Value, process: u32, hop: u32) {
        let (home, delivery) = (self.data(value).home, self.delivery(process));
        let node = self.machine.node(home.rank);
        let (kind, device_writes) = match delivery {
            Delivery::Copied => (SlotKind::Pages, !home.on_host && node.reaches_pages),
            Delivery::Lent => (SlotKind::Lent, !home.on_host && node.reaches_shared),
            Delivery::Exported => (SlotKind::Exported, true),
        };
        let place = match self.find_in(value, |pool| pool.kind == kind) {
            Some(place) => place,
            None if device_writes => self.written_by_device(value, home.rank, kind),
            None => self.written_by_host(value, home.rank, kind),
        };
        let message = self.message(value, place, process, hop);
        self.emit(Lane::Send, Action::Send(message));
    }

    /// A value from another process, on behalf of `rank`.
    pub(in crate::build) fn receive(
        &mut self,
        rank: u32,
        subtree: Subtree,
        partial: bool,
        bytes: u64,
        process: u32,
        hop: u32,
    ) -> Value {
        let (kind, on_host) = match self.delivery(process) {
            Delivery::Copied => (SlotKind::Pages, true),
            Delivery::Lent => (SlotKind::Borrowed, true),
            Delivery::Exported => (SlotKind::BorrowedExport, false),
        };
        let value = self.add(Data {
            home: Site { rank, on_host },
            bytes,
            subtree,
            partial,
            producer: None,
            copies: SmallVec::new(),
        });
        let place = self.temporary(value, Pool { owner: rank, kind });
        self.values[value.0].copies.push(place);
        let message = self.message(value, place, process, hop);
        self.emit(Lane::Receive, Action::Receive(message));
        self.loans.extend(message.is_lent.then_some(message));
        value
    }

    /// Releases what the chunk has borrowed, once all its other steps are there.
    pub(in crate::build) fn release_loans(&mut self) {
        for message in std::mem::take(&mut self.loans) {
            self.emit(Lane::Host, Action::Release(message));
        }
    }

    fn network(&self) -> &'a Network {
        (self.machine.network.as_ref()).expect("only several processes have messages")
    }

    fn delivery(&self, process: u32) -> Delivery {
        match self.network().are_neighbours(self.network().here, process) {
            true => self.local_delivery,
            false => Delivery::Copied,
        }
    }

    fn message(&mut self, value: Value, place: Place, process: u32, hop: u32) -> Message {
        let Data {
            home,
            bytes,
            subtree,
            ..
        } = *self.data(value);
        let (network, delivery) = (self.network(), self.delivery(process));
        if !network.are_neighbours(network.here, process) {
            self.links.insert(network.distant_link);
        } else if delivery == Delivery::Exported {
            self.links.insert(Link::OpaqueFd);
        } else {
            let ranks = self.request.buffers.iter().map(|buffer| buffer.rank);
            for peer in ranks.filter(|rank| network.ranks_of(process).contains(rank)) {
                self.links.insert(self.machine.shared_link(home.rank, peer));
            }
        }
        Message {
            place,
            is_lent: delivery != Delivery::Copied,
            bytes,
            process,
            subtree,
            hop,
        }
    }
}
