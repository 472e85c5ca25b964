//! Arrow batches as checkpoint state and as keys.

use arrow_array::{ArrayRef, RecordBatch};
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use arrow_row::{RowConverter, Rows, SortField};
use arrow_schema::{ArrowError, DataType};
use serde::{Deserialize, Serialize};

/// Batches of one schema, in Arrow's IPC stream format.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SavedRows(#[serde(with = "serde_bytes")] Vec<u8>);

impl SavedRows {
    /// Encodes `batches`, which share one schema.
    pub fn encode<'a>(
        batches: impl IntoIterator<Item = &'a RecordBatch>,
    ) -> Result<Self, ArrowError> {
        let mut batches = batches.into_iter().peekable();
        let Some(first) = batches.peek() else { return Ok(Self::default()) };
        let mut writer = StreamWriter::try_new(Vec::new(), first.schema_ref())?;
        batches.try_for_each(|batch| writer.write(batch))?;
        writer.into_inner().map(Self)
    }

    /// The batches that were saved.
    pub fn decode(&self) -> Result<Vec<RecordBatch>, ArrowError> {
        if self.0.is_empty() {
            return Ok(Vec::new());
        }
        StreamReader::try_new(self.0.as_slice(), None)?.collect()
    }
}

impl From<Vec<u8>> for SavedRows {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl From<SavedRows> for Vec<u8> {
    fn from(saved: SavedRows) -> Self {
        saved.0
    }
}

/// For each row, bytes that are equal exactly when the row's values are.
pub fn row_keys(columns: &[ArrayRef]) -> Result<Rows, ArrowError> {
    let fields = columns.iter().map(|column| SortField::new(column.data_type().clone()));
    RowConverter::new(fields.collect())?.convert_columns(columns)
}

/// Casts, with an error where a plain cast would give NULL.
pub fn cast_strictly(column: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    let strict = arrow_cast::CastOptions { safe: false, ..Default::default() };
    arrow_cast::cast_with_options(column, to, &strict)
}

/// About how much memory each of the batch's rows takes.
pub fn row_weight(batch: &RecordBatch) -> u64 {
    let size = |column: &ArrayRef| column.to_data().get_slice_memory_size().unwrap_or(0);
    (batch.columns().iter().map(size).sum::<usize>() / batch.num_rows().max(1)) as u64
}
