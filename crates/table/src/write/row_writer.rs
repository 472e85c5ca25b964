//! Writes a table's plain columns as Parquet files, through the `paimon` crate.

use std::collections::HashMap;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Schema};
use futures::future::BoxFuture;
use paimon::{CommitMessage, TableWrite};
use tokio::sync::Semaphore;

use crate::base::batch_size::width;

/// With more columns than this, dictionaries and zstd take too much memory: together about 200 KiB
/// for each column, in every writer and reader.
const WIDE: usize = 256;
/// The columns that all calls of [`RowWriter::write`] encode at once. Narrow rows are not counted.
const MOST_ENCODERS: usize = 1024;
const NARROW: usize = 32;
pub(crate) const DICTIONARY: &str = "parquet.enable.dictionary";

/// A writer holds one row group in memory, and so does a reader. The footer describes each column
/// of each, so a wide file needs larger ones.
pub(crate) fn row_group_bytes(columns: usize) -> usize {
    (columns * (8 << 10)).max(4 << 20)
}

/// Whether a column is an `ARRAY<FLOAT>`.
pub(crate) fn is_vector(kind: &DataType) -> bool {
    matches!(kind, DataType::List(item) if *item.data_type() == DataType::Float32)
}

/// `table` with the defaults for a file of these columns.
pub(crate) fn with_defaults(table: &paimon::Table, schema: &Schema) -> paimon::Table {
    let columns = width(schema);
    // Embeddings outweigh the other columns, never repeat and hardly shrink.
    let has_vectors = schema.fields().iter().any(|field| is_vector(field.data_type()));
    // Statistics go into the manifests, and a plan holds those of every file.
    let mut options = vec![("metadata.stats-keep-first-n-columns", "128".to_owned())];
    if columns > WIDE || has_vectors {
        options.extend([(DICTIONARY, "false".into()), ("file.compression", "snappy".into())]);
    }
    if table.schema().primary_keys().is_empty() {
        options.push(("write.parquet-buffer-size", row_group_bytes(columns).to_string()));
    }
    options.retain(|(key, _)| !table.schema().options().contains_key(*key));
    table.copy_with_options(options.into_iter().map(|(key, it)| (key.to_owned(), it)).collect())
}

/// Writes the rows of one partition, a batch at a time.
pub struct RowWriter {
    table: paimon::Table,
    /// A primary-key writer holds its buckets' sequence numbers. A new one would take them from the
    /// last snapshot, so keep this until its files are committed.
    open: Option<TableWrite>,
}

impl RowWriter {
    /// Writes files whose names start with `prefix`.
    pub fn new(table: &paimon::Table, prefix: &str) -> Self {
        let mut options = HashMap::from([("data-file.prefix".to_owned(), prefix.to_owned())]);
        if table.schema().primary_keys().is_empty() {
            // A BLOB file must not span two Parquet files, so never roll over to a second.
            let limits = ["target-file-size", "target-file-row-num"];
            options.extend(limits.map(|limit| (limit.to_owned(), i64::MAX.to_string())));
        }
        Self { table: table.copy_with_options(options), open: None }
    }

    /// Gives the new files, which are not synced yet. In an append table `rows` may lack columns.
    pub async fn write(&mut self, rows: &RecordBatch) -> paimon::Result<Vec<CommitMessage>> {
        static ENCODERS: Semaphore = Semaphore::const_new(MOST_ENCODERS);
        let _turn = match width(rows.schema_ref()) {
            ..=NARROW => None,
            columns => ENCODERS.acquire_many(columns.min(MOST_ENCODERS) as u32).await.ok(),
        };
        self.push(rows).await?;
        self.finish().await
    }

    /// Adds rows to the files that are open.
    pub(crate) fn push<'a>(
        &'a mut self,
        rows: &'a RecordBatch,
    ) -> BoxFuture<'a, paimon::Result<()>> {
        Box::pin(async move {
            let mut writer = match self.open.take() {
                Some(writer) => writer,
                None => {
                    let table = with_defaults(&self.table, rows.schema_ref());
                    let mut writer = table.new_write_builder().new_write()?;
                    if !self.has_key() {
                        let names = rows.schema_ref().fields().iter().map(|it| it.name().clone());
                        writer.with_write_type(names.collect())?;
                    }
                    writer
                }
            };
            writer.write_arrow_batch(rows).await?;
            self.open = Some(writer);
            Ok(())
        })
    }

    /// Closes the files that are open.
    pub(crate) fn finish(&mut self) -> BoxFuture<'_, paimon::Result<Vec<CommitMessage>>> {
        Box::pin(async move {
            let Some(mut writer) = self.open.take() else { return Ok(Vec::new()) };
            let messages = writer.prepare_commit().await?;
            self.open = self.has_key().then_some(writer);
            Ok(messages)
        })
    }

    fn has_key(&self) -> bool {
        !self.table.schema().primary_keys().is_empty()
    }
}
