//! `allfold bench`: times a workload over a range of sizes, beside a baseline, and checks it.

mod bus;
mod by_hand;
mod callers;
mod contender;
mod copies;
mod decode;
mod fold;
mod kernels;
mod network;
mod options;
mod outcome;
mod read_only;
mod sweep;
mod table;
mod unsupported;

pub(crate) use self::options::Options;
use crate::base::collective::collective_or;
use crate::base::error::Result;
use crate::base::process;

collective_or! {
    Workload {
        Keyed = "keyed": "Many small keyed all-reduces in flight together",
        Decode = "decode": "Dependent rounds of a small kernel and an all-reduce",
        Fold = "fold": "A reduction of a sharded array",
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
            process::require_alone("bench kernels").and_then(|()| kernels::run(options))
        }
        Workload::Bus => process::require_alone("bench bus").and_then(|()| bus::run(options)),
    }
}
