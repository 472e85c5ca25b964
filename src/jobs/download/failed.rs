//! The source of rows that an earlier run skipped for a dead link.
//!
//! It reads them from the index files, one file at a time. They then take the same way as new rows,
//! into new shards and new index files. Once a checkpoint holds a file's failed rows, that file is
//! rewritten without them, so that every row stays listed once. A file that has no rows left stays,
//! or a run that was taken over could publish it again.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, BooleanArray, RecordBatch, new_null_array};
use arrow_select::filter::filter_record_batch;
use blobflow_blob::ErrorLine;
use blobflow_columns::batch::cast_strictly;
use blobflow_columns::column;
use blobflow_columns::secrets::{is_masked, map_texts};
use blobflow_fetch::{FetchedColumn, Reason, attachment};
use blobflow_lists::Files;
use blobflow_runtime::{Source, TaskContext, TaskError, async_trait};
use blobflow_shards::error::until_settled;
use blobflow_shards::format::layout::Layout;
use blobflow_shards::index::{self, ParquetFile};
use blobflow_shards::{ExportError, ShardSink};
use blobflow_storage::Folder;
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_blocking};
use xxhash_rust::xxh3::xxh3_128;

use super::plan::DownloadPlan;
use super::secret_urls;

#[derive(Serialize, Deserialize)]
pub(super) enum Position {
    V1(Round),
    V2(Round, Spared),
}

/// For each BLOB column, the reasons that a run does not retry. They depend on its guards.
type Spared = Vec<Vec<String>>;

/// One pass over the index files that existed when it began.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Round {
    /// The files whose failed rows have been emitted, and may still be in them.
    emitted: Vec<String>,
    /// The files still to be read, the next one last.
    unread: Vec<String>,
}

/// For the hash of each key that has no sample, the hash of the last index file in which it failed.
type LastFailures = HashMap<u128, u128>;

/// Gives the files that a round has to read, and what it needs for that.
type Start = BoxFuture<'static, Result<(Vec<String>, Indexes), TaskError>>;

pub(super) struct FailedRows {
    indexes: Indexes,
    /// They have the passwords and signatures that the index masks.
    lists: Option<Files>,
    /// Whether to begin a round if none is under way.
    is_asked: bool,
    round: Round,
    first_commit: Option<oneshot::Sender<()>>,
    /// These two are kept here so that dropping the future of `next` loses nothing.
    start: Option<Start>,
    reading: Option<JoinHandle<Result<Vec<RecordBatch>, TaskError>>>,
    context: Option<TaskContext>,
}

impl FailedRows {
    pub(super) fn new(sink: &ShardSink, plan: Arc<DownloadPlan>, lists: Option<Files>) -> Self {
        let (folder, layout, is_asked) =
            (sink.folder(), sink.settings.layout.clone(), sink.settings.retries_failed);
        let (secret_urls, last_failures) = Default::default();
        let spared = |column: &FetchedColumn| {
            let codes = Reason::ALL.iter().map(|reason| reason.as_str().to_owned());
            codes.filter(|code| !column.may_retry(Some(code))).collect()
        };
        let spared = plan.fetched.columns.iter().map(spared).collect();
        let indexes = Indexes { folder, layout, plan, spared, secret_urls, last_failures };
        let (round, first_commit, start, reading, context) = Default::default();
        Self { indexes, lists, is_asked, round, first_commit, start, reading, context }
    }

    /// Takes out of the index the rows that were emitted up to this position, and no others. It does
    /// not use the task's context, because the last call comes after the task has ended.
    async fn forget(&mut self, at: Position) -> Result<(), TaskError> {
        let (names, spared) = match at {
            Position::V1(round) => (round.emitted, self.indexes.spared.clone()),
            Position::V2(round, spared) => (round.emitted, spared),
        };
        let (indexes, context) = (Indexes { spared, ..self.indexes.clone() }, self.context.clone());
        let remove = move || {
            for name in &names {
                context.iter().try_for_each(|it| it.fail_point("download.rewrite_index"))?;
                until_settled(|| indexes.remove_failed(name))?;
            }
            Ok::<_, TaskError>(names)
        };
        let done = spawn_blocking(remove).await??;
        self.round.emitted.retain(|name| !done.contains(name));
        Ok(())
    }
}

#[async_trait]
impl Source for FailedRows {
    type Item = RecordBatch;
    type Position = Position;

    async fn open(&mut self, context: &TaskContext, at: Option<Position>) -> Result<(), TaskError> {
        let at = at.unwrap_or(Position::V1(Round::default()));
        let (Position::V1(round) | Position::V2(round, _)) = &at;
        self.round = round.clone();
        (self.reading, self.context) = (None, Some(context.clone()));
        self.forget(at).await?;
        let (mut unread, indexes) = (self.round.unread.clone(), self.indexes.clone());
        let (is_new, (commit, committed)) =
            (self.is_asked && unread.is_empty(), oneshot::channel());
        if is_new {
            unread = indexes.with(context, Indexes::list).await?;
            context.request_checkpoint();
        }
        let lists = self.lists.as_ref().and_then(Files::reread).map(Files::unchosen);
        let context = context.clone();
        let start = async move {
            if is_new {
                // The first commit lists the skipped rows of the shards that were unfinished.
                committed.await?;
                let earlier: HashSet<_> = unread.into_iter().collect();
                unread = indexes.with(&context, Indexes::list).await?;
                unread.retain(|name| earlier.contains(name) || name.contains("skipped-"));
            }
            indexes.for_round(unread, lists, &context).await
        };
        (self.first_commit, self.start) = (Some(commit), Some(start.boxed()));
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<RecordBatch>>, TaskError> {
        if let Some(start) = &mut self.start {
            (self.round.unread, self.indexes) = start.await?;
            self.start = None;
        }
        let Some(name) = self.round.unread.last().cloned() else { return Ok(None) };
        let (indexes, file) = (self.indexes.clone(), name.clone());
        let read = || spawn_blocking(move || indexes.failed_rows(&file));
        let mut rows = self.reading.get_or_insert_with(read).await??;
        self.reading = None;
        self.round.unread.pop();
        self.round.emitted.extend((!rows.is_empty()).then_some(name));
        rows.retain(|rows| rows.num_rows() > 0);
        Ok(Some(rows))
    }

    fn resumes_when_dropped(&self) -> bool {
        true
    }

    fn position(&self) -> Position {
        Position::V2(self.round.clone(), self.indexes.spared.clone())
    }

    async fn committed(&mut self, at: Position) -> Result<(), TaskError> {
        self.first_commit.take().map(|waiting| waiting.send(()));
        self.forget(at).await
    }
}

/// This process's index files. All methods block, unless they are `async`.
#[derive(Clone)]
struct Indexes {
    folder: Folder,
    layout: Layout,
    plan: Arc<DownloadPlan>,
    spared: Spared,
    /// By their masked forms.
    secret_urls: Arc<HashMap<String, String>>,
    last_failures: Option<Arc<LastFailures>>,
}

impl Indexes {
    async fn with<T: Send + 'static>(
        &self,
        context: &TaskContext,
        work: impl FnOnce(&Self) -> Result<T, TaskError> + Send + 'static,
    ) -> Result<T, TaskError> {
        let this = Self { folder: self.folder.until(context.token()), ..self.clone() };
        context.blocking(move || work(&this)).await?
    }

    /// Reads the `unread` files through, so that a damaged one fails the round before it begins.
    async fn for_round(
        mut self,
        unread: Vec<String>,
        lists: Option<Files>,
        context: &TaskContext,
    ) -> Result<(Vec<String>, Self), TaskError> {
        let look = move |it: &Self| {
            let needs_last = it.plan.keys_may_repeat && !unread.is_empty();
            let last = needs_last.then(|| it.last_failures(&unread)).transpose()?;
            Ok((it.masked_urls(&unread)?, last, unread))
        };
        let (masked, last, unread) = self.with(context, look).await?;
        self.secret_urls = secret_urls::unmask(lists, self.plan.clone(), masked).await?.into();
        Ok((unread, Self { last_failures: last.map(Arc::new), ..self }))
    }

    /// Their names, the first one last.
    fn list(&self) -> Result<Vec<String>, TaskError> {
        let names = self.folder.list(self.layout.index_folder()).map_err(ExportError::from)?;
        let own = names.into_iter().rev().filter(|name| self.layout.is_own_index(name));
        Ok(own.map(|name| self.layout.in_index_folder(&name)).collect())
    }

    /// The file's rows, with a mask of those to fetch again.
    fn read(&self, name: &str) -> Result<Vec<(RecordBatch, BooleanArray)>, TaskError> {
        let all = index::read_file(&self.folder, name).map_err(TaskError::failed)?;
        all.into_iter().map(|rows| Ok((rows.clone(), self.is_worth_retrying(&rows)?))).collect()
    }

    /// A row that has a sample is left alone, even if some of its elements failed.
    fn is_worth_retrying(&self, rows: &RecordBatch) -> Result<BooleanArray, column::ColumnError> {
        let named = |name: &str| column::find(rows.schema_ref(), name).map(|it| rows.column(it.0));
        let (shards, mut wanted) = (named(index::SHARD)?, vec![false; rows.num_rows()]);
        let columns = self.plan.fetched.columns.iter().zip(&self.spared);
        // Without a URL there is nothing to try.
        for (column, spared) in columns.filter(|it| !attachment::is_column(&it.0.source)) {
            let errors = named(column.error_field().name())?.as_string_opt::<i32>();
            for (row, error) in errors.into_iter().flatten().enumerate() {
                let mut lines = ErrorLine::all_in(error.unwrap_or_default());
                wanted[row] |= shards.is_null(row)
                    && lines.any(|line| spared.iter().all(|it| it != line.code));
            }
        }
        Ok(wanted.into())
    }

    /// The URLs to fetch again that have lost a secret.
    fn masked_urls(&self, unread: &[String]) -> Result<HashSet<String>, TaskError> {
        let masked = RefCell::new(HashSet::new());
        for name in unread {
            for (rows, wanted) in self.read(name)? {
                for urls in self.plan.url_columns(&filter_record_batch(&rows, &wanted)?) {
                    map_texts(urls, &|url| {
                        masked.borrow_mut().extend(is_masked(url).then(|| url.to_owned()));
                        Cow::Borrowed(url)
                    })?;
                }
            }
        }
        Ok(masked.into_inner())
    }

    /// Finds them among the `unread` files. Taking a key's last row, and not its first, gives the
    /// same choice after a resume.
    fn last_failures(&self, unread: &[String]) -> Result<LastFailures, TaskError> {
        let mut last = LastFailures::new();
        for name in unread.iter().rev() {
            for (rows, wanted) in self.read(name)? {
                let keys = key_hashes(&filter_record_batch(&rows, &wanted)?)?;
                last.extend(keys.into_iter().map(|key| (key, xxh3_128(name.as_bytes()))));
            }
        }
        for name in self.list()? {
            for (rows, _) in self.read(&name)? {
                for key in key_hashes(&index::samples_in(&rows)?)? {
                    last.remove(&key);
                }
            }
        }
        Ok(last)
    }

    /// The rows to fetch again, in the working schema. A batch is empty if its failed rows have
    /// all been superseded.
    fn failed_rows(&self, name: &str) -> Result<Vec<RecordBatch>, TaskError> {
        let (mut failed, mut seen) = (Vec::new(), HashSet::new());
        for (rows, wanted) in self.read(name)?.iter().filter(|it| it.1.true_count() > 0) {
            let (mut rows, mut columns) = (filter_record_batch(rows, wanted)?, Vec::new());
            if let Some(last) = &self.last_failures {
                let file = xxh3_128(name.as_bytes());
                let is_last = |key| Some(last.get(&key) == Some(&file) && seen.insert(key));
                let kept: BooleanArray = key_hashes(&rows)?.into_iter().map(is_last).collect();
                rows = filter_record_batch(&rows, &kept)?;
            }
            for field in self.plan.working.fields() {
                if attachment::is_column(field.name()) {
                    columns.push(new_null_array(field.data_type(), rows.num_rows()));
                    continue;
                }
                let values = rows.column(column::find(rows.schema_ref(), field.name())?.0);
                let values = map_texts(values, &|text| {
                    self.secret_urls.get(text).map_or(Cow::Borrowed(text), |url| url.clone().into())
                })?;
                columns.push(cast_strictly(&values, field.data_type())?);
            }
            failed.push(RecordBatch::try_new(self.plan.working.clone(), columns)?);
        }
        Ok(failed)
    }

    /// It is safe to repeat.
    fn remove_failed(&self, name: &str) -> Result<(), TaskError> {
        // Earlier releases removed a file that had no rows left.
        if !self.folder.has(name).map_err(ExportError::from)? {
            return Ok(());
        }
        let unchanged = self.folder.if_unchanged(name).map_err(ExportError::from)?;
        let all = self.read(name)?;
        if all.iter().all(|(_, wanted)| wanted.true_count() == 0) {
            return Ok(());
        }
        let mut file = ParquetFile::new(&unchanged, name);
        file.may_be_empty = true;
        for (rows, wanted) in &all {
            file.write(&filter_record_batch(rows, &BooleanArray::from(!wanted.values()))?)?;
        }
        Ok(file.finish()?)
    }
}

fn key_hashes(rows: &RecordBatch) -> Result<Vec<u128>, column::ColumnError> {
    Ok(index::keys_in(rows)?.map(|key| xxh3_128(key.as_bytes())).collect())
}
