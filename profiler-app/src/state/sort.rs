//! The orders of the tables of collectives and of kernels.

use allfold_trace::{Collective, Kernel};

/// What a table can be sorted by.
pub(crate) trait Key: Copy + PartialEq {
    /// What it is sorted by at first.
    const FIRST: Self;

    /// Whether a first click puts the least on top.
    fn ascends(self) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CollectiveKey {
    Name,
    Start,
    Size,
    Duration,
    Waiting,
    Transfer,
    BusBandwidth,
    Lateness,
    /// The part of its duration that a collective spent waiting.
    WaitingShare,
}

impl Key for CollectiveKey {
    const FIRST: Self = Self::Duration;

    fn ascends(self) -> bool {
        matches!(self, Self::Name | Self::Start)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KernelKey {
    Name,
    Kind,
    Count,
    Total,
    Mean,
    P99,
    Spread,
}

impl Key for KernelKey {
    const FIRST: Self = Self::Total;

    fn ascends(self) -> bool {
        matches!(self, Self::Name | Self::Kind)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sort<K> {
    pub(crate) key: K,
    pub(crate) descends: bool,
}

impl<K: Key> Default for Sort<K> {
    fn default() -> Self {
        Self {
            key: K::FIRST,
            descends: !K::FIRST.ascends(),
        }
    }
}

impl<K: Key> Sort<K> {
    /// Choosing the same key again reverses the order.
    pub(crate) fn choose(&mut self, key: K) {
        let descends = match key == self.key {
            true => !self.descends,
            false => !key.ascends(),
        };
        *self = Self { key, descends };
    }

    /// The indices of `rows`, in the order of their `figure`.
    fn by<'a, T, F: Ord>(self, rows: &'a [T], figure: impl Fn(&'a T) -> F) -> Vec<usize> {
        let mut order: Vec<_> = (0..rows.len()).collect();
        order.sort_by_cached_key(|&index| figure(&rows[index]));
        if self.descends {
            order.reverse();
        }
        order
    }
}

impl Sort<CollectiveKey> {
    pub(crate) fn of_collectives(self, rows: &[Collective]) -> Vec<usize> {
        let figure: fn(&Collective) -> i64 = match self.key {
            CollectiveKey::Name => return self.by(rows, |c| &c.operation),
            CollectiveKey::Start => |c| c.time_ns.start,
            CollectiveKey::Size => |c| c.bytes.map_or(-1, |bytes| bytes as i64),
            CollectiveKey::Duration => Collective::duration_ns,
            CollectiveKey::Waiting => |c| c.split.waiting_ns,
            CollectiveKey::Transfer => |c| c.split.transfer_ns,
            CollectiveKey::BusBandwidth => |c| c.bus_bandwidth().map_or(-1, |rate| rate as i64),
            CollectiveKey::Lateness => |c| c.late_ns,
            CollectiveKey::WaitingShare => {
                |c| (c.split.waiting_ns as f64 * 1e6 / c.duration_ns() as f64) as i64
            }
        };
        self.by(rows, figure)
    }
}

impl Sort<KernelKey> {
    pub(crate) fn of_kernels(self, rows: &[Kernel]) -> Vec<usize> {
        let figure: fn(&Kernel) -> i64 = match self.key {
            KernelKey::Name => return self.by(rows, |kernel| &kernel.name),
            KernelKey::Kind => return self.by(rows, |kernel| (kernel.is_scope, kernel.kind)),
            KernelKey::Count => |kernel| kernel.count as i64,
            KernelKey::Total => |kernel| kernel.total_ns,
            KernelKey::Mean => Kernel::mean_ns,
            KernelKey::P99 => |kernel| kernel.p99_ns,
            KernelKey::Spread => |kernel| kernel.spread_ns.unwrap_or(-1),
        };
        self.by(rows, figure)
    }
}
