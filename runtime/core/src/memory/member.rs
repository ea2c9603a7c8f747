//! One rank's device, and what the runtime keeps with it.

use std::sync::Arc;
use std::time::Duration;

use allfold_trace::write::Site;
use parking_lot::Mutex;

use crate::base::delays::Delays;
use crate::device::backend::{CopyQueues, Device};
use crate::memory::claims::Claims;
use crate::memory::unreported::Unreported;
use crate::record::{Recorder, Scope};
use crate::transport::Heap;
use crate::{DeviceInfo, Error, Result};

pub(crate) struct Member {
    /// The rank in the whole group, which is what messages name, also in a sub-group.
    pub(crate) rank: u32,
    pub(crate) info: DeviceInfo,
    /// `None` for a CPU rank.
    pub(crate) device: Option<Arc<dyn Device>>,
    /// Whether allfold's buffers on this GPU are host pages, which the host engine can work on.
    pub(crate) maps_buffers: bool,
    /// Where a CPU rank's large buffers lie, so that the other processes of its machine can read them.
    pub(crate) heap: Option<Arc<Heap>>,
    pub(crate) timeout: Duration,
    /// Pauses before each call, in a group for tests.
    pub(crate) delays: Option<Delays>,
    pub(crate) recorder: Option<Arc<Recorder>>,
    pub(crate) claims: Mutex<Claims>,
    pub(crate) unreported: Unreported,
}

impl Member {
    /// The device of a rank that has a lane or a block.
    pub(crate) fn gpu(&self) -> &dyn Device {
        self.device
            .as_deref()
            .expect("a CPU rank has no device work")
    }

    /// The copy queues of a rank that has steps on them.
    pub(crate) fn copy_queues(&self) -> &dyn CopyQueues {
        (self.gpu().copy_queues()).expect("only a device with copy queues has concurrent buffers")
    }

    /// Puts the user's work so far in front of our next submit.
    pub(crate) fn flush(&self) -> Result<()> {
        self.device.as_ref().map_or(Ok(()), |device| device.flush())
    }

    /// Begins a span of the user's work, if the group is traced.
    pub(crate) fn scope(&self, name: &str, site: Site) -> Scope {
        Scope::open(self.recorder.as_ref(), self.rank, name, site)
    }

    /// Begins the span in which `kernel` is compiled for this rank, if the group is traced.
    pub(crate) fn compiling(&self, kernel: std::fmt::Arguments<'_>) -> Scope {
        self.scope(&format!("compile {kernel}"), Site::Compilation(self.rank))
    }

    /// Names this rank as the place of an error.
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.context(format_args!("rank {} ({})", self.rank, self.info.name))
    }
}
