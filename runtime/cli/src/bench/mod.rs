//! `allfold bench`: times a workload over a range of sizes, beside a baseline, and checks it.

mod bus;
mod by_hand;
mod callers;
mod case;
mod contender;
mod copies;
mod decode;
mod fold;
mod gpu;
mod kernels;
mod lacking;
mod network;
mod once;
mod operands;
mod options;
mod outcome;
mod pattern;
mod read_only;
mod sample;
mod sweep;
mod table;
mod timing;
mod trial;

pub(crate) use self::once::check_collective;
pub(crate) use self::options::{Options, one_type};
pub(crate) use self::sample::sample_all_reduce;
pub(crate) use self::timing::{median, warn_of_debug_build};
pub(crate) use self::trial::{Prepared, Trial};
use crate::collective::collective_or;
use crate::error::Result;
use crate::job;

collective_or! {
    Workload {
        Keyed = "keyed": "Many small keyed all-reduces in flight together",
        Decode = "decode": "Dependent rounds of a small kernel and an all-reduce",
        Fold = "fold": "The reduction of a sharded array to one value",
        Kernels = "kernels": "Each kernel, beside a copy within its device",
        Bus = "bus": "Each collective, beside copies between the cards and the host",
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    options.check_workload()?;
    match options.workload {
        Workload::Collective(_) | Workload::Keyed | Workload::Decode => sweep::run(options),
        Workload::Fold => fold::run(options),
        Workload::Kernels => {
            job::require_alone("bench kernels").and_then(|()| kernels::run(options))
        }
        Workload::Bus => job::require_alone("bench bus").and_then(|()| bus::run(options)),
    }
}
