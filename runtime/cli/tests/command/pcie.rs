//! `devices`, on sysfs trees as real machines have them.

use std::fs;

use serde_json::{Value, json};

use crate::program::{Folder, Outcome};

const AMD: &str = "0x1002";
const INTEL: &str = "0x8086";
const NVIDIA: &str = "0x10de";
const PLX: &str = "0x10b5";
const RYZEN: &str = "0x1022";

/// GT/s and lanes.
type Link = (&'static str, u8);

const GEN1_X1: Link = ("2.5 GT/s PCIe", 1);
const GEN4_X4: Link = ("16.0 GT/s PCIe", 4);
const GEN4_X8: Link = ("16.0 GT/s PCIe", 8);
const GEN4_X16: Link = ("16.0 GT/s PCIe", 16);

struct Sysfs(Folder);

/// The folder of a root complex or of a PCI function.
struct Place<'a>(&'a Folder, String);

impl Place<'_> {
    /// Adds a bridge behind this. Its `address` lacks the domain.
    fn port(&self, address: &str, vendor: &str, most: Link, current: Link) -> Self {
        let port = Self(self.0, format!("{}/0000:{address}", self.1));
        fs::create_dir_all(self.0.path(&port.1)).unwrap();
        let listed = self.0.path(&format!("sys/bus/pci/devices/0000:{address}"));
        std::os::unix::fs::symlink(format!("../../../../{}", port.1), listed).unwrap();
        for (which, (speed, width)) in [("max", most), ("current", current)] {
            port.set(&format!("{which}_link_speed"), speed);
            port.set(&format!("{which}_link_width"), &width.to_string());
        }
        port.set("vendor", vendor);
        port.set("class", "0x060400");
        port.set("numa_node", "-1");
        port
    }

    fn card(&self, address: &str, vendor: &str, most: Link, current: Link) -> Self {
        let card = self.port(address, vendor, most, current);
        card.set("class", "0x030000");
        card
    }

    fn with(self, name: &str, value: &str) -> Self {
        self.set(name, value);
        self
    }

    fn set(&self, name: &str, value: &str) {
        (self.0).write(&format!("{}/{name}", self.1), format!("{value}\n"));
    }
}

impl Sysfs {
    fn new() -> Self {
        let folder = Folder::new();
        fs::create_dir_all(folder.path("sys/bus/pci/devices")).unwrap();
        Self(folder)
    }

    fn root(&self, bus: &str) -> Place<'_> {
        Place(&self.0, format!("sys/devices/pci0000:{bus}"))
    }

    /// The lines of the tree, and the warnings.
    fn drawn(&self) -> (Vec<String>, Vec<String>) {
        let outcome = Outcome::of(&mut self.0.command("devices --devices cpu --sysfs sys"));
        assert_eq!(outcome.status, Some(0), "{outcome:#?}");
        let lines = outcome.stdout.lines().skip_while(|&line| line != "PCIe");
        let tree = lines.skip(1).take_while(|line| !line.is_empty());
        let warnings =
            (outcome.stderr.lines()).filter_map(|line| line.strip_prefix("warning: the "));
        (
            tree.map(|line| line[2..].to_owned()).collect(),
            warnings.map(str::to_owned).collect(),
        )
    }

    fn json(&self) -> Value {
        self.0.json("devices --devices cpu --sysfs sys")
    }
}

#[test]
fn idle_cards_and_the_switches_inside_cards_are_no_reason_to_warn() {
    let (sysfs, idle) = (Sysfs::new(), ("2.5 GT/s PCIe", 16));
    let root = sysfs.root("00");
    let slot = root.port("00:01.0", RYZEN, ("32.0 GT/s PCIe", 16), idle);
    slot.card("01:00.0", NVIDIA, GEN4_X16, idle);
    let audio = slot.port("01:00.1", NVIDIA, GEN4_X16, idle);
    audio.set("class", "0x040300");
    root.card("00:02.0", INTEL, ("Unknown", 255), ("Unknown", 0));
    root.port("00:03.0", RYZEN, GEN4_X16, GEN4_X8)
        .port("02:00.0", INTEL, GEN4_X8, GEN4_X8)
        .port("03:01.0", INTEL, GEN1_X1, GEN1_X1)
        .card("04:00.0", INTEL, GEN1_X1, GEN1_X1);
    root.port("00:04.0", RYZEN, GEN4_X8, GEN4_X8)
        .port("05:00.0", AMD, GEN4_X8, GEN4_X8)
        .port("06:00.0", AMD, GEN4_X16, GEN4_X16)
        .card("07:00.0", AMD, GEN4_X16, GEN4_X16);
    // A server's management controller has a display too.
    root.card("00:05.0", "0x1a03", GEN1_X1, GEN1_X1);
    let (tree, warnings) = sysfs.drawn();
    let expected = [
        "root complex 0000:00",
        "├─ 4.0 x16  card 0000:01:00.0  (now at 1.0 x16)",
        "├─ no known link  card 0000:00:02.0",
        "├─ 4.0 x8   card 0000:04:00.0",
        "└─ 4.0 x8   card 0000:07:00.0",
    ];
    assert_eq!(tree, expected);
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn narrow_and_shared_links_are_warned_of() {
    let (sysfs, gen3_x16) = (Sysfs::new(), ("8 GT/s", 16));
    let root = sysfs.root("00");
    // An AMD card on a mining riser, whose GPU still shows a full link.
    root.port("00:01.0", RYZEN, GEN4_X16, GEN1_X1)
        .port("01:00.0", AMD, GEN4_X16, GEN1_X1)
        .port("02:00.0", AMD, GEN4_X16, GEN4_X16)
        .card("03:00.0", AMD, GEN4_X16, GEN4_X16)
        .set("numa_node", "0");
    // A card behind the chipset.
    root.port("00:02.0", RYZEN, GEN4_X4, GEN4_X4)
        .port("04:00.0", RYZEN, GEN4_X8, GEN4_X4)
        .port("05:00.0", RYZEN, GEN4_X8, GEN4_X8)
        .card("06:00.0", NVIDIA, GEN4_X8, GEN4_X8);
    // Two behind a switch, on the other socket, as an old kernel spells it.
    let slot = sysfs.root("80").port("80:03.0", INTEL, gen3_x16, gen3_x16);
    let switch = slot.port("81:00.0", PLX, gen3_x16, gen3_x16);
    (switch.port("82:08.0", PLX, gen3_x16, gen3_x16))
        .card("83:00.0", NVIDIA, gen3_x16, gen3_x16)
        .set("numa_node", "1");
    (switch.port("82:10.0", PLX, gen3_x16, gen3_x16)).card("84:00.0", NVIDIA, GEN4_X16, gen3_x16);
    let (tree, warnings) = sysfs.drawn();
    let expected = [
        "root complex 0000:00, NUMA node 0",
        "├─ 4.0 x1   card 0000:03:00.0  (now at 1.0 x1)",
        "└─ 4.0 x4   switch 0000:04:00.0",
        "   └─ 4.0 x8   card 0000:06:00.0",
        "root complex 0000:80, NUMA node 1",
        "└─ 3.0 x16  switch 0000:81:00.0",
        "   ├─ 3.0 x16  card 0000:83:00.0",
        "   └─ 3.0 x16  card 0000:84:00.0",
    ];
    assert_eq!(tree, expected);
    let expected = [
        [
            "card at 0000:03:00.0",
            "4.0 x1 where it can do 4.0 x16",
            "riser",
        ],
        [
            "card at 0000:06:00.0 is behind",
            "4.0 x4",
            "6.5 of 13.0 GB/s",
        ],
        [
            "0000:83:00.0 and 0000:84:00.0 share",
            "0000:81:00.0",
            "13.0 of 26.0",
        ],
        [
            "card at 0000:84:00.0",
            "3.0 x16 where",
            "its slot allows no more",
        ],
        ["cards are on", "NUMA nodes 0 and 1", "shares"],
    ];
    assert_eq!(warnings.len(), expected.len(), "{warnings:#?}");
    for (warning, words) in warnings.iter().zip(expected) {
        assert!(words.iter().all(|it| warning.contains(it)), "{warning}");
    }
    let json = sysfs.json();
    assert_eq!(json["warnings"].as_array().unwrap().len(), expected.len());
    let switch = &json["pcie"][1]["children"][0];
    assert_eq!(switch["link"], json!({"generation": 3, "width": 16}));
    assert_eq!(switch["children"][1]["address"], "0000:84:00.0");
}

#[test]
fn i9_a_tunnel_has_no_known_speed_and_is_no_reason_to_warn() {
    let (sysfs, nominal, gen3_x4) = (Sysfs::new(), ("2.5 GT/s PCIe", 4), ("8.0 GT/s PCIe", 4));
    let root = sysfs.root("00");
    // A controller that no list has, which the kernel knows to be external.
    root.port("00:01.0", RYZEN, GEN1_X1, GEN1_X1)
        .port("01:00.0", "0x1b21", GEN1_X1, GEN1_X1)
        .with("removable", "removable")
        .port("02:00.0", "0x1b21", GEN4_X4, GEN4_X4)
        .card("03:00.0", NVIDIA, GEN4_X4, GEN4_X4)
        .set("removable", "removable");
    // Titan Ridge at both ends, under firmware that marks nothing. The host's has a real link, and
    // the enclosure's port is faster than it claims.
    root.port("00:02.0", INTEL, gen3_x4, gen3_x4)
        .port("04:00.0", INTEL, gen3_x4, gen3_x4)
        .with("device", "0x15ea")
        .port("05:01.0", INTEL, nominal, nominal)
        .with("device", "0x15ea")
        .port("06:00.0", INTEL, nominal, nominal)
        .with("device", "0x15ef")
        .port("07:01.0", INTEL, nominal, gen3_x4)
        .with("device", "0x15ef")
        .card("08:00.0", NVIDIA, gen3_x4, gen3_x4);
    // A switch that really is this slow.
    root.port("00:03.0", INTEL, nominal, nominal)
        .port("09:00.0", PLX, nominal, nominal)
        .port("0a:00.0", PLX, GEN4_X4, GEN4_X4)
        .card("0b:00.0", NVIDIA, GEN4_X4, GEN4_X4);
    let (tree, warnings) = sysfs.drawn();
    let expected = [
        "root complex 0000:00",
        "├─ tunnel   switch 0000:01:00.0  (USB4 or Thunderbolt; speed unknown)",
        "│  └─ 4.0 x4   card 0000:03:00.0",
        "├─ 3.0 x4   switch 0000:04:00.0",
        "│  └─ tunnel   switch 0000:06:00.0  (USB4 or Thunderbolt; speed unknown)",
        "│     └─ 3.0 x4   card 0000:08:00.0",
        "└─ 1.0 x4   switch 0000:09:00.0",
        "   └─ 4.0 x4   card 0000:0b:00.0",
    ];
    assert_eq!(tree, expected);
    assert!(
        matches!(&warnings[..], [only] if only.starts_with("card at 0000:0b:00.0 is behind")),
        "{warnings:#?}"
    );
    let switch = &sysfs.json()["pcie"][0]["children"][0];
    assert!(switch["tunnel"] == true && switch["link"].is_null());
}

#[test]
fn i9_an_idle_card_in_an_enclosure_has_no_known_link_and_is_no_reason_to_warn() {
    let (sysfs, nominal) = (Sysfs::new(), ("2.5 GT/s PCIe", 4));
    (sysfs.root("00").port("00:07.0", INTEL, nominal, nominal))
        .with("device", "0x9a23")
        .port("01:00.0", INTEL, nominal, nominal)
        .with("device", "0x15ef")
        .port("02:01.0", INTEL, nominal, nominal)
        .with("device", "0x15ef")
        .card("03:00.0", NVIDIA, GEN4_X16, nominal);
    let expected = [
        "root complex 0000:00",
        "└─ tunnel   switch 0000:01:00.0  (USB4 or Thunderbolt; speed unknown)",
        "   └─ no known link  card 0000:03:00.0  (now at 1.0 x4)",
    ];
    assert_eq!(sysfs.drawn(), (expected.map(str::to_owned).into(), vec![]));
}

#[test]
fn i9_vegas_bridges_are_part_of_the_card_while_its_gpu_sleeps() {
    let (sysfs, gen3_x16, asleep) = (Sysfs::new(), ("8.0 GT/s PCIe", 16), ("Unknown", 63));
    (sysfs.root("00").port("00:01.0", RYZEN, GEN4_X16, gen3_x16))
        .port("01:00.0", RYZEN, gen3_x16, gen3_x16)
        .with("device", "0x1470")
        .port("02:00.0", RYZEN, gen3_x16, gen3_x16)
        .with("device", "0x1471")
        .card("03:00.0", AMD, asleep, asleep);
    let expected = ["root complex 0000:00", "└─ 3.0 x16  card 0000:03:00.0"];
    assert_eq!(sysfs.drawn(), (expected.map(str::to_owned).into(), vec![]));
}

#[test]
fn i9_bridges_with_the_id_of_amds_processors_are_part_of_a_card_but_a_chipset_is_not() {
    let (sysfs, gen3_x16) = (Sysfs::new(), ("8.0 GT/s PCIe", 16));
    let root = sysfs.root("00");
    root.port("00:01.0", RYZEN, GEN4_X16, gen3_x16)
        .port("01:00.0", RYZEN, gen3_x16, gen3_x16)
        .with("device", "0x1470")
        .port("02:00.0", RYZEN, gen3_x16, gen3_x16)
        .with("device", "0x1471")
        .card("03:00.0", AMD, gen3_x16, gen3_x16);
    let slot = root.port("00:02.0", RYZEN, GEN4_X4, GEN4_X4);
    let chipset = slot.port("04:00.0", RYZEN, GEN4_X4, GEN4_X4);
    (chipset.port("05:00.0", RYZEN, GEN4_X4, GEN4_X4)).card("06:00.0", AMD, GEN4_X4, GEN4_X4);
    chipset.port("05:08.0", RYZEN, GEN4_X16, GEN4_X16);
    let expected = [
        "root complex 0000:00",
        "├─ 3.0 x16  card 0000:03:00.0",
        "└─ 4.0 x4   switch 0000:04:00.0",
        "   └─ 4.0 x4   card 0000:06:00.0",
    ];
    assert_eq!(sysfs.drawn(), (expected.map(str::to_owned).into(), vec![]));
}

#[test]
fn what_sysfs_lacks_is_left_unknown() {
    let sysfs = Sysfs::new();
    assert_eq!(sysfs.drawn().0, ["sysfs shows no card"]);
    let (root, asleep) = (sysfs.root("00"), ("Unknown", 63));
    root.port("00:01.0", INTEL, GEN4_X16, ("2.5 GT/s PCIe", 0))
        .card("01:00.0", NVIDIA, GEN4_X16, asleep);
    let slot = root.port("00:02.0", INTEL, GEN4_X16, GEN4_X8);
    let card = slot.card("02:00.0", NVIDIA, GEN4_X16, GEN4_X8);
    for name in ["max_link_speed", "current_link_width", "numa_node"] {
        fs::remove_file(sysfs.0.path(&card.1).join(name)).unwrap();
    }
    // Passed through to a virtual machine, with no port above it.
    root.card("00:03.0", NVIDIA, GEN4_X16, GEN4_X16);
    let removed = sysfs.0.path("sys/bus/pci/devices/0000:09:00.0");
    std::os::unix::fs::symlink("nowhere", removed).unwrap();
    let expected = [
        "root complex 0000:00",
        "├─ 4.0 x16  card 0000:01:00.0",
        "├─ 4.0 x8   card 0000:02:00.0",
        "└─ 4.0 x16  card 0000:00:03.0",
    ];
    assert_eq!(sysfs.drawn(), (expected.map(str::to_owned).into(), vec![]));
    (sysfs.0).refuses("devices --sysfs sys/bus", &["sys/bus", "bus/pci/devices"]);
}

#[test]
fn every_vulkan_device_is_in_one_device_group() {
    let json = Sysfs::new().json();
    let groups: Vec<Vec<usize>> = serde_json::from_value(json["device_groups"].clone()).unwrap();
    let mut members = groups.concat();
    members.sort_unstable();
    let devices = allfold::devices();
    let vulkan = (0..devices.len()).filter(|&index| devices[index].backend() == "vulkan");
    assert_eq!(members, Vec::from_iter(vulkan));
}
