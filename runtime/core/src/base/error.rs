//! The one error type.

use std::fmt;
use std::sync::Arc;

/// A `Result` whose error is allfold's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The group can't be built as asked. For example, a named device does not exist, or two ranks
    /// lack the link that was asked for.
    Config,
    /// An argument is wrong on some rank. Buffers are untouched and the group stays usable.
    Invalid,
    /// The ranks' calls disagree. Buffers are untouched and the group stays usable.
    Mismatch,
    /// Memory could not be allocated. Buffers are untouched and the group stays usable.
    OutOfMemory,
    /// A wait passed its deadline. That ends the group, so every later call returns this error. The
    /// exception is a timeout in reading or writing a [`Buffer`](crate::Buffer).
    Timeout,
    /// A rank panicked, or left while others were waiting for it. Every later call returns this
    /// error.
    RankLost,
    /// The group was aborted or dropped. Every later call returns this error.
    Aborted,
    /// A device or its driver failed. If that was during a collective, every later call returns
    /// this error.
    Device,
    /// The program's own error, from [`Error::other`].
    Other,
}

impl ErrorKind {
    /// Whether a call that fails like this has touched nothing, and the group goes on.
    pub(crate) fn spares_the_group(self) -> bool {
        matches!(self, Self::Invalid | Self::Mismatch | Self::OutOfMemory)
    }
}

/// An error, with a message that names the ranks and values involved.
///
/// ```
/// use allfold::{ErrorKind, Group, Op};
///
/// let group = Group::builder().ranks(2).build()?;
/// group.run(|rank| {
///     let x = rank.upload(&vec![1.0f32; 256 + rank.index()])?;
///     let error = rank.all_reduce(&x, Op::Sum).unwrap_err();
///     assert_eq!(error.kind(), ErrorKind::Mismatch);
///     assert!(error.to_string().contains("rank 0 passed 256 f32, rank 1 passed 257 f32"));
///
///     // The buffers are untouched, and the group goes on.
///     rank.all_reduce(&x.slice(..256)?, Op::Sum)?;
///     assert_eq!(x.to_vec()?[0], 2.0);
///     Ok(())
/// })?;
/// # Ok::<(), allfold::Error>(())
/// ```
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// This as the cause of a group's end. The kinds that spare a group promise untouched buffers.
    pub(crate) fn ending(self) -> Self {
        match self.kind().spares_the_group() {
            true => Self::device(self).context("after data may have moved"),
            false => self,
        }
    }

    /// Wraps an error of the program's own, to return it from [`Group::run`](crate::Group::run).
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let error = error.into();
        Self {
            kind: ErrorKind::Other,
            message: error.to_string().into(),
            source: Some(error.into()),
        }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The error that [`Error::other`] wrapped, if it has type `E`.
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        self.source.as_ref()?.downcast_ref()
    }

    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self {
            kind,
            message: message.to_string().into(),
            source: None,
        }
    }

    pub(crate) fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn device(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Device, message)
    }

    #[cfg(feature = "wgpu-30")]
    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Says what was being done.
    pub(crate) fn context(self, context: impl fmt::Display) -> Self {
        Self {
            message: format!("{context}: {}", self.message).into(),
            ..self
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        // The wrapped error's own text is already the message.
        self.source.as_ref()?.source()
    }
}

/// The text of a caught panic.
pub(crate) fn panic_text(payload: &(dyn std::any::Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    (owned.or_else(|| payload.downcast_ref::<&str>().copied())).unwrap_or("no message")
}

pub(crate) fn no_thread(error: std::io::Error) -> Error {
    Error::new(
        ErrorKind::OutOfMemory,
        format_args!("could not start a thread: {error}"),
    )
}
