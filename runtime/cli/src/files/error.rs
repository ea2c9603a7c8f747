//! What can be wrong with a file. Each message is complete, so none has a `source` to print.

use std::io;
use std::path::PathBuf;

use super::ElementType;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{path}: {cause}")]
    File { path: PathBuf, cause: Cause },
    #[error(transparent)]
    Mismatch(Box<Mismatch>),
    #[error("{path}: can't be used as the output folder: {error}")]
    Folder { path: PathBuf, error: io::Error },
    #[error("{path}: writing failed: {error}")]
    Write { path: PathBuf, error: io::Error },
    #[error(
        "{failure}; undoing the other outputs failed too ({error}), so what was in {path} is now {kept}"
    )]
    Restore {
        failure: String,
        error: io::Error,
        path: PathBuf,
        kept: PathBuf,
    },
}

impl Error {
    /// Whether the files or arguments are at fault (exit status 2) and not the machine (1).
    pub(crate) fn is_bad_input(&self) -> bool {
        !matches!(self, Self::Write { .. } | Self::Restore { .. })
    }
}

impl From<Error> for crate::base::error::Error {
    fn from(error: Error) -> Self {
        if error.is_bad_input() {
            Self::Usage(error.to_string())
        } else {
            Self::Failed(error.to_string())
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the files differ in {what}: {first} has {first_value}, {other} has {other_value}")]
pub(crate) struct Mismatch {
    pub(super) what: String,
    pub(super) first: PathBuf,
    pub(super) first_value: String,
    pub(super) other: PathBuf,
    pub(super) other_value: String,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("no such file")]
    Missing,
    #[error("is a directory, not a file")]
    Directory,
    #[error("is a pipe or a device; save the data to a regular file first")]
    NotRegular,
    #[error("reading failed: {0}")]
    Read(io::Error),
    #[error("another program changed it during the run")]
    Changed,
    #[error("can't be replaced: {0}")]
    Protected(io::Error),
    #[error("expected {expected}: {why}")]
    Json { expected: String, why: String },
    /// The files of a model do not fit together.
    #[error("{0}")]
    Model(String),
    #[error("the file is empty")]
    Empty,
    #[error(
        "truncated in its header: expected at least {expected_bytes} bytes, found {found_bytes}"
    )]
    TruncatedHeader {
        expected_bytes: u64,
        found_bytes: u64,
    },
    #[error("truncated: expected {expected_bytes} bytes, found {found_bytes}")]
    Truncated {
        expected_bytes: u64,
        found_bytes: u64,
    },
    #[error("trailing bytes after the data: expected {expected_bytes} bytes, found {found_bytes}")]
    Trailing {
        expected_bytes: u64,
        found_bytes: u64,
    },
    #[error("is {kind}, not a .npy or .safetensors file; {advice}")]
    OtherFormat {
        kind: &'static str,
        advice: &'static str,
    },
    #[error("is not a .npy or .safetensors file: it starts with \"{start}\"")]
    UnknownFormat { start: String },
    #[error("invalid header: {0}")]
    Header(String),
    #[error("{tensor} has the unsupported type {found}; save it as a plain array of numbers")]
    UnsupportedType { tensor: String, found: String },
    #[error("{tensor} is too large: {element_type} of shape {shape} overflows a 64-bit size")]
    TooLarge {
        tensor: String,
        element_type: ElementType,
        shape: String,
    },
    #[error("this format can't hold {0}")]
    Unwritable(String),
}

impl Cause {
    pub(super) fn in_file(self, path: impl Into<PathBuf>) -> Error {
        Error::File {
            path: path.into(),
            cause: self,
        }
    }
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Missing,
            io::ErrorKind::IsADirectory => Self::Directory,
            _ => Self::Read(error),
        }
    }
}
