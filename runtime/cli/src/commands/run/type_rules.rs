//! What a reduction does with each type that a file can hold.

use allfold::Op;

use super::arithmetic::Arithmetic;
use crate::base::element::accepts;
use crate::base::error::{Result, usage};
use crate::files::{Contents, ElementType};

/// Whether the result is the tensor itself, which must then be equal in all inputs: a mask has no
/// average, integers take no weights, and strings have no arithmetic.
pub(super) fn is_kept(element_type: &ElementType, arithmetic: Arithmetic<'_>) -> bool {
    match element_type {
        ElementType::Number(number) => arithmetic.is_weighted() && !number.is_float(),
        ElementType::Complex(_) => false,
        ElementType::Bool => matches!(arithmetic.op, Op::Sum | Op::Avg),
        ElementType::Opaque { .. } => true,
    }
}

/// Requires the `arithmetic` to have a meaning for every tensor.
pub(super) fn check(input: &Contents, arithmetic: Arithmetic<'_>) -> Result<()> {
    let (op, keeps) = (arithmetic.op, arithmetic.keeps_equal_values());
    for tensor in &input.tensors {
        let why = match tensor.element_type {
            ElementType::Number(number) if !accepts(number, op) => format!("{op} is for integers"),
            ElementType::Complex(_) if !matches!(op, Op::Sum | Op::Avg) => {
                format!("complex numbers have sum and avg, but no {op}")
            }
            ElementType::Number(_) if is_kept(&tensor.element_type, arithmetic) && !keeps => {
                "weights are for floats. Integers that are equal in all inputs are kept, but only \
                 by an avg or by weights that add up to 1"
                    .to_owned()
            }
            ElementType::Opaque { .. } if !keeps => {
                format!("allfold can move that type, but has no {op} for it")
            }
            _ => continue,
        };
        return Err(usage!(
            "{}: {} is {}, and {why}",
            input.path.display(),
            tensor.label(),
            tensor.element_type
        ));
    }
    Ok(())
}

/// The error for a kept tensor whose byte at `offset_bytes` differs between two inputs.
pub(super) fn differs(
    [a, b]: [&Contents; 2],
    tensor: usize,
    offset_bytes: u64,
    op: Op,
) -> crate::base::error::Error {
    let tensor = &a.tensors[tensor];
    let why = match &tensor.element_type {
        ElementType::Bool => format!("masks that differ have no {op}; `or` and `and` combine them"),
        ElementType::Number(number) => format!("weights are for floats, not for {number}"),
        other => format!("allfold has no arithmetic for {other}"),
    };
    usage!(
        "{} differs between {} and {} at element {}, and {why}",
        tensor.label(),
        a.path.display(),
        b.path.display(),
        u128::from(offset_bytes) * 8 / u128::from(tensor.element_type.bits())
    )
}
