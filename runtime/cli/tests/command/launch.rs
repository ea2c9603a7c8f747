//! `launch`, with shell scripts for processes.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use libc::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGTSTP, SIGUSR1};

use crate::program::{Folder, Outcome};

/// `$P` is the process's number, and `await FILE` returns once that file exists. It gives up when the
/// folder is gone, as after a failed test.
const PRELUDE: &str = r#"P=$ALLFOLD_PROCESS
    await() { until [ -e $1 ]; do [ -d "$PWD" ] || exit; sleep 0.02; done; }"#;

fn launch_after(folder: &Folder, setup: &str, options: &str, script: &str) -> Command {
    let mut command = folder.command_after(setup, &format!("launch {options} -- sh -c"));
    command.arg(format!("{PRELUDE}; {script}"));
    command.stdin(Stdio::null());
    command
}

fn launch(folder: &Folder, options: &str, script: &str) -> Command {
    launch_after(folder, ":", options, script)
}

fn outcome(options: &str, script: &str) -> Outcome {
    Outcome::of(&mut launch(&Folder::new(), options, script))
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort();
    lines
}

#[track_caller]
fn eventually(is_true: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Returns once both processes have made their file `ready$P`.
fn start(folder: &Folder, command: &mut Command) -> Child {
    let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let child = command.spawn().unwrap();
    eventually(|| folder.path("ready0").exists() && folder.path("ready1").exists());
    child
}

fn send(target: impl std::fmt::Display, signal: i32) {
    let kill = format!("kill -{signal} {target}");
    let status = Command::new("sh").args(["-c", &kill]).status();
    assert!(status.unwrap().success());
}

/// Each process leaves a child, and an orphan in a session of its own. All note their ids.
const FAMILY: &str = "sleep 600 & echo $$ $! >>ids; (setsid sleep 600 & echo $! >>ids)";

/// The state of each process in the file `ids` that has not ended.
fn states(folder: &Folder) -> String {
    let state = |id| {
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
        let state = stat.rsplit_once(") ")?.1.chars().next();
        state.filter(|&state| state != 'Z')
    };
    let ids = String::from_utf8(folder.read("ids")).unwrap();
    assert_ne!(ids, "");
    ids.split_whitespace().filter_map(state).collect()
}

#[test]
fn each_process_learns_its_place_in_a_new_job() {
    let jobs = [1, 3, 256].map(|count| {
        let script = "echo $ALLFOLD_JOB $ALLFOLD_PROCESSES $P";
        let outcome = outcome(&format!("-n {count}"), script);
        assert_eq!((outcome.status, &outcome.stderr[..]), (Some(0), ""));
        let job = outcome.stdout.split(' ').next().unwrap().to_owned();
        let expected = String::from_iter((0..count).map(|it| format!("{job} {count} {it}\n")));
        assert_eq!(sorted(&outcome.stdout), sorted(&expected));
        job
    });
    assert_eq!(BTreeSet::from(jobs).len(), 3);
}

#[test]
fn the_environment_passes_but_for_an_outer_launchers_places() {
    let kept = "ALLFOLD_TRACE=t.json MASTER_PORT=1 RANKS=2 SLURM_JOB_ID=3";
    let outer = "RANK=0 WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none OMPI_COMM_WORLD_SIZE=2 PMI_SIZE=2 \
        PMIX_RANK=0 MV2_COMM_WORLD_SIZE=2 HOROVOD_SIZE=2 SLURM_STEP_NUM_TASKS=2 ALLFOLD_PROCESS=7";
    let mut command = Folder::new().command("launch -n 1 /usr/bin/env");
    let pairs = kept.split(' ').chain(outer.split(' '));
    command.current_dir("/").env_clear();
    command.envs(pairs.map(|pair| pair.split_once('=').unwrap()));
    let stdout = Outcome::of(&mut command).stdout;
    let expected = format!("ALLFOLD_PROCESS=0 ALLFOLD_PROCESSES=1 {kept}");
    let lines = sorted(&stdout);
    assert!(lines[0].starts_with("ALLFOLD_JOB=allfold-launch-"));
    assert_eq!(lines[1..].join(" "), expected);
}

#[test]
fn bad_usage_is_refused() {
    let folder = Folder::new();
    folder.write("data", "");
    for count in ["0", "257", "-1"] {
        folder.refuses(&format!("launch -n {count} -- true"), &[count, "1..=256"]);
    }
    folder.refuses("launch -- true", &["--processes"]);
    folder.refuses("launch -n 2", &["<COMMAND>"]);
    folder.refuses("launch -n 2 -- absent", &["`absent`", "No such file"]);
    folder.refuses("launch -n 2 -- ./data", &["`./data`", "Permission denied"]);
}

#[test]
fn only_process_0_reads_stdin() {
    let folder = Folder::new();
    folder.write("input", "a\nb\n");
    let script = "[ $P = 0 ] && await done1; sed s/^/$P/; touch done$P";
    let mut command = launch(&folder, "-n 2", script);
    command.stdin(File::open(folder.path("input")).unwrap());
    assert_eq!(Outcome::of(&mut command).stdout, "0a\n0b\n");
}

#[test]
fn lines_stay_whole_however_they_are_written() {
    let script = r#"line() { printf "$P"; printf "$P$P"; echo "$P"; }
        for i in $(seq 300); do line; line >&2; done
        yes $P$P$P$P | head -n 50000
        head -c 3000000 /dev/zero | tr '\0' $P; echo"#;
    for (setup, short_lines) in [(":", [50300, 300]), ("exec 2>&1", [50600, 0])] {
        let outcome = Outcome::of(&mut launch_after(&Folder::new(), setup, "-n 3", script));
        for digit in ["0", "1", "2"] {
            let count = |text: &str, length| {
                let line = digit.repeat(length);
                text.lines().filter(|&it| it == line).count()
            };
            let found = [&outcome.stdout, &outcome.stderr].map(|text| count(text, 4));
            assert_eq!(found, short_lines, "{setup}");
            assert_eq!(count(&outcome.stdout, 3_000_000), 1, "{setup}");
        }
    }
}

#[test]
fn a_line_that_a_block_of_stdio_cuts_stays_whole() {
    let folder = Folder::new();
    folder.write("block", "a\n".repeat(2047) + "cu");
    let script = "if [ $P = 0 ]; then cat block; touch cut; await done; sleep 0.2; echo t
        else await cut; sleep 1.5; echo other; touch done; fi";
    let stdout = Outcome::of(&mut launch(&folder, "-n 2", script)).stdout;
    assert_eq!(sorted(&stdout)[2047..], ["cut", "other"]);
}

#[test]
fn bytes_pass_unchanged_and_a_huge_line_takes_little_memory() {
    let folder = Folder::new();
    let bytes = Vec::from_iter((0..200_001u32).map(|it| (it % 257) as u8));
    folder.write("bytes", &bytes);
    let output = launch(&folder, "-n 1", "cat bytes; cat bytes >&2").output();
    let output = output.unwrap();
    assert!(output.stdout == bytes && output.stderr == bytes);

    let script = "head -c 300M /dev/zero; grep VmHWM /proc/$PPID/status >&2";
    let peak = Outcome::of(launch(&folder, "-n 1", script).stdout(Stdio::null())).stderr;
    let peak_kib: u32 = peak.split_whitespace().nth(1).unwrap().parse().unwrap();
    assert!(peak_kib < 64 << 10, "{peak}");
}

#[test]
fn a_prompt_or_a_bar_shows_and_holds_no_one_up_for_ever() {
    for text in ["name? ", "\r1/10"] {
        let folder = Folder::new();
        let script = format!("[ $P = 0 ] && printf '{text}' || {{ await 1; echo 1; }}; await 2");
        let mut command = launch(&folder, "-n 2", &script);
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        for (expected, next) in [(text, "1"), ("1\n", "2")] {
            let mut found = vec![0; expected.len()];
            let stdout = child.stdout.as_mut().unwrap();
            stdout.read_exact(&mut found).unwrap();
            assert_eq!(found, expected.as_bytes());
            folder.write(next, "");
        }
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn a_reader_that_leaves_closes_each_pipe_and_a_full_disk_is_an_error() {
    let folder = Folder::new();
    for (script, status) in [("exec yes", 141), ("trap '' PIPE; yes; true", 0)] {
        let script = format!("touch ready$P; {script}");
        let mut child = start(&folder, &mut launch(&folder, "-n 2", &script));
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "y");
        drop(lines);
        assert_eq!(child.wait().unwrap().code(), Some(status));
    }
    let mut full = launch_after(&folder, "exec >/dev/full", "-n 2", "seq 100000");
    let outcome = Outcome::of(&mut full);
    let is_clear = outcome.stderr.contains("stdout failed: No space left");
    assert!(is_clear && outcome.status == Some(1), "{outcome:#?}");
}

#[test]
fn a_reader_that_is_stuck_does_not_keep_a_signal_from_ending_the_job() {
    let folder = Folder::new();
    let script = "head -c 60000 /dev/zero; touch ready$P; exec yes";
    let mut child = start(&folder, &mut launch(&folder, "-n 2", script));
    send(child.id(), SIGTERM);
    assert_eq!(child.wait().unwrap().code(), Some(143));
}

#[test]
fn a_failure_ends_the_rest_by_steps() {
    let folder = Folder::new();
    let script = format!(
        "case $P in
            0) await failing; sleep 0.1; echo own error; exit 1;;
            1) trap 'echo terminated; exit 9' TERM; touch ready1; sleep 600 & wait;;
            2) trap '' TERM; {FAMILY}; touch ready2; wait;;
            3) await ready1; await ready2; printf last >&2; touch failing; exit 7;;
        esac"
    );
    let outcome = Outcome::of(&mut launch(&folder, "-n 4", &script));
    assert_eq!(outcome.stdout, "own error\nterminated\n");
    let expected = "last\nerror: process 3 exited with status 7\n";
    assert_eq!((outcome.status, &outcome.stderr[..]), (Some(7), expected));
    assert_eq!(states(&folder), "");
}

#[test]
fn keep_going_lets_the_rest_finish_and_still_fails() {
    let script = "[ $P = 1 ] && kill -9 $$; sleep 3; echo finished; exit 4";
    let outcome = outcome("-n 2 --keep-going", script);
    assert_eq!(outcome.stdout, "finished\n");
    let expected = "error: process 1 was killed by SIGKILL\n";
    assert_eq!((outcome.status, &outcome.stderr[..]), (Some(137), expected));
}

#[test]
fn a_job_that_succeeds_leaves_nothing_and_spares_the_shells_own_children() {
    let folder = Folder::new();
    let setup = "sleep 600 >/dev/null 2>&1 & echo $! >own";
    let outcome = Outcome::of(&mut launch_after(&folder, setup, "-n 2", FAMILY));
    assert_eq!((outcome.status, &states(&folder)[..]), (Some(0), ""));
    send(String::from_utf8(folder.read("own")).unwrap(), SIGKILL);
}

#[test]
fn nothing_outlives_a_launcher_that_is_killed() {
    for victim in ["launcher", "group", "supervisor"] {
        let folder = Folder::new();
        let script = format!("trap '' TERM; {FAMILY}; echo $PPID >parent; touch ready$P; wait");
        let mut child = start(&folder, launch(&folder, "-n 2", &script).process_group(0));
        assert_eq!(states(&folder).len(), 6);
        let supervisor = String::from_utf8(folder.read("parent")).unwrap();
        match victim {
            "launcher" => send(child.id(), SIGKILL),
            "group" => send(format!("-{}", child.id()), SIGKILL),
            _ => send(&supervisor, SIGKILL),
        }
        assert!(!child.wait().unwrap().success());
        eventually(|| states(&folder).is_empty());
        folder.write("ids", supervisor);
        eventually(|| states(&folder).is_empty());
    }
}

/// Prints a line for each signal, and ends a while after the first.
const COUNTER: &str = "trap 'echo got $P; left=10' INT TERM HUP USR1; touch ready$P; left=-1
    while [ $left != 0 ]; do left=$((left - 1)); sleep 0.05; done";

fn assert_each_got_one(child: Child) {
    let output = child.wait_with_output().unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert_eq!(sorted(&stdout), ["got 0", "got 1"]);
    assert_eq!(output.status.code(), Some(0));
}

#[test]
fn a_signal_to_the_launcher_or_its_group_reaches_each_process_once() {
    for (sign, signal) in [("", SIGTERM), ("-", SIGHUP), ("-", SIGUSR1)] {
        let folder = Folder::new();
        let child = start(&folder, launch(&folder, "-n 2", COUNTER).process_group(0));
        send(format!("{sign}{}", child.id()), signal);
        assert_each_got_one(child);
    }
}

#[test]
fn in_a_terminal_process_0_reads_the_keys_and_ctrl_c_arrives_once() {
    let [mut window, terminal] = crate::terminal::open();
    let (folder, setup) = (Folder::new(), r#"exec setsid --ctty "$0" "$@""#);
    let script = format!("[ $P = 0 ] && head -n 1 >typed; {COUNTER}");
    window.write_all(b"hello\n").unwrap();
    let mut command = launch_after(&folder, setup, "-n 2", &script);
    let child = start(&folder, command.stdin(terminal));
    assert_eq!(folder.read("typed"), b"hello\n");
    window.write_all(b"\x03").unwrap();
    assert_each_got_one(child);
}

#[test]
fn the_job_stops_continues_and_is_interrupted_with_its_launcher() {
    let folder = Folder::new();
    let script = "echo $$ >>ids; : >ready$P; exec sleep 600";
    let mut child = start(&folder, &mut launch(&folder, "-n 2", script));
    for (signal, expected) in [(SIGTSTP, "TT"), (SIGCONT, "SS")] {
        send(child.id(), signal);
        eventually(|| states(&folder) == expected);
    }
    send(child.id(), SIGINT);
    assert_eq!(child.wait().unwrap().signal(), Some(SIGINT));
}

#[test]
fn after_a_signal_a_process_has_time_to_save_until_a_second_one_comes() {
    let folder = Folder::new();
    let script = "[ $P = 0 ] && trap 'trap : TERM; sleep 3 && touch saved' TERM
        echo $$ >>ids; touch ready$P; while :; do sleep 0.05; done";
    let mut child = start(&folder, &mut launch(&folder, "-n 2", script));
    send(child.id(), SIGTERM);
    eventually(|| folder.path("saved").exists());
    send(child.id(), SIGTERM);
    assert_eq!(child.wait().unwrap().code(), Some(143));
    assert_eq!(states(&folder), "");
}
