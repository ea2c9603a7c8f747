//! The long-lived memory that chunks pass through. It grows to what plans need, within a budget.
//!
//! On some drivers each imported page slows every submit, so there it also shrinks again.

use std::collections::hash_map::Entry;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use allfold_plan::{self as plan, ARENA_BYTES, Lane, Pass, Plan, Pool, SlotKind};
use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use super::Point;
use crate::device::backend::{Block, Pages, Role};
use crate::device::links::Loss;
use crate::memory::member::Member;
use crate::transport::{ExportShape, Heap, Region};
use crate::{Error, Result};

/// How long a slot that slows submits is kept after its last use, at first.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);

/// Calls that recur within this time keep their slots. For rarer ones, new slots cost next to nothing.
const LONGEST_PERIOD: Duration = Duration::from_secs(8);

pub(super) struct Slot {
    pub(super) bytes: u64,
    pub(super) pages: Option<Arc<Pages>>,
    /// The slot as each rank's device sees it.
    pub(super) blocks: SmallVec<[(u32, Block); 2]>,
    /// What other processes know it by, and those that have been given its device memory.
    pub(super) region: OnceLock<Arc<Region>>,
    pub(super) passed: Mutex<Vec<(u32, ExportShape)>>,
    /// Each lane's last submit that touched it. A call ends while its last copies still run, so
    /// this is what orders the next call after them.
    pub(super) last_uses: Mutex<SmallVec<[Point; 2]>>,
}

/// The memory of each of a plan's slots.
pub(super) type Slots = SmallVec<[Arc<Slot>; 8]>;

/// The arena of each rank.
pub(crate) struct Arenas {
    of_rank: Vec<Mutex<Arena>>,
    /// Whether any device is slowed by the pages that it has imported.
    may_shrink: bool,
    /// It holds the place of each slot that is borrowed.
    absent: Arc<Slot>,
}

#[derive(Default)]
struct Arena {
    heap: Option<Arc<Heap>>,
    /// Only the pass that has the rank to itself shares any.
    slots: HashMap<Key, Arc<Slot>>,
    /// When a plan last needed each slot that slows a device's submits, at its full size.
    needed: HashMap<Key, Instant>,
    /// The size and the last use of each slot that was given back for being idle.
    retired: HashMap<Key, (u64, Instant)>,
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

type Key = (Pool, u32);

fn key(slot: &plan::Slot) -> Key {
    (slot.pool, slot.index)
}

impl Arenas {
    pub(super) fn new(members: &[Arc<Member>], heap: Option<&Arc<Heap>>) -> Self {
        let arena = |_| {
            Mutex::new(Arena {
                heap: heap.cloned(),
                ..Arena::default()
            })
        };
        let mut devices = members.iter().flat_map(|member| &member.device);
        Self {
            of_rank: members.iter().map(arena).collect(),
            absent: Arc::new(Slot::empty(0)),
            may_shrink: devices.any(|device| device.traits().walks_imports),
        }
    }

    /// Finds a copy from or to one of the pass's slots that a rank with no part in it has not
    /// finished. That may stand behind a kernel of the user's, so unless it `is_patient`, it lets
    /// go of such slots, and new ones take their place.
    pub(super) fn release_held(
        &self,
        members: &[Arc<Member>],
        pass: &Pass,
        is_patient: bool,
    ) -> Option<Point> {
        let holds = |point: &Point| {
            matches!(point.lane, Lane::Device(rank)
                if pass.request.buffers.iter().all(|buffer| buffer.rank != rank)
                    && matches!(members[rank as usize].gpu().reached(point.ticket), Ok(false)))
        };
        for wanted in pass
            .plan
            .slots
            .iter()
            .filter(|it| !it.pool.kind.is_borrowed())
        {
            let arena = &self.of_rank[wanted.pool.owner as usize];
            let Some(slot) = arena.lock().slots.get(&key(wanted)).cloned() else {
                continue;
            };
            let uses = slot.last_uses.lock().clone();
            match uses.into_iter().find(holds) {
                Some(point) if is_patient => return Some(point),
                Some(_) => drop(arena.lock().slots.remove(&key(wanted))),
                None => {}
            }
        }
        None
    }

    /// Makes sure of the memory for each of the plan's slots.
    pub(super) fn reserve(&self, members: &[Arc<Member>], plan: &Plan) -> Result<Slots, Shortfall> {
        let absent = |slot: &plan::Slot| slot.pool.kind.is_borrowed().then(|| self.absent.clone());
        let mut slots: SmallVec<[_; 8]> = plan.slots.iter().map(absent).collect();
        while let Some(first) = slots.iter().position(Option::is_none) {
            let rank = plan.slots[first].pool.owner;
            let is_own =
                |slot: &&plan::Slot| slot.pool.owner == rank && !slot.pool.kind.is_borrowed();
            let wanted = SmallVec::<[_; 8]>::from_iter(plan.slots.iter().filter(is_own));
            let mut arena = self.of_rank[rank as usize].lock();
            arena.reserve(members, &wanted)?;
            for (wanted, slot) in (plan.slots.iter().zip(&mut slots)).filter(|it| is_own(&it.0)) {
                *slot = Some(arena.slots[&key(wanted)].clone());
            }
        }
        Ok(slots.into_iter().flatten().collect())
    }

    /// Empties the arenas that `plan` uses. Work in flight keeps its memory alive.
    pub(super) fn clear(&self, plan: &Plan) {
        for slot in &plan.slots {
            self.of_rank[slot.pool.owner as usize].lock().slots.clear();
        }
    }

    /// The arenas that may have idle slots, and that no batch is reserving.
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

impl Arena {
    fn reserve(&mut self, members: &[Arc<Member>], all: &[&plan::Slot]) -> Result<(), Shortfall> {
        if let Some(due) = self.next_trim {
            let now = Instant::now();
            for wanted in all {
                if (self.slots.get(&key(wanted))).is_some_and(|slot| needs(wanted, slot.bytes)) {
                    self.needed.entry(key(wanted)).and_modify(|at| *at = now);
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

    fn trim(&mut self) -> Vec<Arc<Slot>> {
        let (now, patience, mut idle) = (Instant::now(), self.patience(), Vec::new());
        self.needed.retain(|key, at| {
            match self.slots.get(key) {
                None => return false,
                // A long pass is still using it.
                Some(slot) if Arc::strong_count(slot) > 1 => *at = now,
                Some(slot) if *at + patience <= now => {
                    self.retired.insert(*key, (slot.bytes, *at));
                    idle.extend(self.slots.remove(key));
                    return false;
                }
                Some(_) => {}
            }
            true
        });
        self.next_trim = self.needed.values().min().map(|&at| at + patience);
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
        if self.slots[&key(wanted)].bytes > Pages::ALIGNMENT {
            self.needed.insert(key(wanted), now);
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
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let slot = Slot::new(home, self.heap.as_ref(), kind, wanted.bytes);
                let slot = slot.map_err(|error| short(home, error, kind == SlotKind::Exported))?;
                self.needed.remove(&key(wanted));
                entry.insert(Arc::new(slot))
            }
        };
        let slot = Arc::get_mut(slot).expect("the last pass on this rank has ended");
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
    /// One with no memory yet.
    pub(super) fn empty(bytes: u64) -> Self {
        Self {
            bytes,
            pages: None,
            blocks: SmallVec::new(),
            region: OnceLock::new(),
            passed: Mutex::default(),
            last_uses: Mutex::default(),
        }
    }

    fn new(home: &Member, heap: Option<&Arc<Heap>>, kind: SlotKind, bytes: u64) -> Result<Self> {
        let mut slot = Self::empty(bytes);
        match kind {
            SlotKind::Pages | SlotKind::SharedPages => slot.pages = Some(Pages::new(bytes)?.into()),
            SlotKind::Lent => {
                let (pages, region) = heap.expect("only neighbours are lent to").allocate(bytes)?;
                (slot.pages, slot.region) = (Some(pages.into()), region.into());
            }
            _ => slot
                .blocks
                .push((home.rank, home.gpu().allocate(bytes, Role::Slot(kind))?)),
        }
        if kind == SlotKind::Transit {
            // The rank's queue may still be allocating it, and a copy queue can be its first user.
            let (lane, ticket) = (Lane::Device(home.rank), home.gpu().last_ticket()?);
            slot.record_use(Point { lane, ticket });
        }
        Ok(slot)
    }

    pub(super) fn block(&self, rank: u32) -> &Block {
        self.find(rank)
            .expect("a plan lists the devices of each slot")
    }

    pub(super) fn record_use(&self, point: Point) {
        let mut uses = self.last_uses.lock();
        uses.retain(|other| other.lane != point.lane);
        uses.push(point);
    }

    pub(super) fn find(&self, rank: u32) -> Option<&Block> {
        let entry = self.blocks.iter().find(|(other, _)| *other == rank);
        entry.map(|(_, block)| block)
    }
}
