//! Groups that span the processes of a job. Each test starts this same binary as those.

mod building;
pub(crate) mod by_hand;
mod damage;
mod endings;
mod exceptions;
mod faults;
mod forks;
mod kills;
pub(crate) mod launch;
mod leftovers;
pub(crate) mod links;
mod machines;
mod memory;
mod names;
#[cfg(feature = "mpi")]
mod own_mpi;
mod shrinking;
mod sizes;
mod suite;
mod supplied;
mod tracing;

use allfold::{Op, Rank, Result};

/// Checks a sum over all ranks.
fn sum(rank: &Rank) -> Result<()> {
    let x = rank.upload(&[1u32 << rank.index(); 8])?;
    rank.all_reduce(&x, Op::Sum)?;
    assert_eq!(x.to_vec()?, [(1 << rank.size()) - 1; 8]);
    Ok(())
}
