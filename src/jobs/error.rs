//! The one error of all the jobs.

use std::path::PathBuf;

use blobflow_columns::column::ColumnError;
use blobflow_fetch::{LocalFault, RuleError, SettingError};
use blobflow_lists::{FilterError, ListError};
use blobflow_runtime::{BoxError, JobError, Setting};

const FETCH: Setting = Setting { method: "Retry::fetch", flag: "fetch" };
const MEMORY: Setting = Setting { method: "Scan::memory", flag: "memory" };
const FAILURE_RATIO: Setting =
    Setting { method: "Compute::max_failure_ratio", flag: "max-failure-ratio" };
const DEDUPE_MEMORY: Setting = Setting { method: "Dedupe::memory", flag: "memory" };
const SPILL_DIR: Setting = Setting { method: "Scan::spill_dir", flag: "spill-dir" };

/// Why a job, such as an ingest, a download or an erasure, did not start or cannot go on.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The lists cannot be read.
    #[error(transparent)]
    List(#[from] ListError),
    /// The topic cannot be read.
    #[cfg(feature = "kafka")]
    #[error(transparent)]
    Kafka(#[from] blobflow_kafka::KafkaError),
    /// A named column does not fit.
    #[error(transparent)]
    Column(#[from] ColumnError),
    /// A guard that the dataset records cannot be used.
    #[error(transparent)]
    Setting(#[from] SettingError),
    /// The job's state or settings cannot be used.
    #[error(transparent)]
    Job(#[from] JobError),

    /// The table cannot be opened or changed.
    #[cfg(feature = "table")]
    #[error(transparent)]
    Table(#[from] blobflow_table::TableError),
    /// The table's rows cannot be read, or a setting does not fit them.
    #[cfg(feature = "table")]
    #[error(transparent)]
    Read(#[from] blobflow_table::ReadError),
    /// An ingest's sink refuses its table, or cannot create it. The cause is one that it gives in a job.
    #[error(transparent)]
    Create(BoxError),
    /// A folder of jobs' states cannot be listed.
    #[error("cannot look for jobs in {path}: {cause}; give the folder of their state")]
    #[non_exhaustive]
    StateDir {
        /// The folder.
        path: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
    /// The list of values that choose rows cannot be read.
    #[error("cannot read the values: {0}")]
    Values(BoxError),

    /// A setting of a download's samples is wrong, or a file cannot be written.
    #[cfg(feature = "shards")]
    #[error(transparent)]
    Output(#[from] blobflow_shards::ExportError),
    /// A download's index files cannot be read.
    #[error("cannot read the index of the folder: {0}")]
    Index(BoxError),

    /// The table is of a kind that a retry cannot fill in place.
    #[error("cannot retry in this table: {0}")]
    Unsupported(&'static str),
    /// The table does not record which columns were fetched.
    #[error(
        "cannot retry in this table: it does not record where its BLOBs came from; name the URL \
         and BLOB columns in {FETCH}. Files that were imported have no URL to try"
    )]
    NoColumns,
    /// Another writer changed the rows, so the fetched values may no longer belong to them. It has
    /// the snapshot from which they were read.
    #[error("another writer changed old rows after snapshot {0}, during the retry; run it again")]
    Conflict(i64),

    /// An update's list has this key twice.
    #[error("the list has {0} more than once, with different values; keep one row for each key")]
    RepeatedKey(String),

    /// A computation's function has failed, and no row is at fault.
    #[error("the function cannot go on: {0}")]
    Function(BoxError),

    /// Nearly all of a computation's last rows have failed. None of those failures is stored.
    #[error(
        "the function failed for {failed} of the last {rows} rows, such as with {reason}; fix it, or \
         if those rows are at fault, set {FAILURE_RATIO} to 1"
    )]
    #[non_exhaustive]
    MostlyFailing {
        /// How many failed.
        failed: u64,
        /// How many there were.
        rows: u64,
        /// Why the first did.
        reason: String,
    },

    /// The groups of this many rows do not fit in the memory.
    #[error("grouping {rows} rows needs {size}; raise {DEDUPE_MEMORY} to that", size = bytesize::ByteSize(*needed))]
    #[non_exhaustive]
    TooManyRows {
        /// How many the table has.
        rows: u64,
        /// The memory that would do, in bytes.
        needed: u64,
    },

    /// A condition does not fit the dataset's columns, or a cell cannot be read as it needs.
    #[error(transparent)]
    Filter(#[from] FilterError),
    /// The settings make no sense for this dataset.
    #[error("{0}")]
    Invalid(String),
    /// A saved position does not fit the rows that are chosen now.
    #[error(
        "the saved position counts other rows than these: the dataset, the condition or the \
         shuffle has changed; restore them, or start afresh"
    )]
    OtherRows,
    /// A row's BLOBs, which have this size, do not fit in a scan's memory.
    #[error(
        "a row's BLOBs take {size}, which is over a quarter of the memory; raise {MEMORY}, or use \
         `get` or `export`, which stream them",
        size = bytesize::ByteSize(*.0)
    )]
    RowTooLarge(u64),
    /// The list of rows cannot be kept on disk.
    #[error("cannot keep the list of rows on disk: {0}; check that disk, or change {SPILL_DIR}")]
    Spill(std::io::Error),
    /// A transform cannot run on this machine or on these columns.
    #[error(transparent)]
    Transform(BoxError),
    /// There is no one BLOB to give.
    #[error("found no single BLOB: {0}")]
    NoBlob(String),
    /// A folder holds no finished shard.
    #[error(
        "found no download or export in {0}; name the output folder of one that has written a \
         shard, the folder of one part of a split, or a warehouse and a table"
    )]
    NoDownload(String),
    /// A file of the dataset cannot be read.
    #[error("cannot read {path}: {cause}; check that file")]
    #[non_exhaustive]
    Unreadable {
        /// The file.
        path: String,
        /// What went wrong.
        cause: BoxError,
    },
    /// This machine cannot make a thumbnail.
    #[error(transparent)]
    Thumbnail(#[from] LocalFault),
    /// A reader panicked, as Parquet's can on a damaged file.
    #[error("cannot read the dataset: {0}; a file may be damaged")]
    Panicked(#[from] tokio::task::JoinError),
}

blobflow_runtime::debug_as_display!(Error);

impl From<RuleError> for Error {
    fn from(error: RuleError) -> Self {
        match error {
            RuleError::Column(error) => error.into(),
            RuleError::Setting(error) => error.into(),
        }
    }
}

#[cfg(feature = "table")]
impl From<arrow_schema::ArrowError> for Error {
    fn from(error: arrow_schema::ArrowError) -> Self {
        Self::Read(error.into())
    }
}

#[cfg(feature = "shards")]
impl From<blobflow_shards::read::Unreadable> for Error {
    fn from(error: blobflow_shards::read::Unreadable) -> Self {
        Self::Unreadable { path: error.path.display().to_string(), cause: error.cause }
    }
}
