//! How the processes of [`Builder::job`](allfold::Builder::job) find each other, and no one else.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use allfold::ErrorKind::{Config, RankLost};
use allfold::{Group, Op, Result};

use super::by_hand::{by_hand, cpu, wait_until};
use crate::harness::expect_error;

/// Checks that the two ranks of `group` both belong to the job with this `mark`.
fn expect_job(group: &Group, mark: usize) -> Result<()> {
    let x = group.ranks()[0].upload(&[1u32 << (8 * mark)])?;
    group.ranks()[0].all_reduce(&x, Op::Sum)?;
    assert_eq!((group.size(), x.to_vec()?[0]), (2, 2 << (8 * mark)));
    Ok(())
}

/// Builds a group for each of `places` in the job `name`, with threads for processes.
fn build_all<const N: usize>(name: &str, places: [(usize, usize); N]) -> [Result<Group>; N] {
    std::thread::scope(|scope| {
        let spawn = |(process, of)| scope.spawn(move || cpu().job(name, process, of).build());
        places.map(spawn).map(|thread| thread.join().unwrap())
    })
}

#[test]
fn a_place_that_no_job_has_is_an_error_and_a_job_of_one_needs_no_peer() {
    for (process, of) in [
        (0, 0),
        (2, 2),
        (usize::MAX, 2),
        (0, 1 << 20),
        (0, usize::MAX),
    ] {
        let place = format!("process {process} of {of}");
        expect_error(cpu().job("job", process, of).build(), Config, &[&place]);
    }
    assert_eq!(cpu().job("job", 0, 1).build().unwrap().size(), 1);
}

#[test]
fn processes_that_count_differently_are_all_told_so_and_can_try_again() {
    let folder = tempfile::tempdir().unwrap();
    // A name can be any text, of any length.
    let name = format!("größe \0\n{}", folder.path().display()).repeat(50);
    for (places, words) in [
        ([(0, 2), (1, 3)], ["has 2 processes", "process 1 of 3"]),
        ([(0, 3), (1, 2)], ["has 3 processes", "process 1 of 2"]),
    ] {
        for result in build_all(&name, places) {
            expect_error(result, Config, &words);
        }
    }
    for result in build_all(&name, [(0, 2), (1, 2)]) {
        assert_eq!(result.unwrap().size(), 2);
    }
}

#[test]
fn a_path_that_can_t_be_a_socket_is_an_error_and_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("file");
    std::fs::write(&file, "precious").unwrap();
    for path in ["file", "absent/socket", &"long".repeat(50)] {
        let path = folder.path().join(path).display().to_string();
        expect_error(cpu().job(&path, 0, 2).build(), Config, &[&path]);
    }
    assert_eq!(std::fs::read_to_string(file).unwrap(), "precious");
}

/// Connects to the socket at `path`, as a process of a job does.
#[expect(unsafe_code, reason = "calls the C library")]
fn connect(path: &Path) -> Option<File> {
    // SAFETY: an address is plain bytes, and the new descriptor has no other owner.
    unsafe {
        let mut address: libc::sockaddr_un = std::mem::zeroed();
        address.sun_family = libc::AF_UNIX as _;
        let bytes = path.as_os_str().as_encoded_bytes();
        (address.sun_path.iter_mut().zip(bytes)).for_each(|(to, &byte)| *to = byte as _);
        let socket = libc::socket(libc::AF_UNIX, libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC, 0);
        assert!(socket >= 0);
        let (file, len) = (File::from_raw_fd(socket), size_of_val(&address) as _);
        (libc::connect(socket, (&raw const address).cast(), len) == 0).then_some(file)
    }
}

/// In every release a process begins with the name of its build, after that name's length.
#[test]
fn a_process_of_another_build_is_told_so_when_it_comes() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    std::thread::scope(|scope| {
        let host = scope.spawn(|| cpu().job(path.to_str().unwrap(), 0, 2).build());
        // One that leaves without a word is no reason to give up.
        wait_until(|| connect(&path).is_some());
        let (mut socket, mut answer) = (connect(&path).unwrap(), [0; 1000]);
        socket.write_all(b"\x0aallfold 99 and more").unwrap();
        let words = ["builds can't work together", "allfold 99"];
        expect_error(host.join().unwrap(), Config, &words);
        let len = socket.read(&mut answer).unwrap();
        let answer = String::from_utf8_lossy(&answer[..len]);
        assert!(words.iter().all(|it| answer.contains(it)), "{answer}");
    });
}

/// Process 0 of each job is waiting when the others come.
#[test]
fn two_jobs_at_once_never_meet() {
    by_hand(&[4; 2], |process| {
        let (mark, number) = (process.number / 2, process.number % 2);
        let prefix = [process.job_name(), process.folder.display().to_string()];
        let name = format!("{}/socket{mark}", prefix[process.job]);
        process.reach("the build");
        process.wait_for([0, 2], "the build");
        std::thread::sleep(Duration::from_millis(50) * number as u32);
        expect_job(&cpu().job(&name, number, 2).build()?, mark)?;
        assert!(!Path::new(&name).exists(), "the socket is still there");
        Ok(())
    });
}

#[test]
fn a_second_process_with_one_number_is_refused_and_the_job_goes_on() {
    by_hand(&[3], |process| {
        let path = process.folder.join("socket");
        let build = |number| cpu().job(path.to_str().unwrap(), number, 2).build();
        if process.number == 2 {
            wait_until(|| path.exists());
            expect_error(build(0), Config, &["process 0", "building a group already"]);
            return Ok(());
        }
        process.wait_for([2].repeat(process.number), "passed");
        expect_job(&build(process.number)?, 0)
    });
}

/// Process 0 is killed while it waits for its peer. Then 1 and 2 make a group, of which one is killed
/// and the other keeps its own, while 3 and 4 make the next.
#[test]
fn a_job_can_start_again_under_its_name_or_path() {
    by_hand(&[5; 2], |process| {
        let path = process.folder.join("socket");
        let name = &[process.job_name(), path.display().to_string()][process.job];
        let build = |number| cpu().job(name, number, 2).build();
        match process.number {
            0 => std::thread::scope(|scope| {
                scope.spawn(|| build(0));
                std::thread::sleep(Duration::from_millis(100));
                wait_until(|| process.job == 0 || path.exists());
                process.die()
            }),
            1 | 2 => {
                process.wait_for_state(0, 'Z');
                let group = build(process.number - 1)?;
                expect_job(&group, 0)?;
                if process.number == 1 {
                    process.die();
                }
                expect_error(group.barrier(), RankLost, &["process 0"]);
                process.reach("the loss");
                process.wait_for([3, 4], "passed");
                Ok(())
            }
            number => {
                process.wait_for([2], "the loss");
                expect_job(&build(number - 3)?, 1)
            }
        }
    });
}

/// Only root can be two users, so for any other there is nothing to check.
#[test]
#[expect(unsafe_code, reason = "calls the C library")]
fn the_jobs_of_two_users_never_meet() {
    const NOBODY: u32 = 65534;
    // A user namespace may have no other user.
    let users = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let count = users
        .split_whitespace()
        .last()
        .and_then(|it| it.parse().ok());
    // SAFETY: it touches no memory.
    if unsafe { libc::geteuid() } != 0 || count < Some(NOBODY) {
        return println!("LEFT OUT: only root can act as another user");
    }
    by_hand(&[4], |process| {
        let open = |path: &Path| std::fs::set_permissions(path, PermissionsExt::from_mode(0o777));
        let (mark, number) = (process.number / 2, process.number % 2);
        if mark == 1 {
            open(&process.folder).unwrap();
            // SAFETY: likewise.
            assert_eq!(unsafe { libc::setuid(NOBODY) }, 0);
        }
        // Root's process 0 waits all the while, first under the name and then at the path.
        let path = process.folder.join("socket");
        let build = |name: &str| cpu().job(name, number, 2).build();
        process.reach("the build");
        process.wait_for([0], "the build");
        if process.number == 1 {
            process.wait_for([2, 3], "the first sum");
        }
        expect_job(&build(&process.job_name())?, mark)?;
        process.reach("the first sum");
        match process.number {
            1 => {
                wait_until(|| open(&path).is_ok());
                process.reach("an open socket");
                process.wait_for([3], "passed");
            }
            2 => return Ok(()),
            3 => {
                process.wait_for([1], "an open socket");
                expect_error(build(path.to_str().unwrap()), Config, &["another user"]);
                return Ok(());
            }
            _ => {}
        }
        expect_job(&build(path.to_str().unwrap())?, 0)
    });
}
