//! Opens the group that the options describe, and says what it consists of and what ran on it.

pub(crate) mod listing;
mod options;
mod ranks;
mod reports;

pub(crate) use self::options::{GroupOptions, TIMEOUT};
pub(crate) use self::ranks::{
    describe, describe_ranks, links, of_root, other_than_wgpu, show_ranks,
};
pub(crate) use self::reports::Reports;
