//! Turns Ctrl-C into an error, so that unfinished outputs are removed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::error::{Error, Result, failed};

/// The signal that has arrived, or zero.
pub(super) struct Interrupt(Arc<AtomicUsize>);

impl Interrupt {
    /// A second signal ends the process at once, in case the work is stuck.
    pub(super) fn watch() -> Result<Self> {
        let (arrived, is_second) = (Arc::default(), Arc::<AtomicBool>::default());
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, is_second.clone())
                .and_then(|_| flag::register(signal, is_second.clone()))
                .and_then(|_| flag::register_usize(signal, Arc::clone(&arrived), signal as usize))
                .map_err(|error| failed!("could not watch for signal {signal}: {error}"))?;
        }
        Ok(Self(arrived))
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.0.load(Ordering::Relaxed) {
            0 => Ok(()),
            signal => Err(Error::Interrupted(signal as i32)),
        }
    }
}
