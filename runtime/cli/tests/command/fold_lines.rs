//! `run fold` and `bench fold` with an axis, and their operations whose results are arrays.

use serde_json::json;

use crate::program::{Folder, Outcome, bench, has_adapter, npy};

/// Three rows of three, in two files.
fn table() -> Folder {
    let folder = Folder::new();
    folder.write("a.npy", npy("<i4", "(1, 3)", &[2, -4, 9]));
    folder.write("b.npy", npy("<i4", "(2, 3)", &[5, 5, -1, 2, 8, 1]));
    folder.write(
        "flat.npy",
        npy("<f4", "(4,)", &[1e6f32, 1_000_002.0, 1e6, 1_000_002.0]),
    );
    folder
}

#[test]
fn statistics_are_those_of_numpy() {
    let folder = table();
    let value = |arguments: &str| {
        folder.json(&format!("run fold --devices cpu {arguments}"))["value"].clone()
    };
    assert_eq!(value("flat.npy --op var"), "1.0");
    assert_eq!(value("flat.npy --op std --axis 0"), "1.0");
    assert_eq!(value("flat.npy --op logsumexp"), "1000002.8");
    let variance: f64 = value("a.npy b.npy --op var")
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    assert!((variance - 140.0 / 9.0).abs() < 1e-13, "{variance}");
}

#[test]
fn results_that_are_arrays_are_printed_in_their_shape() {
    let folder = table();
    for (arguments, values) in [
        ("--axis 0", json!(["9", "9", "9"])),
        ("--axis 1 --op argmax", json!(["2", "0", "1"])),
        (
            "--axis 0 --op cumsum",
            json!([["2", "-4", "9"], ["7", "1", "8"], ["9", "9", "9"]]),
        ),
        ("--op top-k -k 3", json!(["9", "8", "5"])),
        (
            "--op top-k -k 2 --axis 1",
            json!([["9", "2"], ["5", "5"], ["8", "2"]]),
        ),
    ] {
        for ranks in [2, 5] {
            let found = folder.json(&format!(
                "run fold a.npy b.npy --devices cpu -g {ranks} {arguments}"
            ));
            assert_eq!(found["values"], values, "{arguments}");
        }
    }
    let top = "run fold a.npy b.npy --devices cpu --op top-k";
    assert_eq!(
        folder.json(&format!("{top} -k 4"))["indices"],
        json!([2, 7, 3, 4])
    );
    assert!(
        folder
            .run(&format!("{top} -k 1 --axis 0"))
            .ends_with("values:\n5 8 9\nindices:\n1 2 0\n")
    );
}

#[test]
fn results_that_are_arrays_go_to_files_from_one_process_or_many() {
    let folder = table();
    folder.run("run fold a.npy b.npy --devices cpu --op max --axis 1 --out rows.npy");
    assert_eq!(folder.array("rows.npy"), ("(3,)".to_owned(), vec![9, 5, 8]));
    folder.run("run fold a.npy b.npy --devices cpu --op top-k -k 2 --axis 0 --out top.npy");
    assert_eq!(
        folder.array("top.npy"),
        ("(2, 3)".to_owned(), vec![5, 8, 9, 2, 5, 1])
    );
    assert!(
        folder
            .read("top.indices.npy")
            .ends_with(bytemuck::cast_slice(&[1u64, 2, 0, 0, 1, 2]))
    );

    let sums = "run fold a.npy b.npy --devices cpu --op cumsum --out";
    folder.run(&format!("{sums} alone.npy"));
    assert!(
        folder
            .read("alone.npy")
            .ends_with(bytemuck::cast_slice(&[2i64, -2, 7, 12, 17, 16, 18, 26, 27]))
    );
    if cfg!(target_os = "linux") {
        let mut job = folder.command("launch -n 2 --");
        job.arg(env!("CARGO_BIN_EXE_allfold"))
            .args(sums.split(' '))
            .arg("job.npy");
        let outcome = Outcome::of(&mut job);
        assert_eq!(outcome.status, Some(0), "{outcome:#?}");
        assert_eq!(folder.read("job.npy"), folder.read("alone.npy"));
    }
}

#[test]
fn an_axis_a_k_or_a_result_that_does_not_fit_is_refused() {
    let folder = table();
    folder.write("huge.npy", npy("<i8", "(2, 1)", &[i64::MAX, 1]));
    folder.write("long.npy", npy("|u1", "(100001,)", &[0u8; 100_001]));
    folder.write("b.indices.npy", folder.read("b.npy"));
    for (arguments, text) in [
        ("a.npy --axis 2", "2 is not in 0..=1"),
        (
            "flat.npy --axis 1",
            "--axis 1 is for files of two axes, but these have 1",
        ),
        ("a.npy --op top-k", "top-k needs -k"),
        ("a.npy -k 2", "-k is for top-k, not for sum"),
        (
            "a.npy --op top-k -k 0",
            "-k is 0, but it must be from 1 to the 3 elements of the array",
        ),
        (
            "b.npy --op top-k -k 3 --axis 0",
            "from 1 to the 2 elements of a column",
        ),
        (
            "a.npy --op dot --with a.npy --axis 0",
            "dot takes no --axis",
        ),
        (
            "a.npy --axis 0 --out results",
            "must name a .npy or .safetensors file",
        ),
        (
            "b.indices.npy --op top-k -k 1 --out b.npy",
            "the indices would replace the input",
        ),
        (
            "--axis 0 --out a.npy b.npy",
            "the name after --out may be missing",
        ),
        ("huge.npy --axis 0 --out sums.npy", "a sum does not fit i64"),
        (
            "long.npy --op cumsum",
            "100001 values, which is too many to print",
        ),
    ] {
        folder.refuses(&format!("run fold --devices cpu {arguments}"), &[text]);
    }
    folder.refuses(
        "run all-reduce a.npy --out o --axis 0",
        &["--axis and -k are for fold"],
    );
}

#[test]
fn bench_times_lines_beside_a_read_and_prefix_sums_beside_a_copy() {
    if !has_adapter() {
        return;
    }
    for (arguments, baseline) in [
        ("--axis 1 --row-len 172", "read_us"),
        ("--fused", "read_us"),
        ("-o cumsum", "copy_us"),
    ] {
        let (rows, table) = bench(&format!(
            "fold -b 256K -e 256K --devices 0 --memory discrete {arguments}"
        ));
        assert!(
            rows[0][baseline].as_f64() > Some(0.0) && rows[0]["engine"] == "device",
            "{table}"
        );
    }
}
