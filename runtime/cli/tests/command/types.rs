//! `run` on types that are no plain numbers: masks, complex numbers, small floats, strings and dates.

use bytemuck::cast_slice as bytes;
use safetensors::{Dtype, SafeTensors};

use crate::program::{Folder, groups, npy, tensors};

/// The header's text and the data of a `.npy` file.
fn parts(file: &[u8]) -> (&str, &[u8]) {
    let (header, data) = file[10..].split_at(u16::from_le_bytes([file[8], file[9]]).into());
    (str::from_utf8(header).unwrap().trim_end(), data)
}

#[track_caller]
fn assert_npy(folder: &Folder, name: &str, expected: &[u8]) {
    assert!(parts(&folder.read(name)) == parts(expected), "{name}");
}

fn checkpoint(weights: &[f32], mask: &[u8], scales: &[u8]) -> Vec<u8> {
    let all = [
        ("causal", Dtype::BOOL, &[3][..], &[1, 0, 1][..]),
        ("mask", Dtype::BOOL, &[2, 2], mask),
        ("scales", Dtype::F8_E8M0, &[2], scales),
        ("w", Dtype::F32, &[2], bytes(weights)),
    ];
    tensors("test", &all)
}

#[test]
fn i1_an_average_keeps_a_mask_that_is_equal_in_all() {
    let (folder, mask) = (Folder::new(), [1, 0, 1, 1]);
    folder.write("a.safetensors", checkpoint(&[1., 2.], &mask, &[0x38, 0xc0]));
    folder.write("b.safetensors", checkpoint(&[2., 8.], &mask, &[0x38, 0xc0]));
    let expected = checkpoint(&[1.5, 5.], &mask, &[0x38, 0xc0]);
    let expected = SafeTensors::deserialize(&expected).unwrap();
    for group in groups() {
        let inputs = format!("a.safetensors b.safetensors --op avg {group}");
        folder.run(&format!("run all-reduce {inputs} --out all"));
        let found = folder.read("all/rank1.safetensors");
        let found = SafeTensors::deserialize(&found).unwrap();
        for (name, tensor) in expected.tensors() {
            assert_eq!(found.tensor(&name).unwrap(), tensor, "{name}, {group}");
        }
        folder.run(&format!("run reduce-scatter {inputs} --out parts"));
        let found = folder.read("parts/rank1.safetensors");
        let found = SafeTensors::deserialize(&found).unwrap();
        assert_eq!(found.tensor("mask").unwrap().data(), [1, 1]);
    }
    for (tensor, sum) in [("w", "\n13.0\n"), ("mask", "\n6\n")] {
        let fold = format!("run fold a.safetensors b.safetensors --devices cpu --tensor {tensor}");
        assert!(folder.run(&fold).ends_with(sum), "{tensor}");
    }
}

#[test]
fn i1_what_differs_and_has_no_average_is_named() {
    let folder = Folder::new();
    folder.write(
        "a.safetensors",
        checkpoint(&[1.; 2], &[1, 0, 1, 1], &[1, 2]),
    );
    folder.write(
        "b.safetensors",
        checkpoint(&[1.; 2], &[1, 0, 0, 1], &[1, 2]),
    );
    folder.write(
        "c.safetensors",
        checkpoint(&[1.; 2], &[1, 0, 1, 1], &[1, 3]),
    );
    let run = "run reduce --devices cpu --out new a.safetensors a.safetensors";
    let words = ["tensor \"mask\" differs", "b.safetensors", "element 2"];
    folder.refuses(&format!("{run} b.safetensors --op avg"), &words);
    let words = ["tensor \"scales\" differs", "c.safetensors", "F8_E8M0"];
    folder.refuses(&format!("{run} c.safetensors --op avg"), &words);
    // Twice a value is not that value.
    folder.refuses(&format!("{run} --op sum"), &["\"scales\"", "no sum"]);
    let fold = "run fold a.safetensors --tensor scales";
    folder.refuses(fold, &["no arithmetic for F8_E8M0"]);
}

#[test]
fn floats_of_8_bits_reduce_and_saturate() {
    let folder = Folder::new();
    // 1, 448 and the least subnormal; then 1, 57344 and an infinity.
    let file = |e4m3: &[u8], e5m2: &[u8]| {
        let both = [
            ("a", Dtype::F8_E4M3, &[3][..], e4m3),
            ("b", Dtype::F8_E5M2, &[3], e5m2),
        ];
        tensors("test", &both)
    };
    folder.write("x.safetensors", file(&[0x38, 0x7e, 1], &[0x3c, 0x7b, 0xfc]));
    folder.write("x.npy", npy::<u8>("<f1", "(3,)", &[0x3c, 0x7b, 0xfc]));
    let expected = file(&[0x40, 0x7e, 2], &[0x40, 0x7b, 0xfc]);
    let expected = SafeTensors::deserialize(&expected).unwrap();
    for group in groups() {
        folder.run(&format!(
            "run reduce x.safetensors x.safetensors --out y.safetensors {group}"
        ));
        let found = folder.read("y.safetensors");
        let found = SafeTensors::deserialize(&found).unwrap();
        for (name, tensor) in expected.tensors() {
            assert_eq!(found.tensor(&name).unwrap(), tensor, "{name}, {group}");
        }
    }
    folder.run("run reduce x.npy x.npy --out y.npy --devices cpu");
    assert_npy(
        &folder,
        "y.npy",
        &npy::<u8>("<f1", "(3,)", &[0x40, 0x7b, 0xfc]),
    );
}

#[test]
fn i1_masks_combine_by_logic() {
    let folder = Folder::new();
    folder.write("a.npy", npy::<u8>("|b1", "(4,)", &[0, 0, 1, 1]));
    folder.write("b.npy", npy::<u8>("|b1", "(4,)", &[0, 1, 0, 1]));
    for (op, expected) in [
        ("or", [0u8, 1, 1, 1]),
        ("min", [0, 0, 0, 1]),
        ("xor", [0, 1, 1, 0]),
    ] {
        folder.run(&format!(
            "run reduce a.npy b.npy --op {op} --out c.npy --devices cpu"
        ));
        assert_npy(&folder, "c.npy", &npy("|b1", "(4,)", &expected));
    }
}

#[test]
fn i2_arrays_of_any_fixed_size_type_are_joined_and_split() {
    let folder = Folder::new();
    let types = [
        ("|b1", 1),
        ("<c8", 8),
        ("<c16", 16),
        ("<f1", 1),
        ("|S3", 3),
        (">U2", 8),
        ("<M8[ns]", 8),
    ];
    for (descr, size) in types {
        let data = Vec::from_iter((0..6 * size).map(|i| (i * 7 % (2 + size * 30) % 256) as u8));
        folder.write("a.npy", npy(descr, "(1, 2)", &data[..2 * size]));
        folder.write("b.npy", npy(descr, "(2, 2)", &data[2 * size..]));
        folder.run("run all-gather a.npy b.npy --out all --devices cpu");
        assert_npy(&folder, "all/rank1.npy", &npy(descr, "(3, 2)", &data));
        folder.run("run scatter all/rank0.npy -g 2 --out parts --devices cpu");
        assert_npy(
            &folder,
            "parts/rank1.npy",
            &npy(descr, "(1, 2)", &data[4 * size..]),
        );
    }
}

#[test]
fn i2_small_floats_are_joined_and_cut_only_at_whole_bytes() {
    let folder = Folder::new();
    let file = |rows: usize, data: &[u8]| {
        let both = [
            ("four", Dtype::F4, &[2 * rows][..], data),
            ("eight", Dtype::F8_E5M2, &[rows], data),
        ];
        tensors("", &both)
    };
    folder.write("a.safetensors", file(1, &[0x12]));
    folder.write("b.safetensors", file(2, &[0x34, 0x56]));
    folder.run("run gather a.safetensors b.safetensors --out c.safetensors --devices cpu");
    let (found, expected) = (folder.read("c.safetensors"), file(3, &[0x12, 0x34, 0x56]));
    let [found, expected] = [&found, &expected].map(|it| SafeTensors::deserialize(it).unwrap());
    for name in ["four", "eight"] {
        assert_eq!(found.tensor(name).unwrap(), expected.tensor(name).unwrap());
    }
    folder.refuses(
        "run scatter c.safetensors -g 2 --out new",
        &["\"four\"", "within a byte"],
    );
}

#[test]
fn i2_complex_numbers_are_summed_and_averaged() {
    let folder = Folder::new();
    folder.write("a.npy", npy("<c8", "(2,)", &[1f32, -2., 3., 4.]));
    let swapped = [5f32, -6., 0., -1.].map(|part| part.to_bits().swap_bytes());
    folder.write("b.npy", npy(">c8", "(2,)", &swapped));
    for (op, expected, value) in [
        ("sum", [6f32, -8., 3., 3.], "\n9.0-5.0j\n"),
        ("avg", [3., -4., 1.5, 1.5], "\n2.25-1.25j\n"),
    ] {
        let inputs = format!("a.npy b.npy --op {op} --devices cpu");
        folder.run(&format!("run reduce {inputs} --out c.npy"));
        assert_npy(&folder, "c.npy", &npy("<c8", "(2,)", &expected));
        assert!(
            folder.run(&format!("run fold {inputs}")).ends_with(value),
            "{op}"
        );
    }
    folder.refuses(
        "run reduce a.npy b.npy --op prod --out new",
        &["complex64", "no prod"],
    );
    folder.refuses("run fold a.npy --op max", &["no max"]);
}
