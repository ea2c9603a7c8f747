//! What stands behind the program's pages. The CUDA stand-in has this file too.

use std::ops::Range;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Backing {
    /// Private and anonymous, which is all that amdgpu imports.
    Anonymous,
    /// A private mapping of a file.
    File,
    /// Other processes may see the same pages.
    Shared,
}

impl Backing {
    /// The last kind that any page of `addresses` has.
    pub(crate) fn of(addresses: Range<u64>) -> Self {
        let of_mapping = |line: &str| {
            let mut fields = line.split_ascii_whitespace();
            let (start, end) = fields.next()?.split_once('-')?;
            let address = |text| u64::from_str_radix(text, 16).ok();
            if address(end)? <= addresses.start || addresses.end <= address(start)? {
                return None;
            }
            let (permissions, inode) = (fields.next()?, fields.nth(2)?);
            Some(match (permissions.ends_with('s'), inode) {
                (true, _) => Self::Shared,
                (false, "0") => Self::Anonymous,
                (false, _) => Self::File,
            })
        };
        // A test may have used up the descriptors.
        let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
        let kinds = String::from_utf8_lossy(&maps);
        (kinds.lines().filter_map(of_mapping).max()).unwrap_or(Self::Anonymous)
    }
}
