//! Folders of `rank0.npy` and so on, as the input and the output of `run`.

use safetensors::Dtype;

use crate::program::{Folder, npy, tensors};

const CPU: &str = "--devices cpu";

fn scattered(ranks: usize) -> Folder {
    let folder = Folder::new();
    folder.write("all.npy", npy("<i4", "(12,)", &Vec::from_iter(0..12)));
    folder.run(&format!("run scatter all.npy -g {ranks} --out parts {CPU}"));
    folder
}

#[test]
fn i4_scatter_and_broadcast_need_only_the_roots_file() {
    let folder = scattered(4);
    assert_eq!(folder.names_in("parts").len(), 4);
    assert_eq!(folder.array("parts/rank3.npy").1, [9, 10, 11]);
    folder.run("run broadcast parts/rank1.npy --devices cpu,cpu,cpu --root 2 --out copies");
    assert_eq!(folder.names_in("copies").len(), 3);
    assert_eq!(folder.array("copies/rank0.npy").1, [3, 4, 5]);
}

#[test]
fn d6_a_folder_stands_for_its_ranks_and_the_order_of_a_shell_is_refused() {
    let folder = scattered(12);
    let glob = Vec::from_iter(
        folder
            .names_in("parts")
            .iter()
            .map(|name| format!("parts/{name}")),
    );
    let glob = glob.join(" ");
    for run in [
        "gather --out new",
        "all-to-all --out new",
        "fold --op argmax",
        "broadcast --root 2 --out new",
    ] {
        let words = ["parts/rank11.npy comes before parts/rank2.npy", "order"];
        folder.refuses(&format!("run {run} {glob} {CPU}"), &words);
    }
    folder.write("parts/notes.txt", "");
    folder.run(&format!("run gather parts --out joined.npy {CPU}"));
    assert_eq!(folder.array("joined.npy"), folder.array("all.npy"));
    assert!(
        folder
            .run(&format!("run fold parts --op argmax {CPU}"))
            .ends_with("\n11\n")
    );
    // As `checkpoint-*` is, when checkpoints are averaged.
    folder.run(&format!("run reduce {glob} --out sum.npy {CPU}"));
    assert_eq!(folder.array("sum.npy").1, [66]);
    folder.run(&format!("run broadcast {glob} --out copies {CPU}"));
    assert_eq!(folder.array("copies/rank11.npy").1, [0]);
}

#[test]
fn d6_a_folder_with_a_rank_too_few_or_twice_is_refused() {
    let folder = scattered(3);
    folder.write("parts/rank2.safetensors", "");
    folder.refuses(
        "run gather parts --out new",
        &["both rank2.npy and rank2.safetensors"],
    );
    for name in ["parts/rank2.safetensors", "parts/rank1.npy"] {
        std::fs::remove_file(folder.path(name)).unwrap();
    }
    folder.refuses(
        "run gather parts --out new",
        &["has rank2.npy, but no rank 1"],
    );
}

#[test]
fn d7_ranks_of_an_earlier_run_are_refused_unless_they_are_inputs() {
    let folder = scattered(4);
    for (run, stale) in [
        ("scatter all.npy all.npy", "rank2.npy"),
        ("reduce all.npy all.npy --root 1", "rank0.npy"),
        (
            "gather parts/rank0.npy parts/rank1.npy parts/rank2.npy",
            "rank3.npy",
        ),
    ] {
        folder.refuses(
            &format!("run {run} --out parts {CPU}"),
            &[stale, "would not replace"],
        );
        assert_eq!(folder.array("parts/rank1.npy").1, [3, 4, 5]);
    }
    folder.run(&format!("run gather ./parts --out parts {CPU}"));
    assert_eq!(folder.array("parts/rank0.npy"), folder.array("all.npy"));
}

#[test]
fn d7_what_could_not_pass_for_a_result_may_stay() {
    let folder = scattered(2);
    let weights = tensors("", &[("w", Dtype::U8, &[1], &[7])]);
    for rank in ["rank0", "rank1"] {
        std::fs::create_dir(folder.path(&format!("parts/{rank}"))).unwrap();
        folder.write(&format!("parts/{rank}/log.txt"), "");
    }
    folder.run(&format!("run scatter all.npy -g 2 --out parts {CPU}"));
    folder.run(&format!("run gather parts --out joined.npy {CPU}"));
    assert_eq!(folder.array("joined.npy"), folder.array("all.npy"));

    // Beside another format, and beside the folders of the inputs.
    folder.write("parts/rank0/w.safetensors", &weights);
    folder.write("parts/rank1/w.safetensors", &weights);
    let run = format!("run reduce --out parts {CPU} parts/rank0/w.safetensors");
    folder.refuses(&run, &["rank1", "would not replace"]);
    folder.run(&format!("{run} parts/rank1/w.safetensors"));
    assert!(folder.read("parts/rank0.safetensors").ends_with(&[14]));
}
