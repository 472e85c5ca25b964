//! The source that reads a table's groups, and resumes at the first that is not done.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use arrow_select::concat::concat_batches;
use blobflow_runtime::{Source, TaskContext, TaskError, async_trait};
use blobflow_table::files::is_blob_file;
use blobflow_table::part_with_rows;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use paimon::DataSplit;
use paimon::spec::DataFileMeta;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::columns::RetryPlan;
use super::groups::{Cell, Group, Step, Work, cells_in};
use super::keyed;
use crate::jobs::error::Error;

/// The row id at which the next run starts. That run wraps round to the earlier rows last, so an
/// interrupted run loses no progress and a finished one has tried every NULL. A primary-key
/// table has no row ids, so there it is a [bucket's rank](keyed::rank).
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
                true => Some((keyed::rank(&part), base, part)),
                false => Some((base.first_row_id?, base, part)),
            });
            parts.push(found.ok_or(Error::Unsupported("its rows have no row ids"))?);
        }
        parts.sort_by_key(|(first, ..)| (*first < start, *first));
        let rows = parts.iter().map(|(_, base, part)| match self.plan.scan.has_primary_key() {
            true => keyed::stored_rows(part),
            false => base.row_count.cast_unsigned(),
        });
        context.counter("rows_total").gauge().set(rows.sum());
        context.counter("rows_read").gauge().set(0);
        (self.ahead, self.sent) = (parts.iter().map(|it| it.0).collect(), VecDeque::new());
        let (plan, context) = (self.plan.clone(), context.clone());
        let newer = Arc::new(Mutex::new(Vec::new()));
        let read = move |(_, base, part)| match plan.scan.has_primary_key() {
            true => keyed::read_groups(plan.clone(), part, base, context.clone()),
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
    let rewritten: Vec<_> = (0..plan.rewritten).collect();
    let (mut chunks, mut columns) = (plan.scan.read(&part)?, Vec::new());
    let (mut cells, mut count) = (Vec::new(), 0);
    while let Some((rows, _)) = chunks.try_next().await? {
        let found = cells_in(plan, &rows, context).await?.into_iter();
        cells.extend(found.map(|cell| Cell { row: count + cell.row, ..cell }));
        count += rows.num_rows();
        columns.push(rows.project(&rewritten)?);
    }
    if count as i64 != base.row_count && !cells.is_empty() {
        let reason = "deletion vectors hide some of its rows; compact it first";
        return Err(Error::Unsupported(reason).into());
    }
    context.counter("rows_read").gauge().add(base.row_count.cast_unsigned());
    context.counter("rows").add(cells.len() as u64);
    let columns = concat_batches(&plan.scan.schema().project(&rewritten)?.into(), &columns)?;
    Ok((Arc::new(Group { part, base: base.clone(), columns }), cells))
}
