//! This process's rank in one of PyTorch's process groups.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold::cuda::RankExt;
use allfold::{ErrorKind, Group, Rank, Result, internal};
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::call::{Call, Entry, InFlight, Started, release_to};
use super::relay::Relay;
use super::request::{Collective, Operands, Request};
use super::tags::Tags;
use crate::error::{AbortedError, OrRaise};
use crate::fork::Owned;
use crate::lifetime::Root;
use crate::wait::released;

/// The longest pause in the search for a sender.
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// How long that search goes on before it asks whether the program waits for it.
const SEARCH_TIME: Duration = Duration::from_millis(200);

/// A rank, and what keeps its group open.
type Place = (Rank, Arc<Root>);

/// What a communicator shares with its calls.
pub(super) struct Member {
    /// Closing takes this, so that no handle which Python still has keeps the peers waiting.
    place: Owned<Mutex<Option<Place>>>,
    /// What follows each error, if the library's numbers of the ranks are not PyTorch's global ones.
    legend: Option<String>,
}

impl Member {
    fn place(&self) -> PyResult<Place> {
        let place = self.place.get()?.lock().clone();
        place.ok_or_else(|| AbortedError::new_err("the process group has been destroyed"))
    }

    pub(super) fn rank(&self) -> PyResult<Rank> {
        self.place().map(|(rank, _)| rank)
    }

    pub(super) fn released<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> PyResult<T> {
        released(py, || {
            work().map_err(|error| match &self.legend {
                Some(legend) => internal::error(error.kind(), format_args!("{error} ({legend})")),
                None => error,
            })
        })
    }
}

/// This process's rank in a process group.
#[pyclass(frozen, module = "allfold.torch._backend")]
pub(super) struct Communicator {
    member: Arc<Member>,
    /// Whether it is no sub-group of another.
    is_whole: bool,
    /// The deadline that the library keeps, and the one that is wanted now.
    longest_timeout: Duration,
    timeout: Mutex<Duration>,
    in_flight: Mutex<InFlight>,
    tags: Mutex<Tags>,
}

/// How processes find each other: by a job's name on one machine, or over a relay.
#[derive(FromPyObject)]
enum Venue<'py> {
    Job(String, usize, usize),
    Relay(Bound<'py, Relay>),
}

#[pymethods]
impl Communicator {
    /// Waits for the other processes, and builds a group with one rank in each.
    #[new]
    fn new(
        py: Python<'_>,
        venue: Venue<'_>,
        cuda: Option<usize>,
        timeout: Duration,
        legend: Option<String>,
    ) -> PyResult<Self> {
        let device = cuda.map_or("cpu".to_owned(), |ordinal| format!("cuda:{ordinal}"));
        let builder = internal::without_wgpu(Group::builder().devices(device).timeout(timeout));
        let group = match venue {
            Venue::Job(name, rank, size) => released(py, || builder.job(name, rank, size).build()),
            Venue::Relay(relay) => {
                let transport = relay.get().transport()?;
                released(py, || builder.build_over(transport))
            }
        }?;
        let place = (group.ranks()[0].clone(), Root::new(py, group));
        Ok(Self::of(place, legend, true, timeout))
    }

    /// The sub-group of `members`, which only they make. It waits for no one.
    fn subgroup(&self, py: Python<'_>, members: Vec<usize>) -> PyResult<Self> {
        let (whole, root) = self.member.place()?;
        let rank = released(py, || whole.subgroup(&members))?;
        Ok(Self::of(
            (rank, root),
            self.member.legend.clone(),
            false,
            self.longest_timeout,
        ))
    }

    /// Makes a call and waits for it.
    fn run(&self, py: Python<'_>, request: Request, operands: Operands) -> PyResult<()> {
        let (rank, stream) = (self.member.rank()?, operands.stream());
        let (earlier, timeout) = (
            self.in_the_way(&request, &operands),
            self.timeout_of(&request),
        );
        self.member.released(py, move || {
            // Their errors are for those who wait for them.
            earlier
                .iter()
                .for_each(|call| _ = call.wait(Some(&rank), None));
            let pending = request.post(&rank, rank.start().will_wait(), operands)?;
            Started { pending, timeout }.wait(Some(&rank), None)?;
            release_to(&rank, stream)
        })
    }

    /// Starts a call, unless it must wait for an earlier one on the same memory.
    fn start(
        &self,
        py: Python<'_>,
        request: Request,
        operands: Operands,
    ) -> PyResult<Option<Call>> {
        let rank = self.member.rank()?;
        if !self.in_the_way(&request, &operands).is_empty() {
            return Ok(None);
        }
        let (held, footprint) = (Arc::new(()), operands.footprint());
        let (token, timeout) = (Arc::downgrade(&held), self.timeout_of(&request));
        let post = || request.post(&rank, rank.start().hold(held), operands);
        let pending = self.member.released(py, post)?;
        let started = Arc::new(Started { pending, timeout });
        self.in_flight.lock().add(Entry {
            started: started.clone(),
            name: request.name,
            footprint,
            token: token.clone(),
        });
        Ok(Some(Call {
            started: Owned::new(started),
            member: self.member.clone(),
            token,
        }))
    }

    /// Waits until the collectives that have started have ended, however they do.
    fn drain(&self, py: Python<'_>) -> PyResult<()> {
        self.wait_for(py, |entry| !entry.name.is_transfer())
    }

    /// Likewise for all calls but receives, which a program may leave open for good.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.wait_for(py, |entry| entry.name != Collective::Receive)
    }

    /// Whether all calls that have started have ended.
    fn is_idle(&self) -> bool {
        self.in_flight.lock().find(|_| true).is_empty()
    }

    /// Has later work on `stream` see the results of the calls that have ended.
    fn release_to(&self, py: Python<'_>, stream: Option<usize>) -> PyResult<()> {
        let rank = self.member.rank()?;
        match stream {
            Some(_) => released(py, move || release_to(&rank, stream)),
            None => Ok(()),
        }
    }

    /// The key of the next transfer to or from `peer` with `tag`.
    fn next_key(&self, sends: bool, peer: usize, tag: i64) -> PyResult<String> {
        self.check()?;
        Ok(self.tags.lock().next_key(sends, peer, tag))
    }

    /// The place in line of a new receive from any rank.
    fn next_place(&self, tag: i64) -> PyResult<u64> {
        self.check()?;
        Ok(self.tags.lock().next_place(tag))
    }

    /// Waits for a send that the receive at `place` can take, and gives its rank and its key.
    /// Until the receive `is_awaited` it has no deadline, and this gives `None` after a moment.
    fn find_sender(
        &self,
        py: Python<'_>,
        tag: i64,
        place: u64,
        is_awaited: bool,
    ) -> PyResult<Option<(usize, String)>> {
        let (rank, timeout, start) = (self.member.rank()?, *self.timeout.lock(), Instant::now());
        let search = || loop {
            if let Some(found) = self.tags.lock().take_sender(&rank, tag, place)? {
                return Ok(Some(found));
            }
            if !is_awaited && start.elapsed() > SEARCH_TIME {
                return Ok(None);
            }
            if is_awaited && start.elapsed() > timeout {
                let why = format_args!("recv timed out after {timeout:?}: no rank sent tag {tag}");
                return Err(internal::error(ErrorKind::Timeout, why));
            }
            std::thread::sleep(LONGEST_NAP.min(start.elapsed() / 16));
        };
        self.member.released(py, || {
            search().inspect_err(|error| internal::abort_with(&rank, error))
        })
    }

    /// Sets the deadline of later calls, and gives it. It can't grow beyond what the group began with.
    fn set_timeout(&self, timeout: Duration) -> Duration {
        let timeout = timeout.min(self.longest_timeout);
        *self.timeout.lock() = timeout;
        timeout
    }

    /// Fails if it has been closed, or belongs to the process that this one was forked from.
    fn check(&self) -> PyResult<()> {
        self.member.rank().map(drop)
    }

    /// Ends the whole group. The error on every rank says that this one `did` something.
    fn abort(&self, py: Python<'_>, did: &str) {
        if let Ok(rank) = self.member.rank() {
            py.detach(move || abort(&rank, did));
        }
    }

    /// Leaves the group. If its calls have not ended within `grace`, that ends the whole group.
    fn close(&self, py: Python<'_>, grace: Duration) -> PyResult<()> {
        let Some((rank, root)) = self.member.place.get().ok().and_then(|it| it.lock().take())
        else {
            return Ok(());
        };
        let (group, until) = (root.group()?, Instant::now() + grace);
        let calls = self.in_flight.lock().find(|_| true);
        let close = move || {
            for Started { pending, .. } in calls.iter().map(Arc::as_ref) {
                let _ = pending.wait_timeout(until.saturating_duration_since(Instant::now()));
                if !pending.is_done() {
                    abort(&rank, "left a process group while a call was pending");
                }
            }
            if rank.ordinal().is_ok() {
                // A later wait can't order its stream behind the last copies.
                let _ = rank.synchronize();
            }
            if self.is_whole {
                group.close();
            }
            Ok(())
        };
        py.detach(close).or_raise(py)
    }
}

impl Communicator {
    fn of(place: Place, legend: Option<String>, is_whole: bool, timeout: Duration) -> Self {
        let place = Owned::new(Mutex::new(Some(place)));
        Self {
            member: Arc::new(Member { place, legend }),
            is_whole,
            longest_timeout: timeout,
            timeout: Mutex::new(timeout),
            in_flight: Mutex::default(),
            tags: Mutex::default(),
        }
    }

    fn timeout_of(&self, request: &Request) -> Option<Duration> {
        let timeout = request.timeout.unwrap_or_else(|| *self.timeout.lock());
        (timeout < self.longest_timeout).then_some(timeout)
    }

    /// The collectives that must end before a new one may use its memory. The library refuses such a
    /// call, but PyTorch's programs expect a group's collectives to run in order, as on a stream.
    fn in_the_way(&self, request: &Request, operands: &Operands) -> Vec<Arc<Started>> {
        let (footprint, is_ordered) = (operands.footprint(), !request.name.is_transfer());
        self.in_flight.lock().find(|entry| {
            is_ordered && !entry.name.is_transfer() && entry.footprint.clashes_with(&footprint)
        })
    }

    fn wait_for(&self, py: Python<'_>, is_wanted: fn(&Entry) -> bool) -> PyResult<()> {
        let (rank, calls) = (self.member.rank()?, self.in_flight.lock().find(is_wanted));
        if calls.is_empty() {
            return Ok(());
        }
        released(py, move || {
            calls
                .iter()
                .for_each(|call| _ = call.wait(Some(&rank), None));
            Ok(())
        })
    }
}

fn abort(rank: &Rank, did: &str) {
    let why = format!("rank {} {did}", internal::index_in_whole(rank));
    internal::abort_with(rank, &internal::error(ErrorKind::Aborted, why));
}
