//! Hands each message that arrives to whom it concerns, and closes a line in step with its peers.
//!
//! A line is in use until every process has closed it: process 0 goes on matching the others'
//! calls after its own group is gone.

use super::LEADER;
use super::leader::Leader;
use super::line::Line;
use super::liveness::Pulse;
use super::messages::{Ask, Ending, Message, Order};
use crate::{Error, ErrorKind};

/// A group's runtime. It is called on the thread that calls MPI, so it must only take note.
pub(crate) trait Listener: Send {
    fn hear(&self, order: Order);

    /// Whether other processes may be counting on it to run a call.
    fn is_busy(&self) -> bool;
}

#[derive(Default)]
pub(super) struct Mailbox {
    leader: Option<Leader>,
    listener: Option<Box<dyn Listener>>,
    /// The orders that came before the listener.
    early: Vec<Order>,
    is_closed: bool,
    /// In process 0, how many processes have closed.
    closings: u32,
    is_over: bool,
    is_exiting: bool,
    /// One for each process, once this one has begun to ask them.
    pub(super) pulses: Vec<Pulse>,
}

impl Line {
    pub(super) fn lead(&self, leader: Leader) {
        self.mailbox.lock().leader = Some(leader);
    }

    /// Has `listener` hear all orders, until the line is closed.
    pub(crate) fn listen(&self, listener: Box<dyn Listener>) {
        let mut mailbox = self.mailbox.lock();
        mailbox
            .early
            .drain(..)
            .for_each(|order| listener.hear(order));
        mailbox.listener = Some(listener);
    }

    /// Tells the others that this process has done its part.
    pub(crate) fn close(&self) {
        let listener = self.mailbox.lock().listener.take();
        self.say_closed();
        drop(listener);
    }

    fn say_closed(&self) {
        if !std::mem::replace(&mut self.mailbox.lock().is_closed, true) {
            self.tell([LEADER], &Message::Closed);
        }
    }
}

/// For the thread that calls MPI. It never drops a listener, which may be the last to hold devices.
impl Line {
    pub(super) fn deliver(&self, from: u32, bytes: &[u8]) {
        let mut mailbox = self.mailbox.lock();
        let everyone = 0..self.processes;
        match postcard::from_bytes(bytes) {
            Ok(Message::Note(note)) => self.add_note(from, note),
            Ok(Message::Ask(ask)) => mailbox.ask(self, from, ask),
            Ok(Message::Order(order)) => mailbox.order(self, order),
            Ok(Message::RollCall) => self.tell([from], &Message::Note(Vec::new())),
            Ok(Message::Closed) => {
                mailbox.ask(self, from, Ask::Quit);
                // An empty note wakes those who are still building the group.
                match from {
                    LEADER => self.tell(everyone.clone(), &Message::Note(Vec::new())),
                    _ => self.add_note(from, Vec::new()),
                }
                mailbox.closings += 1;
                if mailbox.closings == self.processes {
                    mailbox.leader = None;
                    self.tell(everyone, &Message::AllClosed);
                }
            }
            Ok(Message::AllClosed) => mailbox.is_over = true,
            Ok(Message::Ping) => self.tell([from], &Message::Pong(mailbox.is_exiting)),
            Ok(Message::Pong(is_exiting)) => mailbox.pulses[from as usize].hear(is_exiting),
            Err(error) => {
                drop(mailbox);
                let why = format_args!("process {from} sent what this one can't read: {error}");
                self.break_off(&Error::new(ErrorKind::RankLost, why));
            }
        }
    }

    /// Lets the leader send what is due, and says whether every process has closed.
    pub(super) fn attend(&self) -> bool {
        let mut mailbox = self.mailbox.lock();
        if let Some(leader) = &mut mailbox.leader {
            leader.dispatch(self);
        }
        mailbox.is_over
    }

    /// Ends the group here, because the line can't be used any more.
    pub(super) fn break_off(&self, error: &Error) {
        let order = Order::End(Ending::new(error, true), Vec::new());
        self.mailbox.lock().order(self, order);
        self.cut(error);
    }

    /// Closes the line of a group that may still exist, as the process ends.
    pub(super) fn abandon(&self) {
        let mut mailbox = self.mailbox.lock();
        if std::mem::replace(&mut mailbox.is_exiting, true) {
            return;
        }
        if mailbox
            .listener
            .as_ref()
            .is_some_and(|group| group.is_busy())
        {
            let why = format_args!("process {} ended while it had calls in flight", self.here);
            let ending = Ending::new(&Error::new(ErrorKind::RankLost, why), true);
            self.tell([LEADER], &Message::Ask(Ask::End(ending)));
        }
        drop(mailbox);
        self.say_closed();
    }
}

impl Mailbox {
    fn ask(&mut self, line: &Line, from: u32, ask: Ask) {
        if let Some(leader) = &mut self.leader {
            leader.hear(line, from, ask);
        }
    }

    fn order(&mut self, line: &Line, order: Order) {
        if let Order::End(ending, _) = &order {
            line.note_failure(&ending.fault.error());
        }
        match &self.listener {
            Some(listener) => listener.hear(order),
            None => self.early.push(order),
        }
    }
}
