//! allfold's times and by-hand's, from the `allfold` command that `ALLFOLD` names.

use std::ffi::OsString;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::peer::output;

/// The part of a row of `allfold bench -J` that the tables use.
#[derive(Deserialize)]
pub struct Row {
    pub time_us: f64,
    pub by_hand_us: Option<f64>,
    pub copies_us: Option<f64>,
    pub blocking_us: Option<f64>,
    pub read_us: Option<f64>,
    pub copy_us: Option<f64>,
    pub engine: Option<String>,
    #[serde(default)]
    pub links: Vec<String>,
    in_place: Option<bool>,
    wrong: Option<u64>,
}

#[derive(Deserialize)]
struct Rows {
    rows: Vec<Row>,
}

fn program() -> Result<OsString> {
    env::var_os("ALLFOLD").context("ALLFOLD is not set")
}

pub fn command() -> Result<Command> {
    Ok(Command::new(program()?))
}

/// Runs `allfold bench` at one size, and gives the row in place where there are two.
pub fn bench(arguments: &str, ranks: usize, bytes: usize, iterations: usize) -> Result<Row> {
    row(&sized(arguments, ranks, bytes, iterations), true)
}

/// Likewise the row out of place.
pub fn bench_apart(arguments: &str, ranks: usize, bytes: usize, iterations: usize) -> Result<Row> {
    row(&sized(arguments, ranks, bytes, iterations), false)
}

fn sized(arguments: &str, ranks: usize, bytes: usize, iterations: usize) -> String {
    format!("{arguments} -g {ranks} -b {bytes} -e {bytes} -n {iterations}")
}

/// The row of `allfold bench` with `arguments`, on lavapipe unless those name other devices.
pub fn row(arguments: &str, in_place: bool) -> Result<Row> {
    run(command()?, arguments, in_place)
}

/// Likewise the row in place, of the job that `launcher` starts.
pub fn row_under(mut launcher: Command, arguments: &str) -> Result<Row> {
    launcher.arg(program()?);
    run(launcher, arguments, true)
}

fn run(mut command: Command, arguments: &str, in_place: bool) -> Result<Row> {
    let json = tempfile::NamedTempFile::new()?;
    let line = format!("bench {arguments}");
    for name in ["ALLFOLD_DEVICES", "ALLFOLD_TRACE"] {
        command.env_remove(name);
    }
    command.args(line.split(' '));
    if !arguments.contains("--devices") {
        command.args(["--devices", "vulkan:0"]);
    }
    output(command.arg("-J").arg(json.path()))?;
    let Rows { rows } = serde_json::from_slice(&fs::read(json.path())?)?;
    let row = rows.into_iter().find(|row| row.in_place != Some(!in_place));
    let row = row.with_context(|| format!("allfold {line} gave no row"))?;
    ensure!(row.wrong == Some(0), "allfold {line} passed no check");
    Ok(row)
}
