use allfold_plan::DType::*;

use super::{Folder, native, npy_file, npy_with_header, read_all, tensor};

#[test]
fn reads_every_version() {
    let text = "{'descr': '<u2', 'fortran_order': False, 'shape': (2,), }\n";
    for version in 1..=3 {
        let mut reader =
            Folder::new().open("a.npy", &npy_with_header(version, text, &[1, 0, 2, 0]));
        assert_eq!(reader.tensors(), [tensor(None, U16, &[2])]);
        assert_eq!(read_all(&mut reader, 0), native(&[1, 2]));
    }
    Folder::new().assert_refuses("a.npy", &npy_with_header(4, text, &[0; 4]), "version 4.0");
}

#[test]
fn reads_every_type_in_both_byte_orders() {
    let folder = Folder::new();
    let codes = "f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8".split(' ');
    for (code, element_type) in codes.zip([F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64]) {
        let little: Vec<u8> = (1..=element_type.bytes() as u8).collect();
        let big: Vec<u8> = little.iter().rev().copied().collect();
        let expected = if cfg!(target_endian = "big") {
            &big
        } else {
            &little
        };
        for (order, data) in [('<', &little), ('>', &big)] {
            let bytes = npy_file(
                &format!("'{order}{code}'"),
                "False",
                "(2,)",
                &data.repeat(2),
            );
            let mut reader = folder.open("a.npy", &bytes);
            assert_eq!(reader.tensors()[0].element_type.word(), element_type);
            assert_eq!(read_all(&mut reader, 0), expected.repeat(2));
        }
    }
}

#[test]
fn byte_and_memory_order_do_not_change_a_range() {
    let folder = Folder::new();
    for bytes in [
        npy_file(
            "'<u2'",
            "False",
            "(2, 3)",
            &[1, 0, 2, 0, 3, 0, 4, 0, 5, 0, 6, 0],
        ),
        npy_file(
            "'>u2'",
            "True",
            "(2, 1, 3)",
            &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6],
        ),
    ] {
        let mut piece = [0; 8];
        folder.open("a.npy", &bytes).read(0, 1, &mut piece).unwrap();
        assert_eq!(piece.as_slice(), native(&[2, 3, 4, 5]));
    }
}

#[test]
fn i2_a_range_of_wide_elements_in_fortran_order_may_begin_within_one() {
    let folder = Folder::new();
    for (descr, size, word) in [("'|S3'", 3, 1), ("'<c8'", 8, 4), ("'<c16'", 16, 8)] {
        let elements = |order: [u8; 6]| order.map(|i| Vec::from_iter(i * size..(i + 1) * size));
        let stored = elements([0, 3, 1, 4, 2, 5]).concat();
        let mut reader = folder.open("a.npy", &npy_file(descr, "True", "(2, 3)", &stored));
        let expected = Vec::from_iter(word..6 * size - word);
        let mut piece = vec![0; expected.len()];
        reader.read(0, 1, &mut piece).unwrap();
        assert_eq!(piece, expected, "{descr}");
    }
}

#[test]
fn reads_scalars_and_empty_arrays() {
    let folder = Folder::new();
    for order in ["False", "True"] {
        let mut scalar = folder.open("scalar.npy", &npy_file("'|u1'", order, "()", &[7]));
        assert_eq!(scalar.tensors(), [tensor(None, U8, &[])]);
        assert_eq!(read_all(&mut scalar, 0), [7]);
        let mut empty = folder.open("empty.npy", &npy_file("'<f4'", order, "(3, 0, 2)", &[]));
        assert_eq!(empty.tensors(), [tensor(None, F32, &[3, 0, 2])]);
        assert!(read_all(&mut empty, 0).is_empty());
    }
}

#[test]
fn reads_headers_of_python_2_and_of_other_writers() {
    for text in [
        "{'descr': u'|u1', 'fortran_order': False, 'shape': (2L, 3L), }  \n",
        r#"{"shape":(2,3,),"fortran_order":False,"descr":"u1"}"#,
    ] {
        let reader = Folder::new().open("a.npy", &npy_with_header(1, text, &[0; 6]));
        assert_eq!(reader.tensors(), [tensor(None, U8, &[2, 3])]);
    }
}

#[test]
fn names_an_unsupported_type() {
    for (descr, kind) in [
        ("'|O'", "object"),
        ("'|S0'", "unknown"),
        ("'<f3'", "unknown"),
        ("[('x', '<f4'), ('y', '<i2', (2,))]", "structured"),
    ] {
        let cause = format!("the array has the unsupported type {descr} ({kind}");
        Folder::new().assert_refuses("a.npy", &npy_file(descr, "False", "(1,)", &[0]), &cause);
    }
}

#[test]
fn refuses_absurd_shapes() {
    let many_axes = format!("({})", "1,".repeat(65));
    for (shape, cause) in [
        (
            "(4294967296, 4294967296)",
            "f32 of shape (4294967296, 4294967296) overflows",
        ),
        ("(0, 4611686018427387904)", "overflows"),
        (
            "(99999999999999999999,)",
            "axis length from 0 to 2^64-1, found `99999999999999999999",
        ),
        ("(-1,)", "found `-1"),
        ("(1.5,)", "expected `)`, found `.5"),
        (
            "(1000000000000,)",
            "truncated: expected 4000000000128 bytes, found 128",
        ),
        (&many_axes, "more than 64 axes"),
    ] {
        Folder::new().assert_refuses("a.npy", &npy_file("'<f4'", "False", shape, &[]), cause);
    }
}

#[test]
fn refuses_malformed_headers() {
    let folder = Folder::new();
    for (text, cause) in [
        ("", "expected `{`, found the end"),
        ("{'descr", "expected a string"),
        ("{'descr': '<f4', 'shape': ()}", "it has no 'fortran_order'"),
        ("{'fortran_order': 0}", "expected True or False"),
        ("{'size': 1}", "unknown key 'size'"),
        ("{} x", "expected the end, found `x`"),
    ] {
        folder.assert_refuses("a.npy", &npy_with_header(1, text, &[]), cause);
    }
    folder.assert_refuses(
        "a.npy",
        b"\x93NUMPY\x02\x00\xff\xff\xff\xff{",
        "claims to be 4294967295 bytes",
    );
}
