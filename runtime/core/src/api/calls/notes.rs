//! A few bytes from each rank to every process, which travel with the matching of a call.

use allfold_plan::{Collective, DType};

use super::part::Part;
use super::{Start, each_rank};
use crate::{Group, Result};

impl Group {
    /// Whether other processes have some of its ranks.
    pub(crate) fn spans_processes(&self) -> bool {
        self.ranks().len() < self.size()
    }

    /// The notes of all ranks, given those of this process's, about an array of `dtype`. An error
    /// takes its turn too, and so fails the call everywhere.
    pub(crate) fn exchange(&self, dtype: DType, own: Result<Vec<Vec<u8>>>) -> Result<Vec<Vec<u8>>> {
        let fill = |local: usize, part| match &own {
            Ok(notes) => Part::note(part, dtype, notes[local].clone()),
            Err(error) => Part::refuse(part, error),
        };
        let pending = Start::blocking(self).launch(each_rank(self, Collective::Sharded, &[], fill));
        let pending = own.and(pending)?;
        let completion = pending.completion.clone();
        pending.wait()?;
        Ok((completion.notes.get().cloned()).expect("a call that has run has its notes"))
    }
}
