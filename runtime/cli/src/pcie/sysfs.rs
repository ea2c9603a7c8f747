//! Reads the tree from Linux's sysfs, where a device's folder lies within its bridge's.

use std::fs;
use std::path::Path;

use allfold::DeviceInfo;

use super::bridges::{has_nominal_limit, has_switch_inside, is_tunnel};
use super::function::{ATI, Function, INTEL, NVIDIA};
use super::{Kind, Link, Node, Root};

pub(crate) const SYSFS: &str = "/sys";

/// The roots with a card that is one of `devices`, or that a GPU vendor made, whether or not its
/// driver tells its address. What can't be read is left unknown.
pub(crate) fn read(sysfs: &Path, devices: &[DeviceInfo]) -> Vec<Root> {
    let entries = fs::read_dir(sysfs.join("bus/pci/devices"));
    let folders = (entries.into_iter().flatten().flatten())
        .filter_map(|entry| entry.path().canonicalize().ok());
    let mut folders = Vec::from_iter(folders);
    folders.sort();
    let mut roots = Vec::new();
    for folder in folders {
        let card = Function(&folder);
        let is_it = |&index: &usize| {
            let address = devices[index].pci_address();
            address.is_some_and(|address| address.eq_ignore_ascii_case(&card.address()))
        };
        let indices = Vec::from_iter((0..devices.len()).filter(is_it));
        let is_gpu = card.read("class").starts_with("0x03")
            && [ATI, INTEL, NVIDIA].contains(&card.id("vendor"));
        if is_gpu || !indices.is_empty() {
            insert(&mut roots, &folder, indices);
        }
    }
    roots
}

/// Adds the card in `folder`, and what leads to it.
fn insert(roots: &mut Vec<Root>, folder: &Path, devices: Vec<usize>) {
    let card = Function(folder);
    let is_function = |function: &Function<'_>| !function.address().starts_with("pci");
    let mut chain = Vec::from_iter(folder.ancestors().map(Function).take_while(is_function));
    let Some(bus) = folder.ancestors().nth(chain.len()) else {
        return;
    };
    if has_switch_inside(&chain) {
        chain.drain(..2);
    }
    let address = Function(bus).address().replacen("pci", "", 1);
    if roots.last().is_none_or(|root| root.address != address) {
        roots.push(Root {
            address,
            // It is -1 on a machine with one node.
            numa_node: card.read("numa_node").parse().ok(),
            children: Vec::new(),
        });
    }
    // A link joins a card, or a switch's upstream port, to the port above it.
    let mut siblings = &mut roots.last_mut().expect("one was just added").children;
    let mut devices = Some(devices);
    for (depth, ends) in chain.chunks(2).enumerate().rev() {
        let mut node = node(ends[0], ends.get(1).copied());
        if depth == 0 {
            (node.kind, node.address) = (Kind::Card, card.address());
            node.devices = devices.take().unwrap_or_default();
        }
        if siblings
            .last()
            .is_none_or(|last| last.address != node.address)
        {
            siblings.push(node);
        }
        siblings = &mut siblings.last_mut().expect("one was just added").children;
    }
}

/// `own` is a card, or the upstream port of a switch, and `port` the other end of its link.
fn node(own: Function<'_>, port: Option<Function<'_>>) -> Node {
    let (own_limit, port_limit) = (own.link("max"), port.and_then(|port| port.link("max")));
    let current = own.link("current").or_else(|| port?.link("current"));
    let both = [own_limit, port_limit]
        .into_iter()
        .flatten()
        .reduce(Link::meet);
    // An idle link drops its speed, and takes it up again under load. Its width is what the wires
    // allow, which neither end's limit shows.
    let link = both.or(current).map(|both| match current {
        Some(current) => Link {
            generation: both.generation.max(current.generation),
            width: current.width,
        },
        None => both,
    });
    let tunnel = port.is_some_and(|port| is_tunnel(own, port, link));
    // Such a port's speed shows only while the card is busy.
    let (link, port_limit) = match port.is_some_and(has_nominal_limit) {
        true => (link.filter(|link| link.generation > 1), None),
        false => (link, port_limit),
    };
    let [link, current, own_limit, port_limit] =
        [link, current, own_limit, port_limit].map(|link| link.filter(|_| !tunnel));
    Node {
        kind: Kind::Switch,
        address: own.address(),
        link,
        current,
        own_limit,
        port_limit,
        tunnel,
        devices: Vec::new(),
        children: Vec::new(),
    }
}
