//! Chooses the devices of a group that names none, among those that open.

use super::Builder;
use crate::device::info::defaults;
use crate::transport::Meeting;
use crate::{DeviceInfo, DeviceKind, Error, ErrorKind, Result};

impl Builder {
    /// This process's default devices, of which the first `wanted` have passed `open`. That gives
    /// the first device that fails. It counts as absent, so the same card under another API, the
    /// other cards of its kind or else the next kind take its place.
    pub(super) fn default_devices(
        &self,
        all: &[DeviceInfo],
        meeting: Option<&Meeting>,
        wanted: usize,
        mut open: impl FnMut(&[usize]) -> Option<(usize, Error)>,
    ) -> Result<Vec<usize>> {
        let (mut left, mut failures) = (all.to_vec(), Vec::new());
        let allotted = meeting.map(|meeting| (meeting, meeting.share_of(&self.best(all))));
        let chosen = loop {
            let mut chosen = self.best(&left);
            if let Some((meeting, allotted)) = &allotted {
                // The other processes know nothing of a failure, and keep their cards.
                match chosen.iter().any(|index| allotted.contains(index)) {
                    true => chosen.retain(|index| allotted.contains(index)),
                    false => chosen = meeting.share_of(&chosen),
                }
            }
            match open(&chosen[..wanted.min(chosen.len())]) {
                None => break chosen,
                // What the program asked for is at fault, and not the device.
                Some((_, error)) if error.kind() == ErrorKind::Config => return Err(error),
                Some((index, error)) => {
                    left.retain(|device| device.index != Some(index));
                    failures.push(error.to_string());
                }
            }
        };
        let is_on_cpu = all[chosen[0]].kind == DeviceKind::Cpu;
        match (failures.join("; ").as_str(), is_on_cpu, self.seed) {
            ("", true, Some(_)) => Err(Error::config(
                "a group for tests needs a GPU driver, and none was found; install lavapipe \
                 (mesa-vulkan-drivers on Debian and Ubuntu)",
            )),
            (why, true, Some(_)) => Err(Error::config(format_args!(
                "a group for tests needs a GPU driver, and none works: {why}"
            ))),
            ("", true, None) => {
                tracing::warn!("no GPU was found, so the ranks are on the CPU");
                Ok(chosen)
            }
            ("", false, _) => Ok(chosen),
            (why, ..) => {
                let names = chosen.iter().take(wanted).map(|&index| all[index].name());
                let names = Vec::from_iter(names).join(", ");
                tracing::warn!("{why}; so the ranks are on {names}");
                Ok(chosen)
            }
        }
    }

    /// The indices of the default devices among `devices`, which end with the CPU.
    fn best(&self, devices: &[DeviceInfo]) -> Vec<usize> {
        let mut best = defaults(devices);
        // GL's software driver is no default, but it does run a test's kernels.
        if self.seed.is_some() && devices[best[0]].kind == DeviceKind::Cpu {
            best = vec![0];
        }
        Vec::from_iter(best.into_iter().filter_map(|at| devices[at].index))
    }
}
