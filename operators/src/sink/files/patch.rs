//! Patches: new files with BLOBs for existing rows of a table, which an edit then commits.
//!
//! Paimon reads each BLOB of an append table from the newest file that holds no placeholder for its
//! row. A primary-key table has no such layers, so there a patch is new packs for rows to point to.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use blobflow_blob::BlobValue;
use blobflow_runtime::{TaskContext, TaskError};
use blobflow_storage::Unsealed;
use blobflow_table::Table;
use paimon::DataSplit;
use paimon::spec::DataFileMeta;

use super::copy::{Piece, append_all};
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
            column_max_sequence_numbers: None,
            schema_id: self.0.table.schema().id(),
            creation_time: Some(SystemTime::now().into()),
            file_source: Some(0),
            external_path: None,
            ..base.clone()
        };
        Patch {
            rules: self.0.clone(),
            folder: part.bucket_path().into(),
            layers: Vec::new(),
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
    layers: Vec<DataFileMeta>,
    files: Vec<Unsealed>,
}

impl Patch {
    /// Gives some rows of a BLOB column new values, and every other row a placeholder. If the
    /// column has no older file, the others get NULL, because other engines refuse a placeholder
    /// over nothing.
    ///
    /// In a primary-key table only the values are written.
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
            self.layers.push(meta);
            self.files.push(file.name);
        }
        Ok(details)
    }

    /// Whether it has written no file.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Makes its files durable.
    pub async fn sync(&mut self) -> Result<(), SinkError> {
        Ok(self.rules.outputs.make_durable(&mut self.files).await?)
    }

    /// Keeps its files from being deleted on drop, and gives an append table's layers.
    pub fn keep(self) -> Vec<DataFileMeta> {
        self.files.into_iter().for_each(Unsealed::keep);
        self.layers
    }
}
