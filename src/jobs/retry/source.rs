//! The source that reads a table's groups, and resumes at the first that is not done.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use arrow_array::UInt64Array;
use arrow_select::take::take;
use blobflow_runtime::{Source, TaskContext, TaskError, async_trait};
use blobflow_table::files::is_blob_file;
use blobflow_table::{ReadError, StoredRows, part_with_rows};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use paimon::DataSplit;
use paimon::spec::DataFileMeta;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::columns::RetryPlan;
use super::groups::{Group, Step, Work, cells_in};
use crate::jobs::error::Error;

/// A primary-key table's group ends with this many cells. Its bodies stay staged until it is written.
const GROUP_CELLS: usize = 8192;

/// The row id at which the next run starts. That run wraps round to the earlier rows last, so an
/// interrupted run loses no progress and a finished one has tried every NULL. A primary-key
/// table has no row ids, so there it is a [bucket's rank](rank).
#[derive(Serialize, Deserialize)]
pub(super) enum Position {
    V1(i64),
}

pub(super) struct Groups {
    plan: Arc<RetryPlan>,
    steps: BoxStream<'static, Result<Step, TaskError>>,
    /// The position of each part that is not yet read to its end.
    ahead: VecDeque<i64>,
    /// The groups sent to the sink, by position. A dead `Weak` means that the sink is done with one.
    sent: VecDeque<(i64, Weak<Group>)>,
}

impl Groups {
    pub(super) fn new(plan: Arc<RetryPlan>) -> Self {
        Self { plan, steps: stream::empty().boxed(), ahead: VecDeque::new(), sent: VecDeque::new() }
    }
}

#[async_trait]
impl Source for Groups {
    type Item = Work;
    type Position = Position;

    async fn open(&mut self, context: &TaskContext, at: Option<Position>) -> Result<(), TaskError> {
        let Position::V1(start) = at.unwrap_or(Position::V1(0));
        let mut parts = Vec::new();
        for part in self.plan.scan.plan_whole(self.plan.snapshot.load(Ordering::Acquire)).await? {
            let base = part.data_files().iter().find(|file| !is_blob_file(file)).cloned();
            let found = base.and_then(|base| match self.plan.scan.has_primary_key() {
                true => Some((rank(&part), base, part)),
                false => Some((base.first_row_id?, base, part)),
            });
            parts.push(found.ok_or(Error::Unsupported("its rows have no row ids"))?);
        }
        parts.sort_by_key(|(first, ..)| (*first < start, *first));
        let rows = parts.iter().map(|(_, base, part)| match self.plan.scan.has_primary_key() {
            true => part.row_count().cast_unsigned(),
            false => base.row_count.cast_unsigned(),
        });
        context.counter("rows_total").gauge().set(rows.sum());
        context.counter("rows_read").gauge().set(0);
        (self.ahead, self.sent) = (parts.iter().map(|it| it.0).collect(), VecDeque::new());
        let (plan, context) = (self.plan.clone(), context.clone());
        let newer = Arc::new(Mutex::new(Vec::new()));
        let read = move |(_, base, part)| match plan.scan.has_primary_key() {
            true => read_bucket(plan.clone(), part, base, context.clone()),
            false => {
                let group = find_group(plan.clone(), part, base, newer.clone(), context.clone());
                stream::once(group).map_ok(|work| (work, true)).boxed()
            }
        };
        self.steps = stream::iter(parts).flat_map(read).boxed();
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<Work>>, TaskError> {
        let Some(((group, cells), ends_part)) = self.steps.try_next().await? else {
            return Ok(None);
        };
        self.sent.retain(|(_, group)| group.strong_count() > 0);
        self.sent.extend(self.ahead.front().map(|first| (*first, Arc::downgrade(&group))));
        if ends_part {
            self.ahead.pop_front();
        }
        Ok(Some(if cells.is_empty() { Vec::new() } else { vec![(group, cells)] }))
    }

    fn resumes_when_dropped(&self) -> bool {
        true
    }

    fn position(&self) -> Position {
        let open = self.sent.iter().find(|(_, group)| group.strong_count() > 0);
        Position::V1(open.map(|it| it.0).or(self.ahead.front().copied()).unwrap_or(0))
    }
}

/// Reads a group. If its files have been compacted and have expired since the run began, it reads
/// the same rows from a later snapshot, whose parts it keeps in `newer`.
async fn find_group(
    plan: Arc<RetryPlan>,
    part: DataSplit,
    base: DataFileMeta,
    newer: Arc<Mutex<Vec<DataSplit>>>,
    context: TaskContext,
) -> Result<Work, TaskError> {
    let (mut read, mut newer) =
        (read_group(&plan, part, &base, &context).await, newer.lock().await);
    for plans_again in [false, true] {
        if read.is_ok() {
            break;
        }
        if plans_again {
            *newer = plan.scan.plan_whole(plan.scan.latest().await?.id).await?;
        }
        if let Some(part) = part_with_rows(&newer, &base) {
            read = read_group(&plan, part, &base, &context).await;
        }
    }
    read
}

async fn read_group(
    plan: &RetryPlan,
    part: DataSplit,
    base: &DataFileMeta,
    context: &TaskContext,
) -> Result<Work, TaskError> {
    let mut reader = PartReader::new(plan, part, base.clone(), base.row_count);
    Ok(reader.next_group(plan, usize::MAX, context).await?.0)
}

/// A number for a bucket that is the same in every snapshot.
fn rank(bucket: &DataSplit) -> i64 {
    let partition = crc32fast::hash(&bucket.partition().to_serialized_bytes());
    i64::from(partition >> 1) << 32 | i64::from(bucket.bucket())
}

fn read_bucket(
    plan: Arc<RetryPlan>,
    part: DataSplit,
    base: DataFileMeta,
    context: TaskContext,
) -> BoxStream<'static, Result<Step, TaskError>> {
    let rows = part.row_count();
    let steps = stream::try_unfold(Some(PartReader::new(&plan, part, base, rows)), move |reader| {
        let (plan, context) = (plan.clone(), context.clone());
        async move {
            let Some(mut reader) = reader else { return Ok(None) };
            let (work, ends_part) = reader.next_group(&plan, GROUP_CELLS, &context).await?;
            Ok(Some(((work, ends_part), (!ends_part).then_some(reader))))
        }
    });
    steps.boxed()
}

struct PartReader {
    part: DataSplit,
    base: DataFileMeta,
    batches: BoxStream<'static, Result<StoredRows, ReadError>>,
    /// The part's stored rows that the progress bar has not counted yet.
    unread: u64,
}

impl PartReader {
    fn new(plan: &RetryPlan, part: DataSplit, base: DataFileMeta, rows: i64) -> Self {
        Self { batches: plan.scan.read_stored(&part), part, base, unread: rows.cast_unsigned() }
    }

    async fn next_group(
        &mut self,
        plan: &RetryPlan,
        most_cells: usize,
        context: &TaskContext,
    ) -> Result<Step, TaskError> {
        let (mut cells, mut keys, mut count, mut ends_part) = (Vec::new(), Vec::new(), 0, false);
        let key = plan.scan.leading_key();
        while cells.len() < most_cells && !ends_part {
            let Some(stored) = self.batches.try_next().await? else {
                ends_part = true;
                continue;
            };
            let (rows, first) = (stored.rows.clone(), count);
            let found = cells_in(plan, stored, first, context).await?;
            if let Some(column) = key.as_ref().and_then(|name| rows.column_by_name(name)) {
                let own = found.iter().map(|cell| (cell.origin.row - first) as u64);
                keys.push(take(column, &UInt64Array::from_iter_values(own), None)?);
            }
            count += rows.num_rows();
            cells.extend(found);
        }
        let read = if ends_part { self.unread } else { self.unread.min(count as u64) };
        self.unread -= read;
        context.counter("rows_read").gauge().add(read);
        context.counter("rows").add(cells.len() as u64);
        let group = Group { part: self.part.clone(), base: self.base.clone(), keys };
        Ok(((Arc::new(group), cells), ends_part))
    }
}
