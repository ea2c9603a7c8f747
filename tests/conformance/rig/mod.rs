//! Tests on the rig, which `tests/run` runs by themselves, under `tests/rig/run`.

// The rig itself, driven through ash.
mod cards;
mod queues;
mod raw;
mod sharing;
mod violations;

// allfold on the rig.
mod copy_queues;
mod deadlines;
mod faults;
mod groups;
mod late_imports;
mod opening;
mod processes;
mod quirks;
mod rates;
mod reuse;
mod soak;
