//! Spans for the program's own work.

use std::fmt;
use std::sync::Arc;

use allfold_trace::write::{Compute, Site, Timing};

use super::{Recorder, Stamps};

/// Shows host code in the trace, from [`Rank::scope`](crate::Rank::scope) until this is dropped. One that outlives
/// its group is not recorded.
#[must_use = "the scope ends when this is dropped"]
pub struct Scope(Option<Open>);

struct Open {
    recorder: Arc<Recorder>,
    name: Arc<str>,
    site: Site,
    start_ns: u64,
    stamps: Option<Stamps>,
    /// Keeps the recorder polling the device.
    _watch: Option<Arc<()>>,
}

impl Scope {
    /// Work on a device gets two timestamps, for the caller to put round it.
    pub(crate) fn open(
        recorder: Option<&Arc<Recorder>>,
        rank: u32,
        name: &str,
        site: Site,
    ) -> Self {
        Self(recorder.cloned().map(|recorder| Open {
            stamps: match site {
                Site::HostScope(_) => None,
                _ => recorder.stamps(rank, 2),
            },
            _watch: match (site, &recorder.queues[rank as usize]) {
                (Site::HostScope(_), _) | (_, None) => None,
                (_, Some(queue)) => Some(queue.watch()),
            },
            name: name.into(),
            start_ns: recorder.now_ns(),
            recorder,
            site,
        }))
    }

    #[cfg(any(feature = "wgpu-30", feature = "cuda"))]
    pub(crate) fn stamps(&self) -> Option<[u32; 2]> {
        self.0.as_ref()?.stamps.as_ref()?.slots[..].try_into().ok()
    }

    /// A function that ends the scope, for when its work is complete. If that is dropped without a
    /// call, the work never ran and nothing is recorded.
    #[cfg(any(feature = "wgpu-30", feature = "cuda"))]
    pub(crate) fn deferred(mut self) -> Option<impl FnOnce() + Send + 'static> {
        self.0.take().map(|open| move || open.close())
    }
}

impl Open {
    fn close(self) {
        let compute = Compute {
            name: self.name,
            site: self.site,
            submit_ns: self.start_ns,
            time_ns: self.start_ns..self.recorder.now_ns(),
            timing: Timing::Host,
        };
        self.recorder.compute(compute, self.stamps);
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        if let Some(open) = self.0.take() {
            open.close();
        }
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope")
            .field(&self.0.as_ref().map(|open| &open.name))
            .finish()
    }
}
