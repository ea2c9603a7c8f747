//! A file's bytes, gzipped or not, on their way to its document.

use std::io::{self, Read, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, sync_channel};

use flate2::write::MultiGzDecoder;

use super::Progress;
use super::collect::Collector;
use super::document::{Document, Flaw};
use super::formats::is_gzip;
use super::limits::{FREE_INFLATION_BYTES, MAX_INFLATION};
use super::padding::Padding;
use crate::format::HEAD_BYTES;

/// Of a read, and of what is passed to the parser at once.
pub(super) const PIECE_BYTES: usize = 256 << 10;
/// How many may wait while the parser is busy.
const PIECES: usize = 32;
/// Inflates to 16 MiB at the very most.
const DEFLATED_PIECE_BYTES: usize = 16 << 10;
/// As many as an empty gzip member ends with.
const MAX_TRAILER_ZEROS: u64 = 9;

/// Why a stream stopped early.
pub(super) enum Halt {
    Io(io::Error),
    Flaw(Flaw),
}

#[derive(Debug, Default)]
pub(super) struct Stream {
    /// Its index in the collector.
    file: usize,
    pub(super) decoder: Decoder,
    document: Document,
    text_padding: Padding,
}

/// Turns a file's bytes into text.
#[derive(Debug, Default)]
pub(super) struct Decoder {
    inflater: Option<Box<MultiGzDecoder<Vec<u8>>>>,
    padding: Padding,
    /// The file's first bytes.
    pub(super) head: Vec<u8>,
    /// Before inflation, and after.
    pub(super) read_bytes: u64,
    text_bytes: u64,
}

impl Decoder {
    /// Ends with `source`, when it is cancelled, or when nothing receives.
    fn run(
        &mut self,
        mut source: impl Read,
        texts: &SyncSender<Vec<u8>>,
        progress: &Progress,
    ) -> Result<(), Halt> {
        while !progress.is_cancelled() {
            let mut bytes = Vec::with_capacity(PIECE_BYTES);
            let length = (source.by_ref().take(PIECE_BYTES as u64)).read_to_end(&mut bytes);
            let length @ 1.. = length.map_err(Halt::Io)? as u64 else {
                break;
            };
            if self.read_bytes == 0 && is_gzip(&bytes) {
                self.inflater = Some(Box::new(MultiGzDecoder::new(Vec::new())));
            }
            (self.head).extend(bytes.iter().take(HEAD_BYTES - self.head.len()));
            progress.read_bytes.fetch_add(length, Relaxed);
            if self.inflater.is_none() {
                self.read_bytes += length;
                match texts.send(bytes) {
                    Ok(()) => continue,
                    Err(_) => break,
                }
            }
            for piece in bytes.chunks(DEFLATED_PIECE_BYTES) {
                self.read_bytes += piece.len() as u64;
                for piece in self.padding.strip(piece) {
                    if texts
                        .send(self.inflate(piece).map_err(Halt::Flaw)?)
                        .is_err()
                    {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }

    fn inflate(&mut self, piece: &[u8]) -> Result<Vec<u8>, Flaw> {
        let Some(inflater) = &mut self.inflater else {
            return Ok(Vec::new());
        };
        let offset = self.text_bytes;
        let inflated = inflater.write_all(piece).and_then(|()| inflater.flush());
        inflated.map_err(|error| Flaw {
            offset,
            problem: format!("damaged gzip data: {error}"),
        })?;
        let text = std::mem::replace(inflater.get_mut(), Vec::with_capacity(PIECE_BYTES));
        self.text_bytes += text.len() as u64;
        if self.text_bytes > FREE_INFLATION_BYTES + MAX_INFLATION * self.read_bytes {
            let problem = format!("inflates beyond the limit of {MAX_INFLATION} times its size");
            return Err(Flaw { offset, problem });
        }
        Ok(text)
    }

    /// Whether the checksum is right, given the zeros that belong to the trailer.
    fn close_gzip(&mut self) -> bool {
        let Some(inflater) = &mut self.inflater else {
            return true;
        };
        let held_bytes = &mut self.padding.held_bytes;
        for _ in 0..MAX_TRAILER_ZEROS.min(*held_bytes) {
            if inflater.try_finish().is_ok() || inflater.write_all(&[0]).is_err() {
                break;
            }
            *held_bytes -= 1;
        }
        inflater.try_finish().is_ok()
    }
}

impl Stream {
    pub(super) fn new(file: usize) -> Self {
        Self {
            file,
            ..Self::default()
        }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.document.is_complete()
    }

    /// Takes all that `source` has. One thread reads and inflates it while this one parses.
    pub(super) fn read(
        &mut self,
        source: impl Read + Send,
        collector: &mut Collector,
        progress: &Progress,
    ) -> Result<(), Halt> {
        let (sender, texts) = sync_channel::<Vec<u8>>(PIECES);
        let decoder = &mut self.decoder;
        std::thread::scope(|scope| {
            let decode = move || decoder.run(source, &sender, progress);
            let decoding = std::thread::Builder::new()
                .spawn_scoped(scope, decode)
                .map_err(Halt::Io)?;
            for text in texts {
                for piece in self.text_padding.strip(&text) {
                    self.document.pending.extend_from_slice(piece);
                    if self.document.is_due() {
                        self.document
                            .parse(self.file, collector)
                            .map_err(Halt::Flaw)?;
                    }
                }
            }
            let decoded = decoding
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            // What precedes damage says whether the file is a trace at all.
            decoded.or_else(|halt| {
                self.document
                    .parse(self.file, collector)
                    .map_err(Halt::Flaw)
                    .and(Err(halt))
            })
        })
    }

    /// Parses all that has come. More may follow.
    pub(super) fn catch_up(&mut self, collector: &mut Collector) -> Result<(), Flaw> {
        self.document.parse(self.file, collector)?;
        match self.document.is_complete() {
            true => self.check_is_trace(collector),
            false => Ok(()),
        }
    }

    /// Parses all that has come, which is all there is.
    pub(super) fn finish(&mut self, collector: &mut Collector) -> Result<(), Flaw> {
        self.document.parse(self.file, collector)?;
        if self.decoder.read_bytes == 0 {
            return Err(self.flaw("not a trace: the file is empty".into()));
        }
        self.check_is_trace(collector)?;
        let file = &mut collector.files[self.file];
        if !self.document.is_complete() {
            let length = self.document.length();
            file.is_cut_off = true;
            file.remark = Some(format!(
                "cut off at byte {length}; all before that was read"
            ));
        } else if !self.decoder.close_gzip() {
            file.remark = Some("its gzip checksum is missing or wrong".into());
        } else if let count @ 1.. = self.decoder.padding.held_bytes + self.text_padding.held_bytes {
            file.remark = Some(format!("zero bytes after its end were ignored: {count}"));
        }
        Ok(())
    }

    fn check_is_trace(&self, collector: &Collector) -> Result<(), Flaw> {
        self.document.check_is_trace()?;
        let file = &collector.files[self.file];
        match file.events == 0 && file.skipped > 0 {
            true => Err(self.flaw(Collector::NO_PHASE.into())),
            false => Ok(()),
        }
    }

    fn flaw(&self, problem: String) -> Flaw {
        self.document.flaw(self.document.pending.len(), problem)
    }
}
