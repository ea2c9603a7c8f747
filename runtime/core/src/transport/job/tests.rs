use super::{Environment, Job, Launch};
use crate::{ErrorKind, Result};

/// A later variable replaces an earlier one. `TERMINAL` and `PROXY` stand for what is no variable.
fn read(environment: &str) -> Result<Option<Launch>> {
    let pairs = Vec::from_iter(environment.split(' ').filter_map(|it| it.split_once('=')));
    let text = |name: &str| Some(pairs.iter().rfind(|it| it.0 == name)?.1.to_owned());
    let environment = Environment {
        variable: &text,
        has_terminal: text("TERMINAL").is_some(),
        hydra_proxy: &|| text("PROXY").filter(|it| !it.is_empty()),
    };
    environment.launch()
}

fn summary(environment: &str) -> Option<(&'static str, u32, bool)> {
    let launch = read(environment).unwrap()?;
    Some((launch.variable, launch.processes, launch.offers_mpi))
}

fn launch(environment: &str) -> Launch {
    read(environment).unwrap().expect(environment)
}

fn job(environment: &str) -> Job {
    launch(environment).job.expect(environment)
}

// Each is process 1 of 2.
const LAUNCHED: &str = "ALLFOLD_JOB=allfold-launch-1 ALLFOLD_PROCESS=1 ALLFOLD_PROCESSES=2";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2 \
    PMIX_RANK=1 PMIX_NAMESPACE=2025259009 PMIX_SERVER_URI2=2025259008.0;tcp4://127.0.0.1:36361";
const HYDRA: &str = "PMI_SIZE=2 PMI_RANK=1 MPI_LOCALNRANKS=2 PROXY=5684";
const MVAPICH: &str = "MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_LOCAL_SIZE=2 \
    MPIRUN_ID=77 PMI_PORT=node:1";
const PLAIN: &str = "WORLD_SIZE=2 RANK=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500";
const TORCHRUN: &str = "WORLD_SIZE=2 RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=node MASTER_PORT=29500 \
    TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0 \
    TORCHELASTIC_ERROR_FILE=/tmp/none_a/attempt_0/1/error.json";
const HOROVOD: &str =
    "HOROVOD_SIZE=2 HOROVOD_RANK=1 HOROVOD_LOCAL_SIZE=2 HOROVOD_GLOO_RENDEZVOUS_PORT=9";
const SLURM: &str =
    "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID=7 SLURM_STEP_ID=0";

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
        assert_eq!(summary(environment), None, "{environment}");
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
        assert_eq!(summary(environment), Some(expected), "{environment}");
    }
}

#[test]
fn the_processes_of_a_job_share_its_name_and_no_identity() {
    let torchrun_0 = "RANK=0 TORCHELASTIC_ERROR_FILE=/tmp/none_a/attempt_0/0/error.json";
    for (second, change) in [
        (LAUNCHED, "ALLFOLD_PROCESS=0"),
        (OPEN_MPI, "OMPI_COMM_WORLD_RANK=0 PMIX_RANK=0"),
        (HYDRA, "PMI_RANK=0"),
        (MVAPICH, "MV2_COMM_WORLD_RANK=0"),
        (PLAIN, "RANK=0"),
        (TORCHRUN, torchrun_0),
        (HOROVOD, "HOROVOD_RANK=0"),
        (SLURM, "SLURM_PROCID=0"),
    ] {
        let first = &format!("{second} {change}");
        let [a, b] = [first, second].map(job);
        assert_eq!([a.process, b.process, a.processes], [0, 1, 2], "{first}");
        assert_eq!(a.name, b.name);
        assert!(!a.name.starts_with('/'), "{first}");
        assert_ne!(launch(first).identity, launch(second).identity);
    }
}

#[test]
fn another_job_and_a_restart_have_another_name() {
    let next_torchrun = "TORCHELASTIC_ERROR_FILE=/tmp/none_b/attempt_0/1/error.json";
    for (one, change) in [
        (LAUNCHED, "ALLFOLD_JOB=/run/socket"),
        (OPEN_MPI, "PMIX_NAMESPACE=prterun-node-6090@1"),
        (OPEN_MPI, "PMIX_SERVER_URI2=2025259008.0;tcp4://127.0.0.1:2"),
        (HYDRA, "PROXY=5703"),
        (MVAPICH, "MPIRUN_ID=78"),
        (PLAIN, "MASTER_PORT=29501"),
        (TORCHRUN, "TORCHELASTIC_RESTART_COUNT=1"),
        (TORCHRUN, next_torchrun),
        (HOROVOD, "HOROVOD_GLOO_RENDEZVOUS_PORT=10"),
        (SLURM, "SLURM_JOB_ID=8"),
        (SLURM, "SLURM_STEP_ID=1"),
        (SLURM, "SLURM_RESTART_COUNT=1"),
    ] {
        let other = &format!("{one} {change}");
        assert_ne!(job(one).name, job(other).name);
        assert_ne!(launch(one).identity, launch(other).identity);
    }
}

#[test]
fn processes_that_cannot_meet_here_learn_why() {
    for (launcher, change, why) in [
        (OPEN_MPI, "OMPI_COMM_WORLD_SIZE=4", "spans machines"),
        (HYDRA, "MPI_LOCALNRANKS=1", "spans machines"),
        (MVAPICH, "MV2_COMM_WORLD_SIZE=4", "spans machines"),
        (TORCHRUN, "WORLD_SIZE=4", "spans machines"),
        (PLAIN, "LOCAL_SIZE=1", "spans machines"),
        (HOROVOD, "HOROVOD_SIZE=4", "spans machines"),
        (SLURM, "SLURM_STEP_NUM_NODES=2", "spans machines"),
        (SLURM, "SLURM_STEP_NUM_NODES=", "SLURM_STEP_NUM_NODES"),
        (PLAIN, "MASTER_ADDR=node", "LOCAL_WORLD_SIZE"),
        (PLAIN, "MASTER_PORT=", "MASTER_PORT"),
        (PLAIN, "RANK=2", "in RANK"),
        (HYDRA, "PROXY=", "which job"),
        ("PMI_PORT=node:1 PMI_ID=0", "MPI_LOCALNRANKS=2", "how many"),
    ] {
        let error = launch(&format!("{launcher} {change}")).job.unwrap_err();
        assert!(error.contains(why), "{change}: {error}");
    }
    let identities = [
        "PMI_PORT=node:1 PMI_ID=0",
        "PMI_PORT=node:1 PMI_ID=1",
        "PMI_PORT=node:2 PMI_ID=1",
        "PMIX_RANK=1 PMIX_NAMESPACE=a",
        "PMIX_RANK=1 PMIX_NAMESPACE=b",
        &format!("{TORCHRUN} WORLD_SIZE=4"),
        &format!("{TORCHRUN} WORLD_SIZE=4 RANK=0"),
    ]
    .map(|environment| launch(environment).identity);
    let distinct = std::collections::BTreeSet::from_iter(&identities);
    assert_eq!(distinct.len(), identities.len(), "{identities:#?}");
}

#[test]
fn a_step_of_slurm_names_the_job_for_variables_that_only_repeat_its_own() {
    for copy in [
        "PMI_SIZE=2 PMI_RANK=1",
        "PMIX_RANK=1",
        "WORLD_SIZE=2 RANK=1 MASTER_ADDR=node MASTER_PORT=1",
    ] {
        assert_eq!(job(&format!("{SLURM} {copy}")), job(SLURM));
    }
}

#[test]
fn a_launcher_wins_within_allfold_launch_and_slurm_but_not_over_a_job_named_by_hand() {
    let by_hand = "ALLFOLD_JOB=mine ALLFOLD_PROCESS=2 ALLFOLD_PROCESSES=3";
    for inner in [OPEN_MPI, HYDRA, MVAPICH, TORCHRUN, HOROVOD, SLURM] {
        for outer in [LAUNCHED, SLURM] {
            assert_eq!(job(&format!("{outer} {inner}")), job(inner));
        }
        let both = format!("{inner} {by_hand}");
        assert_eq!(job(&both), job(by_hand));
        assert_eq!(summary(&both), Some(("ALLFOLD_JOB", 3, false)));
    }
    let within = |inner: &str| format!("{LAUNCHED} {inner}");
    assert_eq!(summary(&within("OMPI_COMM_WORLD_SIZE=1")), None);
    assert_eq!(job(&within(&format!("{PLAIN} WORLD_SIZE=4"))).processes, 4);
    for no_launcher in [PLAIN, "PMIX_RANK=0", "RANK=0 WORLD_SIZE=1"] {
        assert_eq!(job(&within(no_launcher)), job(LAUNCHED));
    }
}

#[test]
fn bad_or_partial_variables_of_our_own_are_an_error() {
    for (change, words) in [
        ("ALLFOLD_JOB=", "set all of"),
        ("ALLFOLD_PROCESS= ALLFOLD_PROCESSES=", "set all of"),
        ("ALLFOLD_PROCESS=2", "ALLFOLD_PROCESS=2"),
        ("ALLFOLD_PROCESS=-1", "ALLFOLD_PROCESS=-1"),
        ("ALLFOLD_PROCESSES=two", "must be a count"),
        ("ALLFOLD_PROCESS=0 ALLFOLD_PROCESSES=0", "must be a count"),
    ] {
        let error = read(&format!("{LAUNCHED} {change}")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(words), "{error}");
    }
    let alone = format!("{SLURM} ALLFOLD_JOB=mine ALLFOLD_PROCESS=0 ALLFOLD_PROCESSES=1");
    assert_eq!(summary(&alone), None);
}
