//! Fetches the URLs in lists straight into shards, with no table in between.
//!
//! A [`Download`] reads [`Files`], fetches through a [`Fetcher`], and ends in a [`ShardSink`].
//!
//! ```no_run
//! use blobflow::download::Download;
//! use blobflow::export::ShardSink;
//! use blobflow::fetch::Fetcher;
//! use blobflow::source::Files;
//! use blobflow::runtime::Job;
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let (lists, shards) = (Files::new("urls.csv"), ShardSink::new("shards"));
//! let download = Download::new(lists, Fetcher::builder().build()?, shards).caption("alt_text");
//! download.start(Job::builder("state").build()).await?.wait().await?;
//! # Ok(()) }
//! ```

mod existing;
mod failed;
mod keys;
mod plan;
mod record;
mod recording;
mod secret_urls;

use std::sync::Arc;

use blobflow_fetch::{
    ColumnTransform, FetchTask, Fetcher, Record, RuleError, SettingError, Transform,
};
use blobflow_lists::ValueSet;
use blobflow_runtime::{BoxError, CancellationToken, Job, JobError, JobHandle};
use blobflow_storage::Folder;
use tokio::task::spawn_blocking;

use self::existing::FolderValues;
use self::failed::FailedRows;
use self::keys::{AddKeys, TakenKeys};
use self::plan::{Plan, Settings};
use self::record::RecordFile;
use self::recording::RecordRules;
use crate::ColumnError;
use crate::jobs::pass;
use crate::router::Router;
use crate::sink::Detail;
use crate::source::{Files, ListError};
use blobflow_shards::sample::naming::SampleSettings;
use blobflow_shards::{ExportError, OutputFormat, ShardSink};

/// The pipeline behind `blobflow download`. The [module's example](self) runs one.
///
/// Each row gives a sample, or is skipped if nothing could be fetched for it. Parquet index files
/// list every row once, with its key and the reason for each failure. The lists are read by the
/// node `input`, fetched by `download` and written by `sink`. [`Files::skip_existing`] looks for its
/// values in the index.
///
/// The folder records its columns, guards and kind of samples. A later download follows that record
/// wherever it sets nothing itself.
#[must_use]
pub struct Download {
    files: Files,
    sink: ShardSink,
    settings: Settings,
    parallelism: usize,
}

impl Download {
    /// Fetches the column `url` of `files`, unless the folder or [`Download::fetch`] names others.
    pub fn new(files: Files, fetcher: Fetcher, mut sink: ShardSink) -> Self {
        sink.settings.layout.lists_every_row = true;
        let mut settings = Settings::default();
        let fetch = &mut settings.fetch;
        (fetch.fetcher, fetch.default_source) = (Some(fetcher), Some("url".into()));
        (fetch.null_on_missing, fetch.null_on_fetch_failure) = (Some(true), Some(true));
        Self { files, sink, settings, parallelism: 1 }
    }

    /// Fetches the URLs in `source` as the BLOB column `target`. Call it once for each column.
    pub fn fetch(mut self, source: impl Into<String>, target: impl Into<String>) -> Self {
        self.settings.fetch.add_column(&source.into(), &target.into(), false);
        self
    }

    /// Adds a column with this fact about each BLOB. The size is always there.
    pub fn detail(mut self, detail: Detail) -> Self {
        self.settings.fetch.details.push(detail);
        self
    }

    /// Fails a body of the BLOB column `target` unless it has the hash in the column `hashes`.
    pub fn verify_hash(mut self, target: impl Into<String>, hashes: impl Into<String>) -> Self {
        self.settings.fetch.hashes.push((target.into(), hashes.into()));
        self
    }

    /// Passes each body of the BLOB column `target` through a transform.
    pub fn transform(mut self, target: impl Into<String>, transform: impl Transform) -> Self {
        self.settings.fetch.transforms.push((target.into(), ColumnTransform::new(transform)));
        self
    }

    /// Makes the transform of a column that is given none from the recipe that the folder records.
    pub fn rebuild_transforms<T: Transform>(
        mut self,
        rebuild: impl Fn(&str) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        self.settings.fetch.rebuild_transforms(rebuild);
        self
    }

    /// Takes keys from this column. By default rows are numbered.
    ///
    /// Lists that can be read twice are refused at the start if a key is repeated, NULL, too long, or
    /// that of another URL's sample in the folder. Any other row whose key has a sample is skipped.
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
        self.sink.settings.retries_failed = retry;
        self
    }

    /// Takes what it leaves open from the folder's record, as its start does. Gives the names of its
    /// BLOB columns, and its format.
    #[doc(hidden)]
    pub async fn inherit(&mut self) -> Result<(Vec<String>, OutputFormat), DownloadError> {
        self.follow_record().await?;
        Ok((
            self.settings.fetch.pairs().map(|it| it.1.to_owned()).collect(),
            self.sink.settings.layout.format,
        ))
    }

    async fn follow_record(&mut self) -> Result<Record, DownloadError> {
        let file = RecordFile::of(&self.sink);
        let mut record =
            spawn_blocking(move || file.read()).await.map_err(|_| JobError::Ended)??;
        // Another process may be about to write its first rows.
        record.has_rows |= self.sink.settings.layout.share.is_some() && !record.options.is_empty();
        record::inherit(&record, &mut self.settings, &mut self.sink);
        self.settings.fetch.settle_columns(&record)?;
        Ok(record)
    }

    /// Reads the lists' columns, adds the pipeline to `job`, and starts it.
    pub async fn start(mut self, job: Job) -> Result<JobHandle, DownloadError> {
        let record = self.follow_record().await?;
        let Self { mut files, mut sink, mut settings, parallelism } = self;
        let options = record::sample_options(&settings, &sink);
        record::check(&record, &options, sink.folder().root())?;
        sink.settings.may_start_over = record::may_start_over(&record, &options);

        let sources: Vec<_> = settings.fetch.pairs().map(|it| it.0.to_owned()).collect();
        files = sources.iter().fold(files, Files::require);
        if let Some((index, count)) =
            sink.settings.layout.share.filter(|_| sink.settings.layout.is_by_host)
        {
            files = files.shard_by_host(index, count, &sources[0]);
        }
        let SampleSettings { key, caption, .. } = &settings.samples;
        files = key.iter().chain(caption).fold(files, Files::also_select);
        let (key, share) = (settings.samples.key.clone(), sink.settings.layout.share);
        let folder = FolderValues::new(&sink, key.clone());
        let (files, input) =
            pass::with_schema::<DownloadError>(files.existing(folder.clone())).await?;
        if let Some(lists) = files.all_shards().filter(|_| !record.has_verdict()) {
            settings.fetch.first_rows = pass::first_rows(lists).await?;
        }
        let mut plan = Plan::new(&input, settings, record, options)?;
        let stored = folder.clone();
        plan.fetched.judge_by_stored(move || stored.clone().first_rows());
        let plan = Arc::new(plan);
        (sink.settings.samples, sink.settings.keys_may_repeat) =
            (plan.description.clone(), plan.keys_may_repeat);
        sink.settings.needs_index =
            sink.settings.retries_failed || sink.settings.keys_may_repeat || files.skips_existing();

        if let Some((column, lists)) = key.as_ref().zip(files.reread()) {
            let (scratch, stop) = (job.spill_dir()?, CancellationToken::new());
            let _stop_at_drop = stop.clone().drop_guard();
            let memory = plan.fetched.fetcher.memory() / 4;
            let set = || ValueSet::new(memory, scratch.path().into(), stop.clone());
            let taken = TakenKeys::new(&sources[0], set());
            let taken = spawn_blocking(move || folder.taken_keys(taken)).await;
            let taken = taken.map_err(|_| JobError::Ended)?.map_err(DownloadError::Index)?;
            let mut keys = AddKeys::checking(column, set(), taken);
            // A list's copy repeats no key, since the download skips it.
            let log = scratch.path().join("log");
            std::fs::create_dir(&log).map_err(ExportError::output(&log))?;
            let lists = lists.dataset(Folder::local(log)).skip_taken(true);
            pass::read_in(&scratch, lists, move |rows| keys.with_keys(rows).map(drop)).await?;
        }
        let failed = FailedRows::new(&sink, plan.clone(), files.reread());
        let recording = RecordRules::new(plan.clone(), RecordFile::of(&sink));
        job.source("input", files.dataset(log_folder(&sink)).skip_taken(true))
            .apply("keys", move || AddKeys::new(key.as_deref(), share))
            .union(job.source("failed", failed))
            .apply("record", move || recording.clone())
            .route("spread", Router::spread_rows(), parallelism)
            .apply("download", move || {
                let plan = plan.clone();
                FetchTask::new(false, move |_| Ok(plan.clone()))
            })
            .sink("sink", sink);
        Ok(job.start().await?)
    }
}

/// Where the folder records its lists. All processes use the first one's tag, by which a process
/// that starts late knows it for a sibling's.
fn log_folder(sink: &ShardSink) -> Folder {
    let mut first = sink.settings.layout.clone();
    first.share = first.share.map(|(_, count)| (0, count));
    sink.folder().subfolder(&format!(".blobflow-{}lists", first.tag()))
}

/// Why a [`Download`] did not start.
#[derive(thiserror::Error)]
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
    /// A guard that the folder records cannot be used.
    #[error(transparent)]
    Setting(#[from] SettingError),
    /// The folder's index files cannot be read.
    #[error("cannot read the index of the folder: {0}")]
    Index(BoxError),
    /// The job's state or settings cannot be used.
    #[error(transparent)]
    Job(#[from] JobError),
}

blobflow_runtime::debug_as_display!(DownloadError);

impl From<RuleError> for DownloadError {
    fn from(error: RuleError) -> Self {
        match error {
            RuleError::Column(error) => error.into(),
            RuleError::Setting(error) => error.into(),
        }
    }
}
