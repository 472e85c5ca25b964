//! The sink that publishes samples as whole shards, through a two-phase commit.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use blobflow_blob::Takedowns;
use blobflow_runtime::{Recovery, Saved, Sink, Snapshot, TaskContext, TaskError, async_trait};
use blobflow_storage::{Folder, Storage, StorageError};
use blobflow_table::Table;
use futures::{StreamExt, TryStreamExt, stream};

use super::ExportError;
use super::layout::{Layout, OutputFormat};
use super::publish::{Publisher, Slot, taken};
use super::state::{Progress, Shard, Stored};
use super::unique::UsedKeys;
use super::writer::{Limits, TarWriter};

/// How many shards one commit publishes at a time.
const PUBLISHED_AT_ONCE: usize = 4;

/// Writes each [`Sample`](super::Sample) exactly once, to a local folder or a bucket.
///
/// A shard gets its name only when it is whole, and is never replaced. Formats other than
/// WebDataset need samples that an [`Export`](super::Export) or a
/// [`Download`](crate::download::Download) made from rows.
///
/// It keeps the counters `written.rows`, and under `committed.` the counters `rows`, `samples`,
/// `skipped`, `bytes`, `shards` and `null.REASON`.
///
/// ```
/// use blobflow_operators::export::{OutputFormat, ShardSink};
/// use blobflow_operators::storage::Storage;
///
/// let storage = Storage::default().option("endpoint", "http://127.0.0.1:9000");
/// let sink = ShardSink::with_storage("s3://lake/shards", &storage)?.format(OutputFormat::Parquet);
/// # Ok::<(), blobflow_operators::storage::StorageError>(())
/// ```
#[must_use]
pub struct ShardSink {
    folder: Folder,
    pub(crate) layout: Layout,
    pub(crate) has_format: bool,
    pub(crate) most_samples: Option<u64>,
    pub(crate) most_bytes: Option<u64>,
    /// Whether rows may have the same key. Only the first then gets a sample.
    pub(crate) keys_may_repeat: bool,
    used_keys: Option<UsedKeys>,
    /// Whether a resume may have other settings, because nothing has been written.
    pub(crate) may_start_over: bool,
    /// What else shapes the samples, as text. A resume with other settings is refused.
    pub(crate) sample_settings: String,
    /// The table that the samples come from, and its takedowns as they were last read.
    origin: Option<Table>,
    takedowns: Arc<Takedowns>,
    /// The number of the next shard.
    next: u64,
    context: Option<TaskContext>,
    /// `next` as the last checkpoint saved it, before its commit. The first writer recomputes
    /// `next` from it.
    next_at_checkpoint: Option<u64>,
}

impl ShardSink {
    /// Writes into a local folder, which is made if it is missing.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self::of(Folder::local(folder))
    }

    /// Writes to `location`, which is a local folder or a URL such as `s3://bucket/folder`.
    pub fn with_storage(
        location: impl AsRef<Path>,
        storage: &Storage,
    ) -> Result<Self, StorageError> {
        storage.folder(location).map(Self::of)
    }

    fn of(folder: Folder) -> Self {
        Self {
            folder,
            layout: Layout::default(),
            has_format: false,
            most_samples: None,
            most_bytes: None,
            keys_may_repeat: false,
            used_keys: None,
            may_start_over: false,
            sample_settings: String::new(),
            origin: None,
            takedowns: Arc::default(),
            next: 0,
            context: None,
            next_at_checkpoint: None,
        }
    }

    /// How the samples are stored. The default is WebDataset.
    pub fn format(mut self, format: OutputFormat) -> Self {
        (self.layout.format, self.has_format) = (format, true);
        self
    }

    /// Ends a shard at this many samples. The default is 10,000.
    pub fn shard_samples(mut self, samples: u64) -> Self {
        self.most_samples = Some(samples);
        self
    }

    /// Ends a shard with the sample that takes it to this size. The default is 1 GiB.
    pub fn shard_size(mut self, bytes: u64) -> Self {
        self.most_bytes = Some(bytes);
        self
    }

    /// For the samples of an [`Export`](super::Export) of `table`: leaves out those whose rows have
    /// been erased by the time that their shard is published.
    pub fn takedowns_of(mut self, table: Table) -> Self {
        self.origin = Some(table);
        self
    }

    /// Shares the folder with other processes, as number `index` (from 0) of `count`. Shards are
    /// then named like `shard-3of16-000000.tar`.
    pub fn shard(mut self, index: usize, count: usize) -> Self {
        self.layout.share = (count > 1).then_some((index, count));
        self
    }

    /// Like [`ShardSink::shard`], for processes that split the rows by host. Shards are then named
    /// like `shard-3of16h-000000.tar`.
    pub fn shard_by_host(mut self, index: usize, count: usize) -> Self {
        self.layout.is_by_host = true;
        self.shard(index, count)
    }

    /// Refuses a folder that holds anything but the files of the processes that share it. Call it
    /// before a new job starts.
    pub async fn expect_empty(&self) -> Result<(), ExportError> {
        let (folder, shown) = (self.folder.clone(), self.folder.root().display());
        let listed = tokio::task::spawn_blocking(move || folder.list("")).await;
        let names =
            listed.map_err(|error| ExportError::output(self.folder.root())(error.into()))??;
        let or = match self.layout.share {
            Some(_) => ", or give all processes the same count and `Download::shard_by_host`",
            None => "",
        };
        match names.iter().find(|name| !self.layout.tolerates(name)) {
            Some(name) => Err(ExportError::Refused(format!(
                "{shown} is not empty, and `{name}` in it is not from this job; use a new \
                 folder{or}"
            ))),
            None => Ok(()),
        }
    }

    /// The folder, with a prefix for drafts that no other process uses.
    pub(crate) fn folder(&self) -> Folder {
        self.folder.with_draft_prefix(format!(".blobflow-{}draft-", self.layout.tag()))
    }

    fn settings(&self) -> String {
        format!("{:?} {}{}", self.layout.format(), self.layout.tag(), self.sample_settings)
    }
}

#[async_trait]
impl Sink for ShardSink {
    type Writer = TarWriter;

    async fn open(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        self.next = match recovery.saved().all()?.pop() {
            Some(Stored::V2 { settings, .. })
                if settings != self.settings() && !self.may_start_over =>
            {
                return Err(ExportError::Refused(format!(
                    "{} began with another format or other columns ({settings}), and this run has \
                     ({}); repeat the first settings, or use a new folder",
                    self.folder.root().display(),
                    self.settings(),
                ))
                .into());
            }
            Some(Stored::V1 { next } | Stored::V2 { next, .. }) => next,
            None => 0,
        };
        self.context = Some(recovery.context().clone());
        self.next_at_checkpoint = Some(self.next);
        Ok(())
    }

    async fn writer(
        &mut self,
        context: &TaskContext,
        saved: &Saved,
    ) -> Result<TarWriter, TaskError> {
        let folder = self.folder().until(context.token());
        // The first writer opens after the recovery commit, and before any new draft exists.
        if let Some(next) = self.next_at_checkpoint.take() {
            let (open, sealed) = Progress::merge(saved.all()?);
            self.next = next + sealed;
            let (folder, next_file) = (folder.clone(), self.layout.last_file(self.next));
            if self.keys_may_repeat {
                let (folder, layout, open, task) =
                    (folder.clone(), self.layout.clone(), open.clone(), context.clone());
                let load = move || UsedKeys::load(&folder, &layout, &open, &task);
                self.used_keys = Some(context.blocking(load).await??);
            }
            let prepare = move || {
                // The state is lost or older than the folder, and would repeat samples.
                if folder.has(&next_file)? {
                    return Err(taken(&folder, &next_file));
                }
                let needed = || open.iter().flat_map(|it| it.tar.names().chain(it.rows.names()));
                Ok(folder.prepare(|name| needed().any(|it| it == name))?)
            };
            context.blocking(prepare).await??;
        }
        let (mine, _) = Progress::merge(saved.share()?);
        let (samples, bytes) =
            (self.most_samples.unwrap_or(10_000), self.most_bytes.unwrap_or(1 << 30));
        let limits = Limits { samples, bytes, used_keys: self.used_keys.clone() };
        TarWriter::open((&folder, &self.layout, limits), mine, context).await
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        Ok(snapshot.put(&Stored::V2 { next: self.next, settings: self.settings() })?)
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<Shard>) -> Result<(), TaskError> {
        let Some(context) = self.context.clone() else { return Ok(()) };
        let (folder, layout) = (self.folder().until(context.token()), self.layout.clone());
        if let Some(table) = self.origin.as_ref().filter(|_| !sealed.is_empty())
            && let Some(newer) = table.newer_takedowns(&self.takedowns).await?
        {
            self.takedowns = Arc::new(newer);
        }
        let takedowns = self.takedowns.clone();
        let publisher = Publisher { folder, layout, takedowns, context: context.clone() };
        let (mut drafts, mut has_ended) = (Vec::new(), false);
        for (nth, draft) in sealed.into_iter().map(Shard::into_draft).enumerate() {
            match draft {
                Some(draft) if draft.totals.samples > 0 => {
                    drafts.push((Slot::Shard(self.next), draft));
                    self.next += 1;
                }
                Some(draft) => drafts.push((Slot::IndexOnly { epoch, nth }, draft)),
                None => has_ended = true,
            }
        }
        // A local rename is quick, and one at a time keeps the shards' numbers free of gaps.
        let is_rename = self.layout.format == OutputFormat::WebDataset && !self.folder.is_remote();
        let at_once = if is_rename { 1 } else { PUBLISHED_AT_ONCE };
        let publish = |(slot, draft)| {
            let (publisher, context) = (publisher.clone(), context.clone());
            async move { context.blocking(move || publisher.publish(slot, &draft)).await? }
        };
        stream::iter(drafts).map(Ok).try_for_each_concurrent(at_once, publish).await?;
        if has_ended && self.layout.format() == OutputFormat::Files {
            let shards = self.next;
            context.blocking(move || publisher.join_metadata(shards)).await??;
        }
        Ok(())
    }
}

/// A [`ShardSink`] for WebDataset shards in a local folder: `shard-000000.tar` and so on.
///
/// The [module's example](super) uses one.
#[must_use]
pub struct TarSink(ShardSink);

impl TarSink {
    /// Writes into `folder`, which is made if it is missing.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self(ShardSink::new(folder))
    }

    /// Ends a shard at this many samples. The default is 10,000.
    pub fn shard_samples(self, samples: u64) -> Self {
        Self(self.0.shard_samples(samples))
    }

    /// Ends a shard with the sample that takes it to this size. The default is 1 GiB.
    pub fn shard_size(self, bytes: u64) -> Self {
        Self(self.0.shard_size(bytes))
    }

    /// See [`ShardSink::takedowns_of`].
    pub fn takedowns_of(self, table: Table) -> Self {
        Self(self.0.takedowns_of(table))
    }
}

#[async_trait]
impl Sink for TarSink {
    type Writer = TarWriter;

    async fn open(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        self.0.open(recovery).await
    }

    async fn writer(&mut self, task: &TaskContext, saved: &Saved) -> Result<TarWriter, TaskError> {
        self.0.writer(task, saved).await
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        self.0.save(snapshot)
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<Shard>) -> Result<(), TaskError> {
        self.0.commit(epoch, sealed).await
    }
}
