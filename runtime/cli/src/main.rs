//! The `allfold` command: runs, inspects and times collectives through the library's public API.

mod bench;
mod collective;
mod element;
mod error;
#[expect(dead_code, unused_imports, reason = "no command reads files yet")]
mod files;
mod group;
mod ran;
mod size;
mod terminal;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Reductions and other collectives across GPUs of any vendor.
#[derive(Debug, Parser)]
#[command(name = "allfold", version)]
#[command(after_help = "Exit status: 0 done, 1 failed or wrong result, 2 bad usage or input.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Time a collective, with the flags and columns of nccl-tests
    Bench(bench::Options),
}

fn main() -> ExitCode {
    let Cli { command } = Cli::parse();
    terminal::show_warnings();
    let outcome = match command {
        Command::Bench(options) => bench::run(&options),
    };
    outcome.map_or_else(error::Error::report, |()| ExitCode::SUCCESS)
}
