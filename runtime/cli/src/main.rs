//! The `allfold` command: runs, inspects and times collectives through the library's public API.

mod bench;
mod check;
mod collective;
mod demo;
mod devices;
mod element;
mod error;
mod files;
mod fold;
mod group;
mod ran;
mod run;
mod size;
mod terminal;
mod trace;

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
    /// Run and check an all-reduce on whatever this machine has
    Demo(demo::Options),
    /// List the adapters, and the link between each pair
    Devices(devices::Options),
    /// Prove every link, type and operation on this machine; for a bug report
    Check(check::Options),
    /// Run a collective on .npy or .safetensors files, one for each rank
    Run(run::Options),
    /// Time a collective, with the flags and columns of nccl-tests
    Bench(bench::Options),
    /// Summarise or compare traces, allfold's or PyTorch's
    #[command(subcommand)]
    Trace(trace::Command),
}

fn main() -> ExitCode {
    quiet_wayland();
    let Cli { command } = Cli::parse();
    terminal::show_warnings();
    let outcome = match command {
        Command::Demo(options) => demo::run(&options),
        Command::Devices(options) => devices::run(&options),
        Command::Check(options) => check::run(&options),
        Command::Run(options) => run::run(&options),
        Command::Bench(options) => bench::run(&options),
        Command::Trace(command) => trace::run(&command),
    };
    outcome.map_or_else(error::Error::report, |()| ExitCode::SUCCESS)
}

/// Mesa looks for a Wayland display whenever adapters are listed. Without this variable, as in most
/// containers, libwayland then prints "error:" lines that look like ours and mean nothing.
#[expect(unsafe_code, reason = "sets an environment variable")]
fn quiet_wayland() {
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: `main` calls this first, so there is no other thread to read the environment.
        unsafe { std::env::set_var("XDG_RUNTIME_DIR", "/nonexistent") };
    }
}
