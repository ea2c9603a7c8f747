//! Lists the devices, and chooses and opens one for each rank.

use std::collections::HashMap;
use std::sync::Arc;

use allfold_plan::MAX_RANKS;
use parking_lot::ReentrantMutex;

use super::Builder;
use super::side_by_side::{self, Job};
use crate::device::backend::Device;
#[cfg(feature = "cuda")]
use crate::device::backend::cuda::cards;
use crate::device::info::{asks_for_cuda, select};
use crate::transport::Meeting;
use crate::{DeviceInfo, DeviceKind, Error, Link, Result};

/// Held while adapters are listed, opened and dropped. Those of GL share one EGL context, and wgpu
/// panics if two threads make that current.
pub(crate) static LISTING: ReentrantMutex<()> = ReentrantMutex::new(());

/// Enough for the cards of one machine. Opening is mostly waiting for a driver, so the number of
/// cores is no guide.
const MAX_OPENING_THREADS: usize = 8;

/// A rank's device, which is `None` for the CPU.
pub(super) type Opened = (DeviceInfo, Option<Arc<dyn Device>>);

/// Makes the job that opens a device, with timestamps or without. The user's code runs in this and
/// not in the job, since it may list the devices, and another thread would wait for [`LISTING`].
pub(super) type Open<'a> = Box<dyn Fn(bool) -> Job<Option<Arc<dyn Device>>> + 'a>;

/// Every device that can be a rank: the GPU adapters, the CPU, and then any CUDA devices.
///
/// ```
/// for (index, device) in allfold::devices().iter().enumerate() {
///     assert_eq!(device.index(), Some(index));
///     println!("{index}: {} on {}", device.name(), device.backend());
/// }
/// ```
pub fn devices() -> Vec<DeviceInfo> {
    let (_listing, builder) = (LISTING.lock(), Builder::default());
    let (all, _openers) = builder.candidates(|_| true);
    all
}

impl Builder {
    /// The device of each rank: the adopted ones, then those that are opened, with timestamps if
    /// `timed`.
    pub(super) fn open_devices(
        &self,
        timed: bool,
        meeting: Option<&Meeting>,
    ) -> Result<Vec<Opened>> {
        self.check_options()?;
        let mut opened = self.adopted()?;
        let adopted = opened.len();
        let from_environment = std::env::var("ALLFOLD_DEVICES")
            .ok()
            .filter(|list| !list.trim().is_empty());
        if self.ranks.is_some_and(|count| count < adopted) {
            return Err(Error::config(format_args!(
                "{adopted} devices are adopted, so there can't be fewer ranks"
            )));
        }
        if adopted > 0 && self.devices.is_none() && self.ranks.is_none_or(|count| count == adopted)
        {
            return check_count(adopted).map(|()| opened);
        }
        let _listing = LISTING.lock();
        let list = self.devices.as_ref().or(from_environment.as_ref());
        let (all, openers) =
            self.candidates(|listed| list.is_some_and(|l| asks_for_cuda(l, listed)));
        if let Some(count) = self.ranks {
            check_count(count)?;
        }
        let open = |indices: &[usize]| {
            let jobs = Vec::from_iter(indices.iter().map(|&index| openers[index](timed)));
            side_by_side::run(
                jobs,
                self.opening_threads(indices.iter().map(|&index| &all[index])),
            )
        };
        // The devices that were opened to see whether they can be.
        let mut tried = HashMap::new();
        let chosen = match (&self.devices, from_environment) {
            (Some(list), _) => select(&all, list)?,
            (None, Some(list)) => select(&all, &list).map_err(|e| e.context("ALLFOLD_DEVICES"))?,
            (None, None) => {
                let wanted = self.ranks.map_or(usize::MAX, |count| count - adopted);
                self.default_devices(&all, meeting, wanted, |indices| {
                    let mut new = indices.to_vec();
                    new.retain(|index| !tried.contains_key(index));
                    let (outcomes, mut failure) = (open(&new), None);
                    for (index, outcome) in new.into_iter().zip(outcomes) {
                        match outcome {
                            Ok(device) => _ = tried.insert(index, device),
                            Err(error) => _ = failure.get_or_insert((index, error)),
                        }
                    }
                    failure
                })?
            }
        };
        let count = self.ranks.unwrap_or(adopted + chosen.len());
        check_count(count)?;
        let indices = chosen.iter().cycle().take(count - adopted);
        let ranks = Vec::from_iter(indices.map(|&index| (index, tried.remove(&index))));
        let missing = ranks.iter().filter(|(_, device)| device.is_none());
        let mut outcomes = open(&Vec::from_iter(missing.map(|&(index, _)| index))).into_iter();
        for (index, device) in ranks {
            let outcome = || outcomes.next().expect("they end only after a failure");
            let device = device.map_or_else(outcome, Ok)?;
            opened.push((all[index].clone(), device));
        }
        let has_gpu = opened.iter().any(|(_, device)| device.is_some());
        if self.seed.is_some() && self.devices.is_none() && !has_gpu {
            return Err(Error::config(
                "a group for tests needs a GPU driver, but ALLFOLD_DEVICES puts every rank on the \
                 CPU; unset it, or name the CPU in the builder's `devices`",
            ));
        }
        Ok(opened)
    }

    fn check_options(&self) -> Result<()> {
        if self.timeout.is_zero() {
            return Err(Error::config("the timeout must be longer than zero"));
        }
        if let link @ (Link::Mpi | Link::Transport) = self.link {
            return Err(Error::config(format_args!(
                "the link {link} can't be asked for: it is what joins the ranks of different machines",
            )));
        }
        Ok(())
    }

    fn adopted(&self) -> Result<Vec<Opened>> {
        let opened = std::iter::empty();
        #[cfg(feature = "wgpu-30")]
        let opened = opened.chain(self.wgpu.adopt(self.timeout)?);
        #[cfg(feature = "cuda")]
        let opened = {
            let streams = self.streams.iter().map(|stream| stream.open(self.timeout));
            opened.chain(streams.collect::<Result<Vec<_>>>()?)
        };
        Ok(opened.map(|(info, device)| (info, Some(device))).collect())
    }

    /// Every device, and how to open each. CUDA is slow to start and does not survive a fork, so
    /// it is left alone unless it is wanted, given the number of the other devices.
    pub(super) fn candidates(
        &self,
        wants_cuda: impl Fn(usize) -> bool,
    ) -> (Vec<DeviceInfo>, Vec<Open<'_>>) {
        let (mut all, mut openers) = (Vec::new(), Vec::<Open<'_>>::new());
        #[cfg(feature = "wgpu-30")]
        for (info, adapter) in (self
            .lists_adapters
            .then(|| self.wgpu.adapters())
            .into_iter())
        .flatten()
        {
            all.push(info);
            openers.push(Box::new(move |timed| {
                let open = self.wgpu.opener(&adapter, timed, self.timeout);
                Box::new(|| open().map(Some))
            }));
        }
        all.push(DeviceInfo::cpu());
        openers.push(Box::new(|_| Box::new(|| Ok(None))));
        if wants_cuda(all.len()) {
            #[cfg(feature = "cuda")]
            for card in cards::all().unwrap_or_default() {
                all.push(card.info());
                openers.push(Box::new(move |_| {
                    let (card, timeout) = (card.clone(), self.timeout);
                    Box::new(move || card.open(None, timeout).map(Some))
                }));
            }
        }
        for (index, info) in all.iter_mut().enumerate() {
            info.index = Some(index);
        }
        (all, openers)
    }
}

impl Builder {
    /// One thread for each GPU, unless one is GL's: see [`LISTING`]. An instance of the user's gets
    /// one too, since with the `DEBUG` flag each new object walks the loader's list of devices.
    fn opening_threads<'a>(
        &self,
        mut devices: impl Iterator<Item = &'a DeviceInfo> + Clone,
    ) -> usize {
        #[cfg(feature = "wgpu-30")]
        if self.wgpu.instance.is_some() {
            return 1;
        }
        let gpus = (devices.clone()).filter(|device| device.kind != DeviceKind::Cpu);
        match devices.any(|device| device.backend == "gl") {
            true => 1,
            false => gpus.count().min(MAX_OPENING_THREADS),
        }
    }
}

fn check_count(count: usize) -> Result<()> {
    if (1..=MAX_RANKS as usize).contains(&count) {
        return Ok(());
    }
    Err(Error::config(format_args!(
        "a group has 1 to {MAX_RANKS} ranks, not {count}"
    )))
}
