//! Remembers what has been read: in a job's position, so that it resumes, and in a dataset's log,
//! so that it takes no list twice.
//!
//! Before a job emits a list's first row, it *claims* the list's content in the dataset's log. The
//! list is then that job's for good, because its unfinished rows are in no other checkpoint. Each
//! shard marks the claim *done* once all of its rows are committed. Another job that meets the list
//! skips it if it is done, and otherwise hands over to the job that claimed it.
//!
//! The log says only who and whether. How far a job has got stays in its own checkpoint.

mod claim;
mod content;
mod earlier;
mod handover;
mod log;
mod manifests;
pub(crate) mod position;
mod taker;

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use blobflow_runtime::{BoxError, CancellationToken, StateDir};
use blobflow_storage::{Folder, Storage};

pub(crate) use self::claim::Reaches;
pub(crate) use self::content::Content;
pub(crate) use self::handover::Taking;
pub(crate) use self::manifests::Manifests;
pub use self::position::FilesPosition;
pub(crate) use self::position::{Advance, Entry, SharedPosition, Stage};
pub(crate) use self::taker::{Share, Taker, Verdict};

/// A table or a folder of shards, as far as its lists are concerned. Its methods block.
pub trait Dataset: Debug + Send + Sync + 'static {
    /// The folder for the log. Jobs keep their state beside it, unless they are told otherwise.
    fn log_folder(&self) -> Folder;

    /// Whether all runs are one job, wherever they keep their state.
    fn has_one_job(&self) -> bool {
        true
    }

    /// Whether it gains the columns that it lacks.
    fn adds_columns(&self) -> bool {
        false
    }

    /// Whether a row replaces the one with its key, so that the order of lists matters.
    fn upserts(&self) -> bool {
        false
    }

    /// Whether the rows that a job has read need no further run of that job to be stored. The one
    /// job of a dataset need not say: its claims then stay open, and its checkpoint knows all.
    fn has_all_rows_of(
        &self,
        _job: &StateDir,
        _stop: &CancellationToken,
    ) -> Result<bool, BoxError> {
        Ok(false)
    }

    /// The dataset's jobs that have their state in `root`.
    fn jobs_in(
        &self,
        _root: &Path,
        _storage: &Storage,
        _stop: &CancellationToken,
    ) -> Result<Vec<StoredJob>, BoxError> {
        Ok(Vec::new())
    }
}

/// The last checkpoint of a job, or of one shard of it.
pub struct StoredJob {
    /// The folder or URL of its state.
    pub state: PathBuf,
    /// How far it has read.
    pub position: FilesPosition,
    /// See [`Dataset::has_all_rows_of`].
    pub has_stored_all: bool,
}

/// A dataset with one job, which is no more than the folder for its log.
impl Dataset for Folder {
    fn log_folder(&self) -> Folder {
        self.clone()
    }
}
