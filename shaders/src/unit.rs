//! The generated WGSL functions that fold one unit.

use allfold_plan::{DType, Kernel, tree_split};

use crate::arithmetic::Arithmetic;
use crate::layout::{is_partial, parts};

/// `fold_unit`, which folds a unit with the functions of `arithmetic`.
pub(crate) fn fold_unit(kernel: &Kernel, arithmetic: &Arithmetic) -> String {
    let (loads, stores) = (loads(kernel, arithmetic), stores(kernel, arithmetic));
    format!("fn fold_unit(unit: u32) {{\n{loads}{stores}}}\n")
}

/// `try_unit`, which folds a unit with `native` f32 arithmetic. If a value is too small for that,
/// it writes nothing and returns 1.
pub(crate) fn try_unit(kernel: &Kernel, native: &Arithmetic) -> String {
    let sizes: Vec<_> = (0..kernel.inputs)
        .filter(|&operand| may_be_tiny(kernel, operand))
        .flat_map(|operand| (0..parts(kernel)).map(move |part| value(operand, part)))
        .map(|value| format!("f32_size({value})"))
        .collect();
    format!(
        "fn try_unit(unit: u32) -> u32 {{\n{}    let tiny = f32_any_tiny({});\n    \
         if !tiny {{\n{}    }}\n    return u32(tiny);\n}}\n",
        loads(kernel, native),
        tree("min", &sizes),
        stores(kernel, native),
    )
}

/// No f16 element is tiny by the measure of f32.
pub(crate) fn may_be_tiny(kernel: &Kernel, operand: u8) -> bool {
    kernel.reduction.dtype != DType::F16 || is_partial(kernel, operand)
}

/// The name of one part of one operand.
fn value(operand: u8, part: u32) -> String {
    format!("x{operand}_{part}")
}

fn partial_index(kernel: &Kernel, part: u32) -> String {
    format!("{}u * unit + {part}u", parts(kernel))
}

/// Statements that give every [`value`], in the layout of partial results.
fn loads(kernel: &Kernel, arithmetic: &Arithmetic) -> String {
    let words = (4 / parts(kernel)) as usize;
    let mut text = String::new();
    for operand in 0..kernel.inputs {
        let array = if kernel.in_place == Some(operand) {
            String::from("output")
        } else {
            format!("input{operand}")
        };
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
            text += &format!("    let {} = {load};\n", value(operand, part));
        }
    }
    text
}

/// Statements that fold the values and write the output.
fn stores(kernel: &Kernel, arithmetic: &Arithmetic) -> String {
    let total = |part| {
        let leaves: Vec<_> = (0..kernel.inputs)
            .map(|operand| value(operand, part))
            .collect();
        tree(arithmetic.combine, &leaves)
    };
    if kernel.finish {
        let finished = |part| apply(arithmetic.finish, apply(arithmetic.divide, total(part)));
        let pieces: Vec<_> = (0..parts(kernel)).map(finished).collect();
        format!("    output[unit] = stored(vec4u({}));\n", pieces.join(", "))
    } else {
        let store = |part| {
            format!(
                "    output[{}] = stored({});\n",
                partial_index(kernel, part),
                total(part)
            )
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
