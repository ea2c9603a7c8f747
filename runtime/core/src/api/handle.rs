//! What all handles to a group and its ranks share.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Builder;
use crate::progress::Runtime;
use crate::record::Recorder;

/// Keeps the group's threads running. A started call refers only to the runtime.
pub(crate) struct Handle {
    pub(crate) runtime: Arc<Runtime>,
    /// What the group was built from.
    pub(crate) builder: Builder,
    /// A group that is shrunk passes this on.
    pub(crate) recording: Mutex<Option<Arc<Recording>>>,
}

/// Finishes a trace when it is dropped.
pub(crate) struct Recording(pub(crate) Arc<Recorder>);

impl Handle {
    pub(crate) fn close(&self) {
        if !self.runtime.is_inherited() {
            self.runtime.close("the group was closed");
            let _recording = self.recording.lock().take();
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        match self.runtime.is_inherited() {
            true => std::mem::forget((self.runtime.clone(), self.recording.get_mut().take())),
            false => {
                (self.runtime).close("the group was dropped before every rank had made the call")
            }
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.0.finish();
    }
}
