//! The links that sysfs shows although no PCIe lanes carry them: within cards, and through tunnels.

use super::Link;
use super::function::{AMD, ATI, Function, INTEL};

/// Intel's Thunderbolt and USB4 switches: Light Ridge to Falcon Ridge, and then Alpine, Titan,
/// Goshen, Maple and Barlow Ridge.
const INTEL_ROUTERS: [u16; 24] = [
    0x1513, 0x151a, 0x151b, 0x1547, 0x1548, 0x1549, 0x1567, 0x1569, 0x156b, 0x156d, 0x157e, 0x1576,
    0x1578, 0x15c0, 0x15d3, 0x15da, 0x15e7, 0x15ea, 0x15ef, 0x0b26, 0x1136, 0x5780, 0x5786, 0x57a4,
];

/// The root ports of Ice, Tiger, Alder and Meteor Lake that lead only to tunnels.
const INTEL_ROOT_PORTS: [u16; 20] = [
    0x8a1d, 0x8a1f, 0x8a21, 0x8a23, 0x9a23, 0x9a25, 0x9a27, 0x9a29, 0x9a2b, 0x9a2d, 0x9a2f, 0x9a31,
    0x461f, 0x462f, 0x463f, 0x466e, 0x7ec4, 0x7ec5, 0x7ec6, 0x7ec7,
];

const AMD_ROOT_PORT: u16 = 0x14cd;

/// The port above the GPU on a Vega card.
const VEGA_PORT: u16 = 0x1471;

/// Whether the GPU that starts `chain` is behind a switch of its own card, as AMD's are from Vega
/// on, and Intel's Arc. The link inside says nothing of the slot: AMD's is always at its best, and
/// Intel's always 1.0 x1.
pub(super) fn has_switch_inside(chain: &[Function<'_>]) -> bool {
    let &[gpu, downstream, upstream, ..] = chain else {
        return false;
    };
    let limit = gpu.link("max");
    match [gpu, downstream, upstream].map(|function| function.id("vendor")) {
        [ATI, ATI, ATI | AMD] => true,
        [ATI, AMD, _] if downstream.id("device") == VEGA_PORT => true,
        // AMD's chipsets are switches with this id too, but theirs have several ports.
        [ATI, AMD, ATI | AMD] => upstream.ports() == 1 && downstream.link("max") == limit,
        [INTEL, INTEL, INTEL] => limit.is_none_or(|it| (it.generation, it.width) == (1, 1)),
        _ => false,
    }
}

/// Whether the `link` between `own` and the `port` above it is a USB4 or Thunderbolt tunnel.
///
/// A tunnel ends in a switch. USB4 has its ports claim 2.5 GT/s, whatever the cable carries. Linux
/// calls all behind it `removable` if the firmware marks the port as external, and otherwise knows
/// it from a capability that only root can read, so ids stand in for that.
pub(super) fn is_tunnel(own: Function<'_>, port: Function<'_>, link: Option<Link>) -> bool {
    let ends = [own, port].map(has_usb4_id);
    let is_nominal = link.is_some_and(|link| link.generation == 1);
    let is_external = ends.contains(&true) || own.read("removable") == "removable";
    own.is_bridge() && (ends == [true; 2] || (is_nominal && is_external))
}

/// Whether `port` claims 2.5 GT/s only because it is USB4's. An enclosure's port for the card has
/// real lanes, and may claim that too.
pub(super) fn has_nominal_limit(port: Function<'_>) -> bool {
    has_usb4_id(port) && port.link("max").is_some_and(|limit| limit.generation == 1)
}

fn has_usb4_id(function: Function<'_>) -> bool {
    match (function.id("vendor"), function.id("device")) {
        (INTEL, id) => INTEL_ROUTERS.contains(&id) || INTEL_ROOT_PORTS.contains(&id),
        ids => ids == (AMD, AMD_ROOT_PORT),
    }
}
