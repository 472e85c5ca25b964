//! One task's files, while they are drafts.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use arrow_select::concat::concat_batches;
use blobflow_columns::batch::row_weight;
use blobflow_runtime::{Counter, SinkWriter, Snapshot, TaskContext, TaskError, async_trait};
use blobflow_shards::{ExportError, index};
use blobflow_storage::{Draft, DraftWriter, Folder, Outputs, Unsealed};
use futures::FutureExt;

use super::encode::{Encode, Encoded, expect_columns};
use super::part::{Format, Part};
use crate::rows::with_own_values;

/// Rows for Parquet gather in memory up to about this size, since each write repeats their schema.
const ROW_BUFFER: u64 = 1 << 20;

/// When a file ends.
#[derive(Clone, Copy)]
pub(super) struct Rolling {
    pub bytes: u64,
    pub age: Duration,
}

pub(super) struct PartWriter<T> {
    encode: Encode<T>,
    /// `None` while a blocking call has them.
    parts: Option<Box<Parts>>,
}

impl<T> PartWriter<T> {
    /// The files that the last run left open are `inherited`. They end here, and the next checkpoint
    /// publishes them.
    pub(super) fn new(
        encode: Encode<T>,
        folder: &Folder,
        rolling: Rolling,
        inherited: Vec<Part>,
        context: &TaskContext,
    ) -> Self {
        let parts = Parts {
            folder: folder.until(context.token()),
            outputs: folder.outputs(context),
            rolling,
            context: context.clone(),
            written_rows: context.counter("written.rows"),
            open: None,
            ended: inherited.into_iter().map(|it| Part { is_inherited: true, ..it }).collect(),
            unsealed: Vec::new(),
        };
        Self { encode, parts: Some(parts.into()) }
    }

    async fn on_disk<R: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Parts) -> Result<R, TaskError> + Send + 'static,
    ) -> Result<R, TaskError> {
        let mut parts = self.parts.take().ok_or(TaskError::Cancelled)?;
        let context = parts.context.clone();
        let (result, parts) = context.blocking(move || (work(&mut parts), parts)).await?;
        self.parts = Some(parts);
        result
    }
}

#[async_trait]
impl<T: Send + 'static> SinkWriter for PartWriter<T> {
    type In = T;
    type Sealed = Part;

    async fn write(&mut self, records: Vec<T>) -> Result<(), TaskError> {
        let encode = self.encode.clone();
        self.on_disk(move |parts| parts.append(encode(records)?)).await
    }

    async fn finish(&mut self) -> Result<(), TaskError> {
        self.on_disk(Parts::end).await
    }

    async fn seal(&mut self, unfinished: &mut Snapshot) -> Result<Vec<Part>, TaskError> {
        if unfinished.is_savepoint() {
            self.on_disk(Parts::end).await?;
        }
        let open = self.on_disk(Parts::pause).await?;
        let parts = self.parts.as_mut().ok_or(TaskError::Cancelled)?;
        parts.outputs.make_durable(&mut parts.unsealed).await.map_err(ExportError::from)?;
        open.iter().try_for_each(|part| unfinished.put(part))?;
        parts.unsealed.drain(..).for_each(Unsealed::keep);
        Ok(std::mem::take(&mut parts.ended))
    }
}

/// All methods block.
struct Parts {
    folder: Folder,
    outputs: Arc<Outputs>,
    rolling: Rolling,
    context: TaskContext,
    written_rows: Counter,
    open: Option<OpenPart>,
    ended: Vec<Part>,
    /// The files that were closed since the last checkpoint.
    unsealed: Vec<Unsealed>,
}

impl Parts {
    fn append(&mut self, records: Encoded) -> Result<(), TaskError> {
        match records {
            Encoded::Lines(lines) => self.append_lines(&lines),
            Encoded::Batches(batches) => batches.iter().try_for_each(|it| self.append_rows(it)),
        }
    }

    fn append_lines(&mut self, mut lines: &[u8]) -> Result<(), TaskError> {
        while !lines.is_empty() {
            let last = self.room().min(lines.len() as u64) as usize - 1;
            let end = memchr::memchr(b'\n', &lines[last..]).map_or(lines.len(), |it| last + it + 1);
            let (now, later) = lines.split_at(end);
            self.open(None)?.write(now)?;
            self.count(memchr::memchr_iter(b'\n', now).count() as u64, now.len() as u64)?;
            lines = later;
        }
        Ok(())
    }

    fn append_rows(&mut self, rows: &RecordBatch) -> Result<(), TaskError> {
        if rows.num_rows() == 0 {
            return Ok(());
        }
        if self.open.as_ref().is_none_or(|it| it.schema.as_ref() != Some(rows.schema_ref())) {
            // Only the commit writes Parquet, and no later run could get past a failure there.
            expect_columns(rows)?;
            index::expect_fit_for_parquet(rows)?;
            self.end()?;
        }
        let rows = with_own_values(rows)?;
        let (weight, mut first) = (row_weight(&rows).max(1), 0);
        while first < rows.num_rows() {
            let count = self.room().div_ceil(weight).min((rows.num_rows() - first) as u64);
            let slice = rows.slice(first, count as usize);
            self.open(Some(rows.schema_ref()))?.buffer(slice)?;
            self.count(count, count * weight)?;
            first += count as usize;
        }
        Ok(())
    }

    /// How many bytes the file still takes, which is at least one.
    fn room(&self) -> u64 {
        self.rolling.bytes.saturating_sub(self.open.as_ref().map_or(0, |it| it.bytes)).max(1)
    }

    fn open(&mut self, schema: Option<&SchemaRef>) -> Result<&mut OpenPart, TaskError> {
        if self.context.token().is_cancelled() {
            return Err(TaskError::Cancelled);
        }
        Ok(self.open.get_or_insert_with(|| OpenPart {
            folder: self.folder.clone(),
            file: DraftWriter::new(Draft::default(), &self.folder, &self.outputs),
            schema: schema.cloned(),
            began: self.context.clock().now(),
            rows: 0,
            bytes: 0,
            buffered: Vec::new(),
            buffered_bytes: 0,
        }))
    }

    /// Adds to the open file's totals, and ends it if it is full.
    fn count(&mut self, rows: u64, bytes: u64) -> Result<(), TaskError> {
        self.written_rows.add(rows);
        let Some(open) = &mut self.open else { return Ok(()) };
        (open.rows, open.bytes) = (open.rows + rows, open.bytes + bytes);
        if open.bytes >= self.rolling.bytes { self.end() } else { Ok(()) }
    }

    fn age(&self) -> Duration {
        let age = |open: &OpenPart| self.context.clock().now().duration_since(open.began).ok();
        self.open.as_ref().and_then(age).unwrap_or_default()
    }

    /// Prepares for a checkpoint, and returns the file that stays open. A stopped job may not run
    /// again for long, so it leaves no rows hidden.
    fn pause(&mut self) -> Result<Option<Part>, TaskError> {
        if self.age() >= self.rolling.age || self.context.stopping().now_or_never().is_some() {
            self.end()?;
        }
        self.open.as_mut().map(|open| open.pause(&mut self.unsealed)).transpose()
    }

    fn end(&mut self) -> Result<(), TaskError> {
        let Some(mut open) = self.open.take() else { return Ok(()) };
        self.ended.push(open.pause(&mut self.unsealed)?);
        Ok(())
    }
}

struct OpenPart {
    folder: Folder,
    file: DraftWriter,
    /// Only Parquet has one.
    schema: Option<SchemaRef>,
    began: SystemTime,
    rows: u64,
    bytes: u64,
    buffered: Vec<RecordBatch>,
    buffered_bytes: u64,
}

impl OpenPart {
    fn write(&mut self, bytes: &[u8]) -> Result<(), ExportError> {
        self.file.write_all(bytes).map_err(ExportError::output(self.folder.root()))
    }

    fn buffer(&mut self, rows: RecordBatch) -> Result<(), TaskError> {
        // A slice keeps all of its batch in memory.
        self.buffered_bytes += rows.get_array_memory_size() as u64;
        self.buffered.push(rows);
        if self.buffered_bytes >= ROW_BUFFER { self.write_buffered() } else { Ok(()) }
    }

    fn write_buffered(&mut self) -> Result<(), TaskError> {
        let buffered = std::mem::take(&mut self.buffered);
        self.buffered_bytes = 0;
        let Some(first) = buffered.first() else { return Ok(()) };
        // Joining fails where dictionaries together have more values than their keys can count.
        let joined = concat_batches(first.schema_ref(), &buffered).map(|all| vec![all]);
        joined.unwrap_or(buffered).iter().try_for_each(|it| Ok(self.write(&index::encode(it)?)?))
    }

    /// Closes the draft's file, and adds that to `unsealed`. A later write goes on with the draft.
    fn pause(&mut self, unsealed: &mut Vec<Unsealed>) -> Result<Part, TaskError> {
        self.write_buffered()?;
        let draft = self.file.pause(unsealed).map_err(ExportError::output(self.folder.root()))?;
        let format = if self.schema.is_some() { Format::Parquet } else { Format::JsonLines };
        Ok(Part { draft, format, rows: self.rows, is_inherited: false })
    }
}
