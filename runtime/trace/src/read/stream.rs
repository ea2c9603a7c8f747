//! A file's bytes, gzipped or not, on their way to its document.

use std::io::Write;

use flate2::write::MultiGzDecoder;

use super::collect::Collector;
use super::document::{Document, Flaw};
use super::limits::{FREE_INFLATION_BYTES, MAX_INFLATION};

/// The first byte of a gzip file, which starts no JSON.
const GZIP: u8 = 0x1f;
/// Inflates to 16 MiB at the very most.
const DEFLATED_PIECE_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct Stream {
    /// Its index in the collector.
    file: usize,
    document: Document,
    inflater: Option<Box<MultiGzDecoder<Vec<u8>>>>,
    /// Before inflation.
    pub(super) read_bytes: u64,
}

impl Stream {
    pub(super) fn new(file: usize) -> Self {
        Self {
            file,
            document: Document::default(),
            inflater: None,
            read_bytes: 0,
        }
    }

    pub(super) fn push(&mut self, bytes: &[u8], collector: &mut Collector) -> Result<(), Flaw> {
        if self.read_bytes == 0 && bytes.first() == Some(&GZIP) {
            self.inflater = Some(Box::new(MultiGzDecoder::new(Vec::new())));
        }
        let piece_bytes = match self.inflater {
            Some(_) => DEFLATED_PIECE_BYTES,
            None => usize::MAX,
        };
        for piece in bytes.chunks(piece_bytes) {
            self.read_bytes += piece.len() as u64;
            match &mut self.inflater {
                None => self.document.pending.extend_from_slice(piece),
                Some(inflater) => {
                    let inflated = inflater.write_all(piece).and_then(|()| inflater.flush());
                    self.document.pending.append(inflater.get_mut());
                    inflated.map_err(|error| self.flaw(format!("damaged gzip data: {error}")))?;
                }
            }
            if self.document.length() > FREE_INFLATION_BYTES + MAX_INFLATION * self.read_bytes {
                let problem =
                    format!("inflates beyond the limit of {MAX_INFLATION} times its size");
                return Err(self.flaw(problem));
            }
            if self.document.is_due() {
                self.document.parse(self.file, collector)?;
            }
        }
        Ok(())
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
        } else if (self.inflater.as_mut()).is_some_and(|gzip| gzip.try_finish().is_err()) {
            file.remark = Some("its gzip checksum is missing or wrong".into());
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
