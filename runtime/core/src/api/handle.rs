//! What all handles to a group and its ranks share.

use std::sync::Arc;

use crate::Builder;
use crate::progress::Runtime;

/// Keeps the group's threads running. A started call refers only to the runtime.
pub(crate) struct Handle {
    pub(crate) runtime: Arc<Runtime>,
    /// What the group was built from.
    pub(crate) builder: Builder,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.runtime.close();
    }
}
