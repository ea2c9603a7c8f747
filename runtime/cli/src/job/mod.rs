//! The processes that a launcher such as `allfold launch` or `mpirun` started, acting as one command.
//!
//! They have a group of their own, with a CPU rank each, for what they tell each other. Every
//! exchange on it is the same call, which carries a value or an error. So a process that fails
//! anywhere just unwinds to [`finish`], and its error meets whatever the others wait for.
//! Without a launcher, the job is this process, and nothing is sent.

mod arguments;
mod exchange;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use allfold::Group;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::arguments::check_alike;
use crate::base::error::{Error, Result, failed};
use crate::base::process;
use crate::terminal;

static JOB: Mutex<Job> = Mutex::new(Job {
    group: None,
    failure: None,
});

struct Job {
    /// `None` once there is no one to talk to.
    group: Option<Group>,
    /// What every process has learned.
    failure: Option<Error>,
}

fn job() -> MutexGuard<'static, Job> {
    JOB.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Finds the other processes, if there are any.
pub(crate) fn join(timeout: Duration) -> Result<()> {
    let group = allfold::internal::processes(timeout)?;
    if let Some(group) = &group {
        process::set(group.ranks()[0].index(), group.size());
        // A launcher's stdout is a terminal wherever the output goes in the end.
        if std::env::var_os("CLICOLOR_FORCE").is_none() {
            console::set_colors_enabled(false);
        }
    }
    job().group = group;
    Ok(())
}

/// The value of each process, in order, unless one has failed.
pub(crate) fn all_gather<T: Serialize + DeserializeOwned>(own: T) -> Result<Vec<T>> {
    if process::count() == 1 {
        return Ok(vec![own]);
    }
    let own = serde_json::to_string(&own).expect("its keys are text");
    let read = |text: String| {
        serde_json::from_str(&text)
            .map_err(|error| failed!("the processes are out of step: {error}"))
    };
    job().exchange(Ok(own))?.into_iter().map(read).collect()
}

/// The values of all processes, as one list.
pub(crate) fn concat<T: Serialize + DeserializeOwned>(
    own: impl IntoIterator<Item = T>,
) -> Result<Vec<T>> {
    let lists = all_gather(Vec::from_iter(own))?;
    Ok(lists.into_iter().flatten().collect())
}

/// Whether it is true in some process.
pub(crate) fn any(own: bool) -> Result<bool> {
    Ok(all_gather(own)?.contains(&true))
}

pub(crate) fn sum(own: u64) -> Result<u64> {
    Ok(all_gather(own)?.into_iter().sum())
}

/// Returns when every process has come this far.
pub(crate) fn barrier() -> Result<()> {
    all_gather(()).map(drop)
}

/// The outcome of all processes, for work after which the command goes on even if it has failed.
pub(crate) fn agree(own: Result<()>) -> Result<Result<()>> {
    Ok(exchange::cause(&all_gather(own)?).map_or(Ok(()), Err))
}

/// Returns when every process has come to the end of a piece of work, or has unwound from it. If
/// any has failed, all get the one error that is the cause.
///
/// The caller must hold no group, so that no other process still waits for its ranks.
pub(crate) fn finish<T>(outcome: Result<T>) -> Result<T> {
    let mut job = job();
    if job.group.is_none() {
        return job.failure.clone().map_or(outcome, Err);
    }
    let own = outcome.as_ref().map(|_| String::new());
    let Err(error) = job.exchange(own.map_err(Error::clone)) else {
        return outcome;
    };
    // Those that learned of it just now have yet to unwind.
    if let Some(group) = job.group.take() {
        let _ = exchange::send_and_receive(&group, &Ok(String::new()));
    }
    Err(error)
}

/// Ends this process's part in the job.
pub(crate) fn leave() {
    job().group = None;
}

impl Job {
    fn exchange(&mut self, own: Result<String>) -> Result<Vec<String>> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let group = self.group.as_ref().expect("the job has not been left");
        let answer = match own {
            // Some process is stalled, and to ask it would take as long again.
            Err(error @ Error::Timeout(_)) => Err(error),
            own => {
                exchange::send_and_receive(group, &own).map_err(|lost| own.err().unwrap_or(lost))
            }
        };
        let outcome = answer.unwrap_or_else(|error| {
            self.group = None;
            terminal::take_over_notes();
            Err(error)
        });
        self.failure = outcome.as_ref().err().cloned();
        outcome
    }
}
