//! Planted faults are found, and nothing else.

use super::run::*;
use super::{kinds, named, parse};
use crate::write::{Event, Lane};
use crate::{Analysis, FindingKind, Part, Place, Split, diff, statistics};

#[test]
fn a_healthy_run_has_no_findings_and_its_time_adds_up() {
    let events: Vec<_> = (0..20)
        .flat_map(|turn| Hub::at(turn, turn * 5 * MS).events())
        .collect();
    let trace = record(&events);
    let analysis = Analysis::new(&trace);
    assert_eq!(trace.warnings(), [""; 0]);
    assert_eq!(kinds(&analysis), []);
    assert_eq!(analysis.collectives.len(), 20);
    let third = &analysis.collectives[3];
    assert_eq!((&*third.name, third.bytes), ("all_reduce #3", Some(BYTES)));
    assert_eq!(trace.name(third.batch.unwrap()), "hub");
    let split = Split {
        waiting_ns: 3000,
        queued_ns: 10_000,
        transfer_ns: 2_000_000,
        arithmetic_ns: 2_000_000,
        relay_ns: 20_000,
    };
    assert_eq!((third.split, third.duration_ns()), (split, 4_033_000));
    assert_eq!(analysis.links.len(), 8);
    for link in &analysis.links {
        assert_eq!(
            (link.bytes, link.bandwidth()),
            (20 * BYTES, Some(BYTES as f64 * 1000.0))
        );
    }
}

#[test]
fn a_late_rank_is_named() {
    let mut hub = Hub::at(0, 0);
    hub.arrivals_ns[2] = 7600 * US;
    let trace = record(&hub.events());
    let analysis = Analysis::new(&trace);
    assert_eq!(kinds(&analysis), [FindingKind::LateRank(2)]);
    let finding = &analysis.findings[0];
    assert_eq!(
        finding.text,
        "rank 2 arrived 7.60 ms late at all_reduce #0; the other ranks waited 65% of the run"
    );
    assert_eq!(finding.spans[0], named(&trace, "all_reduce")[2]);
    assert_eq!(analysis.collectives[0].split.waiting_ns, 7_600_000);
}

#[test]
fn a_late_rank_is_explained_by_the_scope_that_held_it_up() {
    let mut hub = Hub::at(0, 0);
    hub.arrivals_ns[2] = 7600 * US;
    let around = vec![
        scope(2, "step", 0..12 * MS),
        scope(2, "load batch", MS..7 * MS),
        scope(2, "decode", 3 * MS..4 * MS),
        kernel(2, 2 * MS..7 * MS),
    ];
    let trace = record(&[hub.events(), around].concat());
    let finding = &Analysis::new(&trace).findings[0];
    let start = "rank 2 arrived 7.60 ms late at all_reduce #0 after 6.00 ms in \"load batch\";";
    assert!(finding.text.starts_with(start), "{}", finding.text);
    assert_eq!(finding.spans[1], named(&trace, "load batch")[0]);
}

#[test]
fn a_host_scope_round_a_call_hides_neither_its_transfers_nor_its_steps() {
    let hubs = [Hub::at(0, 0).events(), Hub::at(1, 6 * MS).events()].concat();
    let scopes = (0..RANKS).map(|rank| scope(rank, "step", 0..5 * MS));
    let bare = Analysis::new(&record(&hubs));
    let scoped = Analysis::new(&record(&[hubs, scopes.collect()].concat()));
    assert_eq!(scoped.activities[0].summary, bare.activities[0].summary);
    let totals_us = Part::ALL.map(|part| scoped.critical_path.total_ns(part) / 1000);
    assert_eq!(totals_us, [0, 4000, 4000, 60, 1970]);
}

#[test]
fn a_rank_that_is_always_a_little_late_is_named() {
    let turn = |turn| {
        let mut hub = Hub::at(turn, turn * 5 * MS);
        hub.arrivals_ns[1] += 800 * US;
        hub.events()
    };
    let analysis = Analysis::new(&record(&(0..20).flat_map(turn).collect::<Vec<_>>()));
    assert_eq!(kinds(&analysis), [FindingKind::LateRank(1)]);
}

#[test]
fn a_rank_whose_queue_is_still_busy_is_late_too() {
    let mut hub = Hub::at(0, 0);
    hub.free_ns[1] = 30 * MS;
    let analysis = Analysis::new(&record(
        &[hub.events(), vec![kernel(1, 0..30 * MS)]].concat(),
    ));
    assert_eq!(kinds(&analysis), [FindingKind::LateRank(1)]);
    let text = &analysis.findings[0].text;
    assert!(text.contains("queue was busy 30.0 ms"), "{text}");
    assert!(text.contains("after 30.0 ms in \"backward\""), "{text}");
    assert_eq!(analysis.collectives[0].split.waiting_ns, 29_990_000);
    assert_eq!(analysis.critical_path.total_ns(Part::Compute), 30_000_000);
}

#[test]
fn a_slow_link_is_named() {
    let mut hub = Hub::at(0, 0);
    hub.downloads_ns[3] = 8 * MS;
    let trace = record(&hub.events());
    let analysis = Analysis::new(&trace);
    let (from, to) = (Place::Rank(3), Place::Host);
    assert_eq!(kinds(&analysis), [FindingKind::SlowLink { from, to }]);
    let finding = &analysis.findings[0];
    assert_eq!(
        (finding.cost_ns, &finding.spans[..]),
        (7_000_000, &named(&trace, "download")[3..])
    );
}

#[test]
fn transfers_that_take_turns_with_compute_are_told_from_hidden_ones() {
    let analyse = |compute_ns: std::ops::Range<u64>| {
        let mut events = Hub::at(0, 0).events();
        for event in &mut events {
            if let Event::Step(step) = event
                && let Lane::Queue(rank) = step.lane
            {
                step.lane = Lane::Upload(rank);
            }
        }
        events.extend((0..RANKS).map(|rank| kernel(rank, compute_ns.clone())));
        Analysis::new(&record(&events))
    };
    let (after, beside) = (analyse(5 * MS..10 * MS), analyse(0..5 * MS));
    assert_eq!(kinds(&after), [FindingKind::NoOverlap]);
    assert_eq!(after.activities[0].summary.exposed_ns, 2_000_000);
    assert_eq!(kinds(&beside), []);
    assert_eq!(beside.activities[0].summary.copy_and_compute_ns, 2_000_000);
}

#[test]
fn a_failed_call_comes_first() {
    let mut failed = call(1, 7, 0..MS);
    (failed.turn, failed.batch, failed.error) = (None, None, Some("rank 0 is missing".into()));
    let analysis = Analysis::new(&record(&[Event::Call(failed)]));
    assert_eq!(
        analysis.findings[0].text,
        "all_reduce #7 failed: rank 0 is missing"
    );
}

#[test]
fn the_critical_path_crosses_ranks_and_collectives() {
    let (mut first, mut second) = (Hub::at(0, 0), Hub::at(1, 8 * MS));
    first.arrivals_ns[2] = 3 * MS;
    first.downloads_ns[1] += 100 * US;
    second.arrivals_ns[0] = 9 * MS;
    second.downloads_ns[2] += 100 * US;
    let kernels = vec![kernel(2, 0..3 * MS), kernel(3, 0..MS)];
    let trace = record(&[kernels, first.events(), second.events()].concat());
    let path = Analysis::new(&trace).critical_path;
    let stops = path
        .segments
        .iter()
        .map(|s| (trace.name(s.span), trace.owner(s.span).rank));
    let expected = [
        ("backward", Some(2)),
        ("all_reduce", Some(2)),
        ("marker", Some(1)),
        ("download", Some(1)),
        ("reduce", None),
        ("upload", Some(3)),
        ("all_reduce", Some(0)),
        ("marker", Some(2)),
        ("download", Some(2)),
        ("reduce", None),
        ("upload", Some(3)),
    ];
    assert_eq!(stops.collect::<Vec<_>>(), expected);
    let totals_us = Part::ALL.map(|part| path.total_ns(part) / 1000);
    assert_eq!(totals_us, [3000, 4200, 4000, 60, 1870]);
    assert_eq!(path.length_ns(), trace.time_ns().end);
}

#[test]
fn the_critical_path_follows_launches_and_waits_on_the_device() {
    let trace = parse(
        r#"[{"ph":"X","cat":"cuda_runtime","name":"cudaLaunchKernel","tid":1,"ts":0,"dur":5,"args":{"correlation":1}},
        {"ph":"X","cat":"kernel","name":"long","tid":7,"ts":10,"dur":990,"args":{"correlation":1}},
        {"ph":"X","cat":"cuda_runtime","name":"cudaDeviceSynchronize","tid":1,"ts":20,"dur":985},
        {"ph":"X","cat":"cuda_runtime","name":"cudaLaunchKernel","tid":1,"ts":1100,"dur":5,"args":{"correlation":2}},
        {"ph":"X","cat":"kernel","name":"short","tid":8,"ts":1110,"dur":10,"args":{"correlation":2}}]"#,
    );
    let analysis = Analysis::new(&trace);
    let totals_us = Part::ALL.map(|part| analysis.critical_path.total_ns(part) / 1000);
    assert_eq!(totals_us, [1000, 0, 0, 5, 105]);
    assert_eq!(kinds(&analysis), []);
}

#[test]
fn statistics_cut_spans_to_the_range() {
    let trace = record(&[kernel(0, 0..100), kernel(0, 150..400), kernel(1, 300..350)]);
    let statistics = statistics(&trace, 50..300);
    let [summary] = &statistics.summaries[..] else {
        panic!("{statistics:?}")
    };
    assert_eq!((summary.compute_ns, summary.idle_ns), (200, 50));
    assert_eq!(
        (statistics.names[0].count, statistics.names[0].total_ns),
        (2, 200)
    );
}

#[test]
fn only_what_grew_beyond_the_threshold_is_a_regression() {
    let mut slower = Hub::at(0, 0);
    slower.downloads_ns = [2 * MS; 4];
    let [before, after] = [Hub::at(0, 0), slower].map(|hub| Analysis::new(&record(&hub.events())));
    let worse = diff(&before, &after);
    let names: Vec<_> = worse.regressions(24.0).map(|change| &change.name).collect();
    assert_eq!(names, ["whole run", "all_reduce, 1.00 MiB"]);
    assert_eq!(worse.regressions(25.0).count(), 0);
    assert_eq!(worse.names[0].name, "download");
    assert_eq!(diff(&after, &before).regressions(0.0).count(), 0);
}
