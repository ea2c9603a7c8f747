//! What the processes tell each other about an array that spans them.

use std::ops::Range;

use allfold_plan::{Aggregate, DType};
use serde::de::DeserializeOwned;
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
    content: Vec<u8>,
}

/// The length of every rank's shard, given those of this process's.
pub(super) fn lengths(group: &Group, dtype: DType, own: Result<Vec<usize>>) -> Result<Vec<usize>> {
    let note = |len: usize| Note {
        call: "join".to_owned(),
        indices: 0..len as u64,
        len: 0,
        content: Vec::new(),
    };
    let all = exchange(
        group,
        dtype,
        own.map(|own| own.into_iter().map(note).collect()),
    )?;
    Ok(all.iter().map(|note| note.indices.end as usize).collect())
}

/// What every rank has to tell about its shard, given what this process's have. `call` must be the
/// same in all processes.
pub(super) fn gather<T: Serialize + DeserializeOwned>(
    layout: &Layout,
    (call, dtype): (&str, DType),
    own: Result<Vec<T>>,
) -> Result<Vec<T>> {
    let note = |((_, indices), content): (_, T)| Note {
        call: call.to_owned(),
        indices,
        len: layout.len(),
        content: postcard::to_stdvec(&content).expect("it is plain data"),
    };
    let own = own.map(|own| layout.ranks().zip(own).map(note).collect());
    let all = exchange(&layout.group, dtype, own)?;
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
    (all.iter()
        .map(|note| postcard::from_bytes(&note.content).map_err(mismatch)))
    .collect()
}

/// Requires that a rank's subtrees, each a first position and a length, make up its `positions`. They
/// do unless they were damaged on their way.
pub(super) fn check_cover(
    rank: usize,
    mut subtrees: impl Iterator<Item = (u64, u64)>,
    positions: Range<u64>,
) -> Result<()> {
    let next = |at: u64, (first, len): (u64, u64)| {
        let fits = first == at && len.is_power_of_two() && first.is_multiple_of(len);
        at.checked_add(len).filter(|_| fits)
    };
    match subtrees.try_fold(positions.start, next) == Some(positions.end) {
        true => Ok(()),
        false => Err(mismatch(format_args!(
            "the partial results of rank {rank} do not cover its elements {positions:?}"
        ))),
    }
}

/// The subtrees of every rank's shard, given those of this process's.
pub(super) fn subtrees(
    layout: &Layout,
    empty: &Subtrees,
    own: Result<Vec<Subtrees>>,
) -> Result<Vec<Subtrees>> {
    let Aggregate { dtype, measure } = empty.aggregate();
    let own = own.map(|own| own.iter().map(Subtrees::parts).collect());
    let all = gather(layout, (&measure.to_string(), dtype), own)?;
    let checked = |(rank, parts): (usize, Vec<(u64, u64, u128)>)| {
        let indices = layout.offsets[rank]..layout.offsets[rank + 1];
        check_cover(rank, parts.iter().map(|part| (part.0, part.1)), indices)?;
        Ok(empty.with_parts(parts))
    };
    all.into_iter().enumerate().map(checked).collect()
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

pub(super) fn mismatch(why: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Mismatch,
        format_args!("the processes differ: {why}"),
    )
}
