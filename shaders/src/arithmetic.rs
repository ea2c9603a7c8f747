//! Which WGSL files and functions carry out each reduction.

use allfold_plan::{DType, Op, Reduction};

macro_rules! wgsl {
    ($($name:literal),+) => {
        &[$(include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/wgsl/", $name, ".wgsl"))),+]
    };
}
pub(crate) use wgsl;

/// The WGSL for one reduction. Its functions work on a `vec4u` that holds 16 bytes of partial
/// results, laid out as in memory.
pub(crate) struct Arithmetic {
    /// The files that define the functions.
    pub(crate) includes: Vec<&'static str>,
    /// Turns elements into one vector of partial results, where the two differ.
    pub(crate) widen: Option<&'static str>,
    /// Multiplies an operand by its weight.
    pub(crate) weigh: Option<&'static str>,
    /// The operation.
    pub(crate) combine: &'static str,
    /// Divides a float sum by the number of ranks.
    pub(crate) divide: Option<&'static str>,
    /// Turns one vector of partial results into elements, where that takes any work.
    pub(crate) finish: Option<&'static str>,
}

impl Arithmetic {
    pub(crate) fn of(reduction: Reduction) -> Self {
        let Reduction { dtype, op, .. } = reduction;
        let mut plain = Self::unweighted(dtype, op);
        if !reduction.is_weighted {
            return plain;
        }
        let (includes, weigh, saturating_add): (&[_], _, _) = match dtype {
            DType::F64 => (
                wgsl!("float/f64_prod"),
                "f64_multiply",
                "f64_add_saturating",
            ),
            _ => (
                wgsl!("float/f32_prod"),
                "f32_multiply",
                "f32_add_saturating",
            ),
        };
        plain.includes.extend(includes);
        Self {
            weigh: Some(weigh),
            combine: if op == Op::Avg {
                saturating_add
            } else {
                plain.combine
            },
            divide: None,
            ..plain
        }
    }

    fn unweighted(dtype: DType, op: Op) -> Self {
        assert!(op.accepts(dtype), "{op} is not defined on {dtype}");
        match (dtype, op) {
            (DType::F16, _) => {
                Self::f32(op).converting(wgsl!("float/f16"), "f16_widen", "f16_narrow")
            }
            (DType::Bf16, _) => {
                Self::f32(op).converting(wgsl!("float/bf16"), "bf16_widen", "bf16_narrow")
            }
            (DType::F8E4M3 | DType::F8E5M2, _) => {
                Self::f32(op).converting(wgsl!("float/f8"), "f8_widen", "f8_narrow")
            }
            (DType::F32, _) => Self::f32(op),
            (DType::F64, _) => Self::f64(op),
            (_, Op::And) => Self::plain(wgsl!("integer/bitwise"), "bitwise_and"),
            (_, Op::Or) => Self::plain(wgsl!("integer/bitwise"), "bitwise_or"),
            (_, Op::Xor) => Self::plain(wgsl!("integer/bitwise"), "bitwise_xor"),
            (_, Op::Avg) => Self::integer_average(dtype),
            (DType::I64 | DType::U64, _) => Self::int64(op),
            _ => Self::packed(op),
        }
    }

    /// The cheaper functions for sums in f32, which are exact while no operand is tiny.
    pub(crate) fn native(reduction: Reduction) -> Option<Self> {
        let exact = Self::of(reduction);
        let divide = match exact.divide {
            Some(_) if reduction.ranks.is_power_of_two() => Some("f32_divide_native"),
            divide => divide,
        };
        let in_f32 = reduction.dtype.is_float() && reduction.dtype != DType::F64;
        // Beside the exact products of weights, exact sums cost little.
        let sums = matches!(reduction.op, Op::Sum | Op::Avg) && !reduction.is_weighted;
        (in_f32 && sums).then_some(Self {
            combine: "f32_add_native",
            divide,
            ..exact
        })
    }

    /// The files that define `Unbounded`, for a reduction that has a scaled plane.
    pub(crate) fn unbounded_includes(reduction: Reduction) -> &'static [&'static str] {
        match reduction.dtype {
            DType::F64 => wgsl!("float/f64_avg", "float/unbounded"),
            _ => wgsl!("float/f32_avg", "float/unbounded"),
        }
    }

    fn plain(includes: &[&'static str], combine: &'static str) -> Self {
        Self {
            includes: includes.to_vec(),
            widen: None,
            weigh: None,
            combine,
            divide: None,
            finish: None,
        }
    }

    fn converting(
        mut self,
        includes: &[&'static str],
        widen: &'static str,
        finish: &'static str,
    ) -> Self {
        self.includes.extend(includes);
        Self {
            widen: Some(widen),
            finish: Some(finish),
            ..self
        }
    }

    fn f32(op: Op) -> Self {
        let plain = match op {
            Op::Min => Self::plain(wgsl!("float/f32"), "f32_min"),
            Op::Max => Self::plain(wgsl!("float/f32"), "f32_max"),
            Op::Prod => Self::plain(wgsl!("float/f32", "float/f32_prod"), "f32_multiply"),
            _ => Self::plain(wgsl!("float/f32", "float/f32_sum"), "f32_add"),
        };
        Self {
            divide: (op == Op::Avg).then_some("f32_divide"),
            finish: Some("f32_canonical"),
            ..plain
        }
    }

    fn f64(op: Op) -> Self {
        let plain = match op {
            Op::Min => Self::plain(wgsl!("u64", "float/f64"), "f64_min"),
            Op::Max => Self::plain(wgsl!("u64", "float/f64"), "f64_max"),
            Op::Prod => Self::plain(wgsl!("u64", "float/f64", "float/f64_prod"), "f64_multiply"),
            _ => Self::plain(wgsl!("u64", "float/f64", "float/f64_sum"), "f64_add"),
        };
        Self {
            divide: (op == Op::Avg).then_some("f64_divide"),
            finish: Some("f64_canonical"),
            ..plain
        }
    }

    fn packed(op: Op) -> Self {
        let combine = match op {
            Op::Min => "packed_min",
            Op::Max => "packed_max",
            Op::Prod => "packed_multiply",
            _ => "packed_add",
        };
        Self::plain(wgsl!("integer/packed"), combine)
    }

    fn int64(op: Op) -> Self {
        let combine = match op {
            Op::Min => "int64_min",
            Op::Max => "int64_max",
            Op::Prod => "int64_multiply",
            _ => "int64_add",
        };
        Self::plain(wgsl!("u64", "integer/int64"), combine)
    }

    fn integer_average(dtype: DType) -> Self {
        let narrow: &[_] = wgsl!("integer/avg_narrow");
        let wide: &[_] = wgsl!("u64", "integer/int64", "integer/avg_wide");
        let (includes, widen, combine, finish) = match dtype.bytes() {
            1 => (narrow, "int8_widen", "sum32_add", "int8_average"),
            2 => (narrow, "int16_widen", "sum32_add", "int16_average"),
            4 => (wide, "int32_widen", "int64_add", "int32_average"),
            _ => (wide, "int64_widen", "sum128_add", "int64_average"),
        };
        Self::plain(&[], combine).converting(includes, widen, finish)
    }
}
