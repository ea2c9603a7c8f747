//! The memory that a job takes beyond its buffers, and messages of more than 4 GiB.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use allfold::{Algorithm, Buffer, Engine, Group, Link, Memory, Op, Result};

use super::launch::in_jobs;
use crate::harness::Driver::*;
use crate::harness::buffers::{expect_all, upload};
use crate::harness::job::Transport::*;
use crate::harness::{on, over};

const MIB: usize = 1 << 20;

/// The id of each process, of which each has one rank.
fn ids(group: &Group) -> Result<Vec<u32>> {
    let all = upload(group, |_| vec![0; group.size()])?;
    group.all_gather(&upload(group, |_| vec![std::process::id()])?, &all)?;
    all[0].to_vec()
}

/// What the processes hold together: their private pages, and once each the files without a name
/// that they have open. Shared pages are such files, and so is some drivers' device memory.
fn held_bytes(ids: &[u32]) -> usize {
    let (mut private_kib, mut files) = (0, HashMap::new());
    for id in ids {
        let status = std::fs::read_to_string(format!("/proc/{id}/status")).unwrap();
        let mut words = status.split_once("RssAnon:").unwrap().1.split_whitespace();
        private_kib += words.next().unwrap().parse::<usize>().unwrap();
        let open = std::fs::read_dir(format!("/proc/{id}/fd"))
            .unwrap()
            .flatten();
        let open = open.filter_map(|entry| std::fs::metadata(entry.path()).ok());
        let nameless = open.filter(|file| file.is_file() && file.nlink() == 0);
        files.extend(nameless.map(|file| ((file.dev(), file.ino()), file.blocks() as usize)));
    }
    1024 * private_kib + 512 * files.values().sum::<usize>()
}

/// The most that the processes hold while `work` runs, or just after.
fn peak_bytes(ids: &[u32], work: impl FnOnce() -> Result<()>) -> Result<usize> {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut peak = 0;
            while !is_done.load(Ordering::Relaxed) {
                peak = peak.max(held_bytes(ids));
                std::thread::sleep(Duration::from_millis(10));
            }
            peak.max(held_bytes(ids))
        });
        let result = work();
        is_done.store(true, Ordering::Relaxed);
        result.map(|()| watcher.join().unwrap())
    })
}

const WINDOW: usize = MIB / 4;

/// `buffer` in parts that are small enough for the test to hold, with where each starts.
fn windows(buffer: &Buffer<u32>) -> impl Iterator<Item = (usize, Buffer<u32>)> {
    let window = |start: usize| {
        buffer
            .slice(start..buffer.len().min(start + WINDOW))
            .unwrap()
    };
    (0..buffer.len())
        .step_by(WINDOW)
        .map(move |start| (start, window(start)))
}

#[test]
fn a_large_message_takes_under_64_mib_a_rank_beyond_its_buffers() {
    use Algorithm::*;
    let ways = [
        (Cpu, Link::Auto, Engine::Host, Auto),
        (Lavapipe, Link::Auto, Engine::Host, OneShot),
        (Lavapipe, Link::OpaqueFd, Engine::Device, Auto),
        (Lavapipe, Link::Staged, Engine::Device, Ring),
    ];
    in_jobs(&[(2, SharedMemory), (3, Pairs)], |place| {
        // More than the allowance of all, so that one copy of the message in any process is caught.
        let bytes = 72 * MIB * place.processes;
        for &(driver, link, engine, algorithm) in &ways[..[4, 1][place.job]] {
            on(&vec![driver; place.processes], |builder| {
                let builder = over(builder, link).engine(engine).algorithm(algorithm);
                let group = builder.memory(Memory::Discrete).build()?;
                let ids = ids(&group)?;
                let at_rest = || {
                    group.barrier()?;
                    let held = held_bytes(&ids);
                    group.barrier().map(|_| held)
                };
                let (empty, x) = (at_rest()?, [group.ranks()[0].zeros(bytes / 4)?]);
                let ones = vec![1; WINDOW];
                windows(&x[0]).try_for_each(|(_, window)| window.write(&ones))?;
                let before = at_rest()?;
                if driver == Cpu {
                    // The measure sees every buffer, and each once.
                    let seen = before.saturating_sub(empty);
                    assert!(seen.abs_diff(bytes * place.processes) < bytes / 2, "{seen}");
                }
                let peak = peak_bytes(&ids, || {
                    group.all_reduce(&x, Op::Sum)?;
                    group.broadcast(&x, 1)?;
                    group.barrier().map(drop)
                })?;
                group.barrier()?;
                let mib = peak.saturating_sub(before) as f64 / (MIB * place.processes) as f64;
                println!("{driver:?}, {link}, {engine}, {algorithm}: {mib:.1} MiB a rank");
                assert!(mib < 64.0);
                let sums = vec![place.processes as u32; WINDOW];
                windows(&x[0]).try_for_each(|(_, window)| expect_all(&[window], &sums))
            });
        }
    });
}

/// The long message has others before and after it, in the input and in the output.
#[test]
#[cfg(target_pointer_width = "64")]
#[ignore = "takes 9 GiB; tests/run --large"]
fn s8_an_all_to_all_of_sixteen_processes_has_one_message_beyond_4_gib() {
    use std::array::from_fn;
    let len = |pair| {
        if pair == (3, 12) {
            (1 << 30) + 750_001
        } else {
            70_001
        }
    };
    // No two elements of a message are alike, and no two messages begin alike.
    let values = |(from, to): (usize, usize), start: usize, len: usize| {
        let first = ((16 * from + to) << 24) + start;
        Vec::from_iter((first..first + len).map(|value| value as u32))
    };
    in_jobs(&[(16, SharedMemory)], |place| {
        on(&[Cpu], |builder| {
            let group = builder.timeout(Duration::from_secs(900)).build()?;
            let (rank, own, ids) = (&group.ranks()[0], place.process, ids(&group)?);
            let pairs: [[_; 16]; 2] = [from_fn(|to| (own, to)), from_fn(|from| (from, own))];
            let counts = pairs.map(|pairs| pairs.map(len));
            let [input, output] = counts.map(|counts| rank.zeros::<u32>(counts.iter().sum()));
            let buffers = [input?, output?];
            let each_window = |side: usize, work: &dyn Fn(Buffer<u32>, Vec<u32>) -> Result<()>| {
                let mut end = 0;
                pairs[side].into_iter().try_for_each(|pair| {
                    end += len(pair);
                    windows(&buffers[side].slice(end - len(pair)..end)?).try_for_each(
                        |(start, window)| {
                            let values = values(pair, start, window.len());
                            work(window, values)
                        },
                    )
                })
            };
            each_window(0, &|window, values| window.write(&values))?;
            each_window(1, &|window, values| window.write(&vec![0; values.len()]))?;
            group.barrier()?;
            let before = held_bytes(&ids);
            group.barrier()?;
            let report =
                rank.all_to_all_uneven(&buffers[0], &counts[0], &buffers[1], &counts[1])?;
            assert_eq!(report.links(), [Link::HostImport]);
            group.barrier()?;
            assert!(held_bytes(&ids) < before + 16 * 64 * MIB);
            group.barrier()?;
            each_window(1, &|window, values| expect_all(&[window], &values))
        });
    });
}
