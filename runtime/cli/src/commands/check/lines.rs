//! The kernels on rows and columns, prefix sums, top-k, histograms and maps. Each result must have the
//! bits that one CPU rank gives for the whole array.

use allfold::{Group, Report, Sharded, Values, bf16};
use clap::ValueEnum;

use super::calls::Outcome;
use super::inputs::{Mix, values};
use super::reference::Number;
use crate::base::error::Result;
use crate::base::fold::{Fold, Query, Results};

/// The rows of each rank, and their length. Only the large array gets kernels for its own shape.
const SMALL: (usize, usize) = (41, 23);
const LARGE: (usize, usize) = (256, 172);

type Check<'a> = dyn FnMut(String, &dyn Fn() -> Result<Outcome>) -> Result<()> + 'a;
type Answer = Result<(Vec<Results>, Report)>;

pub(super) fn everything(group: &Group, has_wgpu: bool, check: &mut Check<'_>) -> Result<()> {
    use Fold::{Cumsum, Dot, Logsumexp, Mean, Sum, TopK, Var};
    let cpu = &Group::builder()
        .one_process()
        .devices("cpu")
        .ranks(1)
        .build()?;
    let mut queries =
        |shape: (usize, usize), axis: Option<u8>, folds: &[Fold], compare: Comparison| {
            folds.iter().try_for_each(|&fold| {
                let query = Query { fold, axis, k: 3 };
                let lines = axis.map_or("array", |axis| ["columns", "rows"][usize::from(axis)]);
                let name = format!(
                    "sharded {fold} of the {lines} of {}, in rows of {}",
                    compare.0, shape.1
                );
                check(name, &|| compare.1([group, cpu], shape, query))
            })
        };
    let all = Vec::from_iter(
        Fold::value_variants()
            .iter()
            .copied()
            .filter(|it| ![Dot, TopK].contains(it)),
    );
    queries(SMALL, Some(1), &all, ("f32", of_type::<f32>))?;
    queries(SMALL, Some(1), &[Var, Logsumexp], ("f64", of_type::<f64>))?;
    queries(SMALL, Some(1), &[Cumsum], ("bf16", of_type::<bf16>))?;
    queries(SMALL, Some(1), &[Mean, Cumsum], ("i32", of_type::<i32>))?;
    queries(LARGE, Some(0), &[Sum], ("f32", of_type::<f32>))?;
    queries(LARGE, Some(1), &[Sum], ("f32", of_type::<f32>))?;
    queries(LARGE, None, &[Var, Cumsum, TopK], ("f32", of_type::<f32>))?;

    let mut of_floats = |name: &str, ask: &dyn Fn(&Group, &Sharded<f32>) -> Answer| {
        check(format!("sharded {name} of f32"), &|| {
            compare([group, cpu], SMALL, ask)
        })
    };
    of_floats("summary", &|_, x| {
        let x = x.each_row();
        let all = x.summary()?;
        Ok((
            [all.sum, all.var, all.min, all.max]
                .map(Results::from)
                .into(),
            x.report(),
        ))
    })?;
    of_floats("histogram", &|_, x| {
        let x = x.values();
        Ok((vec![x.histogram(50, -1.1..=1.1)?.counts.into()], x.report()))
    })?;
    if has_wgpu {
        let sum = |x: Values<f32>| Ok((vec![vec![x.sum()?].into()], x.report()));
        of_floats("map", &|on, x| match std::ptr::eq(on, cpu) {
            true => sum(on
                .shard(&Vec::from_iter(x.to_vec()?.iter().map(|x| x.abs())))?
                .values()),
            false => sum(on
                .kernel("fn each(x: f32) -> f32 { return abs(x); }")?
                .map(x)?),
        })?;
    }
    Ok(())
}

/// A type's name, and what compares a query on it.
type Comparison = (
    &'static str,
    fn([&Group; 2], (usize, usize), Query) -> Result<Outcome>,
);

fn of_type<T: Number>(groups: [&Group; 2], shape: (usize, usize), query: Query) -> Result<Outcome> {
    compare::<T>(groups, shape, &|_, x| query.ask(x.values()))
}

fn compare<T: Number>(
    [group, cpu]: [&Group; 2],
    (rows, row_len): (usize, usize),
    ask: &dyn Fn(&Group, &Sharded<T>) -> Answer,
) -> Result<Outcome> {
    let data = values::<T>(Mix::Ordinary, 0, rows * row_len * group.size());
    let (found, report) = ask(group, &group.shard_rows(&data, row_len)?)?;
    let mut wrong = 0;
    for (found, expected) in found
        .iter()
        .zip(ask(cpu, &cpu.shard_rows(&data, row_len)?)?.0)
    {
        let (expected, size) = (expected.own_bytes()?, found.element_type.bytes() as usize);
        let (own, expected) = (
            found.own_bytes()?,
            found.own_part(&expected, group.ranks()[0].index()),
        );
        wrong += (own.chunks(size).zip(expected.chunks(size)))
            .filter(|(a, b)| a != b)
            .count();
    }
    Ok((
        report,
        (wrong > 0).then(|| format!("{wrong} results differ from the CPU's")),
    ))
}
