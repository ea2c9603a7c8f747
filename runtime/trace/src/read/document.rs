//! The outer structure of a file, parsed from pieces of any size.

use super::batch::{self, PART_BYTES};
use super::collect::Collector;
use super::event::Event;
use super::json::{Scan, Scanner, Stop};
use super::limits::{MAX_DEPTH, MAX_VALUE_BYTES};

/// What is wrong with a file, and at which byte.
#[derive(Debug)]
pub(super) struct Flaw {
    pub(super) offset: u64,
    pub(super) problem: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Start,
    /// Among the members of the outermost object.
    Members,
    Events,
    End,
}

#[derive(Debug, Default)]
pub(super) struct Document {
    state: State,
    is_object: bool,
    has_events: bool,
    /// What has come and is not parsed yet. It begins at `offset`.
    pub(super) pending: Vec<u8>,
    offset: u64,
    /// The length of the incomplete value at which the last attempt stopped.
    stalled_bytes: usize,
}

impl Document {
    /// How much has come.
    pub(super) fn length(&self) -> u64 {
        self.offset + self.pending.len() as u64
    }

    pub(super) fn is_complete(&self) -> bool {
        self.state == State::End
    }

    /// Whether to parse now: once each core can have a few parts. Waiting until a long value has doubled keeps the time linear.
    pub(super) fn is_due(&self) -> bool {
        let batch_bytes = 4 * rayon::current_num_threads() * PART_BYTES;
        self.pending.len()
            >= (2 * self.stalled_bytes)
                .max(batch_bytes)
                .min(MAX_VALUE_BYTES)
    }

    /// Hands every complete event to `collector`, as part of file `file`.
    pub(super) fn parse(&mut self, file: usize, collector: &mut Collector) -> Result<(), Flaw> {
        let mut pending = std::mem::take(&mut self.pending);
        let used = self.parse_from(&pending, file, collector)?;
        pending.drain(..used);
        self.offset += used as u64;
        self.stalled_bytes = pending.len();
        self.pending = pending;
        if self.stalled_bytes > MAX_VALUE_BYTES {
            let limit = MAX_VALUE_BYTES >> 20;
            return Err(self.flaw(
                0,
                format!("a value is longer than the limit of {limit} MiB"),
            ));
        }
        Ok(())
    }

    /// Judges a file that will not grow, or an object that has closed.
    pub(super) fn check_is_trace(&self) -> Result<(), Flaw> {
        match self.is_object && !self.has_events {
            true => Err(self.flaw(0, "not a trace: the object has no \"traceEvents\"".into())),
            false => Ok(()),
        }
    }

    fn parse_from(
        &mut self,
        bytes: &[u8],
        file: usize,
        collector: &mut Collector,
    ) -> Result<usize, Flaw> {
        let (mut scanner, mut event) = (Scanner::new(bytes), Event::default());
        let mut is_long = true;
        while scanner.peek().is_ok() {
            // The first event says whose file this is, and so how to read the others.
            if is_long && self.state == State::Events && collector.files[file].events > 0 {
                let end = batch::collect(bytes, scanner.position, file, collector);
                let end = end.map_err(|(position, problem)| self.flaw(position, problem))?;
                // A batch that stops early has scanned its later parts in vain.
                is_long = end - std::mem::replace(&mut scanner.position, end) >= PART_BYTES;
                continue;
            }
            let start = scanner.position;
            let problem = match self.next(&mut scanner, &mut event, file, collector) {
                Ok(false) => continue,
                Ok(true) => match collector.event(file, &event) {
                    Ok(()) => continue,
                    Err(problem) => return Err(self.flaw(start, problem)),
                },
                Err(Stop::Incomplete) => return Ok(start),
                Err(Stop::TooDeep) => format!("nested deeper than the limit of {MAX_DEPTH} levels"),
                Err(Stop::Expected(wanted)) => {
                    let found = bytes[scanner.position..][..1].escape_ascii();
                    let verdict = match collector.files[file].events {
                        0 => "not a trace: ",
                        _ => "",
                    };
                    format!("{verdict}expected {wanted}, found `{found}`")
                }
            };
            return Err(self.flaw(scanner.position, problem));
        }
        Ok(bytes.len())
    }

    /// Scans one token, member or event, and says whether it was an event.
    fn next<'a>(
        &mut self,
        scanner: &mut Scanner<'a>,
        event: &mut Event<'a>,
        file: usize,
        collector: &mut Collector,
    ) -> Scan<bool> {
        match self.state {
            State::Start if scanner.take(b'[')? => self.state = State::Events,
            State::Start if scanner.take(b'{')? => {
                (self.state, self.is_object) = (State::Members, true);
            }
            // A byte order mark.
            State::Start if self.offset == 0 && scanner.position == 0 && scanner.take(0xef)? => {
                if !(scanner.take(0xbb)? && scanner.take(0xbf)?) {
                    return Err(Stop::Expected("`[` or `{`"));
                }
            }
            State::Start => return Err(Stop::Expected("`[` or `{`")),
            State::End => return Err(Stop::Expected("the end of the file")),
            State::Members | State::Events if scanner.take(b',')? => {}
            State::Members if scanner.take(b'}')? => self.state = State::End,
            State::Members => match scanner.key()? {
                b"traceEvents" if scanner.take(b'[')? => {
                    (self.state, self.has_events) = (State::Events, true);
                }
                b"traceEvents" => return Err(Stop::Expected("an array of events")),
                key => collector.files[file].member(key, scanner.value()?),
            },
            State::Events if scanner.take(b']')? => {
                self.state = match self.is_object {
                    true => State::Members,
                    false => State::End,
                };
            }
            State::Events => return event.scan(scanner).map(|()| true),
        }
        Ok(false)
    }

    pub(super) fn flaw(&self, position: usize, problem: String) -> Flaw {
        Flaw {
            offset: self.offset + position as u64,
            problem,
        }
    }
}
