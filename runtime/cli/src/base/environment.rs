//! The variables that the command reads or mends before any thread or driver starts.
#![expect(unsafe_code, reason = "changes the environment")]

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

static TRACE: OnceLock<Option<PathBuf>> = OnceLock::new();

/// # Safety
/// The process has no other thread.
pub(crate) unsafe fn prepare() {
    // The library would record every group, those that a command opens on the side included.
    let trace = env::var_os("ALLFOLD_TRACE").filter(|path| !path.is_empty());
    TRACE.get_or_init(|| trace.map(PathBuf::from));
    // SAFETY: no other thread can read the environment, as the caller promises.
    unsafe { env::remove_var("ALLFOLD_TRACE") };

    for (name, value) in mesa_settings() {
        // SAFETY: likewise.
        unsafe { env::set_var(name, value) };
    }
}

/// The file or folder that `ALLFOLD_TRACE` asks for. It is the default of `--trace`.
pub(crate) fn trace() -> Option<&'static Path> {
    TRACE.get()?.as_deref()
}

/// What Mesa needs where there is no desktop session, as in a container.
///
/// A lavapipe that is built without memfd keeps its memory in unlinked files under
/// `XDG_RUNTIME_DIR`. It crashes if it can't make one, and leaves a folder in `/tmp` if the variable
/// is unset. Mesa also looks there for a Wayland display, and libwayland's complaints look like ours.
fn mesa_settings() -> Vec<(&'static str, PathBuf)> {
    let takes_files = |folder: &Path| folder.is_absolute() && tempfile::tempfile_in(folder).is_ok();
    let given = env::var_os("XDG_RUNTIME_DIR");
    if !cfg!(target_os = "linux") || given.is_some_and(|it| takes_files(it.as_ref())) {
        return Vec::new();
    }
    let folders = [env::temp_dir(), "/tmp".into(), "/dev/shm".into()];
    let folder = folders.into_iter().find(|folder| takes_files(folder));
    // Those folders are everyone's, so a socket in them is not this user's display.
    let display = ("WAYLAND_DISPLAY", "/dev/null".into());
    let folder = folder.map(|folder| ("XDG_RUNTIME_DIR", folder));
    folder.into_iter().chain([display]).collect()
}
