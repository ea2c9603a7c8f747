//! `allfold launch`: starts the processes of a job on this machine, and sees them to their end.

#[cfg(target_os = "linux")]
mod environment;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod output;
#[cfg(target_os = "linux")]
mod supervisor;

use std::ffi::OsString;

use clap::Args;

#[cfg(target_os = "linux")]
pub(super) use self::supervisor::run;

#[derive(Debug, Args)]
#[command(
    after_help = "Exit status: that of the first process to fail, 128 plus the number of \
    the signal that killed it, or 2 for bad usage."
)]
pub(crate) struct Options {
    /// How many processes to start
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=256))]
    processes: u32,
    /// Let the other processes run on when one fails
    #[arg(long)]
    keep_going: bool,
    /// The program that each process runs, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[cfg(not(target_os = "linux"))]
pub(super) fn run(_: &Options) -> crate::base::error::Result<()> {
    Err(crate::base::error::failed!(
        "launch works only on Linux; on this system, keep all ranks in one process"
    ))
}
