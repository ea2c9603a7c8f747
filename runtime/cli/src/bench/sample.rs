//! One quick measurement, for other commands.

use allfold::{Group, Op};
use allfold_plan::DType;

use super::case::Case;
use super::operands::Operands;
use super::options::Buffers;
use super::pattern::Pattern;
use super::timing::Average;
use crate::collective::Collective;
use crate::error::Result;
use crate::job;
use crate::ran::Ran;

pub(crate) struct Sampled {
    pub(crate) time_us: f64,
    pub(crate) wrong: u64,
    pub(crate) ran: Ran,
}

/// Checks and then times an f32 sum in place, on allfold's own buffers.
pub(crate) fn sample_all_reduce(group: &Group, bytes: u64, iterations: u32) -> Result<Sampled> {
    let case = Case {
        collective: Collective::AllReduce,
        element_type: DType::F32,
        op: Op::Sum,
        root: 0,
        ranks: group.size(),
        count: bytes as usize / size_of::<f32>(),
        in_place: true,
    };
    let pattern = Pattern::<f32>::new(case.ranks, case.op);
    let operands = Operands::new(group, case, Buffers::Own)?;
    let mut ran = Ran::default();
    operands.reset(&pattern, 0)?;
    ran.add(operands.call(group)?);
    let wrong = operands.count_wrong(&pattern, 0)?;
    let times_us = Average::Slowest.medians_us(1, (1, iterations), |_| {
        ran.add(operands.call(group)?);
        Ok(group.synchronize()?)
    })?;
    Ok(Sampled {
        time_us: times_us[0],
        wrong: job::sum(wrong)?,
        ran: ran.everywhere()?,
    })
}
