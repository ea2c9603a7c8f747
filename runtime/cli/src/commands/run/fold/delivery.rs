//! Brings results that are arrays to the first process, which prints them or writes them to files.

use std::path::{Path, PathBuf};

use allfold::{Buffer, Group};
use serde_json::Value;

use super::super::interrupt::Interrupt;
use super::super::order;
use crate::base::error::{Result, usage};
use crate::base::fold::{Fold, Place, Results, texts};
use crate::base::process;
use crate::files::{ElementType, Format, Outputs, Tensor, resolve};
use crate::job;

/// More values than this are not printed.
pub(super) const MAX_PRINTED: u64 = 100_000;

/// The name of each of a fold's results.
pub(super) const NAMES: [&str; 2] = ["values", "indices"];

/// How much of a sharded result is on the host at a time.
const PIECE_BYTES: u64 = 8 << 20;

/// The files that `--out` stands for.
pub(super) struct Files {
    format: Format,
    /// One for each result, or one for all.
    pub(super) paths: Vec<PathBuf>,
}

impl Files {
    /// A .npy file has one array, so the indices of a top-k go beside it.
    pub(super) fn new(
        out: &Path,
        fold: Fold,
        arguments: &[PathBuf],
        inputs: &[PathBuf],
    ) -> Result<Self> {
        let extension = out.extension().unwrap_or_default().to_ascii_lowercase();
        let format = [Format::Npy, Format::Safetensors]
            .into_iter()
            .find(|it| extension == it.extension());
        let format = format.ok_or_else(|| {
            usage!(
                "--out is {}, but it must name a .npy or .safetensors file",
                out.display()
            )
        })?;
        let is_input = |path: &Path| inputs.iter().any(|input| resolve(input) == resolve(path));
        if order::heads_inputs("--out", arguments) && out.is_file() && !is_input(out) {
            return Err(super::super::destination::forgotten(out));
        }
        let beside = (fold == Fold::TopK && format == Format::Npy)
            .then(|| out.with_extension("indices.npy"));
        if let Some(path) = beside.as_ref().filter(|path| is_input(path)) {
            return Err(usage!(
                "the indices would replace the input {}; choose another --out",
                path.display()
            ));
        }
        let paths = [out.to_owned()].into_iter().chain(beside).collect();
        Ok(Self { format, paths })
    }

    /// Publishes all files or none, and gives their names.
    pub(super) fn write(
        &self,
        group: &Group,
        results: &[(Results, ElementType)],
        shape: &[u64],
    ) -> Result<Vec<String>> {
        let (interrupt, mut outputs) = (Interrupt::watch()?, Outputs::default());
        let tensor = |((_, element_type), name): (&(Results, ElementType), &str)| Tensor {
            name: Some(name.to_owned()),
            element_type: element_type.clone(),
            shape: shape.to_vec(),
        };
        let tensors = Vec::from_iter(results.iter().zip(NAMES).map(tensor));
        let together = results.len() / self.paths.len();
        let mut add = |(path, tensors): (&PathBuf, &[Tensor])| {
            outputs
                .add(path, self.format, tensors.to_vec(), None)
                .map(drop)
        };
        let added = (self
            .paths
            .iter()
            .zip(tensors.chunks(together))
            .filter(|_| process::is_first()))
        .try_for_each(&mut add);
        job::agree(added.map_err(Into::into))??;
        interrupt.guard(group, &outputs.hidden_folders(), || {
            for (number, (results, _)) in results.iter().enumerate() {
                let size = results.element_type.bytes();
                stream(group, results, |at_bytes, piece| {
                    Ok(outputs.write(
                        number / together,
                        number % together,
                        at_bytes / size,
                        piece,
                    )?)
                })?;
            }
            Ok(outputs.finish()?)
        })?;
        let paths = outputs.commit(|| interrupt.check().and_then(|()| job::barrier()))?;
        Ok(paths
            .iter()
            .map(|path| path.display().to_string())
            .collect())
    }
}

/// Gives `take` all of `results` in the first process: where each piece starts, and its bytes.
fn stream(
    group: &Group,
    results: &Results,
    mut take: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<()> {
    let (shards, offsets) = match &results.place {
        Place::Host(bytes) if process::is_first() => return take(0, bytes),
        Place::Host(_) => return Ok(()),
        Place::Ranks(shards, offsets) => (shards, offsets),
    };
    let end_bytes = offsets[offsets.len() - 1];
    for start in (0..end_bytes).step_by(PIECE_BYTES as usize) {
        let end = end_bytes.min(start + PIECE_BYTES);
        let within = |(rank, shard): (&allfold::Rank, &Buffer<u8>)| {
            let own = offsets[rank.index()]..offsets[rank.index() + 1];
            let [start, end] =
                [start, end].map(|at| (at.clamp(own.start, own.end) - own.start) as usize);
            shard.slice(start..end)
        };
        let parts: Vec<_> = group
            .ranks()
            .iter()
            .zip(shards)
            .map(within)
            .collect::<Result<_, _>>()?;
        let piece = process::is_first()
            .then(|| group.ranks()[0].zeros((end - start) as usize))
            .transpose()?;
        group.gather(&parts, piece.as_ref(), 0)?;
        if let Some(piece) = piece {
            take(start, &piece.into_vec()?)?;
        }
    }
    Ok(())
}

/// The text of every element, in the first process.
pub(super) fn printed(group: &Group, results: &Results) -> Result<Vec<String>> {
    let mut all = Vec::new();
    stream(group, results, |_, piece| {
        all.extend(texts(results.element_type, piece));
        Ok(())
    })?;
    Ok(all)
}

/// A list of `texts`, or one for each row. Values stay text, since JSON has no NaN and its readers
/// round 64-bit integers.
pub(super) fn json(texts: &[String], shape: &[u64], are_indices: bool) -> Value {
    let element = |text: &String| match text.parse::<u64>() {
        Ok(index) if are_indices => Value::from(index),
        _ => Value::from(text.clone()),
    };
    match shape {
        [_, row_len] => texts
            .chunks(*row_len as usize)
            .map(|row| Value::from_iter(row.iter().map(element)))
            .collect(),
        _ => texts.iter().map(element).collect(),
    }
}
