//! How tasks and jobs fail.

use std::any::Any;
use std::path::{Path, PathBuf};
use std::{fmt, io};

/// Any error that can cross threads.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A wait ended because its cancellation token was cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cancelled")]
pub struct Cancelled;

/// Why a task cannot go on.
///
/// `?` converts any error into this type, including a [`BoxError`] and an `anyhow::Error`, and keeps
/// [`Cancelled`] apart from failures:
///
/// ```
/// use blobflow_runtime::{Cancelled, TaskError};
///
/// assert!(matches!(TaskError::from(Cancelled), TaskError::Cancelled));
/// assert!(matches!(TaskError::from(std::fmt::Error), TaskError::Failed(_)));
/// ```
#[non_exhaustive]
pub enum TaskError {
    /// The task was interrupted. The job ends as cancelled and is never restarted.
    Cancelled,
    /// The task failed. The job fails, or restarts under its policy.
    Failed(BoxError),
}

impl TaskError {
    /// A failure from a message or a boxed error.
    pub fn failed(cause: impl Into<BoxError>) -> Self {
        let cause = cause.into();
        if cause.is::<Cancelled>() { Self::Cancelled } else { Self::Failed(cause) }
    }

    pub(crate) fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        Self::Failed(panic_cause(payload))
    }
}

impl fmt::Display for TaskError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cancelled => Cancelled.fmt(out),
            Self::Failed(cause) => cause.fmt(out),
        }
    }
}

/// Makes `Debug` show an error's sentence, since that is what a `main` which returns it prints.
#[doc(hidden)]
#[macro_export]
macro_rules! debug_as_display {
    ($($error:ty),*) => {$(
        impl std::fmt::Debug for $error {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, out)
            }
        }
    )*};
}

debug_as_display!(JobError, TaskError);

pub(crate) fn panic_cause(payload: Box<dyn Any + Send>) -> BoxError {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied());
    format!("panic: {}", text.unwrap_or("no message")).into()
}

impl<E: Into<BoxError>> From<E> for TaskError {
    fn from(cause: E) -> Self {
        Self::failed(cause)
    }
}

/// Why a job did not start or did not end well.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum JobError {
    /// The graph or a setting is wrong. Fix the program.
    #[error("invalid job: {0}")]
    Invalid(String),
    /// The job's durable state cannot be used.
    #[error(transparent)]
    State(#[from] StateError),
    /// A spill directory cannot be made.
    #[error("cannot make a spill directory in {root}: {cause}; choose a writable spill directory")]
    #[non_exhaustive]
    Spill {
        /// The configured root.
        root: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A task failed or panicked. This is the first failure, not one that followed from it.
    #[error("task `{task}` failed: {cause}")]
    #[non_exhaustive]
    Task {
        /// The task's nodes and its index, such as `parse > count #1`.
        task: String,
        /// The error that the node returned. Downcast it to tell the kinds apart.
        cause: BoxError,
    },
    /// The job ended before it could take the checkpoint that was asked for.
    #[error("the job has ended; `wait` tells how")]
    Ended,
}

/// A fault of the checkpoint store.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StateError {
    /// Another run of this job is alive.
    #[error(
        "another run of this job holds {0}; wait for it to end, and resume or kill it if it is stopped"
    )]
    Busy(PathBuf),
    /// A later run of this job has taken over its shared state.
    #[error("a later run of this job has taken over {0}, so this one ends; let that one go on")]
    Superseded(PathBuf),
    /// A checkpoint is damaged or gone. Going back to an older one could repeat rows.
    #[error(
        "checkpoint {path} is unusable: {reason}; restore it from a backup, or start a new job"
    )]
    #[non_exhaustive]
    Corrupt {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A later release wrote the checkpoint.
    #[error("checkpoint {path} has format version {version}; upgrade blobflow to resume this job")]
    #[non_exhaustive]
    TooNew {
        /// The file.
        path: PathBuf,
        /// Its format version.
        version: u32,
    },
    /// The checkpoint belongs to a graph with other node names.
    #[error(
        "the checkpoint holds state of node `{0}`, which this job lacks; \
         give the node its old name, discard the state with `JobBuilder::drop_state`, or start a \
         new job"
    )]
    UnknownNode(String),
    /// A node's state does not fit the type that the node saves or asks for.
    #[error(
        "a node's state does not fit its type ({0}); keep the type, migrate it with `Versioned`, \
         or start a new job"
    )]
    Encoding(String),
    /// A node saved a value that it could not restore. The last checkpoint stays in place.
    #[error(
        "a node saves state that cannot be read back as `{type_name}` ({cause}); save the type \
         that it restores, keep JSON as a `String`, and drop `skip_serializing_if`, `flatten` \
         and `untagged`"
    )]
    #[non_exhaustive]
    Unrestorable {
        /// The type that the node restores.
        type_name: &'static str,
        /// What went wrong.
        cause: String,
    },
    /// A savepoint cannot be made or used. The text names the remedy.
    #[error("{0}")]
    Savepoint(String),
    /// A sink did not open in a job that starts from a savepoint.
    #[error(
        "{cause}. This job starts from the savepoint `{savepoint}`. If the destination is ahead of \
         it or is another one, give the sink a new name and call `drop_state(\"{sink}\")`; it then \
         writes all that follows the savepoint, so choose a new destination to avoid repeats"
    )]
    #[non_exhaustive]
    SinkAtSavepoint {
        /// The savepoint's name.
        savepoint: String,
        /// The sink's name.
        sink: String,
        /// The sink's own error.
        cause: BoxError,
    },
    /// The store cannot be read or written.
    #[error("cannot use the job state at {path}: {cause}; check the storage and its permissions")]
    #[non_exhaustive]
    Io {
        /// The file or directory.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

impl StateError {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }
}
