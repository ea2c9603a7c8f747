//! Measures how fast a group's cards and its host are, for the cost model.
//!
//! It takes some milliseconds, once for each set of cards in a process. Other work and idle clocks
//! only ever slow a measurement down, so each figure is the best of several rounds. A figure that
//! can't be had is a typical one: it costs speed at worst, since no result depends on the plan.

mod cards;
mod memory;

use std::sync::Arc;

use allfold_plan::{Card, Hardware, Host};
use parking_lot::Mutex;

use crate::device::backend::Device;
use crate::{DeviceInfo, ErrorKind, Result, host};

/// The cards that have been measured together, and their figures.
static KNOWN: Mutex<Vec<(Vec<DeviceInfo>, Hardware)>> = Mutex::new(Vec::new());

/// Each rank's device, which is `None` for the CPU and for a rank of another process.
type Ranks = [(DeviceInfo, Option<Arc<dyn Device>>)];

/// The hardware of `ranks` before anything is measured.
pub(crate) fn typical(ranks: &Ranks) -> Hardware {
    let host = Host {
        threads: host::threads() as u32,
        ..Host::TYPICAL
    };
    let card = |(rank, (info, device)): (usize, &(_, Option<Arc<dyn Device>>))| {
        let first_rank = (0..rank).find(|&other| is_same_card(&ranks[other].0, info));
        let card = Card {
            first_rank: first_rank.unwrap_or(rank) as u32,
            ..Card::TYPICAL
        };
        Some(match device.as_ref()?.traits().on_host_cores {
            true => card.in_software(&host),
            false => card,
        })
    };
    Hardware::new(host, ranks.iter().enumerate().map(card).collect())
}

/// Twin cards have one name, and DX12 gives them one address too.
fn is_same_card(a: &DeviceInfo, b: &DeviceInfo) -> bool {
    match (a.index.zip(b.index), a.pci_address.as_ref()) {
        (Some((a, b)), _) if a == b => true,
        (_, Some(address)) if a.backend != "dx12" => b.pci_address.as_ref() == Some(address),
        _ => false,
    }
}

/// Replaces the [`typical`] figures of `hardware` by measured ones. After an error it is still of
/// use, but a device may have been lost.
pub(crate) fn measure(hardware: &mut Hardware, ranks: &Ranks) -> Result<()> {
    let is_first =
        |&rank: &usize| hardware.cards[rank].is_some_and(|it| it.first_rank == rank as u32);
    let firsts = Vec::from_iter((0..ranks.len()).filter(is_first));
    if firsts.is_empty() {
        return Ok(());
    }
    let found = match find(memory::measured(hardware.host), &firsts, ranks) {
        Ok(found) => found,
        Err(error) => {
            tracing::info!("plans are for typical cards, as these were not measured: {error}");
            return match error.kind() {
                ErrorKind::Timeout => Ok(()),
                _ => Err(error),
            };
        }
    };
    tracing::debug!("measured {found:?}");
    let of_rank = |card: &Option<Card>| {
        let first_rank = card.as_ref()?.first_rank;
        let card = found.cards[firsts.binary_search(&(first_rank as usize)).ok()?]?;
        Some(Card { first_rank, ..card })
    };
    *hardware = Hardware {
        cards: hardware.cards.iter().map(of_rank).collect(),
        ..found
    };
    Ok(())
}

/// The cards of the ranks `firsts`, in that order.
fn find(host: Host, firsts: &[usize], ranks: &Ranks) -> Result<Hardware> {
    let infos = Vec::from_iter(firsts.iter().map(|&rank| ranks[rank].0.clone()));
    if let Some((_, hardware)) = KNOWN.lock().iter().find(|known| known.0 == infos) {
        return Ok(hardware.clone());
    }
    // No lock is held meanwhile, since a submit can block behind the user's work.
    let devices = firsts.iter().filter_map(|&rank| ranks[rank].1.as_deref());
    let hardware = cards::measure(host, &Vec::from_iter(devices))?;
    KNOWN.lock().push((infos, hardware.clone()));
    Ok(hardware)
}
