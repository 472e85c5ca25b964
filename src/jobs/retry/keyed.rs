//! What differs in a primary-key table. It has no row ids, so a group is some of a bucket's rows
//! that have NULLs, and a patch upserts them whole.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow_array::{RecordBatch, UInt64Array};
use arrow_select::concat::concat_batches;
use arrow_select::take::take_record_batch;
use blobflow_blob::{BlobValue, arrays};
use blobflow_operators::sink::Written;
use blobflow_runtime::{TaskContext, TaskError};
use blobflow_table::{BATCH_BYTES, Chunk, ReadError, Table, descriptors};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use paimon::DataSplit;
use paimon::spec::DataFileMeta;

use super::columns::RetryPlan;
use super::groups::{Cell, Group, Step, cells_in};
use crate::jobs::RETRY_STATE;
use crate::jobs::error::Error;
use crate::jobs::inspect::{Inspector, Phase};

/// A group ends after this many rows. Its bodies stay staged until it is written.
const GROUP_ROWS: usize = 8192;

/// Fails if another job holds rows that it has yet to commit. They are newer than the rows that a
/// retry would write again, and could get lower sequence numbers.
pub(super) async fn check_other_jobs(table: &Table) -> Result<(), Error> {
    let phases = Inspector::new(table.clone()).phases().await;
    let phases = phases.map_err(table.fault("read the jobs of"))?;
    let is_busy = |(name, phase): &(String, Phase)| {
        name != RETRY_STATE && matches!(phase, Phase::Running | Phase::CommitPending)
    };
    phases.into_iter().find(is_busy).map_or(Ok(()), |(name, _)| Err(Error::Busy(name)))
}

/// A number for the part's bucket that is the same in every snapshot.
pub(super) fn rank(part: &DataSplit) -> i64 {
    let partition = crc32fast::hash(&part.partition().to_serialized_bytes());
    i64::from(partition >> 1) << 32 | i64::from(part.bucket())
}

/// The rows in the part's files, with the old versions of each key.
pub(super) fn stored_rows(part: &DataSplit) -> u64 {
    part.data_files().iter().map(|file| file.row_count.cast_unsigned()).sum()
}

pub(super) fn read_groups(
    plan: Arc<RetryPlan>,
    part: DataSplit,
    base: DataFileMeta,
    context: TaskContext,
) -> BoxStream<'static, Result<Step, TaskError>> {
    let chunks = stream::iter([plan.scan.read(&part)]).try_flatten().boxed();
    let reader = PartReader { unread: stored_rows(&part), plan, part, base, context, chunks };
    let steps = stream::try_unfold(Some(reader), |reader| async move {
        let Some(mut reader) = reader else { return Ok(None) };
        let (work, ends_part) = reader.next_group().await?;
        Ok(Some(((work, ends_part), (!ends_part).then_some(reader))))
    });
    steps.boxed()
}

struct PartReader {
    plan: Arc<RetryPlan>,
    part: DataSplit,
    base: DataFileMeta,
    context: TaskContext,
    chunks: BoxStream<'static, Result<Chunk, ReadError>>,
    /// The part's stored rows that the progress bar has not counted yet.
    unread: u64,
}

impl PartReader {
    async fn next_group(&mut self) -> Result<Step, TaskError> {
        let (mut batches, mut cells) = (Vec::new(), Vec::new());
        let (mut count, mut bytes, mut ends_part) = (0, 0, false);
        while count < GROUP_ROWS && bytes < BATCH_BYTES {
            let Some((rows, _)) = self.chunks.try_next().await? else {
                self.count_read(self.unread);
                ends_part = true;
                break;
            };
            self.count_read(self.unread.min(rows.num_rows() as u64));
            let found = cells_in(&self.plan, &rows, &self.context).await?;
            let kept: BTreeSet<_> = found.iter().map(|cell| cell.row).collect();
            let kept: Vec<_> = kept.into_iter().collect();
            let renumber = |cell: Cell| Cell {
                row: count + kept.partition_point(|row| *row < cell.row),
                ..cell
            };
            cells.extend(found.into_iter().map(renumber));
            if !kept.is_empty() {
                let rows = take(&rows, kept)?;
                (count, bytes) = (count + rows.num_rows(), bytes + rows.get_array_memory_size());
                batches.push(rows);
            }
        }
        self.context.counter("rows").add(cells.len() as u64);
        let columns = concat_batches(self.plan.scan.schema(), &batches)?;
        let group = Group { part: self.part.clone(), base: self.base.clone(), columns };
        Ok(((Arc::new(group), cells), ends_part))
    }

    fn count_read(&mut self, rows: u64) {
        self.unread -= rows;
        self.context.counter("rows_read").gauge().add(rows);
    }
}

fn take(
    rows: &RecordBatch,
    kept: impl IntoIterator<Item = usize>,
) -> Result<RecordBatch, TaskError> {
    let kept = UInt64Array::from_iter_values(kept.into_iter().map(|row| row as u64));
    Ok(take_record_batch(rows, &kept)?)
}

/// Points some rows of the BLOB column `at` to the values that were just written.
pub(super) fn with_descriptors(
    rows: &RecordBatch,
    at: usize,
    written: &[(usize, Written)],
) -> Result<RecordBatch, TaskError> {
    let mut columns = rows.columns().to_vec();
    let values = (0..rows.num_rows()).map(|row| descriptors(&columns[at], row));
    let mut values = values.collect::<Result<Vec<_>, _>>()?;
    for (row, value) in written {
        values[*row] = value.descriptors.as_deref().cloned().unwrap_or(BlobValue::Null);
    }
    let values: Vec<_> = values.into_iter().map(|it| it.map(|blob| blob.to_bytes())).collect();
    columns[at] = arrays::build(&values, columns[at].data_type())?;
    Ok(RecordBatch::try_new(rows.schema(), columns)?)
}

/// The rows of `new`, among `candidates`, that differ from those of `old`.
pub(super) fn changed_rows(
    old: &RecordBatch,
    new: &RecordBatch,
    candidates: BTreeSet<usize>,
) -> Result<RecordBatch, TaskError> {
    let pairs = old.columns().iter().zip(new.columns());
    let edited: Vec<_> = pairs.filter(|(old, new)| !Arc::ptr_eq(old, new)).collect();
    let differs =
        |row: &usize| edited.iter().any(|(old, new)| *old.slice(*row, 1) != *new.slice(*row, 1));
    take(new, candidates.into_iter().filter(differs))
}
