//! `predict`, against what can be worked out by hand.

use serde_json::Value;

use crate::program::{Folder, groups};

const GIB: f64 = (1u64 << 30) as f64;

const SHIPPED: [&str; 5] = [
    "two-x8",
    "four-x8-one-root",
    "four-x8-two-roots",
    "four-x16",
    "cluster",
];

/// A host that is never in the way, and then `rest`, from line 5 on.
fn roomy(rest: &str) -> String {
    format!("version = 1\n[host]\ncores = 16\nmemory_gb_per_s = 10000\n{rest}\n")
}

fn predict(description: &str, arguments: &str) -> Vec<Value> {
    let folder = Folder::new();
    folder.write("m.toml", description);
    let json = folder.json(&format!("predict --machine m.toml {arguments}"));
    json["machines"][0]["rows"].as_array().unwrap().clone()
}

/// The time is no less than `gib` GiB take at `gb_per_s`, and at most a tenth more.
#[track_caller]
fn assert_bound(row: &Value, gib: f64, gb_per_s: f64, bottleneck: &str) {
    let over = row["time_us"].as_f64().unwrap() / (gib * GIB / gb_per_s / 1e3);
    assert!((0.999..1.1).contains(&over), "{over} of the bound: {row}");
    let name = row["bottleneck"]["name"].as_str().unwrap();
    assert!(name.contains(bottleneck), "{row}");
}

#[test]
fn a_slot_carries_what_its_algorithm_sends() {
    let machine = roomy("[[card]]\ncount = 4\ngb_per_s = 5");
    let hub = &predict(&machine, "-b 1G --algorithm hub --engine host")[0];
    assert_bound(hub, 1.0, 5.0, "slot");
    let (time_us, busbw) = (hub["time_us"].as_f64(), hub["busbw"].as_f64());
    assert!((busbw.unwrap() * time_us.unwrap() * 1e3 / GIB - 1.5).abs() < 1e-9);
    let rows = predict(&machine, "-b 1G --engine device");
    let by_name = |name: &str| rows.iter().find(|row| row["algorithm"] == name).unwrap();
    assert_bound(by_name("one-shot"), 3.0, 5.0, "slot, up");
    assert_bound(by_name("two-shot"), 1.5, 5.0, "slot, up");
    assert_bound(by_name("ring"), 1.5, 5.0, "slot");
    assert_bound(by_name("hub"), 3.0, 5.0, "rank 0's slot, up");
    let chosen = Vec::from_iter(rows.iter().filter(|row| row["chosen"] == true));
    assert_eq!(chosen, [by_name("two-shot")]);
    for (arguments, gib, bottleneck) in [
        ("broadcast -r 2", 1.0, "slot"),
        ("gather -r 2", 0.75, "rank 2's slot, up"),
        ("scatter -r 3", 0.75, "rank 3's slot, down"),
        ("all-gather", 0.75, "slot, up"),
        ("all-to-all", 0.75, "slot"),
    ] {
        let rows = predict(&machine, &format!("{arguments} -b 1G"));
        assert_bound(&rows[0], gib, 5.0, bottleneck);
    }
}

#[test]
fn the_narrowest_of_slots_uplinks_and_memory_sets_the_time() {
    let hub = |machine: &str| predict(machine, "-b 1G --algorithm hub --engine host").remove(0);
    let fast = "[[card]]\ncount = 2\npcie = \"4.0 x16\"\n";
    // 4 lanes of 0.985 GB/s, of which 82.5% is payload.
    let slow = hub(&roomy(&format!("{fast}[[card]]\npcie = \"PCIe 3.0 x4\"")));
    assert_bound(&slow, 1.0, 3.2505, "rank 2's slot");

    let uplinks = "[[uplink]]\nname = \"chipset\"\ngb_per_s = 6\n\
                   [[uplink]]\nname = \"riser\"\ngb_per_s = 5\nbehind = \"chipset\"\n";
    let [near, far] = ["chipset", "riser"].map(|name| format!("{fast}behind = \"{name}\"\n"));
    assert_bound(
        &hub(&roomy(&[uplinks, fast, &far].concat())),
        2.0,
        5.0,
        "riser",
    );
    assert_bound(
        &hub(&roomy(&[uplinks, &near, &far].concat())),
        4.0,
        6.0,
        "chipset",
    );

    // Two downloads, a fold of two into one, and two uploads.
    let starved = hub(&roomy(fast).replace("10000", "20"));
    assert_bound(&starved, 7.0, 20.0, "host memory");
}

#[test]
fn a_card_without_copy_queues_goes_one_way_at_a_time_and_a_small_call_only_waits() {
    let machine = roomy("[[card]]\ncount = 2\ngb_per_s = 5\ncopy_queues = false");
    let rows = predict(
        &machine,
        "-b 4K -e 1G -f 262144 --algorithm hub --engine host",
    );
    assert_eq!(rows[0]["bottleneck"]["kind"], "submits", "{}", rows[0]);
    assert!((84.0..150.0).contains(&rows[0]["time_us"].as_f64().unwrap()));
    assert_bound(&rows[1], 2.0, 5.0, "queue");
}

#[test]
fn a_cluster_of_1024_ranks_is_bound_by_its_network() {
    let cluster = |hosts| {
        roomy(&format!(
            "[[card]]\ncount = 4\npcie = \"4.0 x16\"\n\
             [cluster]\nhosts = {hosts}\ngbit_per_s = 1\nlatency_us = 100"
        ))
    };
    let two_shot = &predict(&cluster(256), "-b 1G --algorithm two-shot")[0];
    assert_bound(two_shot, 2.0 * 255.0 / 256.0, 0.125, "network");
    let rows = predict(&cluster(8), "-b 1K -e 1G -f 1048576");
    let by_name = |name: &str| Vec::from_iter(rows.iter().filter(|row| row["algorithm"] == name));
    assert_bound(by_name("one-shot")[1], 7.0, 0.125, "network");
    assert_bound(by_name("hub")[1], 7.0, 0.125, "network");
    // Matching takes two trips, and a ring 14 more where one-shot takes one.
    let time_us = |name| by_name(name)[0]["time_us"].as_f64().unwrap();
    assert!((300.0..900.0).contains(&time_us("one-shot")), "{rows:#?}");
    assert!(time_us("ring") > 1600.0, "{rows:#?}");
}

#[test]
fn the_shipped_machines_stand_side_by_side() {
    let (folder, names) = (Folder::new(), SHIPPED);
    let arguments = format!("predict -b 64M --machine {}", names.join(" --machine "));
    let (json, text) = (folder.json(&arguments), folder.run(&arguments));
    let hub_line = text.lines().find(|line| line.contains(" hub ")).unwrap();
    let mut times_us = Vec::new();
    for ((index, name), ranks) in names.into_iter().enumerate().zip([2, 4, 4, 4, 64]) {
        let machine = &json["machines"][index];
        assert!(machine["name"] == name && machine["ranks"] == ranks);
        let hub = &machine["rows"][2];
        times_us.push(hub["time_us"].as_f64().unwrap());
        let cell = hub_line.split('|').nth(index + 1).unwrap();
        assert!(
            cell.contains(&format!(" {:.1} ", times_us[index])),
            "{text}"
        );
        assert!(cell.contains(hub["bottleneck"]["name"].as_str().unwrap()));
    }
    assert!((1.4..2.0).contains(&(times_us[1] / times_us[2])), "{text}");
}

#[test]
fn auto_is_within_a_tenth_of_the_best_row_unless_it_says_that_it_spares_the_queue() {
    let machines = SHIPPED.join(" --machine ");
    for collective in ["all-reduce", "reduce-scatter", "reduce"] {
        let arguments = format!("predict {collective} -b 1K -e 1G -f 2 --machine {machines}");
        let json = Folder::new().json(&arguments);
        for machine in json["machines"].as_array().unwrap() {
            let rows = machine["rows"].as_array().unwrap();
            assert_eq!(rows.len(), 21 * 4);
            for rows in rows.chunks(4) {
                let us = |row: &Value, key: &str| row[key].as_f64().unwrap();
                let chosen = rows.iter().find(|row| row["chosen"] == true).unwrap();
                let lost_us = |row| us(chosen, "time_us") - us(row, "time_us");
                let spared_us = |row| us(row, "queue_us") - us(chosen, "queue_us");
                let faster = (rows.iter()).filter(|&row| lost_us(row) > 0.1 * us(row, "time_us"));
                // A ring can't be chosen, and towards one root it sends less than any tree does.
                let counts =
                    |row: &&Value| collective == "all-reduce" || row["algorithm"] != "ring";
                let faster = Vec::from_iter(faster.filter(counts));
                assert!(
                    chosen["spares_queue"] == !faster.is_empty()
                        && (faster.iter()).all(|&row| spared_us(row) >= 2.0 * lost_us(row)),
                    "{collective} on {}: {rows:#?}",
                    machine["name"]
                );
            }
        }
    }
}

#[test]
fn a_mistake_in_a_description_names_its_line() {
    let folder = Folder::new();
    let card = "[[card]]\ncount = 2\npcie = \"4.0 x8\"\n";
    let with = |more: &str| roomy(&format!("{card}{more}"));
    let swapped = |from, to| with("").replace(from, to);
    let cluster = "[cluster]\nhosts = 513\ngbit_per_s = 10\nlatency_us = 5";
    let uplink = "[[uplink]]\nname = \"a\"\ngb_per_s = 1\n";
    for (text, line, words) in [
        (String::new(), 1, "starts with `version = 1`"),
        (
            "# later\nversion = 2\nnew = 1".to_owned(),
            2,
            "only `version = 1`",
        ),
        (swapped("cores", "corse"), 3, "unknown field `corse`"),
        (swapped("cores = 16\n", ""), 2, "missing field `cores`"),
        (swapped("= 16", "= 0"), 3, "from 1 to 1024"),
        (swapped("10000", "nan"), 4, "a number from"),
        (swapped("10000", "\"40 GB/s\""), 4, "no quotes or unit"),
        (swapped("[[card]]", "[card]"), 5, "double brackets"),
        (swapped("count = 2", "count = 1"), 5, "two cards or more"),
        (swapped("count = 2", "count = 17"), 6, "at most 16"),
        (swapped("x8", "x3"), 7, "\"4.0 x3\" is no PCIe link"),
        (swapped("x8\"", "x8"), 7, "string"),
        (with("gb_per_s = 3"), 5, "either `pcie` or `gb_per_s`"),
        (with("behind = \"plx\""), 8, "no uplink \"plx\""),
        (
            with(&format!("{uplink}behind = \"a\"")),
            11,
            "no uplink \"a\" above",
        ),
        (with(&uplink.repeat(2)), 12, "already an uplink"),
        (with(cluster), 9, "1026 ranks"),
    ] {
        folder.write("m.toml", text);
        let place = format!("m.toml, line {line}: ");
        folder.refuses("predict --machine this --machine m.toml", &[&place, words]);
    }
    folder.write("m.toml", b"version = 1\n# caf\xe9\n");
    folder.refuses("predict --machine m.toml", &["line 2", "UTF-8"]);
    folder.refuses("predict --machine two-x4", &["two-x4", "two-x8"]);
    folder.refuses("predict --machine two-x8 -g 4", &["-g", "description"]);
    folder.refuses("predict reduce --machine two-x8 -r 2", &["root is 2"]);
    folder.refuses(
        "predict --machine two-x8 --link opaque-fd",
        &["no opaque-fd"],
    );

    let from_windows = format!("\u{feff}{}", with("").replace('\n', "\r\n"));
    assert_eq!(
        predict(&from_windows, "-b 1M -e 1M"),
        predict(&with(""), "-b 1M -e 1M")
    );
}

#[test]
fn this_machine_is_verified_at_sizes_that_did_not_calibrate_it() {
    for (group, choices) in groups().into_iter().zip([4, 8]) {
        let arguments = format!("predict --verify -b 6K -e 6K --rounds 1 -g 2 {group}");
        let machine = &Folder::new().json(&arguments)["machines"][0];
        let calibration = machine["calibration_bytes"].as_array().unwrap();
        assert!(calibration.len() == 2 && !calibration.contains(&6144.into()));
        let comparison = &machine["comparisons"][0];
        let forced = comparison["forced"].as_array().unwrap();
        assert_eq!(
            (&comparison["bytes"], forced.len()),
            (&6144.into(), choices)
        );
        let measured_us = |timed: &Value| timed["measured_us"].as_f64().unwrap();
        let best_us = forced.iter().map(measured_us).fold(f64::MAX, f64::min);
        let ratio = comparison["auto_over_best"].as_f64().unwrap();
        assert!((ratio * best_us / measured_us(&comparison["auto"]) - 1.0).abs() < 1e-9);
        let mut rows = machine["rows"].as_array().unwrap().iter();
        let chosen = rows.find(|row| row["chosen"] == true).unwrap();
        assert_eq!(chosen["time_us"], comparison["auto"]["predicted_us"]);
    }
}
