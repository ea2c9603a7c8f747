//! Reads the sources, and fails on an import from a later layer.

use std::path::Path;

/// Each may use those before it.
const LAYERS: [&str; 9] = [
    "base",
    "host",
    "device",
    "transport",
    "record",
    "memory",
    "executor",
    "progress",
    "api",
];

fn words(text: &str) -> impl Iterator<Item = &str> {
    (text.split(|c: char| !c.is_alphanumeric() && c != '_')).filter(|word| !word.is_empty())
}

/// The layer that a name in the crate's root is, or is exported from.
fn layer_of(name: &str) -> Option<usize> {
    let exports = include_str!("lib.rs").split("pub use self::").skip(1);
    let mut paths = exports.filter_map(|export| export.split(';').next());
    let layer = |name| LAYERS.iter().position(|&layer| layer == name);
    layer(name)
        .or_else(|| layer(words(paths.find(|path| words(path).any(|it| it == name))?).next()?))
}

/// The names that `source` takes from the crate's root, outside its comments and tests. Its module
/// is `depth` levels below the root.
fn imports(source: &str, depth: usize) -> Vec<String> {
    let lines = source
        .split("#[cfg(test)]\nmod tests {")
        .next()
        .unwrap_or_default()
        .lines();
    let code = String::from_iter(lines.filter(|line| !line.trim_start().starts_with("//")));
    let code = code.replace(&"super::".repeat(depth), "crate::");
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        let list = path
            .strip_prefix('{')
            .and_then(|list| list.split(';').next());
        let items = list.map_or(vec![path], |list| list.split(',').collect());
        names.extend(
            items
                .into_iter()
                .filter_map(|item| words(item).next())
                .map(str::to_owned),
        );
    }
    names
}

/// The imports under `path` that come from a layer after `layer`.
fn backward(path: &Path, depth: usize, layer: usize) -> Vec<String> {
    if path.file_stem().is_some_and(|stem| stem == "tests") {
        return Vec::new();
    }
    if path.is_dir() {
        let files = path.read_dir().unwrap().map(|entry| entry.unwrap().path());
        let within = |file: &Path| depth + usize::from(!file.ends_with("mod.rs"));
        return Vec::from_iter(files.flat_map(|file| backward(&file, within(&file), layer)));
    }
    let names = imports(&std::fs::read_to_string(path).unwrap(), depth).into_iter();
    let wrong = names.filter(|name| layer_of(name) > Some(layer));
    Vec::from_iter(wrong.map(|name| format!("{} uses {name}", path.display())))
}

#[test]
fn each_layer_uses_only_those_before_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for entry in root.read_dir().unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        match LAYERS.iter().position(|&layer| layer == name) {
            Some(layer) => assert_eq!(backward(&root.join(name), 1, layer), [""; 0]),
            None => assert!(
                ["lib.rs", "layers.rs"].contains(&&*name),
                "{name} is in no layer"
            ),
        }
    }
}

#[test]
fn every_form_of_import_is_seen() {
    let source = "use crate::{\n Error,\n Rank,\n};\n// crate::api\nsuper::super::progress::f();";
    let layers = Vec::from_iter(imports(source, 2).iter().map(|name| layer_of(name)));
    assert_eq!(layers[..2], [Some(0), Some(8)]);
    assert_eq!(layers[2..], [Some(7)]);
}
