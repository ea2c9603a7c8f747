//! Drives the app as a person would, and asserts on what it then holds.

mod command_line;
mod driver;
mod exploring;
mod foreign;
mod hangs;
mod made_up;
mod opening;
mod snapshot;
mod tables;
