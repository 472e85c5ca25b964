//! Why a table cannot be named, opened or committed to.

use std::path::PathBuf;

use blobflow_runtime::BoxError;
use blobflow_runtime::job_setting::JOB_NAME;
use blobflow_storage::StorageError;

const AFTER_EXPIRY: &str = ". Snapshots have expired since, so first see whether the table has \
    those rows. If it has, leave the checkpoint, and create an empty file `committed-NUMBER` beside it";

/// Why a table cannot be named, opened or committed to.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum TableError {
    /// The name could leave the warehouse, or means something else to Paimon.
    #[error("{0:?} is not a table name; use NAME or DATABASE.NAME, without `/`, `\\` or `$`")]
    Name(String),
    /// The warehouse's path cannot be used.
    #[error("cannot use the warehouse {path}: {reason}; give the path of a folder")]
    #[non_exhaustive]
    Warehouse {
        /// As it was given.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The warehouse's object store cannot be used.
    #[error("cannot use the warehouse: {0}")]
    Store(#[from] StorageError),
    /// The URL or the token of a catalog cannot be used.
    #[error("cannot use the catalog: {0}")]
    CatalogSetting(&'static str),
    /// A catalog cannot be reached, or has refused a request.
    #[error("cannot {action} in the catalog at {url}: {problem}")]
    #[non_exhaustive]
    Catalog {
        /// What was being done.
        action: &'static str,
        /// The catalog's URL.
        url: String,
        /// What went wrong, and the remedy.
        problem: String,
    },
    /// A catalog now has another table under this name than when it was looked up.
    #[error("the table at {0} was dropped and created anew; start again to use the new one")]
    Dropped(String),
    /// Another run of the same job has committed in the meantime.
    #[error(
        "another run of this job commits to the table at {0}, so this one ends; let that one go on"
    )]
    Superseded(String),
    /// The job was started with another number of shards, which split its input differently.
    #[error(
        "the job {job} was started with {was} shard(s), and {now} would repeat rows; go on with \
         {was}, or choose another job name to write the rows again"
    )]
    #[non_exhaustive]
    ShardsChanged {
        /// The name that the shards share.
        job: String,
        /// The number that the table records.
        was: String,
        /// The number of this run.
        now: usize,
    },
    /// The job was started with shards that split its input by another rule.
    #[error(
        "the shards of the job {job} were started as {was}, and {now} would lose and repeat rows; \
         split it as before, or choose another job name to write the rows again"
    )]
    #[non_exhaustive]
    SplitChanged {
        /// The name that the shards share.
        job: String,
        /// The number of shards and the rule that the table records.
        was: String,
        /// Those of this run.
        now: String,
    },
    /// The table does not exist.
    #[error("there is no table at {0}; check the warehouse and the table's name")]
    NotFound(String),
    /// The table holds commits of this job that the job's state does not know.
    #[error(
        "snapshot {snapshot} of the table at {table} is from a run of this job that the job's \
         state does not record, so resuming would repeat rows; restore the state, or write \
         the rows again as a new job, with another name ({JOB_NAME}) and an empty state folder"
    )]
    #[non_exhaustive]
    AheadOfState {
        /// The table's folder.
        table: String,
        /// The snapshot that the state lacks.
        snapshot: i64,
    },
    /// The files of a checkpoint that awaits its commit were deleted.
    #[error(
        "checkpoint {epoch} of this job awaits its commit, and its file {file} is gone, probably \
         removed as an orphan; to fetch its rows again, delete the `checkpoint-` files whose names \
         end in `-{epoch}` from the job's state, and run the job again{}",
        if *maybe_committed { AFTER_EXPIRY } else { "" }
    )]
    #[non_exhaustive]
    FilesGone {
        /// The checkpoint's number.
        epoch: u64,
        /// The first file that is missing.
        file: String,
        /// Whether snapshots that could have held the commit have expired.
        maybe_committed: bool,
    },
    /// Another job writes to this primary-key table.
    #[error(
        "another job writes to the primary-key table at {0}, and two at once could let a key's \
         older row win; run this one again when the other has ended"
    )]
    SecondWriter(String),
    /// A purge, a cleaning or another run has taken the files that this run had yet to commit.
    #[error(
        "another command has discarded what this run had yet to commit to the table at {0}; run it \
         again"
    )]
    Revoked(String),
    /// The job's state belongs to a table that was dropped.
    #[error(
        "the job's state belongs to another table than the one at {0}, so resuming would skip \
         rows; remove the state directory to start again"
    )]
    Replaced(String),
    /// The storage or the `paimon` crate failed. After a commit error the outcome is unknown.
    #[error("cannot {action} the table at {table}: {cause}; fix that, and run the job again")]
    #[non_exhaustive]
    Storage {
        /// What was being done.
        action: &'static str,
        /// The table's folder.
        table: String,
        /// What went wrong.
        cause: BoxError,
    },
}

blobflow_runtime::debug_as_display!(TableError);
