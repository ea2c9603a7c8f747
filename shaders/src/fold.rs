//! Assembles the source of one fold kernel.
//!
//! An invocation folds one unit: one vector of elements, or the one, two or four vectors that hold
//! their partial results. Each of those vectors is a *part*, and goes through the tree by itself.

use allfold_plan::{DType, Kernel, MAX_RANKS, Op, Reduction, tree_split};

use crate::arithmetic::Arithmetic;

const WORKGROUP_UNITS: u32 = 128;

/// The WGSL of `kernel`.
///
/// Binding 0 is the output. The operands follow from binding 1, read-only, except that the
/// in-place operand has none. Every binding is exactly as many units long as the output.
///
/// # Panics
///
/// If `kernel` breaks a rule that its type documents.
pub fn fold_source(kernel: &Kernel) -> String {
    check(kernel);
    let arithmetic = Arithmetic::of(kernel.reduction);
    let mut sections = vec![constants(kernel), bindings(kernel)];
    sections.extend(arithmetic.includes.iter().map(|&text| text.to_owned()));
    sections.push(fold_part(kernel, &arithmetic));
    sections.push(fold_unit(kernel, &arithmetic));
    sections.push(include_str!("../wgsl/fold.wgsl").to_owned());
    sections.join("\n")
}

/// How many workgroups to dispatch, along x alone, to fold `units` units.
pub fn fold_workgroups(_kernel: &Kernel, units: u32) -> u32 {
    units.div_ceil(WORKGROUP_UNITS)
}

fn check(kernel: &Kernel) {
    let sizes_fit = (1..=Kernel::MAX_INPUTS).contains(&kernel.inputs)
        && (1..=MAX_RANKS).contains(&kernel.reduction.ranks);
    let in_place_fits = kernel.in_place.is_none_or(|operand| {
        operand < kernel.inputs && operand_vectors(kernel, operand) == output_vectors(kernel)
    });
    assert!(sizes_fit && in_place_fits, "malformed kernel: {kernel:?}");
}

fn parts(reduction: Reduction) -> u64 {
    reduction.partial_bytes() / reduction.dtype.bytes()
}

pub(crate) fn is_partial(kernel: &Kernel, operand: u8) -> bool {
    kernel.partial_inputs >> operand & 1 == 1
}

/// How many vectors a unit of the operand takes.
fn operand_vectors(kernel: &Kernel, operand: u8) -> u64 {
    if is_partial(kernel, operand) {
        parts(kernel.reduction)
    } else {
        1
    }
}

fn output_vectors(kernel: &Kernel) -> u64 {
    if kernel.finish {
        1
    } else {
        parts(kernel.reduction)
    }
}

/// What the includes may refer to. `DIVISOR_BITS` is the base-2 logarithm of `RANKS`, rounded up.
fn constants(kernel: &Kernel) -> String {
    let Reduction { dtype, op, ranks } = kernel.reduction;
    // Kernels that do not divide get one source for all group sizes, which drivers' caches share.
    let ranks = if op == Op::Avg && kernel.finish {
        ranks
    } else {
        1
    };
    format!(
        "const WORKGROUP_UNITS = {WORKGROUP_UNITS}u;\n\
         const OUTPUT_VECTORS = {}u;\n\
         const ELEMENT_BITS = {}u;\n\
         const SIGNED = {};\n\
         const RANKS = {ranks}u;\n\
         const DIVISOR_BITS = {}u;\n",
        output_vectors(kernel),
        8 * dtype.bytes(),
        dtype.is_signed_integer(),
        ranks.next_power_of_two().ilog2(),
    )
}

fn bindings(kernel: &Kernel) -> String {
    let mut text =
        String::from("@group(0) @binding(0) var<storage, read_write> output: array<vec4u>;\n");
    let bound = (0..kernel.inputs).filter(|&operand| kernel.in_place != Some(operand));
    for (binding, operand) in (1..).zip(bound) {
        text += &format!(
            "@group(0) @binding({binding}) var<storage, read> input{operand}: array<vec4u>;\n"
        );
    }
    text
}

/// The expression that folds `leaves` in tree order.
fn tree(combine: &str, leaves: &[String]) -> String {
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

/// The function from one part of each operand to one part of the result, divided if need be.
fn fold_part(kernel: &Kernel, arithmetic: &Arithmetic) -> String {
    let Reduction { dtype, op, .. } = kernel.reduction;
    let leaves: Vec<_> = (0..kernel.inputs)
        .map(|operand| format!("x{operand}"))
        .collect();
    let divide = arithmetic.divide.filter(|_| kernel.finish);
    let sums_f32 =
        matches!(dtype, DType::F16 | DType::Bf16 | DType::F32) && matches!(op, Op::Sum | Op::Avg);
    let body = if sums_f32 && kernel.inputs > 1 {
        native_sum(kernel, arithmetic.combine, divide, &leaves)
    } else {
        format!(
            "    return {};\n",
            apply(divide, tree(arithmetic.combine, &leaves))
        )
    };
    format!(
        "fn fold_part({}: vec4u) -> vec4u {{\n{body}}}\n",
        leaves.join(": vec4u, ")
    )
}

/// An f32 sum by native additions, done again exactly in the rare case that an operand is tiny.
fn native_sum(kernel: &Kernel, add: &str, divide: Option<&str>, leaves: &[String]) -> String {
    let mut native = tree("f32_add_native", leaves);
    let mut exact = tree(add, leaves);
    let mut result = String::from("result");
    if divide.is_some() && kernel.reduction.ranks.is_power_of_two() {
        native = apply(Some("f32_divide_native"), native);
        exact = apply(divide, exact);
    } else {
        result = apply(divide, result);
    }

    // No f16 is tiny by the measure of f32.
    let sizes: Vec<_> = (0..kernel.inputs)
        .filter(|&operand| kernel.reduction.dtype != DType::F16 || is_partial(kernel, operand))
        .map(|operand| format!("f32_size(x{operand})"))
        .collect();
    let mut body = format!("    var result = {native};\n");
    if !sizes.is_empty() {
        let least = tree("min", &sizes);
        body += &format!("    if f32_any_tiny({least}) {{\n        result = {exact};\n    }}\n");
    }
    body + &format!("    return {result};\n")
}

/// The function that loads a unit of each operand, folds its parts and stores the result.
fn fold_unit(kernel: &Kernel, arithmetic: &Arithmetic) -> String {
    let swizzles: &[&str] = match parts(kernel.reduction) {
        1 => &["xyzw"],
        2 => &["xy", "zw"],
        _ => &["x", "y", "z", "w"],
    };
    let index = |part: usize| format!("{}u * unit + {part}u", swizzles.len());

    let mut body = String::new();
    let mut arguments = vec![Vec::new(); swizzles.len()];
    for operand in 0..kernel.inputs {
        let array = match kernel.in_place {
            Some(in_place) if in_place == operand => String::from("output"),
            _ => format!("input{operand}"),
        };
        let partial = is_partial(kernel, operand);
        if !partial {
            body += &format!("    let elements{operand} = {array}[unit];\n");
        }
        for (part, swizzle) in swizzles.iter().enumerate() {
            arguments[part].push(if partial {
                format!("{array}[{}]", index(part))
            } else {
                apply(arithmetic.widen, format!("elements{operand}.{swizzle}"))
            });
        }
    }
    for (part, arguments) in arguments.iter().enumerate() {
        body += &format!(
            "    let part{part} = fold_part({});\n",
            arguments.join(", ")
        );
    }

    if kernel.finish {
        let pieces: Vec<_> = (0..swizzles.len())
            .map(|part| apply(arithmetic.finish, format!("part{part}")))
            .collect();
        body += &format!("    output[unit] = vec4u({});\n", pieces.join(", "));
    } else {
        for part in 0..swizzles.len() {
            body += &format!("    output[{}] = part{part};\n", index(part));
        }
    }
    format!("fn fold_unit(unit: u32) {{\n{body}}}\n")
}
