//! Rewrites the Parquet files of an append table, or lays a new one over them.

use arrow_array::RecordBatch;
use blobflow_runtime::BoxError;
use futures::TryStreamExt;
use futures::future::try_join_all;
use futures::stream::BoxStream;
use paimon::DataSplit;
use paimon::spec::DataFileMeta;

use super::{Replacement, Rewriter, size_of, with_sequences_of};
use crate::base::batch_size;
use crate::base::blob_cells::has_blob_files;
use crate::base::parts::{self, plain_files};
use crate::write::key_file::FROM_COMPACTION;
use crate::{Cursor, ReadError, RowWriter, TableScan};

/// Changes rows as they are rewritten.
type Edit<'a> = &'a mut (dyn FnMut(RecordBatch) -> Result<RecordBatch, ReadError> + Send);

impl Rewriter {
    /// Replaces the Parquet files of the replacement's rows with one file. `edit` gets the rows in
    /// order, with every column that is not in `.blob` files. It must keep their number and schema.
    pub async fn rewrite_rows(
        &self,
        into: &mut Replacement,
        mut edit: impl FnMut(RecordBatch) -> Result<RecordBatch, ReadError> + Send,
    ) -> Result<(), ReadError> {
        self.write_rows(into, &mut edit).await.map_err(|error| self.failed(error))
    }

    async fn write_rows(&self, into: &mut Replacement, edit: Edit<'_>) -> Result<(), BoxError> {
        let table = self.scan.definition();
        let plain = table.fields().iter().filter(|field| !has_blob_files(table, field));
        let names: Vec<_> = plain.map(|field| field.name().to_owned()).collect();
        let scan = self.scan.project(&names)?;
        let (mut writer, mut rows) = (RowWriter::new(scan.table(), &into.files.prefix), 0);
        for some in batch_size::handfuls(scan.schema(), &into.parts, |part| [part]) {
            let opening: Vec<_> = some.iter().map(|part| open(&scan, part)).collect();
            for (part, mut cursor) in some.iter().zip(try_join_all(opening).await?) {
                while let Some((batch, _)) = cursor.peek().await? {
                    cursor.advance(batch.num_rows());
                    writer.push(&edit(batch)?).await?;
                    // Decoding seldom awaits, so yield to the other tasks of this thread.
                    tokio::task::yield_now().await;
                }
                rows += plain_files(part).next().map_or(0, |file| file.row_count);
                self.note_read(plain_files(part).map(size_of).sum());
            }
        }
        let file = self.finish_file(into, writer, rows).await?;
        let old: Vec<_> = into.parts.iter().flat_map(plain_files).cloned().collect();
        let first_row_id = old.first().and_then(|file| file.first_row_id);
        let file = DataFileMeta { first_row_id, file_source: FROM_COMPACTION, ..file };
        into.added.push(with_sequences_of(file, &old));
        into.removed.extend(old);
        Ok(())
    }

    /// Lays a file with some `columns` of all the part's rows over it. Readers take each column from
    /// the newest file that has it, so the layers that this one hides are removed.
    pub(crate) async fn add_layer(
        &self,
        into: &mut Replacement,
        mut columns: BoxStream<'_, Result<RecordBatch, ReadError>>,
    ) -> Result<(), BoxError> {
        let anchor = parts::anchor(&into.parts[0]).ok_or("a part has no Parquet file")?.clone();
        let mut writer = RowWriter::new(self.scan.table(), &into.files.prefix);
        while let Some(rows) = columns.try_next().await? {
            writer.push(&rows).await?;
        }
        let layer = self.finish_file(into, writer, anchor.row_count).await?;
        let hides = self.field_ids(&layer).await?;
        for old in plain_files(&into.parts[0]).filter(|it| it.file_name != anchor.file_name) {
            if self.field_ids(old).await?.iter().all(|id| hides.contains(id)) {
                into.removed.push(old.clone());
            }
        }
        into.lay(DataFileMeta { first_row_id: anchor.first_row_id, ..layer });
        Ok(())
    }

    /// The columns of a file, by the ids that outlast a renaming.
    async fn field_ids(&self, file: &DataFileMeta) -> paimon::Result<Vec<i32>> {
        let schema = self.scan.table().schema_manager().schema(file.schema_id).await?;
        let has =
            |name: &str| file.write_cols.as_ref().is_none_or(|all| all.iter().any(|it| it == name));
        Ok(schema.fields().iter().filter(|it| has(it.name())).map(|it| it.id()).collect())
    }

    /// The one file that `writer` has made of this many rows.
    async fn finish_file(
        &self,
        into: &mut Replacement,
        mut writer: RowWriter,
        rows: i64,
    ) -> Result<DataFileMeta, BoxError> {
        let written: Vec<_> =
            writer.finish().await?.into_iter().flat_map(|it| it.new_files).collect();
        for file in &written {
            into.files.paths.extend(file.collect_files(&into.files.folder));
        }
        let whole = <[_; 1]>::try_from(written).ok().filter(|[file]| file.row_count == rows);
        let [file] =
            whole.ok_or(format!("rewriting {rows} rows did not give one file of that many"))?;
        // Another engine may spell a partition's folder differently than the writer has.
        self.scan.table().file_io().get_status(&file.data_file_path(&into.files.folder)).await?;
        Ok(file)
    }
}

impl Replacement {
    /// Adds a file as the newest of its part. Paimon numbers such files by their snapshot, and none
    /// can come between the part's and this one's.
    pub(crate) fn lay(&mut self, file: DataFileMeta) {
        let older = self.parts[0].data_files().iter().map(|it| it.max_sequence_number);
        let number = older.fold(self.parts[0].snapshot_id(), i64::max) + 1;
        self.added.push(DataFileMeta {
            min_sequence_number: number,
            max_sequence_number: number,
            ..file
        });
    }
}

/// Reads the first batch, which is all of a small part.
async fn open(scan: &TableScan, part: &DataSplit) -> Result<Cursor, BoxError> {
    let plain = parts::beside(part, plain_files(part).cloned().collect()).build()?;
    let mut cursor = Cursor::new(scan, vec![plain], (0, 0));
    cursor.peek().await?;
    Ok(cursor)
}
