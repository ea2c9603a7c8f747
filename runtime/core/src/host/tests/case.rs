//! Makes a fold's data, runs it on every level, and compares with the reference.

use allfold_plan::{DType, Op, Reduction};

use super::reference::{self, Value};
use crate::host::simd::Level;
use crate::host::{Fold, Operand};

/// A linear congruential generator with its high bits folded down.
pub(super) struct Random(pub(super) u64);

impl Random {
    pub(super) fn next(&mut self) -> u64 {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        self.0 ^ self.0 >> 32
    }
}

/// Bytes at a chosen distance from a cache line, between guards that show a stray write.
pub(super) struct Guarded {
    memory: Vec<u8>,
    start: usize,
    len: usize,
}

impl Guarded {
    const GUARD: u8 = 0xa5;

    pub(super) fn new(bytes: &[u8], offset_bytes: usize) -> Self {
        let mut memory = vec![Self::GUARD; bytes.len() + 1024];
        let start = 256 + memory.as_ptr().align_offset(64) + offset_bytes % 64;
        memory[start..][..bytes.len()].copy_from_slice(bytes);
        Self {
            memory,
            start,
            len: bytes.len(),
        }
    }

    pub(super) fn pointer(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.start)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        let (before, rest) = self.memory.split_at(self.start);
        let (bytes, after) = rest.split_at(self.len);
        assert!(
            before.iter().chain(after).all(|&byte| byte == Self::GUARD),
            "a write went astray"
        );
        bytes
    }
}

/// The shape of a fold.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) reduction: Reduction,
    pub(super) inputs: usize,
    /// Input `i` holds partial results if bit `i % 64` is set.
    pub(super) partial: u64,
    pub(super) elements: usize,
    pub(super) finish: bool,
    /// Whether every input that has the output's layout is an output.
    pub(super) in_place: bool,
    /// How many outputs are not inputs.
    pub(super) separate: usize,
    /// Buffer `i` starts `(i + 1) * skew` elements past a cache line.
    pub(super) skew: usize,
    /// Forces streaming stores, which otherwise need a size that is slow to check.
    pub(super) stream: bool,
    /// Calls the fold, perhaps in an unusual floating-point mode.
    pub(super) caller: fn(&dyn Fn()),
}

impl Case {
    pub(super) fn new(dtype: DType, op: Op, inputs: usize, elements: usize) -> Self {
        Self {
            reduction: Reduction::new(dtype, op, inputs as u32),
            inputs,
            partial: 0,
            elements,
            finish: true,
            in_place: false,
            separate: 1,
            skew: 0,
            stream: false,
            caller: |fold| fold(),
        }
    }

    /// Checks the fold on random data that is rich in special values.
    pub(super) fn check(self) {
        let mut random = Random((self.inputs << 32 | self.elements) as u64);
        let mut data = vec![Vec::new(); self.inputs];
        for _ in 0..self.elements {
            // All of a column is of one kind, or NaNs and huge values would hide the order.
            let kind = random.next() % 4;
            for (index, bytes) in data.iter_mut().enumerate() {
                let mut value = self.draw(kind, &mut random);
                if self.is_partial(index) {
                    let second = self.draw(kind, &mut random);
                    value = reference::fold(self.reduction, &[value, second], false);
                }
                let size = self.size(self.is_partial(index));
                reference::encode(self.reduction.dtype, value, size, bytes);
                // Give NaNs either sign and a payload.
                if matches!(value, Value::Single(x) if x.is_nan())
                    || matches!(value, Value::Double(x) if x.is_nan())
                {
                    let (end, noise) = (bytes.len(), random.next() as u8);
                    bytes[end - size] |= noise * u8::from(size > 1);
                    bytes[end - 1] |= noise << 7;
                }
            }
        }
        self.check_data(&data);
    }

    /// Checks the fold of `data`, the bytes of each input.
    pub(super) fn check_data(self, data: &[Vec<u8>]) {
        let expected = self.expected(data);
        let size = self.size(!self.finish);
        // A scaled plane that repeats the first says that no sum has overflowed yet.
        let planes = |partial| 1 + usize::from(partial && self.reduction.has_scaled_plane());
        let place = |index: usize, bytes: &[u8]| {
            let partial = match index < self.inputs {
                true => self.is_partial(index),
                false => !self.finish,
            };
            let offset_bytes = (index + 1) * self.skew * self.size(false);
            Guarded::new(&bytes.repeat(planes(partial)), offset_bytes)
        };
        let is_output = |index: usize| {
            let partial = self.is_partial(index);
            let is_alike = self.size(partial) == size && planes(partial) == planes(!self.finish);
            index >= self.inputs || self.in_place && is_alike
        };
        let stale = vec![0x5a; expected.len()];
        for level in Level::available() {
            let contents = data
                .iter()
                .chain(std::iter::repeat_n(&stale, self.separate));
            let mut buffers: Vec<_> = contents
                .enumerate()
                .map(|(i, bytes)| place(i, bytes))
                .collect();
            let pointers: Vec<_> = buffers.iter_mut().map(Guarded::pointer).collect();
            let inputs: Vec<_> = (0..self.inputs)
                .map(|i| Operand {
                    weight: self.weight(i),
                    ..Operand::new(pointers[i], self.is_partial(i))
                })
                .collect();
            let outputs: Vec<_> = (0..pointers.len())
                .filter(|&i| is_output(i))
                .map(|i| pointers[i])
                .collect();
            let mut fold = Fold::new(level, self.reduction, &inputs, &outputs, self.finish);
            fold.stream = self.stream;
            fold.scaled_offset_bytes = self.elements * self.size(true);
            // SAFETY: each buffer is its own allocation, of `elements` values in its layout.
            (self.caller)(&|| _ = unsafe { fold.run(self.elements) });

            for (index, buffer) in buffers.iter().enumerate() {
                if is_output(index) {
                    self.compare(level, &buffer.bytes()[..expected.len()], &expected);
                } else {
                    assert!(
                        buffer.bytes() == data[index].repeat(planes(self.is_partial(index))),
                        "{self:?}: input {index} changed"
                    );
                }
            }
        }
    }

    fn compare(self, level: Level, actual: &[u8], expected: &[u8]) {
        if actual == expected {
            return;
        }
        let (dtype, size) = (self.reduction.dtype, self.size(!self.finish));
        for (index, (actual, expected)) in
            actual.chunks(size).zip(expected.chunks(size)).enumerate()
        {
            let mut actual = actual.to_vec();
            if !self.finish {
                // A partial result may be any NaN.
                let value = reference::decode(dtype, &actual);
                actual.clear();
                reference::encode(dtype, value, size, &mut actual);
            }
            assert_eq!(actual, expected, "{level:?}, {self:?}, element {index}");
        }
    }

    fn expected(self, data: &[Vec<u8>]) -> Vec<u8> {
        let dtype = self.reduction.dtype;
        let (mut expected, mut column) = (Vec::new(), Vec::new());
        for element in 0..self.elements {
            column.clear();
            column.extend(data.iter().enumerate().map(|(index, bytes)| {
                let size = self.size(self.is_partial(index));
                match reference::decode(dtype, &bytes[element * size..][..size]) {
                    value if !self.reduction.is_weighted => value,
                    Value::Single(x) => Value::Single(x * self.weight(index) as f32),
                    Value::Double(x) => Value::Double(x * self.weight(index)),
                    Value::Integer(_) => unreachable!("integers have no weights"),
                }
            }));
            let value = reference::fold(self.reduction, &column, self.finish);
            reference::encode(dtype, value, self.size(!self.finish), &mut expected);
        }
        expected
    }

    /// An element: special, tiny, of any bits, or near one, by `kind`.
    fn draw(self, kind: u64, random: &mut Random) -> Value {
        let dtype = self.reduction.dtype;
        let sign = 1u64 << (8 * dtype.bytes() - 1);
        let fraction_bits = match dtype {
            DType::F8E4M3 => 3,
            DType::F16 => 10,
            DType::Bf16 => 7,
            DType::F32 => 23,
            DType::F64 => 52,
            _ => 2,
        };
        let smallest_normal = 1 << fraction_bits;
        let infinity = sign - smallest_normal;
        let one = (infinity >> 1) & infinity;
        let special = [
            0,
            0,
            1,
            smallest_normal - 1,
            smallest_normal,
            one,
            infinity - 1,
            infinity,
            sign - 1,
        ];
        let noise = random.next();
        let magnitude = match kind {
            0 => special[noise as usize % special.len()],
            1 => noise % (2 * smallest_normal),
            2 => noise,
            _ => one - smallest_normal + noise % (2 * smallest_normal),
        };
        let bits = magnitude ^ (random.next() & sign);
        reference::decode(dtype, &bits.to_le_bytes()[..self.size(false)])
    }

    fn weight(self, input: usize) -> f64 {
        match self.is_partial(input) {
            true => 1.0,
            false => [0.7, 0.9, -1.3, 1e-9, 0.1][input % 5],
        }
    }

    fn is_partial(self, input: usize) -> bool {
        self.partial >> (input % 64) & 1 == 1
    }

    fn size(self, partial: bool) -> usize {
        reference::size(self.reduction, partial)
    }
}
