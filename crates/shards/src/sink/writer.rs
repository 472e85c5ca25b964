//! One task's shards, while they are drafts.
//!
//! Whatever the output format, a draft is a tar file of samples and a file of their rows. A
//! checkpoint records how far both have grown and leaves them open, so shard sizes do not depend on
//! when checkpoints come. A full shard is sealed, and the commit publishes it.

use std::io::Write;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_select::concat::concat_batches;
use blobflow_columns::batch::row_weight;
use blobflow_runtime::{Counter, SinkWriter, Snapshot, TaskContext, TaskError, async_trait};
use blobflow_storage::{DraftWriter, Folder, Outputs, Unsealed};

use crate::error::ExportError;
use crate::format::draft::{Kind, Shard, ShardDraft, Totals, WriterState};
use crate::format::layout::OutputFormat;
use crate::format::parquet_shard;
use crate::format::tar_draft::TarDraft;
use crate::index;
use crate::ranges::{self, Ranges};
use crate::sample::Sample;
use crate::sink::settings::ShardSettings;
use crate::sink::unique::UsedKeys;

/// Rows gather in memory up to about this size, so that they are encoded in large batches.
const ROW_BUFFER: u64 = 1 << 20;
/// A shard also ends when its rows reach this size, since a retry holds one index in memory.
const MOST_ROW_BYTES: u64 = 256 << 20;

/// One task of a [`ShardSink`](super::ShardSink). Only the runtime uses it.
pub struct ShardWriter(Option<Box<Shards>>);

impl ShardWriter {
    /// Goes on with `drafts`. There are several if the last run had more tasks.
    pub(crate) async fn open(
        folder: &Folder,
        settings: &ShardSettings,
        used_keys: Option<UsedKeys>,
        drafts: Vec<ShardDraft>,
        context: &TaskContext,
    ) -> Result<Self, TaskError> {
        let mut writer = Self(Some(Box::new(Shards {
            folder: folder.until(context.token()),
            outputs: folder.outputs(context),
            settings: settings.clone(),
            used_keys,
            context: context.clone(),
            written_rows: context.counter("written.rows"),
            written_bytes: context.counter("written.bytes"),
            open: None,
            full: Vec::new(),
            unsealed: Vec::new(),
            has_ended: false,
            usual_files: None,
            has_warned: false,
        })));
        let restore = move |shards: &mut Shards| {
            for draft in drafts {
                shards.close()?;
                shards.restore(draft)?;
            }
            Ok(())
        };
        writer.on_disk(restore).await.map(|()| writer)
    }

    async fn on_disk<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Shards) -> Result<T, TaskError> + Send + 'static,
    ) -> Result<T, TaskError> {
        let mut shards = self.0.take().ok_or(TaskError::Cancelled)?;
        let context = shards.context.clone();
        let (result, shards) = context.blocking(move || (work(&mut shards), shards)).await?;
        self.0 = Some(shards);
        result
    }
}

#[async_trait]
impl SinkWriter for ShardWriter {
    type In = Sample;
    type Sealed = Shard;

    async fn write(&mut self, samples: Vec<Sample>) -> Result<(), TaskError> {
        self.on_disk(move |shards| samples.into_iter().try_for_each(|it| shards.append(&it))).await
    }

    async fn finish(&mut self) -> Result<(), TaskError> {
        self.on_disk(|shards| shards.close().map(|()| shards.has_ended = true)).await
    }

    async fn seal(&mut self, unfinished: &mut Snapshot) -> Result<Vec<Shard>, TaskError> {
        let pause = |shards: &mut Shards| {
            shards.open.as_mut().map(|open| open.pause(&mut shards.unsealed)).transpose()
        };
        let open = self.on_disk(pause).await?;
        let shards = self.0.as_mut().ok_or(TaskError::Cancelled)?;
        shards.outputs.make_durable(&mut shards.unsealed).await.map_err(ExportError::from)?;
        let kinds = shards.full.iter().map(ShardDraft::kind);
        let sealed = kinds.chain(shards.has_ended.then_some(Kind::EndOfInput)).collect();
        unfinished.put(&WriterState::V3 { open, sealed })?;
        shards.unsealed.drain(..).for_each(Unsealed::keep);
        let end = std::mem::take(&mut shards.has_ended).then(Shard::end_of_input);
        Ok(shards.full.drain(..).map(Shard::full).chain(end).collect())
    }
}

/// One task's open shard and its full ones. All methods block.
struct Shards {
    folder: Folder,
    outputs: Arc<Outputs>,
    settings: ShardSettings,
    used_keys: Option<UsedKeys>,
    context: TaskContext,
    written_rows: Counter,
    written_bytes: Counter,
    open: Option<OpenShard>,
    full: Vec<ShardDraft>,
    /// The files that were closed since the last checkpoint.
    unsealed: Vec<Unsealed>,
    has_ended: bool,
    /// The number of files in the first sample.
    usual_files: Option<usize>,
    has_warned: bool,
}

impl Shards {
    fn restore(&mut self, mut draft: ShardDraft) -> Result<(), TaskError> {
        let open = |draft| OpenShard::new(draft, &self.folder, &self.outputs);
        // For a retry, the skipped rows are listed at once.
        if !self.settings.retries_failed || draft.totals.skipped == 0 {
            self.open = Some(open(draft));
            return Ok(());
        }
        // The retry counts them, once it knows what has become of them.
        (draft.totals.skipped, draft.totals.nulls) = Default::default();
        let all = std::mem::take(&mut draft.rows).reader(&self.folder);
        let (mut shard, mut skipped) = (open(draft), open(ShardDraft::default()));
        index::for_each_batch(all, |rows| {
            shard.write_batch(&index::samples_in(&rows)?)?;
            skipped.write_batch(&index::skipped_in(&rows)?)
        })?;
        self.full.push(skipped.pause(&mut self.unsealed)?);
        self.open = Some(shard).filter(|shard| shard.totals.samples > 0);
        Ok(())
    }

    fn append(&mut self, sample: &Sample) -> Result<(), TaskError> {
        if self.context.token().is_cancelled() {
            return Err(TaskError::Cancelled);
        }
        let ShardSettings { layout, most_samples, most_bytes, .. } = &self.settings;
        let is_parquet = layout.format == OutputFormat::Parquet;
        let oversized = if is_parquet { parquet_shard::oversized(sample)? } else { None };
        let sample = oversized.as_ref().unwrap_or(sample);
        let repeat = self.used_keys.as_ref().map(|keys| keys.repeat(sample)).transpose()?.flatten();
        let sample = repeat.as_ref().unwrap_or(sample);
        let (is_tar, is_skipped) = (layout.format == OutputFormat::WebDataset, sample.is_skipped());
        let files = if is_skipped { Vec::new() } else { sample.files()? };
        let size: u64 = files.iter().map(|file| file.1.size()).sum();
        let refuse = |why| ExportError::Refused(format!("the sample `{}` {why}", sample.key));
        if !is_tar && sample.row.is_none() {
            return Err(refuse("comes from no row; write it with `TarSink` or `FileSink`").into());
        }
        if is_tar
            && !is_skipped
            && *self.usual_files.get_or_insert(files.len()) != files.len()
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(
                "the samples have different numbers of files. Hugging Face `datasets` refuses such tars, or \
                 drops the further files in silence; for it, write Parquet"
            );
        }
        let new = || OpenShard::new(ShardDraft::default(), &self.folder, &self.outputs);
        let shard = self.open.get_or_insert_with(new);
        if !is_skipped {
            // WebDataset readers would merge neighbours with the same key into one sample.
            if shard.last_key == sample.key {
                return Err(refuse("has the key of the one before it; make keys unique").into());
            }
            shard.last_key.clone_from(&sample.key);
        }
        shard.totals.add(sample, size);
        if let Some((rows, row)) = &sample.row {
            shard.list(rows, *row)?;
        }
        for (name, content) in files {
            let range = shard.tar.append(&name, content, self.folder.root(), &self.context)?;
            shard.ranges.extend(sample.row.as_ref().map(|_| (name, range)));
        }
        self.written_bytes.add(size);
        self.written_rows.add(u64::from(!is_skipped || layout.lists_every_row));
        let bytes = if is_tar { shard.tar.size() } else { shard.totals.bytes };
        if shard.totals.samples >= most_samples.unwrap_or(10_000)
            || bytes >= most_bytes.unwrap_or(1 << 30)
            || shard.row_bytes >= MOST_ROW_BYTES
        {
            self.close()?;
        }
        Ok(())
    }

    fn close(&mut self) -> Result<(), TaskError> {
        let Some(mut shard) = self.open.take() else { return Ok(()) };
        if shard.totals.samples > 0 {
            shard.tar.end().map_err(ExportError::output(self.folder.root()))?;
        }
        self.full.push(shard.pause(&mut self.unsealed)?);
        Ok(())
    }
}

struct OpenShard {
    folder: Folder,
    tar: TarDraft,
    rows: DraftWriter,
    row_bytes: u64,
    /// Runs of rows that are not in `rows` yet: a batch, a first row and a count.
    buffered: Vec<(Arc<RecordBatch>, usize, usize)>,
    /// The memory of the batches in `buffered`.
    buffered_bytes: u64,
    /// Where the files of those rows lie in `tar`.
    ranges: Ranges,
    totals: Totals,
    last_key: String,
}

impl OpenShard {
    fn new(draft: ShardDraft, folder: &Folder, outputs: &Arc<Outputs>) -> Self {
        let ShardDraft { tar, rows, totals, last_key } = draft;
        let tar_bytes = tar.size();
        Self {
            folder: folder.clone(),
            tar: TarDraft::new(DraftWriter::new(tar, folder, outputs), tar_bytes),
            row_bytes: rows.size(),
            rows: DraftWriter::new(rows, folder, outputs),
            buffered: Vec::new(),
            buffered_bytes: 0,
            ranges: Ranges::new(),
            totals,
            last_key,
        }
    }

    fn list(&mut self, rows: &Arc<RecordBatch>, row: usize) -> Result<(), TaskError> {
        match self.buffered.last_mut().filter(|last| Arc::ptr_eq(&last.0, rows)) {
            Some((_, first, count)) if *first + *count == row => *count += 1,
            Some(_) => self.buffered.push((rows.clone(), row, 1)),
            None => {
                if self.buffered_bytes >= ROW_BUFFER {
                    self.write_rows()?;
                }
                self.buffered_bytes += row_weight(rows) * rows.num_rows() as u64;
                self.buffered.push((rows.clone(), row, 1));
            }
        }
        Ok(())
    }

    fn write_rows(&mut self) -> Result<(), TaskError> {
        let runs = self.buffered.drain(..).map(|(rows, first, count)| rows.slice(first, count));
        let runs: Vec<_> = runs.collect();
        let Some(first) = runs.first() else { return Ok(()) };
        self.buffered_bytes = 0;
        let rows = ranges::with(&concat_batches(first.schema_ref(), &runs)?, &self.ranges)?;
        self.ranges.clear();
        self.write_batch(&rows)
    }

    fn write_batch(&mut self, rows: &RecordBatch) -> Result<(), TaskError> {
        let encoded = index::encode(rows)?;
        self.row_bytes += encoded.len() as u64;
        Ok(self.rows.write_all(&encoded).map_err(ExportError::output(self.folder.root()))?)
    }

    /// Closes its files for a checkpoint, and adds them to `unsealed`. A later write reopens them.
    fn pause(&mut self, unsealed: &mut Vec<Unsealed>) -> Result<ShardDraft, TaskError> {
        self.write_rows()?;
        let fault = ExportError::output(self.folder.root());
        Ok(ShardDraft {
            tar: self.tar.pause(unsealed).map_err(&fault)?,
            rows: self.rows.pause(unsealed).map_err(&fault)?,
            totals: self.totals.clone(),
            last_key: self.last_key.clone(),
        })
    }
}
