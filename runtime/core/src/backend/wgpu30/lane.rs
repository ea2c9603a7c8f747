//! wgpu's queue as a lane: submits with tickets, and waits with deadlines.
//!
//! `PollType::Wait` is never used: when it times out while another thread polls, wgpu panics, and
//! on GL it locks the whole adapter. A Vulkan lane sleeps on a timeline semaphore of its own, and
//! any other polls with back-off.
//!
//! A signal that is staged on wgpu's queue goes out with the next submit of *any* thread, so the
//! timeline can reach a ticket before its work is even queued. It is therefore only the alarm
//! clock, and wgpu's completion callback is the proof. That saves the second, empty submit which
//! would otherwise have to follow every batch of steps.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::errors::{guarded, unwinding};
use super::vulkan::Timeline;
use crate::backend::Ticket;
use crate::{Error, Result};

/// How long to poll before sleeping. A sleep is never shorter than the timer's slack, about this.
const POLL_TIME: Duration = Duration::from_micros(100);
const MAX_SLEEP: Duration = Duration::from_millis(2);

pub(crate) struct Lane {
    timeline: Option<Timeline>,
    pub(crate) queue: wgpu::Queue,
    pub(crate) device: wgpu::Device,
    /// Held across a submit, so that signals go out in order.
    issued: Mutex<Issued>,
    /// The last ticket known to be complete.
    done: Arc<AtomicU64>,
    drain_timeout: Duration,
}

#[derive(Clone, Copy, Default)]
struct Issued {
    last: Ticket,
    /// Whether there are writes of ours that no ticket covers yet.
    writes_follow: bool,
}

impl Lane {
    pub(super) fn new(
        device: wgpu::Device,
        queue: wgpu::Queue,
        timeline: Option<Timeline>,
        drain_timeout: Duration,
    ) -> Self {
        Self {
            timeline,
            queue,
            device,
            issued: Mutex::default(),
            done: Arc::default(),
            drain_timeout,
        }
    }

    pub(crate) fn submit(
        &self,
        buffers: impl IntoIterator<Item = wgpu::CommandBuffer>,
    ) -> Result<Ticket> {
        let mut issued = self.issued.lock();
        let ticket = issued.last + 1;
        if let Some(timeline) = &self.timeline {
            timeline.stage_signal(&self.queue, ticket);
        }
        let submitted = guarded(&self.device, || self.queue.submit(buffers));
        // wgpu tells only the device's owner of a loss. We see it as a submit that went nowhere.
        let unsent = (self.timeline.as_ref()).is_some_and(|t| t.unstage_signal(&self.queue));
        if unsent {
            return Err(submitted
                .err()
                .unwrap_or_else(|| Error::device("the device was lost")));
        }
        *issued = Issued {
            last: ticket,
            writes_follow: false,
        };
        let done = self.done.clone();
        self.queue.on_submitted_work_done(move || {
            done.fetch_max(ticket, Ordering::Release);
        });
        submitted.map(|_| ticket)
    }

    pub(super) fn write_with_next(
        &self,
        to: &wgpu::Buffer,
        offset_bytes: u64,
        data: &[u8],
    ) -> Result<()> {
        guarded(&self.device, || {
            self.queue.write_buffer(to, offset_bytes, data)
        })?;
        self.issued.lock().writes_follow = true;
        Ok(())
    }

    pub(super) fn last_ticket(&self) -> Result<Ticket> {
        let Issued {
            last,
            writes_follow,
        } = *self.issued.lock();
        if writes_follow {
            self.submit([])
        } else {
            Ok(last)
        }
    }

    pub(super) fn reached(&self, ticket: Ticket) -> Result<bool> {
        if self.is_done(ticket) {
            return Ok(true);
        }
        if let Some(timeline) = &self.timeline
            && timeline.value()? < ticket
        {
            return Ok(false);
        }
        self.poll()?;
        Ok(self.is_done(ticket))
    }

    pub(super) fn wait_until(&self, ticket: Ticket, until: Instant) -> Result<bool> {
        let is_done = || self.is_done(ticket);
        let Some(timeline) = self.timeline.as_ref().filter(|_| !is_done()) else {
            return self.poll_until(until, is_done);
        };
        if !timeline.wait_until(ticket, until)? {
            return Ok(false);
        }
        // wgpu's own fence is signalled by the same batch, but may be a moment later.
        if self.poll_until(Instant::now() + POLL_TIME, is_done)? {
            return Ok(true);
        }
        // Another thread took the signal. Whoever takes this one submits after our work.
        let reached = timeline.wait_until(self.submit([])?, until)?;
        if reached {
            self.done.fetch_max(ticket, Ordering::Release);
        }
        Ok(reached)
    }

    /// Runs wgpu's callbacks until `condition` holds, and says whether it did before `until`.
    pub(super) fn poll_until(&self, until: Instant, condition: impl Fn() -> bool) -> Result<bool> {
        let start = Instant::now();
        while !condition() {
            self.poll()?;
            if condition() {
                break;
            }
            let now = Instant::now();
            if now >= until {
                return Ok(false);
            }
            match now - start {
                waited if waited < POLL_TIME => std::thread::yield_now(),
                waited => std::thread::sleep((waited / 8).min(MAX_SLEEP)),
            }
        }
        Ok(true)
    }

    /// wgpu reports a loss as whatever it broke, such as an invalid buffer. The timeline knows.
    pub(super) fn cause(&self, symptom: Error) -> Error {
        self.check().err().unwrap_or(symptom)
    }

    fn check(&self) -> Result<()> {
        (self.timeline.as_ref()).map_or(Ok(()), |timeline| timeline.value().map(drop))
    }

    fn poll(&self) -> Result<()> {
        // Polling a lost device panics, and the program's panic hook runs even if that is caught.
        self.check()?;
        let status = unwinding(|| self.device.poll(wgpu::PollType::Poll));
        let status = status.map_err(|error| self.cause(error))?;
        status.map(drop).map_err(Error::device)
    }

    fn is_done(&self, ticket: Ticket) -> bool {
        self.done.load(Ordering::Acquire) >= ticket
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let (last, until) = (
            self.issued.get_mut().last,
            Instant::now() + self.drain_timeout,
        );
        let drained = match &self.timeline {
            Some(timeline) => timeline.wait_until(last, until),
            None => self.wait_until(last, until),
        };
        if let Ok(false) = drained {
            // A semaphore with a pending signal must not be destroyed, and dropping the last
            // handle of a queue waits for it with no deadline.
            tracing::warn!("leaking a device whose queue is still busy");
            std::mem::forget((self.timeline.take(), self.queue.clone()));
        }
        // Frees what the last submissions held, also on a device that its owner never polls.
        let _ = self.poll();
    }
}
