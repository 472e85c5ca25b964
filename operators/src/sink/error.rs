//! Why the BLOB sink fails.

use std::path::Path;

use blobflow_runtime::BoxError;
use blobflow_storage::OutputError;

/// A failure of the sink itself. It is never turned into NULL.
///
/// A job's error can also be a [`ColumnError`](crate::ColumnError), a
/// [`TableError`](blobflow_table::TableError) or a [`FetchError`](blobflow_fetch::FetchError).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SinkError {
    /// The settings contradict each other or the table.
    #[error("{0}")]
    Refused(String),
    /// A file of the table cannot be written.
    #[error("cannot write {path}: {cause}; check the table's storage, and run the job again")]
    #[non_exhaustive]
    Output {
        /// The file or folder.
        path: String,
        /// What went wrong.
        cause: BoxError,
    },
    /// The function given to [`BlobSink::on_written`](super::BlobSink::on_written) failed.
    #[error("the descriptor consumer failed: {0}")]
    Consumer(BoxError),
    /// A batch went missing between the router and a writer.
    #[error("{target} expected batch {expected} and got {received}; run the job again")]
    #[non_exhaustive]
    Gap {
        /// The target whose sequence has the gap.
        target: String,
        /// The next number in its sequence.
        expected: u64,
        /// The number that came.
        received: u64,
    },
}

impl From<OutputError> for SinkError {
    fn from(OutputError { path, cause }: OutputError) -> Self {
        Self::output(&path)(cause)
    }
}

impl SinkError {
    pub(super) fn refused(reason: impl Into<String>) -> Self {
        Self::Refused(reason.into())
    }

    pub(super) fn output<E: Into<BoxError>>(path: &Path) -> impl Fn(E) -> Self {
        move |cause| Self::Output { path: path.display().to_string(), cause: cause.into() }
    }
}
