//! The devices of this machine, and which of them a group takes.

use std::fmt;

use crate::{Error, Result};

/// What sort of processor a device is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A card with its own memory.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// A virtual GPU, or one whose API does not say.
    Other,
    /// A driver that runs on the CPU, such as lavapipe.
    Software,
    /// The CPU itself, with no GPU API.
    Cpu,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A device that can be a rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    pub(crate) index: Option<usize>,
    pub(crate) name: String,
    pub(crate) backend: &'static str,
    pub(crate) driver: String,
    pub(crate) kind: DeviceKind,
    pub(crate) pci_address: Option<String>,
}

impl DeviceInfo {
    /// Its position in [`devices`](crate::devices()), or `None` for an adopted device.
    pub fn index(&self) -> Option<usize> {
        self.index
    }

    /// The name that its driver gives it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its API: `vulkan`, `metal`, `dx12`, `gl`, `cuda` or `cpu`.
    pub fn backend(&self) -> &str {
        self.backend
    }

    /// Its driver's name and version, as far as the API reports them.
    pub fn driver(&self) -> &str {
        &self.driver
    }

    /// What sort of processor it is.
    pub fn kind(&self) -> DeviceKind {
        self.kind
    }

    /// Its PCI address, if the API reports one.
    pub fn pci_address(&self) -> Option<&str> {
        self.pci_address.as_deref()
    }

    pub(crate) fn cpu() -> Self {
        Self {
            index: None,
            name: "CPU".to_owned(),
            backend: "cpu",
            driver: format!("host engine, {} threads", crate::host::threads()),
            kind: DeviceKind::Cpu,
            pci_address: None,
        }
    }
}

/// The devices that a group takes when none are named: each card of the best kind once.
pub(crate) fn defaults(all: &[DeviceInfo]) -> Vec<usize> {
    use DeviceKind::{Cpu, Discrete, Integrated, Other, Software};
    // GL's software driver would only be a slow CPU rank: it has no fast link.
    // A card is a CUDA rank only by request.
    let worthwhile = |device: &DeviceInfo| {
        (device.kind, device.backend) != (Software, "gl") && device.backend != "cuda"
    };
    let of_kind =
        |kind| (0..all.len()).filter(move |&i| all[i].kind == kind && worthwhile(&all[i]));
    let kinds = [Discrete, Integrated, Other, Software, Cpu];
    let kind = kinds
        .into_iter()
        .find(|&kind| of_kind(kind).next().is_some());
    let mut chosen: Vec<usize> = Vec::new();
    for index in of_kind(kind.unwrap_or(Cpu)) {
        if !chosen
            .iter()
            .any(|&other| may_be_same_card(&all[index], &all[other]))
        {
            chosen.push(index);
        }
    }
    chosen
}

/// Names and UUIDs can repeat between cards, so the PCI address decides. Without one, only a
/// single driver of a single API is trusted to list each card once.
fn may_be_same_card(a: &DeviceInfo, b: &DeviceInfo) -> bool {
    match (&a.pci_address, &b.pci_address) {
        _ if a.kind == DeviceKind::Software => true,
        (Some(a), Some(b)) => a == b,
        _ => a.backend != b.backend || (a.driver != b.driver && a.name == b.name),
    }
}

/// The device for each entry of a comma-separated list.
pub(crate) fn select(all: &[DeviceInfo], list: &str) -> Result<Vec<usize>> {
    let known = || {
        let entry =
            |(index, d): (usize, &DeviceInfo)| format!("{index}: {} ({})", d.name, d.backend);
        all.iter()
            .enumerate()
            .map(entry)
            .collect::<Vec<_>>()
            .join("; ")
    };
    let refuse = |why| Error::config(format_args!("{why}. The devices are {}", known()));
    list.split(',')
        .map(|entry| select_one(all, entry.trim()).map_err(refuse))
        .collect()
}

/// Whether an entry of `list` can only mean a CUDA device. Those follow `listed` others.
pub(crate) fn asks_for_cuda(list: &str, listed: usize) -> bool {
    list.split(',').map(str::trim).any(|entry| {
        as_index(entry).is_some_and(|index| index >= listed)
            || as_match(entry).0.eq_ignore_ascii_case("cuda")
    })
}

/// A larger number is more likely part of a name, as in "4090".
fn as_index(entry: &str) -> Option<usize> {
    entry.parse().ok().filter(|&index| index < 100)
}

/// The text to match, and which of its matches is meant.
fn as_match(entry: &str) -> (&str, usize) {
    let numbered = (entry.rsplit_once(':')).and_then(|(text, n)| Some((text, n.parse().ok()?)));
    numbered.unwrap_or((entry, 0))
}

/// Why no CUDA device is listed.
fn no_cuda() -> String {
    #[cfg(feature = "cuda")]
    return (crate::device::backend::cuda::cards::all().err())
        .unwrap_or("none is listed".to_owned());
    #[cfg(not(feature = "cuda"))]
    "this allfold was built without the feature `cuda`".to_owned()
}

fn select_one(all: &[DeviceInfo], entry: &str) -> Result<usize, String> {
    if entry.is_empty() {
        return Err("the list of devices has an empty entry".to_owned());
    }
    if let Some(index) = as_index(entry) {
        return (index < all.len())
            .then_some(index)
            .ok_or(format!("there is no device {index}"));
    }
    let (text, nth) = as_match(entry);
    let wanted = text.to_lowercase();
    let matching = |matches: &dyn Fn(&DeviceInfo) -> bool| -> Vec<usize> {
        (0..all.len())
            .filter(|&index| matches(&all[index]))
            .collect()
    };
    let mut found = matching(&|device| device.backend == wanted);
    if wanted == "cuda" && found.is_empty() {
        return Err(format!("{entry:?} needs CUDA, but {}", no_cuda()));
    }
    if !["cpu", "vulkan", "dx12", "metal", "gl", "cuda"].contains(&&*wanted) {
        // A name means the same with CUDA as without.
        let holds = |device: &DeviceInfo, text: &str| {
            device.backend != "cuda" && text.to_lowercase().contains(&wanted)
        };
        found = matching(&|device| holds(device, &device.name));
        if found.is_empty() {
            found = matching(&|device| holds(device, &device.driver));
        }
    }
    found.get(nth).copied().ok_or_else(|| match found.len() {
        0 => format!("no device matches {text:?}"),
        count => format!("there is no {entry:?}: {text:?} matches only {count}, counted from 0"),
    })
}

#[cfg(test)]
mod tests {
    use super::DeviceKind::*;
    use super::*;

    fn device(
        name: &str,
        backend: &'static str,
        kind: DeviceKind,
        pci: Option<&str>,
    ) -> DeviceInfo {
        DeviceInfo {
            name: name.to_owned(),
            backend,
            kind,
            pci_address: pci.map(str::to_owned),
            ..DeviceInfo::cpu()
        }
    }

    fn machine() -> Vec<DeviceInfo> {
        vec![
            device("RTX 4090", "vulkan", Discrete, Some("0000:01:00.0")),
            device("RTX 4090", "vulkan", Discrete, Some("0000:02:00.0")),
            device("UHD 770", "vulkan", Integrated, Some("0000:00:02.0")),
            device("llvmpipe", "vulkan", Software, None),
            device("SwiftShader", "vulkan", Software, None),
            device("RTX 4090", "dx12", Discrete, Some("0000:01:00.0")),
            device("RTX 4090/PCIe", "gl", Discrete, None),
            device("llvmpipe", "gl", Software, None),
            DeviceInfo::cpu(),
        ]
    }

    #[test]
    fn f9_a_card_is_one_rank_under_any_number_of_apis_and_twins_are_two() {
        let mut all = machine();
        assert_eq!(defaults(&all), [0, 1]);
        all.remove(1);
        assert_eq!(defaults(&all), [0]);
    }

    #[test]
    fn defaults_fall_back_kind_by_kind() {
        let mut all = machine();
        let mut next_without = |kind, backend| {
            all.retain(|device| {
                device.kind != kind || (kind == Software && device.backend != backend)
            });
            defaults(&all)
                .iter()
                .map(|&i| all[i].name.clone())
                .collect::<Vec<_>>()
        };
        assert_eq!(next_without(Discrete, ""), ["UHD 770"]);
        assert_eq!(next_without(Integrated, ""), ["llvmpipe"]);
        assert_eq!(next_without(Software, "vulkan"), ["CPU"]);
    }

    #[test]
    fn a_card_is_a_cuda_rank_only_by_request() {
        let mut all = machine();
        all.push(device("RTX 4090", "cuda", Discrete, Some("0000:03:00.0")));
        assert_eq!(defaults(&all), [0, 1]);
        assert_eq!(defaults(&all[8..]), [0]);
        assert_eq!(select(&all, "cuda,CUDA:0,9").unwrap(), [9; 3]);
        assert!(select(&all, "4090:4").is_err());
        let asks = ["0, Cuda:1", "9", "8,4090,barracuda"].map(|list| asks_for_cuda(list, 9));
        assert_eq!(asks, [true, true, false]);
    }

    #[test]
    fn lists_take_indices_names_and_backends() {
        let list = "2, 4090,rtx:1,swift,vulkan:3,GL:1,cpu,cpu";
        assert_eq!(select(&machine(), list).unwrap(), [2, 0, 1, 4, 3, 7, 8, 8]);
        for (list, why) in [
            ("9", "no device 9"),
            ("radeon", "no device matches \"radeon\""),
            ("dx12:1", "matches only 1"),
            ("0,,1", "empty entry"),
            ("cuda:0", "needs CUDA"),
        ] {
            let message = select(&machine(), list).unwrap_err().to_string();
            assert!(
                message.contains(why) && message.contains("2: UHD 770"),
                "{message}"
            );
        }
    }
}
