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
    pub(crate) short_timestamps: bool,
    pub(crate) host_import: Import,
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
            ("timestamp-bits", "36" | "64") => self.short_timestamps = value == "36",
            ("host-import", _) => self.host_import = import?,
            ("opaque-fd", _) => self.opaque_fd = import?,
            ("fail-allocation", _) => self.fail_allocation = value.parse().ok()?,
            ("lose-at-batch", _) => self.lose_at_batch = value.parse().ok()?,
            ("loss", "reported" | "quiet") => self.quiet_loss = value == "quiet",
            ("checks", "on" | "off") => self.unchecked = value == "off",
            _ => return None,
        }
        Some(())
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
