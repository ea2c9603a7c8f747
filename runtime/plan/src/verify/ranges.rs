//! A value for every byte of a buffer, stored by range.

use std::collections::BTreeMap;
use std::ops::Range;

/// Each entry holds from its key to the next key.
#[derive(Clone)]
pub(super) struct RangeMap<T>(BTreeMap<u64, T>);

impl<T: Clone> RangeMap<T> {
    pub(super) fn new(everywhere: T) -> Self {
        Self(BTreeMap::from([(0, everywhere)]))
    }

    /// The entries that make up exactly `range`, with their starts.
    pub(super) fn cut(&mut self, range: Range<u64>) -> impl Iterator<Item = (&u64, &mut T)> {
        for at in [range.start, range.end] {
            let (_, value) = (self.0.range(..=at).next_back()).expect("there is an entry at 0");
            self.0.insert(at, value.clone());
        }
        self.0.range_mut(range)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&u64, &T)> {
        self.0.iter()
    }
}
