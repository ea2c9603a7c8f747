//! `--weights` and `--wire`.

use allfold::bf16;
use bytemuck::cast_slice;
use safetensors::{Dtype, SafeTensors};

use crate::models::{assert_model, save};
use crate::program::{Folder, bench, groups, npy, tensors};

/// A tensor of f32, one of bf16 with the same values, and one of integers.
fn checkpoint(values: [f32; 2], step: i64) -> Vec<u8> {
    let (halves, step) = (values.map(bf16::from_f32), [step]);
    let all = [
        ("single", Dtype::F32, &[2][..], cast_slice(&values)),
        ("half", Dtype::BF16, &[2], cast_slice(&halves)),
        ("step", Dtype::I64, &[1], cast_slice(&step)),
    ];
    tensors("test", &all)
}

#[track_caller]
fn assert_tensors(folder: &Folder, name: &str, expected: &[u8]) {
    let found = folder.read(name);
    let found = SafeTensors::deserialize(&found).unwrap();
    for (name, tensor) in SafeTensors::deserialize(expected).unwrap().tensors() {
        assert_eq!(found.tensor(&name).unwrap(), tensor, "{name}");
    }
}

#[test]
fn weights_merge_floats_and_keep_equal_integers() {
    let folder = Folder::new();
    folder.write("a.safetensors", checkpoint([4.0, 8.0], 7));
    folder.write("b.safetensors", checkpoint([8.0, -8.0], 7));
    for group in groups() {
        for (arguments, expected) in [
            ("--weights 0.75,0.25", [5.0, 4.0]),
            ("--weights 30,10 --op avg", [5.0, 4.0]),
            ("--weights -1,2", [12.0, -24.0]),
        ] {
            folder.run(&format!(
                "run reduce a.safetensors b.safetensors {arguments} --out c.safetensors {group}"
            ));
            assert_tensors(&folder, "c.safetensors", &checkpoint(expected, 7));
        }
    }
    save(&folder, "a", 4.0, &[2, 1]);
    save(&folder, "b", 8.0, &[1, 2]);
    folder.run("run reduce a b --weights 0.75,0.25 --out merged --devices cpu");
    assert_model(&folder, "merged", 5.0, 3);
}

#[test]
fn a_wire_rounds_the_f32_tensors_alone() {
    let folder = Folder::new();
    folder.write("a.safetensors", checkpoint([1.001, 7e4], 257));
    for group in groups() {
        for (wire, single) in [
            ("bf16", [2.0, 140_288.0]),
            ("f16", [2.0 + 1.0 / 512.0, f32::INFINITY]),
        ] {
            folder.run(&format!(
                "run reduce a.safetensors a.safetensors --wire {wire} --out c.safetensors {group}"
            ));
            let expected = [
                (
                    "single",
                    Dtype::F32,
                    &[2][..],
                    cast_slice::<f32, u8>(&single),
                ),
                ("step", Dtype::I64, &[1], cast_slice(&[514i64])),
            ];
            assert_tensors(&folder, "c.safetensors", &tensors("test", &expected));
        }
    }
}

#[test]
fn what_does_not_fit_is_refused() {
    let folder = Folder::new();
    folder.write("a.safetensors", checkpoint([4.0, 8.0], 7));
    folder.write("b.safetensors", checkpoint([4.0, 8.0], 8));
    folder.write("x.npy", npy("<f8", "(1,)", &[1.0f64]));
    let (twice, both) = ("x.npy x.npy", "a.safetensors b.safetensors");
    for (task, files, arguments, words) in [
        (
            "reduce",
            twice,
            "--weights 1,2,3",
            "which makes 2, but has 3",
        ),
        ("reduce", twice, "--weights 1", "which makes 2, but has 1"),
        ("reduce", twice, "--weights 1,x", "--weights"),
        ("reduce", twice, "--weights 1,nan", "must be finite"),
        ("reduce", twice, "--weights 0,0 --op avg", "add up to 0"),
        ("reduce", twice, "--weights 1,1 --op max", "not for max"),
        ("gather", twice, "--weights 1,1", "does no arithmetic"),
        ("fold", twice, "--weights 1,1", "not for fold"),
        ("reduce", both, "--weights 1,1", "weights that add up to 1"),
        ("reduce", both, "--weights 0.5,0.5", "differs between"),
        ("reduce", twice, "--wire bf16", "x.npy has none"),
        ("reduce", both, "--wire f8", "bf16"),
    ] {
        let command = format!("run {task} {files} {arguments} --out out --devices cpu");
        folder.refuses(&command, &[words]);
    }
    for (arguments, words) in [
        ("-d double", "for f32, not for f64"),
        ("decode", "not for decode"),
        ("--against by-hand", "with no baseline"),
    ] {
        folder.refuses(
            &format!("bench {arguments} --wire f16 --devices cpu"),
            &[words],
        );
    }
}

#[test]
fn bench_checks_results_as_the_wire_rounds_them() {
    for group in groups() {
        for workload in [
            "all-reduce -o all",
            "broadcast",
            "all-to-all",
            "keyed --calls 9",
        ] {
            let (_, table) = bench(&format!(
                "{workload} --wire bf16 -g 3 -b 40K -e 40K {group}"
            ));
            assert!(table.contains("wire bf16"), "{table}");
        }
    }
}
