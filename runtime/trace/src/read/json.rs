//! A JSON scanner that borrows every value from its input.
//!
//! It accepts what profilers write and parsers refuse: raw control characters in strings, invalid
//! UTF-8, trailing commas, and bare words such as `NaN`. Tokens are a few bytes long, so a call for
//! each would cost as much as scanning it: hence `inline(always)`.

use super::limits::MAX_DEPTH;

/// The bytes of numbers and bare words.
static IN_WORD: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], 0_u8);
    while byte < 128 {
        table[byte as usize] = byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-' | b'+');
        byte += 1;
    }
    table
};

/// Why scanning stopped.
#[derive(Debug)]
pub(super) enum Stop {
    /// The input ends inside the value.
    Incomplete,
    TooDeep,
    /// What should have been at the scanner's position.
    Expected(&'static str),
}

pub(super) type Scan<T> = Result<T, Stop>;

pub(super) struct Scanner<'a> {
    bytes: &'a [u8],
    pub(super) position: usize,
    depth: usize,
}

impl<'a> Scanner<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            position: 0,
            depth: 0,
        }
    }

    /// The next byte after any white space.
    #[inline(always)]
    pub(super) fn peek(&mut self) -> Scan<u8> {
        loop {
            match *self.bytes.get(self.position).ok_or(Stop::Incomplete)? {
                byte @ b'!'.. => return Ok(byte),
                b' ' | b'\n' | b'\r' | b'\t' => self.position += 1,
                byte => return Ok(byte),
            }
        }
    }

    /// Steps over the next byte if it is `byte`.
    #[inline(always)]
    pub(super) fn take(&mut self, byte: u8) -> Scan<bool> {
        let found = self.peek()? == byte;
        self.position += usize::from(found);
        Ok(found)
    }

    /// A member's name, without its quotes, and the colon.
    #[inline(always)]
    pub(super) fn key(&mut self) -> Scan<&'a [u8]> {
        if !self.take(b'"')? {
            return Err(Stop::Expected("a name in quotes"));
        }
        let key = self.rest_of_string()?;
        match self.take(b':')? {
            true => Ok(key),
            false => Err(Stop::Expected("a colon")),
        }
    }

    /// Any value, as it is written.
    #[inline(always)]
    pub(super) fn value(&mut self) -> Scan<&'a [u8]> {
        let first = self.peek()?;
        let start = self.position;
        match first {
            b'"' => {
                self.position += 1;
                self.rest_of_string()?;
            }
            b'{' | b'[' => self.skip_nested(first)?,
            _ => {
                match self.bytes[start..]
                    .iter()
                    .position(|&b| !IN_WORD[usize::from(b)])
                {
                    None => return Err(Stop::Incomplete),
                    Some(0) => return Err(Stop::Expected("a value")),
                    Some(length) => self.position += length,
                }
            }
        }
        Ok(&self.bytes[start..self.position])
    }

    /// Calls `member` with each name. It must scan that member's value.
    #[inline(always)]
    pub(super) fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, &'a [u8]) -> Scan<()>,
    ) -> Scan<()> {
        self.list([b'{', b'}'], |scanner| {
            let key = scanner.key()?;
            member(scanner, key)
        })
    }

    #[inline(never)]
    fn skip_nested(&mut self, first: u8) -> Scan<()> {
        match first {
            b'{' => self.object(|scanner, _| scanner.value().map(drop)),
            _ => self.list([b'[', b']'], |scanner| scanner.value().map(drop)),
        }
    }

    #[inline(always)]
    fn list(&mut self, ends: [u8; 2], mut item: impl FnMut(&mut Self) -> Scan<()>) -> Scan<()> {
        if self.depth == MAX_DEPTH {
            return Err(Stop::TooDeep);
        }
        if !self.take(ends[0])? {
            return Err(Stop::Expected("an object"));
        }
        self.depth += 1;
        while !self.take(ends[1])? {
            item(self)?;
            if !self.take(b',')? && self.peek()? != ends[1] {
                return Err(Stop::Expected("a comma or a closing bracket"));
            }
        }
        self.depth -= 1;
        Ok(())
    }

    #[inline(always)]
    fn rest_of_string(&mut self) -> Scan<&'a [u8]> {
        let (start, mut at) = (self.position, self.position);
        loop {
            let rest = self.bytes.get(at..).ok_or(Stop::Incomplete)?;
            at += quote_or_backslash(rest).ok_or(Stop::Incomplete)?;
            if self.bytes[at] == b'"' {
                self.position = at + 1;
                return Ok(&self.bytes[start..at]);
            }
            at += 2;
        }
    }
}

/// Tests eight bytes at once. Most strings are too short for a call to `memchr` to pay.
#[inline(always)]
fn quote_or_backslash(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::MAX / 255;
    let (words, tail) = bytes.as_chunks::<8>();
    for (index, &word) in words.iter().enumerate() {
        let equal = |byte: u8| {
            let difference = u64::from_le_bytes(word) ^ (ONES * u64::from(byte));
            difference.wrapping_sub(ONES) & !difference & (ONES << 7)
        };
        let found = equal(b'"') | equal(b'\\');
        if found != 0 {
            return Some(index * 8 + found.trailing_zeros() as usize / 8);
        }
    }
    let found = tail.iter().position(|b| matches!(b, b'"' | b'\\'));
    found.map(|index| words.len() * 8 + index)
}

/// The member `name` of a value that is an object, or of an array's first object.
pub(super) fn member<'a>(value: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let mut found = None;
    let mut scanner = Scanner::new(value.strip_prefix(b"[").unwrap_or(value));
    let scanned = scanner.object(|scanner, key| {
        let value = scanner.value()?;
        if key == name.as_bytes() {
            found = Some(value);
        }
        Ok(())
    });
    scanned.ok().and(found)
}
