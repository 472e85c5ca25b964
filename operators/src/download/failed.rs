//! The source of rows that an earlier run skipped for a dead link.
//!
//! It reads them from the index files, one file at a time. They then take the same way as new rows,
//! into new shards and new index files. Once a checkpoint holds a file's failed rows, that file is
//! rewritten without them, so that every row stays listed once.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, BooleanArray, RecordBatch};
use arrow_select::filter::filter_record_batch;
use blobflow_blob::ErrorLine;
use blobflow_columns::batch::cast_strictly;
use blobflow_columns::column;
use blobflow_columns::secrets::{is_masked, map_texts};
use blobflow_runtime::{JobError, Source, TaskContext, TaskError, async_trait};
use blobflow_storage::Folder;
use serde::{Deserialize, Serialize};
use tokio::task::{JoinHandle, spawn_blocking};
use xxhash_rust::xxh3::xxh3_128;

use super::plan::Plan;
use super::{DownloadError, secret_urls};
use crate::export::index::{self, ParquetFile};
use crate::export::layout::Layout;
use crate::export::{ExportError, ShardSink};
use crate::source::Files;

#[derive(Serialize, Deserialize)]
pub(super) enum Position {
    V1(Round),
}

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

pub(super) struct FailedRows {
    indexes: Indexes,
    /// Whether to begin a round if none is under way. It is cleared once one has begun.
    is_asked: bool,
    last_failures: Option<Arc<LastFailures>>,
    round: Round,
    /// Kept here so that dropping the future of `next` loses nothing.
    reading: Option<JoinHandle<Result<Vec<RecordBatch>, TaskError>>>,
    context: Option<TaskContext>,
}

impl FailedRows {
    pub(super) fn new(sink: &ShardSink, plan: Arc<Plan>, is_asked: bool) -> Self {
        // The sink removes drafts with its own prefix, even while this source is writing one.
        let prefix = format!(".blobflow-{}index-draft-", sink.layout.tag());
        let (folder, layout) = (sink.folder().with_draft_prefix(prefix), sink.layout.clone());
        let indexes = Indexes { folder, layout, plan, secret_urls: Arc::default() };
        let (last_failures, round, reading, context) = Default::default();
        Self { indexes, is_asked, last_failures, round, reading, context }
    }

    /// Finds in `lists` the passwords and signatures that the index masks.
    pub(super) async fn find_secrets(&mut self, lists: Option<Files>) -> Result<(), DownloadError> {
        let (indexes, plan) = (self.indexes.clone(), self.indexes.plan.clone());
        let masked =
            spawn_blocking(move || indexes.masked_urls()).await.map_err(|_| JobError::Ended)?;
        let masked = masked.map_err(|error| match error {
            TaskError::Failed(cause) => DownloadError::Index(cause),
            _ => JobError::Ended.into(),
        })?;
        self.indexes.secret_urls = secret_urls::unmask(lists, plan, masked).await?.into();
        Ok(())
    }

    /// Takes the failed rows out of `names`. It does not use the task's context, because the last
    /// call comes after the task has ended.
    async fn forget(&mut self, names: Vec<String>) -> Result<(), TaskError> {
        let (indexes, context) = (self.indexes.clone(), self.context.clone());
        let remove = move || {
            for name in &names {
                context.iter().try_for_each(|it| it.fail_point("download.rewrite_index"))?;
                indexes.remove_failed(name)?;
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
        self.round = at.map(|Position::V1(round)| round).unwrap_or_default();
        (self.reading, self.context) = (None, Some(context.clone()));
        self.forget(self.round.emitted.clone()).await?;
        if std::mem::take(&mut self.is_asked) && self.round.unread.is_empty() {
            let indexes = self.indexes.clone();
            self.round.unread = context.blocking(move || indexes.list()).await??;
        }
        if self.indexes.plan.keys_may_repeat && !self.round.unread.is_empty() {
            let (indexes, unread) = (self.indexes.clone(), self.round.unread.clone());
            let last = context.blocking(move || indexes.last_failures(&unread)).await??;
            self.last_failures = Some(Arc::new(last));
        }
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<RecordBatch>>, TaskError> {
        let Some(name) = self.round.unread.last().cloned() else { return Ok(None) };
        let (indexes, file, last) =
            (self.indexes.clone(), name.clone(), self.last_failures.clone());
        let read = || spawn_blocking(move || indexes.failed_rows(&file, last.as_deref()));
        let mut rows = self.reading.get_or_insert_with(read).await??;
        self.reading = None;
        self.round.unread.pop();
        self.round.emitted.extend((!rows.is_empty()).then_some(name));
        rows.retain(|rows| rows.num_rows() > 0);
        Ok(Some(rows))
    }

    fn position(&self) -> Position {
        Position::V1(self.round.clone())
    }

    async fn committed(&mut self, Position::V1(round): Position) -> Result<(), TaskError> {
        self.forget(round.emitted).await
    }
}

/// This process's index files. All methods block.
#[derive(Clone)]
struct Indexes {
    folder: Folder,
    layout: Layout,
    plan: Arc<Plan>,
    /// By their masked forms.
    secret_urls: Arc<HashMap<String, String>>,
}

impl Indexes {
    /// Their names, the first one last.
    fn list(&self) -> Result<Vec<String>, ExportError> {
        self.folder.prepare(|_| false)?;
        let names = self.folder.list(self.layout.index_folder())?.into_iter().rev();
        let own = names.filter(|name| self.layout.is_own_index(name));
        Ok(own.map(|name| self.layout.in_index_folder(&name)).collect())
    }

    /// The file's rows, with a mask of those to fetch again. A missing file has none.
    fn read(&self, name: &str) -> Result<Vec<(RecordBatch, BooleanArray)>, TaskError> {
        let all = index::read_file(&self.folder, name).map_err(TaskError::failed)?;
        all.into_iter().map(|rows| Ok((rows.clone(), self.is_worth_retrying(&rows)?))).collect()
    }

    /// A row that has a sample is left alone, even if some of its elements failed.
    fn is_worth_retrying(&self, rows: &RecordBatch) -> Result<BooleanArray, column::ColumnError> {
        let named = |name: &str| column::find(rows.schema_ref(), name).map(|it| rows.column(it.0));
        let (shards, mut wanted) = (named(index::SHARD)?, vec![false; rows.num_rows()]);
        for column in &self.plan.fetched.columns {
            let errors = named(column.error_field().name())?.as_string_opt::<i32>();
            for (row, error) in errors.into_iter().flatten().enumerate() {
                let mut lines = ErrorLine::all_in(error.unwrap_or_default());
                wanted[row] |=
                    shards.is_null(row) && lines.any(|line| column.may_retry(Some(line.code)));
            }
        }
        Ok(wanted.into())
    }

    /// The URLs to fetch again that have lost a secret.
    fn masked_urls(&self) -> Result<HashSet<String>, TaskError> {
        let masked = RefCell::new(HashSet::new());
        for name in self.list()? {
            for (rows, wanted) in self.read(&name)? {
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
                for key in key_hashes(&filter_record_batch(&rows, &index::has_sample(&rows))?)? {
                    last.remove(&key);
                }
            }
        }
        Ok(last)
    }

    /// The rows to fetch again, in the working schema. A batch is empty if its failed rows have
    /// all been superseded.
    fn failed_rows(
        &self,
        name: &str,
        last: Option<&LastFailures>,
    ) -> Result<Vec<RecordBatch>, TaskError> {
        let (mut failed, mut seen) = (Vec::new(), HashSet::new());
        for (rows, wanted) in self.read(name)?.iter().filter(|it| it.1.true_count() > 0) {
            let (mut rows, mut columns) = (filter_record_batch(rows, wanted)?, Vec::new());
            if let Some(last) = last {
                let file = xxh3_128(name.as_bytes());
                let is_last = |key| Some(last.get(&key) == Some(&file) && seen.insert(key));
                let kept: BooleanArray = key_hashes(&rows)?.into_iter().map(is_last).collect();
                rows = filter_record_batch(&rows, &kept)?;
            }
            for field in self.plan.working.fields() {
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
        let all = self.read(name)?;
        if all.iter().all(|(_, wanted)| wanted.true_count() == 0) {
            return Ok(());
        }
        let mut file = ParquetFile::new(&self.folder, name);
        for (rows, wanted) in &all {
            file.write(&filter_record_batch(rows, &BooleanArray::from(!wanted.values()))?)?;
        }
        if !file.finish()? {
            self.folder.remove(name).map_err(ExportError::from)?;
        }
        Ok(())
    }
}

fn key_hashes(rows: &RecordBatch) -> Result<Vec<u128>, column::ColumnError> {
    let keys = rows.column(column::find(rows.schema_ref(), index::KEY)?.0).as_string_opt::<i32>();
    Ok(keys.into_iter().flatten().map(|key| xxh3_128(key.unwrap_or_default().as_bytes())).collect())
}
