//! One event, taken apart but not yet understood.

use std::ops::Range;

use super::json::{Scan, Scanner};
use super::scalar::{nanoseconds, unquoted};
use crate::model::MAX_TIME_NS;

/// A name and a value, as they are written.
pub(super) type Member<'a> = (&'a [u8], &'a [u8]);

/// The members that matter, without quotes. A missing one is empty.
#[derive(Default)]
pub(super) struct Event<'a> {
    pub(super) phase: &'a [u8],
    pub(super) name: &'a [u8],
    pub(super) category: &'a [u8],
    pub(super) pid: &'a [u8],
    pub(super) tid: &'a [u8],
    pub(super) ts: &'a [u8],
    pub(super) dur: &'a [u8],
    pub(super) id: &'a [u8],
    pub(super) binding: &'a [u8],
    pub(super) args: Vec<Member<'a>>,
}

impl<'a> Event<'a> {
    /// Becomes the next event, keeping its allocation.
    pub(super) fn scan(&mut self, scanner: &mut Scanner<'a>) -> Scan<()> {
        self.args.clear();
        *self = Self {
            args: std::mem::take(&mut self.args),
            ..Self::default()
        };
        scanner.object(|scanner, key| {
            let field = match key {
                b"ph" => &mut self.phase,
                b"name" => &mut self.name,
                b"cat" => &mut self.category,
                b"pid" => &mut self.pid,
                b"tid" => &mut self.tid,
                b"ts" => &mut self.ts,
                b"dur" => &mut self.dur,
                b"id" | b"id2" => &mut self.id,
                b"bp" => &mut self.binding,
                b"args" if scanner.peek()? == b'{' => {
                    return scanner.object(|scanner, key| {
                        self.args.push((key, scanner.value()?));
                        Ok(())
                    });
                }
                _ => return scanner.value().map(drop),
            };
            *field = unquoted(scanner.value()?);
            Ok(())
        })
    }

    /// From its start to its end, if both are valid.
    #[inline]
    pub(super) fn time_ns(&self) -> Option<Range<i64>> {
        let start_ns = nanoseconds(self.ts)?;
        let length_ns = match self.dur {
            [] => 0,
            dur => nanoseconds(dur).filter(|ns| (0..MAX_TIME_NS).contains(ns))?,
        };
        Some(start_ns..start_ns.checked_add(length_ns)?)
    }

    /// An argument without its quotes; empty if it is missing.
    pub(super) fn arg(&self, name: &str) -> &'a [u8] {
        let found = self.args.iter().find(|(key, _)| *key == name.as_bytes());
        found.map_or(&[], |(_, value)| unquoted(value))
    }
}
