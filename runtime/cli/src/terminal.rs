//! Results go to stdout; warnings and progress go to stderr.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::io::{self, Write};
use std::sync::{LazyLock, Mutex};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use log::{Level, LevelFilter};

use crate::error::{Result, failed};

/// Draws on stderr if that is a terminal, and makes way for messages.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// As `println!`, but it returns a [`Result`] and does not panic.
macro_rules! say {
    ($($format:tt)*) => { $crate::terminal::line(format_args!($($format)*)) };
}

pub(crate) use say;

/// A reader that has left, as `head` does, is no failure: the command goes on, so its files and its
/// exit status are what they would have been.
pub(crate) fn line(text: fmt::Arguments<'_>) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(failed!("writing to stdout failed: {error}"))
        }
        _ => Ok(()),
    }
}

/// Writes one labelled line to stderr. If that fails, there is nowhere left to say so.
pub(crate) fn note(label: &str, text: &dyn Display) {
    let _ = BARS.suspend(|| writeln!(io::stderr(), "{label}: {text}"));
}

/// A bar that shows from its first step on, and leaves no trace when it is dropped.
pub(crate) fn progress(title: String, total_bytes: u64) -> ProgressBar {
    let template = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::new(total_bytes)
        .with_style(style)
        .with_message(title);
    BARS.add(bar.with_finish(ProgressFinish::AndClear))
}

/// Shows allfold's warnings, each once. With `ALLFOLD_LOG` set to a level, shows all that any crate
/// logs up to it, which includes what the Vulkan loader says about every driver that it tries.
pub(crate) fn show_warnings() {
    let asked = std::env::var("ALLFOLD_LOG").ok();
    let asked = asked.and_then(|level| level.parse().ok());
    let logger = Logger {
        everything: asked.is_some(),
        seen: Mutex::default(),
    };
    if log::set_logger(Box::leak(Box::new(logger))).is_ok() {
        log::set_max_level(asked.unwrap_or(LevelFilter::Warn));
    }
}

struct Logger {
    everything: bool,
    seen: Mutex<BTreeSet<String>>,
}

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        self.everything || metadata.target().starts_with("allfold")
    }

    fn log(&self, record: &log::Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let label = match record.level() {
            Level::Warn => "warning".to_owned(),
            level => level.as_str().to_lowercase(),
        };
        let text = record.args().to_string();
        if self.everything {
            note(&label, &format_args!("{}: {text}", record.target()));
        } else if (self.seen.lock()).is_ok_and(|mut seen| seen.insert(text.clone())) {
            note(&label, &text);
        }
    }

    fn flush(&self) {}
}
