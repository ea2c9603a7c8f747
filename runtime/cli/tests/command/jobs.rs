//! The commands as jobs of several processes.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::launchers::Launcher::{self, Own};
use crate::models::{assert_model, save};
use crate::program::{Folder, Outcome, has_adapter, npy};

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
    for launcher in Launcher::all() {
        let folder = inputs();
        for (index, collective) in (0..).zip(["all-reduce", "all-to-all", "gather --root 2"]) {
            let run = format!("run {collective} a.npy b.npy c.npy");
            let [alone, together] = ["alone", "together"].map(|it| format!("{it}{index}"));
            folder.run(&format!("{run} --devices cpu --out {alone}"));
            let shown = launcher.succeeds(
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
            let links = shown["links"].as_array().unwrap();
            assert_eq!(
                links.contains(&json!("mpi")),
                launcher == Launcher::Machines,
                "{links:?}"
            );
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
        let (alone, together) = (
            folder.run(fold),
            launcher.succeeds(&folder, fold, &["-g 1"; 2]),
        );
        assert_eq!(together, alone.replace("3 ranks", "2 ranks"));
    }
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
    Own.succeeds(&folder, scatter, &["-g 3", "-g 1"]);
    assert_eq!(folder.names_in("disk1/parts"), ["rank3.npy"]);
    let gather = "run gather parts --out all.npy --devices cpu";
    Own.succeeds(&folder, gather, &["-g 3", "-g 1"]);
    assert_eq!(folder.array("disk0/all.npy"), folder.array("disk1/all.npy"));
    let sum = Own.succeeds(&folder, "run fold parts --devices cpu", &["-g 3", "-g 1"]);
    assert!(sum.ends_with("\n4294967299\n"), "{sum}");

    // Rank 2 would move to the other disk, and leave its old file behind.
    let outcome = Own.job(&folder, scatter, &["-g 2"; 2]);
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
    Own.succeeds(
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
    let outcome = Own.job(&folder, &format!("{run} b.npy"), &[""; 2]);
    let is_clear = outcome
        .stderr
        .contains("differs between a.npy and b.npy at element 2");
    assert!(is_clear && outcome.status == Some(2), "{outcome:#?}");
    assert_eq!(folder.names_in(""), ["a.npy", "b.npy"]);
    // The second run replaces files that both processes see.
    for _ in 0..2 {
        Own.succeeds(&folder, &format!("{run} a.npy"), &[""; 2]);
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
        let outcome = Own.job(&folder, &format!("{shared} --devices cpu"), &["", own]);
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
fn bench_has_one_table_and_traces_that_open_as_one_run() {
    if !has_adapter() {
        return;
    }
    for launcher in Launcher::all() {
        let folder = Folder::new();
        let against = if launcher.has_mpi() {
            "--against by-hand"
        } else {
            ""
        };
        let bench = format!("bench -b 1M -e 1M -n 2 -w 0 {against} --memory discrete --devices 0");
        let table = launcher.succeeds(
            &folder,
            &format!("{bench} -J rows.json --trace run.json"),
            &["-g 2", ""],
        );
        for once in ["Rank  2", "(process 1)", "# Out of bounds values : 0 OK"] {
            assert_eq!(table.matches(once).count(), 1, "{table}");
        }
        let rows: Value = serde_json::from_slice(&folder.read("rows.json")).unwrap();
        assert_eq!(rows["devices"].as_array().unwrap().len(), 3);
        assert_eq!(
            rows["rows"][1]["by_hand_us"].as_f64() > Some(0.0),
            launcher.has_mpi()
        );

        let summary = folder.json("trace summary run.json");
        // Two placements, each timed twice and checked once.
        let collectives = summary["collectives"].as_array().unwrap();
        assert_eq!(
            Vec::from_iter(collectives.iter().map(|it| &it["ranks"])),
            [3; 6]
        );
        let links = summary["links"].as_array().unwrap().iter();
        let messages =
            Vec::from_iter(links.filter(|it| it["from"].is_string() && it["to"].is_string()));
        for message in &messages {
            let ran = rows["rows"][1]["links"].as_array().unwrap();
            assert!(ran.contains(&message["link"]), "{message} {ran:?}");
            assert_eq!(message["link"] == "mpi", launcher == Launcher::Machines);
        }
        assert_eq!(
            Value::from_iter(messages.iter().map(|link| json!([
                link["from"],
                link["to"],
                link["bytes"]
            ]))),
            json!([["host", "host 1", 6 << 20], ["host 1", "host", 6 << 20]])
        );
        assert!(
            !summary["warnings"].to_string().contains("process"),
            "{}",
            summary["warnings"]
        );
    }
}

#[test]
fn i5_each_process_has_its_threads() {
    let bench = "bench all-gather --devices cpu -t 2 -z 1 -a 1 -e 1K -n 2";
    let table = Own.succeeds(&Folder::new(), bench, &["-g 2", ""]);
    assert!(
        table.contains("Rank  5") && table.contains(": 0 OK"),
        "{table}"
    );
}

#[test]
#[cfg(feature = "mpi")]
fn i5_a_baseline_gets_the_barriers_that_allfold_gets() {
    if !has_adapter() {
        return;
    }
    for launcher in Launcher::all().into_iter().filter(|it| it.has_mpi()) {
        let folder = Folder::new();
        let bench = "bench --devices 0 -e 8 -w 1 -n 2 -c 0 -z 3 --against by-hand --trace run.json";
        launcher.succeeds(&folder, bench, &["", ""]);
        let summary = folder.json("trace summary run.p0.json run.p1.json");
        let calls = summary["collectives"].as_array().unwrap().iter();
        // Three iterations of two contenders, in two placements.
        assert_eq!(calls.filter(|it| it["operation"] == "barrier").count(), 12);
    }
}

#[test]
fn check_names_a_mistake_that_only_one_process_has() {
    for launcher in Launcher::all() {
        let own = ["--devices cpu", "-g 1 --devices cpu,cpu"];
        let outcome = launcher.job(&Folder::new(), "check", &own);
        let is_clear = outcome
            .stderr
            .contains("process 1: --devices lists 2 ranks");
        assert!(is_clear && outcome.status == Some(2), "{outcome:#?}");
    }
}

#[test]
fn check_has_one_report_for_all_processes() {
    for launcher in Launcher::all() {
        let check = "check --devices cpu --link staged --engine host --json";
        let report: Value =
            serde_json::from_str(&launcher.succeeds(&Folder::new(), check, &[""; 2])).unwrap();
        assert_eq!(report["passed"], true);
        assert_eq!(report["processes"].as_array().unwrap().len(), 2);
        let pairs = report["runs"][0]["pairs"].as_array().unwrap().iter();
        let links = Vec::from_iter(pairs.map(|pair| &pair["link"]));
        let between = if launcher == Launcher::Machines {
            "mpi"
        } else {
            "staged"
        };
        assert_eq!(links[1..], [between; 2]);
    }
}

#[test]
fn by_hand_needs_mpi_and_decode_goes_on_without_it() {
    for launcher in Launcher::all().into_iter().filter(|it| !it.has_mpi()) {
        let outcome = launcher.job(&Folder::new(), "bench --against by-hand", &[""; 2]);
        let is_clear = outcome.stderr.matches("calls MPI_Allreduce, but").count() == 1;
        assert!(is_clear && outcome.status == Some(2), "{outcome:#?}");
    }
    if has_adapter() {
        let decode = "bench decode --calls 2 -n 1 -w 0 --devices 0";
        let outcome = Own.job(&Folder::new(), decode, &[""; 2]);
        let is_clear = outcome.stderr.contains("decode runs with no baseline");
        assert!(
            is_clear && outcome.stdout.contains(": 0 OK"),
            "{outcome:#?}"
        );
    }
}

#[test]
fn the_traces_of_cpu_ranks_name_the_link_and_the_machine() {
    for launcher in Launcher::all() {
        let folder = Folder::new();
        let bench = "bench --devices cpu -b 4K -e 1M -f 256 -n 1 -w 0 -c 0 --trace run.json";
        launcher.succeeds(&folder, bench, &[""; 2]);
        let summary = folder.json("trace summary run.json");
        assert_eq!(summary["warnings"], json!([]));
        let calls = summary["collectives"].as_array().unwrap().iter();
        assert_eq!(
            Value::from_iter(calls.map(|it| json!([it["ranks"], it["bytes"]]))),
            json!([[2, 4096], [2, 4096], [2, 1 << 20], [2, 1 << 20]])
        );
        let links = summary["links"].as_array().unwrap().iter();
        let sent = links.filter(|it| it["from"] == "host" && it["to"] == "host 1");
        assert_eq!(
            Value::from_iter(sent.map(|it| json!([it["link"], it["bytes"]]))),
            json!([[launcher.link(), 2 * (4096 + (1 << 20))]])
        );
        let events: Value = serde_json::from_slice(&folder.read("run.p1.json")).unwrap();
        let machine = u32::from(launcher == Launcher::Machines);
        assert_eq!(events[0]["args"]["machine"], machine);
    }
}

/// `0.npy` to `3.npy`, whose sum shows which of them took part, and `fold`'s command.
fn powers_of_ten() -> (Folder, &'static str) {
    let folder = Folder::new();
    for power in 0..4 {
        folder.write(
            &format!("{power}.npy"),
            npy("<i4", "(1,)", &[10_i32.pow(power)]),
        );
    }
    (folder, r#""$0" run fold --devices cpu --timeout 60"#)
}

#[track_caller]
fn assert_sum(shown: &[u8], sum: i32) {
    let shown = String::from_utf8_lossy(shown);
    assert!(
        shown.contains("2 ranks") && shown.ends_with(&format!("\n{sum}\n")),
        "{shown}"
    );
}

#[test]
fn each_process_of_a_job_can_launch_a_job_of_its_own() {
    for launcher in Launcher::all() {
        let (folder, fold) = powers_of_ten();
        let script = format!(r#""$0" launch -n 2 -- {fold} $P.npy $((P + 2)).npy > sum$P"#);
        let outcome = Outcome::of(&mut launcher.command(&folder, 2, &script));
        assert_eq!(outcome.status, Some(0), "{launcher:?}: {outcome:#?}");
        assert_sum(&folder.read("sum0"), 101);
        assert_sum(&folder.read("sum1"), 1010);
    }
}

#[test]
fn two_jobs_at_once_never_meet() {
    for launcher in Launcher::all() {
        let (folder, fold) = powers_of_ten();
        // Process 0 of one job and process 1 of the other have a second to themselves.
        let jobs = [0, 1].map(|job| {
            let script = format!(
                r#"touch up{job}$P; until [ -e up00 -a -e up01 -a -e up10 -a -e up11 ]; do
                    [ -d "$PWD" ] || exit; sleep 0.02
                done
                [ $P = {job} ] || sleep 1; {fold} {job}.npy {}.npy"#,
                job + 2
            );
            let (mut command, scratch) = (launcher.command(&folder, 2, &script), Folder::new());
            command
                .env("TMPDIR", scratch.path(""))
                .stdout(Stdio::piped());
            (command.spawn().unwrap(), scratch)
        });
        for ((job, _scratch), sum) in jobs.into_iter().zip([101, 1010]) {
            assert_sum(&job.wait_with_output().unwrap().stdout, sum);
        }
    }
}

#[test]
fn a_second_process_with_the_same_variables_is_told_of_one_process() {
    for launcher in Launcher::all() {
        let (folder, fold) = powers_of_ten();
        // Both processes stop at the end of their work, to write to a pipe that no one has opened.
        let script = format!(
            r#""$0" bench --devices cpu -e 8 -n 1 --timeout 60 --trace run.json -J rows.json &
            if [ $P = 1 ]; then
                until [ -e run.p1.json ]; do [ -d "$PWD" ] || exit; sleep 0.02; done
                {fold} 0.npy 1.npy 2> said; echo $? > status; cat rows.json > /dev/null
            fi
            wait $!"#
        );
        let mut mkfifo = folder.complete(std::process::Command::new("mkfifo"), "rows.json");
        assert!(mkfifo.status().unwrap().success());
        let outcome = Outcome::of(&mut launcher.command(&folder, 2, &script));
        assert_eq!(outcome.status, Some(0), "{launcher:?}: {outcome:#?}");
        let said = String::from_utf8(folder.read("said")).unwrap();
        assert!(
            said.contains("holds its place") && said.contains("`one_process`"),
            "{said}"
        );
        assert_eq!(folder.read("status"), b"2\n");
    }
}
