//! The embedded PTX: that it is current, leaves the driver's compiler no freedom, and assembles.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::process::Command;

use allfold_plan::{Aggregate, DType, Measure};
use allfold_shaders::cuda::{Entry, OLDEST_DRIVER};

use crate::{shapes, skip};

/// The only float instructions that a kernel may have. Widening a float is exact, and the others
/// name their rounding, which also forbids fusing them.
const EXACT: [&str; 12] = [
    "cvt.rn.f64.u64",
    "cvt.f64.f32",
    "add.rn.f32",
    "add.rn.f64",
    "mul.rn.f32",
    "mul.rn.f64",
    "div.rn.f32",
    "div.rn.f64",
    "cvt.rn.f32.u32",
    "cvt.rn.f64.u32",
    "cvt.rn.f16.f32",
    "cvt.f32.f16",
];

fn read(name: &str) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("cuda");
    std::fs::read_to_string(folder.join(name)).unwrap()
}

fn ptx(entry: Entry) -> String {
    entry.ptx().into_string().unwrap()
}

fn instructions(ptx: &str) -> impl Iterator<Item = &str> {
    let first_words =
        (ptx.lines()).filter_map(|line| line.split(' ').find(|word| !word.starts_with('@')));
    first_words.filter(|word| word.starts_with(|first: char| first.is_ascii_lowercase()))
}

fn inexact(ptx: &str) -> BTreeSet<&str> {
    let is_float = |part: &str| {
        ["f16", "bf16", "f32", "f64"]
            .iter()
            .any(|name| part.starts_with(name))
    };
    instructions(ptx)
        .filter(|name| name.split('.').any(is_float) && !EXACT.contains(name))
        .collect()
}

#[test]
fn the_ptx_was_made_from_the_present_source() {
    let (script, file) = (read("generate"), read("kernels.ptx"));
    let (_, list) = script.split_once("\nsources=(").unwrap();
    let sources: String = list
        .split_once(')')
        .unwrap()
        .0
        .split(' ')
        .map(read)
        .collect();
    let (first_line, ptx) = file.split_once('\n').unwrap();
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = [&sources, &script, ptx]
        .concat()
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325, step);
    assert!(
        first_line.ends_with(&format!("{hash:016x}")),
        "shaders/cuda has changed: run shaders/cuda/generate"
    );
}

#[test]
fn each_module_has_one_entry_and_suits_the_oldest_driver() {
    // PTX 8.0 came with CUDA 12.0.
    let version = format!("{}.{}", OLDEST_DRIVER / 1000 - 4, OLDEST_DRIVER % 1000 / 10);
    let header = format!("\n.version {version}\n.target sm_50\n");
    for entry in Entry::all() {
        let (ptx, name) = (ptx(entry), entry.name());
        assert!(
            ptx.contains(&header) && ptx.contains(&format!(".entry {name}(")),
            "{name}"
        );
        assert_eq!(ptx.matches(".entry").count(), 1, "{name}");
    }
}

#[test]
fn every_kernel_has_an_entry_and_every_entry_a_kernel() {
    let folds = shapes::reductions().map(|(dtype, op)| Entry::fold(&shapes::whole(dtype, op, 2)));
    let folds = folds.chain(
        shapes::weighted()
            .into_iter()
            .map(|kernel| Entry::fold(&kernel)),
    );
    let kernels = shapes::aggregates().map(|aggregate| aggregate.kernel(false));
    let trees =
        kernels.flat_map(|kernel| [kernel, kernel.next()].map(|kernel| Entry::tree(&kernel)));
    let lines = Vec::from_iter(crate::lines::kernels().iter().map(Entry::lines));
    let used: HashSet<_> = folds.chain(trees).chain(lines).collect();
    assert_eq!(used, Entry::all().collect());
}

#[test]
fn float_instructions_round_to_nearest_and_keep_subnormals() {
    for entry in Entry::all() {
        assert_eq!(inexact(&ptx(entry)), [].into(), "in {}", entry.name());
    }
}

#[test]
fn a_planted_inexact_instruction_is_seen() {
    let ptx = ptx(Entry::fold(&shapes::whole(
        DType::F32,
        allfold_plan::Op::Avg,
        2,
    )));
    for (right, wrong) in [
        ("add.rn.f32", "add.f32"),
        ("add.rn.f32", "add.rn.ftz.f32"),
        ("add.rn.f32", "fma.rn.f32"),
        ("div.rn.f32", "div.approx.f32"),
        ("div.rn.f32", "@%p1 div.full.f32"),
    ] {
        let name = wrong.trim_start_matches("@%p1 ");
        assert_eq!(inexact(&ptx.replace(right, wrong)), [name].into());
    }
}

#[test]
fn f32_kernels_use_128_bit_accesses() {
    let dtype = DType::F32;
    let count = |entry, start| {
        instructions(&ptx(entry))
            .filter(|name| name.starts_with(start))
            .count()
    };
    let narrow_loads = |entry| count(entry, "ld.global.") - count(entry, "ld.global.v4.u32");
    for (_, op) in shapes::reductions().filter(|&(own, _)| own == dtype) {
        let entry = Entry::fold(&shapes::whole(dtype, op, 2));
        let wide = ["ld.global.v4.u32", "st.global.v4.u32"].map(|name| count(entry, name));
        // Only where an average overflows are words read singly: three kinds of each operand.
        let narrow = if op == allfold_plan::Op::Avg {
            3 * 8
        } else {
            0
        };
        assert_eq!(wide, [4, 1], "{op}");
        assert!(narrow_loads(entry) <= narrow, "{op}");
    }
    for aggregate in shapes::aggregates().filter(|aggregate| aggregate.dtype == dtype) {
        let entry = Entry::tree(&aggregate.kernel(false));
        assert!(count(entry, "ld.global.v4.u32") >= 4, "{aggregate:?}");
        // Bytes are read only at the very end of an input that is not aligned.
        assert_eq!(
            narrow_loads(entry),
            count(entry, "ld.global.u8"),
            "{aggregate:?}"
        );
    }
}

/// Assembles `ptx`, and says for each function whether it has all its values in registers.
fn stays_in_registers(ptxas: &Path, ptx: &str, options: &[&str]) -> Vec<bool> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("module.ptx"), ptx).unwrap();
    let mut command = Command::new(ptxas);
    command
        .current_dir(&folder)
        .args(["--verbose", "module.ptx"]);
    let output = command.args(options).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{log}");
    let is_clean = |line: &str| {
        line.trim() == "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    };
    (log.lines()
        .filter(|line| line.contains("spill"))
        .map(is_clean))
    .collect()
}

#[test]
fn every_kernel_assembles_with_no_spills() {
    let Some(ptxas) = std::env::var_os("ALLFOLD_PTXAS") else {
        return skip(
            "ptx::every_kernel_assembles_with_no_spills",
            "ptxas, from tests/drivers",
        );
    };
    let ptxas = Path::new(&ptxas);
    // Each module as the driver gets it, and for the other cards all at once, which is quicker.
    for entry in Entry::all() {
        let found = stays_in_registers(ptxas, &ptx(entry), &["-arch=sm_86"]);
        assert_eq!(found, [true], "{}", entry.name());
    }
    for card in ["-arch=sm_50", "-arch=sm_75", "-arch=sm_90", "-arch=sm_120"] {
        let found = stays_in_registers(ptxas, &read("kernels.ptx"), &[card]);
        assert_eq!(found, vec![true; Entry::all().count()], "{card}");
    }

    let (dtype, measure) = (DType::U8, Measure::ArgMin);
    let cramped = ptx(Entry::tree(&Aggregate { dtype, measure }.kernel(false)));
    let cramped = cramped.replace(".maxntid 256,1,1", ".maxnreg 16");
    assert_eq!(
        stays_in_registers(ptxas, &cramped, &["-arch=sm_50"]),
        [false]
    );
}
