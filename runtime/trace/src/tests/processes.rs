//! Runs of several processes, each with a file of its own.

use std::ops::Range;

use super::named;
use super::run::*;
use crate::write::{Action, Event, Header, Lane, Step};
use crate::{Analysis, FindingKind, Part, Place, Timing};

const LATE: u64 = 50 * MS;

/// Rank 1's queue is late. Then two chunks go to its host, to process 0, and up to rank 0. Each of
/// those steps takes a millisecond, and process 0 has posted both receives at the start.
fn events(process: u32) -> Vec<Event> {
    let step = |id, lane, action, after: &[u64], time_ns: Range<u64>| {
        let first_id = Step::first_id(process);
        let is_copy = matches!(action, Action::Copy { .. });
        Event::Step(Step {
            id: first_id + id,
            batch: 0,
            lane,
            action,
            chunk: 0,
            after: after.iter().map(|id| first_id + id).collect(),
            submit_ns: time_ns.start,
            time_ns,
            timing: if is_copy {
                Timing::Device
            } else {
                Timing::Host
            },
        })
    };
    let copy = |from, to| Action::Copy {
        from,
        to,
        bytes: BYTES,
        link: Some("staged"),
    };
    let message = Action::Message {
        process: 1 - process,
        bytes: BYTES,
        link: "transport",
    };
    let (queue, at) = (Lane::Queue(process), |ms| LATE + ms * MS);
    let mut events = vec![
        Event::Call(call(process, 0, 0..at(3))),
        step(0, queue, Action::Marker, &[], 0..LATE * u64::from(process)),
    ];
    for chunk in 0..2 {
        let (id, at) = (1 + 2 * chunk, |ms| at(chunk + ms));
        let (down, up) = (
            copy(Place::Rank(1), Place::Host),
            copy(Place::Host, Place::Rank(0)),
        );
        events.extend(match process {
            0 => [
                step(id, Lane::Receive, message, &[], 0..at(2)),
                step(id + 1, queue, up, &[id], at(2)..at(3)),
            ],
            // It sees both sends complete only at the end.
            _ => [
                step(id, queue, down, &[], at(0)..at(1)),
                step(id + 1, Lane::Send, message, &[id], at(1)..LATE + 3 * MS),
            ],
        });
    }
    events
}

/// A folder with the files of so many of the two processes. The clock of process 1 is `ahead_ns`.
fn folder(processes: u32, ahead_ns: u64) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for process in 0..processes {
        let own = header(process..process + 1);
        let header = Header {
            process,
            origin_unix_ns: own.origin_unix_ns + ahead_ns * u64::from(process),
            ..own
        };
        let path = folder.path().join(format!("run.p{process}.json"));
        save(&path, &header, &events(process));
    }
    folder
}

#[test]
fn a_message_depends_on_its_send_and_lasts_only_while_it_could_move() {
    let trace = open(&folder(2, 0).path().join("run.json"));
    assert_eq!(trace.warnings(), [""; 0]);
    let (receives, sends) = (named(&trace, "receive"), named(&trace, "send"));
    assert_eq!((receives.len(), sends.len()), (2, 2));
    for (chunk, (&receive, &send)) in (1..).zip(receives.iter().zip(&sends)) {
        let start_ns = (LATE + chunk * MS) as i64;
        let moving_ns = start_ns..start_ns + MS as i64;
        assert_eq!(trace.span(receive).time_ns(), moving_ns);
        assert_eq!(trace.span(send).time_ns(), moving_ns);
        assert_eq!(Vec::from_iter(trace.causes(receive)), [send]);
    }
}

#[test]
fn a_late_queue_in_another_process_is_not_taken_for_a_slow_network() {
    let analysis = Analysis::new(&open(folder(2, 0).path()));
    let kinds = Vec::from_iter(analysis.findings.iter().map(|finding| finding.kind));
    assert_eq!(kinds, [FindingKind::LateRank(1)]);
    let [collective] = &analysis.collectives[..] else {
        panic!("{:?}", analysis.collectives);
    };
    let (split, path) = (collective.split, &analysis.critical_path);
    let expected = [LATE as i64, 4 * MS as i64];
    assert_eq!([split.waiting_ns, split.transfer_ns], expected);
    assert_eq!(
        [Part::Compute, Part::Transfer].map(|part| path.total_ns(part)),
        expected
    );

    let links = analysis.links.iter();
    let links = links.map(|it| {
        (
            format!("{} to {} by {}", it.from, it.to, it.name),
            it.bytes,
            it.busy_ns,
        )
    });
    let expected = [
        "host to rank 0 by staged",
        "host 1 to host by transport",
        "rank 1 to host 1 by staged",
    ];
    assert_eq!(
        Vec::from_iter(links),
        expected.map(|name| (name.to_owned(), 2 * BYTES, 2 * MS as i64))
    );
}

#[test]
fn a_missing_file_and_a_wrong_clock_are_warnings() {
    for (folder, words) in [
        (folder(1, 0), "process 1 is missing"),
        (folder(2, 9 * MS), "process 1 is at least 8"),
    ] {
        let trace = open(folder.path());
        assert!(
            matches!(trace.warnings(), [one] if one.contains(words)),
            "{:?}",
            trace.warnings()
        );
    }
}

/// Process 1 lends a slot, which process 0 folds for 4 ms. Only then can process 1 fill it again.
#[test]
fn a_wait_for_lent_memory_counts_as_the_work_of_its_reader() {
    let folder = tempfile::tempdir().unwrap();
    let (fold, released_ns) = (Action::Reduce { bytes: BYTES }, 5 * MS + HOP);
    for process in 0..2 {
        let first_id = Step::first_id(process);
        let step = |id, lane, action, time_ns: Range<u64>| {
            Event::Step(Step {
                id: first_id + id,
                // Such numbers are unique, and say nothing of time.
                batch: 3 << 39,
                lane,
                action,
                chunk: 0,
                after: (first_id..first_id + id).collect(),
                submit_ns: time_ns.start,
                time_ns,
                timing: Timing::Host,
            })
        };
        let message = Action::Message {
            process: 1 - process,
            bytes: BYTES,
            link: "host-import",
        };
        let call = Event::Call(call(process, 3 << 39, 0..released_ns + MS));
        let events = match process {
            0 => [
                step(0, Lane::Receive, message, 0..MS),
                step(1, Lane::Host, fold, MS..5 * MS),
                call,
            ],
            _ => [
                step(0, Lane::Send, message, 0..released_ns),
                step(1, Lane::Host, fold, released_ns..released_ns + MS),
                call,
            ],
        };
        let header = Header {
            process,
            machine: Some(0),
            ..header(process..process + 1)
        };
        save(
            &folder.path().join(format!("run.p{process}.json")),
            &header,
            &events,
        );
    }
    let analysis = Analysis::new(&open(folder.path()));
    let split = analysis.collectives[0].split;
    assert_eq!(
        [split.transfer_ns, split.arithmetic_ns, split.relay_ns],
        [0, 5 * MS, MS + HOP].map(|ns| ns as i64)
    );
    let links = Vec::from_iter(analysis.links.iter().map(|it| (&*it.name, it.busy_ns)));
    assert_eq!(links, [("host-import", released_ns as i64)]);
}
