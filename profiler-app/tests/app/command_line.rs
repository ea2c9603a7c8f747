//! The binary, with no display.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::driver::SMALL;

/// The exit status and what went to stderr.
fn profiler(folder: &Path, arguments: &str) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_allfold-profiler"))
        .args(arguments.split(' '))
        .current_dir(folder)
        .env_remove("DISPLAY")
        .env_remove("WAYLAND_DISPLAY")
        .env_remove("WAYLAND_SOCKET")
        .output()
        .unwrap();
    (
        output.status.code(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn a_screenshot_needs_no_display_and_shows_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let picture = |rounds| {
        SMALL.write(&folder.path().join("run.json"), rounds);
        let (status, errors) = profiler(
            folder.path(),
            "run.json --compare run.json --screenshot out.png",
        );
        assert_eq!(status, Some(0), "{errors}");
        fs::read(folder.path().join("out.png")).unwrap()
    };
    let (short, long) = (picture(1), picture(3));
    let reader = png::Decoder::new(std::io::Cursor::new(&short))
        .read_info()
        .unwrap();
    assert_eq!(reader.info().size(), (2880, 1800));
    assert!(short != long);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn h1_a_screenshot_needs_no_runtime_folder() {
    let folder = tempfile::tempdir().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_allfold-profiler"))
        .args(["--screenshot", "out.png"])
        .current_dir(&folder)
        .env("XDG_RUNTIME_DIR", folder.path().join("gone"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn bad_usage_and_bad_input_exit_with_2_name_the_cause_and_write_nothing() {
    let folder = tempfile::tempdir().unwrap();
    SMALL.write(&folder.path().join("run.json"), 1);
    fs::write(folder.path().join("notes.json"), "not a trace").unwrap();
    for (arguments, cause) in [
        ("missing.json", "missing.json"),
        ("--follow", "FILE or FOLDER"),
        ("--compare run.json", "FILE or FOLDER"),
        ("notes.json --screenshot out.png", "notes.json"),
        (
            "run.json --compare notes.json --screenshot out.png",
            "notes.json",
        ),
        ("--screenshot run.json", "does not end in .png"),
        ("run.json --screenshot nowhere/out.png", "cannot write"),
    ] {
        let (status, errors) = profiler(folder.path(), arguments);
        assert_eq!(status, Some(2), "{arguments}: {errors}");
        assert!(errors.contains(cause), "{arguments}: {errors}");
        assert_eq!(
            fs::read_dir(folder.path()).unwrap().count(),
            2,
            "{arguments}"
        );
    }
}

#[test]
fn i6_escapes_in_arguments_do_not_reach_the_terminal() {
    let folder = tempfile::tempdir().unwrap();
    for arguments in ["a\x1b]0;b\x07.json", "--a\x1b]0;b\x07"] {
        let (status, errors) = profiler(folder.path(), arguments);
        assert_eq!(status, Some(2), "{errors}");
        assert!(errors.contains(r"a\u001b]0;b\u0007"), "{errors:?}");
        assert!(!errors.contains(['\x1b', '\x07']), "{errors:?}");
    }
}

#[test]
fn the_files_of_a_job_open_by_the_name_that_it_was_given() {
    let folder = tempfile::tempdir().unwrap();
    SMALL.write(&folder.path().join("run.p0.json"), 1);
    let (status, errors) = profiler(folder.path(), "run.json --screenshot out.png");
    assert_eq!(status, Some(0), "{errors}");
}

#[cfg(target_os = "linux")]
#[test]
fn without_a_display_the_window_fails_and_says_what_else_there_is() {
    let folder = tempfile::tempdir().unwrap();
    let (status, errors) = profiler(folder.path(), "run.json --follow");
    assert_eq!(status, Some(1), "{errors}");
    assert!(errors.contains("--screenshot"), "{errors}");
}
