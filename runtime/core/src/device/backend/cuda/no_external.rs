//! The `external` module on systems without file descriptors. Its type has no values.

use super::context::Current;
use crate::Result;
use crate::device::backend::{Block, Export};

pub(super) enum Imported {}

impl Imported {
    pub(super) fn new(_: &Current<'_>, export: Export, _: Option<Block>) -> Result<Self> {
        match export {}
    }

    pub(super) fn extent(&self) -> (u64, u64) {
        match *self {}
    }

    pub(super) fn original(&self) -> Option<&Block> {
        match *self {}
    }
}
