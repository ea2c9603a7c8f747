//! The calls and scopes that have begun and not ended, which are all that shows a hang.
//!
//! Each is only listed here when it begins. The writer looks at the list whenever it wakes, and
//! tells the file of those that have lasted, so a short one costs no event.

use std::collections::BTreeMap;
use std::sync::Weak;

use allfold_trace::write::{Begun, Counter, Event, Meeting};

use super::Recorder;

/// What has lasted this long is told of, and so often a heartbeat says that it still lasts.
const LASTING_NS: u64 = 200_000_000;
/// Of the oldest. It bounds the length of a heartbeat.
const MAX_TOLD: usize = 4096;

/// What matches calls, and so knows whom they wait for.
pub(crate) trait Matcher: Send + Sync {
    /// Calls [`Recorder::set_missing`].
    fn note_missing(&self);
}

#[derive(Default)]
pub(super) struct Ongoing {
    /// By id, which is the order in which they began.
    entries: BTreeMap<u64, Entry>,
    last_id: u64,
    /// How many of the entries are calls of each rank.
    calls: Vec<u64>,
    matcher: Option<Weak<dyn Matcher>>,
    /// The time and the ids of the last heartbeat.
    heartbeat: (u64, Vec<u64>),
}

struct Entry {
    what: Begun,
    is_told: bool,
}

impl Ongoing {
    pub(super) fn new(ranks: usize) -> Self {
        Self {
            calls: vec![0; ranks],
            ..Self::default()
        }
    }

    /// What the file does not know yet.
    fn news(&mut self, now_ns: u64) -> Vec<Event> {
        let (mut events, mut open) = (Vec::new(), Vec::new());
        let lasting = self.entries.iter_mut().filter(|it| it.1.lasts(now_ns));
        for (&id, entry) in lasting.take(MAX_TOLD) {
            open.push(id);
            if !std::mem::replace(&mut entry.is_told, true) {
                let what = entry.what.clone();
                events.push(Event::Begun { id, what });
            }
        }
        let is_due = !open.is_empty() && now_ns >= self.heartbeat.0 + LASTING_NS;
        if is_due || open != self.heartbeat.1 {
            self.heartbeat = (now_ns, open.clone());
            events.push(Event::Heartbeat {
                at_ns: now_ns,
                open,
            });
        }
        events
    }
}

impl Entry {
    fn lasts(&self, now_ns: u64) -> bool {
        self.what.start_ns() + LASTING_NS <= now_ns
    }
}

impl Recorder {
    /// A group that is shrunk has a new one.
    pub(crate) fn set_matcher(&self, matcher: Weak<dyn Matcher>) {
        self.ongoing.lock().matcher = Some(matcher);
    }

    /// Lists `what`, and gives its id, which is never 0.
    pub(crate) fn begin(&self, what: Begun) -> u64 {
        let mut ongoing = self.ongoing.lock();
        if let Begun::Call(call, _) = &what {
            let calls = &mut ongoing.calls[call.rank as usize];
            *calls += 1;
            if *calls > 1 {
                self.count(call.rank, Counter::QueuedCalls, *calls - 1);
            }
        }
        ongoing.last_id += 1;
        let (id, is_told) = (ongoing.last_id, false);
        ongoing.entries.insert(id, Entry { what, is_told });
        id
    }

    /// Takes `id` off the list, which must be done before its span is recorded. A call gives whom
    /// it was last known to wait for.
    pub(crate) fn end(&self, id: u64) -> Option<Meeting> {
        let mut ongoing = self.ongoing.lock();
        let Begun::Call(call, meeting) = ongoing.entries.remove(&id)?.what else {
            return None;
        };
        let calls = &mut ongoing.calls[call.rank as usize];
        *calls -= 1;
        if *calls > 0 {
            self.count(call.rank, Counter::QueuedCalls, *calls - 1);
        }
        Some(meeting)
    }

    /// Takes the ranks that each unmatched call waits for, by its id. All others wait for none.
    pub(crate) fn set_missing(&self, mut unmatched: BTreeMap<u64, Vec<u32>>) {
        for (id, entry) in &mut self.ongoing.lock().entries {
            if let Begun::Call(_, meeting) = &mut entry.what {
                let missing = unmatched.remove(id).unwrap_or_default();
                entry.is_told &= missing == meeting.missing;
                meeting.missing = missing;
            }
        }
    }

    /// The events that bring the file up to date with the list.
    pub(super) fn news(&self) -> Vec<Event> {
        let (now_ns, ongoing) = (self.now_ns(), self.ongoing.lock());
        let waits = |it: &Entry| matches!(it.what, Begun::Call(..)) && it.lasts(now_ns);
        let matcher = (ongoing.matcher.clone()).filter(|_| ongoing.entries.values().any(waits));
        // Calls are listed under the matcher's lock, so that one is taken first.
        drop(ongoing);
        if let Some(matcher) = matcher.and_then(|it| it.upgrade()) {
            matcher.note_missing();
        }
        self.ongoing.lock().news(now_ns)
    }
}

#[cfg(test)]
mod tests {
    use allfold_trace::write::{Compute, Site, Timing};

    use super::*;

    #[test]
    fn only_what_lasts_is_told_of_once_and_then_heartbeats_follow_it_to_its_end() {
        const MS: u64 = 1_000_000;
        let mut ongoing = Ongoing::default();
        let what = Begun::Scope(Compute {
            name: "read".into(),
            site: Site::HostScope(None),
            submit_ns: 0,
            time_ns: 0..0,
            timing: Timing::Host,
        });
        let is_told = false;
        ongoing.entries.insert(7, Entry { what, is_told });
        let news = |ongoing: &mut Ongoing, ms| {
            let describe = |event| match event {
                Event::Begun { id, .. } => format!("begun {id}"),
                Event::Heartbeat { open, .. } => format!("open {open:?}"),
                other => panic!("{other:?}"),
            };
            Vec::from_iter(ongoing.news(ms * MS).into_iter().map(describe)).join(", ")
        };
        let told = [100, 200, 300, 400].map(|ms| news(&mut ongoing, ms));
        assert_eq!(told, ["", "begun 7, open [7]", "", "open [7]"]);
        ongoing.entries.clear();
        assert_eq!([401, 900].map(|ms| news(&mut ongoing, ms)), ["open []", ""]);
    }
}
