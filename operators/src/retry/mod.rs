//! Fetches a table's NULLs again, and fills them in place.
//!
//! The table is the only record of what is left to do. A run reads it one *group* at a time: the
//! rows of one Parquet file. What it fetches goes into new files over the same row ids.

mod columns;
mod committer;
mod groups;
mod patches;
mod sealed;
mod writer;

use std::sync::Arc;

use blobflow_runtime::{Job, JobError, JobHandle, StateDir};

use crate::ColumnError;
use blobflow_fetch::{ColumnTransform, Fetcher, Reason, SettingError, Transform};
use blobflow_table::ReadError;
use blobflow_table::Table;

/// The folder of a retry's state. No job's name has a dot.
pub(crate) const STATE_FOLDER: &str = ".retry";

/// The pipeline behind `blobflow retry`. Its nodes are named `input` and `sink`.
///
/// A link that is still dead stays NULL, with its new reason.
///
/// ```no_run
/// use blobflow_operators::fetch::{Fetcher, Reason};
/// use blobflow_operators::{retry::Retry, table::Table};
/// use blobflow_runtime::Job;
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// // That most of these links fail is no sign of an outage.
/// let fetcher = Fetcher::builder().max_failure_ratio(1.0).build()?;
/// let retry = Retry::new(Table::new("warehouse", "images")?, fetcher).reason(Reason::Timeout);
/// let job = Job::builder(retry.state_dir()).build();
/// retry.start(job).await?.wait().await?;
/// # Ok(()) }
/// ```
///
/// Besides the fetcher's counters it keeps `input.skipped.REASON`, and in `sink` the counters
/// `committed.filled`, `committed.bytes`, `committed.null.REASON` and `snapshot`.
#[must_use]
pub struct Retry {
    table: Table,
    fetcher: Fetcher,
    reasons: Vec<Reason>,
    /// Pairs of a BLOB column and its URL column.
    sources: Vec<(String, String)>,
    /// Pairs of a BLOB column, or none for the only one, and the column of its hashes.
    hashes: Vec<(Option<String>, String)>,
    /// Pairs of a BLOB column and its transform.
    transforms: Vec<(String, ColumnTransform)>,
}

impl Retry {
    /// Retries the NULLs of every BLOB column whose URL column the table records.
    ///
    /// The guards that the table records, such as `public_only`, apply unless `fetcher` sets them.
    ///
    /// NULLs that a rule caused are left alone unless [`Retry::reason`] names them: `refused`,
    /// `opted_out`, `robots_txt`, and `hash_mismatch` if the column of hashes is unknown.
    pub fn new(table: Table, fetcher: Fetcher) -> Self {
        Self {
            table,
            fetcher,
            reasons: Vec::new(),
            sources: Vec::new(),
            hashes: Vec::new(),
            transforms: Vec::new(),
        }
    }

    /// Retries only NULLs with this reason, and with any other that is given.
    pub fn reason(mut self, reason: Reason) -> Self {
        self.reasons.push(reason);
        self
    }

    /// Retries only the BLOB column `target` from the URLs in `source`, and any other that is given.
    pub fn fetch(mut self, source: impl Into<String>, target: impl Into<String>) -> Self {
        self.sources.push((target.into(), source.into()));
        self
    }

    /// Checks the bodies of the BLOB column `target`, or of the only one, against the column
    /// `hashes`. The default is the column that was checked when the table was created.
    pub fn verify_hash(mut self, target: Option<&str>, hashes: impl Into<String>) -> Self {
        self.hashes.push((target.map(str::to_owned), hashes.into()));
        self
    }

    /// Gives the transform with which the BLOB column `target` was filled. A column that records
    /// another recipe, or none, is refused.
    pub fn transform(mut self, target: impl Into<String>, transform: impl Transform) -> Self {
        self.transforms.push((target.into(), ColumnTransform::new(transform)));
        self
    }

    /// The place for the job's state. Using it keeps a table to one retry at a time.
    pub fn state_dir(&self) -> StateDir {
        self.table.state_dir(STATE_FOLDER)
    }

    /// Checks the table, adds the pipeline to `job`, and starts it.
    pub async fn start(self, job: Job) -> Result<JobHandle, RetryError> {
        let plan = Arc::new(columns::Plan::new(self).await?);
        job.source("input", groups::Groups::new(plan.clone()))
            .sink("sink", committer::RetrySink::new(plan));
        Ok(job.start().await?)
    }
}

/// Why a [`Retry`] did not start or cannot go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RetryError {
    /// The table cannot be opened or read.
    #[error(transparent)]
    Read(#[from] ReadError),
    /// A named column does not fit.
    #[error(transparent)]
    Column(#[from] ColumnError),
    /// A fetch rule that the table records cannot be used.
    #[error(transparent)]
    Setting(#[from] SettingError),
    /// The table is of a kind that cannot be filled in place.
    #[error("cannot retry in this table: {0}")]
    Unsupported(&'static str),
    /// Another writer changed the rows, so that the fetched values may no longer be theirs.
    #[error("snapshot {0} changed or compacted old rows during the retry; run it again")]
    Conflict(i64),
    /// The job's state or settings cannot be used.
    #[error(transparent)]
    Job(#[from] JobError),
}
