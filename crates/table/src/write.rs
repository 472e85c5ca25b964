//! Writes a table's plain columns as Parquet files, through the `paimon` crate.

use std::collections::HashMap;

use arrow_array::RecordBatch;
use paimon::{CommitMessage, TableWrite};

/// Writes the rows of one partition, a batch at a time.
pub struct RowWriter {
    table: paimon::Table,
    /// A primary-key writer holds its buckets' sequence numbers. A new one would take them from the
    /// last snapshot, so keep this until its files are committed.
    keyed: Option<TableWrite>,
}

impl RowWriter {
    /// Writes files whose names start with `prefix`.
    pub fn new(table: &paimon::Table, prefix: &str) -> Self {
        let mut options = HashMap::from([("data-file.prefix".to_owned(), prefix.to_owned())]);
        if table.schema().primary_keys().is_empty() {
            // A BLOB file must not span two Parquet files, so each batch gives exactly one.
            let limits = ["target-file-size", "target-file-row-num"];
            options.extend(limits.map(|limit| (limit.to_owned(), i64::MAX.to_string())));
        }
        Self { table: table.copy_with_options(options), keyed: None }
    }

    /// Gives the new files, which are not synced yet. In an append table `rows` may lack columns.
    pub async fn write(&mut self, rows: &RecordBatch) -> paimon::Result<Vec<CommitMessage>> {
        let has_key = !self.table.schema().primary_keys().is_empty();
        let mut writer =
            self.keyed.take().map_or_else(|| self.table.new_write_builder().new_write(), Ok)?;
        if !has_key {
            writer.with_write_type(
                rows.schema().fields().iter().map(|it| it.name().clone()).collect(),
            )?;
        }
        writer.write_arrow_batch(rows).await?;
        let messages = writer.prepare_commit().await?;
        self.keyed = has_key.then_some(writer);
        Ok(messages)
    }
}
