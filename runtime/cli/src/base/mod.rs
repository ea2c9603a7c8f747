//! Errors, the names and sizes that people type, and what this process knows of itself.

pub(crate) mod collective;
pub(crate) mod element;
pub(crate) mod environment;
pub(crate) mod error;
pub(crate) mod fold;
pub(crate) mod process;
pub(crate) mod size;
