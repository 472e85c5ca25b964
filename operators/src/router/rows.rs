//! Routers that split Arrow batches by row.

use std::hash::Hash;

use arrow_array::{ArrayRef, RecordBatch, UInt64Array};
use arrow_schema::ArrowError;
use arrow_select::take::take_record_batch;
use blobflow_columns::batch::row_keys;
use blobflow_columns::column::position;
use blobflow_runtime::{Keys, TaskError, task_for_key};

use super::Router;

impl Router<RecordBatch> {
    /// Slices each batch evenly over the tasks, without copying.
    ///
    /// The tasks take turns at the rows left over, so their totals differ by at most one.
    pub fn spread_rows() -> Self {
        Self::new(|sender, batches, targets| {
            let tasks = targets.len();
            for batch in batches {
                let (each, extra) = (batch.num_rows() / tasks, batch.num_rows() % tasks);
                let mut start = 0;
                for step in 0..tasks.min(batch.num_rows()) {
                    let rows = each + usize::from(step < extra);
                    targets[(sender.turn + step) % tasks].push(batch.slice(start, rows));
                    start += rows;
                }
                sender.turn = (sender.turn + extra) % tasks;
            }
            Ok(())
        })
        .with_keys(Keys::None)
    }

    /// Sends rows that are equal in the named columns to the same task.
    ///
    /// The task is [`task_for_key`] of the key's bytes in Arrow's row format, so two streams
    /// agree only if their key columns have the same types. NULL is a key like any other.
    ///
    /// In front of an operator that keeps state by key, use [`Router::hash_rows`], which agrees with
    /// [`owns`](blobflow_runtime::TaskContext::owns).
    pub fn hash_columns(names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let names: Vec<String> = names.into_iter().map(Into::into).collect();
        Self::new(move |_, batches, targets| {
            for batch in batches {
                let keys = row_keys(&key_columns(&batch, &names)?).map_err(cannot_split)?;
                split(&batch, targets, |row| keys.row(row).data())?;
            }
            Ok(())
        })
        .with_keys(Keys::Bytes)
    }

    /// Sends rows with equal keys to the same task. `key` takes a batch and a row's index.
    pub fn hash_rows<K: Hash>(
        key: impl Fn(&RecordBatch, usize) -> K + Send + Sync + 'static,
    ) -> Self {
        Self::new(move |_, batches, targets| {
            batches.iter().try_for_each(|batch| split(batch, targets, |row| key(batch, row)))
        })
    }
}

fn key_columns(batch: &RecordBatch, names: &[String]) -> Result<Vec<ArrayRef>, TaskError> {
    if names.is_empty() {
        return Err(TaskError::failed("cannot route by no columns; name at least one"));
    }
    let schema = batch.schema_ref();
    let column = |name: &String| {
        position(schema, name).map(|at| batch.column(at).clone()).ok_or_else(|| {
            let found: Vec<_> = schema.fields().iter().map(|field| field.name()).collect();
            TaskError::failed(format!(
                "cannot route by the column {name:?}; choose among {found:?}"
            ))
        })
    };
    names.iter().map(column).collect()
}

fn cannot_split(cause: ArrowError) -> TaskError {
    TaskError::failed(format!("cannot split a batch by key: {cause}"))
}

/// Adds each row to the target that owns its key.
pub(crate) fn split<K: Hash>(
    batch: &RecordBatch,
    targets: &mut [Vec<RecordBatch>],
    key: impl Fn(usize) -> K,
) -> Result<(), TaskError> {
    let mut shares = vec![Vec::new(); targets.len()];
    for row in 0..batch.num_rows() {
        shares[task_for_key(&key(row), targets.len())].push(row as u64);
    }
    for (target, rows) in targets.iter_mut().zip(shares) {
        match rows.len() {
            0 => {}
            all if all == batch.num_rows() => target.push(batch.clone()),
            _ => target
                .push(take_record_batch(batch, &UInt64Array::from(rows)).map_err(cannot_split)?),
        }
    }
    Ok(())
}
