//! Finds the fingerprints most like a query, by Tanimoto similarity, in a library four times as large
//! as the memory that it may use. Each batch is sharded over the devices, a fingerprint to a row. The
//! broadcast and the reductions chain on their queues with no sync call, while another thread keeps
//! those queues busy.
//!
//! ```sh
//! cargo run --release --example similarity -- [DEVICES]
//! ```

mod noise;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use allfold::wgpu30::{BufferExt, RankExt};
use allfold::{Group, Kernel, Result};

const WORDS: usize = 32;
const CAP_BYTES: usize = 64 << 20;
const LIBRARY: usize = 4 * CAP_BYTES / (4 * WORDS);
const BATCH: usize = LIBRARY / 32;
const MATCHES: usize = 10;

/// The bits that a word shares with the query's, and in the upper half those that either has.
const COUNT: &str = "
    @group(0) @binding(0) var<storage> query: array<u32>;

    fn each(word: u32) -> u32 {
        return countOneBits(word & query[column()]) + (countOneBits(word | query[column()]) << 16u);
    }";

const TANIMOTO: &str =
    "fn each(counts: u32) -> f32 { return f32(counts & 0xffffu) / f32(counts >> 16u); }";

/// A fingerprint's similarity, and its number.
type Match = (f32, usize);

fn main() -> Result<()> {
    let builder = match std::env::args().nth(1) {
        Some(list) => Group::builder().devices(list),
        None => Group::builder().ranks(3),
    };
    let group = builder.one_process().build()?;
    let kernels = [group.kernel(COUNT)?, group.kernel(TANIMOTO)?];
    // A driver's compiler takes memory of its own, so that runs before the count begins.
    search(&group, &kernels, BATCH)?;
    let (before_bytes, is_done) = (resident_bytes("VmRSS:"), AtomicBool::new(false));

    let found = std::thread::scope(|scope| {
        let other_work = scope.spawn(|| keep_busy(&group, &is_done));
        let outcome = search(&group, &kernels, LIBRARY);
        is_done.store(true, Ordering::Relaxed);
        other_work.join().expect("it does not panic").and(outcome)
    })?;
    // On a software driver this counts the devices' buffers twice.
    let peak_bytes = 4 * BATCH * (WORDS + 1) + resident_bytes("VmHWM:") - before_bytes;
    assert!(peak_bytes <= CAP_BYTES, "it took {peak_bytes} bytes");

    println!(
        "the best of {LIBRARY} fingerprints, found in {} MiB:",
        peak_bytes >> 20
    );
    for ((tanimoto, number), (expected, _)) in
        found.into_iter().zip(best((0..LIBRARY).map(on_host)))
    {
        assert!((tanimoto - expected).abs() < 1e-5 && (on_host(number).0 - expected).abs() < 1e-5);
        println!("{number:8}  Tanimoto {tanimoto:.3}");
    }
    Ok(())
}

/// The best matches among the first `len` fingerprints.
fn search(group: &Group, [count, tanimoto]: &[Kernel; 2], len: usize) -> Result<Vec<Match>> {
    let queries = group.ranks().iter().map(|rank| rank.zeros(WORDS));
    let queries = queries.collect::<Result<Vec<_>>>()?;
    queries[0].write(&fingerprint(0))?;
    group.broadcast(&queries, 0)?;
    let mut matches = Vec::new();
    for first in (0..len).step_by(BATCH) {
        let words = Vec::from_iter((first..first + BATCH).flat_map(fingerprint));
        let batch = group.shard_rows(&words, WORDS)?;
        let counts = count.map::<u32>((&batch, &queries))?.each_row().sum()?;
        let top = tanimoto.map::<f32>(&counts)?.top_k(MATCHES)?;
        matches.extend(
            (top.values.into_iter()).zip(top.indices.iter().map(|&row| first + row as usize)),
        );
    }
    Ok(best(matches))
}

fn best(matches: impl IntoIterator<Item = Match>) -> Vec<Match> {
    let mut matches = Vec::from_iter(matches);
    matches.sort_by(|a, b| b.0.total_cmp(&a.0));
    matches[..MATCHES].to_vec()
}

/// The query is number 0, and every 20,011th is a more or less distant copy of it.
fn fingerprint(number: usize) -> [u32; WORDS] {
    let kept = match number % 20_011 {
        0 => WORDS - number % WORDS,
        _ => 0,
    };
    std::array::from_fn(|word| {
        let index = if word < kept {
            word
        } else {
            number * WORDS + word
        };
        noise::bits(0, index) & noise::bits(1, index)
    })
}

fn on_host(number: usize) -> Match {
    static QUERY: std::sync::LazyLock<[u32; WORDS]> = std::sync::LazyLock::new(|| fingerprint(0));
    let words = fingerprint(number).into_iter().zip(*QUERY);
    let both: u32 = words.clone().map(|(a, b)| (a & b).count_ones()).sum();
    let either: u32 = words.map(|(a, b)| (a | b).count_ones()).sum();
    (both as f32 / either as f32, number)
}

fn keep_busy(group: &Group, is_done: &AtomicBool) -> Result<()> {
    for rank in group.ranks().iter().cycle() {
        if is_done.load(Ordering::Relaxed) {
            break;
        }
        let scratch = rank.zeros::<u8>(64 << 10)?;
        let mut encoder = rank.device()?.create_command_encoder(&Default::default());
        encoder.clear_buffer(scratch.parts()?[0].0, 0, None);
        rank.queue()?.submit([encoder.finish()]);
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// A figure from Linux's account of this process. Elsewhere only the devices' buffers count.
fn resident_bytes(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    kib.and_then(|kib| kib.parse::<usize>().ok()).unwrap_or(0) << 10
}
