//! Patches: new files that replace some values in the existing rows of a table.
//!
//! Paimon reads each plain column of a row range from the newest file that has it, and each BLOB
//! from the newest file that holds no placeholder for the row. A primary-key table has no such
//! layers, so there a patch is new packs and an upsert of the whole rows.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use arrow_array::RecordBatch;
use blobflow_blob::BlobValue;
use blobflow_runtime::{TaskContext, TaskError};
use blobflow_storage::Unsealed;
use blobflow_table::{RowWriter, Table, descriptors, sidecar};
use paimon::spec::DataFileMeta;
use paimon::{CommitMessage, DataSplit};

use super::copy::{Piece, append_all};
use super::managed_blobs::{packed_columns, plain_rows, plain_table};
use super::segment::{ColumnFiles, FileRules, Written, blob_meta};
use crate::sink::base::error::SinkError;

/// Starts patches for one table.
pub struct Patcher(Arc<FileRules>);

impl Patcher {
    /// Its files have `file_tag` in their names.
    pub fn new(
        address: &Table,
        table: &paimon::Table,
        file_tag: &str,
        context: &TaskContext,
    ) -> Arc<Self> {
        Arc::new(Self(FileRules::new(address, table, file_tag, context).into()))
    }

    /// Starts a patch over the rows of `base`, a plain file of `part`.
    pub fn over(&self, part: &DataSplit, base: &DataFileMeta) -> Patch {
        let template = DataFileMeta {
            // The commit replaces 0 by its snapshot's id.
            min_sequence_number: 0,
            max_sequence_number: 0,
            column_max_sequence_numbers: None,
            schema_id: self.0.table.schema().id(),
            creation_time: Some(SystemTime::now().into()),
            file_source: Some(0),
            external_path: None,
            ..base.clone()
        };
        let partition = part.partition().to_serialized_bytes();
        Patch {
            rules: self.0.clone(),
            folder: part.bucket_path().into(),
            message: CommitMessage::new(partition, part.bucket(), Vec::new()),
            template,
            files: Vec::new(),
        }
    }
}

/// The new files over one range of rows. Dropping it without `keep` deletes them.
pub struct Patch {
    rules: Arc<FileRules>,
    folder: PathBuf,
    template: DataFileMeta,
    message: CommitMessage,
    files: Vec<Unsealed>,
}

impl Patch {
    /// Gives some rows of a BLOB column new values, and every other row a placeholder. If the
    /// column has no older file, the others get NULL, because other engines refuse a placeholder
    /// over nothing.
    ///
    /// In a primary-key table only the values are written, for [`Patch::upsert`] to refer to.
    pub async fn put_blobs(
        &mut self,
        column: &str,
        mut values: BTreeMap<usize, BlobValue<Piece>>,
        has_older_file: bool,
    ) -> Result<Vec<(usize, Written)>, TaskError> {
        let rules = &self.rules;
        let changed: Vec<_> = values.keys().copied().collect();
        let rows = match rules.managed_blobs {
            true => changed.clone(),
            false => (0..self.template.row_count as usize).collect(),
        };
        let other = || if has_older_file { BlobValue::Placeholder } else { BlobValue::Null };
        let values = rows.into_iter().map(move |row| values.remove(&row).unwrap_or_else(other));
        let files = ColumnFiles::in_folder(rules, self.folder.clone());
        let (closed, written) = append_all(rules, files, values).await?;
        let details = changed.into_iter().zip(written).collect();
        if rules.managed_blobs {
            self.files.extend(closed.into_iter().map(|file| file.name));
            return Ok(details);
        }
        let mut first_row_id = self.template.first_row_id;
        for file in closed {
            let meta = DataFileMeta { first_row_id, ..blob_meta(&file, column, &self.template) };
            first_row_id = first_row_id.map(|id| id + meta.row_count);
            self.message.new_files.push(meta);
            self.files.push(file.name);
        }
        Ok(details)
    }

    /// Replaces plain columns in every row. `rows` holds the partition columns too.
    pub async fn put_columns(&mut self, rows: &RecordBatch) -> Result<(), TaskError> {
        let rules @ FileRules { address, table, .. } = &*self.rules;
        let messages = RowWriter::new(table, &rules.prefix).write(rows).await;
        let messages = messages.map_err(address.fault("write rows to"))?;
        for file in messages.into_iter().flat_map(|message| message.new_files) {
            self.files.extend(rules.claim(&file, &self.folder)?);
            if file.row_count != self.template.row_count {
                let reason = "the table's options split rows over several files";
                return Err(SinkError::new(reason).into());
            }
            let first_row_id = self.template.first_row_id;
            self.message.new_files.insert(0, DataFileMeta { first_row_id, ..file });
        }
        Ok(())
    }

    /// Replaces whole rows of a primary-key table, whose BLOBs are descriptors. Pass the same
    /// `writer` whenever a key may be replaced again, so that its sequence numbers keep rising.
    pub async fn upsert(
        &mut self,
        rows: &RecordBatch,
        writer: &mut Option<RowWriter>,
    ) -> Result<(), TaskError> {
        let rules @ FileRules { address, table, .. } = &*self.rules;
        let writer = match writer {
            Some(writer) => writer,
            none => none.insert(RowWriter::new(&plain_table(address, table)?, &rules.prefix)),
        };
        let messages = writer.write(&plain_rows(table, rows)?).await;
        let mut messages = messages.map_err(address.fault("write rows to"))?;
        self.message = match messages.pop() {
            Some(message) if messages.is_empty() && message.bucket == self.message.bucket => {
                message
            }
            _ => {
                let reason =
                    "the table's rows are not in the buckets that its `bucket` option gives";
                return Err(SinkError::new(reason).into());
            }
        };
        let mut packs = BTreeSet::new();
        for column in packed_columns(table) {
            for row in 0..rows.num_rows() {
                let blobs = descriptors(rows.column(column), row)?;
                packs.extend(blobs.elements().map(|blob| blob.uri().to_owned()));
            }
        }
        let packs = sidecar::encode(packs.iter().map(Path::new).collect());
        for file in &mut self.message.new_files {
            self.files.extend(rules.claim(file, &self.folder)?);
            self.files.push(rules.add_sidecar(file, &self.folder, &packs).await?);
        }
        Ok(())
    }

    /// Whether it has written no file.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Makes its files durable.
    pub async fn sync(&mut self) -> Result<(), SinkError> {
        Ok(self.rules.outputs.make_durable(&mut self.files).await?)
    }

    /// Hands its files over to a checkpoint, so that they are no longer deleted on drop.
    pub fn keep(self) -> CommitMessage {
        self.files.into_iter().for_each(Unsealed::keep);
        self.message
    }
}
