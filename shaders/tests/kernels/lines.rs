//! The kernels on lines that the tests choose.

use allfold_plan::{DType, Grid, Job, LineFold, LineKernel, Statistic, Strides};

/// Every job on every type of value as a loop, from elements and from partial
/// results; every type of element in and out; and on f32, every job unrolled for each kind of block.
pub(crate) fn kernels() -> Vec<LineKernel> {
    use Statistic::*;
    let folds = [
        Sum, Prod, Squares, ExactSum, Min, Max, ArgMin, ArgMax, Moments, LogSumExp, Summary,
    ];
    let others = [
        (Job::Scan, Sum),
        (Job::ExclusiveScan, Sum),
        (Job::Count, Min),
    ];
    let mut kernels = Vec::new();
    for dtype in DType::ALL {
        for (job, statistic) in folds.map(|it| (Job::Fold, it)).into_iter().chain(others) {
            let fold = LineFold::new(statistic, dtype);
            let is_defined = if dtype.is_float() {
                statistic != ExactSum
            } else {
                !statistic.needs_floats()
            };
            let has_all = matches!(dtype, DType::F32 | DType::F64 | DType::I32 | DType::U64);
            if !is_defined || !(has_all || job == Job::Scan) {
                continue;
            }
            let output = matches!(job, Job::Scan | Job::ExclusiveScan).then_some(dtype);
            let kernel = LineKernel {
                fold,
                job,
                input: Some(dtype),
                output,
                block: None,
            };
            kernels.push(kernel);
            if has_all && matches!(job, Job::Fold | Job::Scan) {
                kernels.push(LineKernel {
                    input: None,
                    output: None,
                    ..kernel
                });
            }
            // A whole array, rows of 3 and of 172, and columns likewise.
            let blocks = [
                (1, 32, 0, 1),
                (1 << 20, 3, 3, 1),
                (999, 32, 172, 1),
                (3, 16, 1, 3),
                (172, 16, 1, 172),
            ];
            for (lines, run, line_step, position_step) in
                blocks.into_iter().filter(|_| dtype == DType::F32)
            {
                let positions = if line_step > 1 { line_step } else { 1 << 20 };
                let input = Strides {
                    start: 0,
                    line_step,
                    position_step,
                };
                let grid = Grid {
                    lines,
                    positions,
                    run,
                    input,
                    ..Grid::default()
                };
                kernels.extend(
                    Some(kernel.unrolled(&grid, Some(4), Some(4))).filter(|it| it.block.is_some()),
                );
            }
        }
        let widest = LineFold::new(Sum, DType::F64);
        kernels.push(LineKernel {
            fold: widest,
            job: Job::Fold,
            input: Some(dtype),
            output: None,
            block: None,
        });
    }
    kernels
}
