//! Each path and collective, against the baseline that `allfold bench` times in turns with it.

use anyhow::{Context, Result};

use crate::allfold;
use crate::series::Series;
use crate::table::Table;

/// The arguments of each row, and the sizes to give it unless it takes its own.
const ROWS: [(&str, &[&str]); 11] = [
    ("all-reduce --against by-hand", SIZES),
    (PLAIN, SIZES),
    (STAGED, SIZES),
    (KERNELS, LARGE),
    ("broadcast --memory discrete --against copies", LARGE),
    ("all-gather --memory discrete --against copies", LARGE),
    ("all-to-all --memory discrete --against copies", LARGE),
    ("keyed --memory discrete", &["4K"]),
    ("decode --memory discrete", &["8K"]),
    ("decode", &["8K"]),
    ("fold --memory discrete", &["256M"]),
];
const SIZES: &[&str] = &["4K", "1M", "64M"];
const LARGE: &[&str] = &["64M"];
const PLAIN: &str = "all-reduce --buffers plain --memory discrete --against by-hand";
const STAGED: &str = "all-reduce --buffers plain --memory discrete --link staged --against by-hand";
const KERNELS: &str =
    "all-reduce --buffers plain --memory discrete --engine device --against by-hand";

pub fn take(rounds: usize) -> Result<String> {
    let head = [
        "`allfold bench -g 2`",
        "size",
        "allfold",
        "baseline",
        "speed-up",
    ];
    let each_size = |(arguments, sizes): (&'static str, &'static [&str])| {
        (sizes.iter()).map(move |size| (arguments, size, <[Series; 2]>::default()))
    };
    let mut rows = Vec::from_iter(ROWS.into_iter().flat_map(each_size));
    // A row's rounds lie far apart, since the host has phases of many seconds.
    for _ in 0..rounds {
        for (arguments, size, [ours, baseline]) in &mut rows {
            let line = format!("{arguments} -g 2 -b {size} -e {size}");
            // An all-to-all has no form in place.
            let row = allfold::row(&line, !arguments.starts_with("all-to-all"))?;
            let others = [row.by_hand_us, row.copies_us, row.blocking_us, row.read_us];
            let other_us = others.into_iter().flatten().next();
            ours.push(row.time_us);
            baseline.push(other_us.with_context(|| format!("{line} timed no baseline"))?);
        }
    }
    let mut table = Table::new(head);
    for (arguments, size, [ours, baseline]) in rows {
        table.row([
            &format!("`{arguments}`"),
            &format!("{}iB", size.replace('K', " K").replace('M', " M")),
            &ours.time(),
            &baseline.time(),
            &baseline.over(&ours),
        ]);
    }
    Ok(table.to_string())
}
