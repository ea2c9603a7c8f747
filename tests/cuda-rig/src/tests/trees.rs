//! The tree kernels fold each tile as `allfold_plan::TreeKernel` says.

use allfold_plan::{Aggregate, Combine, Factors, KeyOrder, Leaf, TreeKernel};
use allfold_shaders::cuda::TreeParameters;
use allfold_shaders::tree_probe;
use half::{bf16, f16};

use super::*;
use crate::shapes;

const FIRST_INDEX: u32 = 1 << 30;

fn number(bytes: &[u8]) -> u128 {
    (bytes.iter().rev()).fold(0, |number, &byte| number << 8 | u128::from(byte))
}

fn leaf(kernel: &TreeKernel, order: KeyOrder, element: u128, index: u128) -> u128 {
    let (bits, partial_bits) = (8 * kernel.element_bytes, 8 * kernel.accumulator.bytes);
    let key = |key_bits: u64| {
        let top = (element as u64) << (64 - bits);
        let negative_flip = if top >> 63 == 1 {
            order.negative_flip
        } else {
            0
        };
        let is_nan = top << 1 >> 1 > order.infinity;
        u128::from(
            if is_nan {
                0
            } else {
                top ^ order.flip ^ negative_flip
            } >> (64 - key_bits),
        )
    };
    match kernel.leaf {
        Leaf::Same | Leaf::Unsigned => element,
        Leaf::F16 => f16::from_bits(element as u16).to_f32().to_bits().into(),
        Leaf::Bf16 => bf16::from_bits(element as u16).to_f32().to_bits().into(),
        Leaf::Key => key(partial_bits),
        Leaf::IndexedKey => key(partial_bits / 2) << (partial_bits / 2) | index,
        Leaf::Biased => key(bits),
    }
}

fn combine(how: Combine, bytes: u64, a: u128, b: u128) -> u128 {
    let (single, double) = (|x| f32::from_bits(x as u32), |x| f64::from_bits(x as u64));
    let result = match (how, bytes) {
        (Combine::FloatAdd, 4) => (single(a) + single(b)).to_bits().into(),
        (Combine::FloatAdd, _) => (double(a) + double(b)).to_bits().into(),
        (Combine::FloatMultiply, 4) => (single(a) * single(b)).to_bits().into(),
        (Combine::FloatMultiply, _) => (double(a) * double(b)).to_bits().into(),
        (Combine::Add, _) => a.wrapping_add(b),
        (Combine::Multiply, _) => a.wrapping_mul(b),
        (Combine::Least, _) => a.min(b),
    };
    result & (u128::MAX >> (128 - 8 * bytes))
}

/// `None` for any NaN.
fn canonical(kernel: &TreeKernel, partial: u128) -> Option<u128> {
    let is_nan = match (kernel.accumulator.combine, kernel.accumulator.bytes) {
        (Combine::FloatAdd | Combine::FloatMultiply, 4) => f32::from_bits(partial as u32).is_nan(),
        (Combine::FloatAdd | Combine::FloatMultiply, _) => f64::from_bits(partial as u64).is_nan(),
        _ => false,
    };
    (!is_nan).then_some(partial)
}

fn expected(kernel: &TreeKernel, order: KeyOrder, inputs: &[Vec<u8>]) -> Vec<Option<u128>> {
    let (how, bytes) = (kernel.accumulator.combine, kernel.accumulator.bytes);
    let leaves = |input: &[u8]| -> Vec<_> {
        let elements = input
            .chunks(kernel.element_bytes as usize)
            .zip(u128::from(FIRST_INDEX)..);
        elements
            .map(|(element, index)| leaf(kernel, order, number(element), index))
            .collect()
    };
    let mut level = leaves(&inputs[0]);
    if kernel.factors != Factors::One {
        let product = if how == Combine::Add {
            Combine::Multiply
        } else {
            Combine::FloatMultiply
        };
        for (term, factor) in level.iter_mut().zip(leaves(&inputs[inputs.len() - 1])) {
            let sign = 1 << (8 * bytes - 1);
            *term = match kernel.factors == Factors::Square && factor & !sign == 0 {
                true => sign,
                false => combine(product, bytes, *term, factor),
            };
        }
    }
    for _ in 0..kernel.tile().ilog2() {
        level = level
            .chunks(2)
            .map(|pair| combine(how, bytes, pair[0], pair[1]))
            .collect();
    }
    level
        .into_iter()
        .map(|partial| canonical(kernel, partial))
        .collect()
}

fn check(aggregate: Aggregate, kernel: &TreeKernel, stream: CUstream) {
    let (order, partial_bytes) = (aggregate.key_order(), kernel.accumulator.bytes as usize);
    let mut inputs = tree_probe(kernel);
    // An odd number of tiles ends in the midst of a block.
    for input in &mut inputs {
        input.truncate(input.len() - (kernel.tile() * kernel.element_bytes) as usize);
    }
    let expected = expected(kernel, order, &inputs);
    for leads_bytes in [[0, 0], [15, 5], [6, 0], [9, 12]] {
        let place =
            |(input, lead): (&Vec<u8>, u64)| upload(input, lead - lead % kernel.element_bytes);
        let addresses: Vec<_> = inputs.iter().zip(leads_bytes).map(place).collect();
        let (tiles, bytes) = (expected.len() as u64, expected.len() * partial_bytes);
        let output = upload(&vec![0xee; bytes], partial_bytes as u64);
        let parameters = TreeParameters::new(kernel, order, &addresses, output, tiles, FIRST_INDEX);
        // With fewer, blocks take several turns.
        let blocks = if leads_bytes[1] == 0 {
            parameters.blocks()
        } else {
            4
        };
        launch(Entry::tree(kernel), parameters, blocks, stream);
        let found = download(output, bytes, stream);
        let found = found
            .chunks(partial_bytes)
            .map(|partial| canonical(kernel, number(partial)));
        for (tile, (found, &expected)) in found.zip(&expected).enumerate() {
            assert_eq!(
                found, expected,
                "tile {tile} at {leads_bytes:?}, {aggregate:?}, {kernel:?}"
            );
        }
    }
}

#[test]
fn every_aggregate_is_exact_at_any_alignment_and_at_every_level() {
    on_cards("", |_| {
        let (stream, mut upper_levels) = (stream(), std::collections::HashSet::new());
        for aggregate in shapes::aggregates() {
            let kernel = aggregate.kernel(false);
            check(aggregate, &kernel, stream);
            if upper_levels.insert(kernel.next()) {
                check(aggregate, &kernel.next(), stream);
            }
        }
    });
}
