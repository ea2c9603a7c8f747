//! Assembles the source of one tree kernel.

use allfold_plan::{Combine, Factors, Leaf, TreeKernel};

use crate::Words;
use crate::arithmetic::wgsl;
use crate::unit::tree;

/// The invocations in a workgroup of a tree kernel, or of a user's.
pub const LAUNCH_WORKGROUP_SIZE: u32 = 128;

/// How many neighbouring tiles one invocation folds.
///
/// A card needs many invocations, side by side in memory. A software driver runs eight of them in
/// step on one core, whose prefetcher follows them only if each reads a page of its own in order:
/// that about halves the time.
pub fn invocation_tiles(kernel: &TreeKernel, is_software: bool) -> u32 {
    const PAGE_BYTES: u64 = 4096;
    match is_software {
        true => (PAGE_BYTES / (kernel.tile() * kernel.element_bytes)) as u32,
        false => 1,
    }
}

/// The WGSL of `kernel`, which takes an invocation for every `invocation_tiles` tiles.
///
/// Binding 0 is the output and the inputs follow, read-only. The last binding is the uniform
/// `Launch` of `wgsl/tree/main.wgsl`.
pub fn tree_source(kernel: &TreeKernel, words: Words, invocation_tiles: u32) -> String {
    let constants = constants(kernel, invocation_tiles);
    let mut sections = vec![constants, words.source().into(), bindings(kernel)];
    sections.extend(includes(kernel).iter().map(|&text| text.to_owned()));
    sections.push(format!(
        "fn merge(a: vec4u, b: vec4u) -> vec4u {{\n    return {}(lefts(a, b), rights(a, b));\n}}\n",
        combine(kernel)
    ));
    if may_be_tiny(kernel) {
        sections.extend([wgsl!("tree/tiny")[0].to_owned(), exact_leaves(kernel)]);
    }
    sections.extend([fold_tile(kernel), wgsl!("tree/main")[0].to_owned()]);
    sections.join("\n")
}

fn is_f32_sum(kernel: &TreeKernel) -> bool {
    (kernel.accumulator.combine, kernel.accumulator.bytes) == (Combine::FloatAdd, 4)
}

/// No f16, nor a product of two, is tiny by the measure of f32.
fn may_be_tiny(kernel: &TreeKernel) -> bool {
    is_f32_sum(kernel) && kernel.leaf != Leaf::F16
}

/// How many vectors of elements a tile has.
fn tile_vectors(kernel: &TreeKernel) -> u64 {
    kernel.tile() * kernel.element_bytes / TreeKernel::VECTOR_BYTES
}

/// How many vectors of partial results a vector of elements makes.
fn parts(kernel: &TreeKernel) -> u64 {
    kernel.accumulator.bytes / kernel.element_bytes
}

/// The type of one partial result, and the swizzle that takes the first of a vector.
fn partial(kernel: &TreeKernel) -> (&'static str, &'static str) {
    match kernel.accumulator.bytes {
        4 => ("u32", "x"),
        8 => ("vec2u", "xy"),
        _ => ("vec4u", "xyzw"),
    }
}

fn constants(kernel: &TreeKernel, invocation_tiles: u32) -> String {
    format!(
        "const WORKGROUP_SIZE = {LAUNCH_WORKGROUP_SIZE}u;\n\
         const INVOCATION_TILES = {invocation_tiles}u;\n\
         const TILE = {}u;\n\
         const TILE_VECTORS = {}u;\n\
         const ELEMENT_BITS = {}u;\n\
         const PARTIAL_BYTES = {}u;\n\
         const SIGNED = false;\n\
         const RANKS = 1u;\n\
         const DIVISOR_BITS = 0u;\n",
        kernel.tile(),
        tile_vectors(kernel),
        8 * kernel.element_bytes,
        kernel.accumulator.bytes,
    )
}

fn bindings(kernel: &TreeKernel) -> String {
    let output = format!("<storage, read_write> output: array<{}>", partial(kernel).0);
    let inputs = (0..kernel.inputs()).map(|i| format!("<storage, read> input{i}: array<Vector>"));
    let all = [output].into_iter().chain(inputs);
    (all.chain(["<uniform> launch: Launch".to_owned()])
        .enumerate())
    .map(|(binding, variable)| format!("@group(0) @binding({binding}) var{variable};\n"))
    .collect()
}

fn includes(kernel: &TreeKernel) -> Vec<&'static str> {
    let is_float = matches!(
        kernel.accumulator.combine,
        Combine::FloatAdd | Combine::FloatMultiply
    );
    let arithmetic: &[_] = match (is_float, kernel.accumulator.bytes) {
        (true, 4) => wgsl!("float/f32", "float/f32_sum", "float/f32_prod", "float/f16"),
        (true, _) => wgsl!("u64", "float/f64", "float/f64_sum", "float/f64_prod"),
        (false, _) => wgsl!("u64", "integer/int64", "tree/unsigned"),
    };
    let leaves: &[_] = match kernel.element_bytes {
        _ if kernel.leaf == Leaf::Same => &[],
        8 => wgsl!("tree/wide"),
        _ => wgsl!("tree/narrow"),
    };
    [arithmetic, leaves].concat()
}

fn combine(kernel: &TreeKernel) -> &'static str {
    match (kernel.accumulator.combine, kernel.accumulator.bytes) {
        (Combine::FloatAdd, 4) => "f32_add_native",
        (Combine::FloatAdd, _) => "f64_add",
        (Combine::FloatMultiply, 4) => "f32_multiply",
        (Combine::FloatMultiply, _) => "f64_multiply",
        (Combine::Add, 4) => "int32_add",
        (Combine::Add, 8) => "int64_add",
        (Combine::Add, _) => "int128_add",
        (Combine::Multiply, 4) => "int32_multiply",
        (Combine::Multiply, _) => "int64_multiply",
        (Combine::Least, 4) => "min",
        (Combine::Least, 8) => "int64_min",
        (Combine::Least, _) => "int128_min",
    }
}

/// The expression for one vector of leaves of the elements in `vector`.
fn leaves(kernel: &TreeKernel, vector: &str, part: &str, index: &str) -> String {
    let function = match kernel.leaf {
        Leaf::Same => return vector.to_owned(),
        Leaf::F16 => return format!("f16_widen(half_of({vector}, {part}))"),
        Leaf::Bf16 => "top_leaves",
        Leaf::Unsigned => "unsigned_leaves",
        Leaf::Key => "key_leaves",
        Leaf::IndexedKey => "indexed_key_leaves",
        Leaf::Biased => "biased_leaves",
    };
    format!("{function}({vector}, {part}, {index})")
}

/// The product of the leaves that `leaves` names for each input, if the kernel multiplies.
fn term(kernel: &TreeKernel, exact: bool, leaves: impl Fn(usize) -> String) -> String {
    let (a, b) = (leaves(0), leaves(kernel.inputs() - 1));
    let multiply = match (kernel.accumulator.combine, kernel.accumulator.bytes) {
        _ if kernel.factors == Factors::One => return a,
        (Combine::FloatAdd, 4) if exact => "f32_multiply",
        (Combine::FloatAdd, 4) => "f32_multiply_native",
        (Combine::FloatAdd, _) => "f64_multiply",
        (_, 4) => "int32_multiply",
        _ => "int64_multiply",
    };
    format!("{multiply}({a}, {b})")
}

/// The expression for a vector of `input`, given those for the two in memory that it may lie in.
fn vector(kernel: &TreeKernel, input: usize, [this, next]: [String; 2]) -> String {
    if kernel.shifted {
        format!("realigned({this}, {next}, launch.start_bytes[{input}])")
    } else {
        this
    }
}

/// `fold_tile`, which takes the tile's first vector in each input and its first element's index.
fn fold_tile(kernel: &TreeKernel) -> String {
    let (vectors, parts) = (tile_vectors(kernel), parts(kernel));
    let lanes = TreeKernel::VECTOR_BYTES / kernel.accumulator.bytes;
    let mut body = String::new();
    let mut values = Vec::new();
    for input in 0..kernel.inputs() {
        for at in 0..vectors + u64::from(kernel.shifted) {
            body +=
                &format!("    let m{input}_{at} = loaded(input{input}[first[{input}] + {at}u]);\n");
        }
        for at in 0..vectors {
            let memory = [at, at + 1].map(|at| format!("m{input}_{at}"));
            let vector = vector(kernel, input, memory);
            body += &format!("    let v{input}_{at} = {vector};\n");
        }
        for step in 0..vectors * parts {
            let (vector, name) = (format!("v{input}_{}", step / parts), value(input, step));
            let index = format!("index + {}u", step * lanes);
            let leaves = leaves(kernel, &vector, &format!("{}u", step % parts), &index);
            body += &format!("    let {name} = {leaves};\n");
            values.push(format!("f32_size({name})"));
        }
    }
    if (kernel.factors, kernel.accumulator.bytes) == (Factors::Square, 8) {
        let bits = Vec::from_iter((0..vectors).map(|step| value(0, step))).join(" | ");
        body += &format!("    let bits = {bits};\n");
        body += "    let is_zero = u64_is_zero(f64_magnitude(bits.xy | bits.zw));\n";
    }
    let terms: Vec<_> = (0..vectors * parts)
        .map(|step| term(kernel, false, |input| value(input, step)))
        .collect();
    body += &format!("    var total = {};\n", tree("merge", &terms));
    body += &"    total = merge(total, total);\n".repeat(lanes.ilog2() as usize);
    if kernel.factors == Factors::Square {
        body += match kernel.accumulator.bytes {
            // No square underflows here: such a tile is folded again below.
            4 => "    total.x = select(total.x, F32_SIGN.x, total.x == 0u);\n",
            _ => "    total.y |= select(0u, F64_SIGN, is_zero);\n",
        };
    }
    if may_be_tiny(kernel) {
        let tiny = match kernel.factors {
            Factors::One => "F32_TINY",
            _ => "F32_TINY_FACTOR",
        };
        body += &format!(
            "    if any({} < f32_size({tiny})) {{\n        total.x = fold_tile_exactly(first);\n    }}\n",
            tree("min", &values),
        );
    }
    let (partial, swizzle) = partial(kernel);
    format!(
        "fn fold_tile(first: vec2u, index: u32) -> {partial} {{\n{body}    return total.{swizzle};\n}}\n"
    )
}

fn value(input: usize, step: u64) -> String {
    format!("x{input}_{step}")
}

/// `exact_leaves`, which gives any one vector of a tile's terms.
fn exact_leaves(kernel: &TreeKernel) -> String {
    let parts = parts(kernel);
    let mut body = String::new();
    for input in 0..kernel.inputs() {
        let load =
            |next| format!("loaded(input{input}[first[{input}] + step / {parts}u + {next}u])");
        let vector = vector(kernel, input, [0, 1].map(load));
        let leaves = leaves(kernel, &vector, &format!("step % {parts}u"), "0u");
        body += &format!("    let {} = {leaves};\n", value(input, 0));
    }
    let term = term(kernel, true, |input| value(input, 0));
    format!("fn exact_leaves(first: vec2u, step: u32) -> vec4u {{\n{body}    return {term};\n}}\n")
}
