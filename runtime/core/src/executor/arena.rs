//! The long-lived memory that chunks pass through. It grows to what plans need, within a budget.
//!
//! On some drivers each imported page slows every submit, so there it also shrinks again.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_plan::{self as plan, ARENA_BYTES, Lane, Pass, Plan, Pool, SlotKind};
use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use crate::device::backend::{Block, Pages, Role, Ticket};
use crate::device::links::Loss;
use crate::memory::member::Member;
use crate::{Error, Result};

/// How long a slot that slows submits is kept after its last use, at first.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);

/// Calls that recur within this time keep their slots. For rarer ones, new slots cost next to nothing.
const LONGEST_PERIOD: Duration = Duration::from_secs(8);

/// More than the last copy of a call takes on a queue that is free.
const LAST_COPY_TIME: Duration = Duration::from_millis(2);

pub(super) struct Slot {
    bytes: u64,
    /// When a plan last needed so large a slot, if it slows a device's submits.
    needed: Option<Instant>,
    pub(super) pages: Option<Arc<Pages>>,
    /// The slot as each rank's device sees it.
    blocks: SmallVec<[(u32, Block); 2]>,
    /// Each lane's last submit that touched it. A call ends while its last copies still run, so
    /// this is what orders the next call after them.
    pub(super) last_uses: RefCell<SmallVec<[(Lane, Ticket); 2]>>,
}

/// The arena of each rank.
pub(crate) struct Arenas {
    of_rank: Vec<Mutex<Arena>>,
    /// Whether any device is slowed by the pages that it has imported.
    may_shrink: bool,
}

/// The arenas that hold a plan's slots, by rank. Its batch has those ranks to itself.
pub(super) struct Reserved<'a>(SmallVec<[(u32, MutexGuard<'a, Arena>); 4]>);

#[derive(Default)]
struct Arena {
    slots: HashMap<(Pool, u32), Slot>,
    /// The size and the last use of each slot that was given back for being idle.
    retired: HashMap<(Pool, u32), (u64, Instant)>,
    /// The longest pause, up to [`LONGEST_PERIOD`], after which such a slot was needed again.
    period: Duration,
    /// No slot is idle before this.
    next_trim: Option<Instant>,
}

/// Why a plan did not get its slots.
pub(super) struct Shortfall {
    pub(super) error: Error,
    /// The link that failed, if another might do.
    pub(super) loss: Option<Loss>,
}

/// Whether a plan that wants `wanted` has any use for a slot as large as `bytes`.
fn needs(wanted: &plan::Slot, bytes: u64) -> bool {
    wanted.bytes > bytes / 4
}

fn key(slot: &plan::Slot) -> (Pool, u32) {
    (slot.pool, slot.index)
}

impl Arenas {
    pub(super) fn new(members: &[Arc<Member>]) -> Self {
        let mut devices = members.iter().flat_map(|member| &member.device);
        Self {
            of_rank: members.iter().map(|_| Mutex::default()).collect(),
            may_shrink: devices.any(|device| device.traits().walks_imports),
        }
    }

    /// Makes sure of the memory for each of the plan's slots.
    pub(super) fn reserve(
        &self,
        members: &[Arc<Member>],
        pass: &Pass,
    ) -> Result<Reserved<'_>, Shortfall> {
        let (plan, mut reserved) = (&pass.plan, Reserved(SmallVec::new()));
        for rank in plan.slots.iter().map(|slot| slot.pool.owner) {
            if reserved.0.iter().all(|(other, _)| *other != rank) {
                let mut arena = self.of_rank[rank as usize].lock();
                let wanted = plan.slots.iter().filter(|slot| slot.pool.owner == rank);
                let wanted = SmallVec::<[_; 8]>::from_iter(wanted);
                for key in wanted.iter().map(|slot| key(slot)) {
                    if (arena.slots.get(&key)).is_some_and(|it| it.is_held_outside(members, pass)) {
                        arena.slots.remove(&key);
                    }
                }
                arena.reserve(members, &wanted)?;
                reserved.0.push((rank, arena));
            }
        }
        Ok(reserved)
    }

    /// Empties the arenas that `plan` uses. Work in flight keeps its memory alive.
    pub(super) fn clear(&self, plan: &Plan) {
        for slot in &plan.slots {
            self.of_rank[slot.pool.owner as usize].lock().slots.clear();
        }
    }

    /// The arenas that may have idle slots, and that no batch is using.
    fn unused(&self) -> impl Iterator<Item = MutexGuard<'_, Arena>> {
        let all = self.of_rank.iter().take_while(|_| self.may_shrink);
        all.filter_map(Mutex::try_lock)
    }

    /// When to call [`trim`](Self::trim), if ever.
    pub(crate) fn next_trim(&self) -> Option<Instant> {
        self.unused().filter_map(|arena| arena.next_trim).min()
    }

    /// Takes out the slots that slow submits and have been idle, for the caller to drop.
    pub(crate) fn trim(&self) -> Vec<impl Sized + use<>> {
        self.unused().flat_map(|mut arena| arena.trim()).collect()
    }
}

impl Reserved<'_> {
    /// The memory of each slot of the plan that was reserved.
    pub(super) fn slots(&self, plan: &Plan) -> SmallVec<[&Slot; 8]> {
        let find = |slot: &plan::Slot| {
            let arena = self.0.iter().find(|(rank, _)| *rank == slot.pool.owner);
            &arena.expect("it was reserved").1.slots[&key(slot)]
        };
        plan.slots.iter().map(find).collect()
    }
}

impl Arena {
    fn reserve(&mut self, members: &[Arc<Member>], all: &[&plan::Slot]) -> Result<(), Shortfall> {
        if let Some(due) = self.next_trim {
            let now = Instant::now();
            for wanted in all {
                let slot = self.slots.get_mut(&key(wanted));
                if let Some(slot) = slot.filter(|slot| needs(wanted, slot.bytes)) {
                    slot.needed = slot.needed.and(Some(now));
                }
            }
            if due <= now {
                drop(self.trim());
            }
        }
        let is_ready = |wanted: &&plan::Slot| {
            self.slots.get(&key(wanted)).is_some_and(|slot| {
                slot.bytes >= wanted.bytes && wanted.devices.iter().all(|&r| slot.find(r).is_some())
            })
        };
        if !all.iter().all(is_ready) {
            self.make_room(all);
            for wanted in all {
                self.provide(members, wanted)?;
            }
        }
        Ok(())
    }

    fn trim(&mut self) -> Vec<Slot> {
        let (now, patience) = (Instant::now(), self.patience());
        let is_idle = |slot: &Slot| slot.needed.is_some_and(|at| at + patience <= now);
        let mut idle = Vec::new();
        for (key, slot) in self.slots.extract_if(|_, slot| is_idle(slot)) {
            (self.retired).extend(slot.needed.map(|at| (key, (slot.bytes, at))));
            idle.push(slot);
        }
        let oldest = self.slots.values().filter_map(|slot| slot.needed).min();
        self.next_trim = oldest.map(|at| at + patience);
        idle
    }

    fn patience(&self) -> Duration {
        FIRST_PATIENCE.max(2 * self.period)
    }

    /// Starts the clock of a slot that slows submits, and learns from one that went too soon.
    fn watch(&mut self, wanted: &plan::Slot) {
        let now = Instant::now();
        if let Some(&(bytes, last)) = self.retired.get(&key(wanted))
            && needs(wanted, bytes)
        {
            self.retired.remove(&key(wanted));
            if now - last <= LONGEST_PERIOD {
                self.period = self.period.max(now - last);
            }
        }
        // The smallest slots are a few pages, and small calls are the ones that can't afford new ones.
        let slot = self.slots.get_mut(&key(wanted));
        if let Some(slot) = slot.filter(|slot| slot.bytes > Pages::ALIGNMENT) {
            slot.needed = Some(now);
            self.next_trim = self.next_trim.or(Some(now + self.patience()));
        }
    }

    /// Drops slots that are too small, and all that are not wanted if it is over budget. Work in
    /// flight keeps their memory alive.
    fn make_room(&mut self, all: &[&plan::Slot]) {
        let wanted = HashMap::from_iter(all.iter().map(|slot| (key(slot), slot.bytes)));
        (self.slots).retain(|key, slot| wanted.get(key).is_none_or(|&bytes| bytes <= slot.bytes));
        let new = wanted
            .iter()
            .filter(|(key, _)| !self.slots.contains_key(key));
        let kept = self.slots.values().map(|slot| slot.bytes);
        if kept.chain(new.map(|(_, &bytes)| bytes)).sum::<u64>() > ARENA_BYTES {
            (self.slots).retain(|key, slot| wanted.get(key) == Some(&slot.bytes));
        }
    }

    fn provide(&mut self, members: &[Arc<Member>], wanted: &plan::Slot) -> Result<(), Shortfall> {
        let Pool { owner, kind } = wanted.pool;
        let (home, role) = (&members[owner as usize], Role::Slot(kind));
        let short = |member: &Member, error: Error, is_of_link: bool| Shortfall {
            loss: is_of_link.then(|| Loss::new(member.rank, kind, &error)),
            error: member.blame(error),
        };
        let slot = match self.slots.entry(key(wanted)) {
            std::collections::hash_map::Entry::Occupied(entry) => entry.into_mut(),
            std::collections::hash_map::Entry::Vacant(entry) => entry.insert(
                Slot::new(home, kind, wanted.bytes)
                    .map_err(|error| short(home, error, kind == SlotKind::Exported))?,
            ),
        };
        let mut slows_submits = false;
        for &rank in &wanted.devices {
            let member = &members[rank as usize];
            let block = match &slot.pages {
                _ if slot.find(rank).is_some() => continue,
                Some(pages) => member.gpu().import_pages(pages, slot.bytes, role),
                None => member.gpu().import_from(home.gpu(), slot.block(owner)),
            };
            let failed = |error: Error| {
                let error = error.context(format_args!("could not import {} bytes", slot.bytes));
                short(member, error, true)
            };
            slot.blocks.push((rank, block.map_err(failed)?));
            slows_submits |= slot.pages.is_some() && member.gpu().traits().walks_imports;
        }
        if slows_submits {
            self.watch(wanted);
        }
        Ok(())
    }
}

impl Slot {
    fn new(home: &Member, kind: SlotKind, bytes: u64) -> Result<Self> {
        let mut slot = Self {
            bytes,
            needed: None,
            pages: None,
            blocks: SmallVec::new(),
            last_uses: RefCell::default(),
        };
        match kind {
            SlotKind::Pages | SlotKind::SharedPages => slot.pages = Some(Pages::new(bytes)?.into()),
            _ => slot
                .blocks
                .push((home.rank, home.gpu().allocate(bytes, Role::Slot(kind))?)),
        }
        Ok(slot)
    }

    /// Whether a rank with no part in `pass` has a copy from or to this slot that does not end soon.
    /// That stands behind a kernel of the user's, so a new slot is quicker.
    fn is_held_outside(&self, members: &[Arc<Member>], pass: &Pass) -> bool {
        self.last_uses.borrow().iter().any(|&(lane, ticket)| {
            let Lane::Device(rank) = lane else {
                return false;
            };
            let gpu = members[rank as usize].gpu();
            pass.request
                .buffers
                .iter()
                .all(|buffer| buffer.rank != rank)
                && matches!(
                    gpu.wait_until(ticket, Instant::now() + LAST_COPY_TIME),
                    Ok(false)
                )
        })
    }

    pub(super) fn block(&self, rank: u32) -> &Block {
        self.find(rank)
            .expect("a plan lists the devices of each slot")
    }

    pub(super) fn record_use(&self, lane: Lane, ticket: Ticket) {
        let mut uses = self.last_uses.borrow_mut();
        uses.retain(|(other, _)| *other != lane);
        uses.push((lane, ticket));
    }

    fn find(&self, rank: u32) -> Option<&Block> {
        let entry = self.blocks.iter().find(|(other, _)| *other == rank);
        entry.map(|(_, block)| block)
    }
}
