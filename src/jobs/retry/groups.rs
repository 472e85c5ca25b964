//! A group of rows, and the NULLs in it that are to be fetched again.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_schema::DataType;
use arrow_select::filter::filter_record_batch;
use blobflow_blob::takedown::Digest;
use blobflow_blob::{BlobValue, Descriptor, ErrorLine, arrays};
use blobflow_columns::batch::cast_strictly;
use blobflow_fetch::{Element, FetchedColumn};
use blobflow_runtime::{TaskContext, TaskError};
use blobflow_table::StoredRows;
use paimon::DataSplit;
use paimon::spec::DataFileMeta;

use super::columns::{RetryPlan, TargetColumns};

/// The rows of one Parquet file, or some rows of a primary-key table's bucket.
pub(super) struct Group {
    pub part: DataSplit,
    pub base: DataFileMeta,
    /// The leading keys of a primary-key table's rows that have a cell.
    pub keys: Vec<ArrayRef>,
}

/// One row's value in one BLOB column, with at least one element to fetch.
pub(super) struct Cell {
    pub origin: Origin,
    pub slots: BlobValue<Slot>,
}

/// Where a cell is, and what it held.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    /// The position of its row in the group.
    pub row: usize,
    pub name: Digest,
    pub target: usize,
    /// See [`RetryPlan::stamps`].
    pub stamp: u64,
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

/// `stored` come after `first` other rows of their group.
pub(super) async fn cells_in(
    plan: &RetryPlan,
    stored: StoredRows,
    first: usize,
    context: &TaskContext,
) -> Result<Vec<Cell>, TaskError> {
    let positions: Vec<_> =
        (0..stored.names.len()).filter(|row| stored.are_current[*row]).collect();
    let rows = filter_record_batch(&stored.rows, &stored.are_current.into())?;
    // A table from before it recorded its kind of hosts is judged for this run alone.
    plan.fetched.judge_hosts(std::slice::from_ref(&rows), context).await?;
    let mut cells = Vec::new();
    for (target, (column, columns)) in plan.fetched.columns.iter().zip(&plan.targets).enumerate() {
        let found = find_cells(plan, column, columns, &rows, context)?;
        let stamps = if found.is_empty() { Vec::new() } else { plan.stamps(target, &rows)? };
        for (nth, slots) in found {
            let (row, stamp) = (positions[nth], stamps[nth]);
            let origin = Origin { row: first + row, name: stored.names[row], target, stamp };
            cells.push(Cell { origin, slots });
        }
    }
    Ok(cells)
}

fn find_cells(
    plan: &RetryPlan,
    column: &FetchedColumn,
    target: &TargetColumns,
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

pub(super) fn text_at(column: &Option<ArrayRef>, row: usize) -> Option<&str> {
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
