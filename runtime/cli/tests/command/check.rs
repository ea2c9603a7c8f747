//! `check`: which groups it opens, and what its report says of each.

use serde_json::{Value, json};

use crate::program::{Folder, Outcome, has_adapter};

/// Each type with each of its operations, and each collective.
const CALLS: u64 = 8 * 8 + 6 * 5 + 6 * 2 + 2 + 2 + 8;
/// Each type with five reductions, three types with three that leave their range, and those on lines.
const SHARDED_CALLS: u64 = 14 * 5 + 3 * 3 + 24;

/// Each run's link, engine, devices and status, then the links and the engine that really ran.
fn runs(report: &Value) -> Vec<String> {
    let line = |run: &Value| {
        let [asked, ran] = [
            &["link", "engine", "devices", "status"][..],
            &["links", "engine"],
        ];
        let asked = asked.iter().map(|&key| &run[key]);
        let words = asked.chain(ran.iter().map(|&key| &run["ran"][key]));
        let words: Vec<_> = words.map(Value::to_string).collect();
        words.join(" ").replace('"', "")
    };
    report["runs"]
        .as_array()
        .unwrap()
        .iter()
        .map(line)
        .collect()
}

#[test]
fn it_needs_no_driver_and_says_what_ran_in_place_of_kernels() {
    let folder = Folder::new();
    let mut command = folder.command("check --json --link staged");
    // wgpu has a backend of this name, and it finds no adapter.
    let outcome = Outcome::of(command.env_clear().env("WGPU_BACKEND", "webgpu"));
    assert_eq!(outcome.status, Some(0), "{outcome:#?}");
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(
        runs(&report),
        [
            "staged host [0,0,0] passed [staged] host",
            "staged device [0,0,0] passed [staged] host"
        ]
    );
    assert_eq!(report["passed"], true);
    assert_eq!(report["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(report["environment"], json!({"WGPU_BACKEND": "webgpu"}));
    assert_eq!(report["devices"][0]["kind"], "cpu");
    assert_eq!(report["runs"][0]["calls"], CALLS + SHARDED_CALLS);
    assert_eq!(report["runs"][1]["on_host"][0], "sum of f16");
}

#[test]
fn the_text_names_every_link_and_why_one_is_missing() {
    let text = Folder::new().run("check --devices cpu -g 5 --engine host --algorithm ring");
    let calls = format!("All {} results", 3 * CALLS + SHARDED_CALLS);
    for words in [
        "ring algorithm, over host-import",
        "ring algorithm, over staged",
        "unavailable: ranks 0 and 1 have no opaque-fd link",
        &calls,
    ] {
        assert!(text.contains(words), "{words}: {text}");
    }
}

#[test]
fn kernels_run_where_there_is_an_adapter() {
    if has_adapter() {
        let report = Folder::new().json("check --devices 0 -g 2 --link staged --engine device");
        assert_eq!(
            runs(&report),
            ["staged device [0,0] passed [staged] device"]
        );
        assert_eq!(
            report["devices"][0]["driver"],
            allfold::devices()[0].driver()
        );
    }
}

#[test]
fn a_forced_link_that_is_missing_is_bad_usage() {
    let folder = Folder::new();
    folder.refuses(
        "check --devices cpu --link opaque-fd",
        &["no opaque-fd link"],
    );
    folder.refuses("check --devices abacus", &["abacus"]);
}

/// The exit status and the report of a check on the rig's `machine`.
fn on_the_rig(machine: &str) -> (Option<i32>, Value) {
    let folder = Folder::new();
    let mut command = folder.command("check --json --engine host");
    // Otherwise the validation layer writes to stdout what it makes of a lost card.
    command.env("WGPU_DEBUG", "1");
    let outcome = Outcome::of(command.env("ALLFOLD_RIG", machine));
    let report = serde_json::from_str(&outcome.stdout);
    (
        outcome.status,
        report.unwrap_or_else(|_| panic!("{outcome:#?}")),
    )
}

#[test]
#[ignore = "needs tests/rig/run"]
fn on_the_rig_each_link_is_proved_among_the_cards_that_have_it() {
    let (status, report) = on_the_rig("nvidia,radv 1.host-import=zeros");
    assert_eq!(
        runs(&report),
        [
            "auto host [0,1,0] passed [host-import,staged,opaque-fd] host",
            "opaque-fd null [0,1,0] unavailable [] null",
            "opaque-fd host [0,0,0] passed [opaque-fd] host",
            "opaque-fd host [1,1,1] passed [opaque-fd] host",
            "host-import null [0,1,0] unavailable [] null",
            "host-import host [0,0,0] passed [host-import] host",
            "staged host [0,1,0] passed [staged] host",
        ]
    );
    let reason = report["runs"][4]["reason"].as_str().unwrap();
    assert!(reason.contains("did not arrive intact"), "{reason}");
    assert_eq!(status, Some(0));
}

#[test]
#[ignore = "needs tests/rig/run"]
fn on_the_rig_a_card_that_fails_gives_status_1_and_still_a_report() {
    // While the first group is built, and among the calls.
    for batch in [1, 200] {
        let (status, report) = on_the_rig(&format!("nvidia,radv 1.lose-at-batch={batch}"));
        let run = &report["runs"][0];
        assert_eq!((status, &report["passed"]), (Some(1), &json!(false)));
        assert_eq!(run["status"], "failed");
        assert!(run["reason"].as_str().unwrap().contains("lost"), "{run}");
        assert_eq!(run["calls"] == 0, batch == 1);
        assert_eq!(report["devices"][1]["kind"], "discrete");
    }
}

#[test]
#[ignore = "needs tests/rig/run"]
fn on_the_rig_h6_demo_says_which_card_did_not_open_and_runs_on_the_next_kind() {
    let folder = Folder::new();
    let mut command = folder.command("demo");
    let machine = "nvidia,intel 0.open=refused 1.kind=integrated";
    let outcome = Outcome::of(command.env("ALLFOLD_RIG", machine));
    let words = [
        "warning: could not open Rig card 0",
        "ranks are on Rig card 1",
    ];
    let says_so = words.iter().all(|word| outcome.stderr.contains(word));
    assert!(outcome.status == Some(0) && says_so, "{outcome:#?}");
}
