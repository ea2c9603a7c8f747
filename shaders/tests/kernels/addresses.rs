//! Which addresses the kernels load, as their own source computes them on a device. That shows
//! what a card is asked for, and says nothing of how fast it answers.

use std::collections::BTreeSet;

use allfold_plan::{Aggregate, DType, Measure, Op, TreeKernel};
use allfold_shaders::{Access, Words, fold_source, fold_workgroups, tree_source};

use crate::gpu::{self, Gpu};
use crate::shapes;

const FOLD_WORKGROUP_SIZE: u32 = 128;
const WARP: usize = 32;
/// A cache line of 128 bytes.
const LINE_VECTORS: u32 = 8;
/// An invocation's row of the log: the number of its loads, and then their addresses.
const ROW_WORDS: usize = 1030;

/// `source`, with a log of the loads from input 0 as binding 0, and its output as binding `last`.
fn logging(source: &str, last: usize) -> String {
    let mut loads = source.split("loaded(input0[");
    let mut text = loads.next().unwrap().to_owned();
    for rest in loads {
        let (address, rest) = rest.split_once("])").unwrap();
        text += &format!("loaded(input0[logged({address})]){rest}");
    }
    let invocation = match text.contains("(global_invocation_id) invocation") {
        true => "invocation.x",
        false => "workgroup.x * WORKGROUP_SIZE + own",
    };
    let start = format!("row = ({invocation}) * {ROW_WORDS}u; opaque_zero = ");
    let text = text.replace("opaque_zero = ", &start);
    text.replace("@binding(0)", &format!("@binding({last})"))
        + "@group(0) @binding(0) var<storage, read_write> loads: array<u32>;
           var<private> row: u32;
           fn logged(address: u32) -> u32 {
               loads[row] += 1u;
               loads[row + loads[row]] = address;
               return address;
           }"
}

/// The vectors of input 0 that each warp asks for at once. With zeros as data all invocations take
/// one path, so the nth load of each is the same instruction. `bindings` end with the output.
fn requests(
    gpu: &Gpu,
    source: &str,
    bindings: &[&[u8]],
    [workgroups, size]: [u32; 2],
) -> Vec<Vec<u32>> {
    let log = vec![0; (workgroups * size) as usize * ROW_WORDS * 4];
    let pipeline = gpu.compile(&logging(source, bindings.len()));
    let log = gpu.run(&pipeline, &[&[&log[..]], bindings].concat(), workgroups);
    let log: Vec<u32> = bytemuck::pod_collect_to_vec(&log);
    let mut requests = Vec::new();
    for warp in log.chunks(WARP * ROW_WORDS) {
        let nth = |n: usize| Vec::from_iter(warp.chunks(ROW_WORDS).map(|row| row[n]));
        assert_eq!(nth(0), [warp[0]; WARP], "the invocations took other paths");
        requests.extend((1..=warp[0] as usize).map(nth));
    }
    requests
}

/// Fails unless `requests` are for exactly the first so many `vectors`.
fn assert_covers(requests: &[Vec<u32>], vectors: u32) {
    let asked = BTreeSet::from_iter(requests.iter().flatten().copied());
    assert!(asked.into_iter().eq(0..vectors));
}

fn tree_requests(gpu: &Gpu, kernel: &TreeKernel, access: Access) -> Vec<Vec<u32>> {
    let (workgroups, start_bytes) = (2, 4 * u32::from(kernel.shifted));
    let tiles = workgroups * access.workgroup_tiles(kernel);
    let vectors = tiles * TreeKernel::TILE_VECTORS as u32 + u32::from(kernel.shifted);
    let (input, output) = (vec![0; vectors as usize * 16], vec![0; tiles as usize * 16]);
    let launch = [start_bytes, start_bytes, tiles, 0, 0, 0, 0, 0];
    let mut bindings = vec![&input[..]; kernel.inputs()];
    bindings.extend([bytemuck::cast_slice(&launch), &output[..]]);
    let source = tree_source(kernel, Words::Narrow, access);
    let requests = requests(
        gpu,
        &source,
        &bindings,
        [workgroups, access.workgroup_size()],
    );
    assert_covers(&requests, vectors);
    requests
}

fn is_contiguous(request: &[u32]) -> bool {
    request.windows(2).all(|pair| pair[1] == pair[0] + 1)
}

#[test]
fn on_a_card_neighbouring_invocations_of_a_tree_load_neighbouring_vectors() {
    let kernel = |dtype, measure, shifted| Aggregate { dtype, measure }.kernel(shifted);
    let sum = kernel(DType::F32, Measure::Sum, false);
    let kernels = [
        sum,
        kernel(DType::F32, Measure::Dot, true),
        kernel(DType::U8, Measure::Sum, false),
        kernel(DType::I64, Measure::ArgMax, false),
    ];
    for gpu in gpu::all().iter().take(1) {
        for kernel in &kernels {
            for request in tree_requests(gpu, kernel, Access::best(false)) {
                assert!(is_contiguous(&request), "{kernel:?} asks for {request:?}");
            }
        }
        // The log does tell the two forms apart.
        let sequential = tree_requests(gpu, &sum, Access::Sequential);
        assert!(!sequential.iter().any(|request| is_contiguous(request)));
    }
}

#[test]
fn a_warp_of_a_fold_asks_for_whole_cache_lines() {
    const UNITS: u32 = 4096;
    let data = vec![0; UNITS as usize * 16];
    for gpu in gpu::all().iter().take(1) {
        // An invocation takes several units of the first two, and one of the last.
        for (dtype, op) in [
            (DType::F32, Op::Sum),
            (DType::Bf16, Op::Sum),
            (DType::I32, Op::Max),
        ] {
            let kernel = shapes::whole(dtype, op, 2);
            let (source, workgroups) = (
                fold_source(&kernel, Words::Narrow),
                fold_workgroups(&kernel, UNITS),
            );
            let requests = requests(
                gpu,
                &source,
                &[&data[..]; 3],
                [workgroups, FOLD_WORKGROUP_SIZE],
            );
            assert_covers(&requests, UNITS);
            for line in requests
                .iter()
                .flat_map(|it| it.chunks(LINE_VECTORS as usize))
            {
                let is_whole = line[0] % LINE_VECTORS == 0 && is_contiguous(line);
                assert!(is_whole, "the {op} of {dtype} asks for {line:?}");
            }
        }
    }
}
