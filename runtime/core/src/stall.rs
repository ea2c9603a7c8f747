//! Tells the user of a long wait, which would otherwise look like a hang until its deadline.

use std::fmt::Display;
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
    // One write keeps the line whole among those of other processes.
    let _ = std::io::stderr().write_all(format!("allfold: {text}\n").as_bytes());
}
