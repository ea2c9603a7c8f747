//! Finds the letters of calls that are the same as one of this process's, at the heads of the rings.

use smallvec::SmallVec;

use super::Processes;
use super::messages::{CallId, Letter, Message, Posting, Trailer};
use crate::base::backoff::Backoff;

/// What the letters of equal calls have in common.
pub(crate) struct Likeness {
    /// Their trailer, up to the party and its id.
    start: Trailer,
    input_bytes: usize,
}

/// One party's call.
#[derive(Clone, Copy)]
pub(crate) struct Twin {
    pub(crate) id: CallId,
    /// It is aligned for any element. A damaged peer may write to it at any time.
    pub(crate) input: *const u8,
}

impl Twin {
    pub(crate) fn new(id: CallId, input: &[u8]) -> Self {
        let input = input.as_ptr();
        Self { id, input }
    }
}

impl Processes {
    /// Tells `processes` of a call and its `input`, and gives the call back.
    pub(crate) fn tell_of(
        &self,
        processes: &[u32],
        posting: Posting,
        input: &[u8],
    ) -> (Posting, Likeness) {
        let message = Message::Letter(Letter::Post(posting));
        let mut start = message.trailer(self.generation);
        self.line().with_mail(|mail| {
            (processes.iter()).for_each(|&to| mail.send(to, input, &start));
        });
        let Message::Letter(Letter::Post(posting)) = message else {
            unreachable!()
        };
        posting.cut_to_likeness(&mut start);
        let input_bytes = input.len();
        (posting, Likeness { start, input_bytes })
    }

    /// Waits a moment for the next message of each `missing` party and rank. If all have the
    /// `likeness`, this adds them to `twins`, gives those to `work`, and then takes the messages.
    pub(crate) fn take_twins<T>(
        &self,
        likeness: &Likeness,
        missing: &[(usize, u32)],
        twins: &mut [Twin],
        work: impl FnOnce(&[Twin]) -> T,
    ) -> Option<T> {
        let mail = &mut *self.line().lock();
        let is_read = mail.letters.is_empty() && mail.breakage.is_none();
        let rings = mail.near.as_mut().filter(|_| is_read)?;
        let mut senders = SmallVec::<[_; 8]>::new();
        for &(_, rank) in missing {
            let process = self.network.process_of(rank);
            let peer = &mail.peers[process as usize];
            let is_its_only = self.network.ranks_of(process).len() == 1;
            senders.push(peer.neighbour.filter(|_| is_its_only && !peer.is_gone)?);
        }
        let (mut trailer, mut backoff) = (Trailer::new(), None);
        for (&(party, rank), &from) in missing.iter().zip(&senders) {
            let input = loop {
                if let Some(head) = rings.peek(from, likeness.input_bytes, &mut trailer) {
                    break head?;
                }
                let backoff = backoff.get_or_insert_with(|| Backoff::new(self.pace()));
                backoff.poll().then_some(())?;
            };
            let author = Posting::author(&trailer, &likeness.start);
            let (_, id) = author.filter(|(author, id)| (*author, id.rank) == (party, rank))?;
            twins[party] = Twin { id, input };
        }
        let value = work(twins);
        senders.iter().for_each(|&from| rings.pass(from));
        Some(value)
    }
}
