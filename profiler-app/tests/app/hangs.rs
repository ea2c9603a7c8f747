//! A run that is stuck, while it lasts and afterwards.

use std::ops::Range;

use allfold_profiler::{App, Source};
use allfold_trace::write::{Begun, Call, CallName, Compute, Event, Meeting, Site, Writer};
use allfold_trace::{SpanId, Timing};

use crate::driver::{Driver, MS, SMALL};
use crate::made_up::MadeUp;

const RUN: MadeUp = MadeUp { ranks: 4, ..SMALL };
const SINCE_NS: u64 = 64 * MS as u64;
const SECOND_NS: u64 = 1000 * MS as u64;

pub(crate) fn host_scope(name: &str, rank: u32, time_ns: Range<u64>) -> Compute {
    Compute {
        name: name.into(),
        site: Site::HostScope(Some(rank)),
        submit_ns: time_ns.start,
        time_ns,
        timing: Timing::Host,
    }
}

fn call(rank: u32, end_ns: u64) -> (Call, Meeting) {
    let call = Call {
        rank,
        collective: "all_reduce",
        name: CallName::Number(3),
        turn: None,
        batch: None,
        dtype: Some("f32"),
        op: Some("sum"),
        bytes: 4 << 20,
        time_ns: SINCE_NS..end_ns,
        error: None,
    };
    let missing = vec![2];
    (call, Meeting { id: 7, missing })
}

fn beat(writer: &mut Writer, seconds: u64, open: &[u64]) {
    let (at_ns, open) = (SINCE_NS + seconds * SECOND_NS, open.to_vec());
    writer.write(&Event::Heartbeat { at_ns, open }).unwrap();
    writer.flush().unwrap();
}

fn until_it_has_lasted(driver: &mut Driver, seconds: u64) {
    let end_ns = (SINCE_NS + seconds * SECOND_NS) as i64;
    driver.until(|app| app.document().unwrap().trace().time_ns().end >= end_ns);
    driver.settle();
}

#[test]
fn p3_a_hang_shows_while_it_lasts_and_p4_is_one_failed_row_when_it_times_out() {
    let mut driver = Driver::new(App::default());
    let path = driver.path("live.json");
    let mut writer = RUN.create(&path);
    (0..3).for_each(|round| RUN.round(&mut writer, round));
    writer.flush().unwrap();
    driver.open(Source::Followed(vec![path]));
    assert!(!driver.screen().contains("Stuck"));

    for rank in 0..4 {
        let (call, meeting) = call(rank, 0);
        let what = match rank {
            2 => Begun::Scope(host_scope("read shard", 2, SINCE_NS..SINCE_NS)),
            _ => Begun::Call(call, meeting),
        };
        let id = rank.into();
        writer.write(&Event::Begun { id, what }).unwrap();
    }
    beat(&mut writer, 5, &[0, 1, 2, 3]);
    until_it_has_lasted(&mut driver, 5);
    driver.assert_says("Stuck");
    driver.assert_says("rank 0 | all_reduce #3 | 5.00 s | rank 2");
    driver.snapshot("hang");

    driver.click("rank 2 is in read shard");
    beat(&mut writer, 9, &[0, 1, 2, 3]);
    until_it_has_lasted(&mut driver, 9);
    assert_eq!(
        driver.document().trace().name(driver.selected()),
        "read shard"
    );
    driver.assert_says("9.00 s so far");

    let (end_ns, open) = (SINCE_NS + 10 * SECOND_NS, Vec::new());
    writer
        .write(&Event::Heartbeat {
            at_ns: end_ns,
            open,
        })
        .unwrap();
    for rank in [0, 1, 3] {
        let (mut call, meeting) = call(rank, end_ns);
        call.error = Some("all_reduce #3 timed out after 10s: rank 2 never started it".into());
        writer.write(&Event::Unmatched(call, meeting)).unwrap();
    }
    let scope = host_scope("read shard", 2, SINCE_NS..end_ns);
    writer.write(&Event::Compute(scope)).unwrap();
    writer.finish().unwrap();
    driver.until(|app| {
        let trace = app.document().unwrap().trace();
        !(0..trace.spans().len() as u32).any(|id| trace.is_open(SpanId(id)))
    });
    driver.press(egui::Key::Escape);
    driver.click("Collectives");
    assert_eq!(driver.screen().matches("all_reduce #3 (failed)").count(), 1);
    driver.snapshot("timeout");
}
