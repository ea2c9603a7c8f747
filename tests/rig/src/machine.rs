//! The cards that one Vulkan instance sees. Machines share nothing, so each test has its own
//! faults, counts and violations.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ash::vk;
use parking_lot::{Mutex, RwLock};

use crate::checks::Ownership;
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
}

static PROFILES: [Profile; 3] = [
    Profile {
        name: "nvidia",
        vendor: 0x10de,
        families: &[
            (Family::General, 16),
            (Family::Transfer, 2),
            (Family::Compute, 8),
        ],
    },
    Profile {
        name: "radv",
        vendor: 0x1002,
        families: &[(Family::General, 1), (Family::Compute, 4)],
    },
    Profile {
        name: "intel",
        vendor: 0x8086,
        families: &[(Family::General, 1)],
    },
];

/// These two are in the order of [`Family`].
pub(crate) const BATCHES: [&str; 3] = ["general batches", "compute batches", "transfer batches"];
pub(crate) const BYTES: [&str; 3] = ["general bytes", "compute bytes", "transfer bytes"];
const OTHER_COUNTS: [&str; 14] = [
    "dispatches",
    "bus bytes",
    "imported pages",
    "exported memory",
    "imported memory",
    "exported timelines",
    "imported timelines",
    "timeline waits",
    "imported waits",
    "failed allocations",
    "live devices",
    "live memory",
    "live bytes",
    "live objects",
];

pub(crate) struct Machine {
    pub(crate) cards: Vec<Arc<Card>>,
    pub(crate) ownership: Mutex<Ownership>,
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
        let names = BATCHES.into_iter().chain(BYTES).chain(OTHER_COUNTS);
        Ok(Arc::new(Self {
            index,
            profile: profile.ok_or_else(|| format!("{name:?} is not nvidia, radv or intel"))?,
            settings: Mutex::default(),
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
            return Ok(());
        }
        self.add("failed allocations", 1);
        Err(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY)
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
            let _idle = self.running.write();
            self.lost.store(true, Ordering::Release);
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
