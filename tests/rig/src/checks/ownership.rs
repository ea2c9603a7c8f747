//! What one queue family wrote, another may read only after a release and a matching acquire. That
//! holds between devices always, and within a device for `EXCLUSIVE` buffers.
//!
//! Overwriting needs no transfer: it takes the bytes over, and only their old contents are lost.
//!
//! Each process knows only its own queues. Where another may have overwritten and released the
//! bytes since, an acquire from outside is believed. A read with no acquire is still a violation.

use std::collections::BTreeMap;
use std::ops::Range;

use ash::vk::{
    AccessFlags2, QUEUE_FAMILY_EXTERNAL, QUEUE_FAMILY_FOREIGN_EXT, QUEUE_FAMILY_IGNORED,
};

use crate::memory::Region;
use crate::record::Barrier;

/// A queue family of a logical device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Party {
    pub(crate) device: u64,
    pub(crate) card: usize,
    pub(crate) has_foreign: bool,
    pub(crate) family: u32,
}

/// Bytes that a queue has written.
#[derive(Clone)]
struct Data {
    end: u64,
    buffer: u64,
    writer: Party,
    /// Who may read them. Several devices may acquire one release.
    holders: Vec<Party>,
    /// Who released them, and to which family.
    releases: Vec<(Party, u32)>,
}

/// By the address of the first byte. No two overlap.
#[derive(Default)]
pub(crate) struct Ownership(BTreeMap<u64, Data>);

fn is_outside(family: u32) -> bool {
    family == QUEUE_FAMILY_EXTERNAL || family == QUEUE_FAMILY_FOREIGN_EXT
}

impl Party {
    fn is(self, other: Self, region: &Region) -> bool {
        self == other || (self.device == other.device && region.buffer.concurrent)
    }

    /// Whether `family` in a barrier of this party's can mean `other`.
    fn means(self, family: u32, other: Self) -> bool {
        match family {
            QUEUE_FAMILY_FOREIGN_EXT => true,
            // A device that was opened without the extension has no better word for another card.
            QUEUE_FAMILY_EXTERNAL => self.card == other.card || !self.has_foreign,
            _ => self.device == other.device && family == other.family,
        }
    }
}

impl Ownership {
    /// The data in `addresses`, after cutting any that crosses its ends.
    fn within(&mut self, addresses: &Range<u64>) -> impl Iterator<Item = &mut Data> {
        for cut in [addresses.start, addresses.end] {
            if let Some((_, data)) = self
                .0
                .range_mut(..cut)
                .next_back()
                .filter(|(_, data)| data.end > cut)
            {
                let tail = data.clone();
                data.end = cut;
                self.0.insert(cut, tail);
            }
        }
        self.0.range_mut(addresses.clone()).map(|(_, data)| data)
    }

    fn remove(&mut self, addresses: &Range<u64>, which: impl Fn(&Data) -> bool) {
        if self.within(addresses).next().is_some() {
            self.0
                .extract_if(addresses.clone(), |_, data| which(data))
                .for_each(drop);
        }
    }

    /// Forgets what was written through a buffer that is being destroyed.
    pub(crate) fn forget(&mut self, region: &Region) {
        self.remove(&region.addresses, |data| data.buffer == region.buffer.id);
    }

    pub(crate) fn write(&mut self, writer: Party, region: &Region) {
        if region.addresses.is_empty() {
            return;
        }
        self.remove(&region.addresses, |_| true);
        let data = Data {
            end: region.addresses.end,
            buffer: region.buffer.id,
            holders: vec![writer],
            releases: Vec::new(),
            writer,
        };
        self.0.insert(region.addresses.start, data);
    }

    /// The violation, if this read is one.
    pub(crate) fn read(&mut self, reader: Party, region: &Region) -> Option<String> {
        let may_read = |data: &Data| data.holders.iter().any(|holder| holder.is(reader, region));
        let data = self
            .within(&region.addresses)
            .find(|data| !may_read(data))?;
        let Party {
            family,
            card,
            device,
            ..
        } = data.writer;
        let writer = match device == reader.device {
            true => format!("family {family}"),
            false => format!("another device, on card {card},"),
        };
        let lack = match data.releases.is_empty() {
            true => "never released",
            false => "released, with no matching acquire",
        };
        Some(format!(
            "family {} reads {region}, which {writer} wrote and {lack}",
            reader.family
        ))
    }

    pub(crate) fn barrier(&mut self, party: Party, barrier: &Barrier) {
        let [from, to] = barrier.families;
        // The rig can't see the host overwrite a buffer, so it believes a barrier that says so.
        if let Some(region) = barrier.region.as_ref().filter(|region| region.on_host)
            && from == to
            && barrier.accesses[0].contains(AccessFlags2::HOST_WRITE)
        {
            self.remove(&region.addresses, |_| true);
        }
        let Some(region) = barrier.region.as_ref().filter(|_| from != to) else {
            return;
        };
        if region.buffer.concurrent && !is_outside(from) && !is_outside(to) {
            return;
        }
        let is_release = from == party.family || from == QUEUE_FAMILY_IGNORED;
        let is_believed = is_outside(from) && region.spans_processes();
        for data in self.within(&region.addresses) {
            if is_release {
                let held = data.holders.len();
                data.holders.retain(|holder| !holder.is(party, region));
                if data.holders.len() < held && !data.releases.contains(&(party, to)) {
                    data.releases.push((party, to));
                }
                continue;
            }
            let matches = |&(giver, given_to): &(Party, u32)| {
                is_outside(from) == is_outside(given_to)
                    && party.means(from, giver)
                    && giver.means(given_to, party)
            };
            if (is_believed || data.releases.iter().any(matches)) && !data.holders.contains(&party)
            {
                data.holders.push(party);
                // Between families a release serves one acquire.
                data.releases
                    .retain(|&(_, given_to)| is_outside(from) && is_outside(given_to));
            }
        }
    }
}
