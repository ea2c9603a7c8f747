//! The weights of a reduction: which are allowed, and the factors that they stand for.

use crate::{Call, DType, Op};

impl Call {
    fn weight(&self) -> Option<f64> {
        self.weight_bits.map(f64::from_bits)
    }

    /// The nearest value in the type that the call accumulates in.
    fn rounded(&self, factor: f64) -> f64 {
        match self.dtype {
            Some(DType::F64) => factor,
            _ => f64::from(factor as f32),
        }
    }

    /// What is wrong with its weight, if anything is.
    pub(crate) fn check_weight(&self) -> Result<(), String> {
        let Some(weight) = self.weight() else {
            return Ok(());
        };
        Err(match self.op.zip(self.dtype) {
            None => "weights are for reductions".to_owned(),
            Some((_, dtype)) if !dtype.is_float() => {
                format!("weights are for floats, not for {dtype}")
            }
            _ if !weight.is_finite() => format!("its weight is {weight}, but must be finite"),
            Some((Op::Avg, _)) if weight < 0.0 => {
                format!("its weight is {weight}, but those of an average can't be negative")
            }
            Some((Op::Sum, _)) if !self.rounded(weight).is_finite() => {
                format!("its weight is {weight:e}, which is too large for f32")
            }
            Some((Op::Sum | Op::Avg, _)) => return Ok(()),
            Some((op, _)) => format!("weights are for sum and avg, not for {op}"),
        })
    }
}

/// What each weight is divided by.
fn total(calls: &[&Call]) -> f64 {
    match calls[0].op {
        Some(Op::Avg) => calls.iter().filter_map(|call| call.weight()).sum(),
        _ => 1.0,
    }
}

/// Checks what depends on every rank's weight.
pub(crate) fn check_total(calls: &[&Call]) -> Result<(), String> {
    match calls[0].weight().map(|_| total(calls)) {
        Some(total) if total == 0.0 || !total.is_finite() => Err(format!(
            "the weights add up to {total}, but an average needs a positive and finite total"
        )),
        _ => Ok(()),
    }
}

/// What each party's elements are multiplied by, in `calls` that agree. Without weights it is empty.
pub fn factors(calls: &[&Call]) -> Vec<f64> {
    let total = total(calls);
    let factor = |call: &&Call| Some(call.rounded(call.weight()? / total));
    calls.iter().filter_map(factor).collect()
}
