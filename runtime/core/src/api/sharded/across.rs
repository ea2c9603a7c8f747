//! What the processes tell each other about an array that spans them.

use std::ops::Range;

use allfold_plan::DType;
use serde::{Deserialize, Serialize};

use super::Layout;
use crate::host::Subtrees;
use crate::{Error, ErrorKind, Group, Result};

/// One rank's part.
#[derive(Serialize, Deserialize)]
struct Note {
    /// The name of what its process called.
    call: String,
    indices: Range<u64>,
    /// The length of the whole array, where that is known.
    len: u64,
    subtrees: Vec<(u64, u64, u128)>,
}

impl Note {
    /// Whether its subtrees make up its indices, as they do unless it was damaged on its way.
    fn is_whole(&self) -> bool {
        let next = |at: u64, &(first, len, _): &(u64, u64, u128)| {
            let fits = first == at && len.is_power_of_two() && first.is_multiple_of(len);
            at.checked_add(len).filter(|_| fits)
        };
        self.subtrees.iter().try_fold(self.indices.start, next) == Some(self.indices.end)
    }
}

/// The length of every rank's shard, given those of this process's.
pub(super) fn lengths(group: &Group, dtype: DType, own: Result<Vec<usize>>) -> Result<Vec<usize>> {
    let note = |len: usize| Note {
        call: "join".to_owned(),
        indices: 0..len as u64,
        len: 0,
        subtrees: Vec::new(),
    };
    let all = exchange(
        group,
        dtype,
        own.map(|own| own.into_iter().map(note).collect()),
    )?;
    Ok(all.iter().map(|note| note.indices.end as usize).collect())
}

/// The subtrees of every rank's shard, given those of this process's.
pub(super) fn subtrees(
    layout: &Layout,
    empty: &Subtrees,
    own: Result<Vec<Subtrees>>,
) -> Result<Vec<Subtrees>> {
    let aggregate = empty.aggregate();
    let note = |((_, indices), subtrees): (_, Subtrees)| Note {
        call: aggregate.measure.to_string(),
        indices,
        len: layout.offsets[layout.group.size()],
        subtrees: subtrees.parts(),
    };
    let own = own.map(|own| layout.ranks().zip(own).map(note).collect());
    let all = exchange(&layout.group, aggregate.dtype, own)?;
    for (rank, [before, note]) in (1..).zip(all.array_windows()) {
        if (before.len, before.indices.end) != (note.len, note.indices.start) {
            return Err(mismatch(format_args!(
                "rank {} has the elements {:?} of {}, rank {rank} has {:?} of {}",
                rank - 1,
                before.indices,
                before.len,
                note.indices,
                note.len
            )));
        }
    }
    if let Some(rank) = all.iter().position(|note| !note.is_whole()) {
        return Err(mismatch(format_args!(
            "the partial results of rank {rank} do not cover its elements {:?}",
            all[rank].indices
        )));
    }
    let subtrees = |note: Note| empty.with_parts(note.subtrees);
    Ok(all.into_iter().map(subtrees).collect())
}

fn exchange(group: &Group, dtype: DType, own: Result<Vec<Note>>) -> Result<Vec<Note>> {
    let encode = |note: &Note| postcard::to_stdvec(note).expect("a note is plain data");
    let decode = |bytes: Vec<u8>| postcard::from_bytes(&bytes).map_err(mismatch);
    let all = group.exchange(dtype, own.map(|own| own.iter().map(encode).collect()))?;
    let all: Vec<Note> = all.into_iter().map(decode).collect::<Result<_>>()?;
    match all.iter().position(|note| note.call != all[0].call) {
        None => Ok(all),
        Some(rank) => Err(mismatch(format_args!(
            "rank 0 called {}, rank {rank} called {}",
            all[0].call, all[rank].call
        ))),
    }
}

fn mismatch(why: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Mismatch,
        format_args!("the processes differ: {why}"),
    )
}
