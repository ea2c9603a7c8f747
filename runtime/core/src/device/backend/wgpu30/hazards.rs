//! Finds the barriers that a submission owes to the host and to other devices.

use allfold_plan::SlotKind;
use smallvec::SmallVec;

use super::memory::Buffers;
use crate::device::backend::{Block, Command, Role};

/// The blocks of a submission that someone other than this device also touches.
#[derive(Default)]
pub(super) struct Hazards<'a> {
    pub(super) from_host: SmallVec<[&'a Buffers; 4]>,
    pub(super) to_host: SmallVec<[&'a Buffers; 4]>,
    /// These change hands between devices.
    pub(super) acquired: SmallVec<[&'a Buffers; 4]>,
    pub(super) released: SmallVec<[&'a Buffers; 4]>,
}

impl<'a> Hazards<'a> {
    pub(super) fn of(commands: &[Command<'a>]) -> Self {
        let mut hazards = Self::default();
        commands.iter().for_each(|command| hazards.add(command));
        hazards
    }

    fn add(&mut self, command: &Command<'a>) {
        match command {
            Command::Stamp(_) => {}
            Command::Publish(block) => Self::insert(&mut self.to_host, Buffers::of(block)),
            Command::Launch(_) => {}
            Command::Copy { from, to, .. } => {
                self.touch(from.block, false);
                self.touch(to.block, true);
            }
            Command::Reduce { inputs, output, .. } => {
                inputs
                    .iter()
                    .for_each(|input| self.touch(input.block, false));
                self.touch(output.block, true);
            }
        }
    }

    fn touch(&mut self, block: &'a Block, writes: bool) {
        use SlotKind::{Borrowed, Download, Exported, Lent, Pages, SharedPages};
        let buffers = Buffers::of(block);
        let list = match buffers.role {
            Role::Slot(Pages | Download) if writes => &mut self.to_host,
            Role::Slot(Pages) => &mut self.from_host,
            // Overwriting takes a buffer over, and a reader leaves nothing to hand on.
            Role::Slot(SharedPages) if writes => &mut self.released,
            Role::Slot(SharedPages) => &mut self.acquired,
            // Its owner may read it between its peers' reads.
            Role::Slot(Exported) => {
                Self::insert(&mut self.acquired, buffers);
                &mut self.released
            }
            // Another process's host or device is on the other side, and this one can't know which.
            Role::Slot(Lent | Borrowed) if writes => {
                Self::insert(&mut self.to_host, buffers);
                &mut self.released
            }
            Role::Slot(Lent | Borrowed) => {
                Self::insert(&mut self.from_host, buffers);
                Self::insert(&mut self.acquired, buffers);
                &mut self.released
            }
            _ => return,
        };
        Self::insert(list, buffers);
    }

    fn insert(list: &mut SmallVec<[&'a Buffers; 4]>, buffers: &'a Buffers) {
        if !list.iter().any(|&known| std::ptr::eq(known, buffers)) {
            list.push(buffers);
        }
    }
}
