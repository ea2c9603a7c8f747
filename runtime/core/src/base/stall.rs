//! Tells the user of a long wait, which would otherwise look like a hang until its deadline.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::time::Duration;

/// How long a wait may be silent.
pub(crate) const WARNING_TIME: Duration = Duration::from_secs(10);

/// Says that a wait has lasted for [`WARNING_TIME`], with the `error` that its deadline will give.
pub(crate) fn warn(error: &impl Display) {
    say(format_args!(
        "still waiting after {WARNING_TIME:?}; if nothing changes, this will follow: {error}"
    ));
}

/// Writes one line to stderr and not to the log, since most programs install no logger.
pub(crate) fn say(text: impl Display) {
    // The program may hold the lock of `stderr()` while it waits for this very thread.
    #[cfg(unix)]
    let copy = std::os::fd::AsFd::as_fd(&std::io::stderr()).try_clone_to_owned();
    #[cfg(windows)]
    let copy = std::os::windows::io::AsHandle::as_handle(&std::io::stderr()).try_clone_to_owned();
    // One write keeps the line whole among those of other processes.
    let line = format!("allfold: {}\n", allfold_trace::escaped(text));
    let _ = copy.and_then(|copy| File::from(copy).write_all(line.as_bytes()));
}
