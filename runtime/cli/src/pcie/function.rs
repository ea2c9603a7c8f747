//! What sysfs says of one PCI function.

use std::fs;
use std::path::Path;

use super::Link;

/// AMD has two vendor ids: ATI's for its GPUs, and its own for its processors and chipsets.
pub(super) const ATI: u16 = 0x1002;
pub(super) const AMD: u16 = 0x1022;
pub(super) const INTEL: u16 = 0x8086;
pub(super) const NVIDIA: u16 = 0x10de;

/// The folder of a PCI function.
#[derive(Clone, Copy)]
pub(super) struct Function<'a>(pub(super) &'a Path);

impl Function<'_> {
    pub(super) fn address(self) -> String {
        let name = self.0.file_name().unwrap_or_default();
        name.to_string_lossy().into_owned()
    }

    /// An attribute, or nothing.
    pub(super) fn read(self, name: &str) -> String {
        let text = fs::read_to_string(self.0.join(name));
        text.unwrap_or_default().trim().to_owned()
    }

    /// Its `vendor` or its `device` id, or 0.
    pub(super) fn id(self, which: &str) -> u16 {
        u16::from_str_radix(self.read(which).trim_start_matches("0x"), 16).unwrap_or(0)
    }

    /// Its `max` or its `current` link.
    pub(super) fn link(self, which: &str) -> Option<Link> {
        let [speed, width] = ["speed", "width"].map(|it| self.read(&format!("{which}_link_{it}")));
        Link::from_sysfs(&speed, &width)
    }

    pub(super) fn is_bridge(self) -> bool {
        self.read("class").starts_with("0x0604")
    }

    /// How many bridges are directly behind it.
    pub(super) fn ports(self) -> usize {
        let entries = fs::read_dir(self.0).into_iter().flatten().flatten();
        // Its symbolic links lead elsewhere in the tree.
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()));
        (folders.filter(|entry| Function(&entry.path()).is_bridge())).count()
    }
}
