//! The `allfold` command: runs, inspects and times collectives through the library's public API.

mod bench;
mod check;
mod collective;
mod demo;
mod devices;
mod element;
mod environment;
mod error;
mod files;
mod fold;
mod group;
mod job;
mod pcie;
mod predict;
mod ran;
mod run;
mod size;
mod terminal;
mod trace;

use std::process::ExitCode;

use allfold_trace::escaped;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::error::{Error, Result};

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
    /// Run and check an all-reduce on whatever this machine has
    Demo(demo::Options),
    /// List the adapters, their PCIe tree, and the link between each pair
    Devices(devices::Options),
    /// Prove every link, type and operation on this machine; for a bug report
    Check(check::Options),
    /// Run a collective on .npy or .safetensors files, one for each rank
    Run(run::Options),
    /// Time a collective, with the flags and columns of nccl-tests
    Bench(bench::Options),
    /// Say how fast each algorithm would be, here or on a described machine, and what limits it
    Predict(predict::Options),
    /// Summarise or compare traces, allfold's or PyTorch's
    #[command(subcommand)]
    Trace(trace::Command),
}

#[expect(unsafe_code, reason = "changes the environment")]
fn main() -> ExitCode {
    // SAFETY: nothing has started a thread yet.
    unsafe { environment::prepare() };
    terminal::show_warnings();
    let outcome = job::conclude(parse().and_then(execute));
    job::leave();
    outcome.map_or_else(Error::report, |()| ExitCode::SUCCESS)
}

/// Reads the arguments, and joins the other processes of a job if the command opens a group.
fn parse() -> Result<Command> {
    let mut cli = Cli::command();
    let matches = match cli.try_get_matches_from_mut(std::env::args_os()) {
        Ok(matches) => matches,
        Err(error) => {
            // clap quotes an argument as it is, so it words its error from escaped ones.
            let safe = std::env::args_os().map(|argument| escaped(argument.display()));
            let error = Cli::command()
                .try_get_matches_from(safe)
                .err()
                .unwrap_or(error);
            if !error.use_stderr() || job::join(group::TIMEOUT).is_err() || job::processes() == 1 {
                error.exit();
            }
            let text = error.to_string();
            let cause = text.trim_start_matches("error: ").lines();
            let cause = Vec::from_iter(cause.take_while(|line| !line.is_empty()).map(str::trim));
            return Err(Error::Usage(cause.join(" ")));
        }
    };
    let (name, arguments) = matches.subcommand().expect("one is required");
    let command = cli.find_subcommand(name).expect("it was just parsed");
    if (command.get_arguments()).any(|argument| argument.get_id() == "timeout") {
        job::join(*arguments.get_one("timeout").expect("it has a default"))?;
        job::check_alike(command, arguments)?;
    }
    let cli = Cli::from_arg_matches(&matches);
    Ok(cli.unwrap_or_else(|error| error.exit()).command)
}

fn execute(command: Command) -> Result<()> {
    match command {
        Command::Demo(options) => demo::run(&options),
        Command::Devices(options) => devices::run(&options),
        Command::Check(options) => check::run(&options),
        Command::Run(options) => run::run(&options),
        Command::Bench(options) => bench::run(&options),
        Command::Predict(options) => {
            job::require_alone("predict").and_then(|()| predict::run(&options))
        }
        Command::Trace(command) => trace::run(&command),
    }
}
