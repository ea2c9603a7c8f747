//! Reads the sources of the three programs, and fails on an import that points the wrong way.

use std::fs;
use std::path::{Path, PathBuf};

struct Program {
    folder: &'static str,
    root: &'static str,
    /// Each may use those before it.
    layers: &'static [&'static str],
    /// A layer whose modules may not use each other either.
    independent: Option<&'static str>,
}

const CORE: Program = Program {
    folder: "runtime/core/src",
    root: "lib.rs",
    layers: &[
        "base",
        "host",
        "device",
        "transport",
        "record",
        "memory",
        "executor",
        "progress",
        "api",
    ],
    independent: None,
};

const CLI: Program = Program {
    folder: "runtime/cli/src",
    root: "lib.rs",
    layers: &[
        "base", "terminal", "files", "pcie", "job", "group", "measure", "commands",
    ],
    independent: Some("commands"),
};

const PROFILER: Program = Program {
    folder: "profiler-app/src",
    root: "lib.rs",
    layers: &["sources", "state", "style", "timeline", "panels", "app"],
    independent: None,
};

/// The words, `::` and punctuation of `source`, without its comment lines and its tests.
fn tokens(source: &str) -> Vec<&str> {
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let mut tokens = Vec::new();
    for line in code.lines() {
        let mut rest = line.trim();
        while !rest.is_empty() && !rest.starts_with("//") {
            let word = rest.find(|c: char| !c.is_alphanumeric() && c != '_');
            let len = match word.unwrap_or(rest.len()) {
                0 if rest.starts_with("::") => 2,
                0 => rest.chars().next().unwrap().len_utf8(),
                len => len,
            };
            tokens.push(&rest[..len]);
            rest = rest[len..].trim_start();
        }
    }
    tokens
}

/// Takes one path, or one tree of a `use`, off `tokens`, and adds what it names within `path`.
fn read_tree<'a>(tokens: &mut &[&'a str], mut path: Vec<&'a str>, found: &mut Vec<Vec<&'a str>>) {
    while let Some(&token) = tokens.split_off_first() {
        match token {
            "{" => {
                while tokens[0] != "}" {
                    read_tree(tokens, path.clone(), found);
                    // This skips an `as`.
                    let end = tokens
                        .iter()
                        .position(|it| [",", "}"].contains(it))
                        .unwrap();
                    *tokens = &tokens[end + usize::from(tokens[end] == ",")..];
                }
                *tokens = &tokens[1..];
                return;
            }
            "crate" => path.clear(),
            "super" => _ = path.pop(),
            "self" => {}
            name => path.push(name),
        }
        match tokens {
            ["::", rest @ ..] => *tokens = rest,
            _ => break,
        }
    }
    found.push(path);
}

/// What `source`, which is the text of `module`, names in its own crate, as paths from the root.
fn imports<'a>(source: &'a str, module: &[&'a str]) -> Vec<Vec<&'a str>> {
    let (tokens, mut found) = (tokens(source), Vec::new());
    let mut rest = &tokens[..];
    loop {
        match rest {
            [] => return found,
            ["crate" | "super" | "self", "::", ..] => {
                read_tree(&mut rest, module.to_vec(), &mut found)
            }
            [_, later @ ..] => rest = later,
        }
    }
}

/// The source files in `folder`, but for tests and for binaries, which are crates of their own.
fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let entries =
        entries.filter(|it| !it.with_extension("").ends_with("tests") && !it.ends_with("src/bin"));
    let all = entries.flat_map(|it| if it.is_dir() { files(&it) } else { vec![it] });
    Vec::from_iter(all.filter(|it| it.extension() == Some("rs".as_ref())))
}

impl Program {
    fn folder(&self) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join(self.folder)
    }

    fn position(&self, layer: &str) -> Option<usize> {
        self.layers.iter().position(|&it| it == layer)
    }

    /// What is wrong with `source`, if it is the text of `file`.
    fn faults(&self, file: &Path, source: &str) -> Vec<String> {
        let stem = file.with_extension("");
        let module = stem.iter().map(|part| part.to_str().unwrap());
        let module = Vec::from_iter(module.filter(|&part| part != "mod"));
        let Some(own) = self.position(module[0]) else {
            return vec![format!("{} is in no layer", file.display())];
        };
        let root = fs::read_to_string(self.folder().join(self.root)).unwrap();
        let exports = imports(&root, &[]);
        let is_wrong = |path: &[&str]| match *path {
            // The root itself, under another name or by `*`, would hide what is taken from it.
            [] | ["*"] => true,
            [layer, other, ..] if Some(layer) == self.independent && layer == module[0] => {
                module.get(1).is_some_and(|&this| this != other)
            }
            [name, ..] => {
                let export = exports.iter().find(|export| export.last() == Some(&name));
                self.position(name).or_else(|| self.position(export?[0])) > Some(own)
            }
        };
        let wrong = imports(source, &module)
            .into_iter()
            .filter(|path| is_wrong(path));
        Vec::from_iter(wrong.map(|path| format!("{} uses {}", file.display(), path.join("::"))))
    }
}

#[test]
fn each_layer_uses_only_those_before_it() {
    for program in [CORE, CLI, PROFILER] {
        let (folder, mut faults) = (program.folder(), Vec::new());
        for layer in program.layers {
            let path = folder.join(layer);
            assert!(
                path.is_dir() || path.with_extension("rs").is_file(),
                "{path:?} is gone"
            );
        }
        for path in files(&folder)
            .iter()
            .filter(|it| **it != folder.join(program.root))
        {
            let file = path.strip_prefix(&folder).unwrap();
            faults.extend(program.faults(file, &fs::read_to_string(path).unwrap()));
        }
        assert!(faults.is_empty(), "in {}: {faults:#?}", program.folder);
    }
}

#[test]
fn an_import_that_is_planted_in_a_real_file_is_caught() {
    #[rustfmt::skip]
    let cases = [
        (CORE, "base/error.rs", "use crate::{\n    Error,\n    Rank as R,\n};", "Rank"),
        (CORE, "host/mod.rs", "fn f() { super::progress::f() }", "progress::f"),
        (CORE, "base/error.rs", "use super::super::*;", "*"),
        (CLI, "base/error.rs", "use crate::{base::{self, size}, files::Error};", "files::Error"),
        (CLI, "terminal.rs", "macro_rules! m { () => { $crate::job::leave() } }", "job::leave"),
        (CLI, "commands/check/mod.rs", "use super::bench::run;", "commands::bench::run"),
        (PROFILER, "panels/top_bar.rs", "// crate::app\nuse crate::App;", "App"),
        (PROFILER, "timeline/mod.rs", "use crate::panels::{self};", "panels"),
    ];
    for (program, file, planted, name) in cases {
        let source = fs::read_to_string(program.folder().join(file)).unwrap();
        let faults = program.faults(file.as_ref(), &format!("{planted}\n{source}"));
        assert_eq!(faults, [format!("{file} uses {name}")]);
    }
    assert_eq!(
        CLI.faults("loose.rs".as_ref(), ""),
        ["loose.rs is in no layer"]
    );
}
