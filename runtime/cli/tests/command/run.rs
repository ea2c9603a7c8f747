//! Each collective's files against values worked out here.

use bytemuck::cast_slice as bytes;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::program::{Folder, groups, has_adapter, npy, tensors};

/// Runs three ranks in every group, and compares each rank's shape and elements, or its lack of a file.
#[track_caller]
fn assert_gives(
    arguments: &str,
    inputs: [(&str, &[i32]); 3],
    expected: [Option<(&str, &[i32])>; 3],
) {
    for group in groups() {
        let folder = Folder::new();
        for (name, (shape, data)) in ["a.npy", "b.npy", "c.npy"].into_iter().zip(inputs) {
            folder.write(name, npy("<i4", shape, data));
        }
        folder.write("uneven.json", "[[0, 2, 0], [0, 0, 0], [1.0, 0.0, 2.0]]");
        folder.write(
            "alike.json",
            "\u{feff}[[0, 1, 3],\r\n[0, 1, 3],\r\n[0, 1, 3]]",
        );
        folder.run(&format!(
            "run {arguments} a.npy b.npy c.npy --out out {group}"
        ));
        assert_eq!(
            folder.names_in("out").len(),
            expected.iter().flatten().count()
        );
        for (rank, expected) in expected.iter().enumerate() {
            if let Some((shape, data)) = expected {
                let found = folder.array(&format!("out/rank{rank}.npy"));
                assert_eq!(
                    found,
                    (shape.to_string(), data.to_vec()),
                    "rank {rank}, {group}"
                );
            }
        }
    }
}

const EVEN: [(&str, &[i32]); 3] = [
    ("(4, 2)", &[1, 2, 3, 4, 5, 6, 7, 8]),
    ("(4, 2)", &[10, 20, 30, 40, 50, 60, 70, 80]),
    ("(4, 2)", &[100, 0, 0, 0, 0, 0, 0, -100]),
];
const SUM: [i32; 8] = [111, 22, 33, 44, 55, 66, 77, -12];
const UNEVEN: [(&str, &[i32]); 3] = [
    ("(2, 2)", &[1, 2, 3, 4]),
    ("(0, 2)", &[]),
    ("(3, 2)", &[5, 6, 7, 8, 9, 10]),
];

#[test]
fn reductions_reach_the_ranks_that_get_them() {
    assert_gives("all-reduce", EVEN, [Some(("(4, 2)", &SUM)); 3]);
    let least = [1, 0, 0, 0, 0, 0, 0, -100];
    assert_gives(
        "reduce --op min --root 1",
        EVEN,
        [None, Some(("(4, 2)", &least)), None],
    );
}

#[test]
fn broadcast_reads_only_the_root() {
    assert_gives("broadcast --root 2", UNEVEN, [Some(UNEVEN[2]); 3]);
}

#[test]
fn gathers_join_uneven_lengths() {
    let joined = Some(("(5, 2)", &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10][..]));
    assert_gives("all-gather", UNEVEN, [joined; 3]);
    assert_gives("gather --root 1", UNEVEN, [None, joined, None]);
}

#[test]
fn an_even_split_gives_the_first_ranks_a_row_more() {
    let dealt = |all: &'static [i32]| {
        [
            ("(2, 2)", &all[..4]),
            ("(1, 2)", &all[4..6]),
            ("(1, 2)", &all[6..]),
        ]
        .map(Some)
    };
    assert_gives("reduce-scatter", EVEN, dealt(&SUM));
    assert_gives("scatter --root 1", EVEN, dealt(EVEN[1].1));
    let exchanged = [
        ("(2, 2)", &[1, 2, 5, 6][..]),
        ("(2, 2)", &[3, 4, 7, 8]),
        ("(1, 2)", &[9, 10]),
    ];
    assert_gives("all-to-all", UNEVEN, exchanged.map(Some));
}

#[test]
fn splits_say_where_rows_go() {
    let exchanged = [
        ("(1, 2)", &[5, 6][..]),
        ("(2, 2)", &[1, 2, 3, 4]),
        ("(2, 2)", &[7, 8, 9, 10]),
    ];
    assert_gives(
        "all-to-all --splits uneven.json",
        UNEVEN,
        exchanged.map(Some),
    );
    let dealt = [
        ("(0, 2)", &[][..]),
        ("(1, 2)", &SUM[..2]),
        ("(3, 2)", &SUM[2..]),
    ];
    assert_gives("reduce-scatter --splits alike.json", EVEN, dealt.map(Some));
}

#[test]
fn scalars_and_empty_arrays_keep_their_shapes() {
    let scalars = [("()", &[1][..]), ("()", &[2]), ("()", &[4])];
    assert_gives("all-reduce --op xor", scalars, [Some(("()", &[7])); 3]);
    assert_gives("gather", scalars, [Some(("(3,)", &[1, 2, 4])), None, None]);
    assert_gives(
        "all-reduce",
        [("(3, 0)", &[]); 3],
        [Some(("(3, 0)", &[])); 3],
    );
}

#[test]
fn arrays_of_several_pieces_arrive_whole() {
    const HALF: usize = (2 << 20) + 3;
    let folder = Folder::new();
    let a: Vec<i32> = (0..2 * HALF as i32).collect();
    let b: Vec<i32> = a.iter().map(|x| -3 * x).collect();
    let sum: Vec<i32> = a.iter().map(|x| -2 * x).collect();
    folder.write("a.npy", npy("<i4", &format!("({},)", a.len()), &a));
    folder.write("b.npy", npy("<i4", &format!("({},)", b.len()), &b));
    for (collective, last) in [
        ("all-reduce", sum.clone()),
        ("broadcast", a.clone()),
        ("all-gather", [&a[..], &b].concat()),
        ("reduce-scatter", sum[HALF..].to_vec()),
        ("all-to-all", [&a[HALF..], &b[HALF..]].concat()),
    ] {
        folder.run(&format!(
            "run {collective} a.npy b.npy --out out --devices cpu"
        ));
        assert!(folder.array("out/rank1.npy").1 == last, "{collective}");
    }
}

#[test]
fn tensors_of_several_types_match_by_name_and_keep_their_metadata() {
    let folder = Folder::new();
    let model = |origin, weight: &[f32], bias: &[f32], ids: &[i64]| {
        tensors(
            origin,
            &[
                ("weight", Dtype::F32, &[weight.len() / 2, 2], bytes(weight)),
                ("bias", Dtype::F32, &[bias.len()], bytes(bias)),
                ("ids", Dtype::I64, &[ids.len()], bytes(ids)),
            ],
        )
    };
    folder.write(
        "a.safetensors",
        model("a", &[1., 2., 3., 4.], &[0.5], &[1, -4]),
    );
    folder.write(
        "b.safetensors",
        model("b", &[2., 4., 6., 8.], &[1.5], &[2, 1]),
    );
    for (arguments, expected) in [
        (
            "all-reduce --op avg",
            model("b", &[1.5, 3., 4.5, 6.], &[1.], &[1, -1]),
        ),
        ("all-to-all", model("b", &[3., 4., 6., 8.], &[], &[-4, 1])),
        ("scatter", model("a", &[3., 4.], &[], &[-4])),
        (
            "all-gather",
            model(
                "b",
                &[1., 2., 3., 4., 2., 4., 6., 8.],
                &[0.5, 1.5],
                &[1, -4, 2, 1],
            ),
        ),
    ] {
        for group in groups() {
            folder.run(&format!(
                "run {arguments} a.safetensors b.safetensors --out out {group}"
            ));
            let found = folder.read("out/rank1.safetensors");
            let [found, expected] = [&found, &expected].map(|file| {
                let mut tensors = SafeTensors::deserialize(file).unwrap().tensors();
                tensors.sort_by(|a, b| a.0.cmp(&b.0));
                (
                    tensors,
                    SafeTensors::read_metadata(file)
                        .unwrap()
                        .1
                        .metadata()
                        .clone(),
                )
            });
            assert_eq!(found, expected, "{arguments} {group}");
        }
    }
}

#[test]
fn json_says_what_ran() {
    let folder = Folder::new();
    folder.write("a.npy", npy("<f4", "(64,)", &[1f32; 64]));
    let run = |arguments: &str| folder.json(&format!("run {arguments} a.npy a.npy --out out"));
    let ring = run("all-reduce --devices cpu --algorithm ring");
    assert_eq!([&ring["engine"], &ring["algorithm"]], ["host", "ring"]);
    assert_eq!(ring["outputs"].as_array().unwrap().len(), 2);
    assert_eq!(
        run("broadcast --devices cpu").get("engine"),
        Some(&json!(null))
    );
    if has_adapter() {
        let staged = run("all-reduce --devices 0 --link staged --engine device");
        assert_eq!(
            [&staged["engine"], &staged["links"]],
            [&json!("device"), &json!(["staged"])]
        );
    }
}

#[test]
fn a_fallback_to_the_host_is_reported() {
    let folder = Folder::new();
    folder.write("a.npy", npy("<f4", "()", &[1f32]));
    let arguments = "run all-reduce a.npy a.npy --out out --devices cpu --engine device --json";
    let outcome = crate::program::Outcome::of(&mut folder.command(arguments));
    assert!(
        outcome
            .stderr
            .contains("warning: the host engine folded f32"),
        "{outcome:?}"
    );
    assert!(outcome.stdout.contains(r#""engine":"host""#), "{outcome:?}");
}
