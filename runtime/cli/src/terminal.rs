//! Results go to stdout; warnings and progress go to stderr.
//!
//! In a job of several processes only the first prints. The others hold their warnings
//! for it.
//!
//! Names from files, arguments and drivers may hold any character, so all text is escaped here.
//! Only [`say_styled!`] leaves that to its caller.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex};

use allfold_trace::escaped;
use console::style;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use log::{Level, LevelFilter};

use crate::base::error::{Result, failed};
use crate::base::process;

/// Draws on stderr if that is a terminal, and makes way for messages.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// The warnings that were shown or held, and those that still are held, with their labels.
static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
static HELD: Mutex<Vec<(String, String)>> = Mutex::new(Vec::new());

static IS_CUT_OFF: AtomicBool = AtomicBool::new(false);

/// As `println!`, but it escapes what it is given, returns a [`Result`] and does not panic.
macro_rules! say {
    ($template:literal $($values:tt)*) => {
        $crate::terminal::print_filled($template, format_args!($template $($values)*))
    };
}

/// As [`say!`], for a line with colours. Text that is not the command's own must be [`escaped`].
macro_rules! say_styled {
    ($($format:tt)*) => { $crate::terminal::print_raw(format_args!($($format)*)) };
}

pub(crate) use {say, say_styled};

/// The template's line breaks stand, unless a value has brought one of its own.
pub(crate) fn print_filled(template: &str, text: fmt::Arguments<'_>) -> Result<()> {
    let text = text.to_string();
    match text.matches('\n').count() == template.matches('\n').count() {
        true => print_lines(&text),
        false => print_raw(escaped(text)),
    }
}

/// Prints indented JSON. Its strings read back exactly, since the escapes are JSON's own.
pub(crate) fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print_lines(&serde_json::to_string_pretty(value).expect("its keys are text"))
}

/// Starts a section, after an empty line.
pub(crate) fn heading(title: &str) -> Result<()> {
    say_styled!("\n{}", style(title).cyan().bold())
}

fn print_lines(text: &str) -> Result<()> {
    print_raw(Vec::from_iter(text.split('\n').map(escaped)).join("\n"))
}

/// A reader that has left, as `head` does, is no failure: the command goes on, so its files and its
/// exit status are what they would have been.
pub(crate) fn print_raw(text: impl Display) -> Result<()> {
    if !process::is_first() {
        return Ok(());
    }
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(failed!("writing to stdout failed: {error}"))
        }
        _ => Ok(()),
    }
}

/// Writes one labelled line to stderr. If that fails, there is nowhere left to say so.
pub(crate) fn note(label: &str, text: &dyn Display) {
    // `suspend` panics if the terminal has closed. A bar comes back with its next step.
    let _ = BARS.clear();
    let _ = writeln!(io::stderr(), "{label}: {}", escaped(text));
}

/// As [`note`], unless this process or another has said the same.
pub(crate) fn note_once(label: String, text: String) {
    if !(SEEN.lock()).is_ok_and(|mut seen| seen.insert(text.clone())) {
        return;
    }
    if shows_notes() {
        note(&label, &text);
    } else if let Ok(mut held) = HELD.lock() {
        held.push((label, text));
    }
}

pub(crate) fn take_held() -> Vec<(String, String)> {
    (HELD.lock()).map_or(Vec::new(), |mut held| std::mem::take(&mut held))
}

/// Whether this process shows its own warnings and errors.
pub(crate) fn shows_notes() -> bool {
    process::is_first() || IS_CUT_OFF.load(Ordering::Relaxed)
}

/// Makes this process show them from now on, since the first process may never hear of them.
pub(crate) fn take_over_notes() {
    IS_CUT_OFF.store(true, Ordering::Relaxed);
    (take_held().iter()).for_each(|(label, text)| note(label, text));
}

/// A bar that shows from its first step on, and leaves no trace when it is dropped.
pub(crate) fn progress(title: String, total_bytes: u64) -> ProgressBar {
    if !process::is_first() {
        return ProgressBar::hidden();
    }
    let template = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::new(total_bytes)
        .with_style(style)
        .with_message(escaped(title));
    BARS.add(bar.with_finish(ProgressFinish::AndClear))
}

/// Shows allfold's warnings, each once. With `ALLFOLD_LOG` set to a level, shows all that any crate
/// logs up to it, which includes what the Vulkan loader says about every driver that it tries.
pub(crate) fn show_warnings() {
    let asked = std::env::var("ALLFOLD_LOG").ok();
    let asked = asked.and_then(|level| level.parse().ok());
    let logger = Logger {
        everything: asked.is_some(),
    };
    if log::set_logger(Box::leak(Box::new(logger))).is_ok() {
        log::set_max_level(asked.unwrap_or(LevelFilter::Warn));
    }
}

struct Logger {
    everything: bool,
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
        } else {
            note_once(label, text);
        }
    }

    fn flush(&self) {}
}
