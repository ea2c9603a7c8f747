use super::{Folder, entry, npy_file, safetensors_of};
use crate::files::FirstAxis::{self, MayDiffer, MustMatch};
use crate::files::{Input, check_agreement};

/// Compares three files, of which the last is the odd one. The message comes without the folder.
fn compare(first: &[u8], other: &[u8], first_axis: FirstAxis) -> Result<(), String> {
    let folder = Folder::new();
    let files = [("a", first), ("b", first), ("c", other)];
    let contents = files.map(|(name, bytes)| Input::open(&folder.file(name, bytes)).unwrap().1);
    let prefix = folder.path().join("").display().to_string();
    check_agreement(&contents, first_axis).map_err(|error| error.to_string().replace(&prefix, ""))
}

fn differ(text: &str) -> Result<(), String> {
    Err(format!("the files differ in {text}"))
}

fn array(shape: &str, count: usize) -> Vec<u8> {
    npy_file("'|u1'", "False", shape, &vec![0; count])
}

fn scalars(names: &[&str]) -> Vec<u8> {
    let entries: Vec<_> = names
        .iter()
        .zip(0..)
        .map(|(name, at)| entry(name, "U8", "[]", at, at + 1))
        .collect();
    safetensors_of(&entries, &vec![0; names.len()])
}

#[test]
fn layout_is_free_to_differ() {
    let little_c = npy_file("'<u2'", "False", "(2, 3)", &[0; 12]);
    let big_fortran = npy_file("'>u2'", "True", "(2, 3)", &[0; 12]);
    assert_eq!(compare(&little_c, &big_fortran, MustMatch), Ok(()));
    assert_eq!(
        compare(&scalars(&["x", "y"]), &scalars(&["y", "x"]), MustMatch),
        Ok(())
    );
}

#[test]
fn a_mismatch_names_both_files_and_both_values() {
    assert_eq!(
        compare(&array("()", 1), &scalars(&["x"]), MustMatch),
        differ("format: a has .npy, c has .safetensors"),
    );
    assert_eq!(
        compare(
            &scalars(&["x"]),
            &safetensors_of(&[entry("x", "I8", "[]", 0, 1)], &[0]),
            MustMatch
        ),
        differ(r#"the type of tensor "x": a has u8, c has i8"#),
    );
    assert_eq!(
        compare(&array("(2, 3)", 6), &array("(6,)", 6), MustMatch),
        differ("the shape of the array: a has (2, 3), c has (6,)"),
    );
}

#[test]
fn a_mismatch_of_names_shows_what_each_file_has_alone() {
    let names = |first, other| compare(&scalars(first), &scalars(other), MustMatch);
    assert_eq!(
        names(&["x", "y"], &["x"]),
        differ(r#"tensor names: a has tensor "y", c has no such tensor"#)
    );
    assert_eq!(
        names(&["x"], &["x", "y"]),
        differ(r#"tensor names: a has no tensor "y", c has tensor "y""#)
    );
    assert_eq!(
        names(&["v", "w", "x"], &["x", "y"]),
        differ(r#"tensor names: a has tensor "v" (and 1 more), c has tensor "y""#),
    );
}

#[test]
fn only_the_first_axis_may_differ_and_only_on_request() {
    assert!(compare(&array("(2, 3)", 6), &array("(0, 3)", 0), MustMatch).is_err());
    assert_eq!(
        compare(&array("(2, 3)", 6), &array("(0, 3)", 0), MayDiffer),
        Ok(())
    );
    assert_eq!(compare(&array("()", 1), &array("()", 1), MayDiffer), Ok(()));
    assert!(compare(&array("()", 1), &array("(1,)", 1), MayDiffer).is_err());
    assert_eq!(
        compare(&array("(2, 3)", 6), &array("(3, 2)", 6), MayDiffer),
        differ("the shape of the array beyond its first axis: a has (2, 3), c has (3, 2)"),
    );
}
