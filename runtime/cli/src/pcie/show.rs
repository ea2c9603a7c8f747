//! Draws the tree.

use allfold::DeviceInfo;
use allfold_trace::escaped;
use console::style;

use super::{Kind, Node, Root, and};
use crate::base::error::Result;
use crate::terminal::{heading, say, say_styled};

pub(crate) fn show(roots: &[Root], devices: &[DeviceInfo]) -> Result<()> {
    heading("PCIe")?;
    if roots.is_empty() {
        return match cfg!(target_os = "linux") {
            true => say!("  sysfs shows no card"),
            false => say!("  unknown: only Linux shows the tree"),
        };
    }
    for root in roots {
        let numa = (root.numa_node).map_or(String::new(), |node| format!(", NUMA node {node}"));
        say!("  root complex {}{numa}", root.address)?;
        show_children(&root.children, "  ", devices)?;
    }
    Ok(())
}

fn show_children(nodes: &[Node], indent: &str, devices: &[DeviceInfo]) -> Result<()> {
    for (position, node) in nodes.iter().enumerate() {
        let [branch, below] = match position + 1 == nodes.len() {
            true => ["└─", "   "],
            false => ["├─", "│  "],
        };
        let link = match node.link {
            Some(link) => link.to_string(),
            None if node.tunnel => "tunnel".to_owned(),
            None => "no known link".to_owned(),
        };
        let what = match (node.kind, node.devices.first()) {
            (Kind::Switch, _) => format!("switch {}", node.address),
            (Kind::Card, None) => format!("card {}", node.address),
            (Kind::Card, Some(&first)) => format!(
                "card {}, device{} {}: {}",
                node.address,
                if node.devices.len() == 1 { "" } else { "s" },
                and(node.devices.iter().map(usize::to_string).collect()),
                devices[first].name()
            ),
        };
        let now = node.current.filter(|&current| Some(current) != node.link);
        let remark = match now {
            Some(now) => format!("  (now at {now})"),
            None if node.tunnel => "  (USB4 or Thunderbolt; speed unknown)".to_owned(),
            None => String::new(),
        };
        let (what, remark) = (escaped(what), style(remark).dim());
        say_styled!("{indent}{branch} {link:<7}  {what}{remark}")?;
        show_children(&node.children, &format!("{indent}{below}"), devices)?;
    }
    Ok(())
}
