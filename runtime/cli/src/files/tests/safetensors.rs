use allfold_plan::DType::*;

use super::{Folder, entry, native, read_all, safetensors_file, safetensors_of, tensor};
use crate::files::{Format, Metadata};

#[test]
fn lists_tensors_by_name_and_keeps_metadata() {
    let entries = [
        entry("weight", "BF16", "[1,2]", 1, 5),
        r#""__metadata__":{"format":"pt"}"#.to_owned(),
        entry("step", "U8", "[]", 0, 1),
        entry("unused", "F64", "[0,3]", 1, 1),
    ];
    let mut reader =
        Folder::new().open("a.safetensors", &safetensors_of(&entries, &[9, 1, 0, 2, 0]));
    let expected = [
        tensor(Some("step"), U8, &[]),
        tensor(Some("unused"), F64, &[0, 3]),
        tensor(Some("weight"), Bf16, &[1, 2]),
    ];
    assert_eq!(reader.tensors(), expected);
    assert_eq!(
        reader.metadata(),
        Some(&Metadata::from([("format".into(), "pt".into())]))
    );
    assert_eq!(read_all(&mut reader, 0), [9]);
    assert!(read_all(&mut reader, 1).is_empty());
    assert_eq!(read_all(&mut reader, 2), native(&[1, 2]));
}

#[test]
fn reads_a_file_with_no_tensors() {
    for json in ["{}", " {} ", r#"{"__metadata__":null}"#] {
        let reader = Folder::new().open("a.safetensors", &safetensors_file(json, &[]));
        assert!(reader.tensors().is_empty() && reader.metadata().is_none());
    }
}

#[test]
fn a_header_length_that_spells_another_signature_is_no_obstacle() {
    for length in [0x0280, 0x8b1f] {
        let bytes = safetensors_file(&format!("{:length$}", "{}"), &[]);
        assert_eq!(
            Folder::new().open("a.bin", &bytes).format(),
            Format::Safetensors
        );
    }
}

#[test]
fn names_an_unsupported_type_and_its_tensor() {
    for dtype in ["F8_E9M9", "C128", "f32"] {
        let bytes = safetensors_of(&[entry("mask", dtype, "[1]", 0, 1)], &[0]);
        let cause = format!(r#"tensor "mask" has the unsupported type "{dtype}""#);
        Folder::new().assert_refuses("a.safetensors", &bytes, &cause);
    }
}

#[test]
fn refuses_inconsistent_entries() {
    for (second, cause) in [
        (
            entry("b", "U8", "[2]", 1, 3),
            r#""b" overlaps another: it starts at data offset 1, not 2"#,
        ),
        (entry("b", "U8", "[1]", 3, 4), r#""b" follows a gap"#),
        (
            entry("b", "F32", "[2]", 2, 4),
            "takes 8 bytes, but its data_offsets are [2, 4]",
        ),
        (entry("b", "F4", "[3]", 2, 4), "ends within a byte"),
        (entry("b", "U8", "[2]", 4, 2), "data_offsets are [4, 2]"),
        (
            entry("b", "U8", "[4294967296,4294967296]", 2, 2),
            r#""b" is too large"#,
        ),
        (
            entry("b", "U8", "[-2]", 2, 4),
            r#"in "b": invalid value: integer `-2`"#,
        ),
        (entry("a", "U8", "[2]", 2, 4), r#""a" appears twice"#),
        (
            r#""b":{"dtype":"U8"}"#.to_owned(),
            r#"in "b": missing field `shape`"#,
        ),
        (
            r#""__metadata__":{"epoch":3}"#.to_owned(),
            r#"in "__metadata__": invalid type"#,
        ),
    ] {
        let bytes = safetensors_of(&[entry("a", "U8", "[2]", 0, 2), second], &[0; 4]);
        Folder::new().assert_refuses("a.safetensors", &bytes, cause);
    }
}

#[test]
fn refuses_absurd_headers() {
    let folder = Folder::new();
    let endless = [u64::MAX.to_le_bytes().as_slice(), b"{}"].concat();
    folder.assert_refuses(
        "a.safetensors",
        &endless,
        "claims to be 18446744073709551615 bytes",
    );
    folder.assert_refuses(
        "a.safetensors",
        &safetensors_file("{\"a\"", &[]),
        "invalid header",
    );

    let half = i64::MAX as u64;
    let shape = format!("[{half}]");
    let entries = [
        entry("a", "U8", &shape, 0, half),
        entry("b", "U8", &shape, half, 2 * half),
    ];
    folder.assert_refuses(
        "a.safetensors",
        &safetensors_of(&entries, &[]),
        "together overflow",
    );
}
