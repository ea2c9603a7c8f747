//! One quick measurement.

use allfold::{Group, Op};
use allfold_plan::DType;

use crate::base::collective::Collective;
use crate::base::error::Result;
use crate::group::Reports;
use crate::job;
use crate::measure::case::Case;
use crate::measure::operands::{Buffers, Operands};
use crate::measure::pattern::Pattern;
use crate::measure::timing::Average;

pub(super) struct Speed {
    pub(super) time_us: f64,
    pub(super) wrong: u64,
    pub(super) ran: Reports,
}

/// Checks and then times an f32 sum in place, on allfold's own buffers.
pub(super) fn time_all_reduce(group: &Group, bytes: u64, iterations: u32) -> Result<Speed> {
    let case = Case {
        collective: Collective::AllReduce,
        element_type: DType::F32,
        op: Op::Sum,
        root: 0,
        ranks: group.size(),
        count: bytes as usize / size_of::<f32>(),
        in_place: true,
        wire: None,
    };
    let pattern = Pattern::<f32>::new(case.ranks, case.op);
    let operands = Operands::new(group, case, Buffers::Own)?;
    let mut ran = Reports::default();
    operands.reset(&pattern, 0)?;
    ran.add(operands.call(group)?);
    let wrong = operands.count_wrong(&pattern, 0)?;
    let times_us = Average::Slowest.medians_us(1, (1, iterations), |_| {
        ran.add(operands.call(group)?);
        Ok(group.synchronize()?)
    })?;
    Ok(Speed {
        time_us: times_us[0],
        wrong: job::sum(wrong)?,
        ran: ran.everywhere()?,
    })
}
