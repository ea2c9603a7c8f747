//! Seeded random traces, against answers found by counting instants one by one.

use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::agreement::checked;
use super::run::{Hub, bytes_of};
use super::{event, of_ranks, parse};
use crate::{Analysis, Follower, Progress, load_bytes};

const CATEGORIES: [(&str, &str); 5] = [
    ("kernel", "gemm"),
    ("kernel", "nccl"),
    ("gpu_memcpy", "Memcpy"),
    ("gpu_memset", "Memset"),
    ("cpu_op", "add"),
];

/// An index into the categories, a thread, a start and a length.
type Made = (usize, u8, i64, i64);

fn spans() -> impl Strategy<Value = Vec<Made>> {
    let length = prop_oneof![4 => 0..4_i64, 1 => 0..200_i64];
    prop::collection::vec((0..5_usize, 0..2_u8, 0..1000_i64, length), 0..400)
}

/// Begins with a span at 0, so that times in the trace are those in the file.
fn json(spans: &[Made]) -> String {
    let events = [(4, 9, 0, 0)].iter().chain(spans).map(|&(kind, tid, start, length)| {
        let (cat, name) = CATEGORIES[kind];
        let (ts, dur) = (start as f64 / 1000.0, length as f64 / 1000.0);
        serde_json::json!({"ph": "X", "cat": cat, "name": name, "tid": tid, "ts": ts, "dur": dur})
    });
    format!(
        "{:#}",
        serde_json::json!({"traceEvents": events.collect::<Vec<_>>()})
    )
}

/// Of PyTorch's, from a microsecond to a good part of the trace long.
fn any_event() -> impl Strategy<Value = serde_json::Value> {
    let host = [
        ("cuda_runtime", "launch"),
        ("user_annotation", "step"),
        ("user_annotation", "load"),
        ("Trace", "PyTorch Profiler"),
    ];
    let kind = prop::sample::select([&CATEGORIES[..], &host].concat());
    let length = prop_oneof![0..50_u64, 0..3000_u64, 0..40_000_u64];
    (kind, 0..50_000_u64, length, 0..30_u32).prop_map(|((category, name), start, length, id)| {
        let args = serde_json::json!({"correlation": id, "bytes": 1 << 20});
        let name = if name == "Memcpy" {
            "Memcpy HtoD"
        } else {
            name
        };
        event(category, name, start..start + length, args)
    })
}

proptest! {
    #![proptest_config(Config {
        cases: 128,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn summaries_and_strips_equal_a_count_of_instants(mut spans in spans()) {
        spans.push((0, 0, 500, 1));
        let mut active = [0_u8; 1200];
        let work = spans.iter().filter(|span| span.0 < 4);
        for &(kind, _, start, length) in work.clone() {
            (start..start + length).for_each(|at| active[at as usize] |= 1 << kind);
        }
        let count = |test: fn(u8) -> bool| active.iter().filter(|&&at| test(at)).count() as i64;
        let first = work.clone().map(|span| span.2).min().unwrap();
        let span_ns = work.map(|span| span.2 + span.3).max().unwrap() - first;
        let is_exposed = |at: u8| at & 6 != 0 && at & 1 == 0;

        let analysis = Analysis::new(&parse(&json(&spans)));
        let found = &analysis.activities[0].summary;
        assert_eq!((found.span_ns, found.idle_ns), (span_ns, span_ns - count(|at| at != 0)));
        assert_eq!(found.compute_ns, count(|at| at & 1 != 0));
        assert_eq!(found.comm_ns, count(|at| at & 2 != 0));
        assert_eq!(found.copy_ns, count(|at| at & 4 != 0));
        assert_eq!(found.comm_and_compute_ns, count(|at| at & 3 == 3));
        assert_eq!(found.copy_and_compute_ns, count(|at| at & 5 == 5));
        assert_eq!(found.copy_and_comm_ns, count(|at| at & 6 == 6));
        assert_eq!(found.hidden_ns, count(|at| at & 6 != 0 && at & 1 == 1));
        assert_eq!(found.exposed_ns, count(is_exposed));
        let share = |bin: &[u8]| bin.iter().filter(|&&at| is_exposed(at)).count() as f32 / 16.0;
        let strip = analysis.activities[0].overlap.exposed.coverage(0..1200, 75);
        assert_eq!(strip, active.chunks(16).map(share).collect::<Vec<_>>());
    }

    #[test]
    fn rows_hold_every_span_once_and_blocks_lose_none(
        spans in spans(),
        (start, length, resolution) in (0..1000_i64, 0..1200_i64, 0..300_i64),
    ) {
        let trace = parse(&json(&spans));
        let (mut seen, end) = (Vec::new(), start + length);
        for row in trace.tracks().iter().flat_map(|track| &track.rows) {
            seen.extend(row.spans().iter().map(|id| id.0 as usize));
            let spans: Vec<_> = row.spans().iter().map(|&id| trace.span(id)).collect();
            assert!(spans.windows(2).all(|pair| pair[0].end_ns <= pair[1].start_ns));
            let shown = spans.iter().filter(|span| span.end_ns >= start && span.start_ns <= end);
            assert_eq!(trace.spans_in(row, start..end).len(), shown.clone().count());

            let mut blocks = Vec::new();
            trace.blocks(row, start..end, resolution, |block| blocks.push(block));
            assert!(blocks.iter().all(|b| b.count == 1 || b.end_ns - b.start_ns <= resolution));
            assert!(blocks.windows(2).all(|pair| pair[1].end_ns - pair[0].start_ns > resolution));
            for span in shown {
                assert!(blocks.iter().any(|b| b.start_ns <= span.start_ns && span.end_ns <= b.end_ns));
            }
        }
        seen.sort_unstable();
        assert_eq!(seen, (0..=spans.len()).collect::<Vec<_>>());
    }

    #[test]
    fn a_file_reads_the_same_however_it_arrives(
        spans in spans(),
        cuts in prop::collection::vec(any::<prop::sample::Index>(), 8),
    ) {
        let (json, file) = (json(&spans), tempfile::NamedTempFile::new().unwrap());
        let mut cuts: Vec<_> = cuts.iter().map(|cut| cut.index(json.len())).collect();
        cuts.extend([0, json.len()]);
        cuts.sort_unstable();
        let (mut follower, mut last) = (Follower::new(&[file.path()]), None);
        for piece in cuts.windows(2) {
            file.as_file().write_all(&json.as_bytes()[piece[0]..piece[1]]).unwrap();
            last = follower.poll(&Progress::default()).unwrap().or(last);
        }
        assert_eq!(last.unwrap().spans(), parse(&json).spans());
    }

    #[test]
    fn findings_agree_with_the_tables_whatever_the_ranks_did(
        ranks in prop::collection::vec(prop::collection::vec(any_event(), 0..40), 1..4),
    ) {
        of_ranks(ranks);
    }

    #[test]
    fn whatever_digits_are_damaged_the_parts_add_up(
        damage in prop::collection::vec((any::<prop::sample::Index>(), b'0'..=b'9'), 0..80),
    ) {
        let events = [Hub::at(0, 0).events(), Hub::at(1, 5_000_000).events()].concat();
        let mut bytes = bytes_of("run.json", &events);
        let digits: Vec<_> = (100..bytes.len()).filter(|&at| bytes[at].is_ascii_digit()).collect();
        for (place, digit) in damage {
            bytes[*place.get(&digits)] = digit;
        }
        checked(load_bytes("run.json", &bytes).unwrap());
    }
}
