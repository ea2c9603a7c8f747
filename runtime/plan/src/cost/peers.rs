//! Stands in for the other hosts, so that a job of any size is timed from one process's plan.
//!
//! Both ends of a message have the same beat. The peers are taken to be like this host and as far
//! along: they start the sends of a beat when this host starts its own. In any case a message is no
//! sooner than the hops that lead up to it allow.

use super::Hardware;
use crate::{Lane, Message, Plan};

/// When the other end of a receive sends.
#[derive(Clone, Copy)]
pub(super) struct Sender {
    /// The send of this host's that it keeps step with.
    twin: Option<u32>,
    earliest_ns: f64,
    latency_ns: f64,
}

impl Sender {
    /// When its first byte arrives, given when each step was issued. Infinite until that is known.
    pub(super) fn arrival_ns(&self, issued_ns: &[f64]) -> f64 {
        let twin_ns = self.twin.map_or(0.0, |twin| issued_ns[twin as usize]);
        twin_ns.max(self.earliest_ns) + self.latency_ns
    }
}

/// The sender of each of the plan's receives, in order.
pub(super) fn senders(hardware: &Hardware, plan: &Plan) -> Vec<Sender> {
    let card = hardware.cards.iter().flatten().next();
    let earliest_ns = |message: &Message| {
        let (fabric, bytes) = (hardware.fabric(), message.bytes as f64);
        let download_ns = card.map_or(0.0, |card| {
            card.round_trip_ns + bytes / card.bus_bytes_per_ns
        });
        let hop_ns = fabric.latency_ns + fabric.message_ns + bytes / fabric.bytes_per_ns;
        download_ns + f64::from(message.hop) * hop_ns
    };
    let messages = (0..).zip(&plan.steps);
    let messages = messages.filter_map(|(id, step)| Some((id, step, step.action.message()?)));
    let mut senders = Vec::new();
    for beat in Vec::from_iter(messages).chunk_by(|a, b| a.1.beat == b.1.beat) {
        let (sends, receives): (Vec<_>, Vec<_>) = beat
            .iter()
            .copied()
            .partition(|end| end.1.lane == Lane::Send);
        senders.extend(receives.iter().enumerate().map(|(nth, receive)| Sender {
            twin: (sends.get(nth * sends.len() / receives.len())).map(|send| send.0),
            earliest_ns: earliest_ns(receive.2),
            latency_ns: hardware.fabric().latency_ns,
        }));
    }
    senders
}
