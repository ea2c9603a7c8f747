//! How the driver and its cards behave, and which faults they have. `docs/testing.md` lists the names.

/// What a way of sharing memory does.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Sharing {
    #[default]
    Works,
    Refused,
    /// It reports success, and the data does not arrive.
    Zeros,
    /// It reports success, and one bit of each copy is wrong. Only for peers.
    Corrupt,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Kernels {
    #[default]
    Exact,
    /// One bit of each store is wrong.
    Wrong,
    /// No module loads.
    Refused,
    /// As `Wrong`, for kernels that are given another card's memory.
    WrongOnPeers,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Settings {
    pub(crate) driver: i32,
    pub(crate) init_error: u32,
    pub(crate) collects_violations: bool,

    pub(crate) capability: i32,
    pub(crate) memory_bytes: u64,
    pub(crate) lacks_pools: bool,
    pub(crate) implicit_syncs: bool,
    pub(crate) is_capturing: bool,
    pub(crate) seed: u64,
    /// The longest that an operation idles before it starts.
    pub(crate) delay_us: u64,
    pub(crate) peer: Sharing,
    pub(crate) host_import: Sharing,
    /// Whether only private anonymous pages are registered.
    pub(crate) refuses_shared_pages: bool,
    pub(crate) opaque_fd: Sharing,
    pub(crate) kernels: Kernels,
    /// These four count down, and strike on the way from 1 to 0.
    pub(crate) fail_allocation: u64,
    pub(crate) fail_operation: u64,
    pub(crate) lose_at_operation: u64,
    pub(crate) capture_at_operation: u64,
    pub(crate) is_lost: bool,
}

impl Settings {
    pub(crate) fn new() -> Self {
        Self {
            driver: 12000,
            capability: 86,
            memory_bytes: 8 << 30,
            ..Self::default()
        }
    }

    pub(crate) fn set(&mut self, name: &str, value: &str) -> Option<()> {
        let sharing = match value {
            "works" => Some(Sharing::Works),
            "refused" => Some(Sharing::Refused),
            "zeros" => Some(Sharing::Zeros),
            _ => None,
        };
        match (name, value) {
            ("driver", _) => self.driver = value.parse().ok()?,
            ("init-error", _) => self.init_error = value.parse().ok()?,
            ("violations", "abort" | "collect") => self.collects_violations = value == "collect",
            ("capability", _) => self.capability = value.parse().ok()?,
            ("memory-mb", _) => self.memory_bytes = u64::from(value.parse::<u32>().ok()?) << 20,
            ("pools", "on" | "off") => self.lacks_pools = value == "off",
            ("implicit-syncs", "on" | "off") => self.implicit_syncs = value == "on",
            ("capturing", "yes" | "no") => self.is_capturing = value == "yes",
            ("seed", _) => self.seed = value.parse().ok()?,
            ("delay-us", _) => self.delay_us = value.parse().ok()?,
            ("peer", "corrupt") => self.peer = Sharing::Corrupt,
            ("peer", _) => self.peer = sharing?,
            ("host-import", _) => self.host_import = sharing?,
            ("shared-pages", "works" | "refused") => self.refuses_shared_pages = value == "refused",
            ("opaque-fd", _) => self.opaque_fd = sharing?,
            ("kernels", "exact") => self.kernels = Kernels::Exact,
            ("kernels", "wrong") => self.kernels = Kernels::Wrong,
            ("kernels", "wrong-on-peers") => self.kernels = Kernels::WrongOnPeers,
            ("kernels", "refused") => self.kernels = Kernels::Refused,
            ("fail-allocation", _) => self.fail_allocation = value.parse().ok()?,
            ("fail-operation", _) => self.fail_operation = value.parse().ok()?,
            ("lose-at-operation", _) => self.lose_at_operation = value.parse().ok()?,
            ("capture-at-operation", _) => self.capture_at_operation = value.parse().ok()?,
            ("lost", "yes" | "no") => self.is_lost = value == "yes",
            _ => return None,
        }
        Some(())
    }
}

/// Takes one step of a countdown, and says whether it was the last.
pub(crate) fn strikes(countdown: &mut u64) -> bool {
    let is_last = *countdown == 1;
    *countdown = countdown.saturating_sub(1);
    is_last
}
