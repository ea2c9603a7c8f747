//! A file's bytes, gzipped or not, on their way to its document.

use std::io::Write;

use flate2::write::MultiGzDecoder;

use super::collect::Collector;
use super::document::{Document, Flaw};
use super::formats::is_gzip;
use super::limits::{FREE_INFLATION_BYTES, MAX_INFLATION};
use super::padding::Padding;

/// Inflates to 16 MiB at the very most.
const DEFLATED_PIECE_BYTES: usize = 16 << 10;
/// As many as an empty gzip member ends with.
const MAX_TRAILER_ZEROS: u64 = 9;

#[derive(Debug)]
pub(super) struct Stream {
    /// Its index in the collector.
    file: usize,
    document: Document,
    inflater: Option<Box<MultiGzDecoder<Vec<u8>>>>,
    gzip_padding: Padding,
    text_padding: Padding,
    /// Before inflation.
    pub(super) read_bytes: u64,
}

impl Stream {
    pub(super) fn new(file: usize) -> Self {
        Self {
            file,
            document: Document::default(),
            inflater: None,
            gzip_padding: Padding::default(),
            text_padding: Padding::default(),
            read_bytes: 0,
        }
    }

    pub(super) fn push(&mut self, bytes: &[u8], collector: &mut Collector) -> Result<(), Flaw> {
        if self.read_bytes == 0 && is_gzip(bytes) {
            self.inflater = Some(Box::new(MultiGzDecoder::new(Vec::new())));
        }
        if self.inflater.is_none() {
            self.read_bytes += bytes.len() as u64;
            return self.push_text(bytes, collector);
        }
        for piece in bytes.chunks(DEFLATED_PIECE_BYTES) {
            self.read_bytes += piece.len() as u64;
            for piece in self.gzip_padding.strip(piece) {
                self.inflate(piece, collector)?;
            }
        }
        Ok(())
    }

    fn inflate(&mut self, piece: &[u8], collector: &mut Collector) -> Result<(), Flaw> {
        let Some(inflater) = &mut self.inflater else {
            return Ok(());
        };
        let inflated = inflater.write_all(piece).and_then(|()| inflater.flush());
        let mut text = std::mem::take(inflater.get_mut());
        inflated.map_err(|error| self.flaw(format!("damaged gzip data: {error}")))?;
        let length = self.document.length() + self.text_padding.held_bytes + text.len() as u64;
        if length > FREE_INFLATION_BYTES + MAX_INFLATION * self.read_bytes {
            let problem = format!("inflates beyond the limit of {MAX_INFLATION} times its size");
            return Err(self.flaw(problem));
        }
        self.push_text(&text, collector)?;
        if let Some(inflater) = &mut self.inflater {
            text.clear();
            *inflater.get_mut() = text;
        }
        Ok(())
    }

    fn push_text(&mut self, text: &[u8], collector: &mut Collector) -> Result<(), Flaw> {
        for piece in self.text_padding.strip(text) {
            self.document.pending.extend_from_slice(piece);
            if self.document.is_due() {
                self.document.parse(self.file, collector)?;
            }
        }
        Ok(())
    }

    /// Whether the checksum is right, given the zeros that belong to the trailer.
    fn close_gzip(&mut self) -> bool {
        let Some(inflater) = &mut self.inflater else {
            return true;
        };
        let held_bytes = &mut self.gzip_padding.held_bytes;
        for _ in 0..MAX_TRAILER_ZEROS.min(*held_bytes) {
            if inflater.try_finish().is_ok() || inflater.write_all(&[0]).is_err() {
                break;
            }
            *held_bytes -= 1;
        }
        inflater.try_finish().is_ok()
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
        if self.read_bytes == 0 {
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
        } else if !self.close_gzip() {
            file.remark = Some("its gzip checksum is missing or wrong".into());
        } else if let count @ 1.. = self.gzip_padding.held_bytes + self.text_padding.held_bytes {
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
