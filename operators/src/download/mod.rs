//! Fetches the URLs in lists straight into shards, with no table in between.
//!
//! A [`Download`] reads [`Files`], fetches through a [`Fetcher`], and ends in a [`ShardSink`].
//!
//! ```no_run
//! use blobflow_operators::download::Download;
//! use blobflow_operators::export::ShardSink;
//! use blobflow_operators::fetch::Fetcher;
//! use blobflow_operators::source::Files;
//! use blobflow_runtime::Job;
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let (lists, shards) = (Files::new("urls.csv"), ShardSink::new("shards"));
//! let download = Download::new(lists, Fetcher::builder().build()?, shards).caption("alt_text");
//! download.start(Job::builder("state").build()).await?.wait().await?;
//! # Ok(()) }
//! ```

mod existing;
mod failed;
mod fetching;
mod keys;
mod plan;

use std::sync::Arc;
use std::time::Duration;

use arrow_schema::SchemaRef;
use blobflow_fetch::{ColumnTransform, Fetcher, Transform};
use blobflow_runtime::{BoxError, Job, JobError, JobHandle};

use self::existing::FolderValues;
use self::failed::FailedRows;
use self::fetching::FetchSamples;
use self::keys::AddKeys;
use self::plan::{Plan, Settings};
use crate::ColumnError;
use crate::export::{ExportError, ShardSink};
use crate::router::Router;
use crate::sink::Detail;
use crate::source::{Files, ListError};

/// The pipeline behind `blobflow download`. The [module's example](self) runs one.
///
/// Each row gives a sample, or is skipped if nothing could be fetched for it. Parquet index files
/// list every row once, with its key and the reason for each failure. The lists are read by the
/// node `input`, fetched by `download` and written by `sink`. [`Files::skip_existing`] looks for its
/// values among the rows that have a sample in the folder.
#[must_use]
pub struct Download {
    files: Files,
    fetcher: Fetcher,
    sink: ShardSink,
    settings: Settings,
    parallelism: usize,
    retries_failed: bool,
}

impl Download {
    /// Fetches the column `url` of `files`, unless [`Download::fetch`] names others.
    pub fn new(files: Files, fetcher: Fetcher, mut sink: ShardSink) -> Self {
        sink.layout.lists_every_row = true;
        let settings = Settings::default();
        Self { files, fetcher, sink, settings, parallelism: 1, retries_failed: false }
    }

    /// Fetches the URLs in `source` as the BLOB column `target`. Call it once for each column.
    pub fn fetch(mut self, source: impl Into<String>, target: impl Into<String>) -> Self {
        self.settings.columns.push((source.into(), target.into()));
        self
    }

    /// Adds a column with this fact about each BLOB. The size is always there.
    pub fn detail(mut self, detail: Detail) -> Self {
        self.settings.details.push(detail);
        self
    }

    /// Fails a body of the BLOB column `target` unless it has the hash in the column `hashes`.
    pub fn verify_hash(mut self, target: impl Into<String>, hashes: impl Into<String>) -> Self {
        self.settings.hashes.push((target.into(), hashes.into()));
        self
    }

    /// Passes each body of the BLOB column `target` through a transform.
    pub fn transform(mut self, target: impl Into<String>, transform: impl Transform) -> Self {
        self.settings.transforms.push((target.into(), ColumnTransform::new(transform)));
        self
    }

    /// Takes keys from this column. By default rows are numbered. The values must be unique, which
    /// [`Download::check_keys`] can verify beforehand.
    pub fn key(mut self, column: impl Into<String>) -> Self {
        self.settings.samples.key = Some(column.into());
        self
    }

    /// Adds this column's text to each sample as `txt`. NULL gives an empty text.
    pub fn caption(mut self, column: impl Into<String>) -> Self {
        self.settings.samples.caption = Some(column.into());
        self
    }

    /// Gives every BLOB this extension. By default it is guessed from the first bytes, else the URL.
    pub fn extension(mut self, extension: impl Into<String>) -> Self {
        self.settings.samples.extension = Some(extension.into());
        self
    }

    /// Gives this extension to the BLOBs of one column, unless [`Download::extension`] is set.
    pub fn extension_of(mut self, column: impl Into<String>, extension: impl Into<String>) -> Self {
        self.settings.samples.column_extensions.push((column.into(), extension.into()));
        self
    }

    /// Skips a row unless each of its BLOB columns has a value. By default one is enough.
    pub fn require_every_blob(mut self, required: bool) -> Self {
        self.settings.samples.needs_every_blob = required;
        self
    }

    /// Takes share `index` (from 0) of the lists, as one of `count` processes that write to the
    /// same folder. Their files and their row numbers never collide.
    pub fn shard(self, index: usize, count: usize) -> Self {
        Self { files: self.files.shard(index, count), sink: self.sink.shard(index, count), ..self }
    }

    /// Like [`Download::shard`], but all of a host's rows go to one process, as with
    /// [`Files::shard_by_host`]. The host is that of the first fetched column.
    pub fn shard_by_host(self, index: usize, count: usize) -> Self {
        Self { sink: self.sink.shard_by_host(index, count), ..self }.shard(index, count)
    }

    /// How many tasks write. The default is 1, because each task leaves a last shard that is not
    /// full. Fetches and transforms use all cores either way.
    pub fn parallelism(mut self, tasks: usize) -> Self {
        self.parallelism = tasks;
        self
    }

    /// Also fetches again the rows that earlier runs skipped for a dead link. They move from their
    /// index files to those of new shards.
    pub fn retry_failed(mut self, retry: bool) -> Self {
        self.retries_failed = retry;
        self
    }

    /// Reads `lists` to their end, and fails if a value of the [key](Download::key) column is
    /// repeated, NULL, too long, or that of another URL's sample in the folder. It keeps a hash of
    /// each in memory. `lists` should have the same settings as this download's.
    pub async fn check_keys(&self, lists: Files) -> Result<(), DownloadError> {
        let Some(column) = self.settings.samples.key.clone() else { return Ok(()) };
        let spill = |cause| ExportError::Output { path: std::env::temp_dir(), cause };
        let scratch = tempfile::tempdir().map_err(spill)?;
        let job =
            Job::builder(scratch.path().join("state")).checkpoint_every(Duration::MAX).build();
        let folder = FolderValues::new(&self.sink);
        // The download itself reports bad records, or sets them aside.
        let lists = lists.bad_records(scratch.path().join("bad")).existing(folder.clone());
        let urls = self.settings.columns.first().map_or("url", |it| &it.0).to_owned();
        let taken = tokio::task::spawn_blocking(move || folder.taken_keys(&urls)).await;
        let taken = Arc::new(taken.map_err(|_| JobError::Ended)?.map_err(DownloadError::Index)?);
        let check = move || AddKeys::checking(&column, taken.clone());
        job.source("input", lists).apply("keys", check).for_each(drop);
        Ok(job.start().await?.wait().await.map(drop)?)
    }

    /// Reads the lists' columns, adds the pipeline to `job`, and starts it.
    pub async fn start(self, job: Job) -> Result<JobHandle, DownloadError> {
        let Self { files, fetcher, mut sink, mut settings, parallelism, retries_failed } = self;
        if settings.columns.is_empty() {
            settings.columns.push(("url".into(), "blob".into()));
        }
        let mut files = settings.columns.iter().fold(files, |files, it| files.require(&it.0));
        if let Some((index, count)) = sink.layout.share.filter(|_| sink.layout.is_by_host) {
            files = files.shard_by_host(index, count, &settings.columns[0].0);
        }
        let files = files.existing(FolderValues::new(&sink));
        let (files, input) = with_schema(files).await?;
        let plan = Arc::new(Plan::new(&input, &settings)?);
        sink.sample_settings = plan.description.clone();

        let failed =
            FailedRows::new(&sink, plan.clone(), retries_failed, settings.samples.key.is_some());
        let (key, share) = (settings.samples.key, sink.layout.share);
        job.source("input", files)
            .apply("keys", move || AddKeys::new(key.as_deref(), share))
            .union(job.source("failed", failed))
            .route("spread", Router::spread_rows(), parallelism)
            .apply("download", move || FetchSamples::new(plan.clone(), fetcher.clone()))
            .sink("sink", sink);
        Ok(job.start().await?)
    }
}

/// Reads the schema on a detached thread: a pipe may never answer, and must not delay an exit.
async fn with_schema(mut files: Files) -> Result<(Files, SchemaRef), DownloadError> {
    let (reply, answer) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || reply.send(files.schema().map(|schema| (files, schema))).is_ok());
    Ok(answer.await.map_err(|_| JobError::Ended)??)
}

/// Why a [`Download`] did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DownloadError {
    /// The lists cannot be read.
    #[error(transparent)]
    List(#[from] ListError),
    /// A named column does not fit.
    #[error(transparent)]
    Column(#[from] ColumnError),
    /// A setting of the samples is wrong, or a file cannot be written.
    #[error(transparent)]
    Output(#[from] ExportError),
    /// The folder's index files cannot be read.
    #[error("cannot read the index of the folder: {0}")]
    Index(BoxError),
    /// The job's state or settings cannot be used.
    #[error(transparent)]
    Job(#[from] JobError),
}
