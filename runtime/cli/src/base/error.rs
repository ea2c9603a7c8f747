//! Why a command stopped, and the exit status that says so.

use allfold::ErrorKind;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub(crate) enum Error {
    /// The arguments or the input files are at fault.
    #[error("{0}")]
    Usage(String),
    /// The machine is at fault, or a result is wrong.
    #[error("{0}")]
    Failed(String),
    /// A wait passed its deadline.
    #[error("{0}")]
    Timeout(String),
    /// Some rank left the group, for a reason that its own process knows.
    #[error("{0}")]
    RankLost(String),
    /// This signal arrived, and the work was undone.
    #[error("interrupted; nothing was written")]
    Interrupted(i32),
}

/// An [`Error::Usage`], from the arguments of `format!`.
macro_rules! usage {
    ($($format:tt)*) => { $crate::base::error::Error::Usage(format!($($format)*)) };
}

/// An [`Error::Failed`], from the arguments of `format!`.
macro_rules! failed {
    ($($format:tt)*) => { $crate::base::error::Error::Failed(format!($($format)*)) };
}

pub(crate) use {failed, usage};

impl Error {
    /// Says what was being done.
    pub(crate) fn within(mut self, context: &str) -> Self {
        match &mut self {
            Self::Usage(text) | Self::Failed(text) | Self::Timeout(text) | Self::RankLost(text) => {
                *text = format!("{context}: {text}");
            }
            Self::Interrupted(_) => {}
        }
        self
    }
}

impl From<allfold::Error> for Error {
    fn from(error: allfold::Error) -> Self {
        match error.kind() {
            ErrorKind::Config | ErrorKind::Invalid => Self::Usage(error.to_string()),
            ErrorKind::Timeout => Self::Timeout(error.to_string()),
            ErrorKind::RankLost | ErrorKind::Aborted => Self::RankLost(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}
