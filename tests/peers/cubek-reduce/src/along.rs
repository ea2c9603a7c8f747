//! The sums of each column or each row. Those of columns end on the host, and those of rows stay on
//! the device, as allfold's do.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cubecl::prelude::{Client, CubeElement};
use cubecl::server::Handle;

use crate::{Stage, value};

/// A piece has a multiple of so many rows, which its stages then divide. The rest is left out.
const TOGETHER: usize = 512;

pub fn time(
    client: &Client,
    [axis, row_len, bytes, iterations]: [usize; 4],
    chosen: &[String],
) -> Result<()> {
    let largest_bytes = 1 << client.properties().memory.max_page_size.ilog2();
    let whole_rows = |bytes: usize| bytes / 4 / row_len / TOGETHER * TOGETHER * row_len;
    let values: Vec<_> = (0..whole_rows(bytes) as u64).map(value).collect();
    let upload = |piece: &[f32]| {
        (
            client.create_from_slice(f32::as_bytes(piece)),
            piece.len() / row_len,
        )
    };
    let pieces: Vec<_> = values
        .chunks(whole_rows(largest_bytes))
        .map(upload)
        .collect();
    let expected = match axis {
        0 => add_rows(values.chunks(row_len), row_len),
        _ => values.chunks(row_len).map(|row| row.iter().sum()).collect(),
    };
    let settings = match axis {
        0 => Vec::from(
            [8, 32, 128, 512]
                .map(|each| (format!("unit-columns-{each}"), Stage::UnitColumns, each)),
        ),
        _ => vec![
            ("unit-rows".to_owned(), Stage::UnitRows, 0),
            ("cube-rows".to_owned(), Stage::CubeRows, 0),
        ],
    };
    // A workgroup for each of millions of short rows would take minutes.
    let is_wanted = |(name, stage, _): &(String, Stage, usize)| {
        (chosen.is_empty() || chosen.contains(name))
            && (row_len > 1024 || !matches!(stage, Stage::CubeRows))
    };
    for (mut line, stage, each) in settings.into_iter().filter(is_wanted) {
        let launch = |(data, rows): &(Handle, usize)| {
            let (mut data, mut rows) = (data.clone(), *rows);
            if axis == 1 {
                return stage.launch(client, &data, rows, row_len);
            }
            while rows > 1 {
                let each = if rows.is_multiple_of(each) {
                    each
                } else {
                    rows
                };
                rows /= each;
                data = stage.launch(client, &data, rows * row_len, each)?;
            }
            Ok(data)
        };
        for iteration in 0..=iterations {
            let start = Instant::now();
            let sums: Vec<_> = pieces.iter().map(launch).collect::<Result<_>>()?;
            // The first compiles the kernels, and is the one whose rows come back to be checked.
            if axis == 1 && iteration > 0 {
                cubecl::future::block_on(client.sync()).context("waiting for the device")?;
            } else {
                let sums = client.read(sums).context("reading the sums")?;
                let sums = sums.iter().map(|sums| f32::from_bytes(sums));
                let found = if axis == 0 {
                    add_rows(sums, row_len)
                } else {
                    Vec::from_iter(sums).concat()
                };
                ensure!(found == expected, "{line} gave wrong sums");
            }
            if iteration > 0 {
                line += &format!(" {}", start.elapsed().as_secs_f64() * 1e6);
            }
        }
        println!("{line}");
    }
    Ok(())
}

fn add_rows<'a>(rows: impl Iterator<Item = &'a [f32]>, row_len: usize) -> Vec<f32> {
    let mut sums = vec![0.0; row_len];
    for row in rows {
        sums.iter_mut().zip(row).for_each(|(sum, x)| *sum += x);
    }
    sums
}
