//! What AMD's compiler makes of the kernels. It fuses, divides by reciprocal and rounds toward
//! zero wherever it may, so its machine code shows whether a kernel left it the chance.

use std::collections::{BTreeSet, HashSet};

use allfold_plan::{Aggregate, DType, Kernel, Measure};
use allfold_shaders::{Access, REALIGN_SOURCE, Words, fold_source, lines_source, tree_source};

use crate::radv::{Built, Compiler, with_compiler};
use crate::shapes;

/// The only float instructions that a kernel may have. Each rounds once, to nearest even, except
/// the conversion to an integer, which the kernels give whole numbers, and naga's clamp before it.
const EXACT: [&str; 6] = [
    "v_add_f32",
    "v_mul_f32",
    "v_cvt_f32_i32",
    "v_cvt_f32_u32",
    "v_cvt_i32_f32",
    "v_med3_f32",
];

/// Which accesses to buffers must be of 16 bytes.
#[derive(Clone, Copy, PartialEq)]
enum Wide {
    None,
    Loads,
    /// A shifted tile never needs the last word of its last vector, and the compiler knows it.
    ShiftedLoads,
    LoadsAndStores,
}

/// The instructions of `built` that break a rule, and `scratch` if it has any.
fn faults(built: &Built, wide: Wide) -> BTreeSet<&str> {
    let mnemonics = (built.assembly.lines()).filter_map(|line| line.split_whitespace().next());
    let mnemonics: BTreeSet<_> = mnemonics.map(without_encoding).collect();
    let has = |start| mnemonics.iter().any(|name| name.starts_with(start));
    assert!(
        has("s_endpgm") && has("buffer_load") && (has("buffer_store") || has("buffer_atomic")),
        "this is not the machine code that the rules are written for:\n{}",
        built.assembly
    );
    let is_fault = |name: &&str| {
        let is_float = (name.split('_')).any(|part| ["f16", "f32", "f64"].contains(&part));
        let sets_mode = name.starts_with("s_round_mode") || name.starts_with("s_setreg");
        let must_be_wide = (name.starts_with("buffer_load") && wide != Wide::None)
            || (name.starts_with("buffer_store") && wide == Wide::LoadsAndStores);
        let is_trimmed = wide == Wide::ShiftedLoads && name.ends_with("dwordx3");
        (is_float && !EXACT.contains(name))
            || sets_mode
            || (must_be_wide && !name.ends_with("dwordx4") && !is_trimmed)
    };
    let scratch = (built.scratch_bytes > 0).then_some("scratch");
    (mnemonics.into_iter().filter(is_fault).chain(scratch)).collect()
}

fn without_encoding(mnemonic: &str) -> &str {
    let suffixes = ["_e32", "_e64", "_sdwa", "_dpp"].into_iter();
    let mut stems = suffixes.filter_map(|suffix| mnemonic.strip_suffix(suffix));
    stems.next().unwrap_or(mnemonic)
}

/// The first guess of an integer division, which the compiler then corrects in integers.
const INTEGER_DIVISION: [&str; 2] = ["v_rcp_f32", "v_cvt_u32_f32"];

/// Checks each kernel, given by its name, its source and what must be wide.
fn all_are_clean(compiler: &Compiler, kernels: Vec<(String, String, Wide)>, allowed: &[&str]) {
    let (mut failures, mut most_registers) = (Vec::new(), 0);
    for (name, source, wide) in &kernels {
        let built = compiler.build(source);
        most_registers = built.vector_registers.max(most_registers);
        let mut faults = faults(&built, *wide);
        faults.retain(|name| !allowed.contains(name));
        failures.extend((!faults.is_empty()).then(|| format!("{faults:?} in {name}")));
    }
    println!(
        "{} kernels, in up to {most_registers} registers",
        kernels.len()
    );
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn folds_and_realign_are_exact_wide_and_without_scratch() {
    // Three ranks need a real division, and the widest fold the most registers.
    let whole = shapes::reductions().flat_map(|(dtype, op)| {
        [2, 3, Kernel::MAX_INPUTS].map(|inputs| shapes::whole(dtype, op, inputs))
    });
    let fold = |kernel: Kernel| {
        let wide = match kernel.reduction.dtype {
            DType::F32 => Wide::LoadsAndStores,
            _ => Wide::None,
        };
        (
            format!("{kernel:?}"),
            fold_source(&kernel, Words::Narrow),
            wide,
        )
    };
    let realign = ("realign".to_owned(), REALIGN_SOURCE.to_owned(), Wide::None);
    // A lone operand that is folded in place may leave the compiler nothing to do.
    let mut steps = shapes::steps();
    steps.retain(|kernel| kernel.inputs > 1 || kernel.in_place.is_none());
    let kernels = whole.chain(steps).map(fold).chain([realign]);
    with_compiler(|compiler| all_are_clean(compiler, kernels.collect(), &[]));
}

#[test]
fn trees_are_exact_wide_and_without_scratch() {
    let (mut seen, mut kernels) = (HashSet::new(), Vec::new());
    // f32 comes first, so that the kernels which it shares with other types get its rule.
    let of_f32 = shapes::aggregates().filter(|aggregate| aggregate.dtype == DType::F32);
    for aggregate in of_f32.chain(shapes::aggregates()) {
        let [first, shifted] = [false, true].map(|shifted| aggregate.kernel(shifted));
        for kernel in [first, shifted, first.next()] {
            // A tile gives one value, so only its loads can be wide.
            let wide = match (aggregate.dtype, kernel.shifted) {
                (DType::F32, false) => Wide::Loads,
                (DType::F32, true) => Wide::ShiftedLoads,
                _ => Wide::None,
            };
            if seen.insert(kernel) {
                kernels.push((
                    format!("{kernel:?}"),
                    tree_source(&kernel, Words::Narrow, Access::Coalesced),
                    wide,
                ));
            }
        }
    }
    with_compiler(|compiler| all_are_clean(compiler, kernels, &[]));
}

#[test]
fn kernels_on_lines_are_exact_and_without_scratch() {
    let kernel = |kernel| {
        (
            format!("{kernel:?}"),
            lines_source(&kernel, Words::Narrow),
            Wide::None,
        )
    };
    let kernels = crate::lines::kernels().into_iter().map(kernel);
    // They divide no float, but find their lines by a division of integers.
    with_compiler(|compiler| all_are_clean(compiler, kernels.collect(), &INTEGER_DIVISION));
}

#[test]
fn planted_faults_are_caught() {
    let kernel = |body: &str| {
        format!(
            "@group(0) @binding(0) var<storage, read_write> y: array<vec4f>;
             @group(0) @binding(1) var<storage, read> x: array<vec4f>;
             @compute @workgroup_size(128) fn main(@builtin(global_invocation_id) id: vec3u) {{
                 let i = id.x;
                 {body}
             }}"
        )
    };
    with_compiler(|compiler| {
        let caught = |source: &str, fault: &str| {
            let built = compiler.build(source);
            let faults = faults(&built, Wide::LoadsAndStores);
            assert!(
                faults.iter().any(|name| name.contains(fault)),
                "no {fault} among {faults:?}"
            );
        };
        let honest = compiler.build(&kernel("y[i] += x[i];"));
        assert_eq!(faults(&honest, Wide::LoadsAndStores), BTreeSet::new());
        for (fault, body) in [
            ("v_fma", "y[i] += x[i] * x[i + 1u];"),
            ("v_rcp", "y[i] /= x[i];"),
            ("rtz", "y[i] = x[i] + bitcast<f32>(pack2x16float(x[i].xy));"),
            ("buffer_load_dword", "y[i] = vec4(x[i].x);"),
            ("buffer_store_dword", "y[i].x = dot(x[i], vec4(1.0));"),
            (
                "scratch",
                "var table: array<vec4f, 512>; table[id.y] = x[i]; y[i] = table[id.z];",
            ),
        ] {
            caught(&kernel(body), fault);
        }
        // The real kernel, less the fence that keeps its products apart from its sums.
        let dot = Aggregate {
            dtype: DType::F32,
            measure: Measure::Dot,
        };
        let unfenced = tree_source(&dot.kernel(false), Words::Narrow, Access::Coalesced)
            .replace(" ^ vec4(opaque_zero)", "");
        caught(&unfenced, "v_fma");
    });
}
