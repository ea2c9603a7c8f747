//! The files that are no Chrome traces. Their first bytes tell what they are.

mod names;
mod nsight;
mod rocprof;

use std::cell::Cell;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use flate2::read::MultiGzDecoder;

pub(super) use self::names::refusal;
use super::categories::Class;
use super::collect::Collector;
use super::file::File;
use super::limits::{FREE_INFLATION_BYTES, MAX_INFLATION};
use super::{Error, Progress};
use crate::TrackId;
use crate::model::MAX_TIME_NS;

/// Enough to tell any format, and for a tar archive's mark.
const HEAD_BYTES: u64 = 1024;

/// No JSON starts with gzip's first byte.
pub(super) fn is_gzip(start: &[u8]) -> bool {
    start.first() == Some(&0x1f)
}

/// The first bytes of what a file holds.
pub(super) fn inflated_head(start: &[u8]) -> Vec<u8> {
    let reader: Box<dyn Read> = match is_gzip(start) {
        true => Box::new(MultiGzDecoder::new(start)),
        false => Box::new(start),
    };
    let mut head = Vec::new();
    // Damage is reported by whatever then reads the file.
    let _ = reader.take(HEAD_BYTES).read_to_end(&mut head);
    head
}

/// Reads a whole file of one format.
#[derive(Clone, Copy)]
pub(super) struct Reader(fn(&mut dyn Read, &mut Spans<'_>) -> Result<(), String>);

pub(super) fn reader_of(head: &[u8]) -> Option<Reader> {
    let text = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head);
    let member = text
        .trim_ascii_start()
        .strip_prefix(b"{")
        .unwrap_or_default();
    if member
        .trim_ascii_start()
        .starts_with(b"\"rocprofiler-sdk-tool\"")
    {
        return Some(Reader(rocprof::read));
    }
    (head.starts_with(b"SQLite format 3\0")).then_some(Reader(nsight::read))
}

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

impl Reader {
    /// Returns the file's length.
    pub(super) fn read(
        self,
        source: impl Read,
        is_gzip: bool,
        file: usize,
        collector: &mut Collector,
        progress: &Progress,
    ) -> Result<u64, Error> {
        let (read_bytes, inflated_bytes) = (Cell::new(0), Cell::new(0));
        let source = Watched(source, |bytes| {
            read_bytes.set(read_bytes.get() + bytes);
            progress.read_bytes.fetch_add(bytes, Relaxed);
            progress.check().map_err(io::Error::other)
        });
        let source: Box<dyn Read> = match is_gzip {
            true => Box::new(MultiGzDecoder::new(source)),
            false => Box::new(source),
        };
        let mut source = BufReader::new(Watched(source, |bytes| {
            inflated_bytes.set(inflated_bytes.get() + bytes);
            match inflated_bytes.get() > FREE_INFLATION_BYTES + MAX_INFLATION * read_bytes.get() {
                true => Err(io::Error::other(format!(
                    "it inflates beyond the limit of {MAX_INFLATION} times its size"
                ))),
                false => Ok(()),
            }
        }));
        let mut spans = Spans {
            collector,
            file,
            progress,
        };
        let result = self.0(&mut source, &mut spans);
        progress.check()?;
        let path = collector.files[file].path.clone();
        result.map_err(|problem| Error::Format { path, problem })?;
        Ok(read_bytes.get())
    }
}

/// Tells a function how many bytes each read gave. It may refuse them.
struct Watched<R, F>(R, F);

impl<R: Read, F: FnMut(u64) -> io::Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1(length as u64).map(|()| length)
    }
}

/// Where a reader puts what it finds.
struct Spans<'a> {
    collector: &'a mut Collector,
    file: usize,
    progress: &'a Progress,
}

impl Spans<'_> {
    fn file(&mut self) -> &mut File {
        &mut self.collector.files[self.file]
    }

    /// Makes a device the file's next rank, and returns its pid.
    fn add_device(&mut self, name: &str) -> String {
        let file = self.file();
        let number = file.devices.len() as u32;
        let pid = format!("GPU {number}");
        file.devices.insert(pid.clone(), number);
        (file.process_names).insert(pid.clone(), name.replace(char::is_control, " "));
        pid
    }

    /// A `tid` that is a number is shown as that of a stream or a thread.
    fn track(&mut self, pid: &str, tid: impl ToString) -> TrackId {
        (self.collector).track(self.file, pid.as_bytes(), tid.to_string().as_bytes())
    }

    fn add(
        &mut self,
        track: TrackId,
        name: &str,
        class: Class,
        time_ns: Range<i64>,
        args: &[(&str, Option<u64>)],
    ) -> Result<(), String> {
        self.progress.check().map_err(|error| error.to_string())?;
        self.collector.check_room()?;
        self.file().events += 1;
        if !(0..MAX_TIME_NS).contains(&time_ns.end.saturating_sub(time_ns.start)) {
            self.file().skipped += 1;
            return Ok(());
        }
        let args = args
            .iter()
            .filter_map(|&(key, value)| Some((key, value?.to_string())));
        let args = Vec::from_iter(args);
        let args = Vec::from_iter(
            args.iter()
                .map(|(key, value)| (key.as_bytes(), value.as_bytes())),
        );
        let escaped = name.replace('\\', "\\\\");
        (self.collector).push(track, escaped.as_bytes(), class, time_ns, &args);
        Ok(())
    }
}
