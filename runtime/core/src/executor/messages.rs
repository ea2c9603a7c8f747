//! Turns a plan's messages into packets, and finds the memory that other processes have lent.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;

use allfold_plan::{self as plan, Action, Direction, Kernel, Lane, Message, Pass, Place, SlotKind};

use super::Point;
use super::arena::Slot;
use super::steps::Bound;
use crate::device::backend::{Pages, Role, Ticket};
use crate::device::links::Loss;
use crate::transport::{ExportShape, Extent, Target, damaged};
use crate::{Error, Result, host};

/// A copy up to this size is not worth a receipt, if it is the only one of its share.
const UNPACED_BYTES: u64 = 64 << 10;

/// What a pass knows of a slot that it borrows.
#[derive(Default)]
pub(super) struct Borrowing {
    /// Its receive, once that is issued.
    receive: Cell<Option<(Message, Ticket)>>,
    /// The region and the receipt, once a step needs them.
    memory: OnceCell<(Arc<Slot>, Ticket)>,
    /// The lender's download, if that was still running.
    download: Cell<Option<Point>>,
}

impl Borrowing {
    /// One for each slot of `pass`, unless it borrows none.
    pub(super) fn of(pass: &Pass) -> Vec<Self> {
        let slots = &pass.plan.slots;
        let count = slots.iter().rposition(|slot| slot.pool.kind.is_borrowed());
        (0..count.map_or(0, |last| last + 1))
            .map(|_| Self::default())
            .collect()
    }
}

impl<'a> Bound<'a> {
    pub(super) fn slot(&self, index: u32) -> &'a Slot {
        let borrowed = (self.borrowings.get(index as usize)).and_then(|it| it.memory.get());
        borrowed.map_or(&self.slots[index as usize], |(slot, _)| slot)
    }

    /// Starts a step of a lane between processes.
    pub(super) fn post(&self, id: u32) -> Result<Ticket> {
        if !self.borrowings.is_empty() {
            self.executor.processes().check_loans()?;
        }
        match &self.step(id).action {
            Action::Receive(message) => Ok(self.receive(message)),
            Action::Send(message) if message.is_lent => self.lend(message),
            Action::Send(message) => Ok(self.send(message)),
            _ => unreachable!("these lanes have messages"),
        }
    }

    #[expect(unsafe_code, reason = "reads a slot")]
    fn send(&self, message: &Message) -> Ticket {
        let pages = self.slots[slot_of(message)]
            .pages
            .as_ref()
            .expect("copies leave from host pages");
        // SAFETY: the slot has room for both planes, and the step that wrote it is complete.
        let data = |bytes: u64| unsafe { std::slice::from_raw_parts(pages.data(), bytes as usize) };
        self.planes.inspect(message.place, || data(message.bytes));
        let plan = &self.pass.plan;
        let is_paced = plan.rounds > 1 || message.bytes > UNPACED_BYTES;
        let data = data(self.planes.bytes(message.place, message.bytes));
        self.executor
            .processes()
            .send(message.process, data, is_paced)
    }

    fn lend(&self, message: &Message) -> Result<Ticket> {
        let (processes, to) = (self.executor.processes(), message.process);
        let index = slot_of(message);
        let (slot, pool) = (&self.slots[index], self.pass.plan.slots[index].pool);
        let region = slot
            .region
            .get_or_init(|| processes.heap().expect("it has neighbours").region(0));
        if pool.kind == SlotKind::Lent {
            return Ok(processes.lend(to, region, Extent::of(region)));
        }
        let mut passed = slot.passed.lock();
        let shape = match passed.iter().find(|it| it.0 == to) {
            Some(&(_, shape)) => shape,
            None => {
                let owner = self.executor.member(pool.owner);
                let export = owner
                    .gpu()
                    .export(slot.block(owner.rank))
                    .map_err(|error| owner.blame(error))?;
                processes.pass_export(to, region, &export)?;
                passed.push((to, ExportShape::of(&export)));
                ExportShape::of(&export)
            }
        };
        let download = self.executor.running_download(slot, pool.owner)?;
        Ok(processes.lend(to, region, Extent::Device(shape, download)))
    }

    fn receive(&self, message: &Message) -> Ticket {
        self.planes.receive(message);
        let (processes, index) = (self.executor.processes(), slot_of(message));
        if message.is_lent {
            let ticket = processes.receive(message.process, Target::Loan);
            self.borrowings[index].receive.set(Some((*message, ticket)));
            return ticket;
        }
        let pages = self.slots[index]
            .pages
            .clone()
            .expect("copies arrive in host pages");
        let lengths = message.bytes..=self.planes.bytes(message.place, message.bytes);
        processes.receive(message.process, Target::Pages(pages, lengths))
    }

    /// Finds what step `id` borrows. All that it depends on must be complete or on a device.
    /// `waits` gets the lenders' downloads that it must follow.
    pub(super) fn borrow_for(&self, id: u32, waits: &mut impl Extend<Point>) -> Result<()> {
        for access in self.pass.accesses(id) {
            if let Place::Slot(index) = access.place
                && let Some(borrowing) = self.borrowings.get(index as usize)
            {
                if let Some((message, ticket)) = borrowing.receive.take() {
                    let _ = borrowing
                        .memory
                        .set(self.borrow(&message, ticket, index as usize)?);
                }
                waits.extend(borrowing.download.get());
            }
        }
        Ok(())
    }

    fn borrow(
        &self,
        message: &Message,
        ticket: Ticket,
        index: usize,
    ) -> Result<(Arc<Slot>, Ticket)> {
        let (processes, from) = (self.executor.processes(), message.process);
        let (wanted, (loan, receipt)) = (&self.pass.plan.slots[index], processes.take_loan(ticket));
        if let Extent::Device(_, Some((rank, ticket))) = loan.extent {
            if !(self.executor.lends_early(self.pass)
                && processes.network.ranks_of(from).contains(&rank))
            {
                return Err(damaged(
                    from,
                    "a loan with a download that is none of its own",
                ));
            }
            let lane = Lane::Copy(rank, Direction::Download);
            self.borrowings[index]
                .download
                .set(Some(Point { lane, ticket }));
        }
        // A device reads whole units.
        let needed_bytes = self
            .planes
            .bytes(message.place, message.bytes)
            .next_multiple_of(Kernel::UNIT_BYTES);
        let mut slot = self.executor.region_of(from, loan)?;
        if slot.pages.is_some() != (wanted.pool.kind == SlotKind::Borrowed)
            || slot.bytes < needed_bytes
        {
            return Err(damaged(from, "a loan that does not hold its chunk"));
        }
        if !wanted.devices.iter().all(|&rank| slot.find(rank).is_some()) {
            let mut imported = Slot::empty(slot.bytes);
            (imported.pages, imported.blocks) = (slot.pages.clone(), slot.blocks.clone());
            if let Err(refusal) = self.import(&mut imported, wanted, SlotKind::Borrowed) {
                return Ok((self.copy_aside(&slot, wanted, refusal)?, receipt));
            }
            slot = Arc::new(imported);
            self.executor.mapped.keep(from, loan, &slot);
        }
        Ok((slot, receipt))
    }

    /// Gives the pages of `slot` to the devices that want them and lack them.
    fn import(
        &self,
        slot: &mut Slot,
        wanted: &plan::Slot,
        kind: SlotKind,
    ) -> Result<(), (u32, Error)> {
        for &rank in &wanted.devices {
            if let (Some(pages), None) = (&slot.pages, slot.find(rank)) {
                let block = (self.executor.member(rank).gpu()).import_pages(
                    pages,
                    slot.bytes,
                    Role::Slot(kind),
                );
                slot.blocks
                    .push((rank, block.map_err(|error| (rank, error))?));
            }
        }
        Ok(())
    }

    /// A private copy of a loan that a device has refused. It is too late for another plan, but later
    /// passes get one.
    #[expect(unsafe_code, reason = "copies a slot")]
    fn copy_aside(
        &self,
        lent: &Slot,
        wanted: &plan::Slot,
        (rank, error): (u32, Error),
    ) -> Result<Arc<Slot>> {
        self.executor
            .give_up(Loss::new(rank, SlotKind::Lent, &error));
        let (mut slot, pages) = (Slot::empty(lent.bytes), Pages::new(lent.bytes)?);
        let from = lent.pages.as_ref().expect("only pages are refused");
        // SAFETY: both are that long, and the lender writes nothing until the release.
        unsafe { host::copy(from.data(), pages.data(), lent.bytes as usize) };
        slot.pages = Some(pages.into());
        let refused = |(rank, error): (u32, Error)| {
            self.executor
                .member(rank)
                .blame(error.context("could not import another process's chunk"))
        };
        self.import(&mut slot, wanted, SlotKind::Pages)
            .map_err(refused)?;
        Ok(Arc::new(slot))
    }

    pub(super) fn release(&self, message: &Message) -> Result<()> {
        let memory = self.borrowings[slot_of(message)].memory.get();
        let (.., receipt) = memory.expect("it is found before any step that names it");
        self.executor.processes().release(message.process, *receipt)
    }
}

fn slot_of(message: &Message) -> usize {
    match message.place {
        Place::Slot(index) => index as usize,
        Place::User(_) => unreachable!("messages lie in slots"),
    }
}
