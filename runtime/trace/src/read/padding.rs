//! Zeros at the end of a file, which a crash or a copy in whole blocks leaves behind.

static ZEROS: [u8; 16 << 10] = [0; _];

/// Holds zeros back until something follows them.
#[derive(Debug, Default)]
pub(super) struct Padding {
    pub(super) held_bytes: u64,
    has_begun: bool,
}

impl Padding {
    /// The pieces to pass on, now that `bytes` have come.
    pub(super) fn strip<'a>(
        &mut self,
        bytes: &'a [u8],
    ) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let length = match bytes.iter().rposition(|&byte| byte != 0) {
            Some(last) => last + 1,
            None if self.has_begun => 0,
            // Zeros that follow nothing pad nothing, and may never end.
            None => bytes.len(),
        };
        let mut released_bytes = 0;
        if length > 0 {
            self.has_begun = true;
            released_bytes = std::mem::take(&mut self.held_bytes);
        }
        self.held_bytes += (bytes.len() - length) as u64;
        let zeros = std::iter::from_fn(move || {
            let count = released_bytes.min(ZEROS.len() as u64);
            released_bytes -= count;
            (count > 0).then(|| &ZEROS[..count as usize])
        });
        zeros.chain((length > 0).then(|| &bytes[..length]))
    }
}
