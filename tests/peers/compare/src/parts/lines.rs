//! The statistics of an array: on one device against its floor and cubek-reduce, and on one CPU rank
//! against NumPy.

use anyhow::{Context, Result, ensure};

use crate::allfold;
use crate::peer::Peer;
use crate::series::Series;
use crate::table::Table;

const BYTES: usize = 256 << 20;
const ITERATIONS: usize = 5;

/// Its name, allfold's flags on a device and on the CPU, and the arguments of cubek-reduce and NumPy.
type Work = (String, [String; 2], Option<String>, String);

fn all() -> Vec<Work> {
    let sum = |(axis, len)| {
        let (name, flags) = (
            format!("sum, axis {axis}, rows of {len}"),
            format!("--axis {axis} --row-len {len}"),
        );
        (
            name,
            [flags.clone(), flags],
            Some(format!("--along {axis} {len}")),
            format!("sum {axis} {len}"),
        )
    };
    let other = |(name, device, cpu, numpy): (&str, &str, &str, &str)| {
        (
            name.to_owned(),
            [device, cpu].map(String::from),
            None,
            numpy.to_owned(),
        )
    };
    let sums = [0, 1]
        .into_iter()
        .flat_map(|axis| [3, 172, 65536].map(|len| (axis, len)));
    let others = [
        ("sum of squares", "--fused", "-o norm", "squares"),
        ("`var`", "-o var", "-o var", "var"),
        ("top-100", "-o top-k", "-o top-k", "top-k"),
        ("prefix sums", "-o cumsum", "-o cumsum", "cumsum"),
    ];
    sums.map(sum).chain(others.map(other)).collect()
}

pub fn take(rounds: usize) -> Result<String> {
    let mut table = Table::new([
        "work",
        "on the device",
        "over its floor",
        "speed-up over cubek-reduce",
        "on the CPU",
        "speed-up over NumPy",
    ]);
    for (name, [device, cpu], cubek, numpy) in all() {
        let tune = |program: String| Peer::tune(&program, 1, BYTES, 1);
        let cubek = cubek.map(|it| tune(format!("target/release/time-cubek-reduce {it}")));
        let mut cubek = cubek.transpose()?;
        let mut numpy = tune(format!(
            "../../.drivers/python/bin/python numpy_lines.py {numpy}"
        ))?;
        let (mut on_device, mut floor, mut on_cpu) = <(Series, Series, Series)>::default();
        for _ in 0..rounds {
            let row = allfold::bench(
                &format!("fold --memory discrete {device}"),
                1,
                BYTES,
                ITERATIONS,
            )?;
            let engine = row.engine.as_deref();
            ensure!(
                engine == Some("device"),
                "the engine of {name} was {engine:?}"
            );
            on_device.push(row.time_us);
            floor.push(row.read_us.or(row.copy_us).context("no floor was timed")?);
            (cubek.iter_mut()).try_for_each(|cubek| cubek.take_turn(ITERATIONS))?;
            on_cpu.push(
                allfold::bench(&format!("fold --devices cpu {cpu}"), 1, BYTES, ITERATIONS)?.time_us,
            );
            numpy.take_turn(ITERATIONS)?;
        }
        table.row([
            &name,
            &on_device.time(),
            &on_device.over(&floor),
            &cubek
                .map(|cubek| cubek.best().1.over(&on_device).to_string())
                .unwrap_or_default(),
            &on_cpu.time(),
            &numpy.best().1.over(&on_cpu),
        ]);
    }
    Ok(table.to_string())
}
