//! Turns a sealed draft into the files of the output format.
//!
//! A commit may be repeated after a crash. Each step is skipped if its file exists, and the draft
//! is removed last.

use std::io::{self, Read, Write};
use std::sync::Arc;

use arrow_array::{BooleanArray, RecordBatch};
use arrow_schema::Field;
use arrow_select::filter::filter_record_batch;
use blobflow_blob::Takedowns;
use blobflow_runtime::{TaskContext, TaskError};
use blobflow_storage::{Draft, Folder};
use bytes::Bytes;

use super::index::{self, ParquetFile};
use super::layout::{Layout, METADATA, OutputFormat};
use super::state::ShardDraft;
use super::withdrawal::{self, Withdrawn};
use super::{ExportError, parquet_shard};

/// Small files are written in groups of about this size. A larger file is streamed.
const GROUP_BYTES: u64 = 8 << 20;

/// What a draft becomes.
#[derive(Clone, Copy)]
pub(super) enum Slot {
    /// The shard with this number, and its index.
    Shard(u64),
    /// Only an index, because every row was skipped. The numbers make its name unique.
    IndexOnly { epoch: u64, nth: usize },
}

pub(super) fn taken(folder: &Folder, name: &str) -> ExportError {
    let path = folder.root().join(name);
    ExportError::Refused(format!("{} is not from this job; use an empty folder", path.display()))
}

/// All methods block.
#[derive(Clone)]
pub(super) struct Publisher {
    pub folder: Folder,
    pub layout: Layout,
    pub takedowns: Arc<Takedowns>,
    pub context: TaskContext,
}

impl Publisher {
    pub(super) fn publish(&self, slot: Slot, draft: &ShardDraft) -> Result<(), TaskError> {
        self.context.fail_point("export.rename")?;
        // A draft that is withdrawn whole leaves no file to show that it has been dealt with.
        let is_gone = |files: &Draft| {
            files.names().next().map(|it| self.folder.has(it).map(|has| !has)).transpose()
        };
        if !self.takedowns.files().is_empty()
            && is_gone(&draft.rows).map_err(ExportError::from)? == Some(true)
            && is_gone(&draft.tar).map_err(ExportError::from)? != Some(false)
        {
            return self.remove(draft);
        }
        let withdrawn = Withdrawn::among(draft.rows.reader(&self.folder), &self.takedowns)?;
        let is_new = match slot {
            Slot::Shard(number) => {
                let is_new = self.publish_samples(number, draft, &withdrawn)?;
                self.context.fail_point("export.index")?;
                let (stem, shard) = (self.layout.stem(number), self.layout.shard(number));
                self.publish_index(&stem, &shard, draft)?;
                is_new
            }
            Slot::IndexOnly { epoch, nth } => {
                self.publish_index(&self.layout.stem_without_shard(epoch, nth), "", draft)?
            }
        };
        if is_new {
            self.count(draft, &withdrawn);
        }
        self.remove(draft)
    }

    fn remove(&self, draft: &ShardDraft) -> Result<(), TaskError> {
        for files in [&draft.tar, &draft.rows] {
            self.context.fail_point("export.remove_draft")?;
            files.remove(&self.folder).map_err(ExportError::from)?;
        }
        Ok(())
    }

    /// Returns false if an earlier commit has published them.
    fn publish_samples(
        &self,
        number: u64,
        draft: &ShardDraft,
        withdrawn: &Withdrawn,
    ) -> Result<bool, TaskError> {
        let (folder, name) = (&self.folder, self.layout.last_file(number));
        let has = |name: &str| folder.has(name).map_err(ExportError::from);
        if has(&name)? {
            // A local tar is renamed, so its draft and its final name never exist together.
            if self.layout.format == OutputFormat::WebDataset
                && !folder.is_remote()
                && withdrawn.keys.is_empty()
                && draft.tar.names().next().map_or(Ok(false), has)?
            {
                return Err(taken(folder, &name).into());
            }
            return Ok(false);
        }
        match self.layout.format() {
            OutputFormat::WebDataset if withdrawn.keys.is_empty() => {
                draft.tar.publish(folder, &name).map_err(ExportError::from)?
            }
            OutputFormat::WebDataset if withdrawn.keys.len() as u64 == draft.totals.samples => {}
            OutputFormat::WebDataset => {
                let mut file = folder.create(&name).map_err(ExportError::from)?;
                let copied = withdrawn.copy_others(draft.tar.reader(folder), &mut file);
                copied.map_err(ExportError::output(folder.root()))?;
                file.finish().map_err(ExportError::from)?
            }
            OutputFormat::Parquet => parquet_shard::write(draft, &self.takedowns, folder, &name)?,
            OutputFormat::Files => self.unpack(draft, withdrawn, "", &name)?,
            OutputFormat::Folders => {
                self.unpack(draft, withdrawn, &(self.layout.shard(number) + "/"), &name)?
            }
        }
        Ok(true)
    }

    /// Returns false if there is nothing to list, or an earlier commit has listed it.
    fn publish_index(
        &self,
        stem: &str,
        shard: &str,
        draft: &ShardDraft,
    ) -> Result<bool, TaskError> {
        let (name, lists_every_row) = (self.layout.index(stem), self.layout.lists_every_row);
        if (!lists_every_row && draft.totals.skipped == 0)
            || self.folder.has(&name).map_err(ExportError::from)?
        {
            return Ok(false);
        }
        let mut file = ParquetFile::new(&self.folder, &name);
        withdrawal::for_each_batch(
            draft.rows.reader(&self.folder),
            &self.takedowns,
            |mut rows| {
                if !lists_every_row {
                    let skipped = BooleanArray::from(!index::has_sample(&rows).values());
                    rows = filter_record_batch(&rows, &skipped)?;
                }
                Ok(file.write(&index::with_shard(&rows, shard)?)?)
            },
        )?;
        Ok(file.finish()?)
    }

    /// Writes each member of the tar as a file whose name starts with `prefix`, and then `metadata`.
    fn unpack(
        &self,
        draft: &ShardDraft,
        withdrawn: &Withdrawn,
        prefix: &str,
        metadata: &str,
    ) -> Result<(), TaskError> {
        let (folder, fault) = (&self.folder, ExportError::output(self.folder.root()));
        let (mut archive, mut group, mut size) =
            (tar::Archive::new(draft.tar.reader(folder)), Vec::new(), 0);
        for member in archive.entries().map_err(&fault)? {
            let mut member = member.map_err(&fault)?;
            let name = format!("{prefix}{}", String::from_utf8_lossy(&member.path_bytes()));
            if withdrawn.has_file(&name[prefix.len()..]) {
                // A commit that was cut short may have written it.
                folder.remove(&name).map_err(ExportError::from)?;
                continue;
            }
            if member.size() > GROUP_BYTES {
                let mut file = folder.create(&name).map_err(ExportError::from)?;
                io::copy(&mut member, &mut file).map_err(&fault)?;
                file.finish().map_err(ExportError::from)?;
                continue;
            }
            let mut bytes = Vec::with_capacity(member.size() as usize);
            size += member.read_to_end(&mut bytes).map_err(&fault)? as u64 + 512;
            group.push((name, bytes.into()));
            if size >= GROUP_BYTES {
                if self.context.token().is_cancelled() {
                    return Err(TaskError::Cancelled);
                }
                folder.write_all(std::mem::take(&mut group)).map_err(ExportError::from)?;
                size = 0;
            }
        }
        folder.write_all(group).and_then(|()| folder.sync_files()).map_err(ExportError::from)?;

        let mut file = folder.create(metadata).map_err(ExportError::from)?;
        withdrawal::for_each_batch(draft.rows.reader(folder), &self.takedowns, |rows| {
            let rows = filter_record_batch(&rows, &index::has_sample(&rows))?;
            Ok(file.write_all(&metadata_lines(&rows)?).map_err(&fault)?)
        })?;
        Ok(file.finish().map_err(ExportError::from)?)
    }

    /// Writes the `metadata.jsonl` of a flat folder, from the lines that each shard left.
    pub(super) fn join_metadata(&self, shards: u64) -> Result<(), ExportError> {
        let mut pieces = Vec::new();
        for name in (0..shards).map(|number| self.layout.last_file(number)) {
            let missing = || ExportError::output(name.as_ref())(io::ErrorKind::NotFound.into());
            pieces.push((name.clone(), self.folder.size_of(&name)?.ok_or_else(missing)?));
        }
        Ok(Draft::of(pieces).copy_to(&self.folder, METADATA)?)
    }

    fn count(&self, ShardDraft { tar, totals, .. }: &ShardDraft, withdrawn: &Withdrawn) {
        let add = |name: &str, count| self.context.counter(&format!("committed.{name}")).add(count);
        let is_tar = self.layout.format == OutputFormat::WebDataset;
        let samples = totals.samples.saturating_sub(withdrawn.keys.len() as u64);
        let skipped = totals.skipped.saturating_sub(withdrawn.skipped);
        add("rows", samples + if self.layout.lists_every_row { skipped } else { 0 });
        add("samples", samples);
        add("skipped", skipped);
        add("bytes", if is_tar { tar.size() } else { totals.bytes });
        add("shards", u64::from(samples > 0 && self.layout.format() != OutputFormat::Files));
        totals.nulls.iter().for_each(|(reason, count)| add(&format!("null.{reason}"), *count));
    }
}

/// Listed rows as Hugging Face `datasets` wants them in `metadata.jsonl`. It loads the files in
/// the column `file_name`, and in each whose name ends in `_file_name` or `_file_names`.
fn metadata_lines(rows: &RecordBatch) -> Result<Bytes, TaskError> {
    let blob_columns = index::columns_of(rows).filter(|it| index::holds_file_names(&it.0)).count();
    let rename = |(field, values): (Field, _)| {
        let name = match (field.name(), index::holds_file_names(&field)) {
            (name, true) if field.data_type().is_nested() => format!("{name}_file_names"),
            (name, true) if blob_columns > 1 => format!("{name}_file_name"),
            (_, true) => "file_name".to_owned(),
            // The user's own column must not be taken for a path.
            (name, _) if name.trim_end_matches('s').ends_with("file_name") => format!("{name}_"),
            (name, _) => name.clone(),
        };
        (field.with_name(name), values)
    };
    index::json_lines(&index::columns_of(rows).map(rename).collect::<Vec<_>>())
}
