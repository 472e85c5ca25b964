//! Tables written through the `paimon` crate, for tests that need no job.

mod history;
mod index;

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{ArrayRef, Int8Array, Int64Array, LargeBinaryArray, RecordBatch, StringArray};
use arrow_schema::{DataType as Arrow, Field};
use blobflow_table::{Resolver, Table, TableScan};
use paimon::CommitMessage;
use paimon::spec::{BigIntType, BlobType, DataType, Schema, VarCharType};
use tempfile::TempDir;

use super::index::{IndexSettings, Matches, TableIndex};

/// `day`, `id`, `tag` and `image`. A row without an image is a delete in a primary-key table.
type Row = (String, i64, i64, Option<Vec<u8>>);

fn row(day: &str, id: i64, tag: i64, image: &str) -> Row {
    (day.to_owned(), id, tag, Some(image.into()))
}

struct Fixture {
    dir: TempDir,
    address: Table,
    table: paimon::Table,
}

impl Fixture {
    async fn append() -> Self {
        Self::new(&[], &[("row-tracking.enabled", "true"), ("data-evolution.enabled", "true")])
            .await
    }

    async fn keyed() -> Self {
        Self::new(&["day", "id"], &[("bucket", "2")]).await
    }

    async fn new(primary_key: &[&str], options: &[(&str, &str)]) -> Self {
        let mut schema = Schema::builder()
            .column("day", DataType::VarChar(VarCharType::string_type()))
            .column("id", DataType::BigInt(BigIntType::new()))
            .column("tag", DataType::BigInt(BigIntType::new()))
            .column("image", DataType::Blob(BlobType::new()))
            .partition_keys(["day"])
            .primary_key(primary_key.iter().copied());
        for (name, value) in options {
            schema = schema.option(*name, *value);
        }
        let dir = tempfile::tempdir().unwrap();
        let address = Table::new(dir.path(), "t").unwrap();
        let table = address.create(&schema.build().unwrap()).await.unwrap();
        Self { dir, address, table }
    }

    async fn prepare(&self, rows: &[Row]) -> Vec<CommitMessage> {
        let schema = paimon::arrow::build_target_arrow_schema(self.table.schema().fields());
        let mut fields = schema.unwrap().fields().to_vec();
        let mut columns: Vec<ArrayRef> = vec![
            Arc::new(StringArray::from_iter_values(rows.iter().map(|row| &row.0))),
            Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.1))),
            Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.2))),
            Arc::new(LargeBinaryArray::from_iter(rows.iter().map(|row| row.3.as_ref()))),
        ];
        if !self.table.schema().primary_keys().is_empty() {
            let kinds = rows.iter().map(|row| if row.3.is_some() { 0 } else { 3 });
            fields.push(Field::new("_VALUE_KIND", Arrow::Int8, false).into());
            columns.push(Arc::new(Int8Array::from_iter_values(kinds)));
        }
        let batch = RecordBatch::try_new(arrow_schema::Schema::new(fields).into(), columns);
        let mut write = self.table.new_write_builder().new_write().unwrap();
        write.write_arrow_batch(&batch.unwrap()).await.unwrap();
        write.prepare_commit().await.unwrap()
    }

    async fn commit(&self, messages: Vec<CommitMessage>) {
        self.table.new_write_builder().new_commit().commit(messages).await.unwrap();
    }

    /// Commits `rows`, and says in how many files.
    async fn write(&self, rows: &[Row]) -> u64 {
        let messages = self.prepare(rows).await;
        let files = messages.iter().map(|message| message.new_files.len() as u64).sum();
        self.commit(messages).await;
        files
    }

    async fn index(&self, keys: &[&str], as_descriptor: bool) -> TableIndex {
        let keys = keys.iter().map(|key| key.to_string()).collect();
        let scan = TableScan::open(&self.address).await.unwrap();
        let resolver = (!as_descriptor).then(|| Resolver::of(&self.table));
        let dir = self.dir.path().into();
        TableIndex::new(scan, IndexSettings { keys, dir, resolver, ..Default::default() }).unwrap()
    }
}

impl TableIndex {
    fn probe(&self, keys: &[ArrayRef]) -> Result<Matches, super::ReadError> {
        self.view().unwrap().probe(keys, usize::MAX)
    }
}

fn numbers(values: impl IntoIterator<Item = i64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(values))
}

fn rows_of(matches: Matches) -> Vec<Row> {
    to_rows(&matches.rows)
}

fn to_rows(rows: &RecordBatch) -> Vec<Row> {
    let number = |column: usize, row| rows.column(column).as_primitive::<Int64Type>().value(row);
    let images = rows.column(3).as_binary::<i64>().iter().enumerate();
    let day = |row| rows.column(0).as_string::<i32>().value(row).to_owned();
    images
        .map(|(at, image)| (day(at), number(1, at), number(2, at), image.map(Vec::from)))
        .collect()
}
