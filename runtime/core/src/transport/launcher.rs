//! Decides whether a group spans processes, and joins them if so.
//!
//! Processes of one job that each built a group of their own would get wrong sums without a word.
//! So wherever a launcher has started several, they become one group or get an error.

use std::io::IsTerminal;
use std::time::Duration;

use super::Membership;
use crate::{Error, Result};

/// Which processes a group is to span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// All of the job, if a launcher started this one.
    Job,
    OneProcess,
    /// Those of the application's communicator, by its Fortran handle.
    #[cfg(feature = "mpi")]
    Communicator(i32),
}

impl Reach {
    pub(crate) fn may_span(self) -> bool {
        match self {
            Self::Job => Launch::of_this_process().is_some(),
            other => other != Self::OneProcess,
        }
    }

    /// A line to the other processes, unless there are none.
    pub(super) fn join(self, timeout: Duration) -> Result<Option<Membership>> {
        match self {
            Self::OneProcess => Ok(None),
            Self::Job => Launch::of_this_process().map_or(Ok(None), |it| it.join(timeout)),
            #[cfg(feature = "mpi")]
            Self::Communicator(handle) => super::mpi::join(Some(handle), timeout),
        }
    }
}

/// The job's size from Open MPI's launcher, from MPICH's and its kin, and from MVAPICH's.
const MPI_SIZES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"];
/// What other launchers of MPI jobs set, where they give no size.
const MPI_SIGNS: [&str; 3] = ["PMI_PORT", "PMIX_RANK", "PMI_RANK"];

/// What the environment says of a job that has, or may have, several processes.
#[derive(Debug, PartialEq, Eq)]
struct Launch {
    /// The variable that says so.
    variable: &'static str,
    /// The fewest processes that the job can have.
    processes: u32,
    /// Whether the launcher lets MPI find them.
    offers_mpi: bool,
}

impl Launch {
    fn of_this_process() -> Option<Self> {
        Self::read(
            |name| std::env::var(name).ok(),
            std::io::stdin().is_terminal(),
        )
    }

    /// Launchers nest, as torchrun and `mpirun` do within a step of Slurm, and the innermost counts.
    fn read(text: impl Fn(&str) -> Option<String>, has_terminal: bool) -> Option<Self> {
        let number = |name: &'static str| Some((name, text(name)?.trim().parse::<u32>().ok()?));
        let mpi_size = MPI_SIZES.into_iter().find_map(number);
        let mpi_sign = MPI_SIGNS.into_iter().find(|name| text(name).is_some());
        let is_several = |size: &(_, u32)| size.1 > 1;
        // torchrun's convention, which DeepSpeed, Accelerate and Kubeflow follow too.
        let world_size = number("RANK").and(number("WORLD_SIZE"));
        // `SLURM_NTASKS` would not do: a batch script has it too, and is one process.
        let step_size = number("SLURM_STEP_NUM_TASKS").filter(|&(_, tasks)| {
            let is_shell = has_terminal && text("SLURM_PTY_PORT").is_some();
            let is_beyond = |(_, rank): (_, u32)| rank >= tasks;
            // Slurm itself sets no `PMI_PORT`.
            let has_inner_launcher = text("PMI_PORT").is_some()
                || MPI_SIGNS.into_iter().filter_map(number).any(is_beyond);
            !is_shell && !has_inner_launcher
        });
        let size = (text("TORCHELASTIC_RUN_ID").and(world_size))
            .or(mpi_size.filter(is_several))
            .or(world_size.filter(is_several))
            .or(number("HOROVOD_SIZE").filter(is_several))
            .or(mpi_size)
            .or(step_size);
        let (variable, processes) = match size {
            Some(size) => Some(size).filter(is_several)?,
            // An MPI that does not speak this launcher's protocol would say that it is alone.
            None if mpi_sign? == "PMI_PORT" => ("PMI_PORT", 2),
            None => number(mpi_sign?).map(|(name, rank)| (name, rank.saturating_add(1)))?,
        };
        // MPI knows only the processes of its own launcher, and not those that they start in turn.
        let offers_mpi = match mpi_size.or(mpi_sign.and(step_size)) {
            Some((_, known)) => known == processes,
            None => mpi_sign.is_some(),
        };
        Some(Self {
            variable,
            processes,
            offers_mpi,
        })
    }

    fn join(self, timeout: Duration) -> Result<Option<Membership>> {
        if !self.offers_mpi {
            return Err(self.error(
                "its launcher offers no MPI, through which allfold joins processes; start the job \
                 with `mpirun` or `srun --mpi=pmix`",
            ));
        }
        #[cfg(not(feature = "mpi"))]
        {
            let _ = timeout;
            Err(self.error("this allfold is built without MPI; build it with `--features mpi`"))
        }
        #[cfg(feature = "mpi")]
        {
            let membership = super::mpi::join(None, timeout)?;
            match membership.as_ref().map_or(1, |it| it.0.processes) {
                found if found >= self.processes => Ok(membership),
                found => Err(self.error(&format!(
                    "MPI finds only {found}; start the job with the launcher of the MPI that \
                     allfold is built with"
                ))),
            }
        }
    }

    fn error(&self, why: &str) -> Error {
        let variable = self.variable;
        Error::config(format_args!(
            "{variable} says that this process is part of a job, but {why}. To keep a group to \
             this process, ask the builder for `one_process`, or unset {variable}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::Launch;

    fn launch(environment: &str) -> Option<(&'static str, u32, bool)> {
        let pairs = Vec::from_iter(environment.split(' ').filter_map(|it| it.split_once('=')));
        let text = |name: &str| Some(pairs.iter().find(|it| it.0 == name)?.1.to_owned());
        let launch = Launch::read(text, text("TERMINAL").is_some())?;
        Some((launch.variable, launch.processes, launch.offers_mpi))
    }

    #[test]
    fn d9_a_job_of_one_process_runs_alone() {
        for environment in [
            "",
            "OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0",
            "PMIX_RANK=0 SLURM_STEP_NUM_TASKS=1",
            "SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1 TERMINAL=yes",
            "SLURM_NTASKS=4 SLURM_PROCID=0",
            "WORLD_SIZE=8",
            "RANK=0 WORLD_SIZE=1",
            "SLURM_STEP_NUM_TASKS=4 OMPI_COMM_WORLD_SIZE=1",
            "SLURM_STEP_NUM_TASKS=4 TORCHELASTIC_RUN_ID=none RANK=0 WORLD_SIZE=1",
        ] {
            assert_eq!(launch(environment), None, "{environment}");
        }
    }

    #[test]
    fn d8_the_innermost_launcher_says_how_many_processes_there_are() {
        let torchrun = "TORCHELASTIC_RUN_ID=none RANK=0 WORLD_SIZE=8";
        for (environment, expected) in [
            ("PMI_SIZE=4", ("PMI_SIZE", 4, true)),
            ("MV2_COMM_WORLD_SIZE=2", ("MV2_COMM_WORLD_SIZE", 2, true)),
            ("PMIX_RANK=0", ("PMIX_RANK", 1, true)),
            ("PMIX_RANK=3 SLURM_STEP_NUM_TASKS=1", ("PMIX_RANK", 4, true)),
            (
                "PMI_PORT=node:1 SLURM_STEP_NUM_TASKS=1",
                ("PMI_PORT", 2, true),
            ),
            (
                "SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1",
                ("SLURM_STEP_NUM_TASKS", 8, false),
            ),
            ("PMIX_RANK=2", ("PMIX_RANK", 3, true)),
            ("PMI_PORT=node:1 PMI_ID=0", ("PMI_PORT", 2, true)),
            ("SLURM_STEP_NUM_TASKS=4", ("SLURM_STEP_NUM_TASKS", 4, false)),
            (
                "SLURM_STEP_NUM_TASKS=4 PMIX_RANK=0",
                ("SLURM_STEP_NUM_TASKS", 4, true),
            ),
            (
                "SLURM_STEP_NUM_TASKS=2 OMPI_COMM_WORLD_SIZE=8",
                ("OMPI_COMM_WORLD_SIZE", 8, true),
            ),
            (
                "RANK=0 WORLD_SIZE=2 OMPI_COMM_WORLD_SIZE=8",
                ("OMPI_COMM_WORLD_SIZE", 8, true),
            ),
            (
                "RANK=0 WORLD_SIZE=2 SLURM_STEP_NUM_TASKS=1",
                ("WORLD_SIZE", 2, false),
            ),
            ("HOROVOD_SIZE=2", ("HOROVOD_SIZE", 2, false)),
            (torchrun, ("WORLD_SIZE", 8, false)),
            (
                &format!("{torchrun} OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0"),
                ("WORLD_SIZE", 8, false),
            ),
            (
                &format!("{torchrun} SLURM_STEP_NUM_TASKS=2 PMIX_RANK=0"),
                ("WORLD_SIZE", 8, false),
            ),
        ] {
            assert_eq!(launch(environment), Some(expected), "{environment}");
        }
    }
}
