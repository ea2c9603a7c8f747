//! How the cards hang on the PCIe bus, and where that will slow them.

mod bridges;
mod function;
mod link;
mod show;
mod sysfs;

use serde::Serialize;

pub(crate) use self::link::Link;
pub(crate) use self::show::show;
pub(crate) use self::sysfs::{SYSFS, read};

/// A root complex that has cards.
#[derive(Debug, Serialize)]
pub(crate) struct Root {
    /// Its domain and bus, like `0000:00`.
    address: String,
    numa_node: Option<u32>,
    pub(crate) children: Vec<Node>,
}

/// A card or a switch, with its link towards the root.
#[derive(Debug, Serialize)]
pub(crate) struct Node {
    pub(crate) kind: Kind,
    pub(crate) address: String,
    /// What to expect under load.
    pub(crate) link: Option<Link>,
    /// What the link runs at now. An idle card trains it down.
    current: Option<Link>,
    /// The most that this end can do, and that the port at the other can.
    own_limit: Option<Link>,
    port_limit: Option<Link>,
    /// Whether the link is a USB4 or Thunderbolt tunnel. Those four are then unknown.
    tunnel: bool,
    /// The indices under which `allfold devices` lists a card.
    pub(crate) devices: Vec<usize>,
    pub(crate) children: Vec<Node>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Card,
    Switch,
}

/// What will cost speed, a sentence each.
pub(crate) fn warnings(roots: &[Root]) -> Vec<String> {
    let mut warnings = Vec::new();
    for node in roots.iter().flat_map(|root| &root.children) {
        node.visit(&mut |node| {
            warnings.extend(match node.kind {
                Kind::Card => node.narrowness(),
                Kind::Switch => node.crowding(),
            });
        });
    }
    let mut numa_nodes = Vec::from_iter(roots.iter().filter_map(|root| root.numa_node));
    numa_nodes.sort_unstable();
    numa_nodes.dedup();
    if numa_nodes.len() > 1 {
        warnings.push(format!(
            "the cards are on NUMA nodes {}, so their data shares the links between those",
            and(numa_nodes.iter().map(u32::to_string).collect())
        ));
    }
    warnings
}

impl Node {
    /// Visits this node and then all behind it.
    pub(crate) fn visit<'a>(&'a self, visit: &mut impl FnMut(&'a Self)) {
        visit(self);
        self.children.iter().for_each(|child| child.visit(visit));
    }

    fn narrowness(&self) -> Option<String> {
        let (link, own) = (self.link?, self.own_limit?);
        let cause = match self.port_limit.map(|port| port.meet(own)) {
            _ if link == own => return None,
            Some(both) if both == link => "its slot allows no more",
            _ => "the slot has fewer lanes wired, a riser is in the way, or the card saves power",
        };
        Some(format!(
            "the card at {} has a narrow link, {link} where it can do {own} ({:.1} of {:.1} GB/s): \
             {cause}",
            self.address,
            link.bytes_per_ns(),
            own.bytes_per_ns(),
        ))
    }

    fn crowding(&self) -> Option<String> {
        let (link, wanted) = (self.link?, self.wanted_bytes_per_ns());
        let mut cards = Vec::new();
        self.visit(&mut |node| {
            cards.extend((node.kind == Kind::Card).then(|| node.address.clone()));
        });
        let subject = match &cards[..] {
            [only] => format!("the card at {only} is behind a narrow link,"),
            _ => format!("the cards at {} share", and(cards)),
        };
        let (address, offered) = (&self.address, link.bytes_per_ns());
        // Two links of one generation and one of the next differ only by rounding.
        (wanted > 1.02 * offered).then(|| {
            format!(
                "{subject} the {link} of the switch at {address} ({offered:.1} of {wanted:.1} GB/s)"
            )
        })
    }

    /// What a switch's children can carry together, as far as their links are known.
    fn wanted_bytes_per_ns(&self) -> f64 {
        let carried = |child: &Self| match (child.kind, child.link.map(Link::bytes_per_ns)) {
            (Kind::Card, own) => own.unwrap_or(0.0),
            (Kind::Switch, own) => child.wanted_bytes_per_ns().min(own.unwrap_or(f64::MAX)),
        };
        self.children.iter().map(carried).sum()
    }
}

/// `a and b`, or `a, b and c`.
pub(crate) fn and(mut words: Vec<String>) -> String {
    let last = words.pop().unwrap_or_default();
    match words.is_empty() {
        true => last,
        false => format!("{} and {last}", words.join(", ")),
    }
}
