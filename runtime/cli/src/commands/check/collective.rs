//! One checked call that is not timed.

use allfold::{Group, Op, Report};
use allfold_plan::DType;

use crate::base::collective::Collective;
use crate::base::error::Result;
use crate::measure::case::Case;
use crate::measure::operands::{Buffers, Operands};
use crate::measure::pattern::Pattern;

/// Makes `collective` on about `bytes` of u32, and counts the wrong elements.
pub(super) fn check_collective(
    group: &Group,
    collective: Collective,
    is_plain: bool,
    bytes: u64,
) -> Result<(Report, u64)> {
    let case = Case {
        collective,
        element_type: DType::U32,
        op: Op::Sum,
        root: group.size() - 1,
        ranks: group.size(),
        count: 0,
        in_place: collective == Collective::Broadcast,
        wire: None,
    }
    .sized(bytes);
    let pattern = Pattern::<u32>::new(case.ranks, case.op);
    let buffers = if is_plain {
        Buffers::Plain
    } else {
        Buffers::Own
    };
    let operands = Operands::new(group, case, buffers)?;
    operands.reset(&pattern, 0)?;
    let report = operands.call(group)?;
    Ok((report, operands.count_wrong(&pattern, 0)?))
}
