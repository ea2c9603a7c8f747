//! Processes that a launcher started are one group or get an error, and a lone one just runs.

use allfold::ErrorKind::Config;
use allfold::Group;

use crate::harness::child::in_children_of;
use crate::harness::expect_error;

fn variables(environment: &str) -> Vec<(&str, &str)> {
    let pairs = environment.split(' ').map(|pair| pair.split_once('='));
    pairs.map(Option::unwrap).collect()
}

#[test]
fn d8_a_job_that_allfold_cannot_join_is_an_error() {
    let jobs = [
        "WORLD_SIZE=2 RANK=0 LOCAL_RANK=0 TORCHELASTIC_RUN_ID=none",
        "WORLD_SIZE=2 RANK=1",
        "SLURM_STEP_NUM_TASKS=4 SLURM_NTASKS=4 SLURM_PROCID=0",
        // MPICH's launchers, which Open MPI does not hear.
        "PMI_PORT=127.0.0.1:1 PMI_ID=0",
        "PMI_SIZE=2 PMI_RANK=0",
    ];
    // Open MPI then starts no daemon, and opens no socket.
    let alone = [
        ("OMPI_MCA_ess_singleton_isolated", "1"),
        ("OMPI_MCA_btl", "self"),
    ];
    let test = |job: usize| {
        let builder = Group::builder().devices("cpu");
        let variable = variables(jobs[job])[0].0;
        expect_error(builder.build(), Config, &[variable, "one_process"]);
        assert_eq!(builder.one_process().build().unwrap().size(), 1);
    };
    let environment = |job: usize| [&variables(jobs[job])[..], &alone].concat();
    in_children_of(&test, jobs.len(), environment, test);
}

#[test]
fn d9_a_lone_process_under_a_launcher_runs_without_mpi() {
    let jobs = [
        "PMIX_RANK=0 SLURM_STEP_NUM_TASKS=1",
        "SLURM_NTASKS=4 SLURM_PROCID=0",
        "WORLD_SIZE=1 RANK=0 TORCHELASTIC_RUN_ID=none",
    ];
    let test = |_| {
        let group = Group::builder().devices("cpu,cpu").build().unwrap();
        assert_eq!(group.size(), 2);
        #[cfg(feature = "mpi")]
        assert!(!mpi::environment::is_initialized());
    };
    in_children_of(&test, jobs.len(), |job| variables(jobs[job]), test);
}
