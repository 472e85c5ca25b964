//! Fetches a table's NULLs again, and fills them in place.
//!
//! The table is the only record of what is left to do. A run reads it one *group* at a time: the
//! rows of one Parquet file, or some rows of a primary-key table's bucket. What it fetches goes into
//! a *patch*: new BLOB files, and the values beside them. An edit commits those.
//!
//! Each module uses only those before it: `columns`, `groups`, `source`, `patches`, `sealed`,
//! `writer`, `committer`.

mod columns;
mod committer;
mod groups;
mod patches;
mod sealed;
mod source;
mod writer;

use std::sync::Arc;

use blobflow_fetch::{ColumnTransform, FetchSettings, Fetcher, Reason, Transform};
use blobflow_runtime::{Job, JobHandle, StateDir};
use blobflow_table::{Editor, Table};

use crate::jobs::RETRY_STATE;
use crate::jobs::error::Error;
pub use crate::jobs::error::Error as RetryError;

/// The pipeline behind `blobflow retry`. Its nodes are named `input` and `sink`.
///
/// A link that is still dead stays NULL, with its new reason.
///
/// ```no_run
/// use blobflow::fetch::{Fetcher, Reason};
/// use blobflow::{retry::Retry, table::Table};
/// use blobflow::runtime::Job;
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// // Most of these links are expected to fail, so turn off the outage guard.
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
    settings: FetchSettings,
    reasons: Vec<Reason>,
}

impl Retry {
    /// Retries the NULLs of every BLOB column whose URL column the table records.
    ///
    /// The guards that the table records, such as `public_only`, apply unless `fetcher` sets them.
    /// What the table has taken down stays out.
    ///
    /// NULLs that a rule caused are left alone unless [`Retry::reason`] names them: `refused`,
    /// `opted_out`, `robots_txt`, every [filter](Reason::is_filter), and `hash_mismatch` if the hash column is unknown.
    pub fn new(table: Table, fetcher: Fetcher) -> Self {
        let mut settings = FetchSettings::default();
        (settings.null_on_missing, settings.null_on_fetch_failure) = (Some(true), Some(true));
        settings.fetcher = Some(fetcher);
        Self { table, settings, reasons: Vec::new() }
    }

    /// Retries only NULLs with this reason. Repeat it for several reasons.
    pub fn reason(mut self, reason: Reason) -> Self {
        self.reasons.push(reason);
        self
    }

    /// Retries only the BLOB column `target`, from the URLs in `source`. Repeat it for several.
    pub fn fetch(mut self, source: impl Into<String>, target: impl Into<String>) -> Self {
        self.settings.add_column(&source.into(), &target.into(), false);
        self
    }

    /// Checks the bodies of the BLOB column `target` against the column `hashes`. `None` means the
    /// only BLOB column. The default is the hash column that the table records.
    pub fn verify_hash(mut self, target: Option<&str>, hashes: impl Into<String>) -> Self {
        self.settings.hashes.push((target.unwrap_or_default().to_owned(), hashes.into()));
        self
    }

    /// Sets the transform with which the BLOB column `target` was filled. The retry is refused if
    /// the table records another recipe for that column, or none.
    pub fn transform(mut self, target: impl Into<String>, transform: impl Transform) -> Self {
        self.settings.transforms.push((target.into(), ColumnTransform::new(transform)));
        self
    }

    /// Makes the transform for any other column from the recipe that the table records. `rebuild`
    /// gives `None` for a recipe that it does not know, and the retry is then refused.
    pub fn rebuild_transforms<T: Transform>(
        mut self,
        rebuild: impl Fn(&str) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        self.settings.rebuild_transforms(rebuild);
        self
    }

    /// Where the job should keep its state. Its lock then allows one retry of the table at a time.
    pub fn state_dir(&self) -> StateDir {
        self.table.state_dir(RETRY_STATE)
    }

    /// Checks the table, adds the pipeline to `job`, and starts it.
    pub async fn start(self, job: Job) -> Result<JobHandle, Error> {
        let plan = Arc::new(columns::RetryPlan::new(self).await?);
        Editor::new(plan.scan.address()).prepare_for_many().await?;
        job.source("input", source::Groups::new(plan.clone()))
            .sink("sink", committer::RetrySink::new(plan));
        let running = job.start().await?;
        // It tells a summary that this is a retry, also if the run ends before a commit.
        running.metrics().counter("sink.committed.filled");
        Ok(running)
    }
}
