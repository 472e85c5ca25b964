//! How writing samples fails.

use std::io;
use std::path::{Path, PathBuf};

use blobflow_columns::column::ColumnError;
use blobflow_runtime::{BoxError, TaskError};
use blobflow_storage::OutputError;

/// Why an export did not start or cannot go on.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum ExportError {
    /// The table cannot be opened or read.
    #[error(transparent)]
    Read(BoxError),
    /// A named column does not fit.
    #[error(transparent)]
    Column(#[from] ColumnError),
    /// A sample, a setting or the folder's content would make the output wrong.
    #[error("{0}")]
    Refused(String),
    /// A file of the output folder is not as it was written.
    #[error("{path} {problem}; restore it, or use a new folder")]
    #[non_exhaustive]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: &'static str,
    },
    /// A file cannot be written.
    #[error("cannot write {path}: {cause}; check that disk or bucket, and run the job again")]
    #[non_exhaustive]
    Output {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

blobflow_runtime::debug_as_display!(ExportError);

impl ExportError {
    #[doc(hidden)]
    pub fn read(cause: impl Into<BoxError>) -> Self {
        Self::Read(cause.into())
    }

    #[doc(hidden)]
    pub fn output(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Output { path: path.to_owned(), cause }
    }
}

/// Repeats `step` while its conditional write finds that another process came first.
pub fn until_settled<T>(mut step: impl FnMut() -> Result<T, TaskError>) -> Result<T, TaskError> {
    let is_outrun = |error: Option<&ExportError>| match error {
        Some(ExportError::Output { cause, .. }) => cause.kind() == io::ErrorKind::AlreadyExists,
        _ => false,
    };
    for _ in 0..100 {
        match step() {
            Err(TaskError::Failed(error)) if is_outrun(error.downcast_ref()) => {}
            done => return done,
        }
    }
    step()
}

impl From<OutputError> for ExportError {
    fn from(OutputError { path, cause }: OutputError) -> Self {
        Self::Output { path, cause }
    }
}
