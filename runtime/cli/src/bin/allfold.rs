//! The `allfold` command as a program of its own.

use std::process::ExitCode;

#[expect(unsafe_code, reason = "the command changes the environment")]
fn main() -> ExitCode {
    // SAFETY: nothing has started a thread yet.
    unsafe { allfold_cli::main(std::env::args_os().collect()) }.into()
}
