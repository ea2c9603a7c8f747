//! Text from arguments and files reaches the terminal as text.

use serde_json::{Value, json};

use crate::program::{Folder, Outcome, npy};

/// It sets a window's title, starts a line, hides what follows in two ways, and reverses it.
const NAME: &str = "a\x1b]0;b\x07\n\x1b[8m\u{9b}8m\u{202e}";
const SHOWN: &str = r"a\u001b]0;b\u0007\n\u001b[8m\u009b8m\u202e";

/// Runs `arguments` with [`NAME`] in the place of each `@`, and returns all that is printed.
#[track_caller]
fn printed(folder: &Folder, arguments: &str, status: i32) -> String {
    let mut command = folder.command("");
    command.args(arguments.split(' ').map(|word| word.replace('@', NAME)));
    // As on a terminal, where clap strips nothing.
    let outcome = Outcome::of(command.env("CLICOLOR_FORCE", "1").env_remove("NO_COLOR"));
    assert_eq!(outcome.status, Some(status), "{arguments}: {outcome:#?}");
    let text = outcome.stdout + &outcome.stderr;
    for raw in ["\x1b]", "\x07", "\x1b[8m", "\u{9b}", "\u{202e}"] {
        assert!(!text.contains(raw), "{arguments}: {text:?}");
    }
    text
}

#[test]
fn i6_paths_and_other_arguments_are_escaped() {
    let folder = Folder::new();
    folder.write("x.npy", npy("<i4", "(2,)", &[1, 2]));
    for (arguments, status) in [
        ("run all-reduce x.npy x.npy --devices cpu --out out@", 0),
        ("run all-reduce x.npy @.npy --devices cpu --out out", 2),
        ("trace summary @.json", 2),
        ("predict --machine @.toml", 2),
        ("bench -J @/rows.json", 2),
        ("bench -n @", 2),
        ("demo --@", 2),
        ("@", 2),
    ] {
        let text = printed(&folder, arguments, status);
        assert!(text.contains(SHOWN), "{arguments}: {text}");
    }
}

#[test]
fn i6_names_in_files_are_escaped_and_json_keeps_them_exactly() {
    let folder = Folder::new();
    let uplink = format!("[[uplink]]\nname = \"{SHOWN}\"\ngb_per_s = 0.1");
    let cards = format!("[[card]]\ncount = 2\ngb_per_s = 10\nbehind = \"{SHOWN}\"");
    let host = "[host]\ncores = 8\nmemory_gb_per_s = 50";
    folder.write("m.toml", format!("version = 1\n{host}\n{uplink}\n{cards}"));
    let predict = "predict --machine m.toml -b 64M";
    assert!(printed(&folder, predict, 0).contains(SHOWN));
    let json = printed(&folder, &format!("{predict} --json"), 0);
    let json: Value = serde_json::from_str(&json).unwrap();
    let name = &json["machines"][0]["rows"][0]["bottleneck"]["name"];
    assert!(name.as_str().unwrap().contains(NAME), "{name}");

    for (file, dur) in [("a.json", 1), ("b.json", 2)] {
        let kernel = json!({
            "ph": "X", "cat": "kernel", "name": "k\u{202e}", "pid": 0, "tid": 7, "ts": 0, "dur": dur
        });
        folder.write(file, json!({"traceEvents": [kernel]}).to_string());
    }
    assert!(printed(&folder, "trace diff a.json b.json", 0).contains(r"k\u202e"));
}

#[test]
fn the_commands_own_colours_are_not_escaped() {
    for arguments in ["demo", "devices", "check --link staged --engine host"] {
        let text = printed(&Folder::new(), &format!("{arguments} --devices cpu,cpu"), 0);
        assert!(
            text.contains("\x1b[36m") && !text.contains(r"\u001b"),
            "{text}"
        );
    }
}
