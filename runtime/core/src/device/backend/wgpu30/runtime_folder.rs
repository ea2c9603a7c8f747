//! Keeps a stale `XDG_RUNTIME_DIR`, as a container or `su` inherits it, from crashing lavapipe.
//!
//! Built without memfd, as conda-forge's is, lavapipe makes a file in that folder when adapters are
//! listed, and follows a null pointer if it can't. With the variable unset it uses `/tmp`.

use std::path::Path;
use std::{env, fs, process};

const VARIABLE: &str = "XDG_RUNTIME_DIR";

/// Unsets the variable if no file can be made there, and if this is the process's only thread.
#[expect(unsafe_code, reason = "changes the environment")]
pub(super) fn forget_if_stale() {
    let folder = env::var_os(VARIABLE).filter(|it| cfg!(target_os = "linux") && !it.is_empty());
    let Some(folder) = folder else { return };
    let probe = Path::new(&folder).join(format!(".allfold-{}", process::id()));
    if fs::File::create_new(&probe).is_ok() {
        let _ = fs::remove_file(probe);
    } else if fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
        // SAFETY: no other thread exists to read the environment, and only this one could start one.
        unsafe { env::remove_var(VARIABLE) };
    } else {
        tracing::warn!(
            "{VARIABLE} is {folder:?}, where no file can be made; if the driver crashes, unset it"
        );
    }
}
