//! One rank's device, and what the runtime keeps with it.

use std::sync::Arc;
use std::time::Duration;

use allfold_trace::write::{Lane, Site};
use parking_lot::Mutex;

use crate::backend::{Command, Device, Ticket};
use crate::claims::Claims;
use crate::delays::Delays;
use crate::record::Recorder;
use crate::{DeviceInfo, Error, Result, Scope};

pub(crate) struct Member {
    /// The rank in the whole group, which is what messages name, also in a sub-group.
    pub(crate) rank: u32,
    pub(crate) info: DeviceInfo,
    /// `None` for a CPU rank.
    pub(crate) device: Option<Arc<dyn Device>>,
    /// Whether allfold's buffers on this GPU are host pages, which the host engine can work on.
    pub(crate) maps_buffers: bool,
    pub(crate) timeout: Duration,
    /// Pauses before each call, in a group for tests.
    pub(crate) delays: Option<Delays>,
    pub(crate) recorder: Option<Arc<Recorder>>,
    pub(crate) claims: Mutex<Claims>,
}

impl Member {
    /// The device of a rank that has a lane or a block.
    pub(crate) fn gpu(&self) -> &dyn Device {
        self.device
            .as_deref()
            .expect("a CPU rank has no device work")
    }

    /// Submits work that is the user's compute, not part of a collective, and records it as such.
    pub(crate) fn submit_compute(
        &self,
        name: &str,
        mut commands: Vec<Command<'_>>,
    ) -> Result<Ticket> {
        let scope = Scope::open(self, name, Site::Kernel(Lane::Queue(self.rank)));
        if let Some([before, after]) = scope.stamps() {
            commands.insert(0, Command::Stamp(before));
            commands.push(Command::Stamp(after));
        }
        let end = scope.deferred();
        let ticket = self.gpu().submit(&commands)?;
        end.into_iter().for_each(|end| end());
        Ok(ticket)
    }

    /// Names this rank as the place of an error.
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.context(format_args!("rank {} ({})", self.rank, self.info.name))
    }
}
