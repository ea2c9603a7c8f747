//! Long files: read in parts, and followed.

use serde_json::json;

use super::agreement::checked;
use super::run::*;
use super::{kinds, parse};
use crate::write::{Event, Writer};
use crate::{Analysis, Follower, Progress, SpanId, load_bytes};

#[test]
fn a_long_run_is_followed_by_its_latest_spans_until_it_ends() {
    let folder = tempfile::tempdir().unwrap();
    let (path, progress) = (folder.path().join("run.json"), Progress::default());
    let (mut writer, mut follower) = (
        Writer::create(&path, &header(0..RANKS)).unwrap(),
        Follower::new(&[&path]),
    );
    let mut grow = |turns: std::ops::Range<u64>| {
        let events = turns.flat_map(|turn| Hub::at(turn, MS + turn * 5 * MS).events());
        events.for_each(|event| writer.write(&event).unwrap());
        writer.flush().unwrap();
        follower.poll(&progress).unwrap().unwrap()
    };
    // Each turn has 19 spans.
    let (short, long, longer) = (grow(0..5000), grow(5000..6000), checked(grow(6000..6010)));
    assert_eq!((short.earlier_spans(), short.time_ns().start), (0, 0));
    assert_eq!(longer.earlier_spans() + longer.spans().len(), 6010 * 19);
    assert!((100_000..100_019).contains(&longer.spans().len()));
    let analysis = Analysis::new(&longer);
    assert_eq!((kinds(&analysis), longer.warnings()), (vec![], &[][..]));
    assert!(
        analysis.time_ns.start >= longer.time_ns().start && longer.time_ns().start > 3_000_000_000
    );

    follower.show_whole(true);
    let whole = follower.poll(&progress).unwrap().unwrap();
    assert_eq!(whole.spans().len(), 6010 * 19);
    let id = SpanId(90_000);
    for later in [&long, &longer, &whole] {
        let same = later.with_serial(short.serial(id)).unwrap();
        assert_eq!(
            (later.span(same).time_ns(), later.args(same)),
            (short.span(id).time_ns(), short.args(id))
        );
    }
    assert_eq!(longer.with_serial(short.serial(SpanId(0))), None);

    follower.show_whole(false);
    writer.finish().unwrap();
    assert_eq!(
        follower.poll(&progress).unwrap().unwrap().spans(),
        whole.spans()
    );
}

#[test]
fn the_latest_part_of_a_run_has_the_step_numbers_and_the_notes_of_the_whole() {
    let folder = tempfile::tempdir().unwrap();
    let (path, progress) = (folder.path().join("run.json"), Progress::default());
    let mut writer = Writer::create(&path, &header(0..RANKS)).unwrap();
    let (mut follower, mut parts) = (Follower::new(&[&path]), Vec::new());
    for steps in [0..3000, 3000..3101] {
        let at_ns = steps.end * MS;
        for (step, rank) in steps.flat_map(|step| [(step, 0), (step, 1)]) {
            let start_ns = step * MS + u64::from(rank);
            let kernels = (0..30)
                .map(|it| start_ns + it * 30 * US)
                .map(|ns| kernel(rank, ns..ns + 30 * US));
            let scopes = [
                scope(
                    rank,
                    &format!("batch {}", 2 * step + u64::from(rank)),
                    start_ns..start_ns + US,
                ),
                scope(rank, "step", start_ns..start_ns + 10 * US),
                scope(rank, "step", start_ns..start_ns + 990 * US),
            ];
            kernels
                .chain(scopes)
                .for_each(|event| writer.write(&event).unwrap());
        }
        // A twelfth of the run is over a tenth of its latest half.
        let overhead = Event::Overhead {
            at_ns,
            writing_ns: at_ns / 12,
            software_timestamps: 0,
        };
        writer.write(&overhead).unwrap();
        writer.flush().unwrap();
        parts.push(follower.poll(&progress).unwrap().unwrap());
    }
    writer.finish().unwrap();
    let whole = Analysis::new(&follower.poll(&progress).unwrap().unwrap());
    for part in &parts {
        let analysis = Analysis::new(part);
        assert_eq!(analysis.notes, [""; 0]);
        assert!((1400..1600).contains(&analysis.steps.len()));
        for step in analysis.steps {
            let number = step.time_ns.start as usize / MS as usize;
            assert_eq!(step.name, format!("step #{number}"));
            assert_eq!(step.name, whole.steps[number].name);
        }
    }
    // A poll shares the names that it has in common with the last, and copies none of the early ones.
    assert!(std::ptr::eq(
        parts[0].args.string(0),
        parts[1].args.string(0)
    ));
}

#[test]
fn parts_that_begin_within_an_event_lose_and_repeat_nothing() {
    // Most places that look like the start of an event are in a name or an argument.
    let name = r#"},{"ph":"X","ts":0},{"#.repeat(3);
    let event = |at: i64| {
        let (list, text) = (
            vec![json!({"ph": "X", "ts": 1}); 6],
            format!("kind {}", at % 3),
        );
        json!({"ph": "X", "name": name, "tid": at % 2, "ts": at, "dur": 1, "args": {"at": at, "list": list, "text": text}})
    };
    let text = json!(Vec::from_iter((0..30_000).map(event))).to_string();
    assert!(text.len() > 6 << 20);
    let trace = parse(&text);
    assert_eq!(trace.spans().len(), 30_000);
    for (id, span) in trace.iter() {
        let (at, args) = (id.0, trace.args(id));
        assert_eq!(
            (span.start_ns, span.track.0),
            (i64::from(at) * 1000, at % 2)
        );
        assert_eq!(
            [&args[0].1, &args[2].1],
            [&at.to_string(), &format!("kind {}", at % 3)]
        );
    }
    let place = text.rfind(r#""dur":"#).unwrap() + 5;
    let error = load_bytes(
        "bad",
        [&text[..place], "!", &text[place..]].concat().as_bytes(),
    );
    assert!(
        error
            .unwrap_err()
            .to_string()
            .contains(&format!("at byte {place}: expected a colon"))
    );
}

#[test]
fn an_event_reads_the_same_after_others_of_its_form() {
    let event = |[ts, dur, number, list, word]: [&str; 5]| {
        format!(
            r#"{{"ph":"X","name":"k","ts":{ts},"dur":{dur},"args":{{"n":{number},"after":{list},"w":{word}}}}}"#
        )
    };
    let usual = ["0.000", "1.000", "7", "[1,2]", "0.5"];
    let odd = [
        "0",
        "5",
        "1.5",
        "1.2345",
        "2.000e1",
        "-1",
        "007",
        "\"12\"",
        "\"a\"",
        "[]",
        "[3]",
        "null",
        "18446744073709551615",
        "9223372036854775.807",
    ];
    for (place, value) in (0..usual.len()).flat_map(|place| odd.map(|value| (place, value))) {
        let mut values = usual;
        values[place] = value;
        let last = |events: [String; 3]| {
            let trace = load_bytes("test", format!("[{}]", events.join(",")).as_bytes()).unwrap();
            let (id, span) = trace.iter().last().unwrap();
            (id, span.time_ns(), trace.args(id))
        };
        let other = || event(usual).replace("\"k\"", "\"other\"");
        let expected = last([other(), other(), event(values)]);
        assert_eq!(
            last([other(), event(usual), event(values)]),
            expected,
            "{values:?}"
        );
    }
}
