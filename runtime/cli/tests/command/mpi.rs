//! The commands under `mpirun`, with all processes on this machine.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::models::{assert_model, save};
use crate::program::{Folder, Outcome, has_adapter, npy};

/// Runs `shared`, followed by each process's `own` arguments. The status is that of every process.
/// Where there is a folder such as `disk1`, that process works in it, as if on another machine.
#[track_caller]
fn job(folder: &Folder, shared: &str, own: &[&str]) -> Outcome {
    let (mut mpirun, scratch) = (Command::new("mpirun"), Folder::new());
    for setting in [
        ["pml", "ob1"],
        ["btl", "self,vader"],
        // Containers do not let one process read another's memory.
        ["btl_vader_single_copy_mechanism", "none"],
        ["oob_tcp_if_include", "127.0.0.0/8"],
        ["osc", "sm"],
        ["plm", "isolated"],
    ] {
        mpirun.arg("--mca").args(setting);
    }
    mpirun.args(["--oversubscribe", "--bind-to", "none"]);
    for (process, own) in own.iter().enumerate() {
        let script = format!(r#""$0" {shared} {own} --timeout 60; echo $? > "$TMPDIR/{process}""#);
        mpirun.args((process > 0).then_some(":"));
        let disk = folder.path(&format!("disk{process}"));
        if disk.exists() {
            mpirun.arg("-wdir").arg(disk);
        }
        mpirun.args([
            "-n",
            "1",
            "sh",
            "-c",
            &script,
            env!("CARGO_BIN_EXE_allfold"),
        ]);
    }
    mpirun
        .env("OMPI_ALLOW_RUN_AS_ROOT", "1")
        .env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
        .env("TMPDIR", scratch.path(""))
        .env_remove("ALLFOLD_DEVICES")
        .env_remove("ALLFOLD_LOG")
        .current_dir(folder.path(""));
    let outcome = Outcome::of(mpirun.stdin(Stdio::null()));
    assert_eq!(outcome.status, Some(0), "{shared}: {outcome:#?}");
    let status = |process: usize| String::from_utf8(scratch.read(&process.to_string())).unwrap();
    let statuses = Vec::from_iter((0..own.len()).map(status));
    assert!(
        statuses.iter().all(|it| *it == statuses[0]),
        "{statuses:?}: {outcome:#?}"
    );
    Outcome {
        status: statuses[0].trim().parse().ok(),
        ..outcome
    }
}

#[track_caller]
fn succeeds(folder: &Folder, shared: &str, own: &[&str]) -> String {
    let outcome = job(folder, shared, own);
    assert_eq!(outcome.status, Some(0), "{shared}: {outcome:#?}");
    outcome.stdout
}

/// One rank and two, with a card among them where there is an adapter.
fn unequal() -> [&'static str; 2] {
    let mixed = has_adapter().then_some("--devices 0,cpu --memory discrete");
    ["--devices cpu", mixed.unwrap_or("--devices cpu,cpu")]
}

/// `a.npy`, `b.npy` and `c.npy`, whose sums depend on their order.
fn inputs() -> Folder {
    let folder = Folder::new();
    for (seed, name) in (1u32..).zip(["a.npy", "b.npy", "c.npy"]) {
        let value = |index: u32| ((index * 7 + seed) as f32).sin() * 10f32.powi(seed as i32);
        folder.write(
            name,
            npy("<f4", "(1001, 3)", &Vec::from_iter((0..3003).map(value))),
        );
    }
    folder
}

#[test]
fn run_gives_the_files_and_the_value_of_one_process() {
    let folder = inputs();
    for (index, collective) in (0..).zip(["all-reduce", "all-to-all", "gather --root 2"]) {
        let run = format!("run {collective} a.npy b.npy c.npy");
        let [alone, together] = ["alone", "together"].map(|it| format!("{it}{index}"));
        folder.run(&format!("{run} --devices cpu --out {alone}"));
        let shown = succeeds(
            &folder,
            &format!("{run} --out {together} --json"),
            &unequal(),
        );
        let (shown, names): (Value, _) = (
            serde_json::from_str(&shown).unwrap(),
            folder.names_in(&alone),
        );
        let paths = Vec::from_iter(names.iter().map(|name| format!("{together}/{name}")));
        assert_eq!(shown["outputs"], json!(paths));
        assert!(shown["links"].as_array().unwrap().contains(&json!("mpi")));
        assert_eq!(folder.names_in(&together), names);
        for (name, path) in names.iter().zip(&paths) {
            assert!(
                folder.read(&format!("{alone}/{name}")) == folder.read(path),
                "{path}"
            );
        }
    }
    // Two ranks, so that both read from `b.npy`.
    let fold = "run fold a.npy b.npy c.npy --devices cpu";
    let (alone, together) = (folder.run(fold), succeeds(&folder, fold, &["-g 1"; 2]));
    assert_eq!(together, alone.replace("3 ranks", "2 ranks"));
}

/// A folder for each of two processes.
fn two_disks() -> Folder {
    let folder = Folder::new();
    for disk in ["disk0", "disk1"] {
        std::fs::create_dir(folder.path(disk)).unwrap();
    }
    folder
}

#[test]
fn d6_d7_a_folder_of_ranks_may_lie_on_several_disks() {
    let folder = two_disks();
    folder.write(
        "disk1/all.npy",
        npy("<i4", "(4,)", &[i32::MAX, i32::MAX, 2, 3]),
    );
    let scatter = "run scatter all.npy --root 3 --out parts --devices cpu";
    succeeds(&folder, scatter, &["-g 3", "-g 1"]);
    assert_eq!(folder.names_in("disk1/parts"), ["rank3.npy"]);
    let gather = "run gather parts --out all.npy --devices cpu";
    succeeds(&folder, gather, &["-g 3", "-g 1"]);
    assert_eq!(folder.array("disk0/all.npy"), folder.array("disk1/all.npy"));
    let sum = succeeds(&folder, "run fold parts --devices cpu", &["-g 3", "-g 1"]);
    assert!(sum.ends_with("\n4294967299\n"), "{sum}");

    // Rank 2 would move to the other disk, and leave its old file behind.
    let outcome = job(&folder, scatter, &["-g 2"; 2]);
    let is_clear = outcome
        .stderr
        .contains("process 0: parts/rank2.npy: this run would not");
    assert!(is_clear && outcome.status == Some(2), "{outcome:#?}");
    assert_eq!(folder.names_in("disk1/parts"), ["rank3.npy"]);
}

#[test]
fn i3_models_on_different_disks_are_averaged() {
    let folder = two_disks();
    save(&folder, "disk0/a", 1.0, &[6]);
    save(&folder, "disk1/b", 4.0, &[1, 5]);
    folder.write("disk1/b/config.json", "{}");
    folder.write("disk1/b/added_tokens.txt", "");
    succeeds(
        &folder,
        "run reduce a b --op avg --out mean --devices cpu",
        &[""; 2],
    );
    assert_model(&folder, "disk0/mean", 2.5, 6);
    assert_eq!(folder.names_in("disk0/mean"), folder.names_in("disk1/b"));
    assert_eq!(folder.read("disk0/mean/config.json"), b"{}");
    assert_eq!(folder.names_in("disk1"), ["b"]);
}

#[test]
fn i1_masks_are_compared_across_processes() {
    let folder = Folder::new();
    folder.write("a.npy", npy::<u8>("|b1", "(3,)", &[1, 0, 1]));
    folder.write("b.npy", npy::<u8>("|b1", "(3,)", &[1, 0, 0]));
    let run = "run all-reduce --op avg --devices cpu --out out a.npy";
    let outcome = job(&folder, &format!("{run} b.npy"), &[""; 2]);
    let is_clear = outcome
        .stderr
        .contains("differs between a.npy and b.npy at element 2");
    assert!(is_clear && outcome.status == Some(2), "{outcome:#?}");
    assert_eq!(folder.names_in(""), ["a.npy", "b.npy"]);
    // The second run replaces files that both processes see.
    for _ in 0..2 {
        succeeds(&folder, &format!("{run} a.npy"), &[""; 2]);
        assert!(folder.read("out/rank1.npy").ends_with(&[1, 0, 1]));
    }
}

#[test]
fn what_fails_in_one_process_is_one_error_and_leaves_nothing() {
    let folder = inputs();
    std::fs::create_dir_all(folder.path("taken/rank2.npy")).unwrap();
    let before = folder.names_in("");
    for (shared, own, words) in [
        (
            "run all-reduce a.npy b.npy d.npy --out new",
            "-g 2",
            "process 1: d.npy",
        ),
        (
            "run all-reduce a.npy b.npy c.npy --out taken",
            "-g 2",
            "process 1: taken/rank2.npy",
        ),
        (
            "bench -e 4K",
            "-n 3",
            "process 0 has no --iters, but process 1 has --iters 3",
        ),
        (
            "bench",
            "--nonsense",
            "process 1: unexpected argument '--nonsense'",
        ),
        ("bench bus", "", "bench bus works within one process"),
    ] {
        let outcome = job(&folder, &format!("{shared} --devices cpu"), &["", own]);
        let is_clear =
            outcome.stderr.matches("error: ").count() == 1 && outcome.stderr.contains(words);
        assert!(
            is_clear && outcome.status == Some(2) && outcome.stdout.is_empty(),
            "{outcome:#?}"
        );
        assert_eq!(folder.names_in(""), before);
        assert_eq!(folder.names_in("taken"), ["rank2.npy"]);
    }
}

#[test]
fn bench_has_one_table_a_baseline_through_mpi_and_traces_that_open_as_one_run() {
    if !has_adapter() {
        return;
    }
    let folder = Folder::new();
    let bench = "bench -b 1M -e 1M -n 2 -w 0 --against by-hand --memory discrete --devices 0";
    let table = succeeds(
        &folder,
        &format!("{bench} -J rows.json --trace run.json"),
        &["-g 2", ""],
    );
    for once in ["Rank  2", "(process 1)", "# Out of bounds values : 0 OK"] {
        assert_eq!(table.matches(once).count(), 1, "{table}");
    }
    let rows: Value = serde_json::from_slice(&folder.read("rows.json")).unwrap();
    assert_eq!(rows["devices"].as_array().unwrap().len(), 3);
    assert!(rows["rows"][1]["by_hand_us"].as_f64().unwrap() > 0.0);

    let summary = folder.json("trace summary run.json");
    // Two placements, each timed twice and checked once.
    let collectives = summary["collectives"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(collectives.iter().map(|it| &it["ranks"])),
        [3; 6]
    );
    let links = summary["links"].as_array().unwrap().iter();
    let messages = links.filter(|link| link["link"] == "mpi");
    assert_eq!(
        Value::from_iter(messages.map(|link| json!([link["from"], link["to"], link["bytes"]]))),
        json!([["host", "host 1", 6 << 20], ["host 1", "host", 6 << 20]])
    );
    assert!(
        !summary["warnings"].to_string().contains("process"),
        "{}",
        summary["warnings"]
    );
}

#[test]
fn i5_each_process_has_its_threads() {
    let bench = "bench all-gather --devices cpu -t 2 -z 1 -a 1 -e 1K -n 2";
    let table = succeeds(&Folder::new(), bench, &["-g 2", ""]);
    assert!(
        table.contains("Rank  5") && table.contains(": 0 OK"),
        "{table}"
    );
}

#[test]
fn i5_a_baseline_gets_the_barriers_that_allfold_gets() {
    if !has_adapter() {
        return;
    }
    let folder = Folder::new();
    let bench = "bench --devices 0 -e 8 -w 1 -n 2 -c 0 -z 3 --against by-hand --trace run.json";
    succeeds(&folder, bench, &["", ""]);
    let summary = folder.json("trace summary run.p0.json run.p1.json");
    let calls = summary["collectives"].as_array().unwrap().iter();
    // Three iterations of two contenders, in two placements.
    assert_eq!(calls.filter(|it| it["operation"] == "barrier").count(), 12);
}

#[test]
fn check_names_a_mistake_that_only_one_process_has() {
    let own = ["--devices cpu", "-g 1 --devices cpu,cpu"];
    let outcome = job(&Folder::new(), "check", &own);
    let is_clear = outcome
        .stderr
        .contains("process 1: --devices lists 2 ranks");
    assert!(is_clear && outcome.status == Some(2), "{outcome:#?}");
}

#[test]
fn check_has_one_report_for_all_processes() {
    let check = "check --devices cpu --link staged --engine host --json";
    let report: Value = serde_json::from_str(&succeeds(&Folder::new(), check, &[""; 2])).unwrap();
    assert_eq!(report["passed"], true);
    assert_eq!(report["processes"].as_array().unwrap().len(), 2);
    let pairs = report["runs"][0]["pairs"].as_array().unwrap().iter();
    let links = Vec::from_iter(pairs.map(|pair| &pair["link"]));
    assert_eq!(links[1..], ["mpi"; 2]);
}
