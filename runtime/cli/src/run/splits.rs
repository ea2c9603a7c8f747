//! How the rows of an array are dealt to the ranks.

use std::path::{Path, PathBuf};

use crate::collective::Collective;
use crate::error::{Result, usage};
use crate::files::Tensor;

/// Far more than the matrix of the largest group, and far less than an array passed by mistake.
const MAX_BYTES: u64 = 64 << 20;

pub(super) enum Splits {
    /// The first ranks get a row more where the rows do not divide.
    Even { ranks: usize },
    /// `rows[i][j]` rows go from rank i to rank j.
    Given { path: PathBuf, rows: Vec<Vec<u64>> },
}

impl Splits {
    pub(super) fn read(path: Option<&Path>, collective: Collective, ranks: usize) -> Result<Self> {
        use Collective::{AllToAll, ReduceScatter, Scatter};
        let Some(path) = path else {
            return Ok(Self::Even { ranks });
        };
        if ![AllToAll, ReduceScatter, Scatter].contains(&collective) {
            return Err(usage!(
                "--splits is for all-to-all, reduce-scatter and scatter; {collective} splits nothing"
            ));
        }
        let refuse = |why: &dyn std::fmt::Display| usage!("{}: {why}", path.display());
        let shape = format!("a JSON matrix of {ranks} by {ranks} row counts");
        if path.metadata().is_ok_and(|file| file.len() > MAX_BYTES) {
            return Err(refuse(&format_args!("is too large to be {shape}")));
        }
        let bytes = std::fs::read(path).map_err(|error| refuse(&error))?;
        let rows: Vec<Vec<u64>> = serde_json::from_str(&decode(&bytes))
            .map_err(|error| refuse(&format_args!("expected {shape}: {error}")))?;
        if rows.len() != ranks {
            return Err(refuse(&format_args!(
                "expected {shape}, found {} lists",
                rows.len()
            )));
        }
        if let Some(rank) = rows.iter().position(|row| row.len() != ranks) {
            let found = rows[rank].len();
            return Err(refuse(&format_args!(
                "expected {shape}, but rank {rank} has {found} counts"
            )));
        }
        if collective == ReduceScatter
            && let Some(rank) = rows.iter().position(|row| *row != rows[0])
        {
            return Err(refuse(&format_args!(
                "reduce-scatter splits every rank's array alike, but rank 0 has {:?} and rank {rank} has {:?}",
                rows[0], rows[rank]
            )));
        }
        let path = path.to_owned();
        Ok(Self::Given { path, rows })
    }

    /// The rows that each rank gets of `tensor`, which `rank` read from `file`.
    pub(super) fn of(&self, rank: usize, file: &Path, tensor: &Tensor) -> Result<Vec<u64>> {
        let (file, label) = (file.display(), tensor.label());
        let Some(&total) = tensor.shape.first() else {
            return Err(usage!(
                "{file}: {label} is a scalar, so it has no rows to split"
            ));
        };
        match self {
            &Self::Even { ranks } => {
                let ranks = ranks as u64;
                Ok((0..ranks)
                    .map(|to| total / ranks + u64::from(to < total % ranks))
                    .collect())
            }
            Self::Given { path, rows } => {
                let sent: u128 = rows[rank].iter().map(|&rows| u128::from(rows)).sum();
                if sent == total.into() {
                    return Ok(rows[rank].clone());
                }
                Err(usage!(
                    "{}: rank {rank} sends {sent} rows ({:?}), but in {file} {label} has {total}",
                    path.display(),
                    rows[rank]
                ))
            }
        }
    }
}

/// Windows editors start a file with a byte order mark, and PowerShell's `>` writes UTF-16.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}
