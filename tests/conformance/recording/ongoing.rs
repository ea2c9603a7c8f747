//! What a trace says of calls and scopes that have not ended, and its counters.

use std::path::Path;
use std::time::Duration;

use allfold::{ErrorKind, Op};
use serde_json::{Value, json};

use super::{comes_true, record, sum};
use crate::harness::Driver::Cpu;
use crate::harness::{expect_error, on};

/// The whole events of a file that may still grow.
pub(crate) fn events_in(path: &Path) -> Vec<Value> {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    let event = |line: &str| serde_json::from_str(line.trim_end_matches(',')).ok();
    text.lines().filter_map(event).collect()
}

/// The `begun` events that the last heartbeat of a file calls open, by rank.
pub(crate) fn open_in(path: &Path) -> Vec<Value> {
    let events = events_in(path);
    let heartbeat = events.iter().rfind(|event| event["cat"] == "heartbeat");
    let ids = heartbeat.and_then(|event| event["args"]["open"].as_array());
    let begun = |id| (events.iter()).rfind(|it| it["cat"] == "begun" && it["args"]["id"] == id);
    let mut open = Vec::from_iter(
        ids.into_iter()
            .flatten()
            .map(|id| begun(id.clone()).unwrap().clone()),
    );
    open.sort_by_key(|event| event["pid"].as_u64());
    open
}

/// The rank and the name of each of `open`, and the ranks that it waits for.
pub(crate) fn who_waits(open: &[Value]) -> Value {
    let rank = |event: &Value| event["pid"].as_u64().unwrap() - 1;
    (open
        .iter()
        .map(|it| json!([rank(it), it["name"], it["args"]["missing"]])))
    .collect()
}

#[test]
fn p3_a_growing_file_says_who_waits_in_what_for_whom_and_where_that_rank_is() {
    on(&[Cpu, Cpu, Cpu], |builder| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("live.json");
        let group = builder.trace(&path).build()?;
        sum(&group, 8)?;
        let ranks = group.ranks();
        let start = |rank: usize| {
            ranks[rank]
                .start()
                .all_reduce(&ranks[rank].zeros::<f32>(8)?, Op::Sum)
        };
        let shows = |expected: Value| comes_true(|| who_waits(&open_in(&path)) == expected);

        let (reading, first) = (ranks[2].scope("read shard"), start(0)?);
        assert!(shows(json!([
            [0, "all_reduce", [1, 2]],
            [2, "read shard", null]
        ])));
        let second = start(1)?;
        assert!(shows(json!([
            [0, "all_reduce", [2]],
            [1, "all_reduce", [2]],
            [2, "read shard", null]
        ])));
        let open = open_in(&path);
        assert_eq!(open[0]["args"]["number"], 2);
        assert!(open[0]["args"]["meeting"].is_u64());
        assert_eq!(open[0]["args"]["meeting"], open[1]["args"]["meeting"]);
        let heartbeats = || {
            events_in(&path)
                .iter()
                .filter(|it| it["cat"] == "heartbeat")
                .count()
        };
        let so_far = heartbeats();
        assert!(comes_true(|| heartbeats() > so_far + 1));

        drop(reading);
        [first, second, start(2)?]
            .into_iter()
            .try_for_each(|call| call.wait().map(drop))?;
        let has_ended = |it: &Value| it["ph"] == "X" && it["name"] == "read shard";
        assert!(comes_true(|| events_in(&path).iter().any(has_ended)));
        assert!(!open_in(&path).iter().any(|it| it["name"] == "read shard"));
        assert!(shows(json!([])));
        Ok(())
    });
}

#[test]
fn p4_the_calls_that_time_out_together_share_a_meeting_and_name_the_missing_rank() {
    on(&[Cpu, Cpu, Cpu], |builder| {
        let (events, _) = record(builder.timeout(Duration::from_millis(20)), |group| {
            let mut calls = Vec::new();
            for (rank, key) in [(0, "a"), (1, "a"), (1, "b")] {
                let rank = &group.ranks()[rank];
                calls.push(
                    rank.start()
                        .key(key)
                        .all_reduce(&rank.zeros::<u8>(3)?, Op::Max)?,
                );
            }
            expect_error(calls.remove(0).wait(), ErrorKind::Timeout, &[]);
            Ok(())
        })?;
        let call = |pid: u32, key: &str| {
            let is_it = |it: &&Value| it["pid"] == pid && it["args"]["key"] == key;
            &events.iter().find(is_it).unwrap()["args"]
        };
        let calls = [call(1, "a"), call(2, "a"), call(2, "b")];
        assert_eq!(
            json!(calls.map(|it| &it["missing"])),
            json!([[2], [2], [0, 2]])
        );
        let [a, also_a, b] = calls.map(|it| it["meeting"].as_u64().unwrap());
        assert!(a == also_a && a != b);
        Ok(())
    });
}

#[test]
fn counters_follow_a_ranks_buffers_and_its_queued_calls() {
    on(&[Cpu, Cpu], |builder| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("counted.json");
        let group = builder.trace(&path).build()?;
        let mut calls = Vec::new();
        for rank in group.ranks() {
            for _ in 0..3 {
                calls.push(rank.start().all_reduce(&rank.zeros::<f32>(25)?, Op::Sum)?);
            }
        }
        calls
            .into_iter()
            .try_for_each(|call| call.wait().map(drop))?;
        drop(group);
        let events = events_in(&path);
        let values = |name: &str, unit: &str| -> Value {
            let own = events
                .iter()
                .filter(|it| it["ph"] == "C" && it["pid"] == 1 && it["name"] == name);
            own.map(|it| it["args"][unit].clone()).collect()
        };
        assert_eq!(
            values("buffer memory", "bytes"),
            json!([100, 200, 300, 200, 100, 0])
        );
        assert_eq!(values("queued calls", "count"), json!([1, 2, 1, 0]));
        let overhead = &events.iter().rfind(|it| it["cat"] == "overhead").unwrap()["args"];
        assert!(overhead["writing_ns"].as_u64() > Some(0) && overhead["software_timestamps"] == 0);
        Ok(())
    });
}
