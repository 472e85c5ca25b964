//! Turns the fetch results for a group into a patch over its rows.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::DataType;
use blobflow_blob::{BlobValue, Descriptor, arrays};
use blobflow_columns::batch::cast_strictly;
use blobflow_fetch::{Body, Failure, Reason, parse_column};
use blobflow_operators::sink::{Patch, Patcher, Piece};
use blobflow_runtime::{BoxError, TaskError};
use blobflow_table::descriptors;
use blobflow_table::files::is_blob_file;

use super::columns::RetryPlan;
use super::groups::{Group, Origin, Slot};

/// A cell after its fetches.
pub(super) struct Answer {
    origin: Origin,
    /// `None` if no fetch succeeded, so that the old value stays.
    pub value: Option<BlobValue<Piece>>,
    error: Option<String>,
    pub failed: Vec<Reason>,
}

impl Answer {
    /// `bodies` fill the slots that are `None`, in order.
    pub fn new(origin: Origin, slots: BlobValue<Option<Slot>>, bodies: Vec<Body>) -> Self {
        let is_better = bodies.iter().any(|body| !matches!(body, Body::Null(_)));
        let (mut bodies, mut lines, mut failed) = (bodies.into_iter(), Vec::new(), Vec::new());
        let value = slots.filter_map(|_, slot| match slot {
            Some(Slot::Good(descriptor)) => Some(Piece::Kept(descriptor)),
            Some(Slot::Skipped(line)) => {
                lines.extend(line);
                None
            }
            _ => match bodies.next()? {
                Body::Null(failure) => {
                    failed.push(failure.reason);
                    lines.extend(Failure::describe(&[failure]));
                    None
                }
                body => Some(Piece::Fetched(body)),
            },
        });
        let error = (!lines.is_empty()).then(|| lines.join("\n"));
        Self { origin, value: is_better.then_some(value), error, failed }
    }
}

/// What a cell and the columns beside it become.
pub(super) struct NewCell {
    pub origin: Origin,
    /// The new values beside it, as text, each with its column.
    texts: Vec<(usize, BlobValue<String>)>,
    /// Whether it has new bytes, and in a primary-key table where they are.
    pub is_filled: bool,
    descriptors: Option<Box<BlobValue<Descriptor>>>,
}

/// A group's new files, and the cells that they belong to.
pub(super) struct Patched<Files = Patch> {
    pub group: GroupPlace,
    pub files: Files,
    pub cells: Vec<NewCell>,
}

/// A group's folder and keys. The group itself must be dropped once it is written.
pub(super) struct GroupPlace {
    pub bucket: String,
    pub keys: Vec<ArrayRef>,
}

/// A group with cells that are not written yet.
pub(super) struct OpenGroup {
    group: Arc<Group>,
    /// The BLOB columns that have a file over these rows.
    covered: HashSet<String>,
    pub unanswered: usize,
    pub answers: Vec<Answer>,
}

impl OpenGroup {
    pub fn new(group: Arc<Group>, unanswered: usize) -> Self {
        let blob_files = group.part.data_files().iter().filter(|file| is_blob_file(file));
        let covered =
            blob_files.flat_map(|file| file.write_cols.iter().flatten().cloned()).collect();
        Self { group, covered, unanswered, answers: Vec::new() }
    }

    /// Writes the answers so far into durable files.
    pub async fn patch(
        &mut self,
        plan: &RetryPlan,
        patcher: &Arc<Patcher>,
    ) -> Result<Patched, TaskError> {
        let mut files = patcher.over(&self.group.part, &self.group.base);
        let (mut cells, mut values) = (BTreeMap::new(), BTreeMap::<usize, BTreeMap<_, _>>::new());
        for Answer { origin, value, error, .. } in std::mem::take(&mut self.answers) {
            let error = error.map_or(BlobValue::Null, BlobValue::Scalar);
            let texts = Vec::from_iter(plan.targets[origin.target].error().map(|at| (at, error)));
            let cell = NewCell { origin, texts, is_filled: value.is_some(), descriptors: None };
            cells.insert((origin.target, origin.row), cell);
            values.entry(origin.target).or_default().extend(value.map(|value| (origin.row, value)));
        }
        for (target, values) in values.into_iter().filter(|it| !it.1.is_empty()) {
            let (column, beside) = (&plan.fetched.columns[target], &plan.targets[target].beside);
            let has_older_file = !self.covered.insert(column.name().to_owned());
            for (row, written) in files.put_blobs(column.name(), values, has_older_file).await? {
                let Some(cell) = cells.get_mut(&(target, row)) else { continue };
                // The error column, which comes first, also tells of elements that were not fetched again.
                for (nth, at) in beside.iter().enumerate().skip(1) {
                    let text = column.texts(nth, std::iter::once(&written.facts)).pop();
                    cell.texts.extend(at.zip(text));
                }
                cell.descriptors = written.descriptors;
            }
        }
        if !files.is_empty() {
            files.sync().await?;
        }
        let Group { part, keys, .. } = &*self.group;
        let group = GroupPlace { bucket: part.bucket_path().to_owned(), keys: keys.clone() };
        Ok(Patched { group, files, cells: cells.into_values().collect() })
    }
}

/// The plan's rewritten columns of `rows`, after each of the `cells` has gone into its row.
pub(super) fn with_cells(
    plan: &RetryPlan,
    rows: &RecordBatch,
    cells: &[(usize, &NewCell)],
) -> Result<Vec<ArrayRef>, BoxError> {
    let mut columns = rows.columns()[..plan.rewritten].to_vec();
    for (at, (column, field)) in columns.iter_mut().zip(rows.schema_ref().fields()).enumerate() {
        if let Some(target) = plan.targets.iter().position(|it| it.blob == at) {
            let values = (0..rows.num_rows()).map(|row| descriptors(column, row));
            let mut values = values.collect::<Result<Vec<_>, _>>()?;
            for (row, cell) in cells.iter().filter(|it| it.1.origin.target == target) {
                cell.descriptors.iter().for_each(|new| values[*row] = (**new).clone());
            }
            let values: Vec<_> = values.into_iter().map(|it| it.map(|it| it.to_bytes())).collect();
            *column = arrays::build(&values, field.data_type())?;
            continue;
        }
        let old = cast_strictly(column, &arrays::with_elements(field, DataType::Utf8))?;
        let text = |at| arrays::elements(&old).as_string::<i32>().value(at).to_owned();
        let texts = (0..old.len()).map(|row| arrays::positions(&old, row).map(|it| it.map(text)));
        let mut texts = texts.collect::<Result<Vec<_>, _>>()?;
        for (row, cell) in cells {
            for (_, new) in cell.texts.iter().filter(|it| it.0 == at) {
                texts[*row] =
                    merged(std::mem::replace(&mut texts[*row], BlobValue::Null), new.clone());
            }
        }
        *column = parse_column(&texts, field)?;
    }
    Ok(columns)
}

/// Merges two values of a collection. Elements that were not fetched again keep their old values.
fn merged(old: BlobValue<String>, mut new: BlobValue<String>) -> BlobValue<String> {
    let keep = |new: &mut Option<String>, old| *new = new.take().or(old);
    match (&mut new, old) {
        (BlobValue::Array(new), BlobValue::Array(old)) => {
            new.iter_mut().zip(old).for_each(|(new, old)| keep(new, old))
        }
        (BlobValue::Map(new), BlobValue::Map(old)) => {
            new.iter_mut().zip(old).for_each(|(new, old)| keep(&mut new.1, old.1))
        }
        _ => {}
    }
    new
}
