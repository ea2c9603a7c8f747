//! Bad input gets status 2 and a message that names the cause, and leaves no output.

use safetensors::Dtype;

use crate::program::{Folder, npy, tensors};

fn folder() -> Folder {
    let folder = Folder::new();
    let good = npy("<f4", "(2, 2)", &[1f32; 4]);
    folder.write("good.npy", &good);
    folder.write("cut.npy", &good[..good.len() - 1]);
    folder.write("objects.npy", npy("|O", "(2,)", &[1f32; 4]));
    folder.write("flat.npy", npy("<f4", "(4,)", &[1f32; 4]));
    folder.write("ints.npy", npy("<i4", "(2, 2)", &[1; 4]));
    folder.write("scalar.npy", npy("<f4", "()", &[1f32]));
    for name in ["bias", "gain"] {
        let both = [
            ("a", Dtype::U8, &[4][..], &[0; 4][..]),
            (name, Dtype::F16, &[2], &[0; 4]),
        ];
        folder.write(&format!("{name}.safetensors"), tensors("", &both));
    }
    folder
}

#[track_caller]
fn assert_each_refused(folder: &Folder, cases: &[(&str, &[&str])]) {
    for (arguments, words) in cases {
        folder.refuses(&format!("run {arguments} --out new/out"), words);
    }
}

#[test]
fn a_bad_file_is_named_with_its_fault() {
    assert_each_refused(
        &folder(),
        &[
            ("all-reduce good.npy cut.npy", &["cut.npy", "truncated"]),
            (
                "broadcast good.npy absent.npy",
                &["absent.npy", "no such file"],
            ),
            (
                "all-reduce objects.npy good.npy",
                &["objects.npy", "unsupported type"],
            ),
            (
                "all-reduce good.npy flat.npy",
                &["flat.npy", "(2, 2)", "(4,)"],
            ),
            (
                "all-gather good.npy flat.npy",
                &["flat.npy", "beyond its first axis"],
            ),
            ("reduce good.npy ints.npy", &["ints.npy", "f32", "i32"]),
            (
                "all-reduce bias.safetensors gain.safetensors",
                &["gain.safetensors", "\"bias\""],
            ),
            (
                "all-reduce --op xor bias.safetensors",
                &["bias.safetensors", "\"bias\" is f16", "xor"],
            ),
            ("scatter scalar.npy good.npy", &["scalar.npy", "no rows"]),
        ],
    );
}

#[test]
fn bad_splits_are_named_with_their_fault() {
    let folder = folder();
    folder.write("many.json", "[[1, 1], [1, 2]]");
    folder.write("ragged.json", "[[1, 1], [2]]");
    folder.write("half.json", "[[1.5, 0.5], [1, 1]]");
    folder.write("negative.json", "[[3, -1], [1, 1]]");
    assert_each_refused(
        &folder,
        &[
            (
                "all-to-all good.npy good.npy --splits many.json",
                &["many.json", "rank 1 sends 3 rows", "good.npy"],
            ),
            (
                "all-to-all good.npy good.npy --splits ragged.json",
                &["ragged.json", "2 by 2"],
            ),
            (
                "all-to-all good.npy good.npy --splits negative.json",
                &["negative.json", "-1"],
            ),
            (
                "all-to-all good.npy good.npy --splits half.json",
                &["half.json", "found 1.5"],
            ),
            (
                "reduce-scatter good.npy good.npy --splits many.json",
                &["many.json", "alike"],
            ),
            (
                "gather good.npy good.npy --splits many.json",
                &["gather splits nothing"],
            ),
        ],
    );
}

#[test]
fn options_that_contradict_the_files_are_refused() {
    let folder = folder();
    assert_each_refused(
        &folder,
        &[
            (
                "all-reduce good.npy good.npy -g 3",
                &["makes 2", "-g asks for 3"],
            ),
            (
                "all-reduce good.npy --devices cpu,cpu",
                &["makes 1", "lists 2"],
            ),
            ("reduce good.npy good.npy --root 2", &["--root is 2"]),
            ("reduce good.npy --op median", &["median", "avg"]),
            ("reduce good.npy --devices no-such-card", &["no-such-card"]),
            (
                "reduce good.npy good.npy --devices cpu --link opaque-fd",
                &["no opaque-fd link"],
            ),
            ("reduce good.npy --timeout 0", &["above zero"]),
        ],
    );
    folder.refuses("run all-reduce good.npy", &["--out"]);
    folder.refuses(
        "run reduce good.npy --out cut.npy/ --devices cpu",
        &["cut.npy", "not a directory"],
    );
}

#[test]
fn bench_refuses_before_it_times_anything() {
    let folder = Folder::new();
    for (arguments, word) in [
        ("-b 4X", "no size"),
        ("-b 2M -e 1M", "above"),
        ("-i 0", "-i is too small"),
        ("-d complex", "bfloat16"),
        ("-o xor", "for integers"),
        ("reduce -g 2 -r 2", "root is 2"),
        ("-g 0", "not 0"),
        ("--against by-hand", "rank 0 is the CPU"),
        ("--buffers plain", "rank 0 is the CPU"),
        ("broadcast --against by-hand", "use --against copies"),
        ("-J absent/rows.json", "absent"),
    ] {
        folder.refuses(&format!("bench --devices cpu {arguments}"), &[word]);
    }
}
