//! Where runs come from: files that are read on other threads, the file dialog, and recent runs.

pub(crate) mod dialog;
pub(crate) mod loading;
pub(crate) mod recent;
pub(crate) mod run;
