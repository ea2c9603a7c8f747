//! The program in a folder of its own, and files made and read without its code.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::Value;
use tempfile::TempDir;

pub(crate) struct Folder(TempDir);

#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Outcome {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

impl Folder {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub(crate) fn names_in(&self, name: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(name)).unwrap();
        let mut names: Vec<_> = entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    pub(crate) fn command(&self, arguments: &str) -> Command {
        self.complete(Command::new(env!("CARGO_BIN_EXE_allfold")), arguments)
    }

    /// As `command`, after `setup` in a shell that ignores no signal.
    #[cfg(target_os = "linux")]
    pub(crate) fn command_after(&self, setup: &str, arguments: &str) -> Command {
        let (mut shell, script) = (Command::new("env"), format!(r#"{setup}; exec "$0" "$@""#));
        shell.args([
            "--default-signal",
            "sh",
            "-c",
            &script,
            env!("CARGO_BIN_EXE_allfold"),
        ]);
        self.complete(shell, arguments)
    }

    /// Gives `command` its `arguments`, this folder, and none of the variables that steer the program.
    pub(crate) fn complete(&self, mut command: Command, arguments: &str) -> Command {
        command
            .args(arguments.split_whitespace())
            .current_dir(self.0.path());
        for name in [
            "ALLFOLD_DEVICES",
            "ALLFOLD_LOG",
            "ALLFOLD_TRACE",
            "CLICOLOR_FORCE",
        ] {
            command.env_remove(name);
        }
        command
    }

    /// Runs a command that must succeed, and returns its stdout.
    #[track_caller]
    pub(crate) fn run(&self, arguments: &str) -> String {
        let outcome = Outcome::of(&mut self.command(arguments));
        assert_eq!(outcome.status, Some(0), "{arguments}: {outcome:#?}");
        outcome.stdout
    }

    #[track_caller]
    pub(crate) fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json"))).unwrap()
    }

    /// Asserts status 2, a message with all of `words`, and that nothing was printed or left behind.
    #[track_caller]
    pub(crate) fn refuses(&self, arguments: &str, words: &[&str]) {
        let before = self.names_in("");
        let outcome = Outcome::of(&mut self.command(arguments));
        let is_named = words.iter().all(|word| outcome.stderr.contains(word));
        assert!(
            outcome.status == Some(2) && is_named && outcome.stdout.is_empty(),
            "{arguments}: {outcome:#?}"
        );
        assert_eq!(self.names_in(""), before, "{arguments}");
    }

    /// The shape, as Python writes it, and the elements of an i32 array.
    pub(crate) fn array(&self, name: &str) -> (String, Vec<i32>) {
        let bytes = self.read(name);
        let end = 10 + usize::from(u16::from_le_bytes([bytes[8], bytes[9]]));
        let header = str::from_utf8(&bytes[10..end]).unwrap();
        assert!(
            header.contains("'<i4'") && header.contains("False"),
            "{header}"
        );
        let shape = &header[header.find('(').unwrap()..=header.find(')').unwrap()];
        (
            shape.to_owned(),
            bytemuck::pod_collect_to_vec(&bytes[end..]),
        )
    }
}

/// Runs a short benchmark, and returns its rows in JSON, all of them right, and its table.
#[track_caller]
pub(crate) fn bench(arguments: &str) -> (Vec<Value>, String) {
    let folder = Folder::new();
    let table = folder.run(&format!("bench {arguments} -n 2 -w 1 -J rows.json"));
    let json: Value = serde_json::from_slice(&folder.read("rows.json")).unwrap();
    let rows = json["rows"].as_array().unwrap().clone();
    assert!(
        !rows.is_empty() && rows.iter().all(|row| row["wrong"] == 0),
        "{table}"
    );
    (rows, table)
}

/// Whether device 0 is an adapter. Without one a test is skipped visibly, or fails in CI.
pub(crate) fn has_adapter() -> bool {
    let found = allfold::devices().len() > 1;
    if !found {
        assert_ne!(
            std::env::var("CI").as_deref(),
            Ok("true"),
            "CI needs an adapter"
        );
        // The test harness would swallow `eprintln!`.
        std::io::Write::write_all(&mut std::io::stderr(), b"SKIP a test needs an adapter\n")
            .unwrap();
    }
    found
}

/// CPU ranks, and a mix with separate cards where there is an adapter.
pub(crate) fn groups() -> Vec<&'static str> {
    let mixed = has_adapter().then_some("--devices 0,cpu --memory discrete");
    ["--devices cpu"].into_iter().chain(mixed).collect()
}

pub(crate) fn npy<T: bytemuck::Pod>(descr: &str, shape: &str, data: &[T]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}\n");
    let length = (header.len() as u16).to_le_bytes();
    [
        b"\x93NUMPY\x01\x00",
        &length[..],
        header.as_bytes(),
        bytemuck::cast_slice(data),
    ]
    .concat()
}

/// Tensors by name, type, shape and bytes, with `origin` in the metadata.
pub(crate) fn tensors(origin: &str, tensors: &[(&str, Dtype, &[usize], &[u8])]) -> Vec<u8> {
    let views = tensors.iter().map(|&(name, dtype, shape, data)| {
        (name, TensorView::new(dtype, shape.to_vec(), data).unwrap())
    });
    let metadata = [("origin".to_owned(), origin.to_owned())];
    safetensors::serialize(views, Some(metadata.into())).unwrap()
}
