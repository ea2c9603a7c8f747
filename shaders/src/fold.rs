//! Assembles the source of one fold kernel.

use allfold_plan::{DType, Float8, Kernel, MAX_RANKS, Op, Reduction, scale};

use crate::Words;
use crate::arithmetic::Arithmetic;
use crate::layout::{operand_vectors, output_vectors, parts};
use crate::unit::{fold_unit, may_be_tiny, try_unit, unbounded_unit};

const WORKGROUP_SIZE: u32 = 128;

/// The WGSL of `kernel`.
///
/// Binding 0 is the output. The operands follow from binding 1, read-only, except that the
/// in-place operand has none. Every binding is exactly as many units long as the output, in
/// each of its planes. A kernel with weights has their [`weight_vectors`] last, as a uniform.
///
/// # Panics
///
/// If `kernel` breaks a rule that its type documents.
pub fn fold_source(kernel: &Kernel, words: Words) -> String {
    check(kernel);
    let exact = Arithmetic::of(kernel.reduction);
    let mut sections = vec![constants(kernel), words.source().into(), bindings(kernel)];
    sections.extend(kernel.reduction.dtype.float8().map(float8_constants));
    sections.extend(exact.includes.iter().map(|&text| text.to_owned()));

    let any_tiny = (0..kernel.inputs).any(|operand| may_be_tiny(kernel, operand));
    let redo = include_str!("../wgsl/float/redo.wgsl").to_owned();
    match Arithmetic::native(kernel.reduction).filter(|_| kernel.inputs > 1) {
        native if kernel.reduction.has_scaled_plane() => {
            let includes = Arithmetic::unbounded_includes(kernel.reduction);
            sections.extend(includes.iter().map(|&text| text.to_owned()));
            sections.extend([
                try_unit(kernel, native.as_ref().unwrap_or(&exact), native.is_some()),
                unbounded_unit(kernel, &exact),
                redo,
                fold_units(kernel, true),
            ]);
        }
        Some(native) if any_tiny => sections.extend([
            try_unit(kernel, &native, true),
            fold_unit(kernel, &exact),
            redo,
            fold_units(kernel, true),
        ]),
        native => sections.extend([
            fold_unit(kernel, &native.unwrap_or(exact)),
            fold_units(kernel, false),
        ]),
    }
    sections.push(include_str!("../wgsl/fold.wgsl").to_owned());
    sections.join("\n")
}

/// The uniform of a kernel that has a weight for each operand: a vector full of each.
pub fn weight_vectors(kernel: &Kernel, weights: &[f64]) -> [[u32; 4]; Kernel::MAX_INPUTS as usize] {
    let mut vectors = [[0; 4]; _];
    for (vector, &weight) in vectors.iter_mut().zip(weights) {
        let [low, high] = match kernel.reduction.dtype {
            DType::F64 => [0, 32].map(|shift| (weight.to_bits() >> shift) as u32),
            _ => [(weight as f32).to_bits(); 2],
        };
        *vector = [low, high, low, high];
    }
    vectors
}

/// How many workgroups to dispatch, along x alone, to fold `units` units.
pub fn fold_workgroups(kernel: &Kernel, units: u32) -> u32 {
    units.div_ceil(WORKGROUP_SIZE * invocation_units(kernel))
}

/// How many units one invocation folds.
///
/// On lavapipe, starting an invocation costs a third as much as a sum of two vectors, so light
/// kernels spread that over several units. They are unrolled, as a loop there loses the gain;
/// heavy kernels would gain little and take much longer to compile.
fn invocation_units(kernel: &Kernel) -> u32 {
    const UNROLLED_VECTORS: u32 = 16;
    let Reduction { dtype, op, .. } = kernel.reduction;
    let light = match op {
        _ if kernel.reduction.is_weighted => false,
        Op::Sum => dtype != DType::F64,
        Op::Avg => dtype != DType::F64 && dtype.is_float(),
        _ => false,
    };
    let vectors = u32::from(kernel.inputs.max(2)) * parts(kernel);
    if light {
        (UNROLLED_VECTORS / vectors).max(1)
    } else {
        1
    }
}

fn check(kernel: &Kernel) {
    let sizes_fit = (1..=Kernel::MAX_INPUTS).contains(&kernel.inputs)
        && (1..=MAX_RANKS).contains(&kernel.reduction.ranks);
    let in_place_fits = kernel.in_place.is_none_or(|operand| {
        operand < kernel.inputs && operand_vectors(kernel, operand) == output_vectors(kernel)
    });
    assert!(sizes_fit && in_place_fits, "malformed kernel: {kernel:?}");
}

/// What the includes may refer to. `DIVISOR_BITS` is the base-2 logarithm of `RANKS`, rounded up.
fn constants(kernel: &Kernel) -> String {
    let dtype = kernel.reduction.dtype;
    // Kernels that do not divide get one source for all group sizes, which drivers' caches share.
    let ranks = if kernel.finish {
        kernel.reduction.divisor()
    } else {
        1
    };
    format!(
        "const WORKGROUP_SIZE = {WORKGROUP_SIZE}u;\n\
         const INVOCATION_UNITS = {}u;\n\
         const OUTPUT_VECTORS = {}u;\n\
         const ELEMENT_BITS = {}u;\n\
         const SIGNED = {};\n\
         const SCALE = {}u;\n\
         const RANKS = {ranks}u;\n\
         const DIVISOR_BITS = {}u;\n",
        invocation_units(kernel),
        output_vectors(kernel),
        8 * dtype.bytes(),
        dtype.is_signed_integer(),
        scale(kernel.reduction.partial_bytes()),
        ranks.next_power_of_two().ilog2(),
    )
}

/// What `float/f8.wgsl` needs to know of its type.
pub(crate) fn float8_constants(layout: Float8) -> String {
    format!(
        "const F8_FRACTION_BITS = {}u;\n\
         const F8_BIAS = {}u;\n\
         const F8_MAX = {}u;\n\
         const F8_NAN = {}u;\n\
         const F8_HAS_INFINITY = {};\n",
        layout.fraction_bits, layout.bias, layout.max, layout.nan, layout.has_infinity,
    )
}

fn bindings(kernel: &Kernel) -> String {
    let mut text =
        String::from("@group(0) @binding(0) var<storage, read_write> output: array<Vector>;\n");
    let bound = (0..kernel.inputs).filter(|&operand| kernel.in_place != Some(operand));
    for (binding, operand) in (1..).zip(bound.clone()) {
        text += &format!(
            "@group(0) @binding({binding}) var<storage, read> input{operand}: array<Vector>;\n"
        );
    }
    if kernel.reduction.is_weighted {
        let (binding, count) = (1 + bound.count(), Kernel::MAX_INPUTS);
        text += &format!(
            "@group(0) @binding({binding}) var<uniform> weights: array<vec4u, {count}>;\n"
        );
    }
    text
}

/// `fold_units`, which folds all the units of one invocation: by `try_unit` first, if `tries`.
fn fold_units(kernel: &Kernel, tries: bool) -> String {
    let mut body = String::new();
    for step in 0..invocation_units(kernel) {
        let unit = format!("first + {step}u * UNIT_STRIDE");
        let statement = if tries {
            format!("steps |= try_unit({unit}) << {step}u;")
        } else {
            format!("fold_unit({unit});")
        };
        body += &format!("    if {unit} < units {{ {statement} }}\n");
    }
    if tries {
        body = format!("    var steps = 0u;\n{body}    redo_units(first, steps);\n");
    }
    format!("fn fold_units(first: u32, units: u32) {{\n{body}}}\n")
}
