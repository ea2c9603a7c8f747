//! One event as a line of JSON.

use std::io::Write;

/// An object being appended to a buffer.
pub(super) struct Line<'a> {
    out: &'a mut Vec<u8>,
    depth: usize,
}

impl<'a> Line<'a> {
    pub(super) fn new(out: &'a mut Vec<u8>, phase: &str, name: &str) -> Self {
        out.push(b'{');
        Self { out, depth: 1 }.text("ph", phase).text("name", name)
    }

    pub(super) fn text(mut self, key: &str, value: &str) -> Self {
        self.key(key);
        self.out.push(b'"');
        for byte in value.bytes() {
            match byte {
                b'"' | b'\\' => self.out.extend([b'\\', byte]),
                ..b' ' => write!(self.out, "\\u{byte:04x}").expect("a Vec takes any write"),
                _ => self.out.push(byte),
            }
        }
        self.out.push(b'"');
        self
    }

    pub(super) fn number(mut self, key: &str, value: impl Into<u64>) -> Self {
        self.key(key);
        self.digits(value.into(), 1);
        self
    }

    pub(super) fn maybe_text(self, key: &str, value: Option<&str>) -> Self {
        value.into_iter().fold(self, |line, v| line.text(key, v))
    }

    pub(super) fn maybe_number(self, key: &str, value: Option<u64>) -> Self {
        value.into_iter().fold(self, |line, v| line.number(key, v))
    }

    /// Leaves an empty list out.
    pub(super) fn numbers(mut self, key: &str, values: &[impl Into<u64> + Copy]) -> Self {
        if !values.is_empty() {
            self.key(key);
            for (i, &value) in values.iter().enumerate() {
                self.out.push(if i == 0 { b'[' } else { b',' });
                self.digits(value.into(), 1);
            }
            self.out.push(b']');
        }
        self
    }

    pub(super) fn microseconds(self, key: &str, ns: u64) -> Self {
        let mut line = self.number(key, ns / 1000);
        line.out.push(b'.');
        line.digits(ns % 1000, 3);
        line
    }

    /// Puts all further fields in `args`.
    pub(super) fn args(mut self) -> Self {
        self.key("args");
        self.out.push(b'{');
        self.depth += 1;
        self
    }

    pub(super) fn end(self) {
        self.out.extend(&b"}}"[..self.depth]);
        self.out.extend(b",\n");
    }

    fn key(&mut self, key: &str) {
        if self.out.last() != Some(&b'{') {
            self.out.push(b',');
        }
        self.out.push(b'"');
        self.out.extend(key.as_bytes());
        self.out.extend(b"\":");
    }

    fn digits(&mut self, mut value: u64, at_least: usize) {
        let (mut digits, mut first) = ([b'0'; 20], 20);
        while value > 0 {
            first -= 1;
            digits[first] += (value % 10) as u8;
            value /= 10;
        }
        self.out.extend(&digits[first.min(20 - at_least)..]);
    }
}
