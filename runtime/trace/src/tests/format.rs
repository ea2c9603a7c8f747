//! What the writer writes, seen by an independent parser, and version 1 as it must read for ever.

use serde_json::Value;

use super::run::*;
use super::{named, parse};
use crate::write::{CallName, Event};
use crate::{Analysis, Kind, load_bytes};

fn json(events: &[Event]) -> Vec<Value> {
    serde_json::from_slice(&bytes_of("run.json", events)).unwrap()
}

#[test]
fn a_finished_file_is_strict_json_with_a_flow_for_each_dependency() {
    let events = json(&Hub::at(0, 0).events());
    assert_eq!(events[0]["args"]["version"], 1);
    let of = |phase| events.iter().filter(move |event| event["ph"] == phase);
    assert_eq!((of("s").count(), of("f").count()), (8, 8));
    for point in of("s").chain(of("f")) {
        let is_there = |span: &Value| {
            ["pid", "tid", "ts"]
                .iter()
                .all(|key| span[key] == point[key])
        };
        assert!(of("X").any(is_there), "{point}");
    }
}

#[test]
fn overlapping_calls_get_a_thread_each_and_read_back_as_one_track() {
    let calls = [
        call(0, 0, 0..100),
        call(0, 1, 50..150),
        call(0, 2, 120..200),
    ]
    .map(Event::Call);
    let events = json(&calls);
    let spans = events.iter().filter(|event| event["ph"] == "X");
    assert_eq!(
        spans.map(|span| &span["tid"]).collect::<Vec<_>>(),
        [1, 2, 1]
    );
    let trace = record(&calls);
    let [group] = trace.groups() else { panic!() };
    assert_eq!(
        (&*group.name, &*group.detail),
        ("rank 0", "Card \"X\" (vulkan)")
    );
    assert_eq!(group.tracks.len(), 1);
    assert_eq!(trace.track(group.tracks[0]).rows.len(), 2);
}

#[test]
fn any_key_survives_and_can_be_searched_for() {
    let mut keyed = call(0, 0, 0..1);
    keyed.name = CallName::Key("Läyer\\\"3\n".into());
    let events = [keyed, call(0, 1, 2..3)].map(Event::Call);
    assert!(
        json(&events)
            .iter()
            .any(|event| event["args"]["key"] == "Läyer\\\"3\n")
    );
    let trace = record(&events);
    let calls = named(&trace, "all_reduce");
    assert_eq!(trace.title(calls[0]), "all_reduce \"Läyer\\\"3 \"");
    let matches = trace.search("LÄYER");
    assert_eq!(matches.spans, calls[..1]);
    assert!(matches.contains(trace.span(calls[0])) && !matches.contains(trace.span(calls[1])));
    assert_eq!(trace.search("reduce").spans, calls);
}

#[test]
fn dropped_events_are_counted_and_warned_of() {
    let trace = record(&[3, 4].map(|count| Event::Dropped { count, at_ns: 0 }));
    assert_eq!(trace.dropped(), 7);
    assert!(trace.warnings()[0].contains("dropped 7 events"));
}

#[test]
fn a_run_with_no_operations_opens() {
    let trace = record(&[]);
    assert_eq!((trace.spans().len(), trace.warnings().len()), (0, 0));
    assert!(Analysis::new(&trace).activities.is_empty());
}

#[test]
fn a_file_cut_off_at_any_byte_opens_with_all_its_whole_events() {
    let events = Hub::at(0, 0).events();
    for name in ["run.json", "run.json.gz"] {
        let (bytes, mut count) = (bytes_of(name, &events), 0);
        for length in 1..bytes.len() - 1 {
            let trace = load_bytes(name, &bytes[..length]).unwrap();
            assert!(!trace.warnings().is_empty(), "{name} at {length}");
            assert!(
                [count, count + 1].contains(&trace.spans().len()),
                "{name} at {length}"
            );
            count = trace.spans().len();
        }
        assert_eq!(count, events.len());
    }
}

#[test]
fn zeros_after_a_whole_or_cut_file_cost_only_a_warning() {
    let events = Hub::at(0, 0).events();
    for name in ["run.json", "run.json.gz"] {
        let bytes = bytes_of(name, &events);
        assert_eq!(load_bytes(name, &bytes).unwrap().warnings(), [""; 0]);
        let padded = |length, zeros| [&bytes[..length], &vec![0; zeros]].concat();
        for zeros in [1, 512, 300_000] {
            let trace = load_bytes(name, &padded(bytes.len(), zeros)).unwrap();
            assert_eq!(
                (trace.spans().len(), trace.is_cut_off()),
                (events.len(), false)
            );
            assert!(trace.warnings()[0].ends_with(&format!("ignored: {zeros}")));
        }
        for length in (1..bytes.len() - 20).step_by(7) {
            let cut = load_bytes(name, &bytes[..length]).unwrap();
            let trace = load_bytes(name, &padded(length, 4096)).unwrap();
            assert_eq!(
                (trace.spans(), trace.warnings()),
                (cut.spans(), cut.warnings())
            );
        }
        let holed = [padded(bytes.len(), 300_000), b"[]".into()].concat();
        assert!(load_bytes(name, &holed).is_err());
    }
    let zeros = load_bytes("zeros", &[0; 4096]).unwrap_err().to_string();
    assert!(zeros.contains("at byte 0: not a trace"), "{zeros}");
}

/// The example in `docs/trace-format.md`. Never change it: files like it exist.
#[test]
fn version_1_reads_as_documented() {
    let trace = parse(
        r#"[
{"ph":"M","name":"allfold","args":{"version":1,"writer":"0.1.0","group":"0000000000000abc","process":0,"origin_unix_ns":"1712195495406752797"}},
{"ph":"M","name":"process_name","pid":1,"args":{"name":"rank 0: Card","device":"Card","backend":"vulkan"}},
{"ph":"M","name":"thread_name","pid":1,"tid":1,"args":{"name":"queue"}},
{"ph":"X","name":"download","cat":"copy","pid":1,"tid":1,"ts":13.000,"dur":100.000,"args":{"id":1,"batch":0,"chunk":0,"from":0,"to":"host","bytes":1048576,"link":"host-import","submit_ns":13000,"timing":"device"}},
{"ph":"M","name":"thread_name","pid":1000000,"tid":2,"args":{"name":"engine"}},
{"ph":"X","name":"reduce","cat":"reduce","pid":1000000,"tid":2,"ts":123.000,"dur":200.000,"args":{"id":2,"batch":0,"chunk":0,"bytes":1048576,"engine":"host","submit_ns":123000,"timing":"host","after":[1]}},
{"ph":"M","name":"allfold_end","args":{}}
]"#,
    );
    let (download, reduce) = (named(&trace, "download")[0], named(&trace, "reduce")[0]);
    assert_eq!(trace.effects(download).collect::<Vec<_>>(), [reduce]);
    assert_eq!(
        (trace.span(reduce).kind, trace.span(reduce).time_ns()),
        (Kind::Comm, 110_000..310_000)
    );
    assert!(trace.owner(reduce).is_host);
    let link = &Analysis::new(&trace).links[0];
    assert_eq!(
        format!("{} {} {}", link.from, link.to, link.name),
        "rank 0 host host-import"
    );
}
