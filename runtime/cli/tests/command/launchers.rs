//! Starts the program as a job, with all processes on this machine.

use std::process::{Command, Stdio};

use crate::program::{Folder, Outcome};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Launcher {
    /// `allfold launch`.
    Own,
    /// Open MPI's, which needs no feature on one machine.
    Mpirun,
    /// The same, with each process counted as a machine, so that loopback TCP lies between them.
    Machines,
}

impl Launcher {
    /// Those that work here. A build with MPI must have its launcher.
    pub(crate) fn all() -> Vec<Self> {
        if cfg!(feature = "mpi") {
            return vec![Self::Own, Self::Mpirun, Self::Machines];
        }
        let version = Command::new("mpirun").arg("--version").output();
        if version.is_ok_and(|it| String::from_utf8_lossy(&it.stdout).contains("Open MPI")) {
            return vec![Self::Own, Self::Mpirun];
        }
        // The test harness would swallow `eprintln!`.
        std::io::Write::write_all(&mut std::io::stderr(), b"SKIP a test needs Open MPI\n").unwrap();
        vec![Self::Own]
    }

    /// Whether the job's processes can call MPI.
    pub(crate) fn has_mpi(self) -> bool {
        cfg!(feature = "mpi") && self != Self::Own
    }

    /// The link between CPU ranks of two processes.
    pub(crate) fn link(self) -> &'static str {
        match self {
            Self::Machines => "mpi",
            _ => "host-import",
        }
    }

    /// Runs `script` in `count` shells. `$0` is the program, and `$P` the process's number.
    pub(crate) fn command(self, folder: &Folder, count: usize, script: &str) -> Command {
        let (mut command, prelude) = match self {
            Self::Own => (folder.command("launch"), "P=$ALLFOLD_PROCESS"),
            Self::Mpirun => (mpirun(folder, "vader"), "P=$OMPI_COMM_WORLD_RANK"),
            Self::Machines => (
                mpirun(folder, "tcp"),
                "P=$OMPI_COMM_WORLD_RANK; export ALLFOLD_MACHINE=$P",
            ),
        };
        command.args(["-n", &count.to_string(), "sh", "-c"]);
        command.args([
            &format!("{prelude}; {script}"),
            env!("CARGO_BIN_EXE_allfold"),
        ]);
        command.stdin(Stdio::null());
        command
    }

    /// Runs `shared`, followed by each process's `own` arguments. The status is that of every process.
    /// Where there is a folder such as `disk1`, that process works in it, as if on another machine.
    #[track_caller]
    pub(crate) fn job(self, folder: &Folder, shared: &str, own: &[&str]) -> Outcome {
        let scratch = Folder::new();
        let cases = (0..)
            .zip(own)
            .map(|(process, own)| format!("{process}) own='{own}';;"));
        let script = format!(
            r#"case $P in {} esac; [ -d disk$P ] && cd disk$P
            "$0" {shared} $own --timeout 60; echo $? > "$TMPDIR/$P""#,
            String::from_iter(cases)
        );
        let mut command = self.command(folder, own.len(), &script);
        let outcome = Outcome::of(command.env("TMPDIR", scratch.path("")));
        assert_eq!(outcome.status, Some(0), "{self:?} {shared}: {outcome:#?}");
        let status =
            |process: usize| String::from_utf8(scratch.read(&process.to_string())).unwrap();
        let statuses = Vec::from_iter((0..own.len()).map(status));
        assert!(
            statuses.iter().all(|it| *it == statuses[0]),
            "{self:?} {statuses:?}: {outcome:#?}"
        );
        Outcome {
            status: statuses[0].trim().parse().ok(),
            ..outcome
        }
    }

    #[track_caller]
    pub(crate) fn succeeds(self, folder: &Folder, shared: &str, own: &[&str]) -> String {
        let outcome = self.job(folder, shared, own);
        assert_eq!(outcome.status, Some(0), "{self:?} {shared}: {outcome:#?}");
        outcome.stdout
    }
}

fn mpirun(folder: &Folder, route: &str) -> Command {
    let mut mpirun = folder.complete(Command::new("mpirun"), "--oversubscribe --bind-to none");
    for setting in [
        ["pml", "ob1"],
        ["btl", &format!("self,{route}")],
        // Containers do not let one process read another's memory.
        ["btl_vader_single_copy_mechanism", "none"],
        ["btl_tcp_if_include", "lo"],
        ["oob_tcp_if_include", "127.0.0.0/8"],
        ["osc", "sm"],
        ["plm", "isolated"],
    ] {
        mpirun.arg("--mca").args(setting);
    }
    mpirun
        .env("OMPI_ALLOW_RUN_AS_ROOT", "1")
        .env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    mpirun
}
