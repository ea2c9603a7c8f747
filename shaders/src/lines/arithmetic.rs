//! The WGSL of a kernel's statistic: `leaf`, `join` and `watch_partial` in exact arithmetic, and
//! the same with `quick_` before them in the cheapest.

use allfold_plan::{DType, Exponential, LineFold, LineKernel, Statistic};

use super::names;
use crate::arithmetic::wgsl;

/// The expression for a partial result with these values.
pub(super) fn partial(values: impl Iterator<Item = String>) -> String {
    let all = values.chain(std::iter::repeat("Value()".to_owned()));
    format!("Partial({})", Vec::from_iter(all.take(6)).join(", "))
}

pub(super) fn source(kernel: &LineKernel) -> String {
    let fold = kernel.fold;
    let (order, bytes) = (fold.key_order(), fold.value.bytes());
    let constants = format!(
        "const RANKS = 1u;\n\
         const DIVISOR_BITS = 0u;\n\
         const SIGNED = false;\n\
         const VALUE_BYTES = {bytes}u;\n\
         const SIGN = {};\n\
         const KEY_FLIP = {}u;\n\
         const KEY_NEGATIVE_FLIP = {}u;\n\
         const KEY_INFINITY = {}u;\n",
        literal(fold.value, -0.0),
        order.flip >> 32,
        order.negative_flip >> 32,
        order.infinity >> 32,
    );
    let values: &[_] = match bytes {
        4 => wgsl!("u64", "lines/narrow"),
        _ => wgsl!("u64", "float/f64", "lines/wide"),
    };
    let operations: &[_] = match fold.value {
        DType::F32 => wgsl!("float/f32", "float/f32_sum", "float/f32_prod"),
        DType::F64 => wgsl!("float/f64_sum", "float/f64_prod"),
        DType::I32 | DType::U32 => &[],
        _ => wgsl!("integer/int64"),
    };
    let statistic = statistic(fold);
    let mut sections = vec![constants, values.concat(), operations.concat()];
    sections.push("fn watch(x: Value, kind: u32) {}\n".to_owned());
    sections.push(add_and_multiply(fold.value, false));
    if fold.statistic == Statistic::LogSumExp {
        sections.push(exponential_constants(fold.value));
    }
    if kernel.block.is_some() {
        let quick = add_and_multiply(fold.value, true) + &statistic;
        let mut renamed = names::declared(&quick);
        renamed.extend((fold.value == DType::F32).then_some("watch"));
        sections.push(names::prefixed(&quick, "quick_", &renamed));
    }
    sections.push(statistic);
    sections.join("\n")
}

fn add_and_multiply(value: DType, is_quick: bool) -> String {
    let [add, multiply] = match value {
        DType::F32 if is_quick => ["+", "*"].map(|sign| {
            format!("bitcast<u32>(bitcast<f32>(a) {sign} bitcast<f32>(b)) ^ opaque_zero")
        }),
        DType::F32 => ["add", "multiply"].map(|name| format!("f32_{name}(vec4(a), vec4(b)).x")),
        DType::F64 => ["add", "multiply"].map(|name| format!("f64_{name}_one(a, b)")),
        DType::I32 | DType::U32 => ["a + b", "a * b"].map(String::from),
        _ => ["u64_add(a, b)", "int64_multiply_one(a, b)"].map(String::from),
    };
    format!(
        "fn add(a: Value, b: Value) -> Value {{ return {add}; }}\n\
         fn multiply(a: Value, b: Value) -> Value {{ return {multiply}; }}\n"
    )
}

fn statistic(fold: LineFold) -> String {
    let [plain, keys, moments, logsumexp] = *wgsl!(
        "lines/statistics/plain",
        "lines/statistics/keys",
        "lines/statistics/moments",
        "lines/statistics/logsumexp"
    );
    let (file, leaf, join, watch) = match fold.statistic {
        Statistic::Sum => (plain, "sum", "sum", Some("sum")),
        Statistic::Prod => (plain, "sum", "prod", None),
        Statistic::Squares => (plain, "squares", "sum", Some("sum")),
        Statistic::ExactSum => (keys, "exact_sum", "exact_sum", None),
        Statistic::Min => (keys, "min", "least", None),
        Statistic::Max => (keys, "max", "least", None),
        Statistic::ArgMin => (keys, "argmin", "first_least", None),
        Statistic::ArgMax => (keys, "argmax", "first_least", None),
        Statistic::Moments => (moments, "moments", "moments", Some("moments")),
        Statistic::Summary => (moments, "summary", "summary", Some("summary")),
        Statistic::LogSumExp => (logsumexp, "logsumexp", "logsumexp", None),
        other => unreachable!("only the host has {other:?}"),
    };
    let watch = watch.map_or(String::new(), |name| format!("{name}_watch(x);"));
    let series = match fold.statistic {
        Statistic::LogSumExp => series(fold.value),
        _ => String::new(),
    };
    format!(
        "{file}{series}\n\
         fn leaf(x: Value, position: U64) -> Partial {{ return {leaf}_leaf(x, position); }}\n\
         fn join(a: Partial, b: Partial, shares: vec4u) -> Partial {{ return {join}_join(a, b, shares); }}\n\
         fn watch_partial(x: Partial) {{ {watch} }}\n"
    )
}

/// The bits of the float of that size which is nearest to `number`.
fn literal(value: DType, number: f64) -> String {
    match (value.bytes(), number.to_bits()) {
        (4, _) => format!("{:#x}u", (number as f32).to_bits()),
        (_, bits) => format!("U64({:#x}u, {:#x}u)", bits as u32, bits >> 32),
    }
}

fn exponential_constants(value: DType) -> String {
    let exponential = Exponential::of(value.bytes());
    let constants = [
        ("ONE", 1.0),
        ("LOG2_E", std::f64::consts::LOG2_E),
        ("LIMIT", exponential.limit),
        ("ROUNDER", exponential.rounder),
        ("MINUS_LN_2_HIGH", exponential.minus_ln_2[0]),
        ("MINUS_LN_2_LOW", exponential.minus_ln_2[1]),
    ];
    let declaration = |(name, number)| format!("const {name} = {};\n", literal(value, number));
    constants.map(declaration).concat()
}

/// Horner's rule. In f64 it is a loop, whose long arithmetic is then compiled once.
fn series(value: DType) -> String {
    let degree = Exponential::of(value.bytes()).degree as usize;
    let coefficient = |power: usize| literal(value, Exponential::COEFFICIENTS[power]);
    let steps: String = match value {
        DType::F32 => ((0..degree).rev())
            .map(|power| format!("    sum = add(multiply(sum, x), {});\n", coefficient(power)))
            .collect(),
        _ => {
            let choice = (1..degree).fold(coefficient(0), |others, power| {
                format!("select({others}, {}, power == {power})", coefficient(power))
            });
            format!(
                "    for (var power = {degree} - 1; power >= 0; power--) {{\n        \
                 sum = add(multiply(sum, x), {choice});\n    }}\n"
            )
        }
    };
    let highest = coefficient(degree);
    format!(
        "fn series(x: Value) -> Value {{\n    var sum = {highest};\n{steps}    return sum;\n}}\n"
    )
}
