//! Gives each row its key, before rows part ways and lose their order.

use std::sync::Arc;

use arrow_array::{RecordBatch, StringArray};
use blobflow_columns::column;
use blobflow_runtime::{Operator, Saved, Snapshot, TaskContext, TaskError, async_trait};
use serde::{Deserialize, Serialize};

use crate::export::index;
use crate::export::key::{KeyColumn, numbered};

#[derive(Serialize, Deserialize)]
enum Stored {
    V1 { rows: u64 },
}

/// Adds the column `__key__`. It runs as one task.
pub(super) struct AddKeys {
    column: Option<(String, KeyColumn)>,
    /// This process's index, and the number of processes. They take the row numbers in turn.
    share: (u64, u64),
    rows: u64,
}

impl AddKeys {
    pub(super) fn new(column: Option<&str>, share: Option<(usize, usize)>) -> Self {
        let (index, count) = share.unwrap_or((0, 1));
        let column = column.map(|name| (name.to_owned(), KeyColumn::new(name)));
        Self { column, share: (index as u64, count as u64), rows: 0 }
    }

    /// Also refuses a repeated key. It cannot resume, because it does not save the keys.
    pub(super) fn checking(name: &str) -> Self {
        let column = Some((name.to_owned(), KeyColumn::new(name).refusing_repeats()));
        Self { column, ..Self::new(None, None) }
    }

    fn with_keys(&mut self, rows: RecordBatch) -> Result<RecordBatch, TaskError> {
        let (first, (index, count)) = (self.rows, self.share);
        self.rows += rows.num_rows() as u64;
        let keys: Vec<_> = match &mut self.column {
            Some((name, keys)) => {
                let values = rows.column(column::find(rows.schema_ref(), name)?.0);
                (0..values.len()).map(|row| keys.key(values, row)).collect::<Result<_, _>>()?
            }
            None => (first..self.rows).map(|row| numbered(row * count + index)).collect(),
        };
        let keys = (index::key_field(), Arc::new(StringArray::from(keys)) as _);
        Ok(index::batch_of(index::columns_of(&rows).chain([keys]))?)
    }
}

#[async_trait]
impl Operator for AddKeys {
    type In = RecordBatch;
    type Out = RecordBatch;

    async fn open(&mut self, _: &TaskContext, saved: &Saved) -> Result<(), TaskError> {
        self.rows = saved.all()?.pop().map_or(0, |Stored::V1 { rows }| rows);
        Ok(())
    }

    async fn process(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>, TaskError> {
        batches.into_iter().map(|rows| self.with_keys(rows)).collect()
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<(), TaskError> {
        Ok(snapshot.put(&Stored::V1 { rows: self.rows })?)
    }
}
