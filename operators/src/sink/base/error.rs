//! Why the BLOB sink fails.

use std::fmt::Display;
use std::path::Path;

use blobflow_storage::OutputError;

/// A failure of the sink itself, such as settings that contradict the table, or a file that cannot
/// be written. It is never turned into NULL.
///
/// A job's error can also be a [`ColumnError`](blobflow_columns::column::ColumnError), a
/// [`TableError`](blobflow_table::TableError) or a [`FetchError`](blobflow_fetch::FetchError).
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SinkError(String);

impl From<OutputError> for SinkError {
    fn from(OutputError { path, cause }: OutputError) -> Self {
        Self::output(&path)(cause)
    }
}

impl SinkError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    pub(crate) fn output<E: Display>(path: &Path) -> impl Fn(E) -> Self {
        let (path, advice) = (path.display(), "check the table's storage, and run the job again");
        move |cause| Self(format!("cannot write {path}: {cause}; {advice}"))
    }
}
