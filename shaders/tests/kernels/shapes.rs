//! The kernels that the tests choose from the many thousands possible.

use allfold_plan::{Aggregate, DType, Kernel, Measure, Op, Reduction};

use crate::inputs::Random;
use crate::reference;

/// Every type with every operation defined on it.
pub(crate) fn reductions() -> impl Iterator<Item = (DType, Op)> {
    DType::ALL
        .into_iter()
        .flat_map(|dtype| Op::ALL.map(|op| (dtype, op)))
        .filter(|&(dtype, op)| op.accepts(dtype))
}

/// Every type with every measure of a sharded array.
pub(crate) fn aggregates() -> impl Iterator<Item = Aggregate> {
    use Measure::*;
    let measures = [Sum, Prod, Min, Max, Mean, ArgMin, ArgMax, Dot, Norm];
    (DType::ALL.into_iter())
        .filter(|dtype| dtype.float8().is_none())
        .flat_map(move |dtype| measures.map(|measure| Aggregate { dtype, measure }))
        .filter(|aggregate| aggregate.measure != Norm || aggregate.dtype.is_float())
}

/// A whole fold of `inputs` ranks' elements.
pub(crate) fn whole(dtype: DType, op: Op, inputs: u8) -> Kernel {
    let reduction = Reduction::new(dtype, op, inputs.into());
    Kernel {
        reduction,
        inputs,
        partial_inputs: 0,
        finish: true,
        in_place: None,
    }
}

/// The last step of a fold of `ranks` ranks: one partial result, which only needs finishing.
pub(crate) fn finishing(dtype: DType, op: Op, ranks: u32) -> Kernel {
    Kernel {
        reduction: Reduction::new(dtype, op, ranks),
        partial_inputs: 1,
        ..whole(dtype, op, 1)
    }
}

/// A step in the midst of a larger fold, with random layouts, and often in place.
pub(crate) fn step(dtype: DType, op: Op, inputs: u8, finish: bool, random: &mut Random) -> Kernel {
    let ranks = [8, 9, 12, 63, 64, 65, 1000, 1024][random.below(8) as usize];
    let reduction = Reduction::new(dtype, op, ranks);
    let partial_inputs = random.below(1 << inputs) as u8;
    let kernel = Kernel {
        reduction,
        inputs,
        partial_inputs,
        finish,
        in_place: None,
    };
    let operand = random.below(inputs.into()) as u8;
    let operand_size = reference::size(reduction, reference::is_partial(&kernel, operand.into()));
    let planes = [reference::is_partial(&kernel, operand.into()), !finish]
        .map(|partial| reference::has_scaled_plane(&kernel, partial));
    let fits = operand_size == reference::size(reduction, !finish) && planes[0] == planes[1];
    Kernel {
        in_place: fits.then_some(operand),
        ..kernel
    }
}

/// For each reduction that takes weights, a whole fold and a step of a larger one.
pub(crate) fn weighted() -> Vec<Kernel> {
    let (mut random, mut kernels) = (Random::new("weighted"), Vec::new());
    let takes_them = |&(dtype, op): &(DType, Op)| {
        dtype.is_float() && (op == Op::Sum || (op == Op::Avg && dtype.bytes() >= 4))
    };
    for (dtype, op) in reductions().filter(takes_them) {
        let inputs = if dtype == DType::F32 {
            Kernel::MAX_INPUTS
        } else {
            3
        };
        let mut partial = step(dtype, Op::Sum, 2, false, &mut random);
        partial.reduction.op = op;
        for mut kernel in [whole(dtype, op, inputs), partial] {
            kernel.reduction = kernel.reduction.weighted();
            kernels.push(kernel);
        }
    }
    kernels
}

/// What narrows f32 for each wire, and what widens it again.
fn conversions() -> impl Iterator<Item = Kernel> {
    [DType::F16, DType::Bf16].into_iter().flat_map(|wire| {
        let widening = Kernel {
            finish: false,
            ..whole(wire, Op::Sum, 1)
        };
        [finishing(wire, Op::Sum, 1), widening]
    })
}

/// For each reduction, a step that finishes and one that does not, with all input counts among them.
/// The kernels with weights and those of a wire follow.
pub(crate) fn steps() -> Vec<Kernel> {
    let mut random = Random::new("steps");
    let mut kernels = Vec::new();
    for (dtype, op) in reductions() {
        let inputs = 2 + random.below(7) as u8;
        kernels.push(step(dtype, op, inputs, true, &mut random));
        kernels.push(step(
            dtype,
            op,
            Kernel::MAX_INPUTS + 1 - inputs,
            false,
            &mut random,
        ));
    }
    kernels.extend(weighted().into_iter().chain(conversions()));
    kernels
}
