//! The sink that publishes samples as whole shards, through a two-phase commit.

mod companions;
pub(crate) mod files;
pub(crate) mod leftovers;
mod publish;
pub(crate) mod settings;
mod unique;
mod writer;

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blobflow_blob::takedown::{TakedownRecord, Takedowns};
use blobflow_runtime::{Recovery, Saved, Sink, Snapshot, TaskContext, TaskError, async_trait};
use blobflow_storage::{Folder, Storage, StorageError};
use futures::{StreamExt, TryStreamExt, stream};

use crate::error::{ExportError, until_settled};
use crate::format::draft::{Kind, Shard, ShardDraft, Stored, WriterState};
use crate::format::layout::{OutputFormat, RULES};
use crate::format::metadata;
use crate::setting::SHARD_BY_HOST;
use crate::sink::leftovers::Leftovers;
use crate::sink::publish::{Publisher, Slot, taken};
use crate::sink::settings::ShardSettings;
use crate::sink::unique::UsedKeys;
use crate::sink::writer::ShardWriter;
use crate::takedowns;

/// How many shards one commit publishes at a time.
const PUBLISHED_AT_ONCE: usize = 4;

/// Writes each [`Sample`](crate::Sample) exactly once, to a local folder or a bucket.
///
/// A shard gets its name only when it is whole, and only an erasure replaces it. Formats other than
/// WebDataset need samples that an `Export` or a `Download` made from rows.
///
/// It keeps the counters `written.rows`, and under `committed.` the counters `rows`, `samples`,
/// `skipped`, `bytes`, `shards` and `null.REASON`.
///
/// ```
/// use blobflow::export::{OutputFormat, ShardSink};
/// use blobflow::storage::Storage;
///
/// let storage = Storage::default().option("endpoint", "http://127.0.0.1:9000");
/// let sink = ShardSink::with_storage("s3://lake/shards", &storage)?.format(OutputFormat::Parquet);
/// # Ok::<(), blobflow::storage::StorageError>(())
/// ```
#[must_use]
pub struct ShardSink {
    folder: Folder,
    #[doc(hidden)]
    pub settings: ShardSettings,
    used_keys: Option<UsedKeys>,
    /// The table that the samples come from, and its takedowns as they were last read.
    origin: Option<Box<dyn TakedownRecord>>,
    origins_takedowns: Takedowns,
    /// The folder's own, and the sum of both.
    own_takedowns: Arc<Takedowns>,
    takedowns: Arc<Takedowns>,
    /// The number of the next shard.
    next: u64,
    /// The stems of a download's index files that belong to no shard.
    index_only: BTreeSet<String>,
    context: Option<TaskContext>,
    /// `next` as the last checkpoint saved it, before its commit. The first writer recomputes
    /// `next` from it.
    next_at_checkpoint: Option<u64>,
    leftovers: Leftovers,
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
            settings: ShardSettings::default(),
            used_keys: None,
            origin: None,
            origins_takedowns: Takedowns::default(),
            own_takedowns: Arc::default(),
            takedowns: Arc::default(),
            next: 0,
            context: None,
            next_at_checkpoint: None,
            index_only: BTreeSet::new(),
            leftovers: Leftovers::default(),
        }
    }

    /// How the samples are stored. The default is WebDataset.
    pub fn format(mut self, format: OutputFormat) -> Self {
        (self.settings.layout.format, self.settings.has_format) = (format, true);
        self
    }

    /// Ends a shard at this many samples. The default is 10,000.
    pub fn shard_samples(mut self, samples: u64) -> Self {
        self.settings.most_samples = Some(samples);
        self
    }

    /// Ends a shard with the sample that takes it to this size. The default is 1 GiB.
    pub fn shard_size(mut self, bytes: u64) -> Self {
        self.settings.most_bytes = Some(bytes);
        self
    }

    /// For the samples of an `Export` of `table`: leaves out those whose rows have
    /// been erased by the time that their shard is published. The table notes the folder, and an
    /// erasure in it lists that.
    pub fn takedowns_of(mut self, table: impl TakedownRecord) -> Self {
        self.origin = Some(Box::new(table));
        self
    }

    /// Shares the folder with other processes, as number `index` (from 0) of `count`. Shards are
    /// then named like `shard-3of16-000000.tar`.
    pub fn shard(mut self, index: usize, count: usize) -> Self {
        self.settings.layout.share = (count > 1).then_some((index, count));
        self
    }

    /// Like [`ShardSink::shard`], for processes that split the rows by host. Shards are then named
    /// like `shard-3of16h-000000.tar`.
    pub fn shard_by_host(mut self, index: usize, count: usize) -> Self {
        self.settings.layout.is_by_host = true;
        self.shard(index, count)
    }

    /// Refuses a folder that holds anything but the files of the processes that share it. Call it
    /// before a new job starts.
    pub async fn expect_empty(&self) -> Result<(), ExportError> {
        let (folder, shown) = (self.folder.clone(), self.folder.root().display());
        let listed = tokio::task::spawn_blocking(move || folder.list("")).await;
        let names =
            listed.map_err(|error| ExportError::output(self.folder.root())(error.into()))??;
        let or = match self.settings.layout.share {
            Some(_) => format!(", or give all processes the same count and {SHARD_BY_HOST}"),
            None => String::new(),
        };
        match names.iter().find(|name| !self.settings.layout.tolerates(name)) {
            Some(name) => Err(ExportError::Refused(format!(
                "{shown} is not empty, and `{name}` in it is not from this job; use a new \
                 folder{or}"
            ))),
            None => Ok(()),
        }
    }

    /// The folder, with a prefix for drafts that no other process uses.
    #[doc(hidden)]
    pub fn folder(&self) -> Folder {
        self.folder.with_draft_prefix(format!(".blobflow-{}draft-", self.settings.layout.tag()))
    }

    fn description(&self) -> String {
        let ShardSettings { layout, samples, .. } = &self.settings;
        format!("{:?} {}{samples}", layout.format(), layout.tag())
    }

    /// Where the `nth` of the things that were sealed for `epoch` goes.
    fn place(&mut self, kind: Kind, epoch: u64, nth: usize) -> Option<Slot> {
        match kind {
            Kind::Samples => {
                self.next += 1;
                Some(Slot::Shard(self.next - 1))
            }
            Kind::IndexOnly => {
                let stem = self.settings.layout.stem_without_shard(epoch, nth);
                self.index_only.extend(self.settings.layout.lists_every_row.then(|| stem.clone()));
                Some(Slot::IndexOnly(stem))
            }
            Kind::EndOfInput => None,
        }
    }

    async fn update_takedowns(&mut self, context: &TaskContext) -> Result<(), TaskError> {
        let (folder, known) = (self.folder.until(context.token()), self.own_takedowns.clone());
        let own = context.blocking(move || takedowns::newer(&folder, &known)).await??;
        let origins = match &self.origin {
            Some(table) => table.newer_than(&self.origins_takedowns).await?,
            None => None,
        };
        if own.is_some() || origins.is_some() {
            own.into_iter().for_each(|own| self.own_takedowns = own.into());
            origins.into_iter().for_each(|origins| self.origins_takedowns = origins);
            self.takedowns =
                self.origins_takedowns.clone().and_values_of(&self.own_takedowns).into();
        }
        Ok(())
    }

    /// Compares the folder with the checkpoint, whose unfinished shards are `open`.
    async fn survey(&mut self, open: Vec<ShardDraft>, task: &TaskContext) -> Result<(), TaskError> {
        let (folder, layout) = (self.folder().until(task.token()), self.settings.layout.clone());
        let (next, keys_may_repeat, context) =
            (self.next, self.settings.keys_may_repeat, task.clone());
        // The writers replace the rows of a shard whose skipped rows they release.
        let keeps_rows = |it: &&ShardDraft| !self.settings.retries_failed || it.totals.skipped == 0;
        let files =
            open.iter().map(|it| &it.tar).chain(open.iter().filter(keeps_rows).map(|it| &it.rows));
        let needed: HashSet<_> = files.flat_map(|it| it.names().map(str::to_owned)).collect();
        let stems = (0..next).map(|number| layout.stem(number)).chain(self.index_only.clone());
        let mut indexes: Vec<_> = stems.filter(|_| layout.lists_every_row).collect();
        let look = move || {
            // The state is lost or older than the folder, and would repeat samples.
            if folder.has(&layout.last_file(next)).map_err(ExportError::from)? {
                return Err(taken(&folder, &layout.last_file(next)).into());
            }
            open.iter().try_for_each(|draft| draft.verify(&folder))?;
            let mut names = folder.prepare().map_err(ExportError::from)?;
            let shards = (0..next).map(|number| layout.shard(number));
            let shards: Vec<_> =
                shards.filter(|it| it != "." && names.binary_search(it).is_err()).collect();
            if !indexes.is_empty() {
                let found = folder.list(layout.index_folder()).map_err(ExportError::from)?;
                indexes.retain(|stem| found.binary_search(&format!("{stem}.parquet")).is_err());
            }
            names.retain(|name| folder.is_draft(name) && !needed.contains(name));
            let keys = keys_may_repeat.then(|| UsedKeys::load(&folder, &layout, &open, &context));
            Ok::<_, TaskError>((names, keys.transpose()?, shards, indexes))
        };
        let (mut gone, indexes);
        (self.leftovers.names, self.used_keys, gone, indexes) = task.blocking(look).await??;
        if !gone.is_empty() {
            self.update_takedowns(task).await?;
        }
        // A shard whose rows were all erased is never written.
        let may_be_erased = !gone.is_empty() && !self.takedowns.files().is_empty();
        let unless = if may_be_erased { ", unless all its rows were erased" } else { "" };
        let mut indexes = indexes.iter().map(|stem| self.settings.layout.index(stem));
        if self.settings.needs_index
            && let Some(name) = indexes.next()
        {
            let (path, problem) = (self.folder.root().join(name), "is gone");
            return Err(ExportError::Damaged { path, problem }.into());
        }
        // Finished shards may have been moved away on purpose, and nothing here rests on them.
        gone.extend(indexes);
        if let Some(first) = gone.first() {
            let (path, others) = (self.folder.root().join(first), gone.len() - 1);
            let others = if others > 0 { format!(", like {others} more,") } else { String::new() };
            tracing::warn!("{}{others} is gone{unless}, and is not written again", path.display());
        }
        Ok(())
    }
}

#[async_trait]
impl Sink for ShardSink {
    type Writer = ShardWriter;

    async fn open(&mut self, recovery: &Recovery) -> Result<(), TaskError> {
        // A summary shows samples, also if the run commits none.
        recovery.context().counter("committed.samples");
        let (stored, folder) = (recovery.saved().all()?.pop(), self.folder.clone());
        // A download records its rules before its first checkpoint.
        if self.settings.layout.lists_every_row && matches!(stored, Some(Stored::V3 { .. })) {
            let has_rules = recovery.context().blocking(move || folder.has(RULES)).await?;
            if !has_rules.map_err(ExportError::from)? {
                return Err(ExportError::Refused(format!(
                    "{} is gone; restore it, or put `{{}}` in it and give all the folder's settings again",
                    self.folder.root().join(RULES).display()
                ))
                .into());
            }
        }
        (self.next, self.index_only) = match stored {
            Some(Stored::V2 { settings, .. } | Stored::V3 { settings, .. })
                if settings != self.description() && !self.settings.may_start_over =>
            {
                return Err(ExportError::Refused(format!(
                    "{} began with another format or other columns ({settings}), and this run has \
                     ({}); repeat the first settings, or use a new folder",
                    self.folder.root().display(),
                    self.description(),
                ))
                .into());
            }
            Some(Stored::V1 { next } | Stored::V2 { next, .. }) => (next, BTreeSet::new()),
            Some(Stored::V3 { next, index_only, .. }) => (next, index_only),
            None => Default::default(),
        };
        if let Some(table) = &self.origin {
            let root = self.folder.root();
            let place = if self.folder.is_remote() { None } else { std::path::absolute(root).ok() };
            table.note_export(&place.as_deref().unwrap_or(root).to_string_lossy()).await;
        }
        self.context = Some(recovery.context().clone());
        self.next_at_checkpoint = Some(self.next);
        self.leftovers = Leftovers { epoch: recovery.epoch(), ..Leftovers::default() };
        Ok(())
    }

    async fn writer(
        &mut self,
        context: &TaskContext,
        saved: &Saved,
    ) -> Result<ShardWriter, TaskError> {
        let folder = self.folder().until(context.token());
        // The first writer opens after the recovery commit, and before any new draft exists.
        if let Some(next) = self.next_at_checkpoint.take() {
            let (open, sealed) = WriterState::merge(saved.all()?);
            self.next = next;
            for (nth, kind) in sealed.into_iter().enumerate() {
                self.place(kind, self.leftovers.epoch, nth);
            }
            self.survey(open, context).await?;
        }
        let (mine, _) = WriterState::merge(saved.share()?);
        ShardWriter::open(&folder, &self.settings, self.used_keys.clone(), mine, context).await
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        let (settings, index_only) = (self.description(), self.index_only.clone());
        Ok(snapshot.put(&Stored::V3 { next: self.next, settings, index_only })?)
    }

    async fn commit(&mut self, epoch: u64, sealed: Vec<Shard>) -> Result<(), TaskError> {
        let Some(context) = self.context.clone() else { return Ok(()) };
        let (folder, layout) = (self.folder().until(context.token()), self.settings.layout.clone());
        if !sealed.is_empty() {
            self.update_takedowns(&context).await?;
        }
        let (takedowns, is_recovery) = (self.takedowns.clone(), epoch == self.leftovers.epoch);
        let publisher =
            Publisher { folder, layout, takedowns, context: context.clone(), is_recovery };
        let (mut drafts, mut has_ended) = (Vec::new(), false);
        for (nth, draft) in sealed.into_iter().map(Shard::into_draft).enumerate() {
            has_ended |= draft.is_none();
            drafts.extend(draft.and_then(|it| Some((self.place(it.kind(), epoch, nth)?, it))));
        }
        let has_published = !drafts.is_empty();
        // A local rename is quick, and one at a time keeps the shards' numbers free of gaps.
        let is_rename =
            self.settings.layout.format == OutputFormat::WebDataset && !self.folder.is_remote();
        let at_once = if is_rename { 1 } else { PUBLISHED_AT_ONCE };
        let publish = |(slot, draft)| {
            let (publisher, context) = (publisher.clone(), context.clone());
            async move { context.blocking(move || publisher.publish(slot, &draft)).await? }
        };
        stream::iter(drafts).map(Ok).try_for_each_concurrent(at_once, publish).await?;
        let Publisher { folder, layout, .. } = publisher;
        if has_ended && layout.format() == OutputFormat::Files {
            let (folder, layout, shards) = (folder.clone(), layout.clone(), self.next);
            let join = move || until_settled(|| Ok(metadata::join(&folder, &layout, shards)?));
            context.blocking(join).await??;
        }
        if layout.format == OutputFormat::WebDataset && self.next > 0 {
            if layout.lists_every_row && has_published {
                let folder = folder.clone();
                context.blocking(move || companions::write_card(&folder)).await??;
            }
            if has_ended {
                companions::write_sizes(&folder, &layout, &context).await?;
            }
        }
        self.leftovers.remove_after_commit(epoch, folder, &context).await
    }
}

/// A [`ShardSink`] as it starts out: for WebDataset shards, `shard-000000.tar` and so on.
pub type TarSink = ShardSink;
