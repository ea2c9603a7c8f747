//! What moves bytes between processes.

use crate::{Error, Result};

/// Moves messages between the processes of a group. Shared memory and MPI do that inside allfold.
/// Implement this to join machines by an engine of your own, and pass it to
/// [`Builder::build_over`](crate::Builder::build_over).
///
/// A transport only moves bytes, so results have the same bits over any. Processes on one machine
/// use it only to find each other. allfold calls yours from one thread of its own, and drops it
/// there with the group. By then it should deliver what it has been given.
///
/// An error from any method ends the group in this process.
///
/// ```
/// use std::sync::mpsc::{Receiver, Sender, channel};
///
/// use allfold::{Arrival, Error, Group, Op, Result, Transport};
///
/// struct Channels(usize, Vec<Sender<Arrival>>, Receiver<Arrival>);
///
/// impl Transport for Channels {
///     fn process(&self) -> usize {
///         self.0
///     }
///     fn processes(&self) -> usize {
///         self.1.len()
///     }
///     fn send(&mut self, to: usize, parts: &[&[u8]]) -> Result<()> {
///         // A peer that has left needs nothing more.
///         let _ = self.1[to].send(Arrival::Message(self.0, parts.concat()));
///         Ok(())
///     }
///     fn receive(&mut self) -> Result<Option<Arrival>> {
///         Ok(self.2.try_recv().ok())
///     }
/// }
///
/// // Two threads stand in for the processes.
/// let (senders, receivers): (Vec<_>, Vec<_>) = (0..2).map(|_| channel()).unzip();
/// let threads = Vec::from_iter(receivers.into_iter().enumerate().map(|(process, receiver)| {
///     let transport = Channels(process, senders.clone(), receiver);
///     std::thread::spawn(move || {
///         let group = Group::builder().devices("cpu").build_over(transport)?;
///         let x = group.ranks()[0].upload(&[1 + process as u32])?;
///         group.ranks()[0].all_reduce(&x, Op::Sum)?;
///         x.to_vec()
///     })
/// }));
/// for thread in threads {
///     assert_eq!(thread.join().unwrap()?, [3]);
/// }
/// # Ok::<(), Error>(())
/// ```
pub trait Transport: Send + 'static {
    /// This process's number, from 0.
    fn process(&self) -> usize;

    /// How many processes there are.
    fn processes(&self) -> usize;

    /// Sends `parts`, one after another, as one message to another process. It must not wait for
    /// that process, which gets this one's messages whole and in order.
    fn send(&mut self, to: usize, parts: &[&[u8]]) -> Result<()>;

    /// The next thing that has arrived, if any. It must not wait. allfold calls it at least every
    /// few milliseconds, so it can also move earlier sends along.
    fn receive(&mut self) -> Result<Option<Arrival>>;

    /// Says that the group has ended with `error`, so some process may have stopped for good.
    fn note_failure(&mut self, error: &Error) {
        let _ = error;
    }
}

/// What a [`Transport`] has received.
#[derive(Debug)]
#[non_exhaustive]
pub enum Arrival {
    /// A message from the process of this number.
    Message(usize, Vec<u8>),
    /// That process has ended, or can't be reached any more. Nothing follows from it. Where a
    /// transport can't tell, the calls that need such a process end at their deadline.
    Departure(usize),
}
