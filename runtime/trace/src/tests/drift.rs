//! Jobs of an hour on machines whose clocks drift apart.

use std::ops::Range;

use super::named;
use super::run::*;
use crate::write::{Action, Event, Header, Lane, Step};
use crate::{Analysis, FindingKind, Timing, Trace};

const SECOND: u64 = 1000 * MS;
const HOUR: u64 = 3600 * SECOND;
const TURNS: u64 = 720;
/// From a send to the end of its receive.
const LATENCY: u64 = 30 * US;

/// What a machine's clock shows at a true time.
type Clock = fn(u64) -> u64;
const TRUE: Clock = |ns| ns;
const FAST: Clock = |ns| ns + ns / 10_000;
const SLOW: Clock = |ns| ns - ns / 10_000;

struct Job {
    /// For each process, the first on its machine and that machine's clock.
    processes: Vec<(Option<u32>, Clock)>,
    /// How late the last process is at every call.
    late_ns: u64,
    has_messages: bool,
}

impl Job {
    fn on(processes: &[(u32, Clock)]) -> Self {
        Self {
            processes: Vec::from_iter(processes.iter().map(|it| (Some(it.0), it.1))),
            late_ns: 0,
            has_messages: true,
        }
    }

    /// In each call, every process sends to the next once the last has come.
    fn events(&self, process: u32) -> Vec<Event> {
        let (count, clock) = (
            self.processes.len() as u32,
            self.processes[process as usize].1,
        );
        let shown = |time_ns: Range<u64>| clock(time_ns.start)..clock(time_ns.end);
        let mut events = Vec::new();
        for turn in 0..TURNS {
            let first_ns = (turn + 1) * (HOUR / TURNS);
            let (met_ns, is_last) = (first_ns + self.late_ns, process == count - 1);
            let start_ns = if is_last { met_ns } else { first_ns };
            let end_ns = met_ns + HOP + LATENCY;
            events.push(Event::Call(call(
                process,
                turn,
                shown(start_ns..end_ns + HOP),
            )));
            let message = |id, lane, peer, time_ns: Range<u64>| {
                Event::Step(Step {
                    id: Step::first_id(process) + 2 * turn + id,
                    batch: turn,
                    lane,
                    action: Action::Message {
                        process: peer % count,
                        bytes: 4096,
                        link: "mpi",
                    },
                    chunk: 0,
                    after: Default::default(),
                    submit_ns: clock(time_ns.start),
                    time_ns: shown(time_ns),
                    timing: Timing::Host,
                })
            };
            if self.has_messages {
                events.extend([
                    message(0, Lane::Receive, process + count - 1, met_ns..end_ns),
                    message(1, Lane::Send, process + 1, met_ns + HOP..met_ns + 2 * HOP),
                ]);
            }
        }
        events
    }

    fn open(&self) -> Trace {
        let folder = tempfile::tempdir().unwrap();
        for (process, &(machine, _)) in (0..).zip(&self.processes) {
            let header = Header {
                process,
                machine,
                ..header(process..process + 1)
            };
            let path = folder.path().join(format!("run.p{process}.json"));
            save(&path, &header, &self.events(process));
        }
        open(folder.path())
    }

    /// How far each call's end is from process 0's, which in truth is the same time.
    fn errors_ns(&self) -> Vec<Vec<i64>> {
        let trace = self.open();
        let ends = named(&trace, "all_reduce").into_iter();
        let ends = Vec::from_iter(ends.map(|id| trace.span(id).end_ns));
        assert_eq!(ends.len(), self.processes.len() * TURNS as usize);
        let errors = |own: &[i64]| Vec::from_iter(own.iter().zip(&ends).map(|(a, b)| a - b));
        ends.chunks(TURNS as usize).map(errors).collect()
    }

    fn worst_error_ns(&self) -> u64 {
        let errors = self.errors_ns().into_iter().flatten();
        errors.map(i64::unsigned_abs).max().unwrap()
    }
}

#[test]
fn a_drift_of_100_ppm_over_an_hour_is_corrected_to_within_a_latency() {
    // It turns round after twenty minutes, as when NTP steps in.
    let turning: Clock = |ns| FAST(ns) - ns.saturating_sub(HOUR / 3) / 5000;
    for clock in [FAST, SLOW, turning] {
        let mut job = Job::on(&[(0, TRUE), (1, clock)]);
        assert!(job.worst_error_ns() <= LATENCY + US);
        job.has_messages = false;
        assert!(job.worst_error_ns() <= LATENCY + 2 * HOP + US);
    }
    let trace = Job::on(&[(0, TRUE), (1, FAST)]).open();
    assert!(
        matches!(trace.warnings(), [one] if one.contains("process 1 drifted by up to 360 ms")),
        "{:?}",
        trace.warnings()
    );
    for (id, span) in trace.iter() {
        let submit_ns = trace.submit_ns(id).unwrap_or(span.start_ns);
        assert!((0..=HOP as i64 + LATENCY as i64).contains(&(span.start_ns - submit_ns)));
    }
    assert_eq!(Analysis::new(&trace).findings.len(), 0);
}

#[test]
fn the_processes_of_a_machine_keep_exactly_one_clock() {
    let job = Job::on(&[(0, TRUE), (1, FAST), (0, TRUE), (1, FAST), (4, SLOW)]);
    let errors_ns = job.errors_ns();
    assert_eq!(errors_ns[2], [0; TURNS as usize]);
    assert_eq!(errors_ns[1], errors_ns[3]);
    assert!(job.worst_error_ns() <= 2 * (LATENCY + 2 * HOP));
}

#[test]
fn a_late_rank_is_not_taken_for_a_wrong_clock() {
    let mut job = Job::on(&[(0, TRUE), (1, TRUE)]);
    job.late_ns = SECOND;
    assert_eq!(job.worst_error_ns(), 0);
    job.processes[1].1 = SLOW;
    assert!(job.worst_error_ns() <= LATENCY + US);
    let findings = Analysis::new(&job.open()).findings;
    let kinds = Vec::from_iter(findings.iter().map(|finding| finding.kind));
    assert_eq!(kinds, [FindingKind::LateRank(1)]);
}

#[test]
fn files_that_name_no_machine_keep_their_times() {
    let mut job = Job::on(&[(0, TRUE), (1, FAST)]);
    job.processes.iter_mut().for_each(|it| it.0 = None);
    assert_eq!(job.worst_error_ns() / MS, 360);
}

#[test]
fn a_clock_that_jumps_keeps_its_order_and_gives_a_warning() {
    let jumping: Clock = |ns| ns + if ns > HOUR / 2 { 60 * SECOND } else { 0 };
    let job = Job::on(&[(0, TRUE), (1, jumping)]);
    let before = &job.errors_ns()[1][..TURNS as usize / 2 - 1];
    assert!(before.iter().all(|ns| ns.unsigned_abs() <= LATENCY + US));
    let trace = job.open();
    assert!(trace.spans().iter().all(|it| it.start_ns <= it.end_ns));
    let warnings = trace.warnings().concat();
    assert!(warnings.contains("process 1 is at least"), "{warnings}");
}
