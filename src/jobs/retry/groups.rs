//! Finds the NULLs, one group of rows at a time.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_schema::DataType;
use arrow_select::concat::concat_batches;
use blobflow_blob::{BlobValue, Descriptor, ErrorLine, arrays};
use blobflow_columns::batch::cast_strictly;
use blobflow_fetch::{Element, FetchedColumn};
use blobflow_runtime::{Source, TaskContext, TaskError, async_trait};
use blobflow_table::files::is_blob_file;
use blobflow_table::part_with_rows;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use paimon::DataSplit;
use paimon::spec::DataFileMeta;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::columns::{Plan, Target};
use super::{RetryError, keyed};

/// The rows of one Parquet file, or some rows of a primary-key table's bucket.
pub(super) struct Group {
    pub part: DataSplit,
    pub base: DataFileMeta,
    /// The plan's rewritten columns, as the table has them.
    pub columns: RecordBatch,
}

/// One row's value in one BLOB column, with at least one element to fetch.
pub(super) struct Cell {
    pub row: usize,
    pub target: usize,
    pub slots: BlobValue<Slot>,
}

pub(super) enum Slot {
    Good(Descriptor),
    Wanted(Element),
    /// It stays NULL, with this line in the error column.
    Skipped(Option<String>),
}

pub(super) type Work = (Arc<Group>, Vec<Cell>);

/// A group, and whether it is the last of its part.
pub(super) type Step = (Work, bool);

/// The row id at which the next run starts. That run wraps round to the earlier rows last, so an
/// interrupted run loses no progress and a finished one has tried every NULL. A primary-key
/// table has no row ids, so there it is a [bucket's rank](keyed::rank).
#[derive(Serialize, Deserialize)]
pub(super) enum Position {
    V1(i64),
}

pub(super) struct Groups {
    plan: Arc<Plan>,
    steps: BoxStream<'static, Result<Step, TaskError>>,
    /// The position of each part that is not yet read to its end.
    ahead: VecDeque<i64>,
    /// The groups sent to the sink, by position. A dead `Weak` means that the sink is done with one.
    sent: VecDeque<(i64, Weak<Group>)>,
}

impl Groups {
    pub(super) fn new(plan: Arc<Plan>) -> Self {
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
            parts.push(found.ok_or(RetryError::Unsupported("its rows have no row ids"))?);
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
    plan: Arc<Plan>,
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
    plan: &Plan,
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
        return Err(RetryError::Unsupported(reason).into());
    }
    context.counter("rows_read").gauge().add(base.row_count.cast_unsigned());
    context.counter("rows").add(cells.len() as u64);
    let columns = concat_batches(&plan.scan.schema().project(&rewritten)?.into(), &columns)?;
    Ok((Arc::new(Group { part, base: base.clone(), columns }), cells))
}

pub(super) async fn cells_in(
    plan: &Plan,
    rows: &RecordBatch,
    context: &TaskContext,
) -> Result<Vec<Cell>, TaskError> {
    let mut cells = Vec::new();
    // A table from before it recorded its kind of hosts is judged for this run alone.
    plan.fetched.judge_hosts(std::slice::from_ref(rows), context).await?;
    for (nth, (column, target)) in plan.fetched.columns.iter().zip(&plan.targets).enumerate() {
        let found = find_cells(plan, column, target, rows, context)?.into_iter();
        cells.extend(found.map(|(row, slots)| Cell { row, target: nth, slots }));
    }
    Ok(cells)
}

fn find_cells(
    plan: &Plan,
    column: &FetchedColumn,
    target: &Target,
    rows: &RecordBatch,
    context: &TaskContext,
) -> Result<Vec<(usize, BlobValue<Slot>)>, TaskError> {
    let errors =
        target.error().map(|at| cast_strictly(rows.column(at), &DataType::Utf8)).transpose()?;
    let urls = column.elements(rows)?;
    let blobs = rows.column(target.blob);
    let descriptors = arrays::elements(blobs).as_binary::<i64>();
    let mut cells = Vec::new();
    for (row, urls) in urls.into_iter().enumerate() {
        let Some(stored) = align(&urls, arrays::positions(blobs, row)?) else { continue };
        if stored.iter().flatten().count() == urls.elements().count() {
            continue;
        }
        let lines: HashMap<_, _> = ErrorLine::all_in(text_at(&errors, row).unwrap_or_default())
            .map(|line| (line.label, line))
            .collect();
        let good =
            stored.iter().map(|at| at.map(|at| Descriptor::from_bytes(descriptors.value(at))));
        let mut good = good.map(Option::transpose).collect::<Result<Vec<_>, _>>()?;
        let slots = urls.filter_map(|nth, element| {
            if let Some(descriptor) = good[nth].take() {
                return Some(Slot::Good(descriptor));
            }
            // An erased collection has one line, with no label, for all its elements.
            let line = lines.get(&element.label.as_deref()).or(lines.get(&None));
            let code = line.map(|line| line.code);
            if !plan.wants(column, code) {
                context.counter(&format!("skipped.{}", code.unwrap_or("unknown"))).add(1);
                return Some(Slot::Skipped(line.map(|line| line.text.to_owned())));
            }
            Some(Slot::Wanted(element))
        });
        if slots.elements().any(|slot| matches!(slot, Slot::Wanted(_))) {
            cells.push((row, slots));
        }
    }
    Ok(cells)
}

fn text_at(column: &Option<ArrayRef>, row: usize) -> Option<&str> {
    let column = column.as_ref()?.as_string::<i32>();
    column.is_valid(row).then(|| column.value(row))
}

/// Pairs each of a row's URLs with its stored element. `None` if the URLs or the BLOBs were edited
/// and no longer match, because rewriting the value could then lose bytes.
fn align(urls: &BlobValue<Element>, stored: BlobValue<usize>) -> Option<Vec<Option<usize>>> {
    let count = stored.elements().count();
    let has_url: Vec<_> = match urls {
        BlobValue::Scalar(_) => vec![true],
        BlobValue::Array(all) => all.iter().map(Option::is_some).collect(),
        BlobValue::Map(all) => all.iter().map(|(_, url)| url.is_some()).collect(),
        _ => return None,
    };
    let aligned = match (urls, stored) {
        (BlobValue::Map(urls), BlobValue::Map(stored)) => {
            let stored: HashMap<_, _> = stored.into_iter().collect();
            urls.iter().map(|(key, _)| stored.get(key).copied().flatten()).collect()
        }
        (_, BlobValue::Array(stored)) => stored,
        (_, BlobValue::Scalar(stored)) => vec![Some(stored)],
        _ => vec![None; has_url.len()],
    };
    let kept = aligned.iter().zip(&has_url).filter(|(at, has_url)| at.is_some() && **has_url);
    (aligned.len() == has_url.len() && kept.count() == count).then_some(aligned)
}
