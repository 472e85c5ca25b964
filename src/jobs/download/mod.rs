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
mod folder_types;
mod keys;
mod plan;
mod record;
mod recording;
mod secret_urls;

use std::sync::Arc;

use blobflow_columns::column::is_same;
use blobflow_fetch::{
    ColumnTransform, Detail, FetchSettings, FetchTask, Fetcher, Record, Transform,
};
use blobflow_lists::{Files, ValueSet};
use blobflow_operators::router::Router;
use blobflow_runtime::{CancellationToken, Job, JobError, JobHandle};
use blobflow_shards::sample::naming::SampleSettings;
use blobflow_shards::{ExportError, OutputFormat, ShardSink};
use blobflow_storage::Folder;
use tokio::task::spawn_blocking;

use self::existing::FolderValues;
use self::failed::FailedRows;
use self::keys::{AddKeys, TakenKeys};
use self::plan::DownloadPlan;
use self::record::RecordFile;
use self::recording::RecordRules;
use crate::jobs::error::Error;
pub use crate::jobs::error::Error as DownloadError;
use crate::jobs::pass;
use crate::jobs::recipes::built_in_transform;
use crate::jobs::samples::sample_methods;

/// The pipeline behind `blobflow download`. The [module's example](self) runs one.
///
/// Each row gives a sample, or is skipped if nothing could be fetched for it. Parquet index files
/// list every row once, with its key and the reason for each failure. The lists are read by the
/// node `input`, fetched by `download` and written by `sink`. [`Files::skip_existing`] looks for its
/// values in the index.
///
/// The folder records its columns, guards, takedowns and kind of samples. A later download follows that record
/// wherever it sets nothing itself.
#[must_use]
pub struct Download {
    files: Files,
    sink: ShardSink,
    fetch: FetchSettings,
    samples: SampleSettings,
    parallelism: usize,
}

impl Download {
    /// Fetches the column `url` of `files`, unless the folder or [`Download::fetch`] names others.
    pub fn new(files: Files, fetcher: Fetcher, mut sink: ShardSink) -> Self {
        sink.settings.layout.lists_every_row = true;
        let mut fetch = FetchSettings::default();
        (fetch.fetcher, fetch.default_source) = (Some(fetcher), Some("url".into()));
        (fetch.null_on_missing, fetch.null_on_fetch_failure) = (Some(true), Some(true));
        Self { files, sink, fetch, samples: SampleSettings::default(), parallelism: 1 }
    }

    /// Fetches the URLs in `source` as the BLOB column `target`. Call it once for each column.
    pub fn fetch(mut self, source: impl Into<String>, target: impl Into<String>) -> Self {
        self.fetch.add_column(&source.into(), &target.into(), false);
        self
    }

    /// Adds a column with this fact about each BLOB. The size is always there.
    pub fn detail(mut self, detail: Detail) -> Self {
        self.fetch.details.push(detail);
        self
    }

    /// Fails a body of the BLOB column `target` unless it has the hash in the column `hashes`.
    pub fn verify_hash(mut self, target: impl Into<String>, hashes: impl Into<String>) -> Self {
        self.fetch.hashes.push((target.into(), hashes.into()));
        self
    }

    /// Passes each body of the BLOB column `target` through a transform.
    pub fn transform(mut self, target: impl Into<String>, transform: impl Transform) -> Self {
        self.fetch.transforms.push((target.into(), ColumnTransform::new(transform)));
        self
    }

    /// Takes keys from this column. By default rows are numbered.
    ///
    /// Lists that can be read twice are refused at the start if a key is repeated, NULL, too long, or
    /// that of another URL's sample in the folder. Any other row whose key has a sample is skipped.
    pub fn key(mut self, column: impl Into<String>) -> Self {
        self.samples.key = Some(column.into());
        self
    }

    sample_methods!();

    /// Takes share `index` (from 0) of the lists, as one of `count` processes that write to the
    /// same folder. Their files and their row numbers never collide.
    ///
    /// To split the rows by the host of the first fetched column, use [`ShardSink::shard_by_host`].
    pub fn shard(self, index: usize, count: usize) -> Self {
        Self { files: self.files.shard(index, count), sink: self.sink.shard(index, count), ..self }
    }

    /// How many tasks write. The default is 1, because each task leaves a last shard that is not
    /// full. Fetches and transforms use all cores either way.
    pub fn parallelism(mut self, tasks: usize) -> Self {
        self.parallelism = tasks;
        self
    }

    /// Also fetches again the rows that earlier runs skipped for a dead link. They move from their
    /// index files to those of new shards.
    ///
    /// If several lists had the same key, only its last row is retried, and none once the key has a
    /// sample. Without a key, a link that was dead in two lists is two rows, and both are retried.
    pub fn retry_failed(mut self, retry: bool) -> Self {
        self.sink.settings.retries_failed = retry;
        self
    }

    /// Takes what it leaves open from the folder's record, as its start does. Gives the names of its
    /// BLOB columns, and its format.
    #[doc(hidden)]
    pub async fn inherit(&mut self) -> Result<(Vec<String>, OutputFormat), Error> {
        self.follow_record().await?;
        let blobs = self.fetch.pairs().map(|it| it.1.to_owned()).collect();
        Ok((blobs, self.sink.settings.layout.format))
    }

    async fn follow_record(&mut self) -> Result<Record, Error> {
        let file = RecordFile::of(&self.sink);
        let mut record =
            spawn_blocking(move || file.read()).await.map_err(|_| JobError::Ended)??;
        // Another process may be about to write its first rows.
        record.has_rows |= self.sink.settings.layout.share.is_some() && !record.options.is_empty();
        record::inherit(&record, &mut self.fetch, &mut self.samples, &mut self.sink.settings);
        self.fetch.settle_columns(&record)?;
        Ok(record)
    }

    /// Reads the lists' columns, adds the pipeline to `job`, and starts it.
    pub async fn start(mut self, job: Job) -> Result<JobHandle, Error> {
        self.fetch.rebuild_transforms(built_in_transform);
        let record = self.follow_record().await?;
        let Self { mut files, mut sink, mut fetch, samples, parallelism } = self;
        let options = record::sample_options(&fetch, &samples, &sink.settings);
        record::check(&record, &options, sink.folder().root())?;
        sink.settings.may_start_over = record::may_start_over(&record, &options);

        let (key, share) = (samples.key.clone(), sink.settings.layout.share);
        let sources: Vec<_> = fetch.pairs().map(|it| it.0.to_owned()).collect();
        // The samples' JSON spells a column as the folder's first list did.
        let recorded = |name: &String| record.sources().map(|it| it.1).find(|it| is_same(it, name));
        let spelled = sources.iter().map(|name| recorded(name).unwrap_or(name));
        files = spelled.fold(files, Files::require).keep_spelling(record == Record::default());
        files = files.feeding(&mut fetch, &record, sink.folder().root())?;
        if let Some((index, count)) = share.filter(|_| sink.settings.layout.is_by_host) {
            files = files.shard_by_host(index, count, &sources[0]);
        }
        files = key.iter().chain(&samples.caption).fold(files, Files::also_select);
        let folder = FolderValues::new(&sink, key.clone());
        let (mut files, mut input) = pass::with_schema(files.existing(folder.clone())).await?;
        // Readers take the types of the first shard, so a later value must fit those.
        let first = match record.has_rows {
            true => folder.clone().first_rows().await.map_err(Error::Index)?,
            false => Vec::new(),
        };
        if let Some(stored) = first.first().map(|rows| rows.schema())
            && folder_types::need_fitting(&input, &stored)?
        {
            (files, input) = pass::with_schema(files.typed_like(stored)).await?;
        }
        if let Some(lists) = files.all_shards().filter(|_| !record.has_verdict()) {
            fetch.first_rows = pass::first_rows(lists).await?;
        }
        let mut plan = DownloadPlan::new(&input, fetch, &samples, record, options)?;
        let stored = folder.clone();
        plan.fetched.judge_by_stored(move || stored.clone().first_rows());
        let (plan, file) = (Arc::new(plan), RecordFile::of(&sink));
        let guards = plan.fetched.guards.clone();
        spawn_blocking(move || file.follow_takedowns(&guards)).await??;
        let shards = &mut sink.settings;
        (shards.samples, shards.keys_may_repeat) = (plan.description.clone(), plan.keys_may_repeat);
        shards.needs_index =
            shards.retries_failed || plan.keys_may_repeat || files.skips_existing();

        if let Some((column, lists)) = key.as_ref().zip(files.reread()) {
            let (scratch, stop) = (job.spill_dir()?, CancellationToken::new());
            let _stop_at_drop = stop.clone().drop_guard();
            let memory = plan.fetched.fetcher.memory() / 4;
            let set = || ValueSet::new(memory, scratch.path().into(), stop.clone());
            let taken = TakenKeys::new(&sources[0], set());
            let taken = spawn_blocking(move || folder.taken_keys(taken)).await;
            let taken = taken.map_err(|_| JobError::Ended)?.map_err(Error::Index)?;
            let mut keys = AddKeys::checking(column, set(), taken);
            // A list's copy repeats no key, since the download skips it.
            let log = scratch.path().join("log");
            std::fs::create_dir(&log).map_err(ExportError::output(&log))?;
            let lists = pass::lenient(lists.dataset(Folder::local(log)).skip_taken(true), &scratch);
            pass::read(lists, &scratch, move |rows| keys.with_keys(rows).map(drop)).await?;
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
