//! The order of the table of collectives.

use allfold_trace::Collective;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SortKey {
    Name,
    Start,
    Size,
    Duration,
    Waiting,
    Transfer,
    Lateness,
    /// The part of its duration that a collective spent waiting.
    WaitingShare,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sort {
    pub(crate) key: SortKey,
    pub(crate) descends: bool,
}

impl Default for Sort {
    /// The longest first.
    fn default() -> Self {
        Self {
            key: SortKey::Duration,
            descends: true,
        }
    }
}

impl Sort {
    /// The indices of `collectives`, in this order.
    pub(crate) fn order(self, collectives: &[Collective]) -> Vec<usize> {
        let mut order: Vec<_> = (0..collectives.len()).collect();
        let mut sort_by = |figure: fn(&Collective) -> i64| {
            order.sort_by_cached_key(|&index| figure(&collectives[index]));
        };
        match self.key {
            SortKey::Name => order.sort_by_key(|&index| &collectives[index].operation),
            SortKey::Start => sort_by(|c| c.time_ns.start),
            SortKey::Size => sort_by(|c| c.bytes.map_or(-1, |bytes| bytes as i64)),
            SortKey::Duration => sort_by(Collective::duration_ns),
            SortKey::Waiting => sort_by(|c| c.split.waiting_ns),
            SortKey::Transfer => sort_by(|c| c.split.transfer_ns),
            SortKey::Lateness => sort_by(|c| c.late_ns),
            SortKey::WaitingShare => {
                sort_by(|c| (c.split.waiting_ns as f64 * 1e6 / c.duration_ns() as f64) as i64);
            }
        }
        if self.descends {
            order.reverse();
        }
        order
    }

    /// Choosing the same key again reverses the order. Names and starts begin upwards, and the
    /// others downwards.
    pub(crate) fn choose(&mut self, key: SortKey) {
        let descends = if key == self.key {
            !self.descends
        } else {
            !matches!(key, SortKey::Name | SortKey::Start)
        };
        *self = Self { key, descends };
    }
}
