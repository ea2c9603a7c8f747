//! The recorder's thread.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use allfold_trace::write::{Event, Timing, Writer};

use super::stamps::Readings;
use super::{Backlog, Message, Recorder};

/// A killed program loses at most about this much of its trace.
const PERIOD: Duration = Duration::from_millis(100);

pub(super) fn serve(recorder: &Recorder, file: Writer, path: &Path) {
    if let Err(error) = write_all(recorder, file) {
        tracing::warn!("the trace {} ends early: {error}", path.display());
        let mut backlog = recorder.backlog.lock();
        backlog.closed = true;
        backlog.messages.clear();
    }
}

fn write_all(recorder: &Recorder, mut file: Writer) -> io::Result<()> {
    let mut messages = Vec::new();
    loop {
        recorder.collect_scopes(false);
        let mut backlog = recorder.backlog.lock();
        if !backlog.closed && backlog.events <= super::MAX_EVENTS / 4 {
            recorder.filling.wait_for(&mut backlog, PERIOD);
        }
        std::mem::swap(&mut backlog.messages, &mut messages);
        let Backlog { events, closed, .. } = *backlog;
        let dropped = std::mem::take(&mut backlog.dropped);
        drop(backlog);

        let readings = read_stamps(recorder, &messages);
        for message in messages.drain(..) {
            write(&mut file, message, &readings)?;
        }
        recorder.backlog.lock().events -= events;
        if dropped > 0 {
            let (count, at_ns) = (dropped, recorder.now_ns());
            file.write(&Event::Dropped { count, at_ns })?;
        }
        if closed {
            return file.finish();
        }
        if events > 0 || dropped > 0 {
            file.flush()?;
        }
    }
}

/// Reads each device's timestamps that `messages` refer to, with one submit for each device.
fn read_stamps(recorder: &Recorder, messages: &[Message]) -> Vec<Option<Readings>> {
    let mut wanted: Vec<Option<Range<u32>>> = vec![None; recorder.pools.len()];
    let mut want = |stamps: &super::Stamps| {
        for &slot in &stamps.slots {
            let range = wanted[stamps.rank()].get_or_insert(slot..slot);
            *range = range.start.min(slot)..range.end.max(slot + 1);
        }
    };
    for message in messages {
        match message {
            Message::Event(_) => {}
            Message::Pass(log) => log.stamps().for_each(&mut want),
            Message::Stamped(_, stamps) => want(stamps),
        }
    }
    let pools = recorder.pools.iter().zip(wanted);
    pools
        .map(|(pool, slots)| pool.as_ref()?.read(slots?).ok())
        .collect()
}

fn write(file: &mut Writer, message: Message, readings: &[Option<Readings>]) -> io::Result<()> {
    match message {
        Message::Event(event) => file.write(&event),
        Message::Pass(log) => log
            .expand(readings)
            .try_for_each(|event| file.write(&event)),
        Message::Stamped(mut compute, stamps) => {
            if let Some(time_ns) = stamps.interval(0, readings, compute.submit_ns) {
                (compute.time_ns, compute.timing) = (time_ns, Timing::Device);
            }
            file.write(&Event::Compute(compute))
        }
    }
}
