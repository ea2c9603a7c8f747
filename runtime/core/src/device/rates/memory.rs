//! How fast the host's threads read and write memory.
#![expect(unsafe_code, reason = "copies between pages of its own")]

use std::sync::OnceLock;
use std::time::Instant;

use allfold_plan::Host;

use crate::device::backend::Pages;
use crate::{Result, host};

/// A copy of this size is shared among the threads and writes past the caches. So when it goes back
/// and forth it also reads from memory, however large the caches are.
const ALL_BYTES: usize = 16 << 20;

/// A copy of this size stays on one thread, and fits its caches.
const PIECE_BYTES: usize = 256 << 10;

/// `typical`, with the rates of this machine if it has the memory to measure them.
pub(super) fn measured(typical: Host) -> Host {
    static HOST: OnceLock<Host> = OnceLock::new();
    *HOST.get_or_init(|| measure(typical).unwrap_or(typical))
}

fn measure(typical: Host) -> Result<Host> {
    let pages = [Pages::new(ALL_BYTES as u64)?, Pages::new(ALL_BYTES as u64)?];
    let rate = |to: usize, offset_bytes: usize, bytes: usize| {
        assert!(offset_bytes + bytes <= ALL_BYTES);
        let [from, to] = [1 - to, to].map(|it| pages[it].data().wrapping_add(offset_bytes));
        let start = Instant::now();
        // SAFETY: the range is within both mappings, which are apart and no one else's.
        unsafe { host::copy(from, to, bytes) };
        2.0 * bytes as f64 / start.elapsed().as_nanos().max(1) as f64
    };
    // The first two rounds mostly fault the pages in.
    let all = best((0..5).map(|round| rate(round % 2, 0, ALL_BYTES)));
    // These read what the last round wrote past the caches.
    let thread = best((0..8).map(|piece| rate(1, piece * PIECE_BYTES, PIECE_BYTES)));
    let cached = best((0..8).map(|_| rate(0, 0, PIECE_BYTES)));
    Ok(Host {
        thread_bytes_per_ns: thread,
        cached_bytes_per_ns: cached.max(thread),
        // A busy machine holds up the long copies, and misses some of the short ones.
        memory_bytes_per_ns: all.max(thread),
        ..typical
    })
}

fn best(rates: impl Iterator<Item = f64>) -> f64 {
    rates.fold(0.0, f64::max)
}
