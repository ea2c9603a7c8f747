//! How a card behaves, and which faults it has. `docs/testing.md` lists the names.

/// What importing memory does.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Import {
    #[default]
    Works,
    Refused,
    /// It reports success, and gives memory that no one else sees.
    Zeros,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Settings {
    pub(crate) seed: u64,
    /// The longest that a batch idles before it starts.
    pub(crate) delay_us: u64,
    /// The speed of the bus in each direction, or 0 for that of memory.
    pub(crate) bus_mb_per_s: u64,
    /// How long the caller stays in a submit, a wait for idle, or a device's creation or destruction.
    pub(crate) dwell_us: u64,
    pub(crate) short_timestamps: bool,
    pub(crate) is_integrated: bool,
    pub(crate) refuses_to_open: bool,
    /// The most logical devices on all cards of this profile together.
    pub(crate) max_devices: Option<i64>,
    /// The size of each heap, if allocations are held to it.
    pub(crate) memory_mb: Option<u64>,
    /// The most that one batch may dispatch, and copy or fill, before the card is reset.
    pub(crate) watchdog_workgroups: Option<u64>,
    pub(crate) watchdog_mb: Option<u64>,
    pub(crate) host_import: Import,
    /// Whether only private anonymous pages are imported.
    pub(crate) refuses_shared_pages: bool,
    pub(crate) opaque_fd: Import,
    /// These two count down, and strike on the way from 1 to 0.
    pub(crate) fail_allocation: u64,
    pub(crate) lose_at_batch: u64,
    /// Whether a wait for the timelines of a lost card succeeds, as the specification allows.
    pub(crate) quiet_loss: bool,
    pub(crate) unchecked: bool,
}

impl Settings {
    pub(crate) fn set(&mut self, name: &str, value: &str) -> Option<()> {
        let import = match value {
            "works" => Some(Import::Works),
            "refused" => Some(Import::Refused),
            "zeros" => Some(Import::Zeros),
            _ => None,
        };
        match (name, value) {
            ("seed", _) => self.seed = value.parse().ok()?,
            ("delay-us", _) => self.delay_us = value.parse().ok()?,
            ("bus-mb-per-s", _) => self.bus_mb_per_s = value.parse().ok()?,
            ("dwell-us", _) => self.dwell_us = value.parse().ok()?,
            ("kind", "discrete" | "integrated") => self.is_integrated = value == "integrated",
            ("open", "works" | "refused") => self.refuses_to_open = value == "refused",
            ("max-devices", _) => self.max_devices = Some(value.parse().ok()?),
            ("memory-mb", _) => self.memory_mb = Some(value.parse().ok()?),
            ("watchdog-workgroups", _) => self.watchdog_workgroups = Some(value.parse().ok()?),
            ("watchdog-mb", _) => self.watchdog_mb = Some(value.parse().ok()?),
            ("timestamp-bits", "36" | "64") => self.short_timestamps = value == "36",
            ("host-import", _) => self.host_import = import?,
            ("shared-pages", "works" | "refused") => self.refuses_shared_pages = value == "refused",
            ("opaque-fd", _) => self.opaque_fd = import?,
            ("fail-allocation", _) => self.fail_allocation = value.parse().ok()?,
            ("lose-at-batch", _) => self.lose_at_batch = value.parse().ok()?,
            ("loss", "reported" | "quiet") => self.quiet_loss = value == "quiet",
            ("checks", "on" | "off") => self.unchecked = value == "off",
            _ => return None,
        }
        Some(())
    }

    pub(crate) fn heap_bytes(&self) -> u64 {
        self.memory_mb.unwrap_or(8192) << 20
    }

    pub(crate) fn timestamp_bits(&self) -> u32 {
        if self.short_timestamps { 36 } else { 64 }
    }
}

/// Takes one step of a countdown, and says whether it was the last.
pub(crate) fn strikes(countdown: &mut u64) -> bool {
    let is_last = *countdown == 1;
    *countdown = countdown.saturating_sub(1);
    is_last
}
