//! The rules that the validation layer does not check, and that software drivers forgive.

mod host;
mod ownership;

pub(crate) use self::host::{HostWrites, Writer};
pub(crate) use self::ownership::{Ownership, Party};
