//! Spans for the program's own work.

use std::fmt;
use std::sync::Arc;

use allfold_trace::write::{Begun, Compute, Site, Timing};

use super::{Recorder, Stamps};

/// Shows host code in the trace, from [`Rank::scope`](crate::Rank::scope) until this is dropped. One that outlives
/// its group has no end there.
#[must_use = "the scope ends when this is dropped"]
pub struct Scope(Option<Open>);

struct Open {
    listed: Listed,
    compute: Compute,
    stamps: Option<Stamps>,
    /// Keeps the recorder polling the device.
    _watch: Option<Arc<()>>,
}

/// Keeps a scope among those that are going on.
struct Listed {
    recorder: Arc<Recorder>,
    id: u64,
}

impl Scope {
    /// Work on a device gets two timestamps, for the caller to put round it.
    pub(crate) fn open(
        recorder: Option<&Arc<Recorder>>,
        rank: u32,
        name: &str,
        site: Site,
    ) -> Self {
        Self(recorder.cloned().map(|recorder| {
            let is_host_code = matches!(site, Site::HostScope(_) | Site::Compilation(_));
            let queue = (recorder.queues[rank as usize].as_ref()).filter(|_| !is_host_code);
            let (stamps, start_ns) = (
                queue.and_then(|_| recorder.stamps(rank, 2)),
                recorder.now_ns(),
            );
            let compute = Compute {
                name: name.into(),
                site,
                submit_ns: start_ns,
                time_ns: start_ns..start_ns,
                timing: Timing::Host,
            };
            let id = recorder.begin(Begun::Scope(compute.clone()));
            Open {
                _watch: queue.map(|queue| queue.watch()),
                listed: Listed { recorder, id },
                compute,
                stamps,
            }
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
    fn close(mut self) {
        let recorder = self.listed.recorder.clone();
        drop(self.listed);
        self.compute.time_ns.end = recorder.now_ns();
        recorder.compute(self.compute, self.stamps);
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.recorder.end(self.id);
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
            .field(&self.0.as_ref().map(|open| &open.compute.name))
            .finish()
    }
}
