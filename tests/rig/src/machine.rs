//! The cards that one Vulkan instance sees. Machines share nothing, so each test has its own
//! faults, counts and violations.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ash::vk;
use parking_lot::{Mutex, RwLock};

use crate::checks::{Callers, Ownership};
use crate::settings::{Settings, strikes};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    General,
    Compute,
    Transfer,
}

pub(crate) struct Profile {
    pub(crate) name: &'static str,
    pub(crate) vendor: u32,
    /// Each family, with its number of queues.
    pub(crate) families: &'static [(Family, u32)],
    /// Whether two submits at once are a violation even on different queues of a device.
    pub(crate) serial_submits: bool,
    /// Whether allocations succeed on full heaps, and a submit then loses the card.
    pub(crate) overcommits: bool,
    /// How the setting of this name begins.
    refuses_shared_pages: bool,
}

static PROFILES: [Profile; 3] = [
    Profile {
        name: "nvidia",
        vendor: 0x10de,
        serial_submits: true,
        refuses_shared_pages: false,
        overcommits: false,
        families: &[
            (Family::General, 16),
            (Family::Transfer, 2),
            (Family::Compute, 8),
        ],
    },
    Profile {
        name: "radv",
        vendor: 0x1002,
        serial_submits: false,
        overcommits: true,
        refuses_shared_pages: true,
        families: &[(Family::General, 1), (Family::Compute, 4)],
    },
    Profile {
        name: "intel",
        vendor: 0x8086,
        serial_submits: false,
        overcommits: false,
        refuses_shared_pages: false,
        families: &[(Family::General, 1)],
    },
];

/// These two are in the order of [`Family`].
pub(crate) const BATCHES: [&str; 3] = ["general batches", "compute batches", "transfer batches"];
pub(crate) const BYTES: [&str; 3] = ["general bytes", "compute bytes", "transfer bytes"];
const OTHER_COUNTS: [&str; 17] = [
    "dispatches",
    "bus bytes",
    "imported pages",
    "exported memory",
    "imported memory",
    "exported timelines",
    "imported timelines",
    "timeline waits",
    "imported waits",
    "allocations",
    "failed allocations",
    "live devices",
    "live memory",
    "live bytes",
    "live host bytes",
    "live imported bytes",
    "live objects",
];

pub(crate) struct Machine {
    pub(crate) cards: Vec<Arc<Card>>,
    pub(crate) ownership: Mutex<Ownership>,
    /// The calls that are destroying a device.
    pub(crate) closing: Callers,
    /// `None` where no test is there to collect them.
    pub(crate) violations: Option<Mutex<Vec<String>>>,
}

pub(crate) struct Card {
    pub(crate) index: usize,
    pub(crate) profile: &'static Profile,
    pub(crate) settings: Mutex<Settings>,
    counts: Mutex<HashMap<&'static str, i64>>,
    lost: AtomicBool,
    /// Held while a batch runs. Once it hears of a loss, the program may free what batches use.
    running: RwLock<()>,
    /// When the bus is next free, towards the card and away from it.
    bus: Mutex<[Instant; 2]>,
}

/// A number that nothing else in the process has, for handles and identities.
pub(crate) fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Machine {
    /// `description` is a comma-separated list of profiles, then any settings.
    pub(crate) fn new(description: &str, collects: bool) -> Result<Self, String> {
        let (cards, settings) = description.split_once(' ').unwrap_or((description, ""));
        let cards = cards
            .split(',')
            .enumerate()
            .map(|(i, name)| Card::new(i, name));
        let machine = Self {
            cards: cards.collect::<Result<_, _>>()?,
            ownership: Mutex::default(),
            closing: Callers::default(),
            violations: collects.then(Mutex::default),
        };
        machine.set(settings).map(|()| machine)
    }

    /// Applies each `name=value` to all cards, and each `2.name=value` to that card.
    pub(crate) fn set(&self, settings: &str) -> Result<(), String> {
        let apply = |setting: &str| {
            let (name, value) = setting.split_once('=')?;
            let (cards, name) = match name.split_once('.') {
                Some((index, name)) => (
                    std::slice::from_ref(self.cards.get(index.parse::<usize>().ok()?)?),
                    name,
                ),
                None => (&self.cards[..], name),
            };
            cards
                .iter()
                .try_for_each(|card| card.settings.lock().set(name, value))
        };
        settings.split_whitespace().try_for_each(|setting| {
            apply(setting).ok_or_else(|| format!("{setting:?} is not a setting of this machine"))
        })
    }

    /// Whether the driver of `card` takes another logical device.
    pub(crate) fn may_open(&self, card: &Card) -> bool {
        let settings = *card.settings.lock();
        let alike = (self.cards.iter()).filter(|other| other.profile.name == card.profile.name);
        let open: i64 = alike.filter_map(|other| other.count("live devices")).sum();
        !settings.refuses_to_open && settings.max_devices.is_none_or(|most| open < most)
    }

    pub(crate) fn report(&self, card: &Card, violation: impl std::fmt::Display) {
        if card.settings.lock().unchecked {
            return;
        }
        let violation = format!("card {}: {violation}", card.index);
        match &self.violations {
            Some(violations) => violations.lock().push(violation),
            None => {
                eprintln!("allfold rig: {violation}");
                std::process::abort();
            }
        }
    }
}

impl Card {
    fn new(index: usize, name: &str) -> Result<Arc<Self>, String> {
        let profile = PROFILES.iter().find(|profile| profile.name == name);
        let profile = profile.ok_or_else(|| format!("{name:?} is not nvidia, radv or intel"))?;
        let names = BATCHES.into_iter().chain(BYTES).chain(OTHER_COUNTS);
        Ok(Arc::new(Self {
            index,
            profile,
            settings: Mutex::new(Settings {
                refuses_shared_pages: profile.refuses_shared_pages,
                ..Settings::default()
            }),
            counts: Mutex::new(names.map(|name| (name, 0)).collect()),
            lost: AtomicBool::new(false),
            running: RwLock::new(()),
            bus: Mutex::new([Instant::now(); 2]),
        }))
    }

    pub(crate) fn add(&self, count: &'static str, amount: i64) {
        *self.counts.lock().get_mut(count).expect("a listed count") += amount;
    }

    pub(crate) fn count(&self, name: &str) -> Option<i64> {
        self.counts.lock().get(name).copied()
    }

    /// Fails if this is the allocation that is to fail.
    pub(crate) fn allocate(&self) -> Result<(), vk::Result> {
        if !strikes(&mut self.settings.lock().fail_allocation) {
            self.add("allocations", 1);
            return Ok(());
        }
        self.add("failed allocations", 1);
        Err(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY)
    }

    /// The bytes in use of the device-local heap, and of the host's.
    pub(crate) fn heap_usage(&self) -> [u64; 2] {
        let counts = self.counts.lock();
        let (all, host) = (counts["live bytes"], counts["live host bytes"]);
        [all - host, host].map(|bytes| bytes.max(0) as u64)
    }

    /// Fails if the heap has no room for `bytes`, on a card that says so.
    pub(crate) fn check_heap(&self, bytes: u64, on_host: bool) -> Result<(), vk::Result> {
        let limit = (self.settings.lock().memory_mb).filter(|_| !self.profile.overcommits);
        match limit.is_some_and(|mb| self.heap_usage()[usize::from(on_host)] + bytes > mb << 20) {
            true => Err(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY),
            false => Ok(()),
        }
    }

    /// Loses the card if its memory can't all be resident. Device memory may move to the host's heap.
    pub(crate) fn make_resident(&self) {
        let (limit, [local, host]) = (self.settings.lock().memory_mb, self.heap_usage());
        if limit.is_some_and(|mb| host > mb << 20 || local + host > 2 * (mb << 20)) {
            self.lose();
        }
    }

    pub(crate) fn lose(&self) {
        let _idle = self.running.write();
        self.lost.store(true, Ordering::Release);
    }

    pub(crate) fn dwell(&self) {
        let micros = self.settings.lock().dwell_us;
        std::thread::sleep(Duration::from_micros(micros));
    }

    pub(crate) fn alive(&self) -> Result<(), vk::Result> {
        match self.lost.load(Ordering::Acquire) {
            true => Err(vk::Result::ERROR_DEVICE_LOST),
            false => Ok(()),
        }
    }

    /// Runs a batch, unless the card is lost or this batch is the one that loses it.
    pub(crate) fn run(&self, batch: impl FnOnce()) -> Result<(), vk::Result> {
        if strikes(&mut self.settings.lock().lose_at_batch) {
            self.lose();
        }
        let _running = self.running.read();
        self.alive().map(|()| batch())
    }

    /// Books the bus for `bytes`, after what other queues have booked, and says when they arrive.
    pub(crate) fn cross_bus(&self, bytes: u64, to_host: bool) -> Instant {
        self.add("bus bytes", bytes as i64);
        let time_ns = (bytes * 1000).checked_div(self.settings.lock().bus_mb_per_s);
        let free = &mut self.bus.lock()[usize::from(to_host)];
        *free = Instant::now().max(*free) + Duration::from_nanos(time_ns.unwrap_or(0));
        *free
    }
}
