//! Element types, operations, and the tree that fixes the order of every fold.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Float8;

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names are Rust's")]
pub enum DType {
    F16,
    Bf16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F8E4M3,
    F8E5M2,
}

impl DType {
    /// Every type.
    pub const ALL: [Self; 14] = {
        use DType::*;
        [
            F16, Bf16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, F8E4M3, F8E5M2,
        ]
    };

    /// Its name in messages and traces.
    pub const fn name(self) -> &'static str {
        [
            "f16", "bf16", "f32", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64",
            "f8e4m3", "f8e5m2",
        ][self as usize]
    }

    /// The size of one element.
    pub const fn bytes(self) -> u64 {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64) || self.float8().is_some()
    }

    /// Its layout, if it is an 8-bit float.
    pub const fn float8(self) -> Option<Float8> {
        match self {
            Self::F8E4M3 => Some(Float8::E4M3),
            Self::F8E5M2 => Some(Float8::E5M2),
            _ => None,
        }
    }

    /// Whether this is a signed integer type.
    pub const fn is_signed_integer(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// How two values combine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "`allfold::Op` documents them")]
pub enum Op {
    Sum,
    Prod,
    Min,
    Max,
    Avg,
    And,
    Or,
    Xor,
}

impl Op {
    /// Every operation.
    pub const ALL: [Self; 8] = {
        use Op::*;
        [Sum, Prod, Min, Max, Avg, And, Or, Xor]
    };

    /// Its name in messages and traces.
    pub const fn name(self) -> &'static str {
        ["sum", "prod", "min", "max", "avg", "and", "or", "xor"][self as usize]
    }

    /// Whether the operation is defined on `dtype`.
    pub const fn accepts(self, dtype: DType) -> bool {
        !(dtype.is_float() && matches!(self, Self::And | Self::Or | Self::Xor))
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The most ranks in a group. It keeps the exact sum of 16-bit integers within 32 bits.
pub const MAX_RANKS: u32 = 1024;

/// The arithmetic of one collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    /// The type of the inputs and of the result.
    pub dtype: DType,
    /// The operation.
    pub op: Op,
    /// How many values the whole fold takes, at most [`MAX_RANKS`]. [`Op::Avg`] divides by it.
    pub ranks: u32,
    /// Whether each operand is first multiplied by a weight, in the type of partial results. That of
    /// a partial result is 1.
    ///
    /// The weights of an average add up to 1, so it divides nothing. It differs from a sum in that
    /// two finite values give a finite one: only rounding could take them beyond the largest.
    pub is_weighted: bool,
}

impl Reduction {
    /// One without weights.
    pub const fn new(dtype: DType, op: Op, ranks: u32) -> Self {
        Self {
            dtype,
            op,
            ranks,
            is_weighted: false,
        }
    }

    /// The same with weights. A type that accumulates in a wider one has room for the rounding, so
    /// its average is a sum.
    pub const fn weighted(self) -> Self {
        Self {
            op: if self.dtype.bytes() < 4 {
                Op::Sum
            } else {
                self.op
            },
            is_weighted: true,
            ..self
        }
    }

    /// What finishing divides by.
    pub const fn divisor(self) -> u32 {
        match self.op {
            Op::Avg if !self.is_weighted => self.ranks,
            _ => 1,
        }
    }

    /// The size of one partial result. Partial results are arrays in element order, laid out
    /// alike by every engine:
    ///
    /// - f32 for the floats of 8 and 16 bits;
    /// - for an integer average, the exact sum with the element's signedness: 32 bits for 8- and
    ///   16-bit elements, else twice the element's width;
    /// - otherwise the element type.
    pub const fn partial_bytes(self) -> u64 {
        let bytes = self.dtype.bytes();
        match (self.dtype.is_float(), self.op) {
            (true, _) | (false, Op::Avg) if bytes < 4 => 4,
            (false, Op::Avg) => 2 * bytes,
            _ => bytes,
        }
    }

    /// The size of a partial result if `partial`, else of an element.
    pub const fn value_bytes(self, partial: bool) -> u64 {
        if partial {
            self.partial_bytes()
        } else {
            self.dtype.bytes()
        }
    }

    /// Whether a partial result can be too large for its type, though the result is not. No sum of
    /// f16 or of 8-bit floats is too large for f32.
    ///
    /// An array of such partial results has two *planes* of one layout. The first has the sums,
    /// rounded to their type. Where one of those is not finite, and only there, the second has that
    /// sum divided by [2 to the `scale`](scale). Ordinary data never touches the second plane.
    pub const fn has_scaled_plane(self) -> bool {
        matches!(self.op, Op::Avg)
            && !self.is_weighted
            && matches!(self.dtype, DType::Bf16 | DType::F32 | DType::F64)
    }

    /// Where the scaled plane starts, after `bytes` of partial results: at the next whole unit.
    pub const fn scaled_offset_bytes(self, bytes: u64) -> u64 {
        bytes.next_multiple_of(Kernel::UNIT_BYTES / self.dtype.bytes() * self.partial_bytes())
    }

    /// The memory that `bytes` of partial results take, with their scaled plane if they have one.
    pub const fn room_bytes(self, bytes: u64) -> u64 {
        match self.has_scaled_plane() {
            true => 2 * self.scaled_offset_bytes(bytes),
            false => bytes,
        }
    }
}

/// The power of two that brings a sum which overflows a float of `bytes` back into its range. It
/// leaves room for 2^63 squares, and keeps normal all that is not negligible beside such a sum.
pub const fn scale(bytes: u64) -> u32 {
    if bytes == 8 { 1088 } else { 192 }
}

/// How many of `count` values, at least two, go to the left of the tree's root: the largest
/// power of two below `count`.
pub const fn tree_split(count: usize) -> usize {
    1 << (count - 1).ilog2()
}

/// One device kernel: a fold of a few operands in tree order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The arithmetic.
    pub reduction: Reduction,
    /// How many operands it folds, from 1 to [`Kernel::MAX_INPUTS`].
    pub inputs: u8,
    /// Bit `i` is set when operand `i` holds partial results, not elements. Those have both their
    /// [planes](Reduction::has_scaled_plane) in one binding.
    pub partial_inputs: u8,
    /// Whether it writes elements (divided, rounded, NaN made canonical), not partial results.
    pub finish: bool,
    /// The operand that is read from the output binding and has no binding of its own. It has
    /// the output's layout.
    pub in_place: Option<u8>,
}

impl Kernel {
    /// The widest fold of one kernel, whatever a device could bind.
    pub const MAX_INPUTS: u8 = 8;
    /// A kernel works on whole units of this many bytes of elements.
    pub const UNIT_BYTES: u64 = 16;
}
