//! Hands the library's warnings to Python's `logging`. Its threads must not take the GIL, so they
//! leave them for the next call that returns.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use log::{Level, LevelFilter, Metadata, Record};
use parking_lot::Mutex;
use pyo3::prelude::*;

/// More than this are dropped, if no call returns meanwhile.
const MAX_HELD: usize = 100;

static HELD: Mutex<Vec<String>> = Mutex::new(Vec::new());
static HAS_HELD: AtomicBool = AtomicBool::new(false);

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Warn && metadata.target().starts_with("allfold")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let (text, mut held) = (record.args().to_string(), HELD.lock());
            if held.len() < MAX_HELD {
                held.push(text);
            }
            HAS_HELD.store(true, Ordering::Relaxed);
        }
    }

    fn flush(&self) {}
}

/// It is not done on import, since the command has a logger of its own.
pub(crate) fn collect() {
    static INSTALL: Once = Once::new();
    INSTALL
        .call_once(|| _ = log::set_logger(&Logger).map(|()| log::set_max_level(LevelFilter::Warn)));
}

pub(crate) fn forward(py: Python<'_>) -> PyResult<()> {
    if HAS_HELD.load(Ordering::Relaxed) {
        HAS_HELD.store(false, Ordering::Relaxed);
        let held = std::mem::take(&mut *HELD.lock());
        let logger = py
            .import("logging")?
            .call_method1("getLogger", ("allfold",))?;
        for text in held {
            logger.call_method1("warning", ("%s", text))?;
        }
    }
    Ok(())
}
