//! Decides whether a group spans processes, and how those find each other.

use std::sync::Arc;
use std::time::Duration;

use allfold_plan::MAX_RANKS;
use parking_lot::Mutex;

use super::job::{Job, Launch};
use super::local::Claim;
use super::supplied::Supplied;
use super::{Meeting, Transport};
use crate::{Error, Link, Result};

/// Which processes a group is to span.
#[derive(Clone)]
pub(crate) enum Reach {
    /// All that a launcher has started with this one.
    Launched,
    OneProcess,
    /// The name of a job, this process's number, and how many there are.
    Job(String, usize, usize),
    /// Those of the application's communicator, by its Fortran handle.
    #[cfg(feature = "mpi")]
    Communicator(i32),
    /// Those of the program's own transport, which the one group that is built takes. This lock
    /// keeps a builder `UnwindSafe`.
    Transport(Arc<std::sync::Mutex<Option<Box<dyn Transport>>>>),
}

impl Reach {
    /// Waits for the other processes, if there are any. `before_mpi` runs before MPI is loaded.
    pub(crate) fn meet(
        &self,
        timeout: Duration,
        before_mpi: impl FnOnce(),
    ) -> Result<Option<Meeting>> {
        match self {
            Self::OneProcess => Ok(None),
            Self::Launched => match Launch::of_this_process()? {
                Some(launch) => join(&launch, timeout, before_mpi),
                None => Ok(None),
            },
            Self::Job(name, process, processes) => {
                let [process, processes] = place("the job", *process, *processes)?;
                let job = Job {
                    name: name.clone(),
                    process,
                    processes,
                };
                (processes > 1)
                    .then(|| Meeting::on_this_machine(&job, timeout))
                    .transpose()
            }
            #[cfg(feature = "mpi")]
            Self::Communicator(handle) => {
                before_mpi();
                let transport = super::mpi::join(Some(*handle), timeout)?;
                (transport.map(|it| Meeting::over(it, Link::Mpi, timeout))).transpose()
            }
            Self::Transport(transport) => {
                let transport = transport.lock().ok().and_then(|mut it| it.take());
                let transport = transport.expect("it is built once");
                let [_, processes] =
                    place("the transport", transport.process(), transport.processes())?;
                let meet = || {
                    Meeting::over(
                        Box::new(Supplied::start(transport)?),
                        Link::Transport,
                        timeout,
                    )
                };
                (processes > 1).then(meet).transpose()
            }
        }
    }
}

fn place(what: &str, process: usize, processes: usize) -> Result<[u32; 2]> {
    if process < processes && processes <= MAX_RANKS as usize {
        return Ok([process as u32, processes as u32]);
    }
    Err(Error::config(format_args!(
        "{what} makes this process {process} of {processes}, but there can be 1 to {MAX_RANKS} \
         processes, numbered from 0"
    )))
}

fn join(launch: &Launch, timeout: Duration, before_mpi: impl FnOnce()) -> Result<Option<Meeting>> {
    claim_for_life(launch)?;
    let remedy = match (launch.offers_mpi, cfg!(feature = "mpi")) {
        (false, _) => "",
        (true, false) => "; this allfold is built without MPI, so build it with `--features mpi`",
        (true, true) => {
            "; MPI does not find them either, so start the job with the launcher of the MPI that \
             allfold is built with"
        }
    };
    if launch.offers_mpi && cfg!(feature = "mpi") {
        before_mpi();
        #[cfg(feature = "mpi")]
        {
            let transport = super::mpi::join(None, timeout)?;
            if transport.as_ref().map_or(1, |it| it.processes()) >= launch.processes as usize {
                return (transport.map(|it| Meeting::over(it, Link::Mpi, timeout))).transpose();
            }
        }
    }
    match &launch.job {
        Ok(job) => Meeting::on_this_machine(job, timeout).map(Some),
        Err(why) => Err(launch.error(&format!("{why}{remedy}"))),
    }
}

/// Takes this process's place in its job until it ends. A child that inherits the variables would
/// otherwise wait for peers that never come, or join a later group in its parent's stead.
fn claim_for_life(launch: &Launch) -> Result<()> {
    static HELD: Mutex<Vec<(String, u32, Option<Claim>)>> = Mutex::new(Vec::new());
    let (mut held, id) = (HELD.lock(), std::process::id());
    if !held.iter().any(|it| it.0 == launch.identity && it.1 == id) {
        let claim = Claim::take(&format!("place {}", launch.identity)).map_err(|_| {
            launch.error("another process holds its place there, such as the one that started it")
        })?;
        held.push((launch.identity.clone(), id, claim));
    }
    Ok(())
}
