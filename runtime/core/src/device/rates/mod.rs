//! Measures how fast a group's cards and its host are, for the cost model.
//!
//! It takes some milliseconds, once for each set of cards in a process. Other work and idle clocks
//! only ever slow a measurement down, so each figure is the best of several rounds. A figure that
//! can't be had is a typical one: it costs speed at worst, since no result depends on the plan.

mod cards;
mod memory;

use std::sync::Arc;

use allfold_plan::{Card, Hardware, Host, Machine};
use parking_lot::Mutex;

use crate::device::backend::Device;
use crate::{DeviceInfo, ErrorKind, Result, host};

/// The cards that have been measured together, and their figures.
static KNOWN: Mutex<Vec<(Vec<DeviceInfo>, Vec<Card>)>> = Mutex::new(Vec::new());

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

/// Replaces the typical figures of `machine` by measured ones. After an error they are still of use,
/// but a device may have been lost.
pub(crate) fn measure(machine: &mut Machine, ranks: &Ranks) -> Result<()> {
    let Hardware { host, cards, .. } = &mut machine.hardware;
    let firsts = (0..).zip(cards.iter()).filter_map(|(rank, card)| {
        let (info, device) = &ranks[card.filter(|it| it.first_rank == rank)?.first_rank as usize];
        Some((rank, (info.clone(), device.as_deref()?)))
    });
    let (firsts, (infos, devices)): (Vec<u32>, (Vec<_>, Vec<_>)) = firsts.unzip();
    if devices.is_empty() {
        return Ok(());
    }
    *host = memory::measured(*host);

    // No lock is held meanwhile, since a submit can block behind the user's work.
    let known = KNOWN.lock().iter().find(|it| it.0 == infos).cloned();
    let figures = match known {
        Some((_, figures)) => figures,
        None => match cards::measure(&devices) {
            Ok(figures) => {
                KNOWN.lock().push((infos, figures.clone()));
                figures
            }
            Err(error) => {
                tracing::info!(
                    "the cards were not measured, so plans are for typical ones: {error}"
                );
                return (error.kind() == ErrorKind::Timeout)
                    .then_some(())
                    .ok_or(error);
            }
        },
    };
    for card in cards.iter_mut().flatten() {
        let at = firsts.iter().position(|&rank| rank == card.first_rank);
        let measured = Card {
            first_rank: card.first_rank,
            ..figures[at.expect("its first rank has a device")]
        };
        *card = match card.on_host_cores {
            true => measured.in_software(host),
            false => measured,
        };
    }
    tracing::debug!("measured {host:?} and {figures:?}");
    Ok(())
}
