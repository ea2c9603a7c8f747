//! The rules that the validation layer does not check, and that software drivers forgive.

mod host;
mod ownership;
mod threads;

pub(crate) use self::host::{HostWrites, Writer};
pub(crate) use self::ownership::{Ownership, Party};
pub(crate) use self::threads::Callers;
