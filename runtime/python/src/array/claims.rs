//! The arrays that pending calls have yet to fill from a copy.
//!
//! The library keeps two calls off the same bytes, but sees only the copy. Without this, a forgotten
//! `wait` would be an error for some arrays and ranks, and a wrong result for others.

use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Array;

/// Lasts until its call has filled its arrays.
pub(crate) type Claim = Arc<()>;

/// One group's.
#[derive(Default)]
pub(crate) struct Claims(Mutex<Vec<(Range<usize>, Weak<()>)>>);

impl Claims {
    pub(crate) fn add(&self, bytes: impl IntoIterator<Item = Range<usize>>, claim: &Weak<()>) {
        (self.0.lock()).extend(bytes.into_iter().map(|bytes| (bytes, claim.clone())));
    }

    pub(crate) fn touches(&self, array: &Array) -> bool {
        let (own, mut claims) = (array.first_run(), self.0.lock());
        claims.retain(|(_, claim)| claim.strong_count() > 0);
        (claims.iter()).any(|(bytes, _)| bytes.start.max(own.start) < bytes.end.min(own.end))
    }
}

impl Array {
    /// The addresses that stand for it. Two views may be interleaved and share nothing, so its span can't.
    pub(crate) fn first_run(&self) -> Range<usize> {
        self.address..self.address + self.layout.run_bytes
    }
}
