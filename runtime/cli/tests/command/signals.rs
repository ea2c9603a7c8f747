//! `run` when a terminal, a scheduler or a limit ends it.

use std::fs::File;
use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use libc::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};

use crate::program::{Folder, Outcome, npy};

/// A folder with an array of zeros that takes no room.
fn holes(bytes: u64) -> Folder {
    let (folder, header) = (Folder::new(), npy::<u8>("|u1", &format!("({bytes},)"), &[]));
    folder.write("holes.npy", &header);
    let file = File::options().write(true).open(folder.path("holes.npy"));
    file.unwrap().set_len(header.len() as u64 + bytes).unwrap();
    folder
}

const RUN: &str = "run reduce holes.npy holes.npy --out out --devices cpu";

/// Returns once the run is writing.
fn start(folder: &Folder, setup: &str) -> Child {
    let mut command = folder.command_after(setup, RUN);
    let mut child = command
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    while !folder.path("out").exists() || folder.names_in("out").is_empty() {
        assert_eq!(child.try_wait().unwrap(), None);
        std::thread::sleep(Duration::from_millis(2));
    }
    child
}

fn send(child: &Child, signals: &[i32]) {
    let kill = |signal| format!("kill -{signal} {};", child.id());
    let script = String::from_iter(signals.iter().map(kill));
    assert!(
        Command::new("sh")
            .args(["-c", &script])
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn i7_every_signal_that_ends_a_run_leaves_nothing_even_when_it_comes_twice() {
    let folder = holes(1 << 32);
    for signal in [
        SIGINT, SIGQUIT, SIGHUP, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM,
    ] {
        let mut child = start(&folder, "ulimit -c 0");
        send(&child, &[signal, signal]);
        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        assert_eq!(folder.names_in(""), ["holes.npy"], "signal {signal}");
    }
}

#[test]
fn i7_a_run_whose_terminal_closes_dies_of_sighup() {
    let [mut window, terminal] = crate::terminal::open();
    let folder = holes(1 << 32);
    let mut child = (folder.command_after("export TERM=xterm", RUN))
        .stderr(terminal)
        .spawn()
        .unwrap();
    // The progress bar has been drawn.
    window.read_exact(&mut [0]).unwrap();
    drop(window);
    send(&child, &[SIGHUP]);
    assert_eq!(child.wait().unwrap().signal(), Some(SIGHUP));
    assert_eq!(folder.names_in(""), ["holes.npy"]);
}

#[test]
fn i7_an_ignored_signal_stays_ignored() {
    let folder = holes(1 << 27);
    let mut child = start(&folder, "trap '' HUP INT");
    send(&child, &[SIGHUP, SIGINT]);
    assert_eq!(child.wait().unwrap().code(), Some(0));
    assert_eq!(folder.names_in("out"), ["rank0.npy"]);
}

#[test]
fn i7_a_limit_on_the_size_of_files_is_an_error_that_leaves_nothing() {
    let folder = holes(1 << 20);
    let outcome = Outcome::of(&mut folder.command_after("ulimit -f 64", RUN));
    let is_clear = outcome
        .stderr
        .contains("rank0.npy: writing failed: File too large");
    assert!(is_clear && outcome.status == Some(1), "{outcome:#?}");
    assert_eq!(folder.names_in(""), ["holes.npy"]);
}
