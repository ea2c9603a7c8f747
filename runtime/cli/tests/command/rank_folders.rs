//! Folders of `rank0.npy` and so on, as the input and the output of `run`.

use crate::program::{Folder, npy};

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

    folder.write("parts/rank0.safetensors", "");
    let again = format!("run scatter all.npy -g 4 --out parts {CPU}");
    folder.refuses(&again, &["rank0.safetensors"]);
}
