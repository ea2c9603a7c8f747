//! The recorder's threads.
//!
//! Timestamps can be read only behind all that is on their queue. So one thread deals with the
//! devices, and another writes what the host timed, which a busy or hung device cannot hold up.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use allfold_trace::write::{Event, Timing, Writer};
use parking_lot::Mutex;

use super::stamps::Readings;
use super::{HURRY_EVENTS, Message, Recorder};

/// A killed program loses at most about this much of what the host timed.
const PERIOD: Duration = Duration::from_millis(100);
/// How often the file is told what recording has cost.
const OVERHEAD_PERIOD_NS: u64 = 1_000_000_000;
const THREAD_NAME: &str = "allfold trace";

pub(super) fn thread() -> std::thread::Builder {
    std::thread::Builder::new().name(THREAD_NAME.to_owned())
}

/// Whether this is one of a recorder's threads.
pub(super) fn is_current() -> bool {
    std::thread::current().name() == Some(THREAD_NAME)
}

pub(super) fn serve(recorder: &Recorder, file: Writer, path: &Path) {
    let (file, mut overhead) = (Mutex::new(file), [0; 2]);
    let written = std::thread::scope(|scope| {
        let (stamped, awaited) = channel();
        let device = thread().spawn_scoped(scope, || write_stamped(recorder, &file, awaited))?;
        let host = write_unstamped(recorder, &file, stamped, &mut overhead);
        let device = (device.join()).unwrap_or_else(|_| Err(io::Error::other("a thread panicked")));
        host.and(device)
    });
    let last = recorder.overhead.news(&mut overhead, recorder.now_ns());
    let written = written.and_then(|()| write_now(&file, last.as_slice()));
    if let Err(error) = written.and_then(|()| file.into_inner().finish()) {
        tracing::warn!("the trace {} ends early: {error}", path.display());
        let mut backlog = recorder.backlog.lock();
        backlog.closed = true;
        backlog.messages.clear();
    }
}

/// Empties the backlog until it is closed, and passes on what has timestamps.
fn write_unstamped(
    recorder: &Recorder,
    file: &Mutex<Writer>,
    stamped: Sender<Vec<Message>>,
    overhead: &mut [u64; 2],
) -> io::Result<()> {
    let (mut messages, mut overhead_ns) = (Vec::new(), 0);
    loop {
        let mut backlog = recorder.backlog.lock();
        if !backlog.closed && backlog.fresh <= HURRY_EVENTS {
            recorder.filling.wait_for(&mut backlog, PERIOD);
        }
        std::mem::swap(&mut backlog.messages, &mut messages);
        backlog.fresh = 0;
        let (closed, count) = (backlog.closed, std::mem::take(&mut backlog.dropped));
        drop(backlog);

        // This comes after the swap and before any of `messages` is written, so the file never has
        // a span that its last heartbeat calls open.
        let (mut news, at_ns) = (recorder.news(), recorder.now_ns());
        news.extend((count > 0).then_some(Event::Dropped { count, at_ns }));
        if at_ns >= overhead_ns + OVERHEAD_PERIOD_NS {
            overhead_ns = at_ns;
            news.extend(recorder.overhead.news(overhead, at_ns));
        }
        write_now(file, &news)?;

        let later: Vec<_> = messages.extract_if(.., |it| it.has_stamps()).collect();
        // The other thread stops early only at an error of its own.
        let has_failed = !later.is_empty() && stamped.send(later).is_err();
        write_all(recorder, file, &mut messages, &[])?;
        if closed || has_failed {
            return Ok(());
        }
    }
}

fn write_stamped(
    recorder: &Recorder,
    file: &Mutex<Writer>,
    awaited: Receiver<Vec<Message>>,
) -> io::Result<()> {
    loop {
        recorder.collect_scopes();
        let mut messages = match awaited.recv_timeout(PERIOD) {
            Ok(messages) => messages,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        };
        messages.extend(awaited.try_iter().flatten());
        let readings = read_stamps(recorder, &messages);
        write_all(recorder, file, &mut messages, &readings)?;
    }
}

/// Writes and flushes events that were never in the backlog.
fn write_now(file: &Mutex<Writer>, events: &[Event]) -> io::Result<()> {
    if events.is_empty() {
        return Ok(());
    }
    let mut file = file.lock();
    events.iter().try_for_each(|event| file.write(event))?;
    file.flush()
}

/// Writes and flushes `messages`, and gives their room in the backlog back.
fn write_all(
    recorder: &Recorder,
    file: &Mutex<Writer>,
    messages: &mut Vec<Message>,
    readings: &[Option<Readings>],
) -> io::Result<()> {
    if messages.is_empty() {
        return Ok(());
    }
    let events: usize = messages.iter().map(Message::events).sum();
    let (mut file, start_ns) = (file.lock(), recorder.now_ns());
    for message in messages.drain(..) {
        write(&mut file, message, readings)?;
    }
    recorder.backlog.lock().events -= events;
    file.flush()?;
    (recorder.overhead.writing_ns).fetch_add(recorder.now_ns() - start_ns, Ordering::Relaxed);
    Ok(())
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
            if let Some(time_ns) = stamps.interval(0..1, readings, compute.submit_ns) {
                (compute.time_ns, compute.timing) = (time_ns, Timing::Device);
            }
            file.write(&Event::Compute(compute))
        }
    }
}
