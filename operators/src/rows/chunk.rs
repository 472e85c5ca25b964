//! An Arrow batch that a checkpoint can save.

use std::ops::Deref;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow_schema::{ArrowError, DataType};
use arrow_select::dictionary::garbage_collect_any_dictionary;
use blobflow_columns::backlog::SavedBatch;
use blobflow_columns::batch::SavedRows;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

/// A batch that is [`State`](blobflow_runtime::State). It converts to and from a [`RecordBatch`],
/// and dereferences to one.
#[derive(Clone, Debug, PartialEq)]
pub struct Chunk(RecordBatch);

impl From<RecordBatch> for Chunk {
    fn from(batch: RecordBatch) -> Self {
        Self(batch)
    }
}

impl From<Chunk> for RecordBatch {
    fn from(chunk: Chunk) -> Self {
        chunk.0
    }
}

impl Deref for Chunk {
    type Target = RecordBatch;

    fn deref(&self) -> &RecordBatch {
        &self.0
    }
}

impl Chunk {
    fn encode(&self) -> Result<SavedRows, ArrowError> {
        SavedRows::encode([&with_own_values(self)?])
    }
}

pub(crate) fn with_own_values(rows: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    let columns = rows.columns().iter().map(own_values).collect::<Result<_, _>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
    RecordBatch::try_new_with_options(rows.schema(), columns, &options)
}

/// A slice of views or of a dictionary keeps all of its batch's values, and each chunk would save
/// them again.
fn own_values(column: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    Ok(match column.data_type() {
        DataType::Utf8View => Arc::new(column.as_string_view().gc()),
        DataType::BinaryView => Arc::new(column.as_binary_view().gc()),
        DataType::Dictionary(..) => garbage_collect_any_dictionary(column.as_any_dictionary())?,
        _ => column.clone(),
    })
}

impl Serialize for Chunk {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        SavedBatch::V1(self.encode().map_err(ser::Error::custom)?).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Chunk {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let SavedBatch::V1(rows) = SavedBatch::deserialize(deserializer)?;
        let batch = rows.decode().map_err(de::Error::custom)?.pop();
        batch.map(Self).ok_or_else(|| de::Error::custom("a saved chunk holds no batch"))
    }
}
