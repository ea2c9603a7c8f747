//! `run` on models that are given by their folders or their indices.

use std::collections::BTreeMap;
use std::fs;

use bytemuck::cast_slice as bytes;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::program::{Folder, groups, tensors};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
const AVERAGE: &str = "run reduce --op avg --devices cpu";

/// Tensor `t{i}` is `[i, value]`, and each shard has so many tensors. One shard gets no index.
pub(crate) fn save(folder: &Folder, model: &str, value: f32, shards: &[usize]) {
    fs::create_dir_all(folder.path(model)).unwrap();
    let (mut weight_map, mut next) = (BTreeMap::new(), 0);
    for (number, &count) in (1..).zip(shards) {
        let shard = match shards.len() {
            1 => "model.safetensors".to_owned(),
            all => format!("model-{number:05}-of-{all:05}.safetensors"),
        };
        let own =
            Vec::from_iter((next..next + count).map(|i| (format!("t{i}"), [i as f32, value])));
        let views = own
            .iter()
            .map(|(name, data)| (&name[..], Dtype::F32, &[2][..], bytes(data)));
        folder.write(
            &format!("{model}/{shard}"),
            tensors(model, &Vec::from_iter(views)),
        );
        weight_map.extend(own.into_iter().map(|(name, _)| (name, shard.clone())));
        next += count;
    }
    if shards.len() > 1 {
        let metadata = json!({"total_size": 8 * next, "total_parameters": 2 * next});
        let index = json!({"metadata": metadata, "weight_map": weight_map});
        folder.write(&format!("{model}/{INDEX}"), index.to_string());
    }
}

fn index(folder: &Folder, model: &str) -> Value {
    serde_json::from_slice(&folder.read(&format!("{model}/{INDEX}"))).unwrap()
}

/// Asserts that the index leads to `count` tensors, each of which is `[i, value]`.
#[track_caller]
pub(crate) fn assert_model(folder: &Folder, model: &str, value: f32, count: usize) {
    let weight_map = &index(folder, model)["weight_map"];
    assert_eq!(weight_map.as_object().unwrap().len(), count);
    for i in 0..count {
        let name = format!("t{i}");
        let shard = folder.read(&format!("{model}/{}", weight_map[&name].as_str().unwrap()));
        let tensor = SafeTensors::deserialize(&shard)
            .unwrap()
            .tensor(&name)
            .unwrap();
        assert_eq!(tensor.data(), bytes::<_, u8>(&[i as f32, value]), "{name}");
    }
}

fn two_models() -> Folder {
    let folder = Folder::new();
    save(&folder, "a", 1.0, &[2, 10]);
    save(&folder, "b", 4.0, &[5, 1, 6]);
    folder
}

#[test]
fn i3_models_that_are_cut_at_different_tensors_are_matched_by_name() {
    let folder = two_models();
    for group in groups() {
        folder.run(&format!(
            "run reduce a b/{INDEX} --op avg --out mean {group}"
        ));
        assert_model(&folder, "mean", 2.5, 12);
    }
    assert_eq!(folder.names_in("mean"), folder.names_in("a"));
    assert_eq!(index(&folder, "mean"), index(&folder, "a"));

    folder.run("run all-reduce a b --out sums --op max --devices cpu");
    assert_eq!(folder.names_in("sums/rank1"), folder.names_in("b"));
    assert_model(&folder, "sums/rank1", 4.0, 12);
    assert!(
        folder
            .run("run fold a b --tensor t11 --devices cpu")
            .ends_with("\n27.0\n")
    );
}

#[test]
fn i3_a_model_is_scattered_and_gathered_again() {
    let folder = two_models();
    folder.run("run scatter b -g 2 --out parts --devices cpu");
    assert_eq!(
        index(&folder, "parts/rank1")["metadata"],
        json!({"total_size": 48})
    );
    folder.run("run gather parts --out joined --devices cpu");
    assert_model(&folder, "joined", 4.0, 12);
}

#[test]
fn i3_shards_and_single_files_mix() {
    let folder = two_models();
    save(&folder, "whole", 2.0, &[12]);
    for whole in ["whole", "whole/model.safetensors"] {
        folder.run(&format!("{AVERAGE} {whole} b --out mean"));
        assert_model(&folder, "mean", 3.0, 12);
    }
    folder.run(&format!("{AVERAGE} whole whole --out same"));
    assert_eq!(folder.names_in("same"), ["model.safetensors"]);
    folder.run(&format!("{AVERAGE} a b --out mean.safetensors"));
    let file = folder.read("mean.safetensors");
    let file = SafeTensors::deserialize(&file).unwrap();
    assert_eq!(file.len(), 12);
    assert_eq!(
        file.tensor("t7").unwrap().data(),
        bytes::<_, u8>(&[7f32, 2.5])
    );
}

#[cfg(unix)]
#[test]
fn i3_a_snapshot_of_links_gives_a_model_with_its_configuration_and_no_other_weights() {
    let folder = two_models();
    for name in ["blobs", "snapshot", "snapshot/1_Pooling", "snapshot/onnx"] {
        fs::create_dir(folder.path(name)).unwrap();
    }
    let copied = ["config.json", "vocab.txt", "1_Pooling/config.json"];
    let others = [
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "consolidated.safetensors",
    ];
    for name in copied
        .iter()
        .chain(&others)
        .chain(&["onnx/config.json", "onnx/model.onnx"])
    {
        let place = if name.contains('/') { "snapshot" } else { "a" };
        folder.write(&format!("{place}/{name}"), name);
    }
    for (hash, name) in folder.names_in("a").into_iter().enumerate() {
        fs::rename(
            folder.path(&format!("a/{name}")),
            folder.path(&format!("blobs/{hash}")),
        )
        .unwrap();
        let link = folder.path(&format!("snapshot/{name}"));
        std::os::unix::fs::symlink(format!("../blobs/{hash}"), link).unwrap();
    }
    for inputs in ["b snapshot", &format!("b snapshot/{INDEX}")] {
        folder.run(&format!("{AVERAGE} {inputs} --out mean"));
        assert_model(&folder, "mean", 2.5, 12);
    }
    let mut expected = folder.names_in("b");
    expected.extend(["1_Pooling", "config.json", "vocab.txt"].map(String::from));
    expected.sort();
    assert_eq!(folder.names_in("mean"), expected);
    for name in copied {
        assert_eq!(folder.read(&format!("mean/{name}")), name.as_bytes());
        assert!(!folder.path(&format!("mean/{name}")).is_symlink());
    }
    fs::remove_file(folder.path("snapshot/consolidated.safetensors")).unwrap();
    folder.refuses(
        &format!("{AVERAGE} snapshot b --out snapshot"),
        &["download cache"],
    );
    assert_model(&folder, "snapshot", 1.0, 12);
}

#[test]
fn i3_a_result_replaces_its_own_input_but_mixes_with_no_other_model() {
    let folder = two_models();
    save(&folder, "whole", 2.0, &[12]);
    folder.refuses(
        &format!("{AVERAGE} a whole --out b"),
        &["00003.safetensors", "not replace"],
    );
    save(&folder, "c", 7.0, &[3, 9]);
    folder.refuses(&format!("{AVERAGE} --out c a b"), &["c exists"]);
    folder.refuses(
        &format!("{AVERAGE} --trace c a b --out new"),
        &["the trace c"],
    );
    folder.write("a/config.json", "a");
    folder.write("config.json", "of something else");
    folder.refuses(&format!("{AVERAGE} a b --out ."), &["config.json: differs"]);
    assert_eq!(folder.read("config.json"), b"of something else");

    let names = folder.names_in("b");
    folder.run(&format!("{AVERAGE} a b --out b"));
    assert_model(&folder, "b", 2.5, 12);
    assert_eq!(folder.names_in("b"), names);
    folder.run(&format!("{AVERAGE} whole b --out whole"));
    assert_eq!(folder.names_in("whole"), ["model.safetensors"]);
    folder.run(&format!("{AVERAGE} a whole --out a"));
    assert_model(&folder, "a", 1.625, 12);
}

#[test]
fn i3_an_index_that_does_not_fit_its_folder_is_refused() {
    let folder = two_models();
    let good = index(&folder, "a");
    let absolute = folder.path("b/model-00001-of-00003.safetensors");
    for (tensor, shard, words) in [
        (
            "t0",
            json!("../b/model-00001-of-00003.safetensors"),
            "in the folder of its index",
        ),
        ("t0", json!(absolute), "in the folder of its index"),
        ("t0", json!(".."), "in the folder of its index"),
        (
            "t0",
            json!("absent.safetensors"),
            "absent.safetensors: no such file",
        ),
        (
            "t0",
            good["weight_map"]["t5"].clone(),
            "\"t0\", which the index does not put there",
        ),
        ("extra", good["weight_map"]["t5"].clone(), "which lacks it"),
        ("t0", json!(3), "expected the index"),
    ] {
        let mut bad = good.clone();
        bad["weight_map"][tensor] = shard;
        folder.write(&format!("a/{INDEX}"), bad.to_string());
        folder.refuses(&format!("{AVERAGE} a b --out new"), &[words]);
    }
    fs::remove_file(folder.path(&format!("a/{INDEX}"))).unwrap();
    folder.refuses(&format!("{AVERAGE} a b --out new"), &["no index"]);
    save(&folder, "b", 4.0, &[12]);
    folder.refuses(
        &format!("{AVERAGE} b --out new"),
        &["has both model.safetensors and"],
    );
}

#[test]
fn i3_an_index_is_read_as_editors_save_it() {
    let folder = two_models();
    let text =
        serde_json::to_string_pretty(&json!({"weight_map": index(&folder, "a")["weight_map"]}));
    let text = format!(
        "\u{feff}{}",
        text.unwrap()
            .replace('\n', "\r\n")
            .replace("\"model-", "\"./model-")
    );
    let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for saved in [text.into_bytes(), utf16] {
        folder.write(&format!("a/{INDEX}"), saved);
        folder.run(&format!("{AVERAGE} a b --out mean"));
        assert_model(&folder, "mean", 2.5, 12);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn i3_there_may_be_more_shards_than_open_files() {
    let folder = Folder::new();
    save(&folder, "a", 1.0, &[2; 60]);
    save(&folder, "b", 4.0, &[1; 120]);
    let mut command = folder.command_after("ulimit -n 40", &format!("{AVERAGE} a b --out mean"));
    let outcome = crate::program::Outcome::of(&mut command);
    assert_eq!(outcome.status, Some(0), "{outcome:#?}");
    assert_model(&folder, "mean", 2.5, 120);
}
