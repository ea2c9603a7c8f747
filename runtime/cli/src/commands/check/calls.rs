//! The calls that one group is put through.

use allfold::{
    Algorithm, Buffer, Group, Op, Rank, Report, Scalar, Wire, bf16, f8e4m3, f8e5m2, f16,
};
use allfold_plan::DType;
use clap::ValueEnum;

use super::collective::check_collective;
use super::inference;
use super::inputs::{Mix, values};
use super::reference::{Float, Number, all_reduced, tree, weighed};
use super::report::Run;
use crate::base::collective::Collective;
use crate::base::element::{OPS, accepts, with_element};
use crate::base::error::Result;
use crate::job;

/// The elements for each rank to fold. It is odd, so narrow types end within a word.
const SHARE_LEN: usize = 1003;

/// Several chunks, and a ragged last one.
const LARGE_BYTES: u64 = (5 << 20) + 52;

/// What ran for a call, and what was wrong in its result.
pub(super) type Outcome = (Report, Option<String>);

type Call = fn(&Group, Op) -> Result<Outcome>;

const WEIGHTED: [(DType, Call); 6] = [
    (DType::F8E4M3, weighted::<f8e4m3>),
    (DType::F8E5M2, weighted::<f8e5m2>),
    (DType::F16, weighted::<f16>),
    (DType::Bf16, weighted::<bf16>),
    (DType::F32, weighted::<f32>),
    (DType::F64, weighted::<f64>),
];

/// Notes each call in `run`. An error says which call failed.
pub(super) fn everything(group: &Group, with_sharded: bool, run: &mut Run) -> Result<()> {
    use Op::{Avg, Max, Min, Prod, Sum};
    let lacks_wgpu = |rank: &Rank| ["cpu", "cuda"].contains(&rank.info().backend());
    let has_wgpu = !job::any(group.ranks().iter().any(lacks_wgpu))?;
    let mut check = |name: String, call: &dyn Fn() -> Result<Outcome>| {
        let (report, wrong) = call().map_err(|error| error.within(&name))?;
        run.add(name, report, wrong);
        Result::<()>::Ok(())
    };
    for element_type in DType::ALL {
        for op in OPS {
            if accepts(element_type, op) {
                let call = || with_element!(element_type, T => all_reduce::<T>(group, op));
                check(format!("{op} of {element_type}"), &call)?;
            }
        }
        for op in [Sum, Prod, Min, Max, Avg]
            .into_iter()
            .filter(|_| with_sharded)
        {
            let call = || with_element!(element_type, T => sharded::<T>(group, op, Mix::Ordinary));
            check(format!("sharded {op} of {element_type}"), &call)?;
        }
    }
    if with_sharded {
        beyond_range(group, DType::Bf16, 100, bf16::from_f64, &mut check)?;
        beyond_range(group, DType::F32, 100, |x| x as f32, &mut check)?;
        beyond_range(group, DType::F64, 1000, |x| x, &mut check)?;
        super::lines::everything(group, has_wgpu, &mut check)?;
    }
    for op in [Sum, Avg] {
        for (element_type, call) in WEIGHTED {
            check(format!("weighted {op} of {element_type}"), &|| {
                call(group, op)
            })?;
        }
    }
    check("sum on a bf16 wire".to_owned(), &|| {
        on_wire::<bf16>(group, Wire::Bf16)
    })?;
    check("sum on a f16 wire".to_owned(), &|| {
        on_wire::<f16>(group, Wire::F16)
    })?;
    check("all-gather of columns".to_owned(), &|| {
        inference::columns(group)
    })?;
    check("dynamic all-to-all".to_owned(), &|| {
        inference::dynamic(group)
    })?;
    for &collective in Collective::value_variants() {
        for (is_plain, buffers) in [(false, "allfold's"), (true, "plain")] {
            if !is_plain || has_wgpu {
                check(format!("large {collective} on {buffers} buffers"), &|| {
                    let (report, wrong) =
                        check_collective(group, collective, is_plain, LARGE_BYTES)?;
                    Ok((report, (wrong > 0).then(|| format!("{wrong} elements"))))
                })?;
            }
        }
    }
    Ok(())
}

fn all_reduce<T: Number>(group: &Group, op: Op) -> Result<Outcome> {
    let call = |buffers: &[Buffer<T>]| group.all_reduce(buffers, op);
    on_hostile_inputs(group, call, |inputs, is_ring| {
        all_reduced(op, inputs, is_ring)
    })
}

fn weighted<T: Number<Wide: Float>>(group: &Group, op: Op) -> Result<Outcome> {
    let weights = Vec::from_iter((0..group.size()).map(|rank| 0.1 + 0.6 * rank as f64));
    let own = &weights[group.ranks()[0].index()..][..group.ranks().len()];
    let call = |buffers: &[Buffer<T>]| group.start().weights(own).all_reduce(buffers, op)?.wait();
    on_hostile_inputs(group, call, |inputs, is_ring| {
        weighed(op, inputs, &weights, is_ring)
    })
}

/// `W` is the type of `wire`.
fn on_wire<W: Number<Wide = f32>>(group: &Group, wire: Wire) -> Result<Outcome> {
    let call = |buffers: &[Buffer<f32>]| {
        group
            .start()
            .wire(wire)
            .all_reduce(buffers, Op::Sum)?
            .wait()
    };
    on_hostile_inputs(group, call, |inputs, is_ring| {
        let narrow = |input: &Vec<f32>| input.iter().map(|&it| W::narrow((it, 0), 1)).collect();
        let sums = all_reduced(Op::Sum, &Vec::from_iter(inputs.iter().map(narrow)), is_ring);
        sums.into_iter().map(W::wide).collect()
    })
}

/// Checks a `call` in place. `expected` is told whether it went round a ring.
fn on_hostile_inputs<T: Number>(
    group: &Group,
    call: impl Fn(&[Buffer<T>]) -> allfold::Result<Report>,
    expected: impl Fn(&[Vec<T>], bool) -> Vec<T>,
) -> Result<Outcome> {
    let len = SHARE_LEN * (group.size() | 1);
    let inputs: Vec<_> = (0..group.size())
        .map(|rank| values::<T>(Mix::Hostile, rank, len))
        .collect();
    let buffers = (group.ranks().iter()).map(|rank| rank.upload(&inputs[rank.index()]));
    let buffers = buffers.collect::<allfold::Result<Vec<_>>>()?;
    let report = call(&buffers)?;
    let expected = expected(&inputs, report.algorithm() == Some(Algorithm::Ring));
    for (rank, buffer) in group.ranks().iter().map(Rank::index).zip(&buffers) {
        if let Some((index, text)) = difference(&buffer.to_vec()?, &expected) {
            let operands: Vec<_> = inputs.iter().map(|input| shown(input[index])).collect();
            let operands = operands.join(", ");
            let text = format!("on rank {rank}, {text}; the ranks held {operands}");
            return Ok((report, Some(text)));
        }
    }
    Ok((report, None))
}

fn sharded<T: Number>(group: &Group, op: Op, mix: Mix) -> Result<Outcome> {
    let data = values::<T>(mix, 0, SHARE_LEN * group.size());
    let array = group.shard(&data)?;
    let result = match op {
        Op::Prod => array.on_devices().prod(),
        Op::Min => array.on_devices().min(),
        Op::Max => array.on_devices().max(),
        Op::Avg => array.on_devices().mean(),
        _ => array.on_devices().sum(),
    }?;
    outcome(&result, tree(op, &data))
}

/// A mean and two norms whose sums leave the accumulator's range, as squares of 2 to the `power` do.
fn beyond_range<T: Number>(
    group: &Group,
    element_type: DType,
    power: i32,
    of: fn(f64) -> T,
    check: &mut impl FnMut(String, &dyn Fn() -> Result<Outcome>) -> Result<()>,
) -> Result<()> {
    // Their second pass is the host's by design, so it stands in for no kernel.
    let unreported = |(_, wrong): Outcome| (Report::default(), wrong);
    check(format!("sharded avg of huge {element_type}"), &|| {
        sharded::<T>(group, Op::Avg, Mix::Huge).map(unreported)
    })?;
    for (size, unit) in [("huge", 2f64.powi(power)), ("tiny", 2f64.powi(-power))] {
        check(format!("sharded norm of {size} {element_type}"), &|| {
            let array = group.shard(&[of(3.0 * unit), of(-4.0 * unit)].repeat(64 * 64))?;
            outcome(&array.on_devices().norm()?, of(5.0 * 64.0 * unit)).map(unreported)
        })?;
    }
    Ok(())
}

fn outcome<T: Number>(result: &Scalar<T>, expected: T) -> Result<Outcome> {
    let found = result.buffers().iter().map(|buffer| buffer.to_vec());
    let found = found.collect::<allfold::Result<Vec<_>>>()?.concat();
    let wrong = difference(&found, &vec![expected; found.len()]);
    Ok((result.report(), wrong.map(|(_, text)| text)))
}

/// The first element whose bits differ, and a description of all that do.
pub(super) fn difference<T: Number>(found: &[T], expected: &[T]) -> Option<(usize, String)> {
    let differs = |&i: &usize| bytemuck::bytes_of(&found[i]) != bytemuck::bytes_of(&expected[i]);
    let mut wrong = (0..found.len()).filter(differs);
    let first = wrong.next()?;
    let text = format!(
        "{} of {} elements; element {first} is {}, not {}",
        1 + wrong.count(),
        found.len(),
        shown(found[first]),
        shown(expected[first]),
    );
    Some((first, text))
}

fn shown<T: Number>(value: T) -> String {
    let bytes = bytemuck::bytes_of(&value).iter().rev();
    let bits = bytes.fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    format!("{value:?} ({bits:#x})")
}

#[cfg(test)]
mod tests {
    use allfold::{Engine, Link};

    use super::super::report::verdict;
    use super::*;
    use crate::base::error::Error;

    #[test]
    fn one_wrong_bit_fails_the_check_and_is_described() {
        let (expected, mut run) = (
            [1.0, 0.0f32],
            Run::new(Link::Auto, Some(Engine::Host), &[0]),
        );
        assert_eq!(difference(&expected, &expected), None);
        run.add("sum of f32".to_owned(), Report::default(), None);
        assert!(verdict(std::slice::from_ref(&run)).is_ok());

        let (_, text) = difference(&[1.0, -0.0], &expected).unwrap();
        run.add("min of f32".to_owned(), Report::default(), Some(text));
        let json = serde_json::to_value(&run).unwrap();
        assert_eq!(json["status"], "wrong");
        assert_eq!(
            json["wrong"][0],
            "min of f32: 1 of 2 elements; element 1 is -0.0 (0x80000000), not 0.0 (0x0)"
        );
        assert!(matches!(verdict(&[run]), Err(Error::Failed(_))));
    }
}
