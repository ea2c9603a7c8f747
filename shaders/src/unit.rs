//! The generated WGSL functions that fold one unit.

use allfold_plan::{DType, Kernel, tree_split};

use crate::arithmetic::Arithmetic;
use crate::layout::{is_partial, parts};

/// `fold_unit`, which folds a unit with the functions of `arithmetic`.
pub(crate) fn fold_unit(kernel: &Kernel, arithmetic: &Arithmetic) -> String {
    let (loads, totals) = (
        loads(kernel, arithmetic),
        totals(kernel, arithmetic.combine, value),
    );
    let stores = stores(kernel, arithmetic.divide, arithmetic.finish);
    format!("fn fold_unit(unit: u32) {{\n{loads}{totals}{stores}}}\n")
}

/// `try_unit`, which folds a unit the cheap way. It writes nothing and returns 1 if a value is too
/// small for arithmetic that `is_native`, or if an average's sum is not finite.
pub(crate) fn try_unit(kernel: &Kernel, arithmetic: &Arithmetic, is_native: bool) -> String {
    let (mut doubts, mut finish) = (Vec::new(), arithmetic.finish);
    if is_native {
        let sizes: Vec<_> = (0..kernel.inputs)
            .filter(|&operand| may_be_tiny(kernel, operand))
            .flat_map(|operand| (0..parts(kernel)).map(move |part| value(operand, part)))
            .map(|value| format!("f32_size({value})"))
            .collect();
        doubts.push(format!("f32_any_tiny({})", tree("min", &sizes)));
    }
    if kernel.reduction.has_scaled_plane() {
        doubts.extend((0..parts(kernel)).map(|part| format!("!all_finite(total{part})")));
        // That test takes the place of making NaNs canonical.
        finish = (kernel.reduction.dtype == DType::Bf16).then_some("bf16_round");
    }
    format!(
        "fn try_unit(unit: u32) -> u32 {{\n{}{}    let is_hard = {};\n    \
         if !is_hard {{\n{}    }}\n    return u32(is_hard);\n}}\n",
        loads(kernel, arithmetic),
        totals(kernel, arithmetic.combine, value),
        doubts.join(" | "),
        stores(kernel, arithmetic.divide, finish),
    )
}

/// `fold_unit` for an average with a scaled plane, which is exact for all values.
pub(crate) fn unbounded_unit(kernel: &Kernel, exact: &Arithmetic) -> String {
    let scaled = |array: &str, part| {
        let index = partial_index(kernel, part);
        format!("{array}[arrayLength(&{array}) / 2u + {index}]")
    };
    let leaf = |operand, part| match (value(operand, part), is_partial(kernel, operand)) {
        (value, false) => format!("unbounded_element({value})"),
        (value, true) => {
            let scaled = scaled(&array(kernel, operand), part);
            format!("unbounded_partial({value}, loaded({scaled}))")
        }
    };
    let mut body = loads(kernel, exact) + &totals(kernel, "unbounded_add", leaf);
    if kernel.finish {
        body += &stores(kernel, Some("unbounded_divide"), exact.finish);
    } else {
        for part in 0..parts(kernel) {
            body += &format!(
                "    output[{}] = stored(unbounded_round(total{part}));\n    \
                 {} = stored(total{part}.bits);\n",
                partial_index(kernel, part),
                scaled("output", part),
            );
        }
    }
    format!("fn fold_unit(unit: u32) {{\n{body}}}\n")
}

/// No f16 and no 8-bit float is tiny by the measure of f32.
pub(crate) fn may_be_tiny(kernel: &Kernel, operand: u8) -> bool {
    let dtype = kernel.reduction.dtype;
    (dtype != DType::F16 && dtype.float8().is_none()) || is_partial(kernel, operand)
}

/// The name of one part of one operand.
fn value(operand: u8, part: u32) -> String {
    format!("x{operand}_{part}")
}

/// The name of the binding that holds an operand.
fn array(kernel: &Kernel, operand: u8) -> String {
    match kernel.in_place == Some(operand) {
        true => String::from("output"),
        false => format!("input{operand}"),
    }
}

fn partial_index(kernel: &Kernel, part: u32) -> String {
    format!("{}u * unit + {part}u", parts(kernel))
}

/// Statements that give every [`value`], in the layout of partial results.
fn loads(kernel: &Kernel, arithmetic: &Arithmetic) -> String {
    let words = (4 / parts(kernel)) as usize;
    let mut text = String::new();
    for operand in 0..kernel.inputs {
        let array = array(kernel, operand);
        let partial = is_partial(kernel, operand);
        if !partial {
            text += &format!("    let elements{operand} = loaded({array}[unit]);\n");
        }
        for part in 0..parts(kernel) {
            let load = if partial {
                format!("loaded({array}[{}])", partial_index(kernel, part))
            } else {
                let swizzle = &"xyzw"[part as usize * words..][..words];
                apply(arithmetic.widen, format!("elements{operand}.{swizzle}"))
            };
            let weighted = |weigh| format!("{weigh}({load}, weights[{operand}])");
            let load = arithmetic.weigh.map(weighted).unwrap_or(load);
            text += &format!("    let {} = {load};\n", value(operand, part));
        }
    }
    text
}

/// Statements that give the fold of each part, as `total0` and so on.
fn totals(kernel: &Kernel, combine: &str, leaf: impl Fn(u8, u32) -> String) -> String {
    let total = |part| {
        let leaves = Vec::from_iter((0..kernel.inputs).map(|operand| leaf(operand, part)));
        format!("    let total{part} = {};\n", tree(combine, &leaves))
    };
    (0..parts(kernel)).map(total).collect()
}

/// Statements that write the [`totals`]. A kernel that finishes applies the two functions.
fn stores(kernel: &Kernel, divide: Option<&str>, finish: Option<&str>) -> String {
    if kernel.finish {
        let finished = |part| apply(finish, apply(divide, format!("total{part}")));
        let pieces: Vec<_> = (0..parts(kernel)).map(finished).collect();
        format!("    output[unit] = stored(vec4u({}));\n", pieces.join(", "))
    } else {
        let store = |part| {
            let index = partial_index(kernel, part);
            format!("    output[{index}] = stored(total{part});\n")
        };
        (0..parts(kernel)).map(store).collect()
    }
}

/// The expression that folds `leaves` in tree order.
pub(crate) fn tree(combine: &str, leaves: &[String]) -> String {
    if let [leaf] = leaves {
        return leaf.clone();
    }
    let (left, right) = leaves.split_at(tree_split(leaves.len()));
    format!(
        "{combine}({}, {})",
        tree(combine, left),
        tree(combine, right)
    )
}

fn apply(function: Option<&str>, argument: String) -> String {
    match function {
        Some(function) => format!("{function}({argument})"),
        None => argument,
    }
}
