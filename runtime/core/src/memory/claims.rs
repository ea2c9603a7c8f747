//! Which bytes and keys of a rank are in use by calls that have not finished.
//!
//! The host reads and writes buffers through raw pointers, so this is what keeps safe programs
//! free of data races: every such access holds a [`Claim`].

use std::ops::Range;
use std::sync::{Arc, Weak};

use allfold_plan::Channel;
use foldhash::HashSet;
use iset::IntervalMap;

use crate::device::backend::Extents;
use crate::memory::member::Member;
use crate::memory::storage::View;
use crate::{Error, Result};

/// A memory's identity, and an offset in it.
pub(crate) type Position = (u64, u64);

/// A channel with a key, and the party on it.
type Name = (Channel, usize);

/// The claimed ranges and keys of one rank. Each look-up takes logarithmic time.
#[derive(Default)]
pub(crate) struct Claims {
    reads: IntervalMap<Position, Holders>,
    writes: IntervalMap<Position, Holders>,
    names: HashSet<Arc<Name>>,
}

/// The claims on one range.
#[derive(Default)]
struct Holders {
    count: usize,
    /// The key of one of their calls, for messages.
    name: Weak<Name>,
}

impl Claims {
    fn conflict(&self, range: Range<Position>, writes: bool) -> Option<(Range<u64>, &Holders)> {
        let mut tables = [&self.writes]
            .into_iter()
            .chain(writes.then_some(&self.reads));
        let table = tables.find(|table| table.has_overlap(range.clone()))?;
        let (other, holders) = table.iter(range).next()?;
        Some((other.start.1..other.end.1, holders))
    }

    fn table(&mut self, writes: bool) -> &mut IntervalMap<Position, Holders> {
        if writes {
            &mut self.writes
        } else {
            &mut self.reads
        }
    }
}

pub(crate) fn positions(&(memory, start, end): &(u64, u64, u64)) -> Range<Position> {
    (memory, start)..(memory, end)
}

/// The right to use a range or a key, until this is dropped.
pub(crate) struct Claim {
    member: Arc<Member>,
    what: Claimed,
}

enum Claimed {
    Bytes { extents: Extents, writes: bool },
    Name(Arc<Name>),
}

impl Claim {
    /// An empty view needs no claim. `key` is the claim on the key of the same call.
    pub(crate) fn bytes(view: &View, writes: bool, key: Option<&Self>) -> Result<Option<Self>> {
        if view.bytes == 0 {
            return Ok(None);
        }
        let (member, bytes) = (view.storage.member.clone(), view.range());
        let extents = view.extents();
        let mut claims = member.claims.lock();
        let mut offset = bytes.start;
        for extent @ &(_, start, end) in &extents {
            if let Some((other, holders)) = claims.conflict(positions(extent), writes) {
                // An extent may count from elsewhere than the buffer does.
                let in_buffer = |position: u64| (position + offset).saturating_sub(start);
                let other = in_buffer(other.start)..in_buffer(other.end);
                let user = match holders.name.upgrade().and_then(|name| name.0.key.clone()) {
                    Some(key) => format!("the pending call with the key {key:?}"),
                    None => "this call or one that is still pending".to_owned(),
                };
                return Err(Error::invalid(format_args!(
                    "bytes {bytes:?} of the buffer overlap bytes {other:?}, which {user} also uses"
                )));
            }
            offset += end - start;
        }
        for extent in &extents {
            let holders = claims.table(writes).entry(positions(extent)).or_default();
            holders.count += 1;
            if let Some(Claimed::Name(name)) = key.map(|key| &key.what) {
                holders.name = Arc::downgrade(name);
            }
        }
        drop(claims);
        let what = Claimed::Bytes { extents, writes };
        Ok(Some(Self { member, what }))
    }

    /// A channel without a key needs no claim.
    pub(crate) fn key(
        member: &Arc<Member>,
        channel: &Channel,
        party: usize,
    ) -> Result<Option<Self>> {
        let Some(key) = &channel.key else {
            return Ok(None);
        };
        let name = Arc::new((channel.clone(), party));
        if !member.claims.lock().names.insert(name.clone()) {
            return Err(Error::invalid(format_args!(
                "a call with the key {key:?} is still pending"
            )));
        }
        let (member, what) = (member.clone(), Claimed::Name(name));
        Ok(Some(Self { member, what }))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut claims = self.member.claims.lock();
        match &self.what {
            Claimed::Name(name) => drop(claims.names.remove(name)),
            Claimed::Bytes { extents, writes } => {
                let table = claims.table(*writes);
                for extent in extents.iter() {
                    match table.get_mut(positions(extent)) {
                        Some(holders) if holders.count > 1 => holders.count -= 1,
                        _ => drop(table.remove(positions(extent))),
                    }
                }
            }
        }
    }
}
